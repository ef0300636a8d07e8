// The all-reduce between replicas. It never changes its input, so it can be run again among survivors.
//
// The sum is cut into tiles, dealt to the members in turn. A member reads its tiles from all the others, adds
// them once, and keeps the results in a store, from which the others read them. So everyone gets the same
// bytes, and each rank reads less than twice its size. A store stays readable until the next attempt needs
// it, which is how a healing replica gets the gradients that it had no part in.
//
// With a courier the members leave the adding to a collective library, and only then fill their stores.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include "memory/processor.h"
#include "memory/transport.h"
#include "quorum/courier.h"
#include "quorum/voter.h"

namespace viceroy::quorum {

struct Buckets {
  memory::Dtype dtype = memory::Dtype::kFloat32;
  std::vector<std::size_t> sizes;  // In bytes, in the order in which they are expected to be released.
  memory::Span result;             // As large as all together. Any memory will do.
  // If set, rounds take turns to reduce these many buckets each, and the job's last round reduces all.
  std::vector<std::size_t> fragments;
  std::shared_ptr<Courier> courier;
  // No other replica will ever join or follow. The sum is then the result itself, and there is no store.
  bool solo = false;
};

// The first bytes of the sum, for a caller whose tensors pass through it in turn.
struct Portion {
  memory::Dtype dtype;
  std::size_t size;
  std::uint64_t setbacks;  // Rises, alike on all members, after any attempt that some may have left undone.
};

class Reducer {
 public:
  struct Outcome {
    std::uint64_t attempt = 0;
    memory::Completion::Status status = memory::Completion::Status::kOk;
    ReplicaId peer = 0;  // Whose bytes could not be read.
    std::string error;   // Set if this process cannot go on.
  };
  // Called on the reducer's thread, unless the attempt was replaced before it ended.
  using OnDone = std::function<void(const Outcome&)>;

  Reducer(memory::Transport& transport, ReplicaId self, const Buckets& buckets, OnDone on_done);
  ~Reducer();

  // The input. It may be written only after `reopen`, and a bucket only until its `release`.
  memory::Span sum() const { return sum_; }
  void reopen();
  void release(std::size_t bucket, void* stream);
  bool all_released();  // On a GPU, a release takes effect when the stream gets there.

  // Replaces the running attempt. If this replica is not in the plan, it only reads the result.
  void run(std::optional<Plan> plan, std::optional<Portion> portion = {});
  // Returns when no replaced attempt can write to the result any more.
  void wait_until_idle();
  void close();

 private:
  struct Tile {
    std::size_t offset;
    std::size_t size;
    std::size_t bucket;
  };
  class Reduction;

  std::vector<Tile> tiles_of(const Plan& plan, const std::optional<Portion>& portion) const;
  void work();
  void publish_sum(std::size_t bucket);

  memory::Transport& transport_;
  const ReplicaId self_;
  const Buckets buckets_;
  const OnDone on_done_;
  const std::size_t tile_bytes_;
  const std::size_t segment_bytes_;
  std::vector<Tile> tiles_;
  memory::Span sum_;
  const std::unique_ptr<memory::Processor> processor_;
  const std::unique_ptr<memory::Reader> reader_;

  // For the reducer's thread alone. The store grows in segments, as fewer members mean more tiles for each.
  std::vector<memory::Span> store_;
  memory::Span scratch_;

  std::mutex mutex_;
  std::condition_variable idle_;
  std::optional<Plan> plan_;
  std::optional<Portion> portion_;
  std::vector<bool> released_;
  std::uint64_t openings_ = 0;
  memory::Stamp published_ = 0;
  bool busy_ = false;
  bool closed_ = false;
  std::thread thread_;
};

}  // namespace viceroy::quorum
