// The lighthouse's processes, the links to them, and the manager that logs their events and replaces them.
#include "base/overloaded.h"
#include "simulation.h"

namespace viceroy::simulation {

using namespace ft;

namespace {

constexpr auto kLighthouseSilentAfter = 2s;

}  // namespace

struct Simulation::Link {
  LinkId id;
  LighthouseProcess* lighthouse;
  std::shared_ptr<Pipe> up, down;
  net::Link::Handlers handlers;  // Empty once the rank has closed it.
  Trainer* trainer;

  void end_at_rank() {
    if (const auto on_close = std::exchange(handlers, {}).on_close) on_close("closed");
  }
};

class Simulation::Uplink final : public ft::Uplink {
 public:
  Uplink(Simulation& simulation, Trainer& trainer) : simulation_(simulation), trainer_(trainer) {
    trainer.reset_link = [this] {
      if (!link_ || !link_->handlers.on_close) return;
      link_->up->lose_some();
      link_->down->lose_some();
      link_->down->send([link = link_] { link->end_at_rank(); });
      end_at_lighthouse();
    };
  }
  ~Uplink() override {  // NOLINT(bugprone-exception-escape): its link is owned by a shared pointer.
    stop();
    trainer_.reset_link = nullptr;
  }

  void connect(const std::string& address, net::Link::Handlers handlers) override {
    close();
    auto& all = simulation_.lighthouses_;
    LighthouseProcess& lighthouse =
        *std::ranges::find(all.rbegin(), all.rend(), address, &LighthouseProcess::address);
    Network& network = simulation_.network;
    link_ = std::make_shared<Link>(
        Link{++simulation_.last_link_, &lighthouse,
             std::make_shared<Pipe>(network, trainer_.process.host, lighthouse.process),
             std::make_shared<Pipe>(network, lighthouse.process.host, trainer_.process), std::move(handlers),
             &trainer_});
    if (lighthouse.process.dead) return link_->down->send([link = link_] { link->end_at_rank(); });
    lighthouse.links[link_->id] = link_;
  }

  void send(std::string_view frame) override {
    if (trainer_.process.dead) return;
    const auto message = wire::decode<ToLighthouse>(frame);
    const bool damaged = simulation_.history.flipped || simulation_.history.drifted ||
                         simulation_.scenario.faults & 1U << kRead;
    require(damaged || !std::holds_alternative<Doubt>(message),
            "a healer doubts its donors only after damage");
    const auto deliver = [&simulation = simulation_, link = link_, message] {
      LighthouseProcess& lighthouse = *link->lighthouse;
      if (!lighthouse.links.contains(link->id)) return;
      const Incarnation& sender = link->trainer->incarnation;
      if (!std::holds_alternative<Heartbeat>(message))
        simulation.trace(sender.replica, sender.number, link->trainer->rank, "says", message);
      if (std::holds_alternative<Vote>(message)) lighthouse.members[sender.replica] = &sender;
      simulation.perform(lighthouse, lighthouse.core->receive(link->id, message, simulation.scheduler.now()));
    };
    link_->up->send(deliver);
    if (simulation_.scenario.faults && simulation_.random.chance(20)) link_->up->send(deliver);
  }

  void after(Duration delay, std::function<void()> task) override {
    Scheduler& scheduler = simulation_.scheduler;
    scheduler.at(scheduler.now() + delay, &trainer_.process,
                 [stopped = stopped_, &process = trainer_.process, task = std::move(task)] {
                   if (!*stopped && !process.dead) task();
                 });
  }

  void stop() override {
    *stopped_ = true;
    close();
  }

 private:
  void close() {
    if (link_ && std::exchange(link_->handlers, {}).on_close) end_at_lighthouse();
  }
  void end_at_lighthouse() {
    link_->up->send([&simulation = simulation_, link = link_] {
      LighthouseProcess& lighthouse = *link->lighthouse;
      if (lighthouse.links.erase(link->id))
        simulation.perform(lighthouse, lighthouse.core->closed(link->id, simulation.scheduler.now()));
    });
  }

