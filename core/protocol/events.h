// What the lighthouse tells its owner, besides each Record.
#pragma once

#include <chrono>

#include "protocol/messages.h"

namespace viceroy::ft {

using Time = std::chrono::steady_clock::time_point;
using Duration = std::chrono::steady_clock::duration;

// A replica has joined without the state, and begins to copy it.
struct Healing {
  ReplicaId replica;
};
// A healer has been admitted.
struct Healed {
  ReplicaId replica;
  std::uint64_t step;
  std::vector<ReplicaId> donors;
  std::uint64_t bytes;
  Duration took;
  Duration waited;  // How long the members paused for it.
};
struct HealProgress {
  ReplicaId replica;
  std::uint64_t bytes = 0;  // How much of the `total` it holds.
  std::uint64_t total = 0;
};
// The members pause until that replica has healed.
struct HealWait {
  ReplicaId replica;
  std::uint64_t step;
  std::string reason;
};
// The job has enough members, so that replica is kept as a spare.
struct Standby {
  ReplicaId replica;
  // Empty if it follows the commits. Otherwise why it cannot; it then heals when it is needed.
  std::string behind;
};
struct PathBroken {
  ReplicaId reader;
  ReplicaId owner;
  std::string reason;
};
struct PathMended {
  ReplicaId one;
  ReplicaId other;
};
// Participants have made different calls, and the step is discarded.
struct Disagreed {
  std::uint64_t step;
  std::string reason;
};
// The replicas differ in a way that no repair can cure, and the job stops.
struct Diverged {
  std::uint64_t step;
  std::string reason;
};
// The lighthouse commits nothing until its owner shows that it has not been replaced.
struct Fenced {
  std::uint64_t step;
};
enum class SuspendReason : std::uint8_t {
  kSilent,
  kStalled,
  kNotFinite,
  kCorrupt,
  kUnreachable,
  kMiscomputed
};
// A replica has been left out of the epoch, and may come back without a restart.
struct ReplicaSuspended {
  ReplicaId replica;
  SuspendReason kind;
  std::string reason;
};
// A replica's device has computed wrongly twice. The replica has been evicted, and needs another host.
struct SetAside {
  ReplicaId replica;
  std::uint64_t incarnation;
  std::uint32_t rank;
  std::string reason;
};
// These steps may be wrong.
struct InDoubt {
  std::uint64_t first;
  std::uint64_t last;
  std::string reason;
  bool awaits_rollback = false;  // Training pauses until the owner has called `roll_back`.
};
// The all-reduce, or a replica that is alone, has erred. The step is computed again.
struct WrongSum {
  std::uint64_t step;
  std::string reason;
};
// No two computations of a micro-batch agree, so from now on only a huge gradient is computed twice.
struct Unchecked {
  std::uint64_t step;
};
struct Straggling {
  ReplicaId replica;
  double slowdown;  // One when it has recovered.
};
// A replica has been removed for a fault. It can come back only as a new incarnation.
struct Evicted {
  ReplicaId replica;
  std::uint64_t incarnation;
  std::string reason;
  bool alive;  // Its processes may still run.
};
// A replica has left by choice.
struct Left {
  ReplicaId replica;
  std::uint64_t incarnation;
};
// Training pauses for lack of replicas.
struct Waiting {
  std::size_t replicas;
  std::size_t needed;
};
// A successor has learned the job from the members, and these have kept their work.
struct Rebuilt {
  std::uint32_t term;
  std::uint64_t step;
  std::vector<ReplicaId> replicas;
};
// The job has gone back to an earlier commit, or has started from a checkpoint.
// Where the replicas that hold a restored state had it from.
enum class Tier : std::uint8_t { kReplica, kMemory, kParity };
struct Restored {
  Record record;  // Its `replicas` are those that hold the state, so none for a checkpoint.
  std::string checkpoint;
  Duration took{};  // Since the loss.
  Tier tier = Tier::kReplica;
  std::uint64_t repeated = 0;  // Committed steps that must be computed again.
  std::string reason;          // Why no snapshot, or no newer one, could be used.
};
// No replica holds the last commit.
struct Lost {
  std::uint64_t step;
  std::optional<std::uint64_t> fallback;  // The newest step that some replica does hold.
  bool savable = false;                   // The job has steps that belong in its checkpoints.
  bool in_snapshot = false;  // That step is a snapshot's. The owner need look only at newer checkpoints.
  std::string reason;        // As in Restored.
};
// No replica holds the last commit, and the lighthouse waits for restarted ones to bring their snapshots.
struct Restoring {};
// Shows where a call of `published` falls among the events, so that the owner can log its outcome in order.
struct Published {};

using Event =
    std::variant<Record, Healing, Healed, Standby, ReplicaSuspended, Straggling, Evicted, Left, Waiting,
                 Saved, Rebuilt, Restored, Lost, HealProgress, HealWait, PathBroken, PathMended, Disagreed,
                 Fenced, Published, Diverged, SetAside, InDoubt, WrongSum, Unchecked, Restoring>;

}  // namespace viceroy::ft
