// From the assignment of a round to its commit.
#include <cmath>
#include <utility>

#include "protocol/lighthouse.h"

namespace viceroy::ft {
namespace {

constexpr int kMostBadResults = 3;
constexpr std::uint64_t kForgiveEvery = 64;  // Rounds.
// By how many micro-batches' time a newcomer starts late: it applies the last commit after the others, and
// its caches are cold. If its GPU has yet to load the kernels, it is taken to be a whole share late.
constexpr double kNewcomerIsLate = 0.5;

}  // namespace

std::uint64_t Lighthouse::steps_in_round() const {
  return std::min<std::uint64_t>(std::max(spec_->sync_every, 1U), spec_->steps - committed().step);
}

// Starts an attempt, if none is running and one can be.
void Lighthouse::advance() {
  if (phase_ == Phase::kNoInitialState && stopping_) return give_up();
  if (phase_ == Phase::kRestoring) return await_snapshots();
  if (phase_ != Phase::kGathering && phase_ != Phase::kTraining) return;
  const bool testing_paths = tests_paths();
  if (!testing_paths) leave_out_for_paths();
  if (running_) return;
  if (rollback_due_ && now_ < *rollback_due_) return;
  rollback_due_.reset();
  const bool saving = audits() || awaits_last_save();
  if (!saving) {
    let_finish();
    release_resigned();
  }
  suspend_surplus();
  const bool waits = waits_for_heals();
  const std::vector<Replica*> members = fill_epoch();
  // Invited replicas do not count as holders, since each still needs a donor for the end of its heal.
  if (std::ranges::none_of(members, &Replica::admitted)) {
    // A released replica that has finished stays until the run ends. So a job that is stopping must not wait
    // for it.
    const auto holds = [&](const auto& entry) {
      return entry.second.kept == committed() && (!stopping_ || entry.second.follows());
    };
    if (std::ranges::none_of(replicas_, holds)) ask_for_fallbacks();
    return;
  }
  if (members.size() >= wanted_ || now_ - phase_began_ >= options_.start_grace) phase_ = Phase::kTraining;
  const auto needs_donors = [](const auto& entry) {
    return entry.second.follows() && !entry.second.admitted() && !entry.second.initial_holder;
  };
  if (epoch_outdated_ && (phase_ == Phase::kTraining || std::ranges::any_of(replicas_, needs_donors)))
    announce();
  if (phase_ != Phase::kTraining || finished() || committed().round - logged_ >= options_.max_unlogged)
    return;
  const bool was_waiting = std::exchange(waiting_, members.size() < min_replicas());
  if (waiting_) {
    if (!was_waiting && !left_when_done_) effects_.emplace_back(Waiting{members.size(), min_replicas()});
    return;
  }
  if (spec_->external_loop) {
    for (Replica* member : members) {
      if (!member->admitted() && !member->awaited_since) begin_wait(*member, member->lag());
    }
    if (!std::ranges::all_of(members, &Replica::admitted)) return;
  }
  if (saving || testing_paths || waits || fenced()) return;
  if (third_due_ && now_ < *third_due_ && wanted_ > 2 && members.size() < 3) return;
  assign_work(members);
  attempt_ = ++highest_attempt_;
  running_ = true;
  skipping_ = false;
  round_began_ = round_advanced_ = now_;
  first_work_done_.reset();
  votes_missing_ = members.size() * ranks_;
  for (const Replica* member : members) {
    if (member->admitted()) send_attempt(*member);
  }
}

// After a scaling down, members stand by as soon as they have no work in hand.
void Lighthouse::suspend_surplus() {
  auto count = std::ranges::count_if(replicas_, [](const auto& entry) { return entry.second.admitted(); });
  for (auto next = replicas_.rbegin(); next != replicas_.rend() && count > wanted_ && !finished(); ++next) {
    if (!next->second.admitted() || !next->second.batches.empty()) continue;
    suspend(next->second);
    --count;
  }
}

// Brings healers that hold the last commit into the epoch, and returns the members. In DiLoCo none enters
// once a round has begun, unless members are lacking, since the others would wait a whole round for it.
std::vector<Lighthouse::Replica*> Lighthouse::fill_epoch() {
  std::size_t count = 0, admitted = 0;
  bool assigned = false;
  for (const auto& [id, replica] : replicas_) {
    count += replica.in_epoch();
    admitted += replica.admitted();
    assigned |= !replica.batches.empty();
  }
  const bool open =
      spec_ && (!spec_->sync_every || spec_->external_loop || !assigned || admitted < options_.min_replicas);
  std::vector<Replica*> members;
  for (auto& [id, replica] : replicas_) {
    if (open && replica.membership == Membership::kHealing && !silent(replica) && !replica.cut_off) {
      const bool ready = replica.ready_at(committed());
      const bool needed = (count < wanted_ && !paths_untested(replica)) || finished() || admitted == 0;
      const bool asks = replica.asks(committed()) && admitted > 0 && shrunk_round_ != committed().round + 1;
      if (needed && (ready || asks)) {
        invite(replica);
        ++count;
      }
      if (needed && ready) {
        admit(replica);
        ++admitted;
      }
    }
    if (replica.in_epoch()) members.push_back(&replica);
  }
  return members;
}

void Lighthouse::assign_work(const std::vector<Replica*>& members) {
  if (!pool_) pool_.emplace(last_.ledger, spec_->micro_batch);
  const double usual = static_cast<double>(spec_->micro_batches) / wanted_;
  if (spec_->sync_every) {
    for (Replica* member : members) {
      const double per_step = std::max(1.0, std::round(std::ceil(usual) / member->pace.slowdown()));
      if (member->batches.empty())
        pool_->take(static_cast<std::uint64_t>(per_step) * steps_in_round(), member->batches);
    }
    return;
  }
  std::vector<Share> shares;
  shares.reserve(members.size());
  for (const Replica* member : members) {
    const double late = member->cold ? std::max(usual, kNewcomerIsLate) : kNewcomerIsLate;
    shares.push_back({count_of(member->batches), member->pace.slowdown(), member->newcomer ? late : 0,
                      member->newcomer || member->pace.due_for_sample(usual)});
  }
  const bool first = std::ranges::all_of(
      members, [](const Replica* each) { return each->batches.empty() && each->discarded.empty(); });
  share_out(shares, spec_->micro_batches);
  for (std::size_t index = 0; index < members.size(); ++index) {
    Ranges& batches = members[index]->batches;
    pool_->take(shares[index].count - count_of(batches), batches);
  }
  if (first) assign_checks(members);
}

void Lighthouse::send_attempt(const Replica& replica) {
  tell(replica,
       Attempt{epoch_, committed().round + 1, attempt_, joined(replica.discarded, replica.batches), added_});
}

void Lighthouse::vote(Replica& replica, Rank& rank, const Vote& vote) {
  // A vote for an earlier attempt is for a sum over other members or other micro-batches, so it must not
  // count.
  if (!running_ || vote.epoch != epoch_ || vote.attempt != attempt_) return;
  if (!replica.admitted() || rank.vote.attempt == attempt_) return;
  if (vote.unreachable) return blame_read(replica, *vote.unreachable);
  if (vote.contribution.changed) return blame_change(replica, *vote.contribution.changed);
  if (grow_send_buffers(vote.contribution.wanted)) return;
  if (!vote.contribution.finite && !accept_not_finite(replica)) return;
  rank.vote = vote;
  if (--votes_missing_ > 0) return;
  const bool passed = may_commit() && (spec_->external_loop ||
                                       (states_agree() && (skipping_ || (sums_hold() && gradients_hold()))));
  // The checks may have evicted a replica outside the epoch, from which a successor could go on. So the
  // lighthouse must ask again whether it may commit.
  if (passed && may_commit()) return commit();
  running_ = false;
}

// Returns whether the vote counts. A gradient that is not finite may come from the replica or from the data.
// The lighthouse first blames the replica, and gives its micro-batches to another. If they fail there too,
// the data is the cause, and the round is committed as skipped.
bool Lighthouse::accept_not_finite(Replica& replica) {
  if (spec_->external_loop) return abort_step();
  Replica* const stand_in = stand_in_for(replica);
  const bool can_pass_on = stand_in && !spec_->sync_every;
  for (const auto& [id, batches] : suspects_) {
    if ((id == replica.id && can_pass_on) || !overlap(batches, replica.batches)) continue;
    if (id != replica.id && replicas_.contains(id)) replicas_.at(id).bad_results = 0;
    skipping_ = true;
  }
  if (skipping_) return true;
  const Ranges batches = suspects_.emplace_back(replica.id, replica.batches).second;
  if (!stand_in) {
    discard(replica);
    return false;
  }
  distrust(replica, SuspendReason::kNotFinite,
           "its gradient for step " + std::to_string(committed().step + steps_in_round()) + " is not finite");
  if (can_pass_on && pool_->claim(batches)) stand_in->batches = joined(stand_in->batches, batches);
  return false;
}

void Lighthouse::disagree(const Mismatch& mismatch) {
  if (!running_ || mismatch.attempt != attempt_ || std::exchange(disagreed_in_, attempt_) == attempt_) return;
  effects_.emplace_back(Disagreed{committed().step + 1, mismatch.cause});
  abort_step(mismatch.cause);
}

// Has a Participants' round committed as skipped. Returns true, since the vote that asked for that counts.
bool Lighthouse::abort_step(const std::string& mismatch) {
  if (std::exchange(skipping_, true) && mismatch.empty()) return true;
  for (const auto& [id, replica] : replicas_) {
    if (replica.in_epoch()) tell(replica, StepAborted{attempt_, mismatch});
  }
  return true;
}

// Suspends a replica whose state or gradient was wrong, and has it heal.
void Lighthouse::distrust(Replica& replica, SuspendReason kind, const std::string& reason) {
  if (++replica.bad_results >= kMostBadResults)
    return evict(replica, reason + ", its third such fault of late", true);
  effects_.emplace_back(ReplicaSuspended{replica.id, kind, reason});
  replica.trusted_from = committed().round + 1;
  pass_on_saved(replica);
  heal_again(replica);
  // After the last step the members must wait for this heal. Their scripts would otherwise go on, and might
  // change the state that it needs.
  if (finished()) replica.awaited_since = now_;
}

// Returns whether any of these tensors is new. If so, every member does its work again, into a send buffer
// that has room for them.
bool Lighthouse::grow_send_buffers(const Ranges& wanted) {
  Ranges all = merged(joined(added_, wanted));
  if (all == added_) return false;
  added_ = std::move(all);
  for (auto& [id, replica] : replicas_) {
    if (replica.in_epoch()) discard(replica);
  }
  epoch_outdated_ = true;  // The buffers will move, and readers look a buffer up afresh only in a new epoch.
  return true;
}

void Lighthouse::update_paces() {
  std::vector<std::pair<double, Replica*>> costs;
  for (auto& [id, replica] : replicas_) {
    if (!replica.in_epoch() || replica.newcomer) continue;
    double busy = 0;
    for (const auto& [index, rank] : replica.ranks)
      busy = std::max(busy, rank.vote.contribution.busy_seconds);
    if (replica.batches.empty()) {
      replica.pace.idled(steps_in_round());
    } else if (busy > 0) {
      costs.emplace_back(busy / static_cast<double>(count_of(replica.batches)), &replica);
    }
  }
  if (costs.size() < 2) return;
  const auto middle = costs.begin() + (std::ssize(costs) - 1) / 2;
  std::ranges::nth_element(costs, middle, {}, [](const auto& entry) { return entry.first; });
  for (const auto& [cost, replica] : costs) {
    if (replica->pace.measured(cost / middle->first, steps_in_round()))
      effects_.emplace_back(Straggling{replica->id, replica->pace.slowdown()});
  }
}

// `vote` and `advance` are meant to ensure all of this whatever the ranks send, so a failure is a bug of
// ours. The job survives the abort, since a successor takes over, but it might not survive a wrong commit.
void Lighthouse::check_commit_invariants() const {
  // A step is committed at most once, and only by a lighthouse that cannot have a committing successor.
  VICEROY_CHECK(running_ && !finished() && may_commit());
  // The record names the epoch's members, so the ranks must have been told who those are.
  VICEROY_CHECK(!epoch_outdated_);
  for (const auto& [id, replica] : replicas_) {
    // Samples in the hands of a replica that is not a member would be neither committed nor assigned again.
    VICEROY_CHECK(replica.in_epoch() ? replica.admitted() : replica.batches.empty());
    if (!replica.in_epoch()) continue;
    // Every rank has voted for this very attempt, from a state that was intact.
    for (const auto& [index, rank] : replica.ranks) {
      VICEROY_CHECK(rank.vote.epoch == epoch_ && rank.vote.attempt == attempt_);
      VICEROY_CHECK(!rank.vote.unreachable && !rank.vote.contribution.changed);
    }
  }
}

void Lighthouse::commit() {
  check_commit_invariants();
  update_paces();
  close_checks();
  const std::uint64_t steps = skipping_ && spec_->external_loop ? 0 : steps_in_round();
  Record record{.commit_id = {committed().round + 1, committed().step + steps},
                .epoch = epoch_,
                .attempt = attempt_,
                .skipped = skipping_,
                .start = spec_->start,
                .added = added_};
  std::vector<LinkId> followers;
  std::vector<Replica*> candidates, healers;
  Replica* oldest = nullptr;
  Ranges batches;
  std::uint64_t unscored = 0;
  for (auto& [id, replica] : replicas_) {
    if (!replica.follows()) continue;
    for (const auto& [index, rank] : replica.ranks) followers.push_back(rank.link);
    replica.discarded.clear();
    replica.kept.reset();
    replica.doubts = 0;
    if (!replica.in_epoch()) {
      const bool ready = replica.ready_at(committed()) && !silent(replica) && !replica.cut_off;
      (ready ? candidates : healers).push_back(&replica);
      continue;
    }
    record.replicas.push_back(id);
    batches = joined(std::move(batches), std::exchange(replica.batches, {}));
    for (const auto& [index, rank] : replica.ranks) {
      record.loss += rank.vote.contribution.loss_sum;
      record.tokens += rank.vote.contribution.tokens;
      unscored += rank.vote.contribution.unscored;
    }
    record.weight += replica.ranks.begin()->second.vote.contribution.weight;
    if (!oldest || replica.since < oldest->since) oldest = &replica;
    replica.newcomer = replica.heals_on_entry = false;
    replica.read_failures = 0;
    replica.advanced = now_;
    replica.voted_on = committed().round;
    if (record.commit_id.round % kForgiveEvery == 0) {
      replica.bad_results = 0;
      if (!replica.pace.straggles()) replica.stalls = 0;
    }
    pass_on_saved(replica);
  }
  std::erase_if(suspects_, [&](const auto& suspect) { return overlap(suspect.second, batches); });
  for (const auto& [first, end] : merged(std::move(batches)))
    record.samples.push_back({first * spec_->micro_batch, end * spec_->micro_batch});
  // Each sample is committed once.
  VICEROY_CHECK(!overlap(merged(last_.ledger), record.samples));
  record.ledger = merged(joined(last_.ledger, record.samples));
  record.loss /= static_cast<double>(std::max<std::uint64_t>(record.tokens - unscored, 1));
  record.commit_id.chain = chain_of(committed().chain, record);

  const bool save = checkpoint_due(record.commit_id.step);
  if (save) oldest->writing = record.commit_id;
  last_save_.reset();
  if (!last_.initial() && last_.epoch == epoch_)
    longest_round_ = std::max(longest_round_, now_ - round_began_);
  last_ = unlogged_.emplace_back(record);
  note_history(record);
  origin_.clear();
  running_ = left_when_done_ = false;
  unsettled_ = true;
  effects_.emplace_back(record);
  std::size_t members = std::exchange(record.replicas, {}).size();
  first_commit_ = first_commit_.value_or(now_);
  const bool followed =
      !candidates.empty() || !std::ranges::all_of(healers, [&](Replica* each) { return heal_paused(*each); });
  effects_.emplace_back(
      Send{std::move(followers),
           Commit{std::move(record), logged_, save ? std::optional(oldest->id) : std::nullopt, followed}});
  for (Replica* candidate : candidates) {
    if (members >= wanted_) {
      stand_by(*candidate, "");
    } else if (!paths_untested(*candidate)) {
      invite(*candidate);
      ++members;
    }
  }
  for (Replica* healer : healers) consider_waiting_for(*healer);
}

}  // namespace viceroy::ft
