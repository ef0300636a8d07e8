#include "base/fast_paths.h"

#include <array>
#include <atomic>

namespace viceroy {
namespace {

// The strings are never freed, so readers need no lock, which a forked child could find taken.
std::array<std::atomic<const std::string*>, 3> reasons;

}  // namespace

void turn_off(FastPath path, std::string reason) {
  reasons.at(static_cast<std::size_t>(path)) = new std::string(std::move(reason));
}

std::string why_off(FastPath path) {
  const std::string* reason = reasons.at(static_cast<std::size_t>(path));
  return reason ? *reason : "";
}

}  // namespace viceroy
