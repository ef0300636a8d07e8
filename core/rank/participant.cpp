#include "rank/participant.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace viceroy::ft {
namespace {

using namespace std::chrono_literals;
using Status = memory::Completion::Status;

constexpr int kSumBits = Prefix::kNumberBits;
constexpr const char* kNoMoreSums = "should_commit";
// A replica is out of the job as soon as one of its ranks leaves, while the others may be about to finish a
// sum between steps. Their peers give them this long.
constexpr auto kMemberLossGrace = 1s;

// What a donor publishes, for healers to find its tensors.
struct Label {
  ReplicaId donor = 0;
  std::string address;
  std::string description;
  VICEROY_FIELDS(donor, address, description)
};

std::vector<Piece> pieces_of(const std::vector<memory::Span>& tensors) {
  std::vector<Piece> pieces;
  pieces.reserve(tensors.size());
  for (const memory::Span& tensor : tensors) pieces.push_back({{tensor}});
  return pieces;
}

}  // namespace

JobSpec Participant::spec(std::uint32_t min_replicas) {
  return {.steps = std::numeric_limits<std::uint64_t>::max(),
          .micro_batches = 1,
          .micro_batch = 1,
          .sync_every = 1,
          .external_loop = true,
          .min_replicas = min_replicas};
}

Participant::Participant(ParticipantOptions options)
    : RankCore(std::move(options.seat), options.make_transport(), options.buckets),
      fresh_quorums_(options.fresh_quorums),
      device_(options.buckets.device),
      make_transport_(std::move(options.make_transport)) {
  start(options.digest);
}

Heartbeat Participant::make_heartbeat() {
  // Waiting for a donor must not count as a hang, since the caller has its own timeout for that.
  if (asks_ && !(heal_ && heal_->described)) ++progress_;
  const auto plan = voter_.reducible();
  Heartbeat heartbeat = heal_progress_;
  heartbeat.work_done_in = (blocked_ || reducing_) && plan ? plan->attempt : 0;
  heartbeat.progress = 0;  // `progress_` counts the heal's reads already.
  heartbeat.lag = asks_ ? Lag::kScript : Lag::kNone;
  heartbeat.loading = loading_;
  return heartbeat;
}

void Participant::loading(bool begins) {
  const Lock lock = client_.lock();
  loading_ = begins;
  ++progress_;
  client_.send_heartbeat();
}

std::string Participant::mismatch() {
  const Lock lock = client_.lock();
  return mismatch_;
}

// Takes what the Voter has queued, and passes over the rounds in which the rank had no part.
void Participant::catch_up() {
  if (const auto& welcome = voter_.welcome(); welcome && (!holds_ || welcome->last.epoch != welcome_epoch_)) {
    welcome_epoch_ = welcome->last.epoch;
    holds_ = welcome->holds_state;
    received_ = false;
    step_ = {};
  }
  for (Voter::Work work; !step_.end && (work = voter_.next()).index() != 0;) {
    if (std::holds_alternative<Batch>(work)) {
      step_.assigned = true;
      step_.before = voter_.applied();
    }
    if (std::holds_alternative<FinishWork>(work)) voter_.finish_work({});
    if (auto* apply = std::get_if<Apply>(&work)) {
      if (step_.open || (step_.assigned && !fresh_quorums_)) {
        step_.end = std::move(*apply);
      } else {
        holds_ = step_.assigned = received_ = false;
      }
    }
  }
}

void Participant::react() {
  // A sum between steps is among the last commit's members, and goes on when another joins.
  if (!reducing_ || step_.open) reducer_.enter_epoch(voter_.view()->epoch);
  catch_up();
  if (step_.open && !step_.end) {
    const auto plan = voter_.reducible();
    const bool aborted = plan && plan->attempt == voter_.aborted().attempt;
    if (aborted && !voter_.aborted().mismatch.empty()) mismatch_ = voter_.aborted().mismatch;
    step_.aborted |=
        !voter_.admitted() || aborted || (step_.bound && (!plan || plan->attempt != step_.bound));
    // The rank tells its peers that no sum follows. One that makes a further sum would otherwise wait until
    // its timeout.
    if (plan && step_.deciding && !step_.aborted &&
        std::exchange(step_.closed_in, plan->attempt) != plan->attempt)
      reducer_.publish_call(next_number(plan->attempt), kNoMoreSums);
    // An aborted step is voted on at once, since peers may be waiting for sums that will never come.
    if (plan && (step_.aborted || step_.deciding)) {
      voter_.finish_work({.finite = !step_.aborted});
      voter_.reduced(plan->attempt, {});
      client_.vote_if_due();
    }
  }
  if (reducing_ && !reduced_ && reduction_is_obsolete()) {
    reduced_ = false;
    reducer_.run({});
  }
  client_.notify();
}

