// Decides whether a thread spins before it sleeps. Waking a sleeping core takes tens of microseconds, which
// is most of a round trip.
#pragma once

#include <algorithm>
#include <chrono>

namespace viceroy::net {

class SpinPolicy {
 public:
  static constexpr std::chrono::microseconds kSpin{100};

  bool worth_spinning() const { return busy_ && spins_to_skip_ == 0; }
  bool busy() const { return busy_; }

  // Spins become rarer after each miss. A sender on the same core may not run until the spin ends, since a
  // yield is only a hint. And on a busy core a yield gives a whole time slice away.
  void spun(bool hit) {
    misses_ = hit ? 0 : std::min(misses_ + 1, kMostMisses);
    spins_to_skip_ = (1U << misses_) / 2;
  }
  void skipped() { spins_to_skip_ -= spins_to_skip_ > 0; }
  void waited(std::chrono::steady_clock::duration time) { busy_ = time < kShortWait; }

 private:
  static constexpr std::chrono::microseconds kShortWait{250};
  static constexpr unsigned kMostMisses = 8;

  bool busy_ = false;           // The last wait was short, so the next is worth a spin.
  unsigned misses_ = 0;         // Spins in a row that found nothing,
  unsigned spins_to_skip_ = 0;  // and so how many waits go without.
};

}  // namespace viceroy::net
