// The reader's side of the verbs paths. An operation is a job, made of steps. Each step is one request over
// TCP or one piece of work for a card.
#include <bit>
#include <deque>
#include <unordered_map>

#include "memory/rdma/rdma.h"
#include "memory/tcp/protocol.h"

namespace viceroy::memory::rdma {
namespace {

using namespace std::chrono_literals;
using Status = Completion::Status;
using verbs::CardSet;
using verbs::Opcode;

constexpr std::size_t kStepsPerJob = 16;
constexpr std::size_t kWorthRegistering = 4 << 20;  // For one job. Less goes through a bounce buffer.
constexpr int kMostTries = 3;
constexpr auto kDrainTime = 200ms;
constexpr unsigned kAllBounceBuffers = (1U << kBounceBuffers) - 1;

int take_bit(unsigned& bits) {
  const int bit = std::countr_zero(bits);
  bits &= bits - 1;
  return bit;
}

// An owner names only the rails that had carried a read when it was asked, so it is asked again after each
// new one.
struct Located {
  Version version{};
  CardSet among = 0;
  std::uint64_t generation = 0;
  Location location;
};

struct Peer {
  std::string listener;
  std::shared_ptr<const net::TlsContext> tls;
  ConnectionInfo info;
  std::vector<verbs::Connection> connections;
  ConnectionInfo own_info;
  CardSet unproven = 0;
  CardSet rails = 0;  // Those that have carried a read.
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
  // From kProbe on they are a card's.
  enum class Kind : std::uint8_t {
    kOffer,
    kAccept,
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
  int remote_buffer = -1;
  int local_buffer = -1;
  int word = -1;  // It has one while a card has it.
  std::shared_ptr<verbs::Registration> local;
  Located located;
};

class VerbsRoute final : public Route {
 public:
  VerbsRoute(Options options, std::function<void(Operation, const std::string&)> give_up)
      : options_(std::move(options)), give_up_(std::move(give_up)), control_(tcp::make_route(options_)) {
    for (int word = 0; std::cmp_less(word, words_.size()); ++word) free_words_.push_back(word);
    control_->on_broken = [this](const std::string& listener, const std::string& cause, bool timed_out) {
      const auto found = peers_.find(listener);
      if (found == peers_.end()) return;
      lose(found->second, cause);
      found->second.timed_out = timed_out;
    };
  }

  void post(Operation operation) override { enter({.operation = std::move(operation)}); }

