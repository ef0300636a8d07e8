// simulate                    runs the named scenarios and some seeds.
// simulate FIRST_SEED COUNT   runs those seeds, and traces a single one.
// simulate groups FIRST COUNT runs those seeds of a fixed group with snapshots and parity.
// simulate NAME               runs the scenarios whose names start so, and traces a single one.
#include <cstdio>

#include "simulation.h"
#include "snapshot_groups.h"

using namespace viceroy::simulation;

namespace {

int failures = 0;

// It goes on after a failure, since several often show their common cause.
void run(const Scenario& scenario, Stats& stats, const std::string& replay) try {
  simulate(scenario, stats);
} catch (const std::exception& error) {
  std::printf("Broken: %s. Replay it with: simulate %s\n", error.what(), replay.c_str());
  require(++failures < 20, "there are too many failures to go on");
}

void run_seeds(std::uint64_t first, std::uint64_t count) {
  Stats stats;
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    Scenario scenario = random_scenario(seed);
    scenario.traced = count == 1;
    run(scenario, stats, std::to_string(seed) + " 1");
  }
  std::printf(
      "%lu seeds: %lu commits, %lu faults, %lu heals, %lu successions, %lu rollbacks (%lu to snapshots), %lu "
      "runs lost\n",
      count, stats.commits, stats.faults, stats.heals, stats.successions, stats.rollbacks, stats.to_snapshots,
      stats.lost);
  require(count < 100 || 4 * stats.lost < count, "most runs reach their end");
}

void run_groups(std::uint64_t first, std::uint64_t count) {
  GroupStats stats;
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    try {
      simulate_group(seed, stats);
    } catch (const std::exception& error) {
      std::printf("Broken: %s. Replay it with: simulate groups %lu 1\n", error.what(), seed);
      require(++failures < 20, "there are too many failures to go on");
    }
  }
  std::printf("%lu groups: %lu restores from memory, %lu from parity, %lu from nothing, %lu past damage\n",
              count, stats.from_memory, stats.from_parity, stats.from_nothing, stats.damaged);
  require(count < 100 || (stats.from_parity > 0 && stats.damaged > 0), "the groups use every tier");
}

void run_named(const std::string& prefix) {
  auto scenarios = named_scenarios();
  std::erase_if(scenarios, [&](const auto& entry) { return !entry.first.starts_with(prefix); });
  require(!scenarios.empty(), "there is a scenario of that name");
  Stats stats;
  for (auto& [name, scenario] : scenarios) {
    scenario.traced = scenarios.size() == 1;
    run(scenario, stats, name);
  }
  std::printf("%zu named scenarios\n", scenarios.size());
}

}  // namespace

int main(int count, char** arguments) try {
  if (count == 4 && std::string_view(arguments[1]) == "groups") {
    run_groups(std::stoull(arguments[2]), std::stoull(arguments[3]));
    return failures > 0;
  }
  if (count < 3) run_named(count == 2 ? arguments[1] : "");
  if (count == 1) run_seeds(0, 500);
  if (count == 1) run_groups(0, 100);
  if (count >= 3) run_seeds(std::stoull(arguments[1]), std::stoull(arguments[2]));
  return failures > 0;
} catch (const std::exception& error) {
  std::printf("Broken: %s\n", error.what());
  return 1;
}
