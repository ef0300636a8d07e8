#include "scenario.h"

namespace viceroy::simulation {

Scenario random_scenario(std::uint64_t seed) {
  Random random(mix(seed, 0));
  Scenario scenario{.seed = seed};
  scenario.mode = random.one_of({Mode::kStep, Mode::kStep, Mode::kStep, Mode::kDiLoCo, Mode::kTorchFt});
  const bool job = scenario.mode != Mode::kTorchFt;
  scenario.replicas = random.one_of({2U, 2U, 3U, 3U, 4U});
  scenario.spares = random.chance(5);
  scenario.ranks = 1 + random.below(2);
  scenario.min_replicas = 1 + random.chance(4);
  scenario.micro_batches = 1 + random.below(2UL * scenario.replicas);
  scenario.steps = job && random.chance(3) ? 4 + random.below(12) : 0;
  scenario.fragments = scenario.mode == Mode::kDiLoCo && random.chance(2);
  scenario.checkpoints = job && random.chance(2);
  scenario.remote_lighthouse = random.chance(2);

  scenario.large_words = random.one_of({32U, 96U, 160U});
  scenario.coupling =
      random.one_of({Coupling::kElement, Coupling::kElement, Coupling::kTensor, Coupling::kReplica});
  scenario.backup = !random.chance(4);

  scenario.batch_time = random.one_of<Duration>({100ms, 200ms, 400ms});
  scenario.load_time = job ? 0s : random.one_of<Duration>({0s, 0s, 100ms, 5s});
  scenario.state_time = random.one_of<Duration>({10ms, 10ms, 200ms, 600ms, 3s});
  scenario.limited_time = random.one_of<Duration>({0s, 0s, 0s, 1s, 4s});
  scenario.delay = random.one_of<Duration>({0ms, 0ms, 10ms, 50ms});

  // Few kinds at once reach deep states, and many reach odd ones.
  const auto some = [&] { return random.below(1 << kFaultKinds); };
  scenario.faults = some();
  for (std::uint32_t thinnings = random.below(3); thinnings > 0; --thinnings) scenario.faults &= some();
  if (scenario.faults == 0) scenario.faults = 1 << random.below(kFaultKinds);
  scenario.grows_at = job && random.chance(2) ? 1 + random.below(12) : 0;
  scenario.check_every = random.one_of({3U, 10U, 100U});
  scenario.snapshots = job && random.chance(2);
  if (scenario.snapshots && random.chance(2)) {
    scenario.replicas = scenario.min_replicas = 1;
    scenario.spares = 0;
    scenario.micro_batches = std::min(scenario.micro_batches, 2U);
  }
  return scenario;
}

}  // namespace viceroy::simulation