bool Participant::reduction_is_obsolete() {
  if (step_.open) {
    const auto plan = voter_.reducible();
    return step_.end || step_.aborted || !plan || plan->attempt != reducing_->attempt >> kSumBits;
  }
  const auto now = platform_.now();
  if (!member_lost_at_ && (voter_.dismissal() || !voter_.view()->has_all_of(*reducing_->view)))
    member_lost_at_ = now;
  return stopped_ || !last_plan_ || (member_lost_at_ && now - *member_lost_at_ > kMemberLossGrace);
}

std::optional<JobOver> Participant::over() const {
  if (voter_.release()) return JobOver{true};
  if (!voter_.dismissal()) return {};
  if (!voter_.dismissal()->job_done) client_.throw_excluded();
  return JobOver{false};
}

// `heals_on_entry` stays set for the whole epoch, so it counts only in the epoch's first step.
Quorum Participant::quorum_of(const Plan& plan, bool first_of_epoch) const {
  Quorum quorum{plan.attempt};
  for (const Peer& peer : plan.view->peers) quorum.healed.push_back(peer.heals_on_entry && first_of_epoch);
  quorum.self = plan.view->index_of(self_);
  return quorum;
}

bool Participant::healers_present() const {
  const View& view = *voter_.view();
  return !step_.end && view.epoch != voter_.applied().epoch && !voter_.reducible() &&
         std::ranges::any_of(view.peers, &Peer::healing);
}

bool Participant::export_due() const {
  return voter_.admitted() && healers_present() && exported_in_ != voter_.view()->epoch &&
         std::ranges::any_of(voter_.view()->peers,
                             [&](const Peer& peer) { return peer.healing && peer.replica != self_; });
}

void Participant::report_ready() {
  if (auto ready = voter_.ready()) {
    ready->donors = std::move(healed_.donors);
    ready->bytes = std::exchange(healed_, {}).bytes;
    client_.send(*ready);
  }
}

std::uint64_t Participant::next_number(std::uint64_t attempt) {
  return last_sum_ = std::max(last_sum_, attempt << kSumBits) + 1;
}

Pending Participant::pending(bool excused) {
  const std::uint64_t round = voter_.applied().commit_id.round;
  return {std::exchange(seen_round_, round) != round, excused};
}

// Returns an answer after which the caller may change its state, so any heal or state export ends first.
template <class Answer>
Answer Participant::settle(Lock& lock, Answer answer) {
  asks_ = blocked_ = false;
  ++progress_;
  heal_progress_ = {};
  const auto heal = std::exchange(heal_, {});
  lock.unlock();
  state_export_.reset();
  return answer;
}

std::variant<Pending, Quorum, ExportState, Receive, JobOver> Participant::open(bool shrink,
                                                                               Deadline deadline) {
  Lock lock = lock_if_running();
  while (platform_.now() < deadline) {
    const auto plan = step_.end ? std::nullopt : voter_.reducible();
    if (const auto end = step_.end ? std::nullopt : over()) return settle(lock, *end);
    if (plan || (step_.assigned && !fresh_quorums_)) {
      step_.open = true;
      last_plan_.reset();
      mismatch_.clear();
      react();
      const Plan known = plan.value_or(Plan{.view = voter_.view()});
      Quorum quorum = quorum_of(known, known.view->epoch != step_.before.epoch);
      quorum.received = std::exchange(received_, false);
      fallback_ = step_.before;
      return settle(lock, quorum);
    }
    const std::uint64_t round = voter_.applied().commit_id.round;
    if (shrink && voter_.admitted() && round > 0 && std::exchange(shrunk_in_, round) != round)
      client_.send(Shrink{round + 1});
    if (export_due() && !(shrink && round > 0)) return ExportState{received_};
    if (std::exchange(asks_, holds_ == false) != asks_) client_.send_heartbeat();
    if (holds_ == true) report_ready();
    // The rank receives no state while the query is in force, or its answer would cease to be true.
    if (const auto query = voter_.take_fallback_query()) client_.send(Fallback{*query, fallback_});
    if (asks_ && voter_.fallback_query() == 0 && voter_.view()->has(self_)) {
      if (auto receive = heal(lock, deadline)) return std::move(*receive);
    } else {
      client_.wait(lock, deadline);
    }
  }
  return pending(voter_.fallback_query() != 0 ||
                 (healers_present() && (holds_ == true || (heal_ && heal_->described))));
}

