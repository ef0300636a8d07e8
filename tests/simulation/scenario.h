// One simulated run: the job, its links, and what goes wrong.
#pragma once

#include <functional>
#include <stdexcept>

#include "random.h"

namespace viceroy::simulation {

using namespace std::chrono_literals;

struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void require(bool condition, const char* promise) {
  if (!condition) throw Violation(promise);
}

// The kinds that are injected at random.
enum Fault : std::uint8_t {
  kCrash,
  kPause,
  kPartition,
  kReset,  // Of a link to the lighthouse.
  kLighthouse,
  kPoison,
  kFlip,
  kDrift,  // An update goes wrong.
  kRead,
  kResign,
  kPath,
  kMismatch,
  kWrongSum,    // The all-reduce reads a sum that is not the one that was computed.
  kWrongCheck,  // The second computation of a micro-batch goes wrong.
  kFaultKinds
};

enum class Mode : std::uint8_t { kStep, kDiLoCo, kTorchFt };

// Whose state an element's update depends on.
enum class Coupling : std::uint8_t { kElement, kTensor, kReplica };

class Simulation;

struct Scenario {
  std::uint64_t seed = 0;
  Mode mode = Mode::kStep;
  std::uint32_t replicas = 2;
  std::uint32_t spares = 0;
  std::uint32_t ranks = 1;
  std::uint32_t min_replicas = 1;
  std::uint32_t micro_batches = 4;
  std::uint64_t steps = 0;  // With none, the job is stopped once all replicas are back.
  bool fragments = false;
  bool checkpoints = false;
  bool snapshots = false;
  bool remote_lighthouse = false;  // It shares the first replica's host, and its successor has another.

  std::size_t large_words = 96;  // Of the largest parameter.
  std::size_t frozen_words = 64;
  bool other_frozen = false;  // A restarted replica has initialised its frozen weights to other values.
  Coupling coupling = Coupling::kElement;
  bool backup = true;
  // Unless it is zero, the state gains a tensor with that update, and the sum needs more room at that step.
  std::uint64_t grows_at = 0;
  bool grows_apart = false;  // That tensor is the first of its piece, like an optimizer's own.
  std::uint32_t check_every = 100;

  Duration batch_time = 50ms;
  Duration restart_time = 200ms;
  Duration load_time{};        // Of a TorchFT script's state.
  Duration state_time = 10ms;  // How long one rank's state takes on a link.
  Duration limited_time{};     // And at the heal's own rate, if it has one.
  Duration delay{};

  std::uint32_t faults = 0;  // A bit for each kind.
  // It drives the run, in place of random faults. All must be back within the bound after it has returned.
  std::function<void(Simulation&)> script;
  bool traced = false;

  bool allows(Fault fault) const { return (faults >> fault & 1) != 0; }
};

struct Stats {
  std::uint64_t commits = 0;
  std::uint64_t faults = 0;
  std::uint64_t heals = 0;
  std::uint64_t successions = 0;
  std::uint64_t rollbacks = 0;
  std::uint64_t to_snapshots = 0;
  std::uint64_t lost = 0;  // Runs that lost every copy of the state.
};

Scenario random_scenario(std::uint64_t seed);
std::vector<std::pair<std::string, Scenario>> named_scenarios();

}  // namespace viceroy::simulation
