#include "protocol/voter.h"

#include <utility>

#include "base/overloaded.h"
#include "protocol/pool.h"

namespace viceroy::ft {

bool Voter::Round::discard_due() const {
  return std::find(work.begin() + static_cast<std::ptrdiff_t>(entry), work.end(), kDiscard) != work.end();
}

Plan Voter::plan_for(std::uint64_t attempt) const {
  const CommitId& commit_id = announced_.commit_id;
  return {attempt, view_, commit_id.round + 1, spec_.ends_after(commit_id.step), read_timeout()};
}

void Voter::receive(const FromLighthouse& message) {
  if (dismissal_ || release_) return;
  Round& open = rounds_.back();
  const std::uint64_t round = announced_.commit_id.round + 1;
  std::visit(Overloaded{
                 [&](const Welcome& welcome) { on_welcome(welcome); },
                 [&](const View& view) {
                   if (view.epoch <= view_->epoch) return;
                   view_ = std::make_shared<View>(view);
                   open.plan.reset();
                   fallback_query_ = 0;
                 },
                 [&](const HealAgain& again) {
                   if (again.heal <= heal_) return;
                   heal_ = again.heal;
                   holds_state_ = has_held_ = false;
                   reported_.reset();
                 },
                 [&](const Admitted&) { admitted_ = holds_state_ = has_held_ = true; },
                 [&](const Suspended& suspended) {
                   if (suspended.round != round || suspended.work.size() <= open.work.size()) return;
                   open.work = suspended.work;
                   if (admitted_) open.admitted_until = open.work.size();
                   open.works = admitted_ = false;
                   open.plan.reset();
                   reported_.reset();
                 },
                 [&](const Attempt& attempt) {
                   if (attempt.round != round) return;
                   if (attempt.attempt == 0 && attempt.work.size() > open.work.size())
                     open.work = attempt.work;
                   if (attempt.epoch != view_->epoch || attempt.attempt <= newest_attempt_) return;
                   newest_attempt_ = attempt.attempt;
                   // The rank must finish again, so that each vote has a digest that was taken in its own
                   // attempt.
                   if (!spec_.external_loop) open.contribution.reset();
                   open.works = true;
                   open.work = attempt.work;
                   open.added = attempt.added;
                   open.plan = plan_for(attempt.attempt);
                 },
                 [&](const StepAborted& aborted) { aborted_ = aborted; },
                 [&](const FallbackQuery& fallback_query) { fallback_query_ = fallback_query.serial; },
                 [&](const Commit& commit) { on_commit(commit); },
                 [&](const Released& released) { release_ = released; },
                 [&](const Dismissed& dismissed) { dismissal_ = dismissed; },
                 [&](const HeartbeatReply& reply) { heal_paused_ = reply.pause_heal; },
                 [&](const Save& save) { save_ = save; },
                 [&](const Audit& audit) { audit_ = audit; },
                 [&](const MayFinish&) { may_finish_ = true; },
                 [&](const SnapshotQuery& query) {
                   if (!std::exchange(asked_for_snapshot_, true)) snapshot_query_ = query;
                 },
                 [](const Probe&) {},
             },
             message);
}

// A second Welcome comes only after the rank has answered a FallbackQuery, so the thread that trains has no
// work in hand.
void Voter::on_welcome(const Welcome& welcome) {
  if (welcome_ && welcome.last.epoch <= welcome_->last.epoch) return;
  if (behind()) {
    dismissal_ = {"it was sent back to an earlier step before it had applied the later ones"};
    return;
  }
  welcome_ = welcome;
  announced_ = applied_ = welcome.last;
  unlogged_.assign(welcome.unlogged.begin(), welcome.unlogged.end());
  has_held_ = holds_state_ = welcome.holds_state;
  rounds_.front() = {.added = welcome.last.added};
  reported_.reset();
  fallback_query_ = 0;
}

void Voter::on_commit(Commit commit) {
  Record& record = commit.record;
  if (record.commit_id.round <= announced_.commit_id.round) return;
  for (const Peer& peer : view_->peers) record.replicas.push_back(peer.replica);
  Round& open = rounds_.back();
  if (!welcome_ || record.commit_id.round != announced_.commit_id.round + 1 ||
      chain_of(announced_.commit_id.chain, record) != record.commit_id.chain) {
    dismissal_ = {"the commit of step " + std::to_string(record.commit_id.step) +
                  " does not follow from its state"};
  } else if (admitted_ && (open.voted != record.attempt || open.unreachable)) {
    dismissal_ = {"step " + std::to_string(record.commit_id.step) + " was committed without its vote"};
  } else if (rounds_.size() > kMaxRoundsBehind) {
    dismissal_ = {"it fell too far behind the job"};
  } else {
    open.plan = plan_for(record.attempt);
    announced_ = record;
    holds_state_ = admitted_;
    unlogged_.push_back(record);
    while (!unlogged_.empty() && unlogged_.front().commit_id.round <= commit.logged) unlogged_.pop_front();
    open.added = record.added;
    open.commit = std::move(commit);
    rounds_.push_back({.added = announced_.added});
  }
}

std::optional<RejoinState> Voter::rejoin_state() const {
  if (!welcome_) return {};
  return RejoinState{announced_,
                     {unlogged_.begin(), unlogged_.end()},
                     *view_,
                     newest_attempt_,
                     rounds_.back().work,
                     admitted_,
                     holds_state_,
                     heal_,
                     has_held_,
                     welcome_->rollback_point,
                     may_finish_,
                     rounds_.back().added};
}

std::optional<Save> Voter::take_save() {
  if (!save_ || save_->commit_id.round > applied_.commit_id.round) return {};
  const auto save = std::exchange(save_, {});
  return save->commit_id == applied_.commit_id ? save : std::nullopt;
}

std::optional<Audit> Voter::take_audit() {
  if (!audit_ || audit_->commit_id.round > applied_.commit_id.round) return {};
  const auto audit = std::exchange(audit_, {});
  return audit->commit_id == applied_.commit_id ? audit : std::nullopt;
}

std::optional<std::uint64_t> Voter::take_fallback_query() {
  if (fallback_query_ == 0 || std::exchange(answered_query_, fallback_query_) == fallback_query_) return {};
  return fallback_query_;
}

bool Voter::admitted() const {
  const Round& round = rounds_.front();
  return round.entry < round.admitted_until || (behind() ? round.works : admitted_);
}

Voter::Work Voter::next() {
  Round& round = rounds_.front();
  if (!round.all_taken()) {
    round.contribution.reset();
    auto entry = round.work.begin() + static_cast<std::ptrdiff_t>(round.entry);
    if (*entry == kDiscard) {
      ++round.entry;
      round.index = 0;
      return Discard{};
    }
    if (entry->first == entry->end) {
      ++round.entry;
      return TakeFingerprint{entry->first};
    }
    const std::uint64_t left = count_of({entry, std::find(entry, round.work.end(), kDiscard)}) - round.offset;
    const Batch batch{entry->first + round.offset, round.index, round.index + left, !round.discard_due()};
    ++round.index;
    if (entry->first + ++round.offset == entry->end) {
      ++round.entry;
      round.offset = 0;
    }
    return batch;
  }
  if (round.works && !round.contribution) return FinishWork{};
  if (!round.commit) return {};
  const Commit& commit = *round.commit;
  // The rank applies each commit once and in order. `on_commit` and `on_welcome` refuse anything else.
  VICEROY_CHECK(commit.record.commit_id.round == applied_.commit_id.round + 1);
  Apply apply{commit.record,          std::move(*round.plan), !round.works,
              commit.writer == self_, commit.followed,        applied_.attempt};
  applied_ = commit.record;
  rounds_.pop_front();
  return apply;
}

void Voter::finish_work(const Contribution& contribution) { rounds_.front().contribution = contribution; }

std::optional<Plan> Voter::reducible() const {
  const Round& round = rounds_.front();
  // In DiLoCo a replica is never given more work in a round, so the all-reduce may start before its last
  // micro-batches.
  const bool settled = spec_.sync_every ? !round.discard_due() : round.all_taken();
  return !dismissal_ && !round.commit && settled ? round.plan : std::nullopt;
}

void Voter::reduced(std::uint64_t attempt, std::optional<ReplicaId> unreachable,
                    const std::optional<memory::Sketch>& result) {
  Round& round = rounds_.front();
  if (attempt <= round.reduced) return;
  round.reduced = attempt;
  round.unreachable = unreachable;
  round.result = result;
}

std::optional<Vote> Voter::vote() {
  Round& round = rounds_.front();
  const std::uint64_t attempt = work_done_in();
  if (!attempt || round.reduced != attempt || round.voted == attempt) return {};
  round.voted = attempt;
  return Vote{round.plan->view->epoch, attempt, round.unreachable, *round.contribution, round.result};
}

std::optional<Ready> Voter::ready() {
  if (admitted() || !idle() || std::exchange(reported_, applied_.commit_id) == applied_.commit_id) return {};
  has_held_ = true;
  return Ready{applied_.commit_id, heal_};
}

std::uint64_t Voter::work_done_in() const {
  const auto plan = reducible();
  return plan && rounds_.front().all_taken() && rounds_.front().contribution ? plan->attempt : 0;
}

}  // namespace viceroy::ft
