// The reader's side of the verbs paths. An operation is a job, made of steps. Each step is one request over
// TCP or one piece of work for a card.
#include <sys/timerfd.h>

#include <deque>
#include <unordered_map>

#include "base/recent.h"
#include "memory/rdma/rails.h"
#include "memory/tcp/protocol.h"

namespace viceroy::memory::rdma {
namespace {

using namespace std::chrono_literals;
using Status = Completion::Status;
using verbs::Opcode;

constexpr std::size_t kStepsPerJob = 16;
constexpr std::size_t kWorthRegistering = 4 << 20;  // For one job. Less goes through a bounce buffer.
constexpr int kMostTries = 3;
constexpr auto kDrainTime = 200ms;
constexpr unsigned kAllBounceBuffers = (1U << kBounceBuffers) - 1;

// A site's NCCL_IB_TIMEOUT may have a card try for minutes, during which the whole job would stand still.
constexpr auto kLongestSilence = 30s;
constexpr auto kSilenceCheckEvery = 5s;
constexpr int kMostProbesPerCard = 8;  // Probes of dead rails are slow, and must leave room for other work.
constexpr auto kOutageForgottenAfter = 10min;

// A region's location names only the rails that worked when it was asked for. When another starts to work,
// the reader asks again.
struct Located {
  Version version{};
  CardSet among = 0;
  std::uint64_t generation = 0;
  Location location;
};

struct Outage {
  std::string reason;  // Empty once it has ended.
  Backoff backoff;
  Clock::time_point retry_at;
};

struct Peer {
  explicit Peer(CardQueues& queues) : rails(queues) {}

  std::string listener;
  std::shared_ptr<const net::TlsContext> tls;
  Rails rails;
  std::array<Clock::time_point, verbs::kMostCards> heard{};  // When work last ended on each rail.
  bool ready = false;
  std::string trouble;  // Set when the connection must end.
  bool gone = false;
  bool timed_out = false;
  Clock::duration timeout{};  // The last operation's.
  std::unordered_map<Key, Located> locations;
  std::unordered_map<Slot, Version> versions;  // As last seen.
  unsigned free_bounce_buffers = kAllBounceBuffers;
};

struct Job {
  enum class Stage : std::uint8_t { kNew, kCheck, kPlan, kMove, kConfirm };
  Operation operation;
  Peer* peer = nullptr;
  int tries = 1;
  Stage stage = Stage::kNew;
  Location location;
  CardSet rails = 0;
  std::shared_ptr<verbs::Registration> local;  // Null if it goes through bounce buffers.
  std::size_t issued = 0;
  std::size_t steps = 0;
  std::optional<Completion> outcome;

  Path path() const {
    return stage >= Stage::kMove && !is_atomic(operation.verb) && (!local || location.staged)
               ? Path::kVerbsStaged
               : Path::kVerbs;
  }
  void end(Status status, std::uint64_t value = 0, const std::string& cause = kRefused) {
    if (!outcome) outcome = completed(operation, path(), status, value, cause);
  }
};

struct Step {
  // Those from kProbe on are work for a card, and the others are requests over TCP.
  enum class Kind : std::uint8_t {
    kHandshake,
    kForward,
    kLocate,
    kStage,
    kUnstage,
    kProbe,
    kVersion,
    kAtomic,
    kChunk
  };
  Kind kind;
  Peer* peer;
  std::uint64_t job = 0;  // It may have been forgotten.
  std::size_t start = 0;
  std::size_t size = 0;
  int rail = 0;
  std::size_t card = 0;  // The rail's local one, once it is posted.
  int remote_buffer = -1;
  int local_buffer = -1;
  // The index of the word that receives a small result. It is set for as long as a card works on the step.
  int word = -1;
  Clock::time_point posted;
  std::shared_ptr<verbs::Registration> local;
  Located located;
};

class VerbsRoute final : public CardRoute {
 public:
  VerbsRoute(Options options, std::function<void(Operation, const std::string&)> give_up)
      : options_(std::move(options)), give_up_(std::move(give_up)), control_(tcp::make_route(options_)) {
    for (int word = 0; std::cmp_less(word, verbs::kDepth); ++word) free_words_.push_back(word);
    control_->on_broken = [this](const std::string& listener, const std::string& cause, bool timed_out) {
      const auto found = peers_.find(listener);
      if (found == peers_.end()) return;
      lose(found->second, cause);
      found->second.timed_out = timed_out;
    };
  }

