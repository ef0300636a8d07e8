#include "collective/reducer.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <utility>

#include "protocol/memory_layout.h"

namespace viceroy::ft {
namespace {

using Status = memory::Completion::Status;

// A member is never more than one prefix ahead of another, in this attempt or the next.
constexpr std::size_t kCalls = 4;
constexpr std::size_t kCallBytes = 128;
constexpr int kTries = 3;
constexpr std::size_t kLargerThanCache = 16 << 20;
constexpr auto kNever = memory::Clock::time_point::max();

constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit * unit;
}

// On a GPU a chunk must be worth a launch. The scratch memory for a few must be small beside the whole.
std::size_t chunk_bytes_for(memory::Span whole, const memory::Transport& transport) {
  const std::size_t most = whole.device == memory::kHost ? transport.best_read_bytes() : 8 << 20;
  const std::size_t share = std::max(whole.size / 64, std::min<std::size_t>(whole.size / 16, 128 << 10));
  return std::clamp<std::size_t>(round_up(share, 256), 256, most);
}

// On a GPU that replicas share, each wait costs a time slice, so more is done between two.
std::size_t scratch_chunks(memory::Span whole, std::size_t chunk_bytes) {
  return whole.device == memory::kHost ? 6 : std::clamp<std::size_t>(whole.size / 8 / chunk_bytes, 12, 64);
}

std::size_t call_index(std::uint64_t number) { return number % 2 + (number >> Prefix::kNumberBits) % 2 * 2; }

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
  if (buckets.courier && buckets.dtype == memory::Dtype::kBlock8)
    throw std::invalid_argument("NCCL and Gloo cannot add up quantised numbers");
  return buckets;
}

}  // namespace

// One attempt.
class Reducer::Reduction {
 public:
  Reduction(Reducer& reducer, const Plan& plan, const std::optional<Prefix>& prefix)
      : reducer_(reducer),
        plan_(plan),
        prefix_(prefix),
        peers_(plan.view->peers),
        dtype_(prefix ? prefix->dtype : reducer.buckets_.dtype),
        self_(std::ranges::find(peers_, reducer.self_, &Peer::replica) - peers_.begin()),
        left_in_bucket_(reducer.buckets_.sizes.size()),
        chunks_(reducer.chunks_of(plan, prefix)),
        chunks_left_(chunks_.size()),
        next_own_(follows() ? chunks_left_ : self_) {
    for (std::size_t chunk = next_own_; chunk < chunks_.size(); chunk += peers_.size())
      ++left_in_bucket_[chunks_[chunk].bucket];
    if (!follows() && !reducer.buckets_.solo) make_scratch_slots();
  }

  bool follows() const { return self_ >= peers_.size(); }

  // Nothing if the attempt was replaced.
  std::optional<Outcome> run() {
    std::optional<Outcome> failure;
    if (reducer_.buckets_.solo) {
      VICEROY_CHECK(peers_.size() == 1 && self_ == 0);
      return wait_for_release(failure) ? Outcome{plan_.attempt} : failure;
    }
    if (prefix_) read_calls();
    if (reducer_.buckets_.courier && !follows() && peers_.size() > 1) return send_courier();
    if (follows()) take_result();
    if (!may_gather() && next_own_ >= chunks_.size()) {
      post(PendingRead::Kind::kFirstChunk, 0,
           {.slot = static_cast<memory::Slot>(kFirstResultSlot + chunks_[0].bucket),
            .kind = memory::Read::Kind::kVersion});
    }
    while (chunks_left_ > 0 || !pending_reads_.empty()) {
      {
        const std::lock_guard lock(reducer_.mutex_);
        if (replaced()) return {};
        read_own_chunks();
      }
      if (may_gather()) read_others_chunks();
      exchange(failure, full_.empty());
      if (failure) return failure;
      add_up();
    }
    return Outcome{plan_.attempt};
  }

 private:
  // Room in the scratch memory for the other members' parts of one chunk.
  struct ScratchSlot {
    std::byte* parts;
    std::size_t chunk = 0;
    std::size_t missing = 0;
  };
  struct PendingRead {
    enum class Kind : std::uint8_t { kPart, kChunk, kFirstChunk, kCall, kMeetingPoint, kWatch } kind;
    memory::Read read;
    std::size_t peer;
    ScratchSlot* scratch_slot;
    int tries = 1;
  };
  template <std::size_t kSize>
  using Texts = std::vector<std::array<char, kSize>>;  // One for each peer.

