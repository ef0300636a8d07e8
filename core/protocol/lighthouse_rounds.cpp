// From the dealing of a round to its commit.
#include <cmath>
#include <utility>

#include "protocol/lighthouse.h"

namespace viceroy::ft {
namespace {

constexpr int kStrikes = 3;
constexpr std::uint64_t kForgiveEvery = 64;  // Rounds.
// It has had to apply the last commit after the others, and its caches are cold. A GPU that has yet to load
// its kernels is taken to be a whole share late.
constexpr double kNewcomerIsLate = 0.5;

}  // namespace

std::uint64_t Lighthouse::steps_in_round() const {
  return std::min<std::uint64_t>(std::max(course_->sync_every, 1U), course_->steps - head().step);
}

// Starts an attempt, if none is running and one can be.
void Lighthouse::advance() {
  if (phase_ == Phase::kUnfounded && stopping_) return give_up();
  if (phase_ != Phase::kGathering && phase_ != Phase::kTraining) return;
  const bool surveying = surveys();
  if (!surveying) leave_out_for_paths();
  if (running_) return;
  if (rollback_due_ && now_ < *rollback_due_) return;
  rollback_due_.reset();
  const bool saving = audits() || awaits_last_save();
  if (!saving) {
    let_finish();
    release_resigned();
  }
  rest_surplus();
  const bool waits = waits_for_heals();
  const std::vector<Replica*> members = fill_epoch();
  // An invited replica still needs a donor for the last of its heal.
  if (std::ranges::none_of(members, &Replica::admitted)) {
    // One that was released may have finished, and would not leave before its run does.
    const auto holds = [&](const auto& entry) {
      return entry.second.kept == head() && (!stopping_ || entry.second.follows());
    };
    if (std::ranges::none_of(replicas_, holds)) recall();
    return;
  }
  if (members.size() >= wanted_ || now_ - phase_began_ >= options_.start_grace) phase_ = Phase::kTraining;
  const auto needs_donors = [](const auto& entry) {
    return entry.second.follows() && !entry.second.admitted() && !entry.second.founder;
  };
  if (epoch_outdated_ && (phase_ == Phase::kTraining || std::ranges::any_of(replicas_, needs_donors)))
    announce();
  if (phase_ != Phase::kTraining || finished() || head().round - logged_ >= options_.max_unlogged) return;
  const bool was_waiting = std::exchange(waiting_, members.size() < fewest());
  if (waiting_) {
    if (!was_waiting && !left_when_done_) effects_.emplace_back(Waiting{members.size(), fewest()});
    return;
  }
  if (course_->pausing_heals) {
    for (Replica* member : members) {
      if (!member->admitted() && !member->awaited_since) begin_wait(*member, member->lag());
    }
    if (!std::ranges::all_of(members, &Replica::admitted)) return;
  }
  if (saving || surveying || waits || fenced()) return;
  if (third_due_ && now_ < *third_due_ && wanted_ > 2 && members.size() < 3) return;
  deal(members);
  attempt_ = ++highest_attempt_;
  running_ = true;
  skipping_ = false;
  round_began_ = round_advanced_ = now_;
  first_sealed_.reset();
  votes_missing_ = members.size() * ranks_;
  for (const Replica* member : members) {
    if (member->admitted()) send_attempt(*member);
  }
}

// After a scaling down, members stand by as soon as they have no work in hand.
void Lighthouse::rest_surplus() {
  auto count = std::ranges::count_if(replicas_, [](const auto& entry) { return entry.second.admitted(); });
  for (auto next = replicas_.rbegin(); next != replicas_.rend() && count > wanted_ && !finished(); ++next) {
    if (!next->second.admitted() || !next->second.batches.empty()) continue;
    suspend(next->second);
    --count;
  }
}

// Those who hold the head enter with any new attempt, unless they would make the others wait a whole round.
std::vector<Lighthouse::Replica*> Lighthouse::fill_epoch() {
  std::size_t count = 0, admitted = 0;
  bool dealt = false;
  for (const auto& [id, replica] : replicas_) {
    count += replica.in_epoch();
    admitted += replica.admitted();
    dealt |= !replica.batches.empty();
  }
  const bool open = course_ && (!course_->sync_every || course_->pausing_heals || !dealt ||
                                admitted < options_.min_replicas);
  std::vector<Replica*> members;
  for (auto& [id, replica] : replicas_) {
    if (open && replica.standing == Standing::kHealing && !silent(replica) && !replica.cut_off) {
      const bool ready = replica.ready_at(head());
      const bool needed = count < wanted_ || finished() || admitted == 0;
      const bool asks = replica.asks(head()) && admitted > 0 && shrunk_round_ != head().round + 1;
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

void Lighthouse::deal(const std::vector<Replica*>& members) {
  if (!pool_) pool_.emplace(last_.ledger, course_->micro_batch);
  const double usual = static_cast<double>(course_->micro_batches) / wanted_;
  if (course_->sync_every) {
    for (Replica* member : members) {
      const double lane = std::max(1.0, std::round(std::ceil(usual) / member->pace.slowdown()));
      if (member->batches.empty())
        pool_->take(static_cast<std::uint64_t>(lane) * steps_in_round(), member->batches);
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
      members, [](const Replica* each) { return each->batches.empty() && each->voided.empty(); });
  share_out(shares, course_->micro_batches);
  for (std::size_t index = 0; index < members.size(); ++index) {
    Ranges& batches = members[index]->batches;
    pool_->take(shares[index].count - count_of(batches), batches);
  }
  if (first) deal_checks(members);
}

void Lighthouse::send_attempt(const Replica& replica) {
  tell(replica, Attempt{epoch_, head().round + 1, attempt_, joined(replica.voided, replica.batches), added_});
}

void Lighthouse::vote(Replica& replica, Rank& rank, const Vote& vote) {
  if (!running_ || vote.epoch != epoch_ || vote.attempt != attempt_) return;
  if (!replica.admitted() || rank.vote.attempt == attempt_) return;
  if (vote.unreachable) return blame_read(replica, *vote.unreachable);
  if (vote.contribution.changed) return blame_change(replica, *vote.contribution.changed);
  if (widen(vote.contribution.wanted)) return;
  if (!vote.contribution.finite && !accept_not_finite(replica)) return;
  rank.vote = vote;
  if (--votes_missing_ > 0) return;
  if (!may_commit()) {
    running_ = false;
  } else if (course_->pausing_heals || (states_agree() && (skipping_ || (sums_hold() && gradients_hold())))) {
    commit();
  }
}

// The replica is blamed first. If its micro-batches fail on another too, they are, and the round is skipped.
bool Lighthouse::accept_not_finite(Replica& replica) {
  if (course_->pausing_heals) return doom();
  Replica* const witness = stand_in_for(replica);
  const bool can_pass_on = witness && !course_->sync_every;
  for (const auto& [id, batches] : suspects_) {
    if ((id == replica.id && can_pass_on) || !overlap(batches, replica.batches)) continue;
    if (id != replica.id && replicas_.contains(id)) replicas_.at(id).offences = 0;
    skipping_ = true;
  }
  if (skipping_) return true;
  const Ranges batches = suspects_.emplace_back(replica.id, replica.batches).second;
  if (!witness) {
    discard(replica);
    return false;
  }
  distrust(replica, Lapse::kNotFinite,
           "its gradient for step " + std::to_string(head().step + steps_in_round()) + " is not finite");
  if (can_pass_on && pool_->claim(batches)) witness->batches = joined(witness->batches, batches);
  return false;
}

void Lighthouse::disagree(const Mismatch& mismatch) {
  if (!running_ || mismatch.attempt != attempt_ || std::exchange(disagreed_in_, attempt_) == attempt_) return;
  effects_.emplace_back(Disagreed{head().step + 1, mismatch.cause});
  doom(mismatch.cause);
}

bool Lighthouse::doom(const std::string& mismatch) {
  if (std::exchange(skipping_, true) && mismatch.empty()) return true;
  for (const auto& [id, replica] : replicas_) {
    if (replica.in_epoch()) tell(replica, Doomed{attempt_, mismatch});
  }
  return true;
}

void Lighthouse::distrust(Replica& replica, Lapse lapse, const std::string& reason) {
  if (++replica.offences >= kStrikes) return evict(replica, reason + ", its third such fault of late", true);
  effects_.emplace_back(Lapsed{replica.id, lapse, reason});
  replica.trusted_from = head().round + 1;
  pass_on_saved(replica);
  heal_again(replica);
  if (finished())
    replica.awaited_since = now_;  // The others' scripts would go on, and might change the state.
}

// Every member does its work again, into a sum that has room for them.
bool Lighthouse::widen(const Ranges& wanted) {
  Ranges all = merged(joined(added_, wanted));
  if (all == added_) return false;
  added_ = std::move(all);
  for (auto& [id, replica] : replicas_) {
    if (replica.in_epoch()) discard(replica);
  }
  epoch_outdated_ = true;  // The sums will lie elsewhere.
  return true;
}

void Lighthouse::judge_paces() {
  std::vector<std::pair<double, Replica*>> costs;
  for (auto& [id, replica] : replicas_) {
    if (!replica.in_epoch() || replica.newcomer) continue;
    double busy = 0;
    for (const auto& [index, rank] : replica.ranks)
      busy = std::max(busy, rank.vote.contribution.busy_seconds);
    if (replica.batches.empty()) {
      replica.pace.rested(steps_in_round());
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

void Lighthouse::commit() {
  judge_paces();
  close_checks();
  const std::uint64_t steps = skipping_ && course_->pausing_heals ? 0 : steps_in_round();
  Record record{.head = {head().round + 1, head().step + steps},
                .epoch = epoch_,
                .attempt = attempt_,
                .skipped = skipping_,
                .start = course_->start,
                .added = added_};
  std::vector<LinkId> followers;
  std::vector<Replica*> candidates, healers;
  Replica* eldest = nullptr;
  Ranges batches;
  std::uint64_t unscored = 0;
  for (auto& [id, replica] : replicas_) {
    if (!replica.follows()) continue;
    for (const auto& [index, rank] : replica.ranks) followers.push_back(rank.link);
    replica.voided.clear();
    replica.kept.reset();
    replica.doubts = 0;
    if (!replica.in_epoch()) {
      const bool ready = replica.ready_at(head()) && !silent(replica) && !replica.cut_off;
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
    if (!eldest || replica.since < eldest->since) eldest = &replica;
    replica.newcomer = replica.rejoins = false;
    replica.strikes = 0;
    replica.advanced = now_;
    replica.voted_on = head().round;
    if (record.head.round % kForgiveEvery == 0) {
      replica.offences = 0;
      if (!replica.pace.straggles()) replica.stalls = 0;
    }
    pass_on_saved(replica);
  }
  std::erase_if(suspects_, [&](const auto& suspect) { return overlap(suspect.second, batches); });
  for (const auto& [first, end] : merged(std::move(batches)))
    record.samples.push_back({first * course_->micro_batch, end * course_->micro_batch});
  record.ledger = merged(joined(last_.ledger, record.samples));
  record.loss /= static_cast<double>(std::max<std::uint64_t>(record.tokens - unscored, 1));
  record.head.chain = chain_of(head().chain, record);

  const bool save = checkpoint_due(record.head.step);
  if (save) eldest->writing = record.head;
  last_save_.reset();
  last_ = unlogged_.emplace_back(record);
  origin_.clear();
  running_ = left_when_done_ = false;
  unsettled_ = true;
  effects_.emplace_back(record);
  std::size_t members = std::exchange(record.replicas, {}).size();
  first_commit_ = first_commit_.value_or(now_);
  const bool followed =
      !candidates.empty() || !std::ranges::all_of(healers, [&](Replica* each) { return rests(*each); });
  effects_.emplace_back(
      Send{std::move(followers),
           Commit{std::move(record), logged_, save ? std::optional(eldest->id) : std::nullopt, followed}});
  for (Replica* candidate : candidates) {
    if (members++ < wanted_) {
      invite(*candidate);
    } else {
      stand_by(*candidate, "");
    }
  }
  for (Replica* healer : healers) consider_waiting_for(*healer);
}

}  // namespace viceroy::ft