  void post(Operation operation) override { enter({.operation = std::move(operation)}); }

  std::string outage(const std::string& listener, const Operation& operation) override {
    const Outage* known = outages_.find(listener);
    if (!known || known->reason.empty()) return "";
    const auto found = peers_.find(listener);
    if (found != peers_.end() && found->second.ready) {
      outages_.put(listener, {"", known->backoff, Clock::now()});
    } else if (Clock::now() >= known->retry_at) {
      peer_for(listener, operation);
    }
    return known->reason;
  }

  void advance(std::vector<Completion>& done) override {
    fresh_ = false;
    std::vector<Completion> answers;
    control_->advance(answers);
    for (const Completion& answer : answers) on_answer(answer);
    harvest();
    const auto now = Clock::now();
    check_silence(now);
    for (auto next = peers_.begin(); next != peers_.end();) {
      Peer& peer = (next++)->second;
      if (peer.trouble.empty()) connect(peer, now);
      if (!peer.trouble.empty()) reset(peer);
    }
    for (auto& [serial, job] : jobs_) {
      if (job.peer->ready && !job.outcome) pump(serial, job);
    }
    dispatch();
    std::erase_if(jobs_, [&](const auto& entry) {
      const Job& job = entry.second;
      if (job.outcome && job.steps == 0) done.push_back(*job.outcome);
      return job.outcome && job.steps == 0;
    });
    std::ranges::move(std::exchange(done_, {}), std::back_inserter(done));
  }

  bool watch(std::vector<pollfd>& fds) override {
    const bool working = free_words_.size() < verbs::kDepth;
    if (working) wake_at(check_silence_at_);
    fds.push_back({timer_.get(), POLLIN, 0});
    for (auto& [card, queue] : queues_.opened()) {
      fds.push_back({queue.fd(), POLLIN, 0});
      if (working) queue.arm();
      if (working) queue.take(ended_);
    }
    return control_->watch(fds) || fresh_ || !ended_.empty();
  }

  void notice(std::span<const pollfd> fds) override {
    if (std::uint64_t count = 0; fds[0].revents && ::read(timer_.get(), &count, sizeof count) > 0) {
      timer_set_for_ = Clock::time_point::max();
      fresh_ = true;
    }
    std::size_t index = 1;
    for (auto& [card, queue] : queues_.opened()) {
      if (fds[index++].revents) queue.acknowledge();
    }
    control_->notice(fds.subspan(index));
  }

  void forget(const Chosen& chosen) override {
    std::erase_if(done_, [&](const Completion& completion) { return chosen(completion.id); });
    if (std::erase_if(jobs_, [&](const auto& entry) { return chosen(entry.second.operation.id); }) == 0)
      return;
    fresh_ = true;
    // Requests to stage are not cancelled, since the owner's bounce buffer is in use until they are answered.
    const auto unwanted = [this](std::uint64_t id) {
      const auto found = steps_.find(id);
      if (found == steps_.end()) return false;
      const Step& step = found->second;
      return (step.kind == Step::Kind::kForward || step.kind == Step::Kind::kLocate) &&
             !jobs_.contains(step.job);
    };
    control_->forget(unwanted);
    std::erase_if(steps_, [&](const auto& entry) { return unwanted(entry.first); });
    // Work that a card already has cannot be cancelled. So wait briefly for it to finish, and otherwise
    // destroy its connection, or the card could write to memory that the caller has freed.
    for (const auto deadline = Clock::now() + kDrainTime;; harvest()) {
      const auto stray = std::ranges::find_if(steps_, [this](const auto& entry) {
        return entry.second.word >= 0 && entry.second.local && !jobs_.contains(entry.second.job);
      });
      if (stray == steps_.end()) return;
      if (Clock::now() < deadline) continue;
      stray->second.peer->trouble = "a cancelled transfer did not end";
      reset(*stray->second.peer);
    }
  }

