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
  open_ended_ = false;
}

bool Lighthouse::in_history(const Record& record) const {
  return std::ranges::any_of(history_, [&](const EpochEnd& end) {
    return end.epoch == record.epoch && record.commit_id.round <= end.round;
  });
}

// The commit after which the backlog has the records that are new. That is the last one, unless the job has
// since gone back to an earlier one or to a checkpoint.
const CommitId& Lighthouse::fork_of(const Backlog& backlog) const {
  const Record& point = backlog.rollback_point;
  const bool went_back = point.epoch > last_.epoch;
  return went_back && (point.commit_id.round < committed().round || point.replicas.empty()) ? point.commit_id
                                                                                            : committed();
}

// Whether an earlier lighthouse made the snapshot's commit after the last one that is known here, and the
// snapshot has the record of every commit between the two.
bool Lighthouse::extends_history(const SnapshotAnswer& snapshot) const {
  const Record& own = *snapshot.record;
  if (!open_ended_ || own.epoch < last_.epoch || own.start != last_.start) return false;
  CommitId reached = fork_of(snapshot.backlog);
  for (const Record& record : snapshot.backlog.unlogged) {
    if (reached == own.commit_id) break;
    if (record.commit_id.round == reached.round + 1 &&
        chain_of(reached.chain, record) == record.commit_id.chain)
      reached = record.commit_id;
  }
  return reached == own.commit_id;
}

// Makes the snapshot's commit the last one. It takes a copy, since it may remove replicas.
void Lighthouse::extend_history(SnapshotAnswer snapshot) {
  auto& [unlogged, rollback_point] = snapshot.backlog;
  const std::uint64_t fork = fork_of(snapshot.backlog).round, end = snapshot.record->commit_id.round;
  std::erase_if(unlogged_, [&](const Record& each) { return each.commit_id.round > fork; });
  std::erase_if(unlogged, [&](const Record& each) {
    return each.commit_id.round <= fork || each.commit_id.round > end;
  });
  if (rollback_point.epoch > last_.epoch) rollback_point_ = rollback_point;
  catch_up(*snapshot.record, std::move(unlogged));
  pool_.reset();
  dismiss_followers();  // They have not been sent these commits.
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
  SnapshotQuery query{history_};
  if (open_ended_) query.history.back().round = SnapshotQuery::kOpenEnd;
  tell(replica, std::move(query));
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
  const bool good = first.record && std::ranges::all_of(replica.ranks, agrees) &&
                    (in_history(*first.record) || extends_history(first));
  return good ? &first : nullptr;
}

// The latest epoch wins, since a rollback that the log lacks may have abandoned a higher round.
const SnapshotAnswer* Lighthouse::newest_snapshot() const {
  const auto recency = [](const SnapshotAnswer& snapshot) {
    return std::pair(snapshot.record->epoch, snapshot.record->commit_id.round);
  };
  const SnapshotAnswer* newest = nullptr;
  for (const auto& [id, replica] : replicas_) {
    const SnapshotAnswer* own = snapshot_of(replica);
    if (own && (!newest || recency(*own) > recency(*newest))) newest = own;
  }
  return newest;
}

// The job cannot go on before some replica is back, so the first is waited for as long as it takes. The other
// members of the last commit may have newer snapshots, and are given `silence_timeout` to come.
bool Lighthouse::snapshots_are_due() {
  const SnapshotAnswer* const newest = newest_snapshot();
  if (newest && newest->record->commit_id == committed() && !open_ended_) return false;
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
  const CommitId found = snapshot->record->commit_id;
  if (!in_history(*snapshot->record)) extend_history(*snapshot);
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
