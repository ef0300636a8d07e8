// What happens when no replica holds the last commit. The job goes back to the newest state that a live
// replica, a snapshot or a checkpoint has, and the log always says so.
#include <utility>

#include "protocol/lighthouse.h"

namespace viceroy::ft {

// The commit that all of the replica's ranks have named in their Fallback, if they agree on one.
const Record* Lighthouse::fallback_of(const Replica& replica) const {
  const auto& first = replica.ranks.begin()->second.fallback.record;
  const auto agrees = [&](const auto& entry) {
    const auto& record = entry.second.fallback.record;
    return record && record->commit_id == first->commit_id;
  };
  const bool holds = answered(replica) && first && std::ranges::all_of(replica.ranks, agrees);
  return holds && !first->initial() && replica.has_held ? &*first : nullptr;
}

bool Lighthouse::answered(const Replica& replica) const {
  return query_began_ && replica.follows() && std::ranges::all_of(replica.ranks, [&](const auto& entry) {
           return entry.second.fallback.serial == fallback_query_;
         });
}

const Record* Lighthouse::newest_fallback() const {
  const Record* newest = nullptr;
  for (const auto& [id, replica] : replicas_) {
    const Record* record = fallback_of(replica);
    if (record && (!newest || record->commit_id.round > newest->commit_id.round)) newest = record;
  }
  return newest;
}

// Asks the followers what they hold, and waits for those that may hold anything.
void Lighthouse::ask_for_fallbacks() {
  const bool at_stake = !last_.initial() && origin_.empty() && !stopping_ && !left_when_done_;
  const auto may_hold = [](const auto& entry) { return entry.second.follows() && entry.second.has_held; };
  if (!at_stake || std::ranges::none_of(replicas_, may_hold)) return look_for_snapshots();
  if (!query_began_) {
    // A rank answers each serial once, so this must be a number that no earlier lighthouse has used.
    fallback_query_ = ++epoch_;
    epoch_outdated_ = true;
    query_began_ = now_;
  }
  bool unanswered = false;
  for (auto& [id, replica] : replicas_) {
    if (!replica.follows()) continue;
    if (replica.in_epoch()) suspend(replica);
    if (std::exchange(replica.fallback_query, fallback_query_) != fallback_query_)
      tell(replica, FallbackQuery{fallback_query_});
    const auto has_none = [&](const auto& entry) {
      return entry.second.fallback.serial == fallback_query_ && !entry.second.fallback.record;
    };
    unanswered |= replica.has_held && !answered(replica) && std::ranges::none_of(replica.ranks, has_none);
  }
  // A frozen replica is given longer to answer if the job would be lost without it.
  const Duration patience =
      checkpointed_ || newest_fallback() ? options_.silence_timeout : options_.step_timeout;
  if (!unanswered || now_ - *query_began_ > patience) look_for_snapshots();
}

// Nothing is lost if the last commit is the initial state or a checkpoint. Otherwise only the owner knows
// whether a checkpoint is newer than what the replicas hold.
void Lighthouse::give_up() {
  const bool lost = stopping_ || (!last_.initial() && origin_.empty());
  const bool ended = stopping_ || left_when_done_;
  const Record* const fallback = ended ? nullptr : newest_fallback();
  if (phase_ != Phase::kRestoring) lost_at_ = query_began_.value_or(now_);
  if (stopping_ || (lost && !left_when_done_)) {
    effects_.emplace_back(Lost{committed().step,
                               fallback ? std::optional(fallback->commit_id.step) : std::nullopt,
                               can_save() && !last_.initial() && origin_.empty(), false, snapshot_trouble_});
  }
  if (fallback && options_.staging_dir.empty()) return go_back_to_replica(*fallback);
  if (lost) phase_ = ended || options_.staging_dir.empty() ? Phase::kOver : Phase::kLost;
  if (!lost && origin_.empty()) phase_ = Phase::kNoInitialState;
  if (!fallback) dismiss_followers();
}

void Lighthouse::dismiss_followers() {
  query_began_.reset();
  const std::string reason = "no replica holds step " + std::to_string(committed().step) + " any more";
  for (auto next = replicas_.begin(); next != replicas_.end();) {
    Replica& replica = next++->second;
    if (!replica.follows()) {
      greet(replica);
    } else if (phase_ == Phase::kOver) {
      remove(replica, ending(reason));
    } else {
      evict(replica, reason, true);
    }
  }
}

Effects Lighthouse::restore(std::optional<Restored> checkpoint, Time now) {
  now_ = now;
  if (phase_ != Phase::kLost && phase_ != Phase::kNoInitialState) return {};
  if (const auto reported = std::exchange(reported_snapshot_, {});
      reported && (!checkpoint || checkpoint->record.commit_id.round <= reported->round)) {
    go_back_to_snapshot(*reported);
    return take_effects();
  }
  const Record* const fallback = newest_fallback();
  if (fallback && (!checkpoint || checkpoint->record.commit_id.round <= fallback->commit_id.round)) {
    go_back_to_replica(*fallback);
    return take_effects();
  }
  if (!checkpoint && query_began_)
    effects_.emplace_back(Lost{committed().step});  // The replica with the fallback has died meanwhile.
  if (!checkpoint) phase_ = Phase::kOver;
  if (query_began_) dismiss_followers();
  if (checkpoint) {
    checkpoint->record.replicas.clear();
    logged_ = checkpoint->record.commit_id.round;
    saved_round_ = logged_;
    checkpointed_ = true;
    effects_.emplace_back(go_back(std::move(*checkpoint)));
    phase_ = Phase::kGathering;
    awaits_first_state();
  }
  greet_all();
  return take_effects();
}

Effects Lighthouse::roll_back(std::optional<Restored> checkpoint, Time now) {
  now_ = now;
  unsettled_ = true;
  if (!std::exchange(rollback_due_, {}) || !checkpoint) return take_effects();
  const std::string reason = "the job goes back to step " + std::to_string(checkpoint->record.commit_id.step);
  for (auto next = replicas_.begin(); next != replicas_.end();) {
    if (Replica& replica = next++->second; replica.follows()) evict(replica, reason, true);
  }
  query_began_.reset();
  reported_snapshot_.reset();
  phase_ = Phase::kLost;
  return restore(std::move(checkpoint), now);
}

// Followers that have answered need no restart: they are welcomed again, and those that hold less heal.
void Lighthouse::go_back_to_replica(Record record, Tier tier) {
  record.replicas.clear();
  for (auto next = replicas_.begin(); next != replicas_.end();) {
    Replica& replica = next++->second;
    const SnapshotAnswer* const snapshot = snapshot_of(replica);
    const Record* const own = snapshot ? &*snapshot->record : fallback_of(replica);
    if (own && own->commit_id == record.commit_id) record.replicas.push_back(replica.id);
    if (replica.follows() && !answered(replica))
      evict(replica,
            "it did not answer when the job went back to step " + std::to_string(record.commit_id.step),
            true);
  }
  query_began_.reset();
  const Restored restored = go_back({.record = record, .tier = tier});
  phase_ = Phase::kTraining;
  for (auto& [id, replica] : replicas_) {
    const bool holds = std::ranges::count(record.replicas, id) > 0;
    if (replica.follows() || holds) welcome(replica, holds);
  }
  // The replicas are told before the owner. If the lighthouse dies in between, its successor learns of the
  // rollback from them and logs it. In the other order the log would have a rollback that no replica knows
  // of.
  effects_.emplace_back(restored);
  greet_all();
}

Restored Lighthouse::go_back(Restored origin) {
  // An attempt on top of the abandoned steps must not be able to commit afterwards.
  VICEROY_CHECK(!running_);
  Record& record = origin.record;
  // A successor follows the history with the latest epoch. So this one gets a later epoch than any abandoned
  // step, or a replica that still has those steps could bring them back.
  const std::uint64_t next_term = ((record.epoch >> kTermShift) + 1) << kTermShift;
  record.epoch = epoch_ = record.epoch > epoch_ ? next_term : epoch_ + 1;
  record.attempt = highest_attempt_ = std::max(highest_attempt_, record.attempt) + 1;
  epoch_outdated_ = true;
  phase_began_ = now_;
  origin.repeated = committed().step - std::min(committed().step, record.commit_id.step);
  origin.reason = std::exchange(snapshot_trouble_, {});
  last_ = rollback_point_ = record;
  note_history(record);
  if (saved_round_ > committed().round) saved_round_.reset();
  save_before_training_.reset();
  origin_ = origin.checkpoint;
  logged_ = std::min(logged_, committed().round);
  std::erase_if(unlogged_, [&](const Record& each) {
    return each.commit_id.round <= logged_ || each.commit_id.round > committed().round;
  });
  added_ = record.added;
  pool_.reset();
  last_save_.reset();
  suspects_.clear();
  audit_.reset();
  verified_.reset();
  forget_checks();
  for (auto& [id, reliability] : reliability_)
    reliability.passed_at = std::min(reliability.passed_at, committed().step);
  for (auto& [id, replica] : replicas_) {
    if (replica.membership == Membership::kReleased) replica.trusted_from = UINT64_MAX;
  }
  origin.took = now_ - std::exchange(lost_at_, {}).value_or(now_);
  return origin;
}

}  // namespace viceroy::ft