 private:
  Peer& peer_for(const std::string& listener, const Operation& operation) {
    fresh_ = true;
    const auto [entry, unknown] = peers_.try_emplace(listener, queues_);
    Peer& peer = entry->second;
    peer.timeout = operation.timeout;
    if (unknown) {
      peer.listener = listener;
      peer.tls = operation.tls;
    }
    if (peer.ready) peer.rails.retry(Clock::now());
    return peer;
  }

  void enter(Job job) {
    job.peer = &peer_for(job.operation.owner, job.operation);
    jobs_.emplace(++serial_, std::move(job));
  }

  void wake_at(Clock::time_point time) {
    if (time >= timer_set_for_) return;
    timer_set_for_ = time;
    const auto nanoseconds = std::max<std::int64_t>(std::chrono::nanoseconds(time - Clock::now()).count(), 1);
    const itimerspec once{.it_value = {nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000}};
    ::timerfd_settime(timer_.get(), 0, &once, nullptr);
  }

  // Moves the rails' handshake on.
  void connect(Peer& peer, Clock::time_point now) {
    Rails& rails = peer.rails;
    peer.ready = peer.ready || rails.ready(now);
    if (rails.exhausted()) {
      peer.trouble = rails.failure();
      return;
    }
    if (options_.tcp && rails.overdue(now)) give_up_waiting(peer);
    for (CardSet some = rails.take_connected(); some != 0;)
      add({.kind = Step::Kind::kProbe, .peer = &peer, .rail = take_bit(some)});
    if (auto request = rails.next_request(now))
      ask(add({Step::Kind::kHandshake, &peer}), std::move(*request));
    wake_at(rails.next_change(now));
  }

  // The peer's jobs take TCP while its rails go on connecting. They have no steps yet.
  void give_up_waiting(const Peer& peer) {
    const std::string reason = "the cards are slow to connect to a peer's";
    const auto count = std::erase_if(jobs_, [&](auto& entry) {
      if (entry.second.peer == &peer) give_up_(entry.second.operation, reason);
      return entry.second.peer == &peer;
    });
    if (count > 0) record_outage(peer.listener, reason);
  }

  void record_outage(const std::string& listener, const std::string& reason) {
    const Outage* last = outages_.find(listener);
    const auto now = Clock::now();
    Backoff backoff = last && now < last->retry_at + kOutageForgottenAfter ? last->backoff : Backoff();
    const auto pause = backoff.next();
    outages_.put(listener, {reason, backoff, now + pause});
  }

  void check_silence(Clock::time_point now) {
    if (now < check_silence_at_) return;
    check_silence_at_ = now + kSilenceCheckEvery;
    for (auto next = steps_.begin(); next != steps_.end();) {
      auto& [id, step] = *next++;
      if (step.word >= 0 && now > std::max(step.posted, step.peer->heard[step.rail]) + kLongestSilence)
        on_failed_work(id, step, "no answer for " + std::to_string(kLongestSilence.count()) + " s");
    }
  }

  template <class T>
  static Span span_of(T& value) {
    return {reinterpret_cast<std::byte*>(&value), sizeof value};
  }

  static void lose(Peer& peer, const std::string& cause) {
    peer.trouble = cause;
    peer.gone = true;
  }

  Job* job_of(const Step& step) {
    const auto found = jobs_.find(step.job);
    return found == jobs_.end() ? nullptr : &found->second;
  }

  std::uint64_t add(Step step) {
    if (Job* job = job_of(step)) ++job->steps;
    if (step.kind >= Step::Kind::kProbe) waiting_.push_back(serial_ + 1);
    steps_.emplace(++serial_, std::move(step));
    return serial_;
  }

  void ask(std::uint64_t id, Operation operation) {
    operation.id = id;
    operation.owner = steps_.at(id).peer->listener;
    operation.tls = steps_.at(id).peer->tls;
    operation.timeout = steps_.at(id).peer->timeout;
    control_->post(std::move(operation));
  }

