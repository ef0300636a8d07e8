#include "rank/follower.h"

#include <algorithm>

namespace viceroy::ft {
namespace {

using Status = memory::Completion::Status;

// With two donors it takes two more faults to need the backup, which is not worth seconds of copying.
constexpr std::size_t kCheapBackup = std::size_t{1} << 30;

}  // namespace

bool HealPace::falls_behind(Time now, Duration gained, Duration pause) {
  const Duration gain = gained - std::exchange(gained_, gained);
  // The first round does not count: the heal began in the middle of it, and had to make its connections.
  const auto before = std::exchange(measured_, now);
  if (!before) {
    slack_ += 2 * pause;
    return false;
  }
  const Duration passed = now - *before;
  slack_ = std::min(slack_ + 2 * gain - passed, std::max(kLeastSlack, passed) + 2 * pause);
  return slack_ < Duration();
}

Follower::Follower(const Parts& parts, Healer::Start start, std::uint64_t heal,
                   std::optional<std::uint64_t> digest)
    : parts_(parts),
      cold_(!digest && parts.reducer.send_buffer().device != memory::kHost),
      heal_(heal),
      welcome_epoch_(voter_.welcome()->last.epoch) {
  start_healer(start);
  if (!digest) return;
  fallback_ = loaded_ = {voter_.applied(), parts.state.snapshot(), *digest};
  verified_.reset();
}

void Follower::start_healer(Healer::Start start) {
  Heartbeat so_far;
  if (healer_) report(so_far);
  earlier_progress_ = so_far.progress;
  healer_ = std::make_unique<Healer>(parts_.platform, parts_.transport, parts_.self, parts_.state.pieces(),
                                     start, voter_.applied().attempt, parts_.heal_rate);
  verified_ = start == Healer::Start::kWhole ? std::optional(voter_.applied().attempt) : std::nullopt;
}

void Follower::report(Heartbeat& heartbeat) const {
  heartbeat.progress += earlier_progress_;
  heartbeat.lag = lag_;
  heartbeat.lag_at_commit = lag_at_commit_;
  healer_->report(heartbeat);
}

void Follower::set_lag(Lag lag) {
  if (std::exchange(lag_, lag) != lag) parts_.client.send_heartbeat();
}

void Follower::measure_pace() {
  if (pace_.falls_behind(parts_.platform.now(), healer_->time_gained(), healer_->longest_pause()))
    set_lag(missed_ ? Lag::kGradients : Lag::kState);
}

// Has the heartbeats say now whether the heal would be behind at a commit. If the lighthouse heard that only
// after the commit, the members would pause one round later, and on a slow link a round is long.
void Follower::foresee_pace(Lag cause) {
  const bool behind = !was_whole_ && pace_.would_fall_behind(parts_.platform.now(), healer_->time_gained(),
                                                             healer_->longest_pause());
  lag_at_commit_ = behind ? cause : Lag::kNone;
}

std::optional<Follower::Action> Follower::advance(Lock& lock, void* stream, Time deadline) {
  handle_heal_again();
  if (replay_) return fetch(lock, stream, deadline);
  if (next_snapshot_) {
    loaded_ = {voter_.applied(), *std::exchange(next_snapshot_, {}), healer_->donors_digest()};
    return Load{loaded_->snapshot};
  }
  if (std::exchange(welcome_epoch_, voter_.welcome()->last.epoch) != voter_.welcome()->last.epoch)
    return go_back(lock, stream);
  const bool holds = healer_->holds(voter_.applied().attempt);
  if (holds && verified_ != voter_.applied().attempt) {
    verify(lock, stream);
    return std::monostate();
  }
  if (!holds && expects_match_ && healer_->has_copied(voter_.applied().attempt)) {
    check_whole(lock, stream);
    return std::monostate();
  }
  if (!voter_.idle()) return {};
  if (holds) report_ready();
  // The rank changes no tensor while the query is in force, or its answer would cease to be true.
  if (const auto query = voter_.take_fallback_query()) {
    healer_->pause();
    if (fallback_ && !backup_ && !has_digest(lock, stream, fallback_->digest)) fallback_.reset();
    parts_.client.send(Fallback{*query, fallback_ ? std::optional(fallback_->record) : std::nullopt});
  }
  if (holds || voter_.fallback_query() != 0) return {};
  if (!voter_.heal_paused()) return copy(lock, stream, deadline);
  healer_->pause();
  return {};
}

void Follower::handle_heal_again() {
  if (voter_.heal_paused()) pace_.restart();
  if (std::exchange(heal_, voter_.heal()) == voter_.heal()) return;
  healer_->doubt();
  verified_.reset();
  next_snapshot_.reset();
  fallback_.reset();
  backup_.reset();
  if (replay_) replay_->readiness.whole = false;
}

bool Follower::has_digest(Lock& lock, void* stream, std::uint64_t digest) {
  lock.unlock();
  const bool has = hash_of(parts_.state.digests(stream)) == digest;
  lock.lock();
  return has;
}

// Compares the whole copy with the digests that the donor took right after its update. If a bit has flipped
// in the donor since, every slice would still match that donor's checksums.
void Follower::verify(Lock& lock, void* stream) {
  if (has_digest(lock, stream, loaded_->digest)) {
    verified_ = voter_.applied().attempt;
    return;
  }
  invalidate_state();
  voter_.disown();
  parts_.client.send(Doubt{voter_.applied().commit_id});
}

// A copy is right as a rule, and one pass over it shows that. Only if it is not must each slice be compared
// with a donor's, which takes a pass on both sides. An optimizer that spoils the copy once will do so again.
void Follower::check_whole(Lock& lock, void* stream) {
  const std::uint64_t version = voter_.applied().attempt;
  expects_match_ = has_digest(lock, stream, loaded_->digest);
  if (!expects_match_) return;
  healer_->take_as_checked();
  verified_ = version;
}

void Follower::report_ready() {
  // No state enters the epoch unless it has matched the digests of its commit.
  VICEROY_CHECK(verified_ == voter_.applied().attempt);
  lag_at_commit_ = Lag::kNone;
  if (lag_ != Lag::kLate) set_lag(Lag::kNone);
  if (auto ready = voter_.ready()) {
    ready->donors = healer_->donors();
    ready->bytes = healer_->bytes_read();
    ready->cold = cold_;
    parts_.client.send(*ready);
  }
}

Healer::Source Follower::source_in(const View& view) const {
  const Record& last = voter_.applied();
  return {last.attempt, view, voter_.read_timeout(), view.epoch > last.epoch};
}

Follower::Action Follower::copy(Lock& lock, void* stream, Time deadline) {
  const auto view = voter_.view();
  const Healer::Source source = source_in(*view);
  // The fallback is given up only once a donor has given its snapshot, and so has shown that it is alive.
  const bool has_snapshot = healer_->has_snapshot(source.state_version);
  if (has_snapshot) protect_fallback(lock);
  tried_ = true;
  lock.unlock();
  if (std::exchange(drained_, source.state_version) != source.state_version) parts_.state.wait_for(stream);
  if (has_snapshot) {
    healer_->read_state(source, deadline);
  } else {
    next_snapshot_ = healer_->read_snapshot(source, deadline);
  }
  lock.lock();
  if (healer_->take_mismatch()) parts_.client.send(Doubt{voter_.applied().commit_id});
  for (const ReplicaId donor : healer_->take_unreachable()) parts_.client.send(Unreachable{donor});
  if (std::exchange(interruptions_, healer_->interruptions()) != healer_->interruptions()) measure_pace();
  foresee_pace(missed_ ? Lag::kGradients : Lag::kState);
  return {};
}

// The tensors are about to change, so the fallback must be copied aside or given up.
void Follower::protect_fallback(Lock& lock) {
  if (!fallback_ || backup_) return;
  const auto others = std::ranges::count_if(voter_.view()->peers,
                                            [&](const Peer& peer) { return peer.replica != parts_.self; });
  if (!parts_.backup || (others > 1 && bytes_of(parts_.state.pieces()) > kCheapBackup))
    return fallback_.reset();
  lock.unlock();
  backup_ = parts_.state.back_up();
  lock.lock();
  if (!backup_) fallback_.reset();
  pace_.restart();
}

// The job has gone back to an earlier commit.
std::optional<Follower::Action> Follower::go_back(Lock& lock, void* stream) {
  const auto fallback = std::exchange(fallback_, {});
  const auto backup = std::move(backup_);
  pace_.restart();
  set_lag(Lag::kNone);
  if (!voter_.welcome()->holds_state) {
    healer_->doubt();
    return std::monostate();
  }
  if (!fallback || fallback->record.commit_id != voter_.applied().commit_id) {
    parts_.client.exclude("it was sent back to a step whose state it does not hold");
    return std::monostate();
  }
  start_healer(Healer::Start::kWhole);
  fallback_ = loaded_ = {voter_.applied(), fallback->snapshot, fallback->digest};
  lock.unlock();
  if (backup) parts_.state.restore(*backup, stream);
  lock.lock();
  return Load{loaded_->snapshot};
}

void Follower::replay(Apply apply) {
  healer_->pause();
  apply.readiness.whole = was_whole_ =
      healer_->holds(apply.previous_version) && verified_ == apply.previous_version;
  if (tried_ && !was_whole_) measure_pace();
  tried_ = fetching_ = false;
  lag_at_commit_ = Lag::kNone;
  fetched_.reset();
  replay_ = std::move(apply);
}

// If the members are going to pause for this heal anyway, a gradient is worth fetching only if it keeps more
// bytes current than it has itself.
bool Follower::worth_fetching() const {
  const bool awaited = lag_ > Lag::kLate && parts_.heal_rate == 0;
  return replay_->readiness.whole ||
         healer_->bytes_held() > (awaited ? parts_.reducer.send_buffer().size : 0);
}

// Whether to give up on the gradient. A later commit has overwritten it if the rank is behind, and a member
// that has been suspended or evicted may never answer.
bool Follower::fetch_is_hopeless() const {
  return voter_.dismissal() || voter_.release() || voter_.behind() || voter_.fallback_query() != 0 ||
         voter_.heal_paused() || fetched_ == false ||
         (!fetched_ && !voter_.view()->has_all_of(*replay_->plan.view));
}

// The update needs the gradient, and the state is whole after it only with the donors' next snapshot.
Follower::Action Follower::fetch(Lock& lock, void* stream, Time deadline) {
  const bool has_both = fetched_ == true && next_snapshot_;
  if (!has_both && !fetch_is_hopeless() && (fetching_ || worth_fetching())) {
    const auto view = voter_.view();
    const Healer::Source source = source_in(*view);
    const bool first = !std::exchange(fetching_, true);
    if (first && replay_->record.skipped) fetched_ = true;
    tried_ = true;
    lock.unlock();
    if (first) parts_.state.wait_for(stream);  // The last update may still be reading the result.
    if (first && !replay_->record.skipped) parts_.reducer.run(replay_->plan);
    auto snapshot = healer_->read_snapshot(source, deadline);
    lock.lock();
    if (snapshot) next_snapshot_ = std::move(snapshot);
    foresee_pace(Lag::kGradients);
    return {};
  }
  if (fetching_) {
    missed_ = !has_both;
    parts_.reducer.run({});
    lock.unlock();
    parts_.reducer.wait_until_idle();
    lock.lock();
  }
  replay_->readiness.fetched = has_both;
  return *std::exchange(replay_, {});
}

void Follower::replaced(const std::vector<Piece>& before, bool blank) {
  healer_->replace(before, parts_.state.pieces(), blank);
  if (!fallback_ || (!backup_ && !blank && fallback_->record.commit_id == voter_.applied().commit_id)) return;
  std::set<std::pair<const std::byte*, std::size_t>> kept;
  for (const memory::Span& tensor : tensors_of(parts_.state.pieces())) kept.emplace(tensor.data, tensor.size);
  const auto is_kept = [&](const memory::Span& tensor) { return kept.contains({tensor.data, tensor.size}); };
  if (std::ranges::all_of(tensors_of(before), is_kept)) return;
  fallback_.reset();
  backup_.reset();
}

void Follower::invalidate_state() {
  healer_->doubt();
  verified_.reset();
  if (!backup_) fallback_.reset();
}

bool Follower::on_reduced(const Reducer::Outcome& outcome) {
  if (!replay_) return false;
  if (outcome.attempt != replay_->plan.attempt) return true;
  fetched_ = outcome.status == Status::kOk;
  if (outcome.status == Status::kFailed) parts_.client.send(Unreachable{outcome.peer});
  healer_->wake();
  return true;
}

void Follower::agree(Lock& lock, Readiness all) {
  if (all.whole) {
    backup_.reset();
    fallback_ =
        all.fetched ? RestorePoint{voter_.applied(), *next_snapshot_, healer_->donors_digest()} : loaded_;
  }
  if (was_whole_ && all.fetched) pace_.restart();
  if (all.whole && all.fetched) return set_lag(Lag::kLate);
  if (lag_ == Lag::kLate) set_lag(Lag::kNone);
  if (all.fetched) protect_fallback(lock);
  all.fetched ? healer_->updated_in_part() : healer_->missed_update();
  // A healer may copy the whole state in each round and still miss each gradient, so that it is never ready
  // at a commit. That must count as falling behind, or the heal would never end.
  if (was_whole_ && !all.fetched) measure_pace();
  if (voter_.view()->has(parts_.self)) parts_.client.send(Missed{});
}

}  // namespace viceroy::ft
