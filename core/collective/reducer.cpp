#include "collective/reducer.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "collective/reduction.h"

namespace viceroy::ft {
namespace {

constexpr auto kNever = memory::Clock::time_point::max();

constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit * unit;
}

// A chunk must be large enough to be worth a GPU launch, and small enough that scratch memory for a few is
// small beside the send buffer.
std::size_t chunk_bytes_for(memory::Span whole, const memory::Transport& transport) {
  const std::size_t most = whole.device == memory::kHost ? transport.best_read_bytes() : 8 << 20;
  const std::size_t share = std::max(whole.size / 64, std::min<std::size_t>(whole.size / 16, 128 << 10));
  return std::clamp<std::size_t>(round_up(share, 256), 256, most);
}

// How many chunks the scratch memory holds. On the host, each of the transport's threads needs reads of its
// own. On a GPU that replicas share, each wait costs a time slice, so more chunks are added per wait.
std::size_t scratch_chunks(memory::Span whole, std::size_t chunk_bytes, const memory::Transport& transport) {
  const std::size_t eighth = whole.size / 8 / chunk_bytes;
  return whole.device == memory::kHost ? std::clamp<std::size_t>(eighth, 6, 6 * transport.parallel_reads())
                                       : std::clamp<std::size_t>(eighth, 12, 64);
}

Buckets checked(Buckets buckets) {
  const auto whole_elements = [&](std::size_t size) {
    return size > 0 && size % size_of(buckets.dtype) == 0;
  };
  if (buckets.sizes.empty() || buckets.sizes.size() > kMaxBuckets) {
    throw std::invalid_argument("an all-reduce needs from 1 to " + std::to_string(kMaxBuckets) + " buckets");
  }
  if (!std::ranges::all_of(buckets.sizes, whole_elements))
    throw std::invalid_argument("buckets must hold whole elements");
  if (!buckets.fragments.empty() &&
      std::reduce(buckets.fragments.begin(), buckets.fragments.end()) != buckets.sizes.size()) {
    throw std::invalid_argument("fragments must add up to the number of buckets");
  }
  if (buckets.backend && buckets.dtype == memory::Dtype::kBlock8)
    throw std::invalid_argument("NCCL and Gloo cannot add up quantised numbers");
  return buckets;
}

}  // namespace

std::vector<std::string> Reducer::Route::path_names() const {
  std::vector<std::string> names;
  for (std::size_t path = 0; path < std::size(memory::kPathNames); ++path) {
    if (paths >> path & 1) names.emplace_back(memory::kPathNames[path]);
  }
  return names;
}

Reducer::Reducer(memory::Transport& transport, ReplicaId self, const Buckets& buckets, OnDone on_done,
                 Platform& platform)
    : transport_(transport),
      self_(self),
      buckets_(checked(buckets)),
      on_done_(std::move(on_done)),
      announcements_(
          transport.allocate(kAnnouncementsKey, kAnnouncements * sizeof(Announcement), memory::kHost)),
      processor_(memory::make_processor(buckets.device)),
      reader_(transport.reader()),
      caller_processor_(memory::make_processor(buckets.device)),
      idle_(platform.make_condition()),
      released_(buckets.sizes.size()) {
  allocate();
  if (buckets_.backend) buckets_.backend->set_listener([this] { reader_->wake(); });
  thread_ = platform.start_thread([this] { work(); });
}

Reducer::~Reducer() { close(); }

void Reducer::allocate() {
  const auto& sizes = buckets_.sizes;
  result_ = transport_.allocate(kResultKey, std::reduce(sizes.begin(), sizes.end()), buckets_.device);
  send_buffer_ = buckets_.solo ? result_ : transport_.allocate(kSendBufferKey, result_.size, buckets_.device);
  chunk_bytes_ = chunk_bytes_for(result_, transport_);
  chunks_.clear();
  for (std::size_t bucket = 0, offset = 0; bucket < sizes.size(); ++bucket) {
    for (const std::size_t end = offset + sizes[bucket]; offset < end; offset += chunks_.back().size)
      chunks_.push_back({offset, std::min(chunk_bytes_, end - offset), bucket});
  }
  // Old scratch memory is never freed, so new is allocated only if more than twice as much is needed.
  const std::size_t scratch = scratch_chunks(send_buffer_, chunk_bytes_, transport_) * chunk_bytes_;
  if (!buckets_.solo && scratch > 2 * scratch_.size) make_scratch(scratch);
}

