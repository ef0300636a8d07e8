// A new lighthouse learns the job from its members. The old one may have died at any point of telling them
// something, so even the ranks of one replica may differ in what they know. It may also be alive, on the far
// side of a partition, and must then commit no more.
#include <set>
#include <utility>

#include "protocol/lighthouse.h"

namespace viceroy::ft {

Effects Lighthouse::renew(Time as_of, bool heard, Time now) {
  now_ = now;
  leased_until_ = std::max(leased_until_, as_of + options_.lease);
  if (heard) owner_heard_ = std::max(owner_heard_, as_of);
  unsettled_ |= !running_;
  return settled();
}

// A successor goes on from one of this lighthouse's replicas, from a checkpoint, or from the start if it
// knows of no commit. Where none of these can be, there is no successor. Otherwise the lease must hold, and a
// successor waits for it to run out. The lease alone would let both sides of a partition commit the same step
// in turn, so this one goes on without a replica only once its owner has heard of that.
bool Lighthouse::may_commit() const {
  if (options_.lease == Duration()) return true;
  if (std::ranges::any_of(missing_, [&](const auto& entry) { return entry.second > owner_heard_; }))
    return false;
  const bool irreplaceable =
      missing_.empty() && options_.drafts.empty() && first_commit_ && *first_commit_ <= owner_heard_;
  return irreplaceable || now_ < leased_until_;
}

bool Lighthouse::fenced() {
  if (may_commit()) {
    fenced_since_.reset();
    return false;
  }
  // The owner's answer usually takes a moment, which is no news.
  if (now_ - fenced_since_.emplace(fenced_since_.value_or(now_)) > options_.absence_timeout) {
    effects_.emplace_back(Fenced{head().step});
    fenced_since_ = Time::max();
  }
  return true;
}

// An incarnation of zero may stand for any that has held the state.
bool Lighthouse::gone(const Peer& peer) const {
  if (const auto found = replicas_.find(peer.replica); found != replicas_.end()) {
    const Replica& replica = found->second;
    return !replica.ranks.begin()->second.join.past ||
           (!peer.address.empty() && replica.incarnation > peer.incarnation);
  }
  const auto fence = lowest_incarnation_.find(peer.replica);
  return !peer.address.empty() && fence != lowest_incarnation_.end() && fence->second > peer.incarnation;
}

// Whether all its ranks have that record, or lack only that one.
bool Lighthouse::continues(const Replica& replica, const Record& last) const {
  return replica.ranks.size() == ranks_ && std::ranges::all_of(replica.ranks, [&](const auto& entry) {
           const auto& past = entry.second.join.past;
           return past && ((past->last.head == last.head && past->last.attempt == last.attempt) ||
                           (past->view.epoch == last.epoch &&
                            chain_of(past->last.head.chain, last) == last.head.chain));
         });
}

void Lighthouse::rebuild() {
  if (now_ - began_ < options_.predecessor_lease) return;
  // The latest epoch has the last word: a longer history from an earlier one was abandoned.
  const auto recency = [](const Past& past) {
    return std::pair(std::max(past.view.epoch, past.last.epoch), past.last.head.round);
  };
  Past logged{.last = last_, .view = {last_.epoch}};
  for (const ReplicaId id : last_.replicas) logged.view.peers.push_back({id});
  const Past* newest = &logged;
  const View* view = &logged.view;
  for (const auto& [id, replica] : replicas_) {
    for (const auto& [index, rank] : replica.ranks) {
      const auto& past = rank.join.past;
      if (past && recency(*past) >= recency(*newest)) newest = &*past;
      if (past && past->view.epoch >= view->epoch) view = &past->view;
    }
  }
  const auto holds = [&](const auto& entry) {
    return continues(entry.second, newest->last) &&
           std::ranges::all_of(entry.second.ranks,
                               [](const auto& rank) { return rank.second.join.past->holds_state; });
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
  // With no record to go by, the first to come back may be stale and all that it knows of.
  if (!grace_over && (last_.epoch == 0 || view->peers.empty())) return;
  if (std::ranges::any_of(replicas_, holds)) {
    if (!absent.empty() && !(grace_over && members.size() > absent.size())) {
      if (waited <= options_.silence_timeout) return;
      // Their supervisors will kill them, and say so.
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
  lineage_ = newest->lineage;
  bool went_back = lineage_.epoch > last_.epoch;  // And that is not logged.
  if (went_back)
    logged_ = lineage_.replicas.empty() ? lineage_.head.round : std::min(logged_, lineage_.head.round);
  // Whoever has a record has all before it that may not be logged.
  std::map<std::uint64_t, Record> records;
  for (const auto& [id, replica] : replicas_) {
    for (const auto& [index, rank] : replica.ranks) {
      const auto& past = rank.join.past;
      if (!past) continue;
      highest_attempt_ = std::max(highest_attempt_, past->attempt);
      if (past->last.head != newest->last.head &&
          chain_of(past->last.head.chain, newest->last) != newest->last.head.chain)
        continue;
      for (const Record& record : past->unlogged) {
        if (record.head.round > logged_) records.try_emplace(record.head.round, record);
      }
    }
  }
  for (auto& [round, record] : records) {
    if (round > lineage_.head.round && std::exchange(went_back, false))
      effects_.emplace_back(Restored{lineage_});
    effects_.emplace_back(unlogged_.emplace_back(std::move(record)));
  }
  if (went_back) effects_.emplace_back(Restored{lineage_});
  const bool known = recency(*newest).first > 0;
  if (known) epoch_ = std::max(epoch_, ((recency(*newest).first >> kTermShift) + 1) << kTermShift);
  last_ = Record(newest->last);
  logged_ = std::min(logged_, head().round);
  highest_attempt_ = std::max(highest_attempt_, last_.attempt);
  phase_ = !known ? Phase::kUnfounded : Phase::kTraining;
  awaits_first_state();
  phase_began_ = now_;
  epoch_outdated_ = true;
  added_ = last_.added;

  std::vector<Replica*> back;
  for (auto next = replicas_.begin(); next != replicas_.end();) {
    Replica& replica = next++->second;
    const bool complete = replica.ranks.size() == ranks_;
    if (complete && replica.ranks.begin()->second.join.past && take_back(replica)) back.push_back(&replica);
  }
  Rebuilt rebuilt{static_cast<std::uint32_t>(epoch_ >> kTermShift), head().step};
  for (Replica* replica : back) {
    resume(*replica, members.contains(replica->id));
    if (replica->admitted()) rebuilt.replicas.push_back(replica->id);
  }
  if (known) effects_.emplace_back(std::move(rebuilt));
  advance();  // The job may be lost, and newcomers must not be welcomed to it.
  greet_all();
}

// Brings its ranks to the head, or else evicts it.
bool Lighthouse::take_back(Replica& replica) {
  const auto later_term = [&](const auto& entry) { return entry.second.join.past->view.epoch > epoch_; };
  if (phase_ == Phase::kUnfounded || !continues(replica, last_) ||
      std::ranges::any_of(replica.ranks, later_term)) {
    evict(replica, "its history is not the job's since the lighthouse was replaced", true);
    return false;
  }
  Commit commit{last_, logged_};
  commit.record.replicas.clear();
  for (auto& [index, rank] : replica.ranks) {
    Past& past = *rank.join.past;
    highest_attempt_ = std::max(highest_attempt_, past.attempt);
    if (past.last.head == head()) continue;
    effects_.emplace_back(Send{{rank.link}, commit});
    past.work.clear();
    past.holds_state &= std::ranges::count(last_.replicas, replica.id) > 0;
  }
  return true;
}

// A member goes on with the work that it has, unless another has some of it too.
void Lighthouse::resume(Replica& replica, bool member) {
  Ranges work;
  bool holds = true, doubt = false, same_sum = true;
  replica.has_held = true;
  reliability_.try_emplace(replica.id, head().step);
  const std::uint64_t heal = replica.ranks.begin()->second.join.past->heal;
  for (auto& [index, rank] : replica.ranks) {
    const Past past = *std::exchange(rank.join.past, {});
    if (past.work.size() > work.size()) work = past.work;
    member &= past.admitted;
    holds &= past.holds_state;
    replica.has_held &= past.has_held;
    doubt |= past.heal != heal;
    same_sum &= past.added == added_;
    if (past.may_finish) {
      last_save_ = {.head = head(), .settled = true};
      verified_ = head();
    }
    replica.heal = std::max(replica.heal, past.heal);
  }
  const auto live = std::find(work.rbegin(), work.rend(), kDiscard).base();
  if (!pool_) pool_.emplace(last_.ledger, course_->micro_batch);
  if (member && holds && same_sum && pool_->claim({live, work.end()})) {
    replica.voided.assign(work.begin(), live);
    replica.batches.assign(live, work.end());
  } else {
    replica.voided = joined(work, {kDiscard});
  }
  replica.advanced = now_;
  replica.standing = member && holds ? Standing::kAdmitted : Standing::kHealing;
  // A rank that has begun the work may be in a collective, where it can donate nothing until the rest follow.
  if (replica.admitted()) return tell(replica, Attempt{.round = head().round + 1, .work = work});
  if (holds) replica.kept = head();
  // In this order: the next successor takes whoever has an epoch's view to know whether it is a member.
  tell(replica, Suspended{head().round + 1, replica.voided});
  if (!epoch_outdated_) send_view({&replica});
  if (doubt) heal_again(replica);
}

}  // namespace viceroy::ft