  void ask_to_stage(std::uint64_t id, const Job& job, Verb verb) {
    const Step& step = steps_.at(id);
    Operation part = job.operation.part(step.start, step.size);
    part.verb = verb;
    part.bounce_buffer = step.remote_buffer;
    ask(id, part);
  }

  void leave_card(Step& step) {
    if (step.word >= 0 && step.kind == Step::Kind::kProbe) --probes_[step.card];
    if (step.word >= 0) free_words_.push_back(std::exchange(step.word, -1));
    if (step.local_buffer >= 0) free_bounce_buffers_ |= 1U << std::exchange(step.local_buffer, -1);
  }

  void remove(std::uint64_t id) {
    Step step = std::move(steps_.extract(id).mapped());
    leave_card(step);
    if (step.remote_buffer >= 0) step.peer->free_bounce_buffers |= 1U << step.remote_buffer;
    if (Job* job = job_of(step)) --job->steps;
  }

  void pump(std::uint64_t serial, Job& job) {
    using Stage = Job::Stage;
    if (job.steps == 0 && job.stage == Stage::kNew) locate(serial, job);
    if (job.steps == 0 && job.stage == Stage::kPlan) plan(serial, job);
    if (job.outcome || job.stage != Stage::kMove) return;
    const Operation& operation = job.operation;
    const bool writes = operation.verb == Verb::kWrite;
    const bool far = job.location.staged != 0;
    while (job.issued < operation.local.size && job.steps < kStepsPerJob &&
           (!far || job.peer->free_bounce_buffers != 0)) {
      Step chunk{far && !writes ? Step::Kind::kStage : Step::Kind::kChunk, job.peer, serial, job.issued};
      chunk.size = std::min(far || !job.local ? kBounceBufferBytes : verbs::kMostBytes,
                            operation.local.size - job.issued);
      chunk.rail = next_rail(job.rails);
      chunk.remote_buffer = far ? take_bit(job.peer->free_bounce_buffers) : -1;
      chunk.local = job.local;
      job.issued += chunk.size;
      const std::uint64_t id = add(std::move(chunk));
      if (far && !writes) ask_to_stage(id, job, Verb::kStage);
    }
    if (job.issued < operation.local.size || job.steps > 0) return;
    if (writes) return job.end(Status::kOk);
    job.stage = Stage::kConfirm;
    add({.kind = Step::Kind::kVersion,
         .peer = job.peer,
         .job = serial,
         .rail = next_rail(job.peer->rails.working())});
  }

  int next_rail(CardSet rails) {
    while ((rails >> ++turn_ % verbs::kMostCards & 1) == 0) {
    }
    return static_cast<int>(turn_ % verbs::kMostCards);
  }

  void forward(std::uint64_t serial, Job& job) {
    ask(add({Step::Kind::kForward, job.peer, serial}), job.operation);
  }

  void locate(std::uint64_t serial, Job& job) {
    const Operation& operation = job.operation;
    Peer& peer = *job.peer;
    if ((operation.verb != Verb::kCopy && !changes(operation.verb)) || operation.local.size == 0)
      return forward(serial, job);
    const auto known = peer.locations.find(operation.key);
    const Version seen = peer.versions[operation.slot];
    if (seen > operation.version) return job.end(Status::kStale);
    if (known == peer.locations.end() || seen < operation.version ||
        known->second.among != peer.rails.working() || known->second.generation != operation.generation ||
        (known->second.location.exported && known->second.version != operation.version)) {
      const std::uint64_t id =
          add({.kind = Step::Kind::kLocate,
               .peer = &peer,
               .job = serial,
               .located = {operation.version, peer.rails.working(), operation.generation}});
      return ask(id, {.slot = operation.slot,
                      .version = operation.version,
                      .verb = Verb::kLocate,
                      .key = operation.key,
                      .local = span_of(steps_.at(id).located.location),
                      .operand = peer.rails.working(),
                      .expected = options_.direct ? 0U : 1U});
    }
    job.location = known->second.location;
    // Check an export's version before the transfer. The owner's card would refuse access to one that was
    // withdrawn, but a refusal breaks the whole connection.
    job.stage = job.location.exported ? Job::Stage::kCheck : Job::Stage::kPlan;
    if (job.location.exported)
      add({.kind = Step::Kind::kVersion,
           .peer = &peer,
           .job = serial,
           .rail = next_rail(peer.rails.working())});
  }

