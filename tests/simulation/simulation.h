// The shipped Lighthouse, Member and Participant, with all that they are made of, among simulated hosts,
// links, supervisors and a manager.
#pragma once

#include "protocol/lighthouse.h"
#include "trace.h"
#include "trainer.h"
#include "transport.h"

namespace viceroy::simulation {

// Throws Violation.
void simulate(const Scenario& scenario, Stats& stats);

class Simulation {
 public:
  Simulation(Scenario settings, Stats& stats);
  void run();

  // ---- For scripts.

  void run_for(Duration duration);
  // The next such event that the manager hears.
  template <class Kind>
  Kind await(Duration limit, const char* promise, const std::function<bool(const Kind&)>& test = nullptr) {
    const Time deadline = scheduler.now() + limit;
    for (std::size_t next = events_.size();; ++next) {
      while (next == events_.size()) {
        require(scheduler.now() <= deadline, promise);
        scheduler.run_next();
      }
      const Kind* found = std::get_if<Kind>(&events_[next]);
      if (found && (!test || test(*found))) return *found;
    }
  }
  // A commit of that many replicas.
  ft::Record await_commit(std::size_t replicas, Duration limit, const char* promise);
  template <class Kind>
  std::vector<Kind> all() const {
    std::vector<Kind> found;
    for (const ft::Event& event : events_) {
      if (const Kind* kind = std::get_if<Kind>(&event)) found.push_back(*kind);
    }
    return found;
  }
  Incarnation& incarnation(ft::ReplicaId replica) { return *current_.at(replica); }
  void kill(Incarnation& incarnation);
  void pause(ft::ReplicaId replica, Duration duration);
  void cut(ft::ReplicaId from, ft::ReplicaId to, Cut cut);
  void kill_lighthouse(bool loses_messages = true);
  void stop();
  Duration step_time() const;  // With all replicas, and no fault.
  std::uint64_t commits_made_by(std::size_t lighthouse) const {
    return std::next(lighthouses_.begin(), lighthouse)->commits;
  }

  // ---- For trainers.

  std::unique_ptr<ft::Uplink> make_uplink(Trainer& trainer);
  // The odds are for a job of four processes.
  bool inject(Fault fault, std::uint32_t one_in);
  void inject_process_faults(Trainer& trainer);
  void exited(Trainer& trainer, const std::string& cause);
  double rate_for(Duration state_time) const;

  const Scenario scenario;
  const ft::JobSpec spec;
  Random random;
  Scheduler scheduler;
  Network network;
  Fabric fabric;
  History history;
  std::uint64_t bad_batch = UINT64_MAX;
  std::optional<ft::ReplicaId> odd_replica;  // Its calls are never the others'.
  // What it adds to a replica's gradient for a micro-batch. History takes no such gradient for a right one.
  std::function<std::uint64_t(const Incarnation&, const ft::Batch&)> error_of;
  std::map<std::pair<Host, std::uint32_t>, HostMemory> host_memory;  // By host and rank.
  Process manager;
  bool full_disk = false;
  bool loses_events = false;  // The manager does not hear them, and the lighthouse will die before it does.
  std::function<void(Trainer&)> on_save;  // Of a checkpoint that the lighthouse waits for.
  // The lighthouse dies once, as it is about to send a message for which this holds.
  std::function<bool(const ft::FromLighthouse&, const Trainer&)> last_message;

 private:
  class Uplink;
  struct Link;
  struct LighthouseProcess {
    Process process;
    std::string address;
    std::optional<ft::Lighthouse> core;
    std::shared_ptr<Pipe> to_manager, from_manager;
    std::map<ft::LinkId, std::shared_ptr<Link>> links;
    std::map<ft::ReplicaId, const Incarnation*> members;  // The last to vote under each number.
    bool has_lease_file = true;
    std::uint64_t commits = 0;
    std::optional<Time> overtaken;  // A successor made its first commit then.
    Time attempt_began;
  };

  template <class... Values>
  void trace(const Values&... values) const {
    if (!scenario.traced) return;
    std::cout << std::chrono::duration<double>(scheduler.now() - began_).count() << ' ';
    (print(values), ...);
    std::cout << '\n';
  }

  // The run, in simulation.cpp.
  void tick();
  void inject_at_random();
  void await_recovery();
  bool recovered() const;
  void start(ft::ReplicaId replica, Host host, const std::string& lighthouse);
  void supervise();
  void fence(Incarnation& incarnation);

  // The lighthouse and its manager, in control.cpp.
  void start_lighthouse(Host host);
  void perform(LighthouseProcess& lighthouse, const ft::Effects& effects);
  void verify_commit(LighthouseProcess& lighthouse, const ft::Record& record);
  void tell_lighthouse(std::function<ft::Effects(ft::Lighthouse&, Time)> call);
  void greet_manager(LighthouseProcess& lighthouse);
  void poll_lighthouse(LighthouseProcess& lighthouse);
  void supervise_lighthouse();
  void manage(const ft::Event& event);
  void check_eviction(const ft::Evicted& evicted) const;

  Stats& stats_;
  const Time began_ = scheduler.now();
  ft::LighthouseOptions options_;
  std::list<LighthouseProcess> lighthouses_;
  std::list<Incarnation> incarnations_;
  std::map<ft::ReplicaId, Incarnation*> current_;
  std::map<ft::ReplicaId, std::uint64_t> dead_below_;  // What the manager has been told.
  std::map<ft::ReplicaId, Time> unreachable_since_;
  std::deque<ft::Event> events_;
  std::optional<ft::Record> checkpoint_;             // The newest.
  std::map<std::uint64_t, ft::Record> checkpoints_;  // By step.
  Host last_host_ = 0;
  ft::LinkId last_link_ = 0;
  Time heard_lighthouse_;
  Time leases_end_;  // Of all earlier lighthouses.
  Time faults_end_;
  std::uint32_t wanted_ = scenario.replicas;
  bool stopping_ = false;
  bool over_ = false;  // No replica holds the state, or will.
};

}  // namespace viceroy::simulation
