#include "rank/member.h"

#include "base/overloaded.h"

namespace viceroy::ft {

namespace {

using namespace std::chrono_literals;
using Status = memory::Completion::Status;

constexpr Duration kSaveAloneAfter = 5s;
constexpr Duration kTurn = 15s;

}  // namespace

Member::Member(std::unique_ptr<memory::Transport> transport, MemberOptions options, void* stream)
    : RankCore(options.seat, std::move(transport), options.buckets, std::move(options.pieces),
               !options.seat.join.names.empty()),
      spec_(options.seat.join.spec),
      initialised_(options.initialised),
      scripted_(!options.seat.join.names.empty()),
      heal_rate_(options.heal_rate),
      backup_(options.backup) {
  start(initialised_ ? std::optional(hash_of(digests(stream))) : std::nullopt);
}

void Member::close(bool leave) {
  if (stop(leave)) follower_.reset();
}

Record Member::applied() {
  const Lock lock = client_.lock();
  return voter_.applied();
}

Backlog Member::backlog() {
  const Lock lock = client_.lock();
  RejoinState known = voter_.rejoin_state().value_or(RejoinState());
  return {std::move(known.unlogged), std::move(known.rollback_point)};
}

std::optional<Record> Member::held() {
  const Lock lock = client_.lock();
  const bool holds = voter_.admitted() && !has_last_step_ && !voter_.release() && !voter_.dismissal();
  return holds ? std::optional(voter_.applied()) : std::nullopt;
}

// If no lighthouse answers, nobody may be left to ask for a checkpoint. The members then take turns to write
// one in the order of their view, and each caller first looks whether another has.
std::optional<Save> Member::save_due() {
  if (const auto save = voter_.take_save()) return save;
  const auto place = static_cast<int>(voter_.view()->index_of(self_));
  const CommitId& commit_id = voter_.applied().commit_id;
  if (client_.unanswered() < kSaveAloneAfter + place * kTurn || platform_.now() < next_save_alone_ ||
      voter_.welcome()->staging_dir.empty() || voter_.applied().initial() || !voter_.idle())
    return {};
  next_save_alone_ = platform_.now() + kTurn;
  return Save{commit_id};
}

Heartbeat Member::make_heartbeat() {
  Heartbeat heartbeat{reducer_.all_released() ? voter_.work_done_in() : 0};
  heartbeat.outside = outside_;
  heartbeat.restorable = restorable_;
  if (follower_) follower_->report(heartbeat);
  return heartbeat;
}

void Member::on_reduced(const Reducer::Outcome& outcome) {
  if (follower_ && follower_->on_reduced(outcome)) return;
  if (outcome.status == Status::kStale) return;  // A newer attempt is on its way.
  voter_.reduced(outcome.attempt, outcome.status == Status::kOk ? std::nullopt : std::optional(outcome.peer),
                 outcome.sketch);
  client_.vote_if_due();
}

void Member::run_reducer() {
  reducer_.run(!resizing_ && send_buffer_fits() ? voter_.reducible() : std::nullopt);
}

std::vector<std::shared_ptr<const void>> Member::resize(Ranges added, std::vector<std::size_t> buckets,
                                                        std::size_t tail) {
  auto old = reducer_.resize(std::move(buckets), tail);
  const Lock lock = client_.lock();
  added_ = std::move(added);
  resizing_ = false;
  run_reducer();
  return old;
}

std::vector<std::shared_ptr<const void>> Member::replace(std::vector<Piece> pieces, bool blank) {
  VICEROY_CHECK(pieces.size() == state_.pieces().size());
  const std::vector<Piece> before = state_.pieces();
  auto old = state_.replace(std::move(pieces));
  if (tensors_of(before) != tensors_of(state_.pieces())) offered_checksums_.clear();
  const Lock lock = client_.lock();
  if (follower_) follower_->replaced(before, blank);
  return old;
}

void Member::invalidate_state() {
  const Lock lock = client_.lock();
  if (follower_) follower_->invalidate_state();
}

void Member::set_outside(bool outside) {
  const Lock lock = client_.lock();
  outside_ = outside;
}

void Member::set_restorable(bool restorable) {
  const Lock lock = client_.lock();
  restorable_ = restorable;
}

void Member::answer(const SnapshotAnswer& answer) {
  const Lock lock = client_.lock();
  client_.send(answer);
}

void Member::react() {
  reducer_.enter_epoch(voter_.view()->epoch);
  if (!follower_ || !follower_->replays()) run_reducer();
  if (follower_) follower_->wake();
  // After the last step the caller no longer calls `next`. A successor must still hear that this rank holds
  // the state, or late replicas would find no donor.
  if (!has_last_step_ || voter_.heal() != heal_) return;
  while (!voter_.idle()) voter_.next();
  if (const auto ready = voter_.ready()) client_.send(*ready);
}

Member::Action Member::next(void* stream, Time deadline) {
  if (working_since_) busy_ += platform_.now() - *std::exchange(working_since_, {});
  if (!stopped_) reducer_.serve_followers(stream);
  Lock lock = lock_if_running();
  while (platform_.now() < deadline) {
    // It comes before a Welcome that has arrived since, because the replica's other ranks may have begun.
    if (auto query = voter_.take_snapshot_query()) return std::move(*query);
    if (voter_.admitted()) {
      stop_following(lock);
      if (offered_ != voter_.applied().commit_id) return Offer{};
      if (const auto audit = voter_.take_audit()) return *audit;
      if (const auto save = save_due()) return *save;
    }
    // A rank that has begun to replay a commit must not end before it has returned that Apply, since its
    // siblings wait for it in a collective to agree on the replay.
    if (const auto finished = follower_ && follower_->replays() ? std::nullopt : ending()) return *finished;
    auto action = voter_.welcome() && !voter_.admitted() ? follow(lock, stream, deadline) : std::nullopt;
    if (!action) action = take_work(lock);
    if (!action) {
      client_.wait(lock, deadline);
    } else if (action->index() != 0) {
      return std::move(*action);
    }
  }
  return {};
}

std::optional<Finished> Member::ending() {
  has_last_step_ =
      offered_ == voter_.applied().commit_id && offered_->step >= spec_.steps && voter_.may_finish();
  if (has_last_step_) {
    react();
    return Finished{true, false};
  }
  if (voter_.release() && voter_.idle()) return Finished{false, true, voter_.release()->error};
  // Commits that came before the dismissal are applied first. A sibling that has finished and left would
  // otherwise cost this rank the last update.
  const auto& dismissal = voter_.dismissal();
  if (!dismissal || (voter_.admitted() && voter_.behind())) return {};
  if (!dismissal->job_done) client_.throw_excluded();
  return Finished{false, false, "", dismissal->last_step};
}

// This and `take_work` return nothing if there is nothing to do, and the first alternative to be called
// again.
std::optional<Member::Action> Member::follow(Lock& lock, void* stream, Time deadline) {
  if (!follower_) {
    using Start = Healer::Start;
    const Welcome& welcome = *voter_.welcome();
    const Start fresh = initialised_ ? Start::kFrozenPieces : Start::kBlank;
    follower_ = std::make_unique<Follower>(
        Follower::Parts{platform_, *transport_, state_, reducer_, client_, self_, heal_rate_, backup_},
        was_member_ || welcome.holds_state ? Start::kWhole : fresh, heal_,
        was_member_ ? std::optional(hash_of(expected_)) : std::nullopt);
    offered_.reset();
    if (!was_member_ && !welcome.checkpoint.empty()) return Restore{welcome.checkpoint};
  }
  auto action = follower_->advance(lock, stream, deadline);
  if (!action) return {};
  return std::visit([](auto& each) -> Action { return std::move(each); }, *action);
}

void Member::agree(Readiness all) {
  Lock lock = client_.lock();
  if (follower_) follower_->agree(lock, all);
}

void Member::stop_following(Lock& lock) {
  was_member_ = true;
  auto spent = std::move(follower_);
  if (!spent) return;
  Heartbeat last;
  spent->report(last);
  progress_ += last.progress;
  heal_ = spent->heal();
  lock.unlock();  // Unmapping the donors' memory can be slow, and heartbeats need the lock.
  spent.reset();
  lock.lock();
}

std::optional<Member::Action> Member::take_work(Lock& lock) {
  if (!send_buffer_fits()) {
    resizing_ = true;
    sketch_.reset();
    run_reducer();
    return Resize{voter_.added()};
  }
  // The buffer is reopened first, or its old contents would be published under the new attempt.
  const auto reopen = [&] {
    reducer_.reopen();
    run_reducer();
  };
  Voter::Work work = voter_.next();
  if (work.index() == 0) return {};
  if (!std::holds_alternative<FinishWork>(work)) sketch_.reset();
  return std::visit(Overloaded{
                        [&](const Batch& batch) -> Action {
                          ++progress_;
                          if (!spec_.sync_every) reopen();
                          working_since_ = platform_.now();
                          return batch;
                        },
                        [&](const FinishWork& finish_work) -> Action {
                          working_since_ = platform_.now();
                          return finish_work;
                        },
                        [&](const Discard& discard) -> Action {
                          busy_ = {};
                          reopen();
                          return discard;
                        },
                        [&](const TakeFingerprint& request) -> Action {
                          run_reducer();
                          return request;
                        },
                        [&](Apply& commit) { return apply(lock, std::move(commit)); },
                        [](std::monostate) -> Action { return {}; },
                    },
                    work);
}

Member::Action Member::apply(Lock& lock, Apply apply) {
  busy_ = {};
  fingerprints_.clear();
  reducer_.run({});
  reducer_.reopen();
  state_.withdraw(apply.record.attempt);
  if (apply.replay) {
    follower_->replay(std::move(apply));
    return {};
  }
  run_reducer();
  lock.unlock();
  reducer_.committed(apply.plan, apply.followed && !apply.record.skipped);
  lock.lock();
  return apply;
}

memory::Sketch Member::sketch_send_buffer(void* stream) {
  return reducer_.sketch_send_buffer(
      {.round = offered_->round + 1, .final = spec_.ends_after(offered_->step)}, stream);
}

void Member::fingerprint(std::uint64_t serial, void* stream) {
  fingerprints_.push_back({serial, sketch_send_buffer(stream)});
}

bool Member::sketch(void* stream) {
  if (!sketch_) sketch_ = sketch_send_buffer(stream);
  return sketch_->within_range();
}

std::optional<std::uint32_t> Member::find_change(const Digests& now, bool touched) {
  if (touched || (scripted_ && differing_throughout(expected_, now))) expected_ = now;
  if (now == expected_) return {};
  return (std::ranges::mismatch(now, expected_).in1 - now.begin()) / kDigestsPerPiece;
}

void Member::finish_work(Contribution contribution, void* stream, bool touched) {
  busy_ += platform_.now() - std::exchange(working_since_, {}).value_or(platform_.now());
  contribution.busy_seconds = busy_.count();
  const Digests now = digests(stream);
  contribution.digest = hash_of(now);
  changed_in_step_ = touched || contribution.digest != offered_digest_;
  contribution.changed = find_change(now, touched);
  sketch(stream);
  contribution.input = *sketch_;
  contribution.rounding = reducer_.rounding();
  contribution.fingerprints = fingerprints_;
  const Lock lock = client_.lock();
  voter_.finish_work(contribution);
  client_.vote_if_due();
}

void Member::answer(const Audit& audit, void* stream, bool touched) {
  const Digests now = digests(stream);
  const Lock lock = client_.lock();
  client_.send(Audited{audit.serial, now, find_change(now, touched)});
}

// A replica that was only suspended keeps the digests from its update. New ones would hide a bit that has
// flipped meanwhile.
void Member::offer(std::string_view snapshot, void* stream) {
  offered_ = voter_.applied().commit_id;
  const std::pair current(voter_.applied().attempt, heal_);
  if (std::exchange(digested_, current) != current) {
    expected_ = state_.digests(stream, &offered_checksums_);
    offered_digest_ = hash_of(expected_);
  }
  state_.offer(current.first, snapshot, stream, offered_digest_);
}

}  // namespace viceroy::ft
