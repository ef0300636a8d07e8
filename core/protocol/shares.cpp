#include "protocol/shares.h"

#include <algorithm>
#include <queue>
#include <vector>

namespace viceroy::ft {

void share_out(std::span<Share> shares, std::uint64_t total) {
  double speed = 0;
  for (Share& share : shares) {
    total -= share.count;
    speed += 1 / share.slowdown;
  }
  const bool fresh = std::ranges::all_of(shares, [](const Share& share) { return share.count == 0; });
  const auto give = [&](Share& share, std::uint64_t count) {
    count = std::min(count, total);
    share.count += count;
    total -= count;
  };
  if (fresh) {  // All but the last few go out in one pass.
    const double level = static_cast<double>(total) / speed;
    for (Share& share : shares) give(share, share.sampled);
    for (Share& share : shares) {
      const double even = (level - share.late) / share.slowdown - static_cast<double>(share.count);
      give(share, static_cast<std::uint64_t>(std::max(even, 0.0)));
    }
  }
  using Turn = std::pair<double, Share*>;
  const auto turn = [](Share& share) {
    return Turn{share.late + static_cast<double>(share.count + 1) * share.slowdown, &share};
  };
  std::vector<Turn> all;
  for (Share& share : shares) all.push_back(turn(share));
  std::priority_queue turns(std::greater<>(), std::move(all));
  while (total > 0) {
    Share& next = *turns.top().second;
    turns.pop();
    give(next, 1);
    turns.push(turn(next));
  }
}

bool Pace::measured(double slowdown, std::uint64_t steps) {
  constexpr double kSlow = 1.5;
  constexpr double kRecovered = 1.2;
  constexpr std::uint64_t kProof = 8;  // Steps in a row.
  idled_ = 0;
  if (straggles()) {
    slowdown_ = slowdown < kRecovered ? 1 : (slowdown_ + slowdown) / 2;
    return !straggles();
  }
  least_ = streak_ ? std::min(least_, slowdown) : slowdown;
  streak_ = slowdown > kSlow ? streak_ + steps : 0;
  if (streak_ < kProof) return false;
  streak_ = 0;
  slowdown_ = least_;
  return true;
}

}  // namespace viceroy::ft
