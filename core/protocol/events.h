// What the lighthouse tells its owner, besides each Record.
#pragma once

#include <chrono>

#include "protocol/messages.h"

namespace viceroy::ft {

using Time = std::chrono::steady_clock::time_point;
using Duration = std::chrono::steady_clock::duration;

struct Healing {
  ReplicaId replica;
};
struct Healed {
  ReplicaId replica;
  std::uint64_t step;
  std::vector<ReplicaId> donors;
  std::uint64_t bytes;
  Duration took;
  Duration waited;  // By the others.
};
struct HealProgress {
  ReplicaId replica;
  std::uint64_t bytes = 0;  // That it holds, of the `total`.
  std::uint64_t total = 0;
};
// The others wait for its heal.
struct HealWait {
  ReplicaId replica;
  std::uint64_t step;
  std::string reason;
};
// It is not needed yet.
struct Standby {
  ReplicaId replica;
  std::string behind;  // Why it does not follow the commits, if it does not. It heals when it is needed.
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
// Participants have made unlike calls, and the step is discarded.
struct Disagreed {
  std::uint64_t step;
  std::string reason;
};
// The replicas differ in a way that no repair can cure, and the job stops.
struct Diverged {
  std::uint64_t step;
  std::string reason;
};
// It commits nothing until its owner shows that it has not been replaced.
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
// It is out of the epoch, and may come back without a restart.
struct ReplicaSuspended {
  ReplicaId replica;
  SuspendReason kind;
  std::string reason;
};
// Its device computes wrongly, and it has been evicted.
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
// The step is computed again.
struct WrongSum {
  std::uint64_t step;
  std::string reason;
};
// No two computations of a micro-batch agree, so none will be repeated any more.
struct Unchecked {
  std::uint64_t step;
};
struct Straggling {
  ReplicaId replica;
  double slowdown;  // One when it has recovered.
};
struct Evicted {
  ReplicaId replica;
  std::uint64_t incarnation;
  std::string reason;
  bool alive;  // Its processes may still run.
};
struct Left {
  ReplicaId replica;
  std::uint64_t incarnation;
};
struct Waiting {
  std::size_t replicas;
  std::size_t needed;
};
struct Rebuilt {
  std::uint32_t term;
  std::uint64_t step;
  std::vector<ReplicaId> replicas;
};
struct Restored {
  Record record;  // Its `replicas` are those that hold the state, so none for a checkpoint.
  std::string checkpoint;
  Duration took{};  // Since the loss.
};
// No replica holds the last commit.
struct Lost {
  std::uint64_t step;
  std::optional<std::uint64_t> fallback;  // The newest step that one does hold.
  bool savable = false;                   // The job has steps that belong in its checkpoints.
};
// Marks the place among the events of a call of `published`.
struct Published {};

using Event =
    std::variant<Record, Healing, Healed, Standby, ReplicaSuspended, Straggling, Evicted, Left, Waiting,
                 Saved, Rebuilt, Restored, Lost, HealProgress, HealWait, PathBroken, PathMended, Disagreed,
                 Fenced, Published, Diverged, SetAside, InDoubt, WrongSum, Unchecked>;

}  // namespace viceroy::ft