std::vector<std::shared_ptr<const void>> Reducer::resize(std::vector<std::size_t> sizes, std::size_t tail) {
  Buckets buckets = buckets_;
  buckets.sizes = std::move(sizes);
  buckets.fragments.clear();
  buckets = checked(std::move(buckets));
  wait_until_idle();
  reopen();
  processor_->drain();
  std::unique_lock lock(mutex_);
  buckets_.sizes = std::move(buckets.sizes);
  buckets_.tail = tail;
  buckets_.fragments.clear();
  released_.assign(buckets_.sizes.size(), false);
  const memory::Version void_version = slot_version(newest_attempt_) + 1;
  lock.unlock();
  transport_.publish(kCommittedSlot, 1, void_version);
  transport_.publish(kFirstSendSlot, kMaxBuckets + result_slots_, void_version);
  std::vector old{transport_.retract(kResultKey)};
  if (!buckets_.solo) old.push_back(transport_.retract(kSendBufferKey));
  stashed_.reset();
  result_epoch_ = 0;
  allocate();
  return old;
}

void Reducer::make_scratch(std::size_t size) {
  scratch_ = processor_->scratch(size);
  reader_->pin(scratch_);
}

memory::Span Reducer::wide_scratch() {
  const std::size_t size =
      std::min(result_.size, std::clamp<std::size_t>(result_.size / 4, 32 << 20, 256 << 20));
  if (!wide_scratch_.data) wide_scratch_ = processor_->scratch(size);
  return wide_scratch_;
}

void Reducer::publish_call(std::uint64_t number, const std::string& call) {
  Announcement announcement;
  call.copy(announcement.call.data(), announcement.call.size() - 1);
  announce(number, announcement);
}

void Reducer::announce(std::uint64_t number, const Announcement& announcement) {
  const std::lock_guard lock(mutex_);
  // An older number would overwrite an announcement that peers may be reading.
  if (number <= announced_) return;
  announced_ = number;
  const std::size_t index = announcement_index(number);
  const auto slot = static_cast<memory::Slot>(kFirstAnnouncementSlot + index);
  transport_.publish(slot, 1, slot_version(number) - 1);
  std::memcpy(announcements_.data + index * sizeof announcement, &announcement, sizeof announcement);
  transport_.publish(slot, 1, slot_version(number));
}

void Reducer::enter_epoch(std::uint64_t epoch) {
  if (buckets_.backend) buckets_.backend->enter_epoch(epoch);
}

void Reducer::copy_own_chunks(const Plan& plan, memory::Span to, memory::Span from) {
  const auto& peers = plan.view->peers;
  const std::vector<Chunk> chunks = chunks_of(plan, {});
  auto chunk = static_cast<std::size_t>(std::ranges::find(peers, self_, &Peer::replica) - peers.begin());
  for (; chunk < chunks.size(); chunk += peers.size())
    caller_processor_->copy(to.data + chunks[chunk].offset, from.data + chunks[chunk].offset,
                            chunks[chunk].size);
  caller_processor_->wait();
}

void Reducer::committed(const Plan& plan, bool followed) {
  committed_round_ = plan.round;
  if (!followed || buckets_.solo)
    return transport_.publish(kCommittedSlot, 1, slot_version(plan.attempt) + 1);
  stashed_ = plan;
  // A lone member's send buffer is the result already, unless adding it up has quantised it again.
  if (plan.view->peers.size() > 1 || buckets_.dtype == memory::Dtype::kBlock8)
    copy_own_chunks(plan, send_buffer_, result_);
}

void Reducer::serve_followers(void* stream) {
  const auto plan = std::exchange(stashed_, {});
  if (!plan) return;
  caller_processor_->after(stream, [] {});
  caller_processor_->drain();
  copy_own_chunks(*plan, result_, send_buffer_);
  transport_.publish(kCommittedSlot, 1, slot_version(plan->attempt));
}

