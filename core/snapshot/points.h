// Which snapshots a group of ranks keeps, and which one it goes back to. Nothing here does I/O.
//
// A point is the state of the whole group after one step, and each rank has one part of it. Ranks on
// different hosts form parity sets, in which any one member's part can be rebuilt from the others.
#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/wire.h"

namespace viceroy::snapshot {

using Rank = std::uint32_t;
using Duration = std::chrono::steady_clock::duration;

// A step can be computed twice with different results, so parts belong together only if all fields match.
struct Point {
  std::uint64_t serial = 0;   // It rises through the group's restarts.
  std::uint64_t session = 0;  // It differs for each start of the group.
  std::uint64_t step = 0;
  std::uint64_t branch = 0;  // The caller's name for the history that the step belongs to.
  VICEROY_FIELDS(serial, session, step, branch)
  auto operator<=>(const Point&) const = default;
};

inline constexpr std::size_t kMostSlots = 3;  // Buffers for a rank's parts.
inline constexpr std::size_t kParityBuffers = 2;

class ParitySets {
 public:
  // Ranks with equal numbers in `hosts` are lost together.
  explicit ParitySets(const std::vector<std::uint32_t>& hosts);

  // In order, with the rank itself. A rank that is alone in its set has no parity.
  const std::vector<Rank>& of(Rank rank) const { return sets_[set_of_[rank]]; }
  bool any() const { return sets_.size() < set_of_.size(); }
  // A third slot lets snapshots go on beside a slow parity update. Small sets need that memory for parity.
  std::size_t slots() const { return slots_; }
  // The most host memory that the rank takes, in multiples of its part.
  double copies(Rank rank) const;

 private:
  std::vector<std::vector<Rank>> sets_;
  std::vector<std::size_t> set_of_;
  std::size_t slots_ = 2;
};

// What one rank finds on its host.
struct Inventory {
  std::vector<Point> parts;
  std::vector<Point> parities;
  std::uint64_t highest_serial = 0;  // It counts those that are not listed too.
  bool foreign = false;              // It has a part that was made with another layout.
  VICEROY_FIELDS(parts, parities, highest_serial, foreign)
};

struct Choice {
  std::optional<Point> point;
  std::vector<Rank> rebuilt;     // Those whose parts must come from parity.
  std::optional<Point> guarded;  // The newest point, up to that one, that would survive the loss of a host.
  std::uint64_t highest_serial = 0;
  bool foreign = false;
  std::string cause;  // Why there is no point.
  VICEROY_FIELDS(point, rebuilt, guarded, highest_serial, foreign, cause)
};

// The newest point of which each rank has its part, or can rebuild it. There is an inventory for each rank.
Choice choose(const std::vector<Inventory>& inventories, const ParitySets& sets);

// What a rank says before and after each snapshot. All ranks then act on the sum of what they have said.
struct Status {
  enum class Parity : std::uint8_t { kDone, kFailed, kRunning };

  std::uint64_t step = 0;
  std::uint64_t branch = 0;
  bool able = true;     // Before: it has a state to copy. After: its part is sealed.
  bool ready = true;    // Its buffers are allocated and pinned.
  bool urgent = false;  // The snapshot is wanted whatever it costs.
  std::uint64_t interval = 1;
  std::vector<std::uint64_t> held;  // The serials of parts that a checkpoint is being written from.
  std::optional<std::uint64_t> shared_digest;  // Of the tensors that all ranks should have alike.
  Parity parity = Parity::kDone;               // Of the last update.
  bool wants_parity = false;
  VICEROY_FIELDS(step, branch, able, ready, urgent, interval, held, shared_digest, parity, wants_parity)

  void add(const Status& other);
};

// Decides when a snapshot is taken and which earlier ones must stay meanwhile. Every rank has one and gives
// it the same statuses, so all decide alike. From the first whole point on, one whole point is always kept.
class Rotation {
 public:
  Rotation(std::size_t slots, std::uint64_t session) : slots_(slots), session_(session) {}

  // What the group has found on its hosts. With `restored`, its state is now that of the choice's point.
  void adopt(const Choice& choice, bool restored);
  bool due(std::uint64_t step) const;
  // Returns the point to make, if any. Its part may go into any slot that holds no kept part.
  std::optional<Point> begin(const Status& all);
  void finish(const Point& point, const Status& all);
  // After `finish`, or after a `begin` that made nothing. Returns the point to compute parity for, if any.
  std::optional<Point> guard(const Status& all);

  bool keeps(const Point& point) const { return kept_.contains(point.serial); }
  const std::optional<Point>& guarded() const { return guarded_; }
  // The newest point that this start of the group has made or restored.
  const std::optional<Point>& last() const { return last_; }

 private:
  void settle_parity(const Status& all);
  bool make_room(const std::vector<std::uint64_t>& held);

  const std::size_t slots_;
  const std::uint64_t session_;
  std::uint64_t serial_ = 0;
  std::uint64_t interval_ = 1;
  std::vector<Point> whole_;  // Every rank has its part of these. The oldest is first.
  std::set<std::uint64_t> kept_;
  std::optional<Point> guarded_;
  std::optional<Point> guarding_;
  std::optional<Point> last_;
};

// Keeps the time that snapshots take from training within a budget.
class Pace {
 public:
  void stepped(Duration each) { step_ = each; }
  // Training has waited for `stall`. `background` is what the copy may have cost it besides.
  void copied(Duration stall, Duration background);
  // In steps. A group that is not `alone` needs a snapshot only if all other groups fail with it.
  std::uint64_t interval(bool alone) const;

 private:
  Duration step_{};
  std::deque<std::pair<Duration, Duration>> costs_;
};

}  // namespace viceroy::snapshot