// Donors offer their state under the number of the epoch, so in each new epoch the heal starts with a new
// description.
std::optional<Receive> Participant::heal(Lock& lock, Deadline deadline) {
  const View& view = *voter_.view();
  if (!heal_ || heal_->epoch != view.epoch)
    heal_ = {view.epoch, view, make_healer({}, Healer::Start::kBlank)};
  Heal& heal = *heal_;
  Healer& healer = *heal.healer;
  const Healer::Source source{heal.epoch, heal.donors, voter_.read_timeout()};
  deadline = std::min(deadline, platform_.now() + 10ms);
  Heartbeat before, after;
  healer.report(before);
  lock.unlock();
  std::optional<std::string> snapshot;
  if (healer.has_snapshot(heal.epoch)) {
    healer.read_state(source, deadline);
  } else {
    snapshot = healer.read_snapshot(source, deadline);
  }
  lock.lock();
  if (healer.take_mismatch())
    throw std::runtime_error("healing failed: a copied tensor never matched the donors' digests");
  healer.report(after);
  progress_ += after.progress - before.progress;
  if (heal.described) heal_progress_ = after;
  for (const ReplicaId donor : healer.take_unreachable()) client_.send(Unreachable{donor});
  if (heal.epoch != voter_.view()->epoch) return {};
  if (heal.described && healer.holds(heal.epoch)) {
    holds_ = received_ = true;
    healed_.donors = healer.donors();
  }
  if (heal.described) healed_.bytes += healer.bytes_read() - std::exchange(heal.bytes, healer.bytes_read());
  if (heal.described || !snapshot) return {};
  auto label = wire::decode<Label>(*snapshot);
  heal.donors.peers = {{label.donor, std::move(label.address)}};
  heal.described = true;
  return Receive{std::move(label.description)};
}

std::unique_ptr<Healer> Participant::make_healer(const std::vector<memory::Span>& tensors,
                                                 Healer::Start start) {
  return std::make_unique<Healer>(platform_, *transport_, self_, pieces_of(tensors), start);
}

void Participant::receive(const std::vector<memory::Span>& tensors, Destination room, void* stream) {
  if (!heal_ || !heal_->described) throw std::logic_error("no donor has described its state");
  state_.wait_for(stream);
  if (room == Destination::kOwn) fallback_.reset();
  heal_->healer =
      make_healer(tensors, room == Destination::kFresh ? Healer::Start::kBlank : Healer::Start::kAnyPiece);
}

void Participant::export_state(std::string_view description, const std::vector<memory::Span>& tensors,
                               void* stream) {
  state_export_.reset();
  if (const Lock lock = lock_if_running(); export_due()) {
    exported_in_ = voter_.view()->epoch;
  } else {
    return;
  }
  state_export_ = std::make_unique<StateExport>(make_transport_(), pieces_of(tensors), device_);
  state_export_->state.offer(exported_in_, "", stream);
  const Label label{self_, state_export_->transport->address(), std::string(description)};
  state_.offer(exported_in_, wire::encode(label), stream);
}

std::variant<Pending, Decision, ExportState, JobOver> Participant::decide(Deadline deadline) {
  Lock lock = lock_if_running();
  if (!step_.open) throw std::logic_error("no step is open");
  step_.deciding = true;
  react();
  while (!step_.end) {
    if (const auto end = over()) return settle(lock, *end);
    if (export_due()) return ExportState{};
    report_ready();
    if (platform_.now() >= deadline) return pending(voter_.reducible() || healers_present());
    client_.wait(lock, deadline);
  }
  const Step step = std::exchange(step_, {});
  const Record& record = step.end->record;
  const Plan& plan = step.end->plan;
  const bool absent = step.end->replay;
  holds_ = !absent;
  if (!absent) fallback_ = record;
  const Decision decision{!absent && !record.skipped, quorum_of(plan, record.epoch != step.before.epoch)};
  if (decision.committed) last_plan_ = plan;
  last_quorum_ = decision.quorum;
  member_lost_at_.reset();
  react();
  return settle(lock, decision);
}