  std::size_t owner(std::size_t chunk) const { return chunk % peers_.size(); }
  bool replaced() const { return !reducer_.plan_ || reducer_.plan_->attempt != plan_.attempt; }

  // Peers may still be reading the last result. While the owners of its chunks stay the same, the others'
  // chunks land where nobody reads. Otherwise they wait until a chunk is added up, which shows that every
  // member is here.
  bool may_gather() const {
    return result_taken_ || (reducer_.result_epoch_ == plan_.view->epoch && !plan_.final);
  }

  void take_result() {
    if (std::exchange(result_taken_, true)) return;
    const memory::Version changing = slot_version(plan_.attempt) - 1;
    reducer_.transport_.publish(kFirstResultSlot, static_cast<memory::Slot>(left_in_bucket_.size()),
                                changing);
    if (!prefix_) reducer_.transport_.publish(kCommittedSlot, 1, changing);
    reducer_.result_epoch_ = plan_.view->epoch;
  }

  void exchange(std::optional<Outcome>& failure, bool wait) {
    for (memory::Read& read : std::exchange(unposted_, {})) reducer_.reader_->post(std::move(read));
    if (!wait) return;
    for (const memory::Completion& completion : reducer_.reader_->poll(kNever)) {
      auto outcome = complete(completion);
      if (outcome && (!failure || !outcome->peers_call.empty())) failure = std::move(outcome);
    }
  }

  // False if the attempt was replaced first. `done` is called with the lock held.
  bool wait_until(const std::function<bool()>& done, std::optional<Outcome>& failure) {
    while (!failure) {
      if (const std::lock_guard lock(reducer_.mutex_); replaced() || done()) return !replaced();
      exchange(failure, true);
    }
    return false;
  }

  bool wait_for_release(std::optional<Outcome>& failure) {
    const auto released = [&](const Chunk& chunk) -> bool { return reducer_.released_[chunk.bucket]; };
    return wait_until([&] { return std::ranges::all_of(chunks_, released); }, failure);
  }

  template <std::size_t kSize>
  void read_texts(PendingRead::Kind kind, Texts<kSize>& texts, memory::Read read) {
    texts.resize(peers_.size());
    for (std::size_t peer = 0; peer < peers_.size(); ++peer) {
      read.into = {reinterpret_cast<std::byte*>(&texts[peer]), kSize - 1};
      if (peer != self_) post(kind, peer, read);
    }
  }

  void read_calls() {
    const std::size_t index = call_index(plan_.attempt);
    read_texts(PendingRead::Kind::kCall, calls_,
               {.slot = static_cast<memory::Slot>(kFirstCallSlot + index),
                .key = kCallsKey,
                .offset = index * kCallBytes});
  }

  std::optional<Outcome> send_courier() {
    Courier& courier = *reducer_.buckets_.courier;
    std::optional<Outcome> failure;
    if (!wait_for_release(failure)) return failure;
    // NCCL and Gloo are slow to abort, so they are called only once every member is ready.
    const auto last_send_slot = static_cast<memory::Slot>(kFirstSendSlot + chunks_.back().bucket);
    read_texts(PendingRead::Kind::kMeetingPoint, meeting_points_,
               {.slot = last_send_slot, .key = kMeetingPointKey});
    courier.meeting_point().copy(meeting_points_[self_].data(), Courier::kMaxMeetingPoint);
    if (!wait_until([&] { return pending_reads_.empty(); }, failure)) return failure;
    take_result();
    // They also wait for minutes on a broken path. These reads never end otherwise, and time out in seconds.
    for (std::size_t peer = 0; peer < peers_.size(); ++peer) {
      if (peer != self_)
        post(PendingRead::Kind::kWatch, peer, {.slot = kProbeSlot, .kind = memory::Read::Kind::kVersion});
    }

    const std::string group =
        std::to_string(plan_.view->epoch) + "." +
        std::to_string(prefix_ ? prefix_->failed_attempts : plan_.attempt - plan_.round);
    const std::size_t end = chunks_.back().offset + chunks_.back().size;
    for (std::size_t offset = chunks_.front().offset; offset < end; offset += Courier::kMaxErrandBytes) {
      const std::size_t size = std::min(Courier::kMaxErrandBytes, end - offset);
      courier.post({0, group, meeting_points_[0].data(), self_, peers_.size(), dtype_, offset, size},
                   [reader = reducer_.reader_.get()] { reader->wake(); });
      const bool answered = wait_until([&] { return courier.answered().has_value(); }, failure);
      const std::byte* total = answered ? *courier.answered() : nullptr;
      if (!total) {
        courier.recall();
        return answered ? Outcome{plan_.attempt, Status::kFailed, reducer_.self_} : failure;
      }
      reducer_.processor_->copy(reducer_.result_.data + offset, total, size);
      reducer_.processor_->wait();
      ++reducer_.progress_;
    }
    return Outcome{plan_.attempt};
  }

