// Numbers that depend on the seed alone, whatever the standard library.
#pragma once

#include <cstdint>

#include "protocol/events.h"

namespace viceroy::simulation {

using ft::Duration;
using ft::Time;

inline std::uint64_t mix(std::uint64_t a, std::uint64_t b) {
  std::uint64_t value = (a ^ (a >> 29)) * 0xBF58476D1CE4E5B9 + b + 1;
  value = (value ^ (value >> 32)) * 0x94D049BB133111EB;
  return value ^ (value >> 31);
}

class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t next() { return state_ = mix(state_, 0); }
  std::uint32_t below(std::size_t limit) { return static_cast<std::uint32_t>(next() % limit); }
  bool chance(std::uint32_t one_in) { return below(one_in) == 0; }
  Duration up_to(Duration most) { return most * below(1000) / 1000; }
  template <class T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[below(values.size())];
  }

 private:
  std::uint64_t state_;
};

}  // namespace viceroy::simulation
