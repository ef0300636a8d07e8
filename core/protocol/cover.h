// Whom to leave out, so that no two of the rest have a broken path between them.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "protocol/messages.h"

namespace viceroy::ft {

using Pair = std::pair<ReplicaId, ReplicaId>;

// The set of least weight that holds one of each pair. The search is bounded: it is exact for the faults of
// real networks, and never worse than leaving out the replica with the most broken paths again and again.
// Of two sets of one weight, it prefers the one with higher numbers.
std::set<ReplicaId> lightest_cover(const std::vector<Pair>& pairs,
                                   const std::map<ReplicaId, std::uint64_t>& weights);

}  // namespace viceroy::ft
