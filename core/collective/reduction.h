// One attempt at the all-reduce. It lives on the reducer's thread.
#pragma once

#include <deque>
#include <map>

#include "collective/reducer.h"
#include "protocol/memory_layout.h"

namespace viceroy::ft {

// What each member publishes at the start of an attempt.
struct Announcement {
  std::array<char, 128> call{};  // The `Prefix::call`, if there is a prefix.
  BackendStatus backend;
};
static_assert(std::has_unique_object_representations_v<Announcement>);

// Four places suffice, since a member is at most one prefix and one attempt ahead of another.
inline constexpr std::size_t kAnnouncements = 4;
constexpr std::size_t announcement_index(std::uint64_t number) {
  return number % 2 + (number >> Prefix::kNumberBits) % 2 * 2;
}

class Reducer::Reduction {
 public:
  Reduction(Reducer& reducer, const Plan& plan, const std::optional<Prefix>& prefix);

  // Returns nothing if the attempt was replaced. Either way nothing writes to the result afterwards.
  std::optional<Outcome> run();

 private:
  // Room in the scratch memory for the other members' parts of one chunk.
  struct ScratchSlot {
    std::byte* parts;
    std::size_t chunk = 0;
    std::size_t missing = 0;
  };
  struct PendingRead {
    enum class Kind : std::uint8_t {
      kAnnouncement,
      kPart,        // A peer's part of a chunk that this member adds up.
      kChunk,       // A chunk that its owner has added up.
      kFirstChunk,  // No data: waits until the first chunk has been added up.
      kRelease,     // No data: waits until the peer has released a bucket.
      kWatch,       // Ends only if the path breaks.
    } kind;
    memory::Read read;
    std::size_t peer;
    std::size_t index;  // Of the chunk, the scratch slot or the bucket.
    int tries = 1;
  };

  bool follows() const { return self_ >= peers_.size(); }
  std::size_t owner(std::size_t chunk) const { return chunk % peers_.size(); }
  bool replaced() const;  // With the reducer's lock held.

  bool reduce();
  void post(PendingRead::Kind kind, std::size_t peer, memory::Read read, std::size_t index = 0);
  void post_to_others(PendingRead::Kind kind, const memory::Read& read, std::size_t index = 0);
  void exchange(bool wait);
  void complete(const memory::Completion& completion);
  // False if the attempt failed or was replaced first. `done` is called with the reducer's lock held.
  bool wait_until(const std::function<bool()>& done);
  void announce();
  void take_result();

  // Viceroy's own all-reduce.
  bool reduce_chunks();
  void cut_segments();
  void add_scratch_slots(memory::Span room);
  void widen_window();
  void queue_released_buckets();
  bool may_gather() const;
  void read_own_chunks();
  void read_others_chunks();
  void add_up();
  void chunk_done(std::size_t chunk);

  // The all-reduce through a collective library.
  bool reduce_through_backend();
  void expect_bucket(std::size_t bucket);
  void stop_backend();

  Reducer& reducer_;
  const Plan& plan_;
  const std::optional<Prefix>& prefix_;
  const std::vector<Peer>& peers_;
  const memory::Dtype dtype_;
  const std::size_t self_;  // Past the end for a follower.
  const std::vector<Chunk> chunks_;
  const std::size_t first_bucket_ = chunks_.front().bucket;
  std::vector<std::size_t> bucket_starts_;  // The first chunk of each bucket of this attempt, then the end.

  std::optional<Outcome> failure_;
  Route route_;
  std::map<std::uint64_t, PendingRead> pending_reads_;
  std::vector<memory::Read> unposted_;
  std::uint64_t serial_ = 0;
  std::vector<Announcement> announcements_;  // By peer.
  bool result_taken_ = false;
  memory::Clock::time_point deadline_ = memory::Clock::time_point::max();  // Of a wait for news.

  std::vector<std::size_t> segment_of_;       // By chunk. Each segment has a slot, which publishes it.
  std::vector<std::size_t> left_in_segment_;  // This member's chunks that are not added up yet.
  std::vector<std::size_t> unqueued_;         // Buckets.
  std::deque<std::size_t> own_chunks_;
  std::deque<std::size_t> others_chunks_;
  std::size_t chunks_left_ = chunks_.size();
  std::size_t gathering_ = 0;
  std::vector<ScratchSlot> scratch_slots_;
  std::vector<std::size_t> free_;
  std::vector<std::size_t> full_;
  std::size_t wide_bytes_ = 0;  // Of the reducer's wide scratch that are in slots.
  bool bypass_cache_ = false;
  std::optional<memory::Sketch> sketch_;  // Of the chunks so far, where they are sketched as they come.
  memory::Span gradient_;                 // The part of the result that is sketched.

  std::vector<std::size_t> missing_releases_;  // By bucket.
};

}  // namespace viceroy::ft