std::variant<Pending, std::optional<Quorum>> Participant::quorum(Deadline deadline) {
  Lock lock = lock_if_running();
  if (!step_.open) return last_plan_ ? std::optional(last_quorum_) : std::nullopt;
  for (;;) {
    // A healer needs this rank's state, which can be exported only between steps. So the step is given up.
    step_.aborted |= healers_present() || voter_.dismissal() || voter_.release();
    if (step_.aborted || step_.end) {
      blocked_ = false;
      react();
      return std::nullopt;
    }
    if (const auto plan = voter_.reducible(); plan && plan->attempt != failed_attempt_) {
      blocked_ = false;
      return quorum_of(*plan, plan->view->epoch != step_.before.epoch);
    }
    blocked_ = true;
    // No attempt runs, perhaps for lack of replicas, so the lighthouse would not end this wait.
    if (!client_.wait(lock, deadline)) return Pending{};
  }
}

void Participant::reduce(std::uint64_t attempt, memory::Dtype dtype, std::size_t size, std::string call,
                         void* stream) {
  Lock lock = lock_if_running();
  if (size == 0 || size > send_buffer().size || size % size_of(dtype) != 0)
    throw std::invalid_argument("a sum must be of whole elements, and fit into the buffer");
  const auto plan = step_.open ? voter_.reducible() : last_plan_;
  if (next_number(attempt) >> kSumBits != attempt)
    throw std::length_error("a step may have at most a million sums");
  reducing_ = plan.value_or(Plan{.view = voter_.view()});
  reducing_->attempt = last_sum_;
  call_ = std::move(call);
  reduced_.reset();
  if (!plan || plan->attempt != attempt || reduction_is_obsolete()) {
    reduced_ = false;
    return;
  }
  reducer_.run(reducing_, Prefix{dtype, size, call_});
  lock.unlock();
  reducer_.release(0, stream);
}

void Participant::on_reduced(const Reducer::Outcome& outcome) {
  if (!reducing_ || reduced_ || reducing_->attempt != outcome.attempt) return;
  reduced_ = outcome.status == Status::kOk;
  // Stale bytes mean that a newer attempt is on its way.
  if (!*reduced_) failed_attempt_ = outcome.attempt >> kSumBits;
  if (outcome.status == Status::kFailed && step_.open)
    client_.send(Vote{reducing_->view->epoch, failed_attempt_, outcome.peer});
  if (!outcome.peers_call.empty()) {
    mismatch_ = "replica " + std::to_string(self_) + " called " + call_ + " where replica " +
                std::to_string(outcome.peer) + " called " + outcome.peers_call;
    if (step_.open) client_.send(Mismatch{failed_attempt_, mismatch_});
  }
  client_.notify();
}

std::variant<Pending, bool> Participant::reduced(Deadline deadline) {
  Lock lock = client_.lock();
  if (!reducing_) throw std::logic_error("no sum has been started");
  while (!reduced_) {
    if (client_.wait(lock, deadline)) continue;
    react();
    // The lighthouse ends an attempt that makes no progress, so a slow link or a long load is no failure.
    if (!reduced_) return Pending{.excused = step_.open};
  }
  // Nothing has been handed back yet, so a sum from an attempt that has just ended is simply made again.
  const bool good = *reduced_ && (!step_.open || !reduction_is_obsolete());
  if (good && step_.open) step_.bound = reducing_->attempt >> kSumBits;
  if (!good) last_plan_.reset();
  reducing_.reset();
  ++progress_;
  reducer_.run({});
  reducer_.reopen();
  lock.unlock();
  if (!good) reducer_.wait_until_idle();
  return good;
}

void Participant::bind(std::uint64_t attempt) {
  const Lock lock = client_.lock();
  if (!step_.open) return;
  step_.aborted |= step_.bound && step_.bound != attempt;
  step_.bound = attempt;
  react();
}

void Participant::abort_step() {
  const Lock lock = client_.lock();
  step_.aborted |= step_.open;
  last_plan_.reset();
  react();
}

}  // namespace viceroy::ft
