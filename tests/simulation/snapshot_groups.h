// One fixed group of ranks with the shipped Snapshots, and no lighthouse. Its processes are killed at any
// moment, its hosts are lost, and bits flip in their memory.
#pragma once

#include <cstdint>

namespace viceroy::simulation {

struct GroupStats {
  std::uint64_t from_memory = 0;
  std::uint64_t from_parity = 0;
  std::uint64_t from_nothing = 0;
  std::uint64_t damaged = 0;  // Restores that have passed over a part.
};

// Throws Violation.
void simulate_group(std::uint64_t seed, GroupStats& stats);

}  // namespace viceroy::simulation