  Simulation& simulation_;
  Trainer& trainer_;
  std::shared_ptr<Link> link_;
  const std::shared_ptr<bool> stopped_ = std::make_shared<bool>();
};

std::unique_ptr<Uplink> Simulation::make_uplink(Trainer& trainer) {
  return std::make_unique<Uplink>(*this, trainer);
}

// ---- Lighthouses.

void Simulation::start_lighthouse(Host host) {
  LighthouseProcess& lighthouse = lighthouses_.emplace_back();
  lighthouse.process.host = host;
  lighthouse.address = scenario.remote_lighthouse ? std::to_string(options_.term) : "here";
  lighthouse.core.emplace(options_, scheduler.now());
  lighthouse.to_manager = std::make_shared<Pipe>(network, host, manager);
  lighthouse.from_manager = std::make_shared<Pipe>(network, manager.host, lighthouse.process);
  heard_lighthouse_ = scheduler.now();
  poll_lighthouse(lighthouse);
}

void Simulation::kill_lighthouse(bool loses_messages) {
  LighthouseProcess& lighthouse = lighthouses_.back();
  if (std::exchange(lighthouse.process.dead, true)) return;
  trace("the lighthouse dies");
  if (loses_messages) lighthouse.to_manager->lose_some();
  for (const auto& [id, link] : std::exchange(lighthouse.links, {})) {
    if (loses_messages) link->down->lose_some();
    link->down->send([link] { link->end_at_rank(); });
  }
}

void Simulation::perform(LighthouseProcess& lighthouse, const Effects& effects) {
  const bool newest = &lighthouse == &lighthouses_.back();
  for (const Effect& effect : effects) {
    const auto* event = std::get_if<Event>(&effect);
    if (const auto* record = event ? std::get_if<Record>(event) : nullptr) verify_commit(lighthouse, *record);
    if (newest && effects.size() > 1 && inject(kLighthouse, 100)) return kill_lighthouse();
    if (const auto* send = std::get_if<Send>(&effect)) {
      if (const auto* view = std::get_if<View>(&send->message)) history.on_view(*view);
      // The last holders have left by choice.
      if (const auto* notice = std::get_if<Dismissed>(&send->message); notice && !stopping_)
        over_ |= notice->job_done && notice->reason.starts_with("no replica holds");
      if (std::holds_alternative<Attempt>(send->message)) lighthouse.attempt_began = scheduler.now();
      for (const LinkId id : send->links) {
        const auto found = lighthouse.links.find(id);
        if (found == lighthouse.links.end()) continue;
        if (last_message && last_message(send->message, *found->second->trainer)) {
          last_message = nullptr;
          return kill_lighthouse(false);
        }
        const auto deliver = [this, link = found->second, message = send->message] {
          if (!link->handlers.on_frame) return;
          const Incarnation& receiver = link->trainer->incarnation;
          if (!std::holds_alternative<HeartbeatReply>(message))
            trace(receiver.replica, receiver.number, link->trainer->rank, "hears", message);
          link->handlers.on_frame(wire::encode(message));
        };
        found->second->down->send(deliver);
        if (scenario.faults && random.chance(20)) found->second->down->send(deliver);
      }
    } else if (const auto* close = std::get_if<Close>(&effect)) {
      if (const auto entry = lighthouse.links.extract(close->link))
        entry.mapped()->down->send([link = entry.mapped()] { link->end_at_rank(); });
    } else {
      trace("lighthouse", lighthouse.address, *event);
      if (loses_events) continue;
      lighthouse.to_manager->send([this, &lighthouse, event = *event] {
        if (&lighthouse == &lighthouses_.back()) manage(event);
      });
      if (scenario.remote_lighthouse) greet_manager(lighthouse);
    }
  }
}

void Simulation::verify_commit(LighthouseProcess& lighthouse, const Record& record) {
  if (history.knows(record.commit_id)) return;  // A successor tells of it again.
  ++stats_.commits;
  ++lighthouse.commits;
  require(!lighthouse.overtaken || lighthouse.attempt_began < *lighthouse.overtaken,
          "two lighthouses never both commit");
  for (auto earlier = lighthouses_.begin(); &*earlier != &lighthouse; ++earlier)
    earlier->overtaken = earlier->overtaken.value_or(scheduler.now());
  std::vector<std::vector<const Part*>> parts(scenario.ranks);
  for (const ReplicaId id : record.replicas) {
    for (const Trainer& trainer : lighthouse.members.at(id)->trainers)
      parts[trainer.rank].push_back(trainer.part());
  }
  history.commit(record, parts);
}

// The lighthouse's own thread.
void Simulation::poll_lighthouse(LighthouseProcess& lighthouse) {
  const Time now = scheduler.now();
  // Only hosts that reach the manager see its folder, unless the seed says that all do.
  const bool sees_folder =
      scenario.checkpoints && (network.connected(lighthouse.process.host, manager.host) || scenario.seed % 2);
  if (sees_folder && !lighthouse.has_lease_file) lighthouse.process.dead = true;
  if (lighthouse.process.dead || over_) return;
  if (sees_folder) perform(lighthouse, lighthouse.core->renew(now, false, now));
  if (!lighthouse.process.dead) perform(lighthouse, lighthouse.core->tick(now));
  if (random.chance(2)) greet_manager(lighthouse);
  scheduler.at(now + 100ms, nullptr, [this, &lighthouse] { poll_lighthouse(lighthouse); });
}

// ---- The manager.

void Simulation::greet_manager(LighthouseProcess& lighthouse) {
  lighthouse.to_manager->send([this, &lighthouse, sent = scheduler.now()] {
    if (&lighthouse != &lighthouses_.back()) return;
    heard_lighthouse_ = scheduler.now();
    tell_lighthouse([sent](Lighthouse& core, Time now) { return core.renew(sent, true, now); });
  });
}

void Simulation::tell_lighthouse(std::function<Effects(Lighthouse&, Time)> call) {
  LighthouseProcess& lighthouse = lighthouses_.back();
  lighthouse.from_manager->send([this, &lighthouse, call = std::move(call)] {
    perform(lighthouse, call(*lighthouse.core, scheduler.now()));
  });
}

void Simulation::supervise_lighthouse() {
  if (manager.paused_until > scheduler.now()) return void(heard_lighthouse_ = scheduler.now());
  if (random.chance(8)) {
    tell_lighthouse([last = history.last()](Lighthouse& lighthouse, Time now) {
      return lighthouse.logged(last.commit_id.round, last.epoch, now);
    });
  }
  LighthouseProcess& old = lighthouses_.back();
  const bool known_dead = old.process.dead && network.connected(old.process.host, manager.host);
  if (known_dead ? !random.chance(3) : scheduler.now() - heard_lighthouse_ < kLighthouseSilentAfter) return;
  if (!known_dead && !scenario.remote_lighthouse) return;
  trace("term", ++options_.term);
  ++stats_.successions;
  old.has_lease_file = false;
  options_.successor = history.last();
  options_.history = history.epoch_ends();
  options_.replicas = std::max(wanted_, options_.min_replicas);
  if (!known_dead) leases_end_ = scheduler.now() + options_.lease;
  options_.predecessor_lease = std::max(Duration(), leases_end_ - scheduler.now());
  start_lighthouse(scenario.remote_lighthouse ? ++last_host_ : manager.host);
  dead_below_.clear();
  if (stopping_)
    tell_lighthouse([](Lighthouse& lighthouse, Time now) { return lighthouse.release({}, now); });
}

void Simulation::manage(const Event& event) {
  if (over_) return;
  std::visit(
      Overloaded{
          [&](const Record& record) { history.log(record); },
          [&](const Healed&) { ++stats_.heals; },
          [&](const Evicted& evicted) {
            check_eviction(evicted);
            Incarnation& instance = incarnation(evicted.replica);
            if (instance.number != evicted.incarnation || !evicted.alive) return;
            random.chance(2) && network.connected(manager.host, instance.host) ? kill(instance)
                                                                               : fence(instance);
          },
          [&](const Saved& saved) {
            const bool whole = saved.error.empty() && !full_disk;
            tell_lighthouse([=](Lighthouse& core, Time now) {
              return core.published(saved.commit_id.round, whole, now);
            });
            if (!whole) return;
            require(history.logged(saved.commit_id), "a checkpoint holds a logged step");
            if (!checkpoint_ || checkpoint_->commit_id.round < saved.commit_id.round ||
                !history.logged(checkpoint_->commit_id))
              checkpoint_ = checkpoints_[saved.commit_id.step] = history.record(saved.commit_id);
          },
          [&](const Lost& lost) {
            if (stopping_) return void(over_ = true);
            constexpr int kHarmless = 1 << kLighthouse | 1 << kRead | 1 << kPath | 1 << kMismatch;
            require(scenario.script || (scenario.faults & ~kHarmless) != 0,
                    "no step is lost while a replica holds it");
            over_ = !checkpoint_ && !lost.fallback;
            std::optional<Restored> origin;
            if (checkpoint_) origin = {*checkpoint_, wire::encode(checkpoint_->commit_id)};
            if (scenario.checkpoints)
              tell_lighthouse([origin](Lighthouse& core, Time now) { return core.restore(origin, now); });
          },
          [&](const SetAside& faulty) {
            if (incarnation(faulty.replica).number == faulty.incarnation) fence(incarnation(faulty.replica));
          },
          [&](const InDoubt& doubt) {
            if (!doubt.awaits_rollback) return;
            std::optional<Restored> origin;
            const auto older = checkpoints_.lower_bound(doubt.first);
            if (older != checkpoints_.begin() && history.logged(std::prev(older)->second.commit_id)) {
              checkpoint_ = std::prev(older)->second;
              checkpoints_.erase(older, checkpoints_.end());
              origin = {*checkpoint_, wire::encode(checkpoint_->commit_id)};
            }
            tell_lighthouse([origin](Lighthouse& core, Time now) { return core.roll_back(origin, now); });
          },
          [&](const Diverged&) { over_ = true; },
          [&](const Restored& restored) {
            ++stats_.rollbacks;
            stats_.to_snapshots += restored.tier != Tier::kReplica;
            history.roll_back(restored.record);
            require(!checkpoint_ || history.logged(checkpoint_->commit_id),
                    "it goes back to the newest state");
          },
          [](const auto&) {},
      },
      event);
  events_.push_back(event);
}

void Simulation::check_eviction(const Evicted& evicted) const {
  if (scenario.script) return;
  const auto only = [&](std::uint32_t kinds) { return (scenario.faults & ~kinds) == 0; };
  require(!only(1 << kCrash | 1 << kRead | 1 << kPath) || !evicted.reason.starts_with("it made no progress"),
          "a healer that can read its donors never stalls");
  require(!only(1 << kPath | 1 << kMismatch), "a broken path or a mismatch costs no process");
  // A successor waits only for members, so any other may come back too late.
  const Record last = history.last();
  require(
      !only(1 << kLighthouse) || std::ranges::count(last.replicas, evicted.replica) == 0 || !evicted.alive,
      "the loss of the lighthouse costs no member");
}

}  // namespace viceroy::simulation
