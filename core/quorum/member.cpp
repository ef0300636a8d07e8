#include "quorum/member.h"

#include <algorithm>

#include "base/overloaded.h"

namespace viceroy::quorum {

using Status = memory::Completion::Status;

Member::Member(std::unique_ptr<memory::Transport> transport, MemberOptions options, void* stream)
    : course_(options.seat.join.course),
      self_(options.seat.join.replica),
      heal_rate_(options.heal_rate),
      transport_(std::move(transport)),
      state_(*transport_, std::move(options.pieces), options.buckets.result.device),
      reducer_(*transport_, self_, options.buckets, [this](const auto& outcome) { on_reduced(outcome); }),
      delegate_(std::move(options.seat)) {
  delegate_.start(transport_->address(),
                  options.initialised ? std::optional(state_.digest(stream)) : std::nullopt,
                  {[this] { react(); }, [this] { return pulse(); }});
}

void Member::close(bool leave) {
  if (std::exchange(closed_, true)) return;
  delegate_.close(leave);
  reducer_.close();
  transport_->close();
  healer_.reset();
}

Beat Member::pulse() {
  return {reducer_.all_released() ? voter_.sealed_attempt() : 0,
          progress_ + (healer_ ? healer_->progress() : 0)};
}

void Member::on_reduced(const Reducer::Outcome& outcome) {
  const Lock lock = delegate_.lock();
  if (!outcome.error.empty()) return delegate_.exclude("its all-reduce failed: " + outcome.error);
  if (fetching_ && fetching_->attempt == outcome.attempt) {
    fetched_ = outcome.status == Status::kOk;
    delegate_.changed().notify_all();
  } else if (outcome.status != Status::kStale) {  // Stale bytes mean that a newer attempt is on its way.
    voter_.reduced(outcome.attempt,
                   outcome.status == Status::kOk ? std::nullopt : std::optional(outcome.peer));
    delegate_.vote_if_due();
  }
}

void Member::react() {
  if (!fetching_) reducer_.run(voter_.reducible());
  if (healer_) healer_->wake();
}

Member::Action Member::next(void* stream, memory::Clock::time_point deadline) {
  if (working_since_) busy_ += memory::Clock::now() - *std::exchange(working_since_, {});
  Lock lock = delegate_.lock();
  if (closed_) throw Excluded("this rank has left the job");
  while (memory::Clock::now() < deadline) {
    if (voter_.admitted()) {
      ever_held_ = true;
      end_heal(lock);
      if (offered_ != voter_.applied().head) return Offer{};
    }
    const bool has_last_step = offered_ == voter_.applied().head && offered_->step >= course_.steps;
    if (has_last_step) return Finished{true, false, false};
    if (voter_.release() && voter_.idle()) return Finished{false, true, voter_.release()->save};
    // A commit that came before the end is still good: a sibling's leaving must not cost the last update.
    if (const auto& dismissal = voter_.dismissal(); dismissal && (!voter_.admitted() || !voter_.behind())) {
      if (dismissal->job_done) return Finished{false, false, false};
      delegate_.throw_excluded();
    }
    if (voter_.welcome() && !voter_.admitted()) {
      if (auto action = heal(lock, stream, deadline)) {
        if (action->index() != 0) return std::move(*action);
        continue;
      }
    }
    if (Action action = take_work(lock, stream); action.index() != 0) return action;
    delegate_.changed().wait_until(lock, deadline);
  }
  return {};
}

// Nothing if there is no copying to do now.
std::optional<Member::Action> Member::heal(Lock& lock, void* stream, memory::Clock::time_point deadline) {
  const Head head = voter_.applied().head;
  if (!healer_) {
    const Welcome& welcome = *voter_.welcome();
    const bool holds = ever_held_ || welcome.holds_state;
    healer_ = std::make_unique<Healer>(*transport_, state_.pieces(),
                                       holds ? std::optional(head.round) : std::nullopt, heal_rate_);
    if (!ever_held_ && !welcome.checkpoint.empty()) return Restore{welcome.checkpoint};
  }
  if (std::exchange(heal_, voter_.heal()) != voter_.heal()) {
    healer_->doubt();
    offered_.reset();
  }
  if (!voter_.idle()) return {};
  if (healer_->holds(head.round)) {
    if (auto ready = voter_.ready()) {
      ready->donors = healer_->donors();
      ready->bytes = healer_->bytes();
      ready->cold = !ever_held_ && reducer_.sum().device != memory::kHost;
      delegate_.send(*ready);
    }
    return {};
  }
  const auto view = voter_.view();
  const bool drain = std::exchange(drained_, head) != head;
  lock.unlock();
  if (drain) state_.wait_for(stream);
  auto snapshot = healer_->advance(head.round, *view, self_, deadline);
  lock.lock();
  return snapshot ? Action(Load{std::move(*snapshot)}) : Action();
}

void Member::end_heal(Lock& lock) {
  auto spent = std::move(healer_);
  if (!spent) return;
  progress_ += spent->progress();
  lock.unlock();  // Unmapping can be slow.
  spent.reset();
  lock.lock();
}

Member::Action Member::take_work(Lock& lock, void* stream) {
  // In this order, or the old sum would be published under the new attempt.
  const auto reopen = [&] {
    reducer_.reopen();
    reducer_.run(voter_.reducible());
  };
  return std::visit(Overloaded{
                        [&](const Batch& batch) -> Action {
                          ++progress_;
                          if (!course_.sync_every) reopen();
                          working_since_ = memory::Clock::now();
                          return batch;
                        },
                        [&](const Seal& seal) -> Action {
                          working_since_ = memory::Clock::now();
                          return seal;
                        },
                        [&](const Discard& discard) -> Action {
                          busy_ = {};
                          reopen();
                          return discard;
                        },
                        [&](Apply&& apply) -> Action {
                          busy_ = {};
                          reducer_.run({});
                          reducer_.reopen();
                          state_.withdraw(apply.record.head.round);
                          if (apply.replay) fetch(lock, apply.plan, stream);
                          reducer_.run(voter_.reducible());
                          return std::move(apply);
                        },
                        [](std::monostate) -> Action { return {}; },
                    },
                    voter_.next());
}

// Reads the result of a round in which this replica had no part.
void Member::fetch(Lock& lock, const Plan& plan, void* stream) {
  // A later commit has overwritten the result, and a peer that was put out may never answer.
  const auto hopeless = [&] {
    const auto& now = voter_.view()->peers;
    return voter_.dismissal() || voter_.release() || voter_.behind() ||
           std::ranges::any_of(plan.view->peers, [&](const Peer& peer) {
             return std::ranges::find(now, peer.address, &Peer::address) == now.end();
           });
  };
  fetching_ = plan;
  fetched_.reset();
  const bool worth_trying = !hopeless();
  lock.unlock();
  healer_->pause();
  state_.wait_for(stream);
  if (worth_trying) reducer_.run(plan);
  lock.lock();
  delegate_.changed().wait(lock, [&] { return !worth_trying || fetched_ || hopeless(); });
  const bool fetched = fetched_.value_or(false);
  reducer_.run({});
  lock.unlock();
  reducer_.wait_until_idle();
  lock.lock();
  fetching_.reset();
  if (fetched) return;
  healer_->forget();
  if (const auto missed = voter_.missed()) delegate_.send(*missed);
}

void Member::seal(Contribution contribution, void* stream) {
  busy_ += memory::Clock::now() - std::exchange(working_since_, {}).value_or(memory::Clock::now());
  contribution.busy_seconds = busy_.count();
  if (course_.audits_after(offered_->round, offered_->step)) {
    contribution.digest = state_.digest(stream);
    contribution.intact = course_.audit_every > 1 || contribution.digest == offered_digest_;
  }
  const Lock lock = delegate_.lock();
  voter_.seal(contribution);
  delegate_.vote_if_due();
}

void Member::offer(std::string_view snapshot, void* stream) {
  offered_ = voter_.applied().head;
  if (course_.audit_every == 1) offered_digest_ = state_.digest(stream);
  state_.offer(offered_->round, snapshot, stream);
}

}  // namespace viceroy::quorum