  void plan(std::uint64_t serial, Job& job) {
    const Operation& operation = job.operation;
    const Location& location = job.location;
    const auto [data, size, device] = operation.local;
    if (!operation.fits(location.size) || (changes(operation.verb) && !location.writable)) {
      return job.end(Status::kFailed);
    }
    const Rails& rails = job.peer->rails;
    const CardSet usable = location.rails & rails.working();
    if (is_atomic(operation.verb)) {
      if (!location.atomics || (usable & 1) == 0 || !verbs::cards()[rails.card(0)].atomics || size != 8 ||
          (location.address + operation.offset) % 8 != 0) {
        return forward(serial, job);
      }
      add({Step::Kind::kAtomic, job.peer, serial});
      return;
    }
    if (usable == 0) return forward(serial, job);
    job.rails = rails.nearest(usable, device);
    const bool card_reads_gpu = operation.verb == Verb::kWrite && device != kHost;
    const bool direct = options_.direct && (!card_reads_gpu || verbs::settings().gpu_direct_reads);
    if (direct) job.local = verbs::find_cached(data, size);
    if (direct && !job.local && size >= kWorthRegistering)
      job.local = std::make_shared<verbs::Registration>(data, size, device, 0);
    if (job.local && !job.local->reaches(rails.cards(job.rails)))
      options_.on_fallback(PathFallback::kUnregistered, std::exchange(job.local, {})->refusal() +
                                                            ", so it is copied on its way to the card");
    if (!job.local && !bounce_buffers(device).registration().reaches(rails.cards(job.rails))) {
      job.peer->trouble = bounce_buffers(device).registration().refusal();
      fresh_ = true;
      return;
    }
    job.stage = Job::Stage::kMove;
  }

  CardBounceBuffers& bounce_buffers(int device) {
    auto& some = bounce_buffers_[device == kHost ? 0 : 1];
    return some ? *some : some.emplace(device, 0);
  }

  // Hands waiting steps to the cards, as far as there is room.
  void dispatch() {
    std::deque<std::uint64_t> blocked;
    for (; !waiting_.empty() && !free_words_.empty(); waiting_.pop_front()) {
      const std::uint64_t id = waiting_.front();
      const auto found = steps_.find(id);
      if (found == steps_.end() || !found->second.peer->trouble.empty()) continue;
      Step& step = found->second;
      const Job* job = job_of(step);
      const bool probes = step.kind == Step::Kind::kProbe;
      step.card = step.peer->rails.card(step.rail);
      if (!probes && (!job || job->outcome)) {
        remove(id);
        fresh_ = true;
      } else if (probes ? probes_[step.card] == kMostProbesPerCard
                        : step.kind == Step::Kind::kChunk && !step.local && free_bounce_buffers_ == 0) {
        blocked.push_back(id);
      } else {
        step.word = free_words_.back();
        free_words_.pop_back();
        step.posted = Clock::now();
        probes_[step.card] += probes;
        const verbs::Order order = order_for(id, step, job);
        try {
          step.peer->rails.post(step.rail, order);
        } catch (const std::runtime_error& error) {
          step.peer->trouble = error.what();
          fresh_ = true;
        }
      }
    }
    waiting_.insert(waiting_.begin(), blocked.begin(), blocked.end());
  }