  // The scratch memory grows only when there are more members than ever before, so never at a fault.
  void make_scratch_slots() {
    const std::size_t slot_bytes = std::max<std::size_t>(peers_.size() - 1, 1) * reducer_.chunk_bytes_;
    if (reducer_.scratch_.size < slot_bytes) reducer_.make_scratch(2 * slot_bytes);
    scratch_slots_.resize(reducer_.scratch_.size / slot_bytes);
    for (std::size_t index = 0; index < scratch_slots_.size(); ++index) {
      scratch_slots_[index].parts = reducer_.scratch_.data + index * slot_bytes;
      free_.push_back(&scratch_slots_[index]);
    }
  }

  void post(PendingRead::Kind kind, std::size_t peer, memory::Read read,
            ScratchSlot* scratch_slot = nullptr) {
    read.id = ++serial_;
    read.owner = peers_[peer].address;
    read.version = slot_version(plan_.attempt);
    read.timeout = plan_.timeout;
    read.generation = plan_.view->epoch;
    pending_reads_.emplace(read.id, PendingRead{kind, read, peer, scratch_slot});
    unposted_.push_back(std::move(read));
  }

  void read_own_chunks() {
    for (; next_own_ < chunks_.size() && !free_.empty(); next_own_ += peers_.size()) {
      const auto& [offset, size, bucket] = chunks_[next_own_];
      if (!reducer_.released_[bucket]) return;
      ScratchSlot* scratch_slot = free_.back();
      free_.pop_back();
      scratch_slot->chunk = next_own_;
      for (std::size_t peer = 0; peer < peers_.size(); ++peer) {
        if (peer == self_) continue;
        post(PendingRead::Kind::kPart, peer,
             {.slot = static_cast<memory::Slot>(kFirstSendSlot + bucket),
              .key = kSendBufferKey,
              .offset = offset,
              .into = {scratch_slot->parts + scratch_slot->missing++ * reducer_.chunk_bytes_, size,
                       reducer_.send_buffer_.device}},
             scratch_slot);
      }
      if (scratch_slot->missing == 0) full_.push_back(scratch_slot);
    }
  }

  void read_others_chunks() {
    const std::size_t most =
        std::max<std::size_t>(32, 2 * scratch_chunks(reducer_.send_buffer_, reducer_.chunk_bytes_));
    for (; next_other_ < chunks_.size() && gathering_ < most; ++next_other_) {
      if (owner(next_other_) == self_) continue;
      const auto& [offset, size, bucket] = chunks_[next_other_];
      post(PendingRead::Kind::kChunk, owner(next_other_),
           {.slot = follows() ? kCommittedSlot : static_cast<memory::Slot>(kFirstResultSlot + bucket),
            .key = kResultKey,
            .offset = offset,
            .into = reducer_.result_.part(offset, size),
            .bypass_cache = bypass_cache_});
      ++gathering_;
    }
  }

  std::optional<Outcome> complete(const memory::Completion& completion) {
    PendingRead& pending = pending_reads_.at(completion.id);
    const ReplicaId peer = peers_[pending.peer].replica;
    // A peer that is done with the collective may leave.
    if (pending.kind == PendingRead::Kind::kWatch && !completion.timed_out) return {};
    if (completion.status == Status::kFailed && !completion.timed_out && pending.tries++ < kTries) {
      unposted_.push_back(pending.read);
      return {};
    }
    if (completion.status != Status::kOk) return Outcome{plan_.attempt, completion.status, peer};
    if (pending.kind == PendingRead::Kind::kCall) {
      const std::string theirs = calls_[pending.peer].data();
      if (theirs != prefix_->call.substr(0, kCallBytes - 1))
        return Outcome{
            .attempt = plan_.attempt, .status = Status::kStale, .peer = peer, .peers_call = theirs};
    } else if (pending.kind == PendingRead::Kind::kFirstChunk) {
      take_result();
    } else if (pending.kind == PendingRead::Kind::kChunk) {
      --gathering_;
      --chunks_left_;
    } else if (pending.kind == PendingRead::Kind::kPart && --pending.scratch_slot->missing == 0) {
      full_.push_back(pending.scratch_slot);
    }
    ++reducer_.progress_;
    pending_reads_.erase(completion.id);
    return {};
  }

