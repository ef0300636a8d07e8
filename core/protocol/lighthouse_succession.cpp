// A new lighthouse learns the job from its members. The old one may have died at any point of telling them
// something, so even the ranks of one replica may differ in what they know. It may also be alive, on the far
// side of a partition, and must then commit no more.
#include <iterator>
#include <set>
#include <utility>

#include "protocol/lighthouse.h"

namespace viceroy::ft {

Effects Lighthouse::renew(Time as_of, bool heard, Time now) {
  now_ = now;
  leased_until_ = std::max(leased_until_, as_of + options_.lease);
  if (heard) owner_heard_ = std::max(owner_heard_, as_of);
  unsettled_ |= !running_;
  return take_effects();
}

// A successor goes on from one of this lighthouse's replicas, from a checkpoint, or from the start if it
// knows of no commit. Where none of these is possible, this lighthouse needs no lease. Otherwise it commits
// only under its lease, which a successor waits out. The lease alone is not enough:
// 1. A partition cuts this lighthouse and replica A off from the owner and replica B.
// 2. This lighthouse suspends B, and commits step n with A while its lease lasts.
// 3. When the lease has run out, a successor goes on from B, and commits another step n.
// So a lighthouse goes on without a replica only once its owner has heard of that loss.
bool Lighthouse::may_commit() const {
  if (options_.lease == Duration()) return true;
  if (std::ranges::any_of(missing_, [&](const auto& entry) { return entry.second > owner_heard_; }))
    return false;
  const bool irreplaceable =
      missing_.empty() && options_.staging_dir.empty() && first_commit_ && *first_commit_ <= owner_heard_;
  return irreplaceable || now_ < leased_until_;
}

bool Lighthouse::fenced() {
  if (may_commit()) {
    fenced_since_.reset();
    return false;
  }
  // The owner usually answers within a moment, so only a longer wait is logged, and only once.
  if (now_ - fenced_since_.emplace(fenced_since_.value_or(now_)) > options_.absence_timeout) {
    effects_.emplace_back(Fenced{committed().step});
    fenced_since_ = Time::max();
  }
  return true;
}

// Whether that member of the old epoch is known to have ended. A peer with no address comes from the log,
// which does not name incarnations, so a death that the owner has declared may be that of an earlier one.
bool Lighthouse::gone(const Peer& peer) const {
  if (const auto found = replicas_.find(peer.replica); found != replicas_.end()) {
    const Replica& replica = found->second;
    return !replica.ranks.begin()->second.join.rejoin ||
           (!peer.address.empty() && replica.incarnation > peer.incarnation);
  }
  const auto fence = lowest_incarnation_.find(peer.replica);
  return !peer.address.empty() && fence != lowest_incarnation_.end() && fence->second > peer.incarnation;
}

// Whether each of the replica's ranks has that record, or lacks only that one.
bool Lighthouse::continues(const Replica& replica, const Record& last) const {
  return replica.ranks.size() == ranks_ && std::ranges::all_of(replica.ranks, [&](const auto& entry) {
           const auto& rejoin = entry.second.join.rejoin;
           return rejoin &&
                  ((rejoin->last.commit_id == last.commit_id && rejoin->last.attempt == last.attempt) ||
                   (rejoin->view.epoch == last.epoch &&
                    chain_of(rejoin->last.commit_id.chain, last) == last.commit_id.chain));
         });
}

// Takes over the job, once enough ranks have joined to be sure of its last commit.
void Lighthouse::rebuild() {
  if (now_ - began_ < options_.predecessor_lease) return;
  // The history with the latest epoch wins, and not the longest one. A rollback starts a later epoch, so a
  // longer history from an earlier epoch was abandoned.
  const auto recency = [](const RejoinState& rejoin) {
    return std::pair(std::max(rejoin.view.epoch, rejoin.last.epoch), rejoin.last.commit_id.round);
  };
  RejoinState logged{.last = last_, .view = {last_.epoch}};
  for (const ReplicaId id : last_.replicas) logged.view.peers.push_back({id});
  const RejoinState* newest = &logged;
  const View* view = &logged.view;
  for (const auto& [id, replica] : replicas_) {
    for (const auto& [index, rank] : replica.ranks) {
      const auto& rejoin = rank.join.rejoin;
      if (rejoin && recency(*rejoin) >= recency(*newest)) newest = &*rejoin;
      if (rejoin && rejoin->view.epoch >= view->epoch) view = &rejoin->view;
    }
  }
  const auto holds = [&](const auto& entry) {
    return continues(entry.second, newest->last) &&
           std::ranges::all_of(entry.second.ranks,
                               [](const auto& rank) { return rank.second.join.rejoin->holds_state; });
  };
  std::set<ReplicaId> members;
  std::vector<Peer> absent;
  for (const Peer& peer : view->peers) {
    const auto found = replicas_.find(peer.replica);
    if (gone(peer)) continue;
    if (found != replicas_.end() && found->second.ranks.size() == ranks_) {
      members.insert(peer.replica);
    } else {
      absent.push_back(peer);
    }
  }
  const Duration waited = now_ - phase_began_;
  const bool grace_over = waited > options_.absence_timeout;
  // With no logged record to name the members, the first rank to come back may have an old view, in which it
  // seems to be the only member. So the others are given time to show up.
  if (!grace_over && (last_.epoch == 0 || view->peers.empty())) return;
  if (std::ranges::any_of(replicas_, holds)) {
    if (!absent.empty() && !(grace_over && members.size() > absent.size())) {
      if (waited <= options_.silence_timeout) return;
      // The absent members may be all that hold a later commit. Their supervisors will kill them and declare
      // them dead, and only then is it safe to go on without them.
      for (const Peer& peer : absent)
        effects_.emplace_back(
            Evicted{peer.replica, peer.incarnation, "it did not find the new lighthouse", true});
      phase_began_ = now_ - options_.absence_timeout;
      return;
    }
  } else if (!grace_over || (!absent.empty() && waited <= options_.step_timeout)) {
    return;
  }

  for (const Peer& peer : absent) miss(peer.replica);
  rollback_point_ = newest->rollback_point;
  // A rank that has a record also has all earlier ones that may not be logged.
  std::vector<Record> unlogged;
  std::set<std::uint64_t> rounds;
  for (const auto& [id, replica] : replicas_) {
    for (const auto& [index, rank] : replica.ranks) {
      const auto& rejoin = rank.join.rejoin;
      if (!rejoin) continue;
      highest_attempt_ = std::max(highest_attempt_, rejoin->attempt);
      if (rejoin->last.commit_id != newest->last.commit_id &&
          chain_of(rejoin->last.commit_id.chain, newest->last) != newest->last.commit_id.chain)
        continue;
      // The ranks mostly have the same records, and one copy is enough.
      std::ranges::copy_if(rejoin->unlogged, std::back_inserter(unlogged), [&](const Record& record) {
        return rounds.insert(record.commit_id.round).second;
      });
    }
  }
  const bool known = recency(*newest).first > 0;
  if (known) epoch_ = std::max(epoch_, ((recency(*newest).first >> kTermShift) + 1) << kTermShift);
  note_history(last_);
  catch_up(newest->last, std::move(unlogged));
  open_ended_ = known;
  phase_ = !known ? Phase::kNoInitialState : Phase::kTraining;
  awaits_first_state();
  phase_began_ = now_;
  epoch_outdated_ = true;

  std::vector<Replica*> back;
  for (auto next = replicas_.begin(); next != replicas_.end();) {
    Replica& replica = next++->second;
    const bool complete = replica.ranks.size() == ranks_;
    if (complete && replica.ranks.begin()->second.join.rejoin && take_back(replica)) back.push_back(&replica);
  }
  Rebuilt rebuilt{static_cast<std::uint32_t>(epoch_ >> kTermShift), committed().step};
  for (Replica* replica : back) {
    resume(*replica, members.contains(replica->id));
    if (replica->admitted()) rebuilt.replicas.push_back(replica->id);
  }
  if (known) effects_.emplace_back(std::move(rebuilt));
  // First find out whether the job is lost, so that no replica is welcomed to a state that nobody holds.
  advance();
  greet_all();
}

// Goes on to `last`, a commit of an earlier lighthouse. The owner is told of what the log lacks before it:
// some of these records, and perhaps the rollback to `rollback_point_`.
void Lighthouse::catch_up(const Record& last, std::vector<Record> unlogged) {
  bool went_back = rollback_point_.epoch > last_.epoch;  // The job went back, and the log does not say so.
  if (went_back)
    logged_ = rollback_point_.replicas.empty() ? rollback_point_.commit_id.round
                                               : std::min(logged_, rollback_point_.commit_id.round);
  const auto pass = [&](const Record& record) {
    if (record.start != last_.start) history_.clear();  // An earlier job's snapshots are of no use.
    last_ = record;
    note_history(record);
  };
  const auto report_rollback = [&] {
    effects_.emplace_back(Restored{rollback_point_});
    pass(rollback_point_);
  };
  std::ranges::sort(unlogged, {}, [](const Record& record) { return record.commit_id.round; });
  for (Record& record : unlogged) {
    if (record.commit_id.round <= logged_) continue;
    if (record.commit_id.round > rollback_point_.commit_id.round && std::exchange(went_back, false))
      report_rollback();
    pass(record);
    effects_.emplace_back(unlogged_.emplace_back(std::move(record)));
  }
  if (went_back) report_rollback();
  pass(last);
  logged_ = std::min(logged_, committed().round);
  highest_attempt_ = std::max(highest_attempt_, last_.attempt);
  added_ = last_.added;
}

// Sends the last commit to those of the replica's ranks that lack it. Evicts the replica, and returns false,
// if it has another history.
bool Lighthouse::take_back(Replica& replica) {
  const auto later_term = [&](const auto& entry) { return entry.second.join.rejoin->view.epoch > epoch_; };
  if (phase_ == Phase::kNoInitialState || !continues(replica, last_) ||
      std::ranges::any_of(replica.ranks, later_term)) {
    evict(replica, "its history is not the job's since the lighthouse was replaced", true);
    return false;
  }
  Commit commit{last_, logged_};
  commit.record.replicas.clear();
  for (auto& [index, rank] : replica.ranks) {
    RejoinState& rejoin = *rank.join.rejoin;
    highest_attempt_ = std::max(highest_attempt_, rejoin.attempt);
    if (rejoin.last.commit_id == committed()) continue;
    effects_.emplace_back(Send{{rank.link}, commit});
    rejoin.work.clear();
    rejoin.holds_state &= std::ranges::count(last_.replicas, replica.id) > 0;
  }
  return true;
}

// A member goes on with the work that it has, unless another replica has claimed some of it first.
void Lighthouse::resume(Replica& replica, bool member) {
  Ranges work;
  bool holds = true, doubt = false, same_layout = true;
  replica.has_held = true;
  reliability_.try_emplace(replica.id, committed().step);
  const std::uint64_t heal = replica.ranks.begin()->second.join.rejoin->heal;
  for (auto& [index, rank] : replica.ranks) {
    const RejoinState rejoin = *std::exchange(rank.join.rejoin, {});
    if (rejoin.work.size() > work.size()) work = rejoin.work;
    member &= rejoin.admitted;
    holds &= rejoin.holds_state;
    replica.has_held &= rejoin.has_held;
    doubt |= rejoin.heal != heal;
    same_layout &= rejoin.added == added_;
    if (rejoin.may_finish) {
      last_save_ = {.commit_id = committed(), .settled = true};
      verified_ = committed();
    }
    replica.heal = std::max(replica.heal, rejoin.heal);
  }
  const auto live = std::find(work.rbegin(), work.rend(), kDiscard).base();
  if (!pool_) pool_.emplace(last_.ledger, spec_->micro_batch);
  if (member && holds && same_layout && pool_->claim({live, work.end()})) {
    replica.discarded.assign(work.begin(), live);
    replica.batches.assign(live, work.end());
  } else {
    replica.discarded = joined(work, {kDiscard});
  }
  replica.advanced = now_;
  replica.membership = member && holds ? Membership::kAdmitted : Membership::kHealing;
  // The old lighthouse may have died when only some ranks had their work. Those wait in a collective for the
  // others, and can serve no healer meanwhile, so all get the longest list at once.
  if (replica.admitted()) return tell(replica, Attempt{.round = committed().round + 1, .work = work});
  if (holds) replica.kept = committed();
  // The suspension must come before the view. If this lighthouse died in between, the replica would have the
  // new epoch's view and still say that it is admitted, and the next successor would take it for a member.
  tell(replica, Suspended{committed().round + 1, replica.discarded});
  if (!epoch_outdated_) send_view({&replica});
  if (doubt) heal_again(replica);
}

}  // namespace viceroy::ft
