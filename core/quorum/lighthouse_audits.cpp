// States that differ. A fault of the hardware is repaired from the others. A script that treats its replicas
// unalike would only do so again, and no replica's state is then the right one, so the job stops.
#include <utility>

#include "quorum/lighthouse.h"

namespace viceroy::quorum {
namespace {

// A flipped bit changes one place of a tensor, and a script's operation all of it.
bool differs_throughout(const Digests& some, const Digests& others, std::size_t piece) {
  std::size_t filled = 0, different = 0;
  for (std::size_t index = piece * kDigestsPerPiece; index < piece * kDigestsPerPiece + kQuarters; ++index) {
    filled += some[index] != 0;
    different += some[index] != others[index];
  }
  return different > 1 && different >= std::min(filled, kQuarters - 1);
}

}  // namespace

// Returns the name of a tensor that differs throughout, or in the very place that was last repaired.
std::optional<std::string> Lighthouse::changed_by_script(std::uint32_t rank, const Digests& some,
                                                         const Digests& others) {
  const std::size_t count = names_.size() * kDigestsPerPiece;
  if (some.size() != count || others.size() != count) return {};
  for (std::size_t piece = 0; piece < names_.size(); ++piece) {
    if (differs_throughout(some, others, piece)) return names_[piece];
  }
  std::vector<std::size_t> places;
  for (std::size_t index = 0; index < count; ++index) {
    if (some[index] == others[index]) continue;
    if (repaired_.contains({rank, index}) && repaired_in_ < head().round)
      return names_[index / kDigestsPerPiece];
    places.push_back(index);
  }
  if (!places.empty() && std::exchange(repaired_in_, head().round) != head().round) repaired_.clear();
  for (const std::size_t index : places) repaired_.emplace(rank, index);
  return {};
}

void Lighthouse::stop_for_script(const std::string& reason) {
  error_ = reason;
  effects_.emplace_back(Parted{head().step, reason});
  stopping_ = true;
  for (auto& [id, replica] : replicas_) {
    replica.resigns = true;
    if (replica.in_epoch()) discard(replica);
  }
}

void Lighthouse::blame_change(Replica& replica, const Rank& rank, const Contribution& contribution) {
  if (const auto name = changed_by_script(rank.join.rank, contribution.earlier, contribution.digests)) {
    return stop_for_script("The script has changed " + *name + " on replica " + std::to_string(replica.id) +
                           " before the micro-batches of step " + std::to_string(head().step + 1) +
                           " were done. Change weights and optimizer state only after the inner loop.");
  }
  distrust(replica, Lapse::kCorrupt,
           "its state changed after its update of step " + std::to_string(head().step));
}

// Keeps the largest group that agrees on the state. A newcomer may have copied the fault, so it only breaks
// ties; after that, age does.
bool Lighthouse::audit() {
  if (!course_->audits_after(head().round, head().step)) return true;
  struct Group {
    std::tuple<int, int, Duration> support{0, 0, {}};
    std::vector<Replica*> members;
  };
  std::map<std::vector<Digests>, Group> groups;
  for (auto& [id, replica] : replicas_) {
    if (!replica.in_epoch()) continue;
    std::vector<Digests> digests;
    digests.reserve(ranks_);
    for (const auto& [index, rank] : replica.ranks) digests.push_back(rank.vote.contribution.digests);
    Group& group = groups[digests];
    auto& [veterans, newcomers, age] = group.support;
    ++(replica.newcomer ? newcomers : veterans);
    age = std::max(age, now_ - replica.since);
    group.members.push_back(&replica);
  }
  const auto best = groups.extract(
      std::ranges::max_element(groups, {}, [](const auto& entry) { return entry.second.support; }));
  if (groups.empty() && best.mapped().members.size() > 1 && repaired_in_ < head().round) repaired_.clear();
  for (const auto& [digests, group] : groups) {
    for (std::uint32_t rank = 0; rank < ranks_; ++rank) {
      const auto name = changed_by_script(rank, best.key()[rank], digests[rank]);
      if (!name) continue;
      stop_for_script(
          "After step " + std::to_string(head().step) + ", " + *name + " differs between replicas " +
          std::to_string(best.mapped().members[0]->id) + " and " + std::to_string(group.members[0]->id) +
          ". The script has not updated them alike. Let every update depend only on the gradient, "
          "step.number, step.loss and what is in the job's state.");
      return false;
    }
  }
  for (const auto& [digests, group] : groups) {
    for (Replica* replica : group.members) {
      distrust(*replica, Lapse::kCorrupt,
               "its state at step " + std::to_string(head().step) + " differs from the others'");
    }
  }
  return groups.empty();
}

}  // namespace viceroy::quorum