  void advance(std::vector<Completion>& done) override {
    fresh_ = false;
    std::vector<Completion> answers;
    control_->advance(answers);
    for (const Completion& answer : answers) on_answer(answer);
    harvest();
    for (auto next = peers_.begin(); next != peers_.end();) {
      if (Peer& peer = (next++)->second; !peer.trouble.empty()) reset(peer);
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
    const bool working = free_words_.size() < words_.size();
    for (verbs::Completions& queue : queues_) {
      fds.push_back({queue.fd(), POLLIN, 0});
      if (working) queue.arm();
      if (working) queue.take(ended_);
    }
    return control_->watch(fds) || fresh_ || !ended_.empty();
  }

  void notice(std::span<const pollfd> fds) override {
    for (std::size_t rail = 0; rail < queues_.size(); ++rail) {
      if (fds[rail].revents) queues_[rail].acknowledge();
    }
    control_->notice(fds.subspan(queues_.size()));
  }

  void forget(const Chosen& chosen) override {
    std::erase_if(done_, [&](const Completion& completion) { return chosen(completion.id); });
    if (std::erase_if(jobs_, [&](const auto& entry) { return chosen(entry.second.operation.id); }) == 0)
      return;
    fresh_ = true;
    // Those that hold an owner's bounce buffer run their course.
    const auto unwanted = [this](std::uint64_t id) {
      const auto found = steps_.find(id);
      if (found == steps_.end()) return false;
      const Step& step = found->second;
      return (step.kind == Step::Kind::kForward || step.kind == Step::Kind::kLocate) &&
             !jobs_.contains(step.job);
    };
    control_->forget(unwanted);
    std::erase_if(steps_, [&](const auto& entry) { return unwanted(entry.first); });
    // A card cannot be told to skip work. It finishes, or its connection is destroyed.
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
  void enter(Job job) {
    fresh_ = true;
    const auto [entry, unknown] = peers_.try_emplace(job.operation.owner);
    Peer& peer = entry->second;
    job.peer = &peer;
    peer.timeout = job.operation.timeout;
    if (unknown) {
      peer.listener = entry->first;
      peer.tls = job.operation.tls;
      ask(add({Step::Kind::kOffer, &peer}), {.verb = Verb::kOffer, .local = span_of(peer.info)});
    }
    jobs_.emplace(++serial_, std::move(job));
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
    add({.kind = Step::Kind::kVersion, .peer = job.peer, .job = serial, .rail = next_rail(job.peer->rails)});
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
    if (known == peer.locations.end() || seen < operation.version || known->second.among != peer.rails ||
        known->second.generation != operation.generation ||
        (known->second.location.exported && known->second.version != operation.version)) {
      const std::uint64_t id = add({.kind = Step::Kind::kLocate,
                                    .peer = &peer,
                                    .job = serial,
                                    .located = {operation.version, peer.rails, operation.generation}});
      return ask(id, {.slot = operation.slot,
                      .version = operation.version,
                      .verb = Verb::kLocate,
                      .key = operation.key,
                      .local = span_of(steps_.at(id).located.location),
                      .operand = peer.rails,
                      .expected = options_.direct ? 0U : 1U});
    }
    job.location = known->second.location;
    // The card would refuse a withdrawn export by itself, but at the price of the connection.
    job.stage = job.location.exported ? Job::Stage::kCheck : Job::Stage::kPlan;
    if (job.location.exported)
      add({.kind = Step::Kind::kVersion, .peer = &peer, .job = serial, .rail = next_rail(peer.rails)});
  }

  void plan(std::uint64_t serial, Job& job) {
    const Operation& operation = job.operation;
    const Location& location = job.location;
    const auto [data, size, device] = operation.local;
    if (!operation.fits(location.size) || (changes(operation.verb) && !location.writable)) {
      return job.end(Status::kFailed);
    }
    const CardSet usable = location.rails & job.peer->rails;
    if (is_atomic(operation.verb)) {
      if (!location.atomics || (usable & 1) == 0 || !verbs::cards()[0].atomics || size != 8 ||
          (location.address + operation.offset) % 8 != 0) {
        return forward(serial, job);
      }
      add({Step::Kind::kAtomic, job.peer, serial});
      return;
    }
    if (usable == 0) return forward(serial, job);
    job.rails = verbs::nearest(usable, device);
    if (options_.direct) job.local = verbs::find_cached(data, size);
    if (options_.direct && !job.local && size >= kWorthRegistering)
      job.local = std::make_shared<verbs::Registration>(data, size, device, 0);
    if (job.local && !job.local->reaches(job.rails))
      options_.on_fallback(PathFallback::kUnregistered, std::exchange(job.local, {})->refusal() +
                                                            ", so it is copied on its way to the card");
    if (!job.local && !bounce_buffers(device).registration().reaches(job.rails)) {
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
      if (step.kind != Step::Kind::kProbe && (!job || job->outcome)) {
        remove(id);
        fresh_ = true;
      } else if (step.kind == Step::Kind::kChunk && !step.local && free_bounce_buffers_ == 0) {
        blocked.push_back(id);
      } else {
        step.word = free_words_.back();
        free_words_.pop_back();
        const verbs::Order order = order_for(id, step, job);
        try {
          step.peer->connections[step.rail].post(order);
        } catch (const std::runtime_error& error) {
          step.peer->trouble = error.what();
          fresh_ = true;
        }
      }
    }
    waiting_.insert(waiting_.begin(), blocked.begin(), blocked.end());
  }

  verbs::Order order_for(std::uint64_t id, Step& step, const Job* job) {
    const ConnectionInfo& info = step.peer->info;
    const verbs::Place word = registered_words_.local(step.rail, &words_[step.word]);
    if (step.kind == Step::Kind::kProbe || step.kind == Step::Kind::kVersion) {
      const Slot slot = job ? job->operation.slot : 0;
      return {id,
              Opcode::kRead,
              word,
              {info.versions + sizeof(Version) * slot, info.version_keys[step.rail]},
              sizeof(Version)};
    }
    const Operation& operation = job->operation;
    const std::uint64_t offset =
        step.remote_buffer >= 0 ? step.remote_buffer * kBounceBufferBytes : operation.offset + step.start;
    const verbs::Place remote{job->location.address + offset, job->location.keys[step.rail]};
    if (step.kind == Step::Kind::kAtomic) {
      const Opcode opcode = operation.verb == Verb::kFetchAdd ? Opcode::kFetchAdd : Opcode::kCompareSwap;
      return {id, opcode, word, remote, 8, operation.operand, operation.expected};
    }
    const Opcode opcode = operation.verb == Verb::kWrite ? Opcode::kWrite : Opcode::kRead;
    const Span part = operation.local.part(step.start, step.size);
    if (step.local) return {id, opcode, step.local->local(step.rail, part.data), remote, part.size};
    step.local_buffer = take_bit(free_bounce_buffers_);
    std::byte* bounce_buffer = bounce_buffers(part.device)[step.local_buffer];
    if (opcode == Opcode::kWrite) copy(bounce_buffer, part.data, part);
    return {id, opcode, bounce_buffers(part.device).registration().local(step.rail, bounce_buffer), remote,
            part.size};
  }

  // The cards work on other bounce buffers meanwhile.
  void copy(std::byte* to, const std::byte* from, Span part) {
    processors_[part.device].copy(to, from, part.size);
    processors_[part.device].wait();
  }

  void harvest() {
    for (verbs::Completions& queue : queues_) queue.take(ended_);
    for (const verbs::WorkDone& work : std::exchange(ended_, {})) {
      if (const auto found = steps_.find(work.wr_id); found != steps_.end())
        on_work(found->first, found->second, work.status);
    }
  }

  void on_work(std::uint64_t id, Step& step, int status) {
    Peer& peer = *step.peer;
    Job* job = job_of(step);
    const std::uint64_t word = words_[step.word];
    const auto failure = [&] {
      return verbs::cards()[step.rail].name + ": " + verbs::api().ibv_wc_status_str(status);
    };
    if (step.kind == Step::Kind::kProbe) {
      peer.unproven &= ~(1U << step.rail);
      if (status == 0) peer.rails |= 1U << step.rail;
      peer.ready = peer.rails != 0;  // A dead rail takes seconds to fail, and holds up no other.
      if (peer.unproven == 0 && !peer.ready)
        peer.trouble = "a peer's cards do not answer (" + failure() + ")";
    } else if (status != 0) {
      if (peer.trouble.empty()) peer.trouble = failure();
      return;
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
    if (step.kind == Step::Kind::kOffer) {
      ok ? accept(peer) : lose(peer, answer.cause);
    } else if (step.kind == Step::Kind::kAccept) {
      if (!ok) peer.trouble = "a peer could not connect its cards to these";
      for (CardSet rails = peer.unproven; ok && rails != 0;)
        add({.kind = Step::Kind::kProbe, .peer = &peer, .rail = take_bit(rails)});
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

  void accept(Peer& peer) try {
    peer.info.trouble.back() = '\0';
    std::string trouble = std::string("a peer's cards failed: ") + peer.info.trouble.data();
    for (std::size_t rail = 0; rail < verbs::cards().size() && (peer.info.rails >> rail & 1) != 0; ++rail) {
      const verbs::Card& card = verbs::cards()[rail];
      if (!registered_words_.reaches(1U << rail)) throw std::runtime_error(registered_words_.refusal());
      if (queues_.size() == rail) queues_.emplace_back(card);
      verbs::Connection& connection = peer.connections.emplace_back(card, queues_[rail]);
      try {
        connection.connect(peer.info.ends[rail]);
        peer.own_info.ends[rail] = connection.address();
        peer.unproven |= 1U << rail;
      } catch (const std::runtime_error& error) {
        trouble = card.name + ": " + error.what();  // There is no route, for one.
      }
    }
    peer.own_info.rails = peer.unproven;
    if (peer.unproven == 0) throw std::runtime_error(trouble);
    ask(add({Step::Kind::kAccept, &peer}), {.verb = Verb::kAccept, .local = span_of(peer.own_info)});
  } catch (const std::runtime_error& error) {
    peer.trouble = error.what();
  }

  // Ends the connection. Its jobs start again on a new one, if that may help.
  void reset(Peer& troubled) {
    troubled.connections.clear();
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
    for (Job& job : orphans) {
      if (troubled.gone) job.end(Status::kFailed, 0, troubled.trouble);
      if (job.outcome) {
        done_.push_back(*job.outcome);
        done_.back().timed_out = troubled.timed_out;
      } else if (troubled.ready && job.tries < kMostTries) {
        enter({.operation = std::move(job.operation), .tries = job.tries + 1});
      } else {
        give_up_(std::move(job.operation), troubled.trouble);
      }
    }
    fresh_ = true;
  }

  // In an order that destroys connections first, and then what they used.
  const Options options_;
  const std::function<void(Operation, const std::string&)> give_up_;
  std::array<std::uint64_t, verbs::kDepth> words_{};  // Where versions and old values land.
  verbs::Registration registered_words_{words_.data(), sizeof words_, kHost, 0};
  std::vector<int> free_words_;
  std::array<std::optional<CardBounceBuffers>, 2> bounce_buffers_;  // For the host, and for GPUs.
  unsigned free_bounce_buffers_ = kAllBounceBuffers;
  Processors processors_;
  std::vector<verbs::Completions> queues_;  // By rail.
  std::vector<verbs::WorkDone> ended_;
  std::map<std::uint64_t, Job> jobs_;
  std::map<std::uint64_t, Step> steps_;
  std::deque<std::uint64_t> waiting_;  // For a card.
  std::map<std::string, Peer> peers_;
  const std::unique_ptr<tcp::TcpRoute> control_;
  std::vector<Completion> done_;
  std::uint64_t serial_ = 0;
  unsigned turn_ = 0;
  bool fresh_ = false;
};

}  // namespace

std::unique_ptr<Route> make_route(const Options& options,
                                  std::function<void(Operation, const std::string&)> give_up) {
  return std::make_unique<VerbsRoute>(options, std::move(give_up));
}

}  // namespace viceroy::memory::rdma