std::vector<Reducer::Chunk> Reducer::chunks_of(const Plan& plan, const std::optional<Prefix>& prefix) const {
  if (prefix) {
    std::vector<Chunk> chunks(chunks_.begin(),
                              std::ranges::lower_bound(chunks_, prefix->size, {}, &Chunk::offset));
    chunks.back().size = prefix->size - chunks.back().offset;
    return chunks;
  }
  const auto& fragments = buckets_.fragments;
  if (fragments.empty() || plan.final) return chunks_;
  const auto turn = fragments.begin() + static_cast<std::ptrdiff_t>((plan.round - 1) % fragments.size());
  const std::size_t first = std::reduce(fragments.begin(), turn);
  return {std::ranges::lower_bound(chunks_, first, {}, &Chunk::bucket),
          std::ranges::lower_bound(chunks_, first + *turn, {}, &Chunk::bucket)};
}

memory::Span Reducer::gradient_in(memory::Span whole, const Plan& plan) const {
  if (buckets_.fragments.empty()) return whole.part(0, whole.size - buckets_.tail);
  const std::vector<Chunk> chunks = chunks_of(plan, {});
  return whole.part(chunks.front().offset, chunks.back().offset + chunks.back().size - chunks.front().offset);
}

memory::Sketch Reducer::sketch_send_buffer(const Plan& plan, void* stream) {
  caller_processor_->after(stream, [] {});
  caller_processor_->drain();
  return caller_processor_->sketch(buckets_.dtype, gradient_in(send_buffer_, plan));
}

double Reducer::rounding() const {
  constexpr double kByDtype[] = {0x1p-24, 0x1p-8, 0, -1};
  return kByDtype[static_cast<std::size_t>(buckets_.dtype)];
}

void Reducer::close() {
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(closed_, true)) return;
    plan_.reset();
  }
  reader_->wake();
  thread_.reset();
  if (buckets_.backend) buckets_.backend->close();
  processor_->drain();
}

void Reducer::reopen() {
  const std::lock_guard lock(mutex_);
  ++openings_;
  released_.assign(released_.size(), false);
  if (published_ == 0) return;
  transport_.publish(kFirstSendSlot, static_cast<memory::Slot>(released_.size()),
                     std::exchange(published_, 0) + 1);
}

void Reducer::release(std::size_t bucket, void* stream) {
  std::unique_lock lock(mutex_);
  if (bucket >= released_.size()) throw std::out_of_range("no such bucket");
  const std::uint64_t opening = openings_;
  lock.unlock();
  processor_->after(stream, [this, bucket, opening] {
    {
      const std::lock_guard callback_lock(mutex_);
      if (opening != openings_) return;
      released_[bucket] = true;
      publish_bucket(bucket);
    }
    reader_->wake();
  });
}

bool Reducer::all_released() {
  const std::lock_guard lock(mutex_);
  return std::find(released_.begin(), released_.end(), false) == released_.end();
}

void Reducer::publish_bucket(std::size_t bucket) {
  if (!plan_ || !released_[bucket]) return;
  published_ = slot_version(plan_->attempt);
  transport_.publish(static_cast<memory::Slot>(kFirstSendSlot + bucket), 1, published_);
}

void Reducer::run(std::optional<Plan> plan, std::optional<Prefix> prefix) {
  {
    const std::lock_guard lock(mutex_);
    if (closed_ || (plan ? plan->attempt : 0) == (plan_ ? plan_->attempt : 0)) return;
    plan_ = std::move(plan);
    prefix_ = std::move(prefix);
    if (plan_) newest_attempt_ = std::max(newest_attempt_, plan_->attempt);
    for (std::size_t bucket = 0; bucket < released_.size(); ++bucket) publish_bucket(bucket);
    if (!plan_ && !busy_) return;
  }
  reader_->wake();
}

void Reducer::wait_until_idle() {
  std::unique_lock lock(mutex_);
  while (busy_) idle_->wait_until(lock, kNever);
}

void Reducer::work() try {
  for (std::uint64_t last = 0;;) {
    std::unique_lock lock(mutex_);
    if (closed_) return;
    const std::optional<Plan> plan = plan_;
    const std::optional<Prefix> prefix = prefix_;
    busy_ = plan && plan->attempt != last;
    const bool idle = !busy_;
    lock.unlock();
    if (idle) {
      idle_->notify_all();
      reader_->poll(kNever);
      continue;
    }
    last = plan->attempt;
    if (const auto outcome = Reduction(*this, *plan, prefix).run()) on_done_(*outcome);
  }
} catch (const std::exception& error) {
  {
    const std::lock_guard lock(mutex_);
    busy_ = false;
  }
  idle_->notify_all();
  on_done_({.error = error.what()});
}

}  // namespace viceroy::ft
