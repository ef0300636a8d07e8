#include "host/agent.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <system_error>
#include <unordered_map>

#include "base/recent.h"
#include "host/inspection.h"
#include "host/journal.h"
#include "host/network.h"
#include "host/output.h"
#include "host/poller.h"
#include "host/proc_starter.h"
#include "host/process.h"
#include "host/strays.h"

namespace viceroy::host {
namespace {

using namespace std::chrono_literals;
using Kind = Envelope::Kind;
using std::chrono::milliseconds;

// A message may arrive before the command that spawns its proc. The agent keeps it for this long.
constexpr auto kUnknownProcTimeout = 30s;

// How many times a proc's timeout for starting or exiting is renewed while other procs make progress.
constexpr int kMaxPeriods = 20;

// Its deleter answers a command, so the answer goes out when the last copy is destroyed.
using Promise = std::shared_ptr<void>;

struct Proc {
  ProcRef ref;
  std::optional<ProcRef> owner;  // Absent for the client, and until the spawn command has come.
  pid_t pid = 0;
  std::shared_ptr<net::Link> link;
  std::vector<Packet> waiting;                               // Until it has a link.
  std::unordered_map<ProcId, ProcRef, ProcIdHash> contacts;  // Told when it ends.
  std::optional<Cause> stop_cause;                           // Why the agent is ending it.
  std::vector<Promise> stops;
  net::Loop::Timer deadline{};
  net::Loop::Timer frozen{};
  milliseconds frozen_timeout{};
  std::string name;
  std::shared_ptr<Journal> journal;
  std::unique_ptr<Output> output;
  milliseconds lease{};
  std::uint64_t term = 0;                       // The term under which its owner claimed it.
  std::optional<net::Loop::Timer> lease_timer;  // While it waits to be claimed.
};

class Agent {
 public:
  Agent(AgentOptions options, Fd listener);
  bool run();

 private:
  void route(Packet packet);
  void deliver(const Packet& packet, const Target& target);
  void tell(const ProcRef& to, Kind kind, const ProcRef& from, std::string body, std::uint32_t rank = 0);
  void connect(Proc& proc, Fd socket);
  void handle_command(const ProcRef& sender, const ProcRef& self, std::uint32_t rank, Command command);
  void spawn(const ProcRef& owner, const std::string& host, const Spawn& command);
  int claim(const ProcRef& owner, const Claim& command);
  void inspect(const Inspect& command, const std::function<void(std::string)>& answer);
  void await_start(Proc& proc, milliseconds timeout, int periods);
  void started(Proc& proc, const Spawn& command, const Launch& launch, Fd socket);
  void stop(Proc& proc, Cause stop_cause, milliseconds grace);
  void await_exit(Proc& proc, milliseconds grace, int periods);
  void on_output(const Proc& proc, int stream, std::string_view lines);
  void reap();
  void ended(Proc& proc, Cause cause);
  void orphan(const std::function<bool(const ProcRef& owner)>& is_gone);
  void on_host_lost(const std::string& host, const Cause& cause);
  void lose_client();
  bool has_leases() const;
  void shut_down();
  Proc* find(const ProcId& id);
  Proc& find_or_add(const ProcRef& ref);

