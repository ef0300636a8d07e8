// How a step's micro-batches are shared among replicas of unlike speed.
#pragma once

#include <cstdint>
#include <span>

namespace viceroy::ft {

struct Share {
  std::uint64_t count = 0;  // It only rises, so that no survivor computes a micro-batch twice.
  double slowdown = 1;
  double late = 0;  // By how many micro-batches' time it starts after the others.
  // It gets at least one micro-batch, however slow it is, so that its speed can be measured.
  bool sampled = false;
};

// Raises the counts to a sum of `total`, so that the last to finish is as early as can be.
void share_out(std::span<Share> shares, std::uint64_t total);

// A replica's speed beside its peers'.
class Pace {
 public:
  // Returns whether it has become a straggler, or has stopped being one.
  bool measured(double slowdown, std::uint64_t steps);
  void idled(std::uint64_t steps) { idled_ += static_cast<double>(steps); }

  bool straggles() const { return slowdown_ > 1; }
  double slowdown() const { return slowdown_; }
  // A replica that is too slow to be given any work gets some now and then, to see whether it has recovered.
  // That takes at most a twentieth of the job's time.
  bool due_for_sample(double usual_share) const { return idled_ * usual_share >= 20 * slowdown_; }

 private:
  double slowdown_ = 1;
  double least_ = 0;  // The smallest slowdown in this streak of slow steps.
  std::uint64_t streak_ = 0;
  double idled_ = 0;
};

}  // namespace viceroy::ft
