#include "protocol/cover.h"

#include <algorithm>
#include <limits>

namespace viceroy::ft {
namespace {

constexpr std::size_t kMostWork = 1 << 20;  // Pairs looked at.

class Search {
 public:
  explicit Search(const std::map<ReplicaId, std::uint64_t>& weights) : weights_(weights) {}

  // Either the replica with the most pairs is in the cover, or all its partners are.
  void extend(std::vector<Pair> pairs, const std::set<ReplicaId>& cover) {
    std::uint64_t weight = 0;
    for (const ReplicaId id : cover) weight += weights_.at(id);
    const bool found_any = best_weight_ != std::numeric_limits<std::uint64_t>::max();
    if (weight >= best_weight_ || (found_any && work_ > kMostWork)) return;
    work_ += pairs.size();
    std::erase_if(
        pairs, [&](const Pair& pair) { return cover.contains(pair.first) || cover.contains(pair.second); });
    if (pairs.empty()) {
      best = cover;
      best_weight_ = weight;
      return;
    }
    std::map<ReplicaId, std::vector<ReplicaId>> partners;
    for (const auto& [one, other] : pairs) {
      partners[one].push_back(other);
      partners[other].push_back(one);
    }
    const auto& [worst, its_partners] = *std::ranges::max_element(
        partners, {}, [](const auto& entry) { return std::pair(entry.second.size(), entry.first); });
    for (const std::vector<ReplicaId>& more : {std::vector{worst}, its_partners}) {
      std::set<ReplicaId> larger = cover;
      larger.insert(more.begin(), more.end());
      extend(pairs, larger);
    }
  }

  std::set<ReplicaId> best;

 private:
  const std::map<ReplicaId, std::uint64_t>& weights_;
  std::uint64_t best_weight_ = std::numeric_limits<std::uint64_t>::max();
  std::size_t work_ = 0;
};

}  // namespace

std::set<ReplicaId> lightest_cover(const std::vector<Pair>& pairs,
                                   const std::map<ReplicaId, std::uint64_t>& weights) {
  Search search(weights);
  search.extend(pairs, {});
  return search.best;
}

}  // namespace viceroy::ft
