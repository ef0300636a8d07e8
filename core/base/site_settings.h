// Settings that a site has already tuned for NCCL or RCCL are the defaults of ours.
#pragma once

#include <optional>
#include <string>

namespace viceroy {

struct SiteSetting {
  const char* ours;
  const char* nccls;

  // Our variable, or else NCCL's: from the environment, or else from NCCL's or RCCL's configuration files.
  std::string text() const;
  // Whichever of the two gave that text.
  const char* name() const;
  // Nothing if it is unset or negative, which NCCL takes as unset. Throws std::runtime_error if it is no
  // number up to `most`.
  std::optional<int> number(int most) const;
};

}  // namespace viceroy