  verbs::Order order_for(std::uint64_t id, Step& step, const Job* job) {
    const Rails& rails = step.peer->rails;
    if (step.kind == Step::Kind::kProbe) {
      return {id, Opcode::kRead, queues_.probe_place(step.card), rails.remote_version(step.rail, 0),
              CardQueues::kProbeBytes};
    }
    const verbs::Place word = queues_.word_place(step.card, step.word);
    if (step.kind == Step::Kind::kVersion)
      return {id, Opcode::kRead, word, rails.remote_version(step.rail, job->operation.slot), sizeof(Version)};
    const Operation& operation = job->operation;
    const std::uint64_t offset =
        step.remote_buffer >= 0 ? step.remote_buffer * kBounceBufferBytes : operation.offset + step.start;
    const verbs::Place remote{job->location.address + offset,
                              job->location.keys.at(job->location.key_index(step.rail, offset))};
    if (step.kind == Step::Kind::kAtomic) {
      const Opcode opcode = operation.verb == Verb::kFetchAdd ? Opcode::kFetchAdd : Opcode::kCompareSwap;
      return {id, opcode, word, remote, 8, operation.operand, operation.expected};
    }
    const Opcode opcode = operation.verb == Verb::kWrite ? Opcode::kWrite : Opcode::kRead;
    const Span part = operation.local.part(step.start, step.size);
    if (step.local) return {id, opcode, step.local->local(step.card, part.data), remote, part.size};
    step.local_buffer = take_bit(free_bounce_buffers_);
    std::byte* bounce_buffer = bounce_buffers(part.device)[step.local_buffer];
    if (opcode == Opcode::kWrite) copy(bounce_buffer, part.data, part);
    return {id, opcode, bounce_buffers(part.device).registration().local(step.card, bounce_buffer), remote,
            part.size};
  }

  // It waits for the copy, during which the cards work on the other bounce buffers.
  void copy(std::byte* to, const std::byte* from, Span part) {
    processors_[part.device].copy(to, from, part.size);
    processors_[part.device].wait();
  }

  void harvest() {
    for (auto& [card, queue] : queues_.opened()) queue.take(ended_);
    for (const verbs::WorkDone& work : std::exchange(ended_, {})) {
      if (const auto found = steps_.find(work.wr_id); found != steps_.end())
        on_work(found->first, found->second, work.status);
    }
  }

  // A failed probe fails only its rail. Other failed work may have left a transfer half done, so the peer's
  // connection is reset and its transfers start again.
  void on_failed_work(std::uint64_t id, const Step& step, const std::string& reason) {
    Peer& peer = *step.peer;
    fresh_ = true;
    if (step.kind == Step::Kind::kProbe) {
      peer.rails.fail(step.rail, "a peer's card does not answer (" + reason + ")");
      remove(id);
    } else if (peer.trouble.empty()) {
      peer.trouble = verbs::cards()[step.card].name + ": " + reason;
    }
  }

  void on_work(std::uint64_t id, Step& step, int status) {
    if (status != 0) return on_failed_work(id, step, verbs::api().ibv_wc_status_str(status));
    Peer& peer = *step.peer;
    Job* job = job_of(step);
    const std::uint64_t word = queues_.word(step.word);
    peer.heard[step.rail] = Clock::now();
    if (step.kind == Step::Kind::kProbe) {
      peer.rails.on_probe_passed(step.rail, peer.heard[step.rail]);
    } else if (job && step.kind == Step::Kind::kAtomic) {
      job->end(Status::kOk, word);
    } else if (job && step.kind == Step::Kind::kVersion) {
      peer.versions[job->operation.slot] = std::max(peer.versions[job->operation.slot], word);
      if (word != job->operation.version) job->end(Status::kStale);
      if (job->stage == Job::Stage::kConfirm) job->end(Status::kOk);
      if (job->stage == Job::Stage::kCheck) job->stage = Job::Stage::kPlan;
    } else if (job && !job->outcome) {
      const Span part = job->operation.local.part(step.start, step.size);
      const bool writes = job->operation.verb == Verb::kWrite;
      if (!writes && step.local_buffer >= 0)
        copy(part.data, bounce_buffers(part.device)[step.local_buffer], part);
      if (writes && step.remote_buffer >= 0) {
        leave_card(step);
        step.kind = Step::Kind::kUnstage;
        return ask_to_stage(id, *job, Verb::kUnstage);
      }
    }
    remove(id);
  }

