// The run as a whole: its faults, its supervisors, and the bound on its recovery.
#include "simulation.h"

namespace viceroy::simulation {

using namespace ft;

namespace {

constexpr auto kTick = 100ms;
constexpr auto kTimeWithFaults = 8s;
constexpr auto kHostLostAfter = 6s;
constexpr std::uint32_t kSyncEvery = 3;

JobSpec spec_of(const Scenario& scenario) {
  if (scenario.mode == Mode::kTorchFt) return Participant::spec(scenario.min_replicas);
  return {.steps = scenario.steps ? scenario.steps : 1'000'000,
          .micro_batches = scenario.micro_batches,
          .micro_batch = 1,
          .sync_every = scenario.mode == Mode::kDiLoCo ? kSyncEvery : 0,
          .check_every = scenario.mode == Mode::kStep ? scenario.check_every : 0};
}

}  // namespace

void simulate(const Scenario& scenario, Stats& stats) {
  // After a violation it is left as it is, since its fibers are in mid-call.
  auto* const simulation = new Simulation(scenario, stats);
  simulation->run();
  delete simulation;
}

Simulation::Simulation(Scenario settings, Stats& stats)
    : scenario(std::move(settings)),
      spec(spec_of(scenario)),
      random(mix(scenario.seed, 1)),
      network(scheduler, random, rate_for(scenario.state_time), scenario.delay),
      fabric(network),
      history(scenario, spec),
      stats_(stats),
      options_{.job = "job",
               .replicas = scenario.replicas,
               .min_replicas = scenario.min_replicas,
               .start_grace = 2s,
               .silence_timeout = 4s,
               .step_timeout = 60s,
               .staging_dir = scenario.checkpoints ? "drafts" : "",
               .checkpoint_every = scenario.checkpoints ? 3U : 0U,
               .saves_last = scenario.checkpoints,
               .lease = scenario.remote_lighthouse ? 3s : 0s,
               .snapshots = scenario.snapshots},
      faults_end_(scenario.faults ? began_ + kTimeWithFaults : began_) {
  if (scenario.faults) network.jitter = random.one_of<Duration>({100us, 2ms, 10ms});
  if (scenario.allows(kPoison) && random.chance(3)) bad_batch = random.below(20);
  fabric.fails = [this] { return inject(kRead, 60); };
  fabric.damages = [this] { return inject(kRead, 10); };
  start_lighthouse(scenario.remote_lighthouse ? 1 : manager.host);
  for (ReplicaId id = 0; id < scenario.replicas + scenario.spares; ++id)
    start(id, ++last_host_, lighthouses_.back().address);
  tick();
}

double Simulation::rate_for(Duration state_time) const {
  if (state_time == Duration()) return 0;
  std::size_t bytes = 0;
  Model model(scenario, 0);
  for (const Piece& piece : model.pieces()) {
    for (const memory::Span& tensor : piece.tensors) bytes += tensor.size;
  }
  return static_cast<double>(bytes) / std::chrono::duration<double>(state_time).count();
}

Duration Simulation::step_time() const {
  const std::uint32_t share = (scenario.micro_batches + scenario.replicas - 1) / scenario.replicas;
  // A gradient is under half of the state, and each rank reads under twice that.
  return scenario.batch_time * (share + 1) * std::max(spec.sync_every, 1U) +
         scenario.state_time * scenario.ranks + 16 * (scenario.delay + network.jitter);
}

void Simulation::run() {
  if (scenario.script) scenario.script(*this);
  while (scheduler.now() < faults_end_ && !over_) scheduler.run_next();
  trace("calm");
  network.cuts.clear();
  network.far_side.clear();
  odd_replica.reset();
  if (std::exchange(wanted_, scenario.replicas) != scenario.replicas)
    tell_lighthouse([this](Lighthouse& lighthouse, Time now) { return lighthouse.scale(wanted_, now); });
  await_recovery();
  stats_.lost += over_;

  if (!scenario.steps && !over_) {
    stop();
    for (const Time deadline = scheduler.now() + 10s + 4 * step_time() + scenario.load_time; !over_;) {
      require(scheduler.now() < deadline, "a job that is told to stop ends");
      if (scheduler.running_fibers() == 0) break;
      scheduler.run_next();
    }
    if (scenario.checkpoints && !scenario.faults && !scenario.script)
      require(checkpoint_ && checkpoint_->commit_id == history.last().commit_id,
              "a stop saves the last commit");
  }
  over_ = true;
  for (Incarnation& incarnation : incarnations_) kill(incarnation);
  while (scheduler.running_fibers() > 0) scheduler.run_next();
}

void Simulation::stop() {
  stopping_ = true;
  options_.snapshots = false;  // The supervisors restart nobody from now on.
  tell_lighthouse([](Lighthouse& lighthouse, Time now) { return lighthouse.forgo_snapshots(now); });
  tell_lighthouse([](Lighthouse& lighthouse, Time now) { return lighthouse.release({}, now); });
}

// The bound is below the timeouts that end a wait which makes no progress.
void Simulation::await_recovery() {
  const Duration heal =
      3 * scenario.ranks * scenario.state_time + 2 * scenario.limited_time + scenario.load_time;
  // A lighthouse may end when it has released only some of a replica's ranks. Its successor waits for those.
  const bool half_released = scenario.ranks > 1 && scenario.allows(kResign) &&
                             (scenario.allows(kLighthouse) || scenario.allows(kPartition));
  const Duration bound = half_released * options_.step_timeout + 25s +
                         (scenario.replicas + scenario.spares) * heal +
                         (8 + scenario.steps) * scenario.replicas * step_time();
  const Time deadline = scheduler.now() + bound;
  for (std::size_t seen = events_.size(); !over_; run_for(kTick)) {
    const auto has_all = [&](const Event& event) {
      const auto* record = std::get_if<Record>(&event);
      return record && !record->skipped && record->replicas.size() == scenario.replicas;
    };
    const auto first = events_.begin() + static_cast<std::ptrdiff_t>(std::exchange(seen, events_.size()));
    if (scenario.steps ? recovered() : std::any_of(first, events_.end(), has_all)) return;
    require(scheduler.now() < deadline, "once faults stop, every replica contributes within a bound");
  }
}

// Whether all have the job's last state.
bool Simulation::recovered() const {
  const CommitId end = history.last().commit_id;
  return std::ranges::all_of(current_, [&](const auto& entry) {
    return std::ranges::all_of(entry.second->trainers, [&](const Trainer& trainer) {
      return trainer.finished == end && !trainer.process.dead;
    });
  });
}

void Simulation::run_for(Duration duration) {
  for (const Time end = scheduler.now() + duration; scheduler.now() < end;) scheduler.run_next();
}

Record Simulation::await_commit(std::size_t replicas, Duration limit, const char* promise) {
  return await<Record>(limit, promise, [&](const Record& record) {
    return !record.skipped && record.replicas.size() == replicas;
  });
}

void Simulation::tick() {
  fabric.tick(kTick);
  if (!over_) {
    inject_at_random();
    supervise();
    supervise_lighthouse();
  }
  scheduler.at(scheduler.now() + kTick, nullptr, [this] { tick(); });
}

// ---- Faults.

bool Simulation::inject(Fault fault, std::uint32_t one_in) {
  const bool injected = scenario.allows(fault) && scheduler.now() < faults_end_ &&
                        random.chance(one_in * std::max(1U, scenario.replicas * scenario.ranks / 4));
  if (injected) trace("fault", fault);
  stats_.faults += injected;
  return injected;
}

// Runs between two actions of the trainer's loop, and at each tick.
void Simulation::inject_process_faults(Trainer& trainer) {
  if (inject(kCrash, 250)) kill(trainer.incarnation);
  if (inject(kPause, 200))
    trainer.process.paused_until = scheduler.now() + random.up_to(random.chance(3) ? 6s : 2s);
  if (inject(kReset, 400) && trainer.reset_link) trainer.reset_link();
  if (inject(kResign, 400)) trainer.resigns = true;
}

void Simulation::inject_at_random() {
  for (const auto& [id, incarnation] : current_) {
    for (Trainer& trainer : incarnation->trainers) {
      if (!trainer.process.dead) inject_process_faults(trainer);
    }
  }
  const auto any_replica = [&] { return random.below(current_.size()); };
  if (inject(kResign, 80)) {
    wanted_ = 1 + any_replica();
    tell_lighthouse(
        [wanted = wanted_](Lighthouse& lighthouse, Time now) { return lighthouse.scale(wanted, now); });
  }
  if (inject(kLighthouse, 50)) kill_lighthouse();
  if (network.far_side.empty() && inject(kPartition, 30)) {
    for (int count = random.one_of({1, 1, 2, 3}); count > 0; --count)
      network.far_side.insert(incarnation(any_replica()).host);
    const Duration lasts = random.up_to(random.chance(2) ? 12s : 2s);
    faults_end_ = std::min(began_ + 2 * kTimeWithFaults, std::max(faults_end_, scheduler.now() + lasts));
    trace("partition", std::vector(network.far_side.begin(), network.far_side.end()));
    scheduler.at(scheduler.now() + lasts, nullptr, [this] {
      trace("partition ends");
      network.far_side.clear();
    });
  }
  if (inject(kPath, 25)) {
    const ReplicaId from = any_replica(), to = any_replica();
    const Cut kind = random.one_of({Cut::kDrop, Cut::kReset, Cut::kLargePackets, Cut::kNone});
    cut(from, to, kind);
    if (random.chance(2)) cut(to, from, kind);
    faults_end_ = std::min(began_ + 2 * kTimeWithFaults, faults_end_ + 2s);
  }
}

void Simulation::pause(ReplicaId replica, Duration duration) {
  for (Trainer& trainer : incarnation(replica).trainers)
    trainer.process.paused_until = scheduler.now() + duration;
}

void Simulation::cut(ReplicaId from, ReplicaId to, Cut cut) {
  trace("cut", from, to, cut);
  if (from != to) network.cuts[{incarnation(from).host, incarnation(to).host}] = cut;
}

// ---- Supervisors.

void Simulation::start(ReplicaId replica, Host host, const std::string& lighthouse) {
  Incarnation*& current = current_[replica];
  const std::uint64_t number = current ? current->number + 1 : 0;
  if (current) current->replaced = true;
  const bool initialised =
      history.last().commit_id.round == 0 || scenario.seed % 3 == 1 || scenario.other_frozen;
  current = &incarnations_.emplace_back(Incarnation{replica, number, host, initialised, lighthouse});
  trace("start", replica, number, "on", host);
  for (std::uint32_t rank = 0; rank < scenario.ranks; ++rank)
    current->trainers.emplace_back(*this, *current, rank).start();
}

void Simulation::kill(Incarnation& incarnation) {
  if (std::exchange(incarnation.killed, true)) return;
  trace("kill", incarnation.replica, incarnation.number);
  for (Trainer& trainer : incarnation.trainers) {
    if (!std::exchange(trainer.process.dead, true) && trainer.reset_link) trainer.reset_link();
  }
}

void Simulation::exited(Trainer& trainer, const std::string& cause) {
  if (std::exchange(trainer.process.dead, true)) return;
  trace("exit", trainer.incarnation.replica, trainer.incarnation.number, trainer.rank, cause);
  for (const char* complaint :
       {"does not follow from its state", "without its vote", "was sent back", "all-reduce failed"}) {
    if (cause.find(complaint) != std::string::npos) throw Violation("a member found fault: " + cause);
  }
  const auto dead = [](const Trainer& each) { return each.process.dead; };
  if (!cause.empty() || std::ranges::all_of(trainer.incarnation.trainers, dead))
    scheduler.at(scheduler.now() + random.up_to(100ms), nullptr,
                 [this, &trainer] { kill(trainer.incarnation); });
}

// The manager gives up on the incarnation, and starts another elsewhere. The old one runs on until its host
// can be reached.
void Simulation::fence(Incarnation& incarnation) {
  if (incarnation.replaced || stopping_) return;
  start(incarnation.replica, ++last_host_, lighthouses_.back().address);
}

void Simulation::supervise() {
  const Time now = scheduler.now();
  for (Incarnation& incarnation : incarnations_) {
    const bool reachable = network.connected(manager.host, incarnation.host);
    if (reachable) incarnation.lighthouse = lighthouses_.back().address;
    if (reachable && incarnation.replaced && random.chance(10)) kill(incarnation);
    if (incarnation.killed && !incarnation.replaced && !stopping_)
      start(incarnation.replica, incarnation.host, incarnation.lighthouse);
  }
  for (const auto& [id, incarnation] : current_) {
    const bool reachable = network.connected(manager.host, incarnation->host);
    if (reachable) unreachable_since_[id] = now;
    if (now - unreachable_since_[id] > kHostLostAfter) fence(*incarnation);
    if (reachable && incarnation->number > dead_below_[id] && random.chance(2)) {
      dead_below_[id] = incarnation->number;
      tell_lighthouse([id, number = incarnation->number](Lighthouse& lighthouse, Time time) {
        return lighthouse.declare_dead(id, number - 1, time);
      });
    }
  }
}

}  // namespace viceroy::simulation
