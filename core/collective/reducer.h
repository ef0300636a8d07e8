// The all-reduce between replicas. It never changes its input, so it can be run again among survivors.
//
// The send buffer is cut into chunks, assigned to the members in turn. A member reads its chunks from all the
// others, adds them once, and writes them to its result, from which the others read them. So everyone gets
// the same bytes, each rank reads less than twice its size, and the memory that it takes does not depend on
// who takes part.
//
// A follower (a replica that is healing or is a spare) reads the chunks from their owners after the commit,
// until the next attempt overwrites them. An owner's update may change its result, as clipping does. So
// during the update it saves its chunks in the send buffer, which is free then.
//
// With a backend, the members leave the adding to a collective library whenever all have it ready.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "collective/backend.h"
#include "memory/processor.h"
#include "memory/transport.h"
#include "platform/platform.h"
#include "protocol/voter.h"

namespace viceroy::ft {

struct Buckets {
  memory::Dtype dtype = memory::Dtype::kFloat32;
  std::vector<std::size_t> sizes;  // In bytes, in the order in which they are expected to be released.
  int device = memory::kHost;
  // If set, rounds take turns to reduce these many buckets each, and the job's last round reduces all.
  std::vector<std::size_t> fragments;
  std::shared_ptr<CollectiveBackend> backend;
  // No other replica will ever join or follow. The send buffer is then the result itself.
  bool solo = false;
  std::size_t tail = 0;  // Bytes at the end that are no part of the gradient.
};

// One all-reduce of a Participant's script. Each uses the first `size` bytes of the send buffer.
struct Prefix {
  // Its plan's `attempt` has the real attempt in the high bits, and the call's position in these low bits.
  static constexpr int kNumberBits = 20;

  memory::Dtype dtype;
  std::size_t size;
  std::string call;  // What the caller was asked to do, in words. All members must say the same.
};

struct Announcement;

class Reducer {
 public:
  // How the last all-reduce with other members went.
  struct alignas(4) Route {
    bool backend = false;
    std::uint16_t paths = 0;  // A bit for each memory::Path by which the peers were last read.
    std::vector<std::string> path_names() const;
  };
  struct Outcome {
    std::uint64_t attempt = 0;
    memory::Completion::Status status = memory::Completion::Status::kOk;
    ReplicaId peer = 0;      // Whose bytes could not be read.
    std::string error;       // Set if this process cannot go on.
    std::string peers_call;  // The peer's `Prefix::call`, if that differs from this rank's.
    // The sketch of a member's result. There is none for a solo job or a prefix.
    std::optional<memory::Sketch> sketch;
  };
  // Called on the reducer's thread, unless the attempt was replaced before it ended.
  using OnDone = std::function<void(const Outcome&)>;

  Reducer(memory::Transport& transport, ReplicaId self, const Buckets& buckets, OnDone on_done,
          Platform& platform = this_process());
  ~Reducer();

  // The input. It may be written only after `reopen`, and a bucket only until its `release`.
  memory::Span send_buffer() const { return send_buffer_; }
  memory::Span result() const { return result_; }
  void reopen();
  void release(std::size_t bucket, void* stream);
  // Sketches the part of the send buffer that this round reduces, once `stream` has done its work. For the
  // caller's thread.
  memory::Sketch sketch_send_buffer(const Plan& plan, void* stream);
  double rounding() const;  // As `adds_up` takes it.
  bool all_released();      // On a GPU, a release takes effect when the stream gets there.

  // Makes a new send buffer and result, with no attempt running. Returns what keeps the old ones valid.
  std::vector<std::shared_ptr<const void>> resize(std::vector<std::size_t> sizes, std::size_t tail);

  // Replaces the running attempt. If this replica is not in the plan, it only reads the result.
  void run(std::optional<Plan> plan, std::optional<Prefix> prefix = {});
  // Returns when no replaced attempt can write to the result any more.
  void wait_until_idle();
  // Announces a call that is no all-reduce, so that members who wait for that prefix see the mismatch.
  void publish_call(std::uint64_t number, const std::string& call);
  // Aborts a communicator of an earlier epoch at once, since it may be waiting for a member that has gone.
  void enter_epoch(std::uint64_t epoch);
  std::uint64_t progress() const { return progress_; }
  Route route() const { return route_; }

  // Call these before and after the update, on the caller's thread. Call `reopen` before the first.
  void committed(const Plan& plan, bool followed);
  void serve_followers(void* stream);

  void close();

 private:
  struct Chunk {
    std::size_t offset;
    std::size_t size;
    std::size_t bucket;
  };
  class Reduction;

  std::vector<Chunk> chunks_of(const Plan& plan, const std::optional<Prefix>& prefix) const;
  void copy_own_chunks(const Plan& plan, memory::Span to, memory::Span from);
  memory::Span gradient_in(memory::Span whole, const Plan& plan) const;
  void allocate();
  void make_scratch(std::size_t size);
  memory::Span wide_scratch();
  void announce(std::uint64_t number, const Announcement& announcement);
  void work();
  void publish_bucket(std::size_t bucket);

  memory::Transport& transport_;
  const ReplicaId self_;
  Buckets buckets_;
  const OnDone on_done_;
  memory::Span result_;
  memory::Span send_buffer_;
  const memory::Span announcements_;
  std::size_t chunk_bytes_ = 0;
  std::vector<Chunk> chunks_;
  const std::unique_ptr<memory::Processor> processor_;
  const std::unique_ptr<memory::Reader> reader_;

  std::atomic<std::uint64_t> progress_ = 0;
  std::atomic<std::uint64_t> committed_round_ = 0;
  std::atomic<Route> route_{Route{false, 0}};

  // For the caller's thread alone.
  const std::unique_ptr<memory::Processor> caller_processor_;
  std::optional<Plan> stashed_;  // Its chunks are in the send buffer.

  // For the reducer's thread alone.
  memory::Span scratch_;
  memory::Span wide_scratch_;  // For distant peers. Only the part that their distance needs is touched.
  memory::Clock::duration round_trip_{};  // To the farthest peer so far.
  std::uint64_t result_epoch_ = 0;        // Of the attempt that last wrote the result.
  memory::Slot result_slots_ = 0;         // How many have ever been published.

  std::mutex mutex_;
  const std::unique_ptr<Condition> idle_;
  std::optional<Plan> plan_;
  std::optional<Prefix> prefix_;
  std::vector<bool> released_;
  std::uint64_t openings_ = 0;
  memory::Version published_ = 0;
  std::uint64_t newest_attempt_ = 0;
  std::uint64_t announced_ = 0;
  bool busy_ = false;
  bool closed_ = false;
  std::unique_ptr<Thread> thread_;
};

}  // namespace viceroy::ft
