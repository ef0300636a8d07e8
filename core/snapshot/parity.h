// XOR parity in a set of k ranks. Each part is cut into k - 1 stripes, one for each other member, and a
// member's parity is the XOR of the stripes that the others have cut for it. A part that is shorter than the
// longest counts as padded with zeros.
#pragma once

#include "snapshot/part.h"
#include "snapshot/peers.h"

namespace viceroy::snapshot {

// A set, with what each member has offered.
struct SetView {
  std::vector<Rank> ranks;
  std::vector<Offer> offers;
  Rank self;
};

// Writes this rank's parity after the buffer's header, and returns the size with that header.
std::size_t compute_parity(const SetView& set, Buffer& parity, Reads& reads);
// Writes this rank's whole part, with its header, and returns how many bytes it has read.
std::size_t rebuild_part(const SetView& set, Buffer& part, Reads& reads, const Progress& progress);

}  // namespace viceroy::snapshot