  void add_up() {
    if (full_.empty()) return;
    take_result();  // As late as can be, since a follower may still want the last round's chunks.
    for (const ScratchSlot* scratch_slot : full_) {
      const Chunk& chunk = chunks_[scratch_slot->chunk];
      reducer_.processor_->sum({
          .dtype = dtype_,
          .size = chunk.size,
          .first = reducer_.send_buffer_.data + chunk.offset,
          .parts = scratch_slot->parts,
          .stride = reducer_.chunk_bytes_,
          .count = peers_.size() - 1,
          .out = reducer_.result_.data + chunk.offset,
          .bypass_cache = bypass_cache_,
      });
    }
    reducer_.processor_->wait();
    for (ScratchSlot* scratch_slot : full_) {
      const std::size_t bucket = chunks_[scratch_slot->chunk].bucket;
      if (--left_in_bucket_[bucket] == 0) {
        reducer_.transport_.publish(static_cast<memory::Slot>(kFirstResultSlot + bucket), 1,
                                    slot_version(plan_.attempt));
      }
      --chunks_left_;
      free_.push_back(scratch_slot);
    }
    full_.clear();
  }

  Reducer& reducer_;
  const Plan& plan_;
  const std::optional<Prefix>& prefix_;
  const std::vector<Peer>& peers_;
  const memory::Dtype dtype_;
  const std::size_t self_;  // Past the end for a follower.
  std::vector<std::size_t> left_in_bucket_;
  const std::vector<Chunk> chunks_;
  const bool bypass_cache_ = chunks_.size() * reducer_.chunk_bytes_ >= kLargerThanCache;
  std::size_t chunks_left_;
  std::size_t next_own_;
  std::size_t next_other_ = 0;
  std::size_t gathering_ = 0;
  bool result_taken_ = false;
  std::vector<ScratchSlot> scratch_slots_;
  std::vector<ScratchSlot*> free_;
  std::vector<ScratchSlot*> full_;
  std::map<std::uint64_t, PendingRead> pending_reads_;
  std::vector<memory::Read> unposted_;
  std::uint64_t serial_ = 0;
  Texts<kCallBytes> calls_;
  Texts<Courier::kMaxMeetingPoint> meeting_points_;
};

Reducer::Reducer(memory::Transport& transport, ReplicaId self, const Buckets& buckets, OnDone on_done,
                 Platform& platform)
    : transport_(transport),
      self_(self),
      buckets_(checked(buckets)),
      on_done_(std::move(on_done)),
      calls_(transport.allocate(kCallsKey, kCalls * kCallBytes, memory::kHost)),
      processor_(memory::make_processor(buckets.device)),
      reader_(transport.reader()),
      caller_processor_(memory::make_processor(buckets.device)),
      idle_(platform.make_condition()),
      released_(buckets.sizes.size()) {
  allocate();
  if (buckets_.courier) {
    const memory::Span buffer =
        transport.allocate(kMeetingPointKey, Courier::kMaxMeetingPoint, memory::kHost);
    const std::string& text = buckets_.courier->meeting_point();
    std::memcpy(buffer.data, text.c_str(), text.size() + 1);
  }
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
  // A scratch is never freed, so it is replaced only by a much larger one.
  const std::size_t scratch = scratch_chunks(send_buffer_, chunk_bytes_) * chunk_bytes_;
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
  transport_.publish(kFirstSendSlot, 2 * kMaxBuckets, void_version);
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

void Reducer::publish_call(std::uint64_t number, const std::string& call) {
  const std::size_t index = call_index(number);
  const auto slot = static_cast<memory::Slot>(kFirstCallSlot + index);
  char* const text = reinterpret_cast<char*>(calls_.data) + index * kCallBytes;
  transport_.publish(slot, 1, slot_version(number) - 1);
  text[call.copy(text, kCallBytes - 1)] = '\0';
  transport_.publish(slot, 1, slot_version(number));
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
  if (buckets_.courier) buckets_.courier->close();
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
    if (prefix_) publish_call(plan_->attempt, prefix_->call);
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
    Reduction reduction(*this, *plan, prefix);
    auto outcome = reduction.run();
    reader_->cancel();
    if (outcome && outcome->status == Status::kOk && !prefix && !buckets_.solo && !reduction.follows())
      outcome->sketch = processor_->sketch(buckets_.dtype, gradient_in(result_, *plan));
    if (outcome) on_done_(*outcome);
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
