// The all-reduce through a collective library, one bucket at a time, from the send buffer into the result.
#include "collective/reduction.h"

namespace viceroy::ft {
namespace {

// Longer than the library may take to connect, during which it cannot be aborted.
constexpr auto kAbortTime = std::chrono::seconds(90);

// When the fabric fails under it, NCCL spins for ever while TCP and the heartbeats still work. So a bucket is
// given up after this long, plus its time at this rate. That costs only the communicator.
constexpr double kSlowestBytesPerSecond = 5e6;
constexpr auto kLeastTime = std::chrono::seconds(10);

}  // namespace

// A bucket goes to the library only once every member has released it. Otherwise a slow peer would keep the
// library's kernel spinning beside the backward pass, and a hung one would hang each wait for the device.
bool Reducer::Reduction::reduce_through_backend() {
  CollectiveBackend& backend = *reducer_.buckets_.backend;
  const std::size_t buckets = bucket_starts_.size() - 1;
  missing_releases_.assign(buckets, peers_.size() - 1);
  for (std::size_t bucket = 0; bucket < buckets; ++bucket) {
    const auto slot = static_cast<memory::Slot>(kFirstSendSlot + first_bucket_ + bucket);
    post_to_others(PendingRead::Kind::kRelease, {.slot = slot, .kind = memory::Read::Kind::kVersion}, bucket);
  }
  // The library waits for minutes on a broken path. These reads time out in seconds.
  post_to_others(PendingRead::Kind::kWatch, {.slot = kProbeSlot, .kind = memory::Read::Kind::kVersion});

  std::size_t started = 0, finished = 0;
  const auto has_news = [&] {
    const auto [running, intact] = backend.progress();
    return !intact || memory::Clock::now() >= deadline_ || started - running > finished ||
           (started < buckets && missing_releases_[started] == 0 &&
            reducer_.released_[first_bucket_ + started]);
  };
  while (finished < buckets && wait_until(has_news)) {
    const auto [running, intact] = backend.progress();
    if (!intact) {
      failure_ = Outcome{plan_.attempt, memory::Completion::Status::kFailed, reducer_.self_};
    } else if (started - running > finished) {
      finished = started - running;
      ++reducer_.progress_;
      deadline_ = memory::Clock::time_point::max();
      if (finished < started) expect_bucket(finished);
    } else if (memory::Clock::now() >= deadline_) {
      backend.give_up();
    } else {
      if (finished == started) expect_bucket(started);
      take_result();
      const Chunk &first = chunks_[bucket_starts_[started]], &last = chunks_[bucket_starts_[started + 1] - 1];
      backend.all_reduce(dtype_, first.offset, last.offset + last.size - first.offset);
      ++started;
    }
  }
  if (finished < buckets) stop_backend();
  if (finished == buckets && !prefix_) backend.completed(plan_.round);
  return finished == buckets;
}

void Reducer::Reduction::expect_bucket(std::size_t bucket) {
  const std::chrono::duration<double> sending(
      static_cast<double>(reducer_.buckets_.sizes[first_bucket_ + bucket]) / kSlowestBytesPerSecond);
  deadline_ =
      memory::Clock::now() + kLeastTime + std::chrono::duration_cast<memory::Clock::duration>(sending);
}

// If nothing is running, the communicator is kept. A peer that had started one bucket more drops its own, and
// the next announcements show that.
void Reducer::Reduction::stop_backend() {
  CollectiveBackend& backend = *reducer_.buckets_.backend;
  if (backend.progress().running == 0) return;
  backend.abort();
  reducer_.reader_->cancel();
  for (const auto deadline = memory::Clock::now() + kAbortTime; backend.progress().running > 0;) {
    if (memory::Clock::now() >= deadline) throw std::runtime_error("its collective library did not abort");
    reducer_.reader_->poll(deadline);
  }
}

}  // namespace viceroy::ft
