// Runs that once failed, or that state a promise, each under a name that says what happens.
#include "protocol/memory_layout.h"
#include "simulation.h"

namespace viceroy::simulation {

using namespace ft;

namespace {

using Named = std::vector<std::pair<std::string, Scenario>>;

void await_all(Simulation& run, Duration limit = 10min, const char* promise = "all replicas contribute") {
  run.await_commit(run.scenario.replicas, limit, promise);
}

void warm_up(Simulation& run) {
  for (int step = 0; step < 2; ++step) await_all(run);
}

std::uint64_t frozen_bytes_copied(const Simulation& run) {
  const auto found = run.fabric.bytes_copied.find(kFirstStateKey);
  return found == run.fabric.bytes_copied.end() ? 0 : found->second;
}

// ---- Heals.

void kill_and_rejoin(Simulation& run) {
  const Scenario& scenario = run.scenario;
  warm_up(run);
  const std::uint64_t before = frozen_bytes_copied(run);
  run.kill(run.incarnation(1));
  run.run_for(scenario.restart_time);
  const Duration state_time = std::max(scenario.state_time * scenario.ranks, scenario.limited_time);
  // One more copy finds out that the slices do not stay current.
  const int copies = scenario.coupling == Coupling::kElement ? 2 : 3;
  await_all(run, 500ms + copies * state_time + 3 * run.step_time() + scenario.load_time,
            "a replica is back within its restart, twice the state's time and three steps");
  require(frozen_bytes_copied(run) - before < 10 * scenario.frozen_words * scenario.ranks,
          "frozen weights are copied once");
  require(run.all<Evicted>().size() == 1 && run.all<ReplicaSuspended>().empty(), "a heal costs nobody else");
}

void rejoin_in_the_background(Simulation& run) {
  kill_and_rejoin(run);
  require(run.all<HealWait>().empty(), "nobody waits for a heal that gains ground");
  require(!run.all<HealProgress>().empty(), "a long heal reports its progress");
}

void rejoin_while_awaited(Simulation& run) {
  kill_and_rejoin(run);
  require(run.all<HealWait>().size() == 1 && run.all<Healed>().back().waited > Duration(),
          "the log says that the others waited");
}

std::function<void(Simulation&)> rejoin_and_compare(std::uint64_t frozen_bytes) {
  return [=](Simulation& run) {
    kill_and_rejoin(run);
    require(run.fabric.bytes_compared[kFirstStateKey] == frozen_bytes, "donors take no needless checksums");
  };
}

// It has a share of the next step by then, and must copy the state again. Unless it says so, that step lasts
// as long as the copy, and the log does not say why.
void miss_the_gradient_when_invited(Simulation& run) {
  warm_up(run);
  run.kill(run.incarnation(1));
  run.await_commit(1, 1s, "the other goes on");
  bool invited = false;
  run.last_message = [&](const FromLighthouse& message, const Trainer& /*trainer*/) {
    const View* const view = std::get_if<View>(&message);
    invited |= view && view->has(1);
    return false;
  };
  const auto usual = std::exchange(run.fabric.fails, [&] { return invited; });
  const Time deadline = run.scheduler.now() + 2 * run.scenario.limited_time;
  while (!invited && run.scheduler.now() < deadline) run.run_for(1ms);
  run.run_for(10ms);
  run.last_message = nullptr;
  run.fabric.fails = usual;
  require(invited, "a healer that holds the state is invited");
  run.await_commit(1, 2 * run.step_time(), "a step does not wait for a healer that has missed its update");
  await_all(run);
}

void add_heals(Named& all) {
  const Scenario large{.large_words = 4096, .frozen_words = 2048, .script = kill_and_rejoin};
  const auto add = [&](const char* name, const auto& change) {
    change(all.emplace_back(name, large).second);
  };
  add("heal/a-parameter-that-takes-many-steps",
      [](Scenario& s) { s.batch_time = 1s, s.state_time = 4s, s.script = rejoin_in_the_background; });
  add("heal/a-right-copy-is-checked-whole", [](Scenario& s) { s.script = rejoin_and_compare(0); });
  add("heal/one-slice-shows-that-a-tensor-differs", [](Scenario& s) {
    s.other_frozen = true, s.script = rejoin_and_compare(512);  // The slices of this state have that size.
  });
  add("heal/a-low-heal-rate", [](Scenario& s) { s.limited_time = 20s, s.script = rejoin_in_the_background; });
  add("heal/a-link-slower-than-a-gradient-a-step",
      [](Scenario& s) { s.state_time = 20s, s.script = rejoin_while_awaited; });
  add("heal/longer-than-every-timeout",
      [](Scenario& s) { s.state_time = 150s, s.script = rejoin_while_awaited; });
  add("heal/a-round-trip-longer-than-a-step",
      [](Scenario& s) { s.batch_time = 10ms, s.delay = 50ms, s.script = rejoin_while_awaited; });
  add("heal/diloco-at-a-long-round-trip", [](Scenario& s) { s.mode = Mode::kDiLoCo, s.delay = 50ms; });
  add("heal/an-optimizer-that-couples-a-tensor",
      [](Scenario& s) { s.coupling = Coupling::kTensor, s.limited_time = 5s; });
  add("heal/an-optimizer-that-couples-the-ranks",
      [](Scenario& s) { s.coupling = Coupling::kReplica, s.ranks = 2, s.limited_time = 5s; });
  add("heal/a-state-that-grows-meanwhile", [](Scenario& s) { s.limited_time = 5s, s.grows_at = 12; });
  add("heal/a-state-that-has-grown", [](Scenario& s) { s.grows_at = 1; });
  add("heal/a-piece-that-was-empty", [](Scenario& s) { s.grows_at = 1, s.grows_apart = true; });
  add("heal/an-invited-healer-misses-the-gradient",
      [](Scenario& s) { s.limited_time = 20s, s.script = miss_the_gradient_when_invited; });
  add("heal/always-ready-just-too-late", [](Scenario& s) {
    s.replicas = 4, s.large_words = s.frozen_words = 1024, s.batch_time = 200ms, s.state_time = 2s,
    s.delay = 20ms;
  });
  for (const Mode mode : {Mode::kStep, Mode::kDiLoCo, Mode::kTorchFt}) {
    for (const std::uint32_t replicas : {2, 4}) {
      for (const int state_ms : {100, 500, 1000, 2000, 8000}) {
        for (const int delay_ms : {0, 20}) {
          all.emplace_back("heal/speed/" + std::to_string(all.size()), Scenario{.mode = mode,
                                                                                .replicas = replicas,
                                                                                .large_words = 1024,
                                                                                .frozen_words = 1024,
                                                                                .batch_time = 200ms,
                                                                                .state_time = state_ms * 1ms,
                                                                                .delay = delay_ms * 1ms,
                                                                                .script = kill_and_rejoin});
        }
      }
    }
  }
}

void a_slow_spare(Simulation& run) {
  warm_up(run);
  run.await<Standby>(2min, "a spare that cannot keep up pauses",
                     [](const Standby& e) { return !e.behind.empty(); });
  const std::size_t before = run.all<Record>().size();
  run.run_for(20 * run.step_time());
  require(run.all<Record>().size() >= before + 19, "a paused spare costs the others nothing");
  run.incarnation(0).replaced = true;
  run.kill(run.incarnation(0));
  await_all(run, 2 * run.scenario.state_time + 4 * run.step_time(), "a paused spare heals when it is needed");
}

void a_healer_that_freezes(Simulation& run) {
  warm_up(run);
  run.kill(run.incarnation(1));
  run.await<HealWait>(1min, "the others wait");
  run.pause(1, 3s);
  run.await_commit(1, 1500ms + run.step_time(), "nobody waits for a silent healer");
}

void a_slow_load(Simulation& run) {
  kill_and_rejoin(run);
  require(run.incarnation(1).trainers.front().loads == 1, "a slow load happens once");
  const auto records = run.all<Record>();
  require(std::ranges::count(records, true, &Record::skipped) <= 1, "only the kill costs a step");
}

void a_new_epoch_in_a_scripts_heal(Simulation& run) {
  warm_up(run);
  const std::uint64_t before = frozen_bytes_copied(run);
  run.kill(run.incarnation(1));
  run.await<HealWait>(1min, "the others wait");
  run.run_for(run.scenario.state_time / 2);
  run.incarnation(2).replaced = true;
  run.kill(run.incarnation(2));
  run.await_commit(2, run.scenario.state_time, "the heal goes on");
  require(frozen_bytes_copied(run) - before <= 8 * run.scenario.frozen_words + 256,
          "nothing is copied again");
  run.incarnation(2).replaced = false;
}

// ---- Broken paths.

std::function<void(Simulation&)> cut_off(const std::vector<Pair>& paths, Cut kind,
                                         const std::vector<ReplicaId>& expected) {
  return [=](Simulation& run) {
    warm_up(run);
    for (const auto& [from, to] : paths) run.cut(from, to, kind);
    const Record record =
        run.await_commit(expected.size(), 8s, "commits go on within seconds of a broken path");
    require(record.replicas == expected, "the fewest replicas are left out");
    std::set<Pair> named, broken;
    for (const PathBroken& event : run.all<PathBroken>())
      named.insert(std::minmax(event.reader, event.owner));
    for (const auto& [from, to] : paths) broken.insert(std::minmax(from, to));
    require(named == broken, "the events name the pairs");
    for (int step = 0; step < 200; ++step)
      run.await_commit(expected.size(), 2 * run.step_time(), "the tries of a broken path stall nobody");
    run.network.cuts.clear();
    await_all(run, 6s, "a replica returns when its path does");
    require(run.all<Evicted>().empty(), "a broken path costs no process");
  };
}

// Replica 1 restarts behind a path that drops the reads of one side.
std::function<void(Simulation&)> restart_behind_a_cut(ReplicaId reader, ReplicaId owner) {
  return [=](Simulation& run) {
    warm_up(run);
    run.kill(run.incarnation(1));
    run.cut(reader, owner, Cut::kDrop);
    for (const Time end = run.scheduler.now() + 15s; run.scheduler.now() < end;)
      run.await_commit(run.scenario.replicas - 1, 2 * run.step_time(), "a healer behind a cut stalls nobody");
    require(run.all<HealWait>().empty(), "nobody waits for a healer that cannot take part");
    require(run.all<PathBroken>().size() == 1, "the log names the path");
    run.network.cuts.clear();
    await_all(run, 6s, "a replica returns when its path does");
  };
}

void add_paths(Named& all) {
  for (const std::uint32_t replicas : {2, 3}) {
    const std::string prefix = "path/a-restart-among-" + std::to_string(replicas);
    all.emplace_back(prefix + "/it-cannot-read",
                     Scenario{.replicas = replicas, .script = restart_behind_a_cut(1, 0)});
    all.emplace_back(prefix + "/it-cannot-be-read",
                     Scenario{.replicas = replicas, .script = restart_behind_a_cut(0, 1)});
  }
  const std::pair<const char*, Cut> kinds[] = {{"dropped-packets", Cut::kDrop},
                                               {"resets", Cut::kReset},
                                               {"a-black-hole-for-large-packets", Cut::kLargePackets}};
  for (const auto& [name, kind] : kinds) {
    const std::string prefix = std::string("path/") + name;
    all.emplace_back(prefix + "/both-ways",
                     Scenario{.replicas = 3, .script = cut_off({{0, 1}, {1, 0}}, kind, {0, 2})});
    all.emplace_back(prefix + "/one-way",
                     Scenario{.replicas = 3, .ranks = 2, .script = cut_off({{1, 0}}, kind, {0, 2})});
    all.emplace_back(prefix + "/torchft",
                     Scenario{.mode = Mode::kTorchFt, .script = cut_off({{0, 1}}, kind, {0})});
  }
  all.emplace_back(
      "path/one-replica-reaches-no-other",
      Scenario{.replicas = 4, .script = cut_off({{0, 1}, {0, 2}, {3, 0}}, Cut::kDrop, {1, 2, 3})});
  all.emplace_back("path/two-pairs-at-once",
                   Scenario{.replicas = 5, .script = cut_off({{0, 1}, {2, 3}}, Cut::kDrop, {0, 2, 4})});
}

void probes_that_end_apart(Simulation& run) {
  warm_up(run);
  run.cut(0, 1, Cut::kDrop);
  run.cut(1, 0, Cut::kDrop);
  run.run_for(4s);
  run.pause(1, 500ms);
  run.await_commit(2, 5s, "a test of the paths ends, though its probes do not end together");
}

// ---- Going back.

// Replica 0 is left out, and the others die while it is frozen or `heals` after it has woken.
std::function<void(Simulation&)> lose_the_newer_holders(Duration heals) {
  return [=](Simulation& run) {
    warm_up(run);
    run.pause(0, 3500ms);
    run.await<ReplicaSuspended>(2s, "it is left out");
    const std::uint64_t held = run.all<Record>().back().commit_id.step;
    for (int step = 0; step < 2; ++step) run.await_commit(run.scenario.replicas - 1, 2s, "the others go on");
    if (heals > Duration())
      run.run_for(run.incarnation(0).trainers.front().process.paused_until - run.scheduler.now() + heals);
    for (ReplicaId id = 1; id < run.scenario.replicas; ++id) run.kill(run.incarnation(id));
    const auto restored = run.await<Restored>(5s, "the job goes back to a live replica");
    require(restored.record.commit_id.step == held && restored.record.replicas == std::vector<ReplicaId>{0},
            "it goes back to the step that the replica holds");
  };
}

void a_checkpoint_that_is_newer(Simulation& run) {
  warm_up(run);
  run.cut(0, 1, Cut::kReset);
  run.await<ReplicaSuspended>(2s, "it is left out");
  for (int count = 0; count < 2; ++count) run.await<Saved>(10s, "checkpoints are written");
  run.kill(run.incarnation(0));
  require(run.await<Restored>(5s, "the job goes back").record.replicas.empty(),
          "a newer checkpoint is preferred");
}

// Each writer dies as it is asked, until one replica is left.
void writers_die_at_a_stop(Simulation& run) {
  warm_up(run);
  run.await<Saved>(10s, "checkpoints are written");
  int deaths = 0;
  run.on_save = [&](Trainer& writer) {
    if (writer.rank == 0 && deaths++ < 2) run.kill(writer.incarnation);
  };
  run.stop();
  const std::uint64_t step = run.await<Lost>(10s, "the job stops").step;
  require(
      deaths == 3 && run.all<Saved>().back().commit_id.step == step && run.all<Saved>().back().error.empty(),
      "if the writer dies, another writes");
}

void the_disk_is_full_at_a_stop(Simulation& run) {
  warm_up(run);
  run.full_disk = true;
  run.stop();
  run.run_for(5s);
  require(run.all<Lost>().empty(), "the holders stay while the save is tried again");
  run.await<Lost>(15s, "the save is given up");
}

// ---- Two lighthouses.

// The lighthouse is on replica 0's host, and is cut off from the manager with that many replicas.
std::function<void(Simulation&)> partition_with(std::uint32_t far) {
  return [=](Simulation& run) {
    warm_up(run);
    for (ReplicaId id = 0; id < far; ++id) run.network.far_side.insert(run.incarnation(id).host);
    const std::uint64_t before = run.commits_made_by(0);
    run.await<Rebuilt>(30s, "a successor takes over");
    await_all(run, 30s);
    require(run.commits_made_by(0) <= before + 1,
            "a lighthouse that has lost its manager and a replica stops");
  };
}

void a_partition_that_ends_while_ranks_move(Simulation& run) {
  warm_up(run);
  run.network.far_side.insert(run.incarnation(0).host);
  run.run_for(2500ms);
  run.incarnation(0).trainers.back().process.paused_until = run.scheduler.now() + 500ms;
  run.network.far_side.clear();
  await_all(run, 10s);
  require(run.all<Evicted>().empty(), "a replaced lighthouse dismisses nobody");
}

template <class Message>
void die_before_telling(Simulation& run, ReplicaId replica, std::uint32_t rank) {
  run.last_message = [=](const FromLighthouse& message, const Trainer& trainer) {
    return std::holds_alternative<Message>(message) && trainer.incarnation.replica == replica &&
           trainer.rank == rank;
  };
  while (run.last_message) run.run_for(1ms);
}

void one_rank_is_released(Simulation& run) {
  warm_up(run);
  run.incarnation(1).trainers.front().resigns = true;
  die_before_telling<Released>(run, 1, 1);
}

void one_rank_of_a_donor_has_work(Simulation& run) {
  warm_up(run);
  run.kill(run.incarnation(1));
  run.await_commit(1, 1s, "the other goes on");
  die_before_telling<Attempt>(run, 0, 1);
}

void the_lighthouse_dies_after_the_end(Simulation& run) {
  run.await<Record>(1min, "the job ends",
                    [&](const Record& record) { return record.commit_id.step == run.scenario.steps; });
  run.run_for(1s);
  run.pause(1, 2s);  // So the successor has gone on without it.
  run.kill_lighthouse();
  run.run_for(3s);
  run.kill(run.incarnation(0));
  run.kill(run.incarnation(2));
}

void one_rank_has_healed_when_left_out(Simulation& run) {
  warm_up(run);
  run.kill(run.incarnation(1));
  run.await<HealWait>(1s, "the others wait");
  run.incarnation(1).trainers.back().process.paused_until = run.scheduler.now() + 2s;
}

void two_lighthouses_ask_for_fallbacks(Simulation& run) {
  warm_up(run);
  run.cut(0, 1, Cut::kReset);
  for (int step = 0; step < 3; ++step) run.await_commit(1, 2s, "the other goes on");
  run.kill(run.incarnation(0));
  run.network.cuts.clear();
  die_before_telling<Welcome>(run, 1, 0);
  run.await_commit(2, 5s, "the successor's query is answered too");
}

void no_manager(Simulation& run) {
  warm_up(run);
  run.manager.paused_until = run.scheduler.now() + 20s;
  const std::uint64_t before = run.commits_made_by(0);
  run.run_for(10s);
  run.kill(run.incarnation(1));
  run.run_for(9s);
  require(run.commits_made_by(0) > before + 17s / run.step_time(), "training goes on without a manager");
}

void unlike_calls(Simulation& run) {
  warm_up(run);
  for (int kind = 0; kind < 2; ++kind) {  // A shorter sum, and one too few.
    run.odd_replica = 1;
    const auto event = run.await<Disagreed>(1s, "a mismatch is found at once");
    require(event.reason.find("replica 1 called") != std::string::npos &&
                event.reason.find("a sum of 48") != std::string::npos,
            "the error names both sides");
    run.odd_replica.reset();
    await_all(run, 1s);
  }
}

// ---- Wrong arithmetic.

void a_bad_chip(Simulation& run) {
  for (int step = 0; step < 20; ++step) await_all(run);
  const std::uint64_t clean = run.history.last().commit_id.step;
  run.history.miscomputed = true;
  run.error_of = [](const Incarnation& instance, const Batch&) {
    return instance.replica == 1 && instance.number == 0;
  };
  const auto bound = (run.scenario.check_every + 8) * run.step_time();
  if (run.scenario.replicas == 2) {
    run.await<Diverged>(bound, "of two replicas that each repeat their result, neither is blamed");
    return require(run.all<ReplicaSuspended>().empty(), "nobody is blamed by a guess");
  }
  require(run.await<SetAside>(bound, "a bad chip is found").replica == 1, "the bad chip is set aside");
  require(std::ranges::all_of(run.all<ReplicaSuspended>(),
                              [](const ReplicaSuspended& e) { return e.replica == 1; }),
          "no other is blamed");
  require(run.await<Restored>(2s, "the job goes back").record.commit_id.step <= clean,
          "to before the first wrong step");
  run.history.miscomputed = false;
  await_all(run);
}

void a_bad_chip_while_the_third_restarts(Simulation& run) {
  for (int step = 0; step < 20; ++step) await_all(run);
  run.kill(run.incarnation(2));
  run.history.miscomputed = true;
  run.error_of = [](const Incarnation& instance, const Batch&) {
    return instance.replica == 1 && instance.number == 0;
  };
  require(run.await<SetAside>(60s, "the third decides").replica == 1, "the bad chip is set aside");
  require(run.all<Diverged>().empty(), "the job goes on");
  run.await<Restored>(2s, "the job goes back");
  run.history.miscomputed = false;
  await_all(run);
}

void one_wrong_computation(Simulation& run) {
  warm_up(run);
  bool injected = false;
  run.error_of = [&](const Incarnation& instance, const Batch& batch) {
    return instance.replica == 1 && !batch.counts && !std::exchange(injected, true);
  };
  const auto blamed = run.await<ReplicaSuspended>(1min, "a third computation decides");
  require(blamed.replica == 1 && blamed.kind == SuspendReason::kMiscomputed, "the one that erred is blamed");
  for (int step = 0; step < 20; ++step) await_all(run);
  require(run.all<ReplicaSuspended>().size() == 1 && run.all<Restored>().empty(), "one error costs no step");
  run.error_of = nullptr;
}

// The healer is invited into an attempt, which must not wait for a copy that can never match.
void a_donor_flips_a_bit_in_a_heal(Simulation& run) {
  warm_up(run);
  run.kill(run.incarnation(2));
  run.await<Healing>(2s, "it comes back");
  run.incarnation(0).trainers.front().flips = true;
  await_all(run, 3 * run.scenario.state_time + 6 * run.step_time());
  const auto suspensions = run.all<ReplicaSuspended>();
  require(suspensions.size() == 1 && suspensions[0].replica == 0 && run.all<Evicted>().size() == 1,
          "the donor is blamed, and it costs the healer nothing");
}

void one_that_is_left_out_has_a_flipped_bit(Simulation& run) {
  warm_up(run);
  run.incarnation(1).trainers.front().flips = true;
  run.run_for(run.scenario.batch_time * 5 / 4);
  run.pause(1, 2s);
  run.run_for(1900ms);
  run.kill(run.incarnation(0));
  require(!run.await<Lost>(10s, "the job is lost").fallback, "no job goes back to a corrupt state");
}

// ---- Snapshots.

void kill_all_replicas(Simulation& run) {
  for (int round = 0; round < 4; ++round) {
    for (int step = 0; step < 3; ++step) await_all(run);
    run.run_for(run.random.up_to(run.step_time()));
    for (ReplicaId id = 0; id < run.scenario.replicas; ++id) run.kill(run.incarnation(id));
    const auto restored = run.await<Restored>(2s, "the job goes back as soon as its replicas have restarted");
    require(run.scenario.replicas > 1 || restored.repeated <= 1, "a lone replica repeats at most one step");
    require(restored.tier == Tier::kMemory || run.scenario.checkpoints, "it goes back to a snapshot");
  }
}

void the_only_replica_freezes(Simulation& run) {
  for (int step = 0; step < 4; ++step) await_all(run);
  run.pause(0, 10min);
  run.await<Evicted>(5s, "a silent replica that has a snapshot is not waited for");
  run.kill(run.incarnation(0));
  require(run.await<Restored>(2s, "it restarts").tier == Tier::kMemory, "it goes back to a snapshot");
}

// The newest checkpoint is then that of step 3.
void kill_after_step_5(Simulation& run) {
  run.await<Record>(10s, "it trains", [](const Record& record) { return record.commit_id.step == 5; });
  run.run_for(run.scenario.batch_time);
  run.kill(run.incarnation(0));
}

void the_snapshots_are_lost(Simulation& run) {
  kill_after_step_5(run);
  run.host_memory.clear();
  const auto restored = run.await<Restored>(2s, "the job goes back to its checkpoint");
  require(restored.record.commit_id.step == 3 && restored.repeated == 2 && !restored.reason.empty(),
          "it says why it has gone to the disk");
}

// A host comes back with a snapshot of step 4 or 5, after the job has gone back and made those steps anew.
void a_snapshot_of_abandoned_steps(Simulation& run) {
  kill_after_step_5(run);
  auto stale = std::exchange(run.host_memory, {});
  run.await<Restored>(2s, "the job goes back to its checkpoint");
  kill_after_step_5(run);
  run.host_memory = std::move(stale);
  require(run.await<Restored>(2s, "the job goes back again").record.commit_id.step == 3,
          "a snapshot of abandoned steps is not used");
}

void kill_all_with_the_lighthouse(Simulation& run) {
  run.kill_lighthouse();
  for (ReplicaId id = 0; id < run.scenario.replicas; ++id) run.kill(run.incarnation(id));
  run.loses_events = false;
}

// The restore has begun a new epoch, and all snapshots are of the one before.
void a_successor_finds_an_earlier_epoch(Simulation& run) {
  kill_after_step_5(run);
  const auto first = run.await<Restored>(2s, "the job goes back");
  kill_all_with_the_lighthouse(run);
  const auto second = run.await<Restored>(5s, "the job goes back again");
  require(second.tier == Tier::kMemory && second.record.commit_id == first.record.commit_id,
          "a successor takes a snapshot of an earlier epoch");
}

// The history is open at its end only, so the steps that a rollback has abandoned stay out of it.
void a_successor_finds_abandoned_steps(Simulation& run) {
  kill_after_step_5(run);
  auto stale = std::exchange(run.host_memory, {});
  run.await<Restored>(2s, "the job goes back to its checkpoint");
  kill_all_with_the_lighthouse(run);
  run.host_memory = std::move(stale);
  require(run.await<Restored>(5s, "the job goes back again").record.commit_id.step == 3,
          "a successor takes no snapshot of abandoned steps");
}

// The log ends six commits before the job. With `kills`, replica 0 is killed as the first of those begins. So
// a lone replica goes back to before the log's end, and several go on in later epochs.
std::function<void(Simulation&)> a_successor_finds_unlogged_steps(bool kills) {
  return [=](Simulation& run) {
    for (int step = 0; step < 4; ++step) await_all(run);
    const std::uint64_t logged = run.history.last().commit_id.step, made = run.commits_made_by(0);
    run.loses_events = true;
    if (kills) run.kill(run.incarnation(0));
    for (const Time end = run.scheduler.now() + 10s; run.commits_made_by(0) < made + 6; run.run_for(1ms))
      require(run.scheduler.now() < end, "training goes on while the log lags");
    kill_all_with_the_lighthouse(run);
    const auto restored = run.await<Restored>(10s, "a successor takes a snapshot that is newer than the log",
                                              [](const Restored& e) { return e.tier == Tier::kMemory; });
    // History has checked that the log has each step up to that one, once.
    require(restored.record.commit_id.step >= logged + 4, "it takes the newest snapshot");
    require(run.all<Restored>().size() == (kills && run.scenario.replicas == 1 ? 2U : 1U),
            "the log has each rollback");
  };
}

}  // namespace

Named named_scenarios() {
  Named all{
      {"heal/a-spare-on-a-slow-link",
       {.spares = 1, .large_words = 1024, .state_time = 4s, .script = a_slow_spare}},
      {"heal/a-healer-that-freezes", {.state_time = 4s, .script = a_healer_that_freezes}},
      {"heal/a-slow-load/before-the-step",
       {.seed = 1, .mode = Mode::kTorchFt, .load_time = 10s, .script = a_slow_load}},
      {"heal/a-slow-load/after-the-step",
       {.seed = 2, .mode = Mode::kTorchFt, .load_time = 10s, .script = a_slow_load}},
      {"heal/a-new-epoch-in-a-scripts-heal",
       {.mode = Mode::kTorchFt,
        .replicas = 3,
        .frozen_words = 2048,
        .state_time = 10s,
        .script = a_new_epoch_in_a_scripts_heal}},
      {"path/probes-that-end-apart", {.replicas = 3, .script = probes_that_end_apart}},
      {"back/to-a-frozen-replica", {.ranks = 2, .script = lose_the_newer_holders(0s)}},
      {"back/in-diloco", {.mode = Mode::kDiLoCo, .replicas = 3, .script = lose_the_newer_holders(0s)}},
      {"back/in-a-torchft-script", {.mode = Mode::kTorchFt, .script = lose_the_newer_holders(0s)}},
      {"back/from-the-middle-of-a-heal",
       {.ranks = 2, .limited_time = 4s, .script = lose_the_newer_holders(1s)}},
      {"stop/writers-die", {.replicas = 3, .ranks = 2, .checkpoints = true, .script = writers_die_at_a_stop}},
      {"stop/a-full-disk", {.checkpoints = true, .script = the_disk_is_full_at_a_stop}},
      {"snapshot/one-replica", {.replicas = 1, .ranks = 2, .snapshots = true, .script = kill_all_replicas}},
      {"snapshot/all-of-three",
       {.replicas = 3, .checkpoints = true, .snapshots = true, .script = kill_all_replicas}},
      {"snapshot/a-frozen-replica", {.replicas = 1, .snapshots = true, .script = the_only_replica_freezes}},
      {"snapshot/lost-memory",
       {.replicas = 1, .checkpoints = true, .snapshots = true, .script = the_snapshots_are_lost}},
      {"snapshot/of-abandoned-steps",
       {.replicas = 1, .checkpoints = true, .snapshots = true, .script = a_snapshot_of_abandoned_steps}},
      {"snapshot/successor/an-earlier-epoch",
       {.replicas = 1, .checkpoints = true, .snapshots = true, .script = a_successor_finds_an_earlier_epoch}},
      {"snapshot/successor/abandoned-steps",
       {.replicas = 1, .checkpoints = true, .snapshots = true, .script = a_successor_finds_abandoned_steps}},
      {"snapshot/successor/unlogged-steps",
       {.replicas = 1, .ranks = 2, .snapshots = true, .script = a_successor_finds_unlogged_steps(false)}},
      {"snapshot/successor/an-unlogged-rollback",
       {.replicas = 1, .snapshots = true, .script = a_successor_finds_unlogged_steps(true)}},
      {"snapshot/successor/unlogged-epochs",
       {.snapshots = true, .restart_time = 3s, .script = a_successor_finds_unlogged_steps(true)}},
      {"back/to-a-newer-checkpoint", {.checkpoints = true, .script = a_checkpoint_that_is_newer}},
      {"partition/half-with-the-lighthouse", {.remote_lighthouse = true, .script = partition_with(1)}},
      {"partition/most-with-the-lighthouse",
       {.replicas = 3, .remote_lighthouse = true, .script = partition_with(2)}},
      {"partition/few-with-the-lighthouse",
       {.seed = 1,
        .replicas = 3,
        .checkpoints = true,
        .remote_lighthouse = true,
        .script = partition_with(1)}},
      {"partition/it-ends-while-ranks-move",
       {.ranks = 2, .remote_lighthouse = true, .script = a_partition_that_ends_while_ranks_move}},
      {"succession/one-rank-is-released", {.ranks = 2, .script = one_rank_is_released}},
      {"succession/one-rank-of-a-donor-has-work",
       {.mode = Mode::kTorchFt, .ranks = 2, .restart_time = 500ms, .script = one_rank_of_a_donor_has_work}},
      {"succession/after-the-end", {.replicas = 3, .steps = 3, .script = the_lighthouse_dies_after_the_end}},
      {"heal/one-rank-has-healed-when-left-out",
       {.mode = Mode::kTorchFt,
        .ranks = 2,
        .min_replicas = 2,
        .state_time = 200ms,
        .script = one_rank_has_healed_when_left_out}},
      {"succession/two-lighthouses-ask-for-fallbacks", {.script = two_lighthouses_ask_for_fallbacks}},
      {"partition/no-manager", {.remote_lighthouse = true, .script = no_manager}},
      {"partition/no-manager-and-checkpoints",
       {.checkpoints = true, .remote_lighthouse = true, .script = no_manager}},
      {"wrong/a-bad-chip",
       {.replicas = 3, .ranks = 2, .checkpoints = true, .check_every = 10, .script = a_bad_chip}},
      {"wrong/a-bad-chip-of-two", {.checkpoints = true, .check_every = 10, .script = a_bad_chip}},
      {"wrong/a-bad-chip-while-the-third-restarts",
       {.replicas = 3,
        .checkpoints = true,
        .check_every = 10,
        .restart_time = 10s,
        .script = a_bad_chip_while_the_third_restarts}},
      {"wrong/once-of-two", {.check_every = 10, .script = one_wrong_computation}},
      {"wrong/once-of-three", {.replicas = 3, .check_every = 10, .script = one_wrong_computation}},
      {"wrong/a-donor-in-a-heal",
       {.replicas = 3, .state_time = 400ms, .script = a_donor_flips_a_bit_in_a_heal}},
      {"wrong/a-replica-that-is-left-out",
       {.micro_batches = 8, .script = one_that_is_left_out_has_a_flipped_bit}},
      {"calls/unlike", {.mode = Mode::kTorchFt, .replicas = 3, .script = unlike_calls}},
      {"scale/many-replicas-and-ranks",
       {.replicas = 16, .ranks = 8, .micro_batches = 16, .faults = (1 << kFaultKinds) - 1}},
  };
  add_heals(all);
  add_paths(all);
  return all;
}

}  // namespace viceroy::simulation
