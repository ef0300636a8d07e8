// Viceroy's own all-reduce: each member adds up its chunks, and reads the others' from their owners.
#include <algorithm>
#include <numeric>

#include "collective/reduction.h"

namespace viceroy::ft {
namespace {

constexpr std::size_t kLargerThanCache = 16 << 20;
// An owner publishes its result in segments of about this size, since each publication may wake all its
// readers.
constexpr std::size_t kSegmentBytes = 1 << 20;
// The window of reads in flight is sized for a link this fast. On a slower one the extra reads just queue at
// the owner.
constexpr double kLinkBytesPerSecond = 12.5e9;

}  // namespace

bool Reducer::Reduction::reduce_chunks() {
  bypass_cache_ = chunks_.size() * reducer_.chunk_bytes_ >= kLargerThanCache;
  if (gradient_.data && gradient_.device == memory::kHost) sketch_.emplace();
  unqueued_.resize(bucket_starts_.size() - 1);
  std::iota(unqueued_.begin(), unqueued_.end(), 0);
  if (follows()) {
    take_result();
  } else {
    cut_segments();
    // The scratch memory grows only when there are more members than ever before, so never at a fault.
    const std::size_t slot_bytes = std::max<std::size_t>(peers_.size() - 1, 1) * reducer_.chunk_bytes_;
    if (reducer_.scratch_.size < slot_bytes) reducer_.make_scratch(2 * slot_bytes);
    add_scratch_slots(reducer_.scratch_);
  }
  if (!may_gather() && self_ >= chunks_.size())
    post(PendingRead::Kind::kFirstChunk, 0, {.slot = kFirstResultSlot, .kind = memory::Read::Kind::kVersion});
  while (chunks_left_ > 0 || !pending_reads_.empty()) {
    {
      const std::lock_guard lock(reducer_.mutex_);
      if (replaced()) return false;
      queue_released_buckets();
    }
    widen_window();
    read_own_chunks();
    if (may_gather()) read_others_chunks();
    exchange(full_.empty());
    if (failure_) return false;
    add_up();
  }
  return true;
}

// Groups the chunks into segments, in the same way on all members. A segment lies within one bucket, since
// buckets may be released in any order.
void Reducer::Reduction::cut_segments() {
  const std::size_t length =
      std::max(peers_.size() * std::max<std::size_t>(kSegmentBytes / reducer_.chunk_bytes_, 1),
               chunks_.size() / (kMaxSegments - kMaxBuckets) + 1);
  for (std::size_t chunk = 0; chunk < chunks_.size(); ++chunk) {
    if ((chunk - bucket_starts_[chunks_[chunk].bucket - first_bucket_]) % length == 0)
      left_in_segment_.push_back(0);
    segment_of_.push_back(left_in_segment_.size() - 1);
    left_in_segment_.back() += owner(chunk) == self_;
  }
  VICEROY_CHECK(left_in_segment_.size() <= kMaxSegments);
  reducer_.result_slots_ = std::max<memory::Slot>(reducer_.result_slots_, left_in_segment_.size());
}

void Reducer::Reduction::add_scratch_slots(memory::Span room) {
  const std::size_t slot_bytes = std::max<std::size_t>(peers_.size() - 1, 1) * reducer_.chunk_bytes_;
  for (std::size_t offset = 0; offset + slot_bytes <= room.size; offset += slot_bytes) {
    free_.push_back(scratch_slots_.size());
    scratch_slots_.push_back({room.data + offset});
  }
}

// A link stays full only while the reads in flight cover its bandwidth times its round trip. On a short link
// the window stays small, so that the parts are still in the cache when they are added up.
void Reducer::Reduction::widen_window() {
  if (follows() || peers_.size() == 1 || reducer_.result_.device != memory::kHost) return;
  const double bytes = 2 * kLinkBytesPerSecond * std::chrono::duration<double>(reducer_.round_trip_).count();
  if (bytes <= static_cast<double>(reducer_.scratch_.size)) return;
  const memory::Span wide = reducer_.wide_scratch();
  const std::size_t slot_bytes = (peers_.size() - 1) * reducer_.chunk_bytes_;
  const std::size_t wanted = std::min(static_cast<std::size_t>(bytes), wide.size) / slot_bytes * slot_bytes;
  if (wanted <= wide_bytes_) return;
  add_scratch_slots(wide.part(wide_bytes_, wanted - wide_bytes_));
  wide_bytes_ = wanted;
}

// Buckets are taken in the order of their release, so one that comes late holds up no other.
void Reducer::Reduction::queue_released_buckets() {
  std::erase_if(unqueued_, [&](std::size_t bucket) {
    if (!follows() && !reducer_.released_[first_bucket_ + bucket]) return false;
    for (std::size_t chunk = bucket_starts_[bucket]; chunk < bucket_starts_[bucket + 1]; ++chunk)
      (owner(chunk) == self_ ? own_chunks_ : others_chunks_).push_back(chunk);
    return true;
  });
}

// Whether this member may overwrite its result with the others' chunks, though peers may still be reading the
// last attempt's. Peers read only the chunks that this member owned, so it is safe if the owners are
// unchanged. Otherwise it waits until a chunk has been added up, which shows that every member has left the
// last attempt.
bool Reducer::Reduction::may_gather() const {
  return result_taken_ || (reducer_.result_epoch_ == plan_.view->epoch && !plan_.final);
}

void Reducer::Reduction::read_own_chunks() {
  for (; !own_chunks_.empty() && !free_.empty(); own_chunks_.pop_front(), free_.pop_back()) {
    ScratchSlot& scratch = scratch_slots_[free_.back()];
    scratch.chunk = own_chunks_.front();
    const auto& [offset, size, bucket] = chunks_[scratch.chunk];
    for (std::size_t peer = 0; peer < peers_.size(); ++peer) {
      if (peer == self_) continue;
      std::byte* const part = scratch.parts + scratch.missing++ * reducer_.chunk_bytes_;
      post(PendingRead::Kind::kPart, peer,
           {.slot = static_cast<memory::Slot>(kFirstSendSlot + bucket),
            .key = kSendBufferKey,
            .offset = offset,
            .into = {part, size, reducer_.result_.device}},
           free_.back());
    }
    if (scratch.missing == 0) full_.push_back(free_.back());
  }
}

void Reducer::Reduction::read_others_chunks() {
  const std::size_t window = (reducer_.scratch_.size + wide_bytes_) / reducer_.chunk_bytes_;
  for (; !others_chunks_.empty() && gathering_ < std::max<std::size_t>(32, 2 * window); ++gathering_) {
    const std::size_t chunk = others_chunks_.front();
    others_chunks_.pop_front();
    const auto& [offset, size, bucket] = chunks_[chunk];
    post(PendingRead::Kind::kChunk, owner(chunk),
         {.slot =
              follows() ? kCommittedSlot : static_cast<memory::Slot>(kFirstResultSlot + segment_of_[chunk]),
          .key = kResultKey,
          .offset = offset,
          .into = reducer_.result_.part(offset, size),
          .bypass_cache = bypass_cache_},
         chunk);
  }
}

void Reducer::Reduction::add_up() {
  if (full_.empty()) return;
  take_result();  // As late as possible, since a follower may still be reading the last round's chunks.
  for (const std::size_t index : full_) {
    const Chunk& chunk = chunks_[scratch_slots_[index].chunk];
    reducer_.processor_->sum({
        .dtype = dtype_,
        .size = chunk.size,
        .first = reducer_.send_buffer_.data + chunk.offset,
        .parts = scratch_slots_[index].parts,
        .stride = reducer_.chunk_bytes_,
        .count = peers_.size() - 1,
        .out = reducer_.result_.data + chunk.offset,
        .bypass_cache = bypass_cache_,
    });
  }
  reducer_.processor_->wait();
  for (const std::size_t index : full_) {
    const std::size_t segment = segment_of_[scratch_slots_[index].chunk];
    if (--left_in_segment_[segment] == 0) {
      reducer_.transport_.publish(static_cast<memory::Slot>(kFirstResultSlot + segment), 1,
                                  slot_version(plan_.attempt));
    }
  }
  for (const std::size_t index : full_) {
    chunk_done(scratch_slots_[index].chunk);
    free_.push_back(index);
  }
  full_.clear();
}

// On the host each chunk is sketched while others travel. A GPU is quicker with one pass at the end.
void Reducer::Reduction::chunk_done(std::size_t chunk) {
  --chunks_left_;
  if (!sketch_) return;
  const std::size_t start = chunks_[chunk].offset - chunks_.front().offset;
  if (start < gradient_.size)
    sketch_->add(
        memory::sketch_part(dtype_, gradient_, start, std::min(chunks_[chunk].size, gradient_.size - start)));
}

}  // namespace viceroy::ft
