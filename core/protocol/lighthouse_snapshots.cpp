// Going back to a snapshot. When no replica holds the last commit, the lighthouse waits for the restarted
// ones, and has each load the newest snapshot from its hosts' memory that belongs to the job's history.
#include <utility>

#include "protocol/lighthouse.h"

namespace viceroy::ft {
namespace {

constexpr std::size_t kMostEpochs = 256;

}  // namespace

Effects Lighthouse::forgo_snapshots(Time now) {
  now_ = now;
  snapshots_ = false;
  unsettled_ = true;
  return take_effects();
}

// The record is the last commit, or the one that the job has gone back to. Commits of one epoch follow each
// other, so an epoch's last round says which of them are still in the history.
void Lighthouse::note_history(const Record& record) {
  const std::uint64_t round = record.commit_id.round;
  if (history_.empty() || history_.back().epoch != record.epoch) {
    for (EpochEnd& end : history_) end.round = std::min(end.round, round);
    if (history_.size() == kMostEpochs) history_.erase(history_.begin());
    history_.push_back({record.epoch});
  }
  history_.back().round = round;
}

// Whether there are steps that only a snapshot may still have, and a replica will come back to look for one.
bool Lighthouse::expects_snapshots() const {
  if (!snapshots_ || (spec_ && spec_->external_loop) || !origin_.empty() || left_when_done_ ||
      !error_.empty())
    return false;
  // Once the job has had a commit, restarted replicas make no initial state.
  if (last_.initial()) return !stopping_ && rollback_point_.epoch == last_.epoch && last_.epoch > 0;
  if (!stopping_) return true;
  const bool settled = last_save_ && last_save_->commit_id == committed() && last_save_->settled;
  return !options_.staging_dir.empty() && !settled && saved_round_ != committed().round;
}

// A restart would cost the replica only the steps since its last snapshot.
bool Lighthouse::restorable(const Replica& replica) const {
  return snapshots_ && std::ranges::all_of(replica.ranks, [](const auto& entry) {
           return entry.second.heartbeat.restorable;
         });
}

// The live replicas have said what they hold.
void Lighthouse::look_for_snapshots() {
  if (!expects_snapshots()) return give_up();
  phase_ = Phase::kRestoring;
  phase_began_ = now_;
  lost_at_ = query_began_.value_or(now_);
  first_snapshot_answer_.reset();
  effects_.emplace_back(Restoring{});
  if (!newest_fallback()) dismiss_followers();  // Only a restarted replica loads a snapshot.
  greet_all();
}

void Lighthouse::ask_for_snapshot(Replica& replica) {
  if (!expects_snapshots() || std::exchange(replica.asked_for_snapshot, true)) return;
  for (auto& [index, rank] : replica.ranks) rank.join.digest.reset();  // Its initial state is overwritten.
  replica.advanced = now_;
  tell(replica, SnapshotQuery{history_});
}

bool Lighthouse::Replica::has_looked_for_snapshot() const {
  return membership == Membership::kJoining && asked_for_snapshot &&
         std::ranges::all_of(ranks, [](const auto& entry) { return entry.second.snapshot.has_value(); });
}

// What the replica has loaded, if all its ranks agree on it and the job has not abandoned it since.
const SnapshotAnswer* Lighthouse::snapshot_of(const Replica& replica) const {
  if (!replica.has_looked_for_snapshot()) return nullptr;
  const SnapshotAnswer& first = *replica.ranks.begin()->second.snapshot;
  const auto agrees = [&](const auto& entry) {
    const auto& record = entry.second.snapshot->record;
    return record && record->commit_id == first.record->commit_id;
  };
  const auto has_it = [&](const EpochEnd& end) {
    return end.epoch == first.record->epoch && first.record->commit_id.round <= end.round;
  };
  const bool good =
      first.record && std::ranges::all_of(replica.ranks, agrees) && std::ranges::any_of(history_, has_it);
  return good ? &first : nullptr;
}

const SnapshotAnswer* Lighthouse::newest_snapshot() const {
  const SnapshotAnswer* newest = nullptr;
  for (const auto& [id, replica] : replicas_) {
    const SnapshotAnswer* own = snapshot_of(replica);
    if (own && (!newest || own->record->commit_id.round > newest->record->commit_id.round)) newest = own;
  }
  return newest;
}

// The job cannot go on before some replica is back, so the first is waited for as long as it takes. The other
// members of the last commit may have newer snapshots, and are given `silence_timeout` to come.
bool Lighthouse::snapshots_are_due() {
  const SnapshotAnswer* const newest = newest_snapshot();
  if (newest && newest->record->commit_id == committed()) return false;
  bool any = newest_fallback() != nullptr;
  for (const auto& [id, replica] : replicas_) {
    const bool looking = replica.membership == Membership::kJoining && replica.asked_for_snapshot;
    if (looking && !replica.has_looked_for_snapshot()) return true;  // `watch` evicts one that hangs.
    any |= looking;
  }
  first_snapshot_answer_ = any ? std::optional(first_snapshot_answer_.value_or(now_)) : std::nullopt;
  if (!any) return !stopping_ || now_ - phase_began_ < options_.step_timeout;
  const auto is_back = [&](ReplicaId id) {
    const auto found = replicas_.find(id);
    return found != replicas_.end() && found->second.ranks.size() == ranks_;
  };
  return !std::ranges::all_of(last_.replicas, is_back) &&
         now_ - *first_snapshot_answer_ < options_.silence_timeout;
}

void Lighthouse::await_snapshots() {
  // A member of the lighthouse before this one has come late, and holds the last commit after all.
  if (std::ranges::any_of(replicas_, [&](const auto& entry) { return entry.second.kept == committed(); })) {
    phase_ = Phase::kTraining;
    return greet_all();
  }
  if (expects_snapshots() && snapshots_are_due()) return;
  snapshot_trouble_.clear();
  for (const auto& [id, replica] : replicas_) {
    if (replica.has_looked_for_snapshot() && snapshot_trouble_.empty())
      snapshot_trouble_ = replica.ranks.begin()->second.snapshot->trouble;
  }
  const SnapshotAnswer* const snapshot = newest_snapshot();
  const Record* const fallback = newest_fallback();
  if (!snapshot || (fallback && fallback->commit_id.round >= snapshot->record->commit_id.round))
    return give_up();
  const CommitId& found = snapshot->record->commit_id;
  effects_.emplace_back(Lost{committed().step, found.step, can_save() && !last_.initial(), true});
  if (options_.staging_dir.empty()) return go_back_to_snapshot(found);
  reported_snapshot_ = found;
  phase_ = Phase::kLost;
}

// No checkpoint is newer than that snapshot.
void Lighthouse::go_back_to_snapshot(CommitId reported) {
  const SnapshotAnswer* const snapshot = newest_snapshot();
  if (!snapshot || snapshot->record->commit_id != reported) {
    // Its replica has died meanwhile, and will load it again.
    phase_ = Phase::kRestoring;
    return greet_all();
  }
  // A fault that comes back at the same step may end the run, and snapshots end with the run.
  const bool repeats = rollback_point_.commit_id == reported && saved_round_ != reported.round;
  go_back_to_replica(*snapshot->record, snapshot->rebuilt ? Tier::kParity : Tier::kMemory);
  if (repeats) save_before_training_ = reported;
}

}  // namespace viceroy::ft
