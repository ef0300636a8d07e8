#pragma once

#include <algorithm>
#include <limits>
#include <vector>

#include "protocol/messages.h"

namespace viceroy::ft {

// Sorts ranges, joins those that touch or overlap, and drops the empty ones.
inline Ranges merged(Ranges ranges) {
  if (!std::ranges::is_sorted(ranges, {}, &Range::first)) std::ranges::sort(ranges, {}, &Range::first);
  Ranges joined;
  for (const Range& range : ranges) {
    if (range.first == range.end) continue;
    if (!joined.empty() && joined.back().end >= range.first) {
      joined.back().end = std::max(joined.back().end, range.end);
    } else {
      joined.push_back(range);
    }
  }
  return joined;
}

inline Ranges joined(Ranges front, const Ranges& back) {
  front.insert(front.end(), back.begin(), back.end());
  return front;
}

inline std::uint64_t count_of(const Ranges& ranges) {
  std::uint64_t count = 0;
  for (const Range& range : ranges) count += range.end - range.first;
  return count;
}

inline bool overlap(const Ranges& some, const Ranges& others) {
  return count_of(merged(joined(some, others))) < count_of(some) + count_of(others);
}

// The micro-batches that are neither committed nor in anyone's hands. The lowest leave first.
class Pool {
 public:
  Pool() = default;
  // All that hold no sample of the ledger.
  Pool(const Ranges& ledger, std::uint64_t micro_batch) {
    for (const auto& [first, end] : ledger) remove({first / micro_batch, (end - 1) / micro_batch + 1});
  }

  void take(std::uint64_t count, Ranges& into) {
    while (count > 0) {
      Range& lowest = free_.front();
      const std::uint64_t length = std::min(count, lowest.end - lowest.first);
      into.push_back({lowest.first, lowest.first + length});
      lowest.first += length;
      count -= length;
      if (lowest.first == lowest.end) free_.erase(free_.begin());
    }
  }

  // Takes these very ones, or else none.
  bool claim(const Ranges& ranges) {
    if (merged(joined(free_, ranges)) != free_) return false;
    for (const Range& range : merged(ranges)) remove(range);
    return true;
  }

  void give_back(const Ranges& ranges) { free_ = merged(joined(std::move(free_), ranges)); }

 private:
  void remove(const Range& gone) {
    Ranges left;
    for (const auto& [first, end] : free_) {
      if (first < gone.first) left.push_back({first, std::min(end, gone.first)});
      if (end > gone.end) left.push_back({std::max(first, gone.end), end});
    }
    free_ = std::move(left);
  }

  Ranges free_{{0, std::numeric_limits<std::uint64_t>::max()}};
};

}  // namespace viceroy::ft