  void on_answer(const Completion& answer) {
    const auto found = steps_.find(answer.id);
    if (found == steps_.end() || found->second.peer->gone) return;
    Step& step = found->second;
    Peer& peer = *step.peer;
    Job* job = job_of(step);
    const bool ok = answer.status == Status::kOk;
    if (step.kind == Step::Kind::kHandshake) {
      // An owner that refuses kAccept says why in its next answer, so only a lost connection counts here.
      const bool lost = !ok && answer.cause.starts_with(kOutOfReach);
      lost ? lose(peer, answer.cause) : peer.rails.on_answer(Clock::now());
    } else if (job && (step.kind == Step::Kind::kForward || !ok)) {
      if (!job->outcome) (job->outcome = answer)->id = job->operation.id;
    } else if (job && step.kind == Step::Kind::kLocate) {
      const Operation& operation = job->operation;
      peer.locations[operation.key] = step.located;
      job->location = step.located.location;
      peer.versions[operation.slot] = std::max(peer.versions[operation.slot], operation.version);
      job->stage = Job::Stage::kPlan;
    } else if (job && step.kind == Step::Kind::kStage) {
      step.kind = Step::Kind::kChunk;
      return waiting_.push_back(answer.id);
    }
    remove(answer.id);
  }

  // Ends the connection. Its jobs start again on a new one, if that may help.
  void reset(Peer& troubled) {
    troubled.rails.close();
    control_->hang_up(troubled.listener);
    for (auto next = steps_.begin(); next != steps_.end();) {
      const auto& [id, step] = *next++;
      if (step.peer != &troubled) continue;
      Job* job = job_of(step);
      if (job && is_atomic(job->operation.verb) &&
          (step.kind == Step::Kind::kForward || step.kind == Step::Kind::kAtomic))
        job->end(Status::kFailed, 0, "it may or may not have taken place: " + troubled.trouble);
      remove(id);
    }
    std::vector<Job> orphans;
    std::erase_if(jobs_, [&](auto& entry) {
      if (entry.second.peer == &troubled) orphans.push_back(entry.second);
      return entry.second.peer == &troubled;
    });
    const auto node = peers_.extract(troubled.listener);
    bool out = !troubled.gone && !troubled.ready;
    for (Job& job : orphans) {
      if (troubled.gone) job.end(Status::kFailed, 0, troubled.trouble);
      if (job.outcome) {
        done_.push_back(*job.outcome);
        done_.back().timed_out = troubled.timed_out;
      } else if (troubled.ready && job.tries < kMostTries) {
        enter({.operation = std::move(job.operation), .tries = job.tries + 1});
      } else {
        give_up_(std::move(job.operation), troubled.trouble);
        out = true;
      }
    }
    if (out) record_outage(troubled.listener, troubled.trouble);
    fresh_ = true;
  }

  // `peers_` comes after the buffers, so that its connections are destroyed before the memory that their work
  // touches.
  const Options options_;
  const std::function<void(Operation, const std::string&)> give_up_;
  CardQueues queues_;
  std::array<int, verbs::kMostCards> probes_{};  // Under way on each card.
  std::vector<int> free_words_;
  std::array<std::optional<CardBounceBuffers>, 2> bounce_buffers_;  // For the host, and for GPUs.
  unsigned free_bounce_buffers_ = kAllBounceBuffers;
  Processors processors_;
  std::vector<verbs::WorkDone> ended_;
  std::map<std::uint64_t, Job> jobs_;
  std::map<std::uint64_t, Step> steps_;
  std::deque<std::uint64_t> waiting_;  // For a card.
  std::map<std::string, Peer> peers_;
  const std::unique_ptr<tcp::TcpRoute> control_;
  Recent<std::string, Outage> outages_{1 << 14};  // By listener.
  const Fd timer_ =
      Fd::checked(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "timerfd_create");
  Clock::time_point timer_set_for_ = Clock::time_point::max();
  Clock::time_point check_silence_at_;
  std::vector<Completion> done_;
  std::uint64_t serial_ = 0;
  unsigned turn_ = 0;
  bool fresh_ = false;
};

}  // namespace

std::unique_ptr<CardRoute> make_route(const Options& options,
                                      std::function<void(Operation, const std::string&)> give_up) {
  return std::make_unique<VerbsRoute>(options, std::move(give_up));
}

}  // namespace viceroy::memory::rdma