  net::Loop loop_;
  AgentOptions options_;
  ProcStarter proc_starter_;
  Inspections inspections_{loop_, agent_of(options_.address)};
  std::string journal_folder_;  // The folder that the latest Spawn has named.
  std::shared_ptr<Journal> journal_;
  std::unordered_map<ProcId, std::shared_ptr<Proc>, ProcIdHash> procs_;
  std::unordered_map<pid_t, Proc*> children_;
  Recent<ProcId, Cause, ProcIdHash> ended_{1 << 14};
  // Where captured output goes. It is kept by mesh, so that a replacement proc's output goes there too.
  Recent<std::uint64_t, std::uint64_t> output_ports_{1 << 14};
  net::Clock::time_point last_start_;
  Recent<std::uint64_t, net::Clock::time_point> last_exits_{1 << 10};  // By mesh.
  std::optional<Network> network_;
  bool draining_ = false;
  bool closing_ = false;
  bool commanded_ = false;
};

Agent::Agent(AgentOptions options, Fd listener)
    : options_(std::move(options)), proc_starter_(loop_, options_.command, options_.path) {
  loop_.run([&] {
    network_.emplace(loop_, options_.address, std::move(listener), options_.access,
                     Network::Handlers{
                         [this](Packet packet) { route(std::move(packet)); },
                         [this](const std::string& host, const Cause& cause) { on_host_lost(host, cause); }});
    proc_starter_.warm(proc_starter_.complete({}));
    if (!options_.client) return;
    Proc& client = *(procs_[*options_.client] = std::make_shared<Proc>());
    client.ref = {options_.address, *options_.client};
    connect(client, Fd(kInheritedFd));
  });
}

Proc* Agent::find(const ProcId& id) {
  const auto found = procs_.find(id);
  return found == procs_.end() ? nullptr : found->second.get();
}

Proc& Agent::find_or_add(const ProcRef& ref) {
  if (Proc* known = find(ref.id)) return *known;
  Proc& proc = *(procs_[ref.id] = std::make_shared<Proc>(Proc{.ref = ref}));
  proc.deadline = loop_.after(kUnknownProcTimeout,
                              [this, &proc] { ended(proc, {.text = "the proc is unknown to its host"}); });
  return proc;
}

void Agent::tell(const ProcRef& to, Kind kind, const ProcRef& from, std::string body, std::uint32_t rank) {
  route({{kind, from, to.host, {{to.id, rank}}}, std::move(body)});
}

void Agent::route(Packet packet) {
  if (!network_->is_here(packet.envelope.host)) return network_->send(std::move(packet));
  for (const Target& target : packet.envelope.to) deliver(packet, target);
}

void Agent::deliver(const Packet& packet, const Target& target) {
  const Envelope& envelope = packet.envelope;
  const ProcRef self{envelope.host, target.id};
  const bool notice = envelope.is_notice();
  if (is_agent(target.id)) {
    if (!notice) return handle_command(envelope.from, self, target.rank, wire::decode<Command>(packet.body));
    return orphan([&](const ProcRef& owner) { return owner.id == envelope.from.id; });
  }
  if (find(target.id) == nullptr) {
    if (notice || is_agent(envelope.from.id)) return;
    if (const Cause* cause = ended_.find(target.id)) {
      return tell(envelope.from, Kind::absent, self, wire::encode(*cause));
    }
  }
  Proc& proc = find_or_add(self);
  if (notice) {
    proc.contacts.erase(envelope.from.id);
  } else if (!is_agent(envelope.from.id)) {
    proc.contacts.try_emplace(envelope.from.id, envelope.from);
  }
  const Envelope single{envelope.kind, envelope.from, {}, {target}};
  if (!proc.link) return proc.waiting.push_back({single, packet.body, packet.attached});
  proc.link->send({wire::encode(single), packet.body, packet.attached});
}

void Agent::connect(Proc& proc, Fd socket) {
  proc.link = net::Link::adopt(loop_, std::move(socket), kLimits);
  const auto on_frame = [this, &proc](std::string_view frame) {
    if (frame.empty()) {  // An empty frame only says that the proc has started.
      if (!proc.stop_cause) loop_.cancel(proc.deadline);
      last_start_ = net::Clock::now();
      return;
    }
    Packet packet{wire::get<Envelope>(frame), std::string(frame)};
    if (packet.envelope.has_attachment()) packet.attached = std::make_shared<Fd>(proc.link->take_fd());
    packet.envelope.from = proc.ref;
    for (std::size_t i = 0; i < packet.envelope.to.size(); ++i) {
      const ProcId& id = packet.envelope.to[i].id;
      if (!proc.contacts.contains(id)) proc.contacts[id] = {packet.envelope.host_of(i), id};
    }
    route(std::move(packet));
  };
  const auto on_close = [this, &proc](const std::string& reason) {
    if (proc.ref.id == options_.client) return loop_.post([this] { lose_client(); });
    if (proc.stop_cause) return;
    // The proc is nearly always exiting, and its exit status will be a better cause. If it lives on, nobody
    // can reach it, so it is killed.
    loop_.cancel(proc.deadline);
    proc.deadline = loop_.after(30s, [this, &proc, reason] {
      stop(proc, {.text = "the proc lost its link to the host agent: " + reason}, {});
    });
  };
  proc.link->start({on_frame, on_close});
}

void Agent::handle_command(const ProcRef& sender, const ProcRef& self, std::uint32_t rank, Command command) {
  const auto answer = [=, this, port = command.port](std::string value) {
    if (port != 0) tell(sender, Kind::message, self, wire::encode(Answer{port, std::move(value)}), rank);
  };
  if (std::holds_alternative<Describe>(command.what))
    return answer(std::to_string(getpid()) + " " + options_.build);
  if (const auto* claiming = std::get_if<Claim>(&command.what))
    return answer(std::to_string(claim(sender, *claiming)));
  if (const auto* inspecting = std::get_if<Inspect>(&command.what)) return inspect(*inspecting, answer);
  if (const auto* probe_reply = std::get_if<ProbeReply>(&command.what))
    return inspections_.on_reply(sender.id, *probe_reply);
  if (std::holds_alternative<Shutdown>(command.what)) {  // No answer: the sender is told when the host ends.
    commanded_ = true;
    return loop_.post([this] { shut_down(); });
  }
  const Promise promise(nullptr, [answer](void*) { answer(""); });
  if (const auto* spawning = std::get_if<Spawn>(&command.what)) {
    spawn(sender, self.host, *spawning);
  } else if (const auto* stopping = std::get_if<Stop>(&command.what)) {
    for (const std::uint32_t stopped : stopping->ranks) {
      Proc* proc = find({stopping->mesh, stopped});
      if (proc == nullptr || !proc->owner) continue;
      if (proc->term > 0 && proc->owner->id != sender.id) continue;  // Another owner has claimed it.
      proc->stops.push_back(promise);
      stop(*proc, {.fault = false, .text = "its proc was stopped"}, milliseconds(stopping->grace_ms));
    }
  } else if (const auto* streaming = std::get_if<Stream>(&command.what)) {
    for (const auto& [pid, proc] : children_) {
      if (proc->ref.id.mesh == streaming->mesh && proc->output) proc->output->drain();
    }
    output_ports_.put(streaming->mesh, streaming->port);
  } else if (const auto* attaching = std::get_if<Attach>(&command.what)) {
    network_->expect(*attaching);
  }
}

void Agent::spawn(const ProcRef& owner, const std::string& host, const Spawn& command) {
  if (closing_) return;  // The owner hears that the whole host has gone.
  const auto shared = std::make_shared<const Spawn>(command);
  const auto launch = std::make_shared<const Launch>(proc_starter_.complete(command.launch));
  if (!command.journal.empty() && std::exchange(journal_folder_, command.journal) != command.journal)
    journal_ = std::make_shared<Journal>(command.journal, options_.address);
  for (const std::uint32_t rank : command.ranks) {
    Proc& proc = find_or_add({host, {command.mesh, rank}});
    if (proc.owner) continue;
    proc.owner = owner;
    proc.contacts.try_emplace(owner.id, owner);
    proc.name = command.name;
    if (!command.journal.empty()) proc.journal = journal_;
    proc.frozen_timeout = milliseconds(command.frozen_timeout_ms);
    proc.lease = milliseconds(command.lease_ms);
    loop_.cancel(proc.deadline);
    await_start(proc, milliseconds(command.start_timeout_ms), 1);
    const std::weak_ptr<Proc> weak = procs_.at(proc.ref.id);
    proc_starter_.start(launch, [=, this](pid_t pid, Fd socket, const std::string& error) {
      const auto proc = weak.lock();
      if (!proc) return;  // It was stopped meanwhile. The process exits when it sees its socket close.
      siginfo_t ignored;
      if (pid == 0) return ended(*proc, {.text = "the proc could not start: " + error});
      if (waitid(P_PID, pid, &ignored, WEXITED | WNOHANG | WNOWAIT) != 0) {
        return ended(*proc, {.text = "the proc died as it was forked"});
      }
      proc->pid = pid;
      children_[pid] = proc.get();
      started(*proc, *shared, *launch, std::move(socket));
    });
  }
}

int Agent::claim(const ProcRef& owner, const Claim& command) {
  int claimed = 0;
  for (const auto& [id, proc] : procs_) {
    if (id.mesh != command.mesh || proc->lease == 0ms || proc->stop_cause || command.term <= proc->term)
      continue;
    proc->owner = owner;
    proc->term = command.term;
    proc->contacts.try_emplace(owner.id, owner);
    if (const auto lease_timer = std::exchange(proc->lease_timer, {})) loop_.cancel(*lease_timer);
    ++claimed;
  }
  return claimed;
}

void Agent::inspect(const Inspect& command, const std::function<void(std::string)>& answer) {
  std::vector<Inspections::ProbeTarget> targets;
  for (const auto& [id, proc] : procs_) {
    if ((!proc->owner && id != options_.client) || !proc->name.starts_with(command.prefix)) continue;
    std::string tail;
    if (command.output && proc->output) {
      proc->output->catch_up();
      for (const std::string& line : proc->output->tail()) tail += line + '\n';
    }
    const std::string status = process_status(proc->pid);
    const bool frozen = status.substr(status.rfind(')') + 1).starts_with(" T");
    const char* state = frozen             ? "frozen"
                        : proc->stop_cause ? "stopping"
                        : proc->link       ? "running"
                                           : "starting";
    targets.push_back({id,
                       frozen ? nullptr : proc->link,
                       {std::to_string(id.mesh), std::to_string(id.rank), proc->name, state, status, tail}});
  }
  const Strings host{hostname(), process_status(getpid()), std::to_string(getpagesize()),
                     command.output && journal_ ? journal_->unwritten() : ""};
  inspections_.open(command, std::move(targets), [=, this](std::vector<Strings> rows) {
    rows.insert(rows.begin(), {host, network_->reached()});
    answer(wire::encode(rows));
  });
}

// On a busy host a proc may only be short of CPU, so its timeout is renewed while others are still starting.
void Agent::await_start(Proc& proc, milliseconds timeout, int periods) {
  proc.deadline = loop_.after(timeout, [=, this, &proc] {
    if (periods < kMaxPeriods && net::Clock::now() - last_start_ < timeout)
      return await_start(proc, timeout, periods + 1);
    stop(proc, {.text = "the proc did not start within " + std::to_string(periods * timeout.count()) + " ms"},
         {});
  });
}

void Agent::started(Proc& proc, const Spawn& command, const Launch& launch, Fd socket) {
  connect(proc, std::move(socket));
  const int streams = proc.journal ? 3 : command.capture ? 2 : 0;
  // The proc is sent the pid that the agent knows it by. Under a wrapper command that differs from its own.
  proc.link->send(wire::encode(Assignment{proc.ref, launch, command.setup, streams}) +
                  wire::encode<std::int32_t>(proc.pid));
  if (streams > 0) {
    proc.output = std::make_unique<Output>(
        loop_, command.tail_lines, !command.capture,
        [this, &proc, capture = command.capture](int stream, std::string_view lines) {
          if (proc.journal) proc.journal->add(stream, proc.name, proc.ref.id.rank, lines);
          if (capture && stream <= STDERR_FILENO) on_output(proc, stream, lines);
        });
    const std::string stem =
        command.file_stem.empty() ? "" : command.file_stem + "." + std::to_string(proc.ref.id.rank);
    try {
      for (int stream = 1; stream <= streams; ++stream)
        proc.link->send(
            {.attached = std::make_shared<Fd>(proc.output->open(stream, stream < 3 ? stem : ""))});
    } catch (const std::system_error& error) {
      return stop(proc, {.text = std::string("the proc could not start: ") + error.what()}, {});
    }
  }
  for (const Packet& packet : std::exchange(proc.waiting, {})) {
    proc.link->send({wire::encode(packet.envelope), packet.body, packet.attached});
  }
}

void Agent::on_output(const Proc& proc, int stream, std::string_view lines) {
  if (const std::uint64_t* port = output_ports_.find(proc.ref.id.mesh); port != nullptr && *port != 0) {
    // The agent must not block a proc that prints, so it drops output when the owner reads too slowly.
    const Proc* local = find(proc.owner->id);
    if (network_->backlog(proc.owner->host) > 4096 || (local != nullptr && local->link->queued() > 64 << 20))
      return;
    const Answer answer{*port, std::to_string(stream).append(lines)};
    return tell(*proc.owner, Kind::message, agent_of(proc.ref.host), wire::encode(answer), proc.ref.id.rank);
  }
  std::FILE* file = stream == 1 ? stdout : stderr;
  std::fwrite(lines.data(), 1, lines.size(), file);
  std::fflush(file);
}

void Agent::stop(Proc& proc, Cause stop_cause, milliseconds grace) {
  if (!proc.stop_cause) proc.stop_cause = std::move(stop_cause);
  loop_.cancel(proc.deadline);
  if (grace > 0ms) {
    await_exit(proc, grace, 1);
  } else if (proc.pid != 0) {
    kill(proc.pid, SIGKILL);
  } else {
    proc.deadline = loop_.after(0ms, [this, &proc] { ended(proc, {}); });
  }
}

// On a busy host a proc may only be short of CPU, so its grace is renewed while others of its mesh still
// exit.
void Agent::await_exit(Proc& proc, milliseconds grace, int periods) {
  proc.deadline = loop_.after(grace, [=, this, &proc] {
    const auto* last = last_exits_.find(proc.ref.id.mesh);
    if (periods < kMaxPeriods && last != nullptr && net::Clock::now() - *last < grace / 2)
      return await_exit(proc, grace, periods + 1);
    stop(proc, {}, {});
  });
}

void Agent::reap() {
  int status = 0;
  bool any_exited = false;
  for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0;) {
    const bool exited = WIFEXITED(status) || WIFSIGNALED(status);
    any_exited = any_exited || exited;
    if (exited) proc_starter_.reaped(pid);
    const auto found = children_.find(pid);
    if (found == children_.end()) continue;
    Proc& proc = *found->second;
    loop_.cancel(proc.frozen);
    if (exited) {
      kill(-pid, SIGKILL);  // Its process group. `kill_strays` finds the rest.
      if (WIFEXITED(status)) last_exits_.put(proc.ref.id.mesh, net::Clock::now());
      ended(proc, describe_exit(status));
    } else if (WIFSTOPPED(status)) {
      proc.frozen = loop_.after(proc.frozen_timeout, [this, &proc] {
        stop(proc, {.text = "the proc was frozen for " + std::to_string(proc.frozen_timeout.count()) + " ms"},
             {});
      });
    }
  }
  if (any_exited) kill_strays([this](pid_t pid) { return children_.contains(pid); });
}

void Agent::ended(Proc& proc, Cause cause) {
  cause.pid = std::exchange(proc.pid, 0);
  children_.erase(cause.pid);
  if (proc.link) {
    proc.link->drain();  // Forward its last messages before reporting its death.
    proc.link->close();
  }
  if (proc.output) {
    proc.output->drain();
    cause.log = proc.output->tail();
  }
  inspections_.on_proc_ended(proc.ref.id);
  cause.host = hostname();
  if (proc.stop_cause) {
    cause.fault = proc.stop_cause->fault;
    cause.text = proc.stop_cause->text;
  } else if (cause.pid != 0) {
    cause.text = "process " + std::to_string(cause.pid) + " on " + cause.host + " " + cause.text;
  }
  loop_.cancel(proc.deadline);
  loop_.cancel(proc.frozen);
  if (proc.lease_timer) loop_.cancel(*proc.lease_timer);
  // Destroying it answers pending Stop commands, which must follow the notices below.
  const auto removed = procs_.extract(proc.ref.id);
  ended_.put(proc.ref.id, cause);
  const std::string body = wire::encode(cause);
  for (const auto& [id, contact] : proc.contacts) tell(contact, Kind::gone, proc.ref, body);
}

void Agent::orphan(const std::function<bool(const ProcRef& owner)>& is_gone) {
  for (const auto& [id, proc] : procs_) {
    if (!proc->owner || proc->lease_timer || !is_gone(*proc->owner)) continue;
    const auto end = [this, &orphaned = *proc] {
      stop(orphaned, {.text = "the owner of its proc has gone"}, {});
    };
    if (proc->lease > 0ms) {
      proc->lease_timer = loop_.after(proc->lease, end);
    } else {
      end();
    }
  }
}

void Agent::on_host_lost(const std::string& host, const Cause& cause) {
  orphan([&](const ProcRef& owner) { return owner.host == host; });
  for (const auto& [id, proc] : procs_) {
    std::erase_if(proc->contacts, [&](const auto& contact) { return contact.second.host == host; });
    deliver({{Kind::gone, agent_of(host)}, wire::encode(cause)}, {id});
  }
}

bool Agent::has_leases() const {
  return std::ranges::any_of(procs_, [](const auto& entry) { return entry.second->lease > 0ms; });
}

// The client has died. Its agent stays for as long as procs with a lease do.
void Agent::lose_client() {
  Proc* client = find(*options_.client);
  if (client == nullptr) return;
  if (!has_leases()) return shut_down();
  draining_ = true;
  ended(*client, {.text = "the client has ended"});
  orphan([&](const ProcRef& owner) { return owner.id == options_.client; });
}

void Agent::shut_down() {
  if (std::exchange(closing_, true)) return;
  proc_starter_.kill_servers();
  for (const auto& [id, proc] : procs_) {
    if (proc->owner) stop(*proc, {.fault = !commanded_, .text = "its host was shut down"}, {});
  }
  kill(getpid(), SIGCHLD);
}

bool Agent::run() {
  const sigset_t signals = agent_signals();
  std::optional<Poller> poller(std::in_place, loop_, [this] { network_->batch([this] { loop_.poll(); }); });
  for (int signal = SIGCHLD;; sigwait(&signals, &signal)) {
    bool done = false;
    loop_.run([&] {
      // Read pending commands first, or a proc that was asked to stop would be reported as a fault.
      loop_.poll();
      reap();
      draining_ |= signal == kDrain;
      if (signal == kDrain && options_.client) lose_client();
      const bool told = signal != SIGCHLD && signal != kDrain;
      if (told || getppid() != options_.starter || (draining_ && !has_leases())) shut_down();
      done = closing_ && children_.empty();
    });
    if (done) break;
  }
  // Peers are waiting to hear that this host has ended. So descendants that are slow to die are left to the
  // agent monitor, if that is still alive.
  end_descendants(getppid() == options_.starter ? 200ms : 5s);
  loop_.run([this] {
    for (const auto& [id, proc] : procs_) proc->stops.clear();
    network_->leave({.fault = !commanded_, .text = "its host was shut down", .host = hostname()});
  });
  for (int tries = 0; tries < 1000 && !network_->flushed(); ++tries) usleep(1000);
  poller.reset();
  loop_.stop();
  return commanded_;
}

}  // namespace

sigset_t agent_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGCHLD, SIGINT, SIGHUP, kDrain}) sigaddset(&signals, signal);
  struct sigaction inherited{};
  sigaction(SIGTERM, nullptr, &inherited);
  if (inherited.sa_handler != SIG_IGN) sigaddset(&signals, SIGTERM);
  return signals;
}

bool run_agent(AgentOptions options, Fd listener) noexcept {
  prctl(PR_SET_PDEATHSIG, SIGCHLD);  // Wakes `run`, which then sees that its parent has changed.
  drop_mark();
  return Agent(std::move(options), std::move(listener)).run();
}

}  // namespace viceroy::host
