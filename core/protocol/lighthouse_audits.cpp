// What happens when the replicas' states differ. A fault of the hardware is repaired from the others, if it
// is clear which replica has it. If the script updates its replicas differently, the job stops: the script
// would do so again, and no replica's state is the right one.
#include <numeric>
#include <utility>

#include "protocol/lighthouse.h"

namespace viceroy::ft {
namespace {

constexpr int kMostDoubts = 8;

}  // namespace

std::string Lighthouse::name_of(std::size_t piece) const {
  return piece < names_.size() ? names_[piece] : "tensor " + std::to_string(piece);
}

void Lighthouse::blame_change(Replica& replica, std::uint32_t piece) {
  distrust(replica, SuspendReason::kCorrupt,
           "its state changed after its update of step " + std::to_string(committed().step) + ", in " +
               name_of(piece));
}

// Stops the job without a checkpoint, since no replica's state is known to be right.
void Lighthouse::stop_with(const std::string& error) {
  error_ = error;
  effects_.emplace_back(Diverged{committed().step, error});
  stopping_ = true;
  for (auto& [id, replica] : replicas_) {
    replica.resigns = true;
    replica.trusted_from = UINT64_MAX;
    if (replica.in_epoch()) discard(replica);
  }
}

// A vote has only one hash of the rank's digests. If the hashes differ, an audit fetches the digests to see
// where.
bool Lighthouse::states_agree() {
  const Replica* first = nullptr;
  for (const auto& [id, replica] : replicas_) {
    if (!replica.in_epoch()) continue;
    if (!first) first = &replica;
    for (const auto& [index, rank] : replica.ranks) {
      if (rank.vote.contribution.digest == first->ranks.at(index).vote.contribution.digest) continue;
      begin_audit();
      return false;
    }
  }
  if (repaired_in_ < committed().round) repaired_.clear();
  return true;
}

void Lighthouse::begin_audit() {
  audit_ = {next_serial(), now_};
  running_ = false;
  unsettled_ = true;
}

// A healer's copy does not match the digests that its donors took after their update, so a donor's state may
// have changed since. If an attempt is running, its votes will show whose. Otherwise the lighthouse begins an
// audit.
void Lighthouse::doubt(Replica& healer, const Doubt& doubt) {
  if (!healer.follows() || healer.admitted()) return;
  if (healer.in_epoch()) suspend(healer);  // The attempt would wait for a heal that cannot end.
  if (healer.kept == doubt.commit_id) {
    healer.kept.reset();
    healer.has_held = false;
    effects_.emplace_back(ReplicaSuspended{
        healer.id, SuspendReason::kCorrupt,
        "its state changed after its update of step " + std::to_string(doubt.commit_id.step)});
    unsettled_ = true;
    return;
  }
  if (doubt.commit_id != committed() || running_ || audit_) return;
  // The donors' scripts have left their loops, and are free to change the state.
  if (std::ranges::any_of(replicas_, [](const auto& entry) { return entry.second.may_finish; }))
    return remove(healer,
                  ending("the state of step " + std::to_string(committed().step) + " has been changed"));
  if (++healer.doubts <= kMostDoubts) return begin_audit();
  evict(healer, "its copy never matched the digests from its donors' last update", true);
}

// Runs any audit that is due. Returns true while it is open or has just been acted on, so that no attempt
// starts.
bool Lighthouse::audits() {
  VICEROY_CHECK(!running_);
  const bool last = spec_ && !spec_->external_loop && error_.empty() && (finished() || needs_last_save());
  if (!audit_ && last && verified_ != committed()) audit_ = {next_serial(), now_};
  if (!audit_) return false;
  std::vector<Replica*> answered;
  bool awaited = false;
  for (auto& [id, replica] : replicas_) {
    if (!replica.admitted() || replica.may_finish) continue;
    if (std::exchange(replica.audit, audit_->serial) != audit_->serial)
      tell(replica, Audit{committed(), audit_->serial});
    const auto has_answer = [&](const auto& entry) { return entry.second.audited.serial == audit_->serial; };
    if (std::ranges::all_of(replica.ranks, has_answer)) {
      answered.push_back(&replica);
    } else {
      awaited |= !silent(replica) || !stand_in_for(replica);
    }
  }
  // Once one replica has answered, the others get only a little longer. One that hangs in its last update
  // would otherwise hold up the end of the job for a whole step timeout.
  if (!answered.empty() && !audit_->first_answer) audit_->first_answer = now_ - audit_->began;
  const Duration patience =
      answered.empty() ? options_.step_timeout : 2 * *audit_->first_answer + options_.silence_timeout;
  if (awaited && now_ - audit_->began < patience) return true;
  audit_.reset();
  if (answered.empty()) {
    // Nobody has answered in time. Do not ask again; the save that follows has its own timeout.
    if (awaited) verified_ = committed();
    return false;
  }
  compare_states(answered);
  unsettled_ = true;
  return true;
}

// Returns the name of a tensor that the script has made differ: one that differs throughout, or in the very
// place that was last repaired. One flipped bit in a clipping norm also changes most tensors throughout, so
// the first such case is put down to the hardware, if a majority agrees on the state.
std::optional<std::string> Lighthouse::changed_by_script(std::uint32_t rank, const Digests& some,
                                                         const Digests& others, bool outvoted) {
  const std::size_t count = names_.size() * kDigestsPerPiece;
  if (some.size() != count || others.size() != count) return {};
  const auto alike =
      std::inner_product(some.begin(), some.end(), others.begin(), 0UL, std::plus(), std::equal_to());
  if (outvoted && !finished() && 2 * alike < count && spread_in_.value_or(last_.attempt) == last_.attempt) {
    spread_in_ = last_.attempt;
    return {};
  }
  if (const auto piece = differing_throughout(some, others)) return names_[*piece];
  // After the job has gone back, the same round comes again with a later attempt.
  const bool recurs = repaired_attempt_ != last_.attempt && committed().round >= repaired_in_;
  std::vector<std::size_t> places;
  for (std::size_t index = 0; index < count; ++index) {
    if (some[index] == others[index]) continue;
    if (recurs && repaired_.contains({rank, index})) return names_[index / kDigestsPerPiece];
    places.push_back(index);
  }
  if (!places.empty() && std::exchange(repaired_attempt_, last_.attempt) != last_.attempt) repaired_.clear();
  if (!places.empty()) repaired_in_ = committed().round;
  for (const std::size_t index : places) repaired_.emplace(rank, index);
  return {};
}

// A replica whose state has changed since its own update is to blame. Among the rest a majority decides. A
// newcomer may have copied the fault from its donor, and would double that donor's weight, so it counts only
// if all are newcomers.
void Lighthouse::compare_states(const std::vector<Replica*>& answered) {
  struct Group {
    std::vector<Digests> digests;
    std::vector<Replica*> members;
    int support = 0;
  };
  std::vector<Group> groups;
  for (Replica* replica : answered) {
    std::vector<Digests> digests;
    std::optional<std::uint32_t> changed;
    for (const auto& [index, rank] : replica->ranks) {
      digests.push_back(rank.audited.digests);
      changed = changed ? changed : rank.audited.changed;
    }
    if (changed) {
      blame_change(*replica, *changed);
      continue;
    }
    auto group = std::ranges::find(groups, digests, &Group::digests);
    if (group == groups.end()) group = groups.insert(group, {std::move(digests)});
    group->members.push_back(replica);
    group->support += !replica->newcomer;
  }
  if (groups.empty()) return;
  if (std::ranges::max(groups, {}, &Group::support).support == 0) {
    for (Group& group : groups) group.support = static_cast<int>(group.members.size());
  }
  std::ranges::stable_sort(groups, std::greater(), &Group::support);

  std::string difference;
  for (const Group& group : std::span(groups).subspan(1)) {
    for (std::uint32_t rank = 0; rank < ranks_; ++rank) {
      const Digests &ours = groups[0].digests[rank], &theirs = group.digests[rank];
      if (ours == theirs) continue;
      const auto by_script =
          changed_by_script(rank, ours, theirs, groups[0].support > std::max(1, groups[1].support));
      const auto place = static_cast<std::size_t>(std::ranges::mismatch(ours, theirs).in1 - ours.begin());
      difference = "After step " + std::to_string(committed().step) + ", " +
                   by_script.value_or(name_of(place / kDigestsPerPiece)) + " differs between replicas " +
                   std::to_string(groups[0].members[0]->id) + " and " + std::to_string(group.members[0]->id);
      if (by_script) {
        return stop_with(difference +
                         ". The script has not updated them alike. Let every update depend only on the "
                         "gradient, step.number, step.loss and what is in the job's state.");
      }
    }
  }
  if (groups.size() > 1 && groups[0].support == groups[1].support) return distrust_all(difference);
  for (const Group& group : std::span(groups).subspan(1)) {
    for (Replica* replica : group.members) {
      distrust(*replica, SuspendReason::kCorrupt,
               "its state at step " + std::to_string(committed().step) + " differs from the others'");
    }
  }
  verified_ = committed();
  for (Replica* replica : groups[0].members) {
    replica->voted_on = committed().round;
    pass_on_saved(*replica);
  }
}

// With no majority, no replica's state can be trusted. The job then has no holder, and goes back to its last
// checkpoint.
void Lighthouse::distrust_all(const std::string& difference) {
  const std::string reason = difference + ", and nothing shows which is right";
  if (!can_save()) return stop_with(reason + ". There is no checkpoint to go back to.");
  effects_.emplace_back(InDoubt{committed().step, committed().step, reason});
  for (auto& [id, replica] : replicas_) {
    if (!replica.follows()) continue;
    replica.trusted_from = committed().round + 1;
    pass_on_saved(replica);
    heal_again(replica);
  }
}

}  // namespace viceroy::ft
