// Hands the all-reduce to a collective library that the core does not link, such as PyTorch's NCCL or Gloo.
// The reducer gives orders, and a thread of the caller's carries them out.
//
// Making a communicator takes seconds, so no attempt waits for one. At the start of each attempt every member
// announces its BackendStatus, and all derive the same choice from the same announcements. Until all are
// ready, Viceroy's own all-reduce carries the steps.
#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <span>
#include <string>
#include <variant>

#include "memory/processor.h"
#include "memory/transport.h"

namespace viceroy::ft {

// Where a rank's device is, which decides whether the library should be used at all.
struct BackendPlacement {
  std::uint64_t host = 0;
  std::uint64_t device = 0;  // Unique among all hosts.
  bool fabric = false;       // Its host has RDMA cards that the library can drive.
  bool required = false;     // The user has asked for the library, so the other fields do not matter.
};

// What a member announces of its backend. Peers read these bytes. All zero stands for no backend.
struct BackendStatus {
  std::array<char, 128> rendezvous{};
  std::uint64_t communicator = 0;  // The one that it has, or is making.
  std::uint64_t host = 0;
  std::uint64_t device = 0;
  std::uint32_t failures = 0;  // In this epoch.
  std::uint8_t willing = 0;    // It is not pausing after a failure.
  std::uint8_t ready = 0;
  std::uint8_t fabric = 0;
  std::uint8_t required = 0;
};

enum class BackendChoice : std::uint8_t {
  kUse,      // All have the same communicator, and it is ready.
  kWait,     // Some are still making it.
  kConnect,  // Drop any communicator, and start to make a new one.
  kNone,     // Drop any communicator.
};

// Takes the statuses of all members.
BackendChoice choose_backend(std::span<const BackendStatus> members);

// Safe to use from any thread.
class CollectiveBackend {
 public:
  // Make a communicator. Answer with `connected` or `failed`.
  struct Connect {
    std::uint64_t communicator = 0;
    std::string rendezvous;  // The address of the first member's store.
    std::size_t rank = 0;
    std::size_t ranks = 0;
    std::uint32_t failures = 0;  // The same on all members.
    bool one_host = false;
  };
  // Add up these bytes of the members' send buffers, into the result. Always answer with `finished`.
  struct AllReduce {
    std::uint64_t communicator = 0;
    memory::Dtype dtype = memory::Dtype::kFloat32;
    std::size_t offset = 0;
    std::size_t size = 0;
  };
  // Abort the last communicator, and all that runs on it.
  struct Abort {};
  struct Closed {};
  using Order = std::variant<Connect, AllReduce, Abort, Closed>;

  // `rendezvous` is the address of this member's store. The first member's is used to make a communicator.
  CollectiveBackend(const std::string& rendezvous, BackendPlacement placement);

  // For the caller's thread, which waits in `take`.
  Order take();
  void connected(std::uint64_t communicator);
  void failed(std::uint64_t communicator);
  // Says that an AllReduce has stopped writing to the result. If it went wrong, call `failed` first.
  void finished();

  // For the reducer. `on_change` is called, with a lock held, after `failed` and `finished`.
  void set_listener(std::function<void()> on_change);
  // Drops a communicator of an earlier epoch.
  void enter_epoch(std::uint64_t epoch);
  // For an attempt at that round. Zero stands for a Prefix, of which a round has many.
  BackendStatus status(std::uint64_t round = 0);
  // The library has carried an attempt at that round to its end.
  void completed(std::uint64_t round);
  // Acts on the members' choice, and returns whether the attempt is to use the library.
  bool agree(std::span<const BackendStatus> members, std::size_t rank, std::uint64_t epoch,
             std::uint64_t attempt);
  // Does nothing if the communicator has been dropped.
  void all_reduce(memory::Dtype dtype, std::size_t offset, std::size_t size);
  struct Progress {
    std::size_t running;  // All-reduces that may still write to the result.
    bool intact;          // The communicator has been neither dropped nor lost.
  };
  Progress progress();
  void abort();
  void give_up();  // The same, and it counts as a failure.
  void close();

 private:
  // With the lock held.
  void drop();
  void fail();

  std::mutex mutex_;
  std::condition_variable ordered_;
  std::deque<Order> orders_;  // At most an Abort, a Connect and one AllReduce for each bucket.
  std::function<void()> on_change_;
  BackendStatus status_;
  std::uint64_t epoch_ = 0;
  std::uint64_t completed_round_ = 0;
  std::uint64_t repeated_round_ = 0;
  std::size_t running_ = 0;
  memory::Clock::time_point not_before_;
  bool closed_ = false;
};

}  // namespace viceroy::ft
