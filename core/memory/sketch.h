// A few numbers that stand for a whole gradient, made in one pass over it.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>

#include "base/wire.h"

namespace viceroy::memory {

struct Sketch {
  static constexpr std::size_t kLanes = 16;

  // Each adds up every sixteenth element, with signs that look random. So the lanes of a sum are the sums of
  // the lanes, and two gradients' lanes are about as far apart as they are. Integers have none.
  std::array<double, kLanes> lanes{};
  double squares = 0;
  // Any change within one element alters it. That of a sum of integers is the sum of the checksums.
  std::uint64_t checksum = 0;
  // The bits of the largest magnitude as a float, so NaN compares above any number. Zero for integers.
  std::uint64_t largest = 0;
  VICEROY_FIELDS(lanes, squares, checksum, largest)

  bool finite() const {
    return largest < std::bit_cast<std::uint32_t>(std::numeric_limits<float>::infinity());
  }
  // Whether it is finite, and so far from overflow that a sum over any number of replicas is too.
  bool within_range() const { return largest < std::bit_cast<std::uint32_t>(1e33F); }

  // Merges in the sketch of another part of the same gradient.
  void add(const Sketch& other) {
    for (std::size_t lane = 0; lane < kLanes; ++lane) lanes[lane] += other.lanes[lane];
    squares += other.squares;
    checksum += other.checksum;
    largest = std::max(largest, other.largest);
  }
};

}  // namespace viceroy::memory
