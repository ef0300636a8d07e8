#include "quorum/reducer.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <utility>

#include "quorum/registry.h"

namespace viceroy::quorum {
namespace {

using Status = memory::Completion::Status;

constexpr std::size_t kSegments = 16;  // Tiles do not straddle them, so up to twice as many may be used.
constexpr int kTries = 3;
constexpr std::size_t kLargerThanCache = 16 << 20;
constexpr auto kNever = memory::Clock::time_point::max();

constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit * unit;
}

// On a GPU a tile must be worth a launch. The scratch memory for a few must be small beside the whole.
std::size_t tile_bytes_for(memory::Span whole, const memory::Transport& transport) {
  const std::size_t most = whole.device == memory::kHost ? transport.best_read_bytes() : 8 << 20;
  const std::size_t share = std::max(whole.size / 64, std::min<std::size_t>(whole.size / 16, 128 << 10));
  return std::clamp<std::size_t>(round_up(share, 256), 256, most);
}

// On a GPU that replicas share, each wait costs a time slice, so more is done between two.
std::size_t scratch_tiles(memory::Span whole, std::size_t tile_bytes) {
  return whole.device == memory::kHost ? 6 : std::clamp<std::size_t>(whole.size / 8 / tile_bytes, 12, 64);
}

Buckets checked(Buckets buckets) {
  const auto whole_elements = [&](std::size_t size) {
    return size > 0 && size % size_of(buckets.dtype) == 0;
  };
  if (buckets.sizes.empty() || buckets.sizes.size() > kMaxBuckets) {
    throw std::invalid_argument("an all-reduce needs from 1 to " + std::to_string(kMaxBuckets) + " buckets");
  }
  if (!std::ranges::all_of(buckets.sizes, whole_elements) ||
      std::reduce(buckets.sizes.begin(), buckets.sizes.end()) != buckets.result.size) {
    throw std::invalid_argument("buckets must hold whole elements, and add up to the size of the result");
  }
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
  Reduction(Reducer& reducer, const Plan& plan, const std::optional<Portion>& portion)
      : reducer_(reducer),
        peers_(plan.view->peers),
        attempt_(plan.attempt),
        dtype_(portion ? portion->dtype : reducer.buckets_.dtype),
        group_(std::to_string(plan.view->epoch) + "." +
               std::to_string(portion ? portion->setbacks : plan.attempt - plan.round)),
        followed_(!portion),
        self_(std::ranges::find(peers_, reducer.self_, &Peer::replica) - peers_.begin()),
        left_in_bucket_(reducer.buckets_.sizes.size()),
        tiles_(reducer.tiles_of(plan, portion)),
        tiles_left_(tiles_.size()),
        next_own_(self_ < peers_.size() ? self_ : tiles_left_) {
    std::vector<std::size_t> ends(peers_.size());
    for (std::size_t tile = 0; tile < tiles_.size(); ++tile) {
      const std::size_t size = tiles_[tile].size;
      std::size_t& end = ends[owner(tile)];
      if (end % reducer.segment_bytes_ + size > reducer.segment_bytes_)
        end = round_up(end, reducer.segment_bytes_);
      places_.push_back(end);
      end += size;
      if (owner(tile) == self_) ++left_in_bucket_[tiles_[tile].bucket];
    }
    if (self_ < peers_.size() && !reducer.buckets_.solo) make_room(ends[self_]);
  }

  // Nothing if the attempt was replaced.
  std::optional<Outcome> run() {
    if (reducer_.buckets_.solo) {
      VICEROY_CHECK(peers_.size() == 1 && self_ == 0);
      std::optional<Outcome> failure;
      return wait_for_release(failure) ? Outcome{attempt_} : failure;
    }
    if (reducer_.buckets_.courier && self_ < peers_.size() && peers_.size() > 1) return send_courier();
    while (tiles_left_ > 0) {
      {
        const std::lock_guard lock(reducer_.mutex_);
        if (replaced()) return {};
        read_own_tiles();
      }
      read_others_tiles();
      if (full_.empty()) {
        for (const memory::Completion& completion : reducer_.reader_->poll(kNever)) {
          if (auto failure = complete(completion)) return failure;
        }
      }
      add_up();
    }
    return Outcome{attempt_};
  }

 private:
  // Room in the scratch memory for the other members' parts of one tile.
  struct Bench {
    std::byte* parts;
    std::size_t tile = 0;
    std::size_t missing = 0;
  };
  struct Flight {
    memory::Read read;
    std::size_t peer;
    Bench* bench;  // Null for a finished tile.
    int tries = 1;
  };

  std::size_t owner(std::size_t tile) const { return tile % peers_.size(); }

  bool replaced() const { return !reducer_.plan_ || reducer_.plan_->attempt != attempt_; }

  // False if the attempt was replaced first. `done` is called with the lock held.
  bool wait_until(const std::function<bool()>& done, std::optional<Outcome>& failure) {
    while (!failure) {
      if (const std::lock_guard lock(reducer_.mutex_); replaced() || done()) return !replaced();
      for (memory::Read& read : std::exchange(unposted_, {})) reducer_.reader_->post(std::move(read));
      for (const memory::Completion& completion : reducer_.reader_->poll(kNever)) {
        if (!failure) failure = complete(completion);
      }
    }
    return false;
  }

  bool wait_for_release(std::optional<Outcome>& failure) {
    const auto released = [&](const Tile& tile) -> bool { return reducer_.released_[tile.bucket]; };
    return wait_until([&] { return std::ranges::all_of(tiles_, released); }, failure);
  }

  std::optional<Outcome> send_courier() {
    Courier& courier = *reducer_.buckets_.courier;
    std::optional<Outcome> failure;
    if (!wait_for_release(failure)) return failure;
    // A collective is hard to leave, so it is entered only when all are known to be at its door.
    meeting_points_.resize(peers_.size());
    courier.meeting_point().copy(meeting_points_[self_].data(), Courier::kMaxMeetingPoint);
    for (std::size_t peer = 0; peer < peers_.size(); ++peer) {
      if (peer == self_) continue;
      post(peer, nullptr,
           {.slot = static_cast<memory::Slot>(kFirstSumSlot + tiles_.back().bucket),
            .key = kMeetingPointKey,
            .into = {reinterpret_cast<std::byte*>(&meeting_points_[peer]), Courier::kMaxMeetingPoint - 1}});
    }
    if (!wait_until([&] { return flights_.empty(); }, failure)) return failure;

    const memory::Span result = reducer_.buckets_.result;
    const std::size_t end = tiles_.back().offset + tiles_.back().size;
    for (std::size_t offset = tiles_.front().offset; offset < end; offset += Courier::kMaxErrandBytes) {
      const std::size_t size = std::min(Courier::kMaxErrandBytes, end - offset);
      courier.post({0, group_, meeting_points_[0].data(), self_, peers_.size(), dtype_, offset, size},
                   [reader = reducer_.reader_.get()] { reader->wake(); });
      const bool answered = wait_until([&] { return courier.answered().has_value(); }, failure);
      const std::byte* total = answered ? *courier.answered() : nullptr;
      if (!total) {
        courier.recall();
        return answered ? std::optional(Outcome{attempt_, Status::kFailed, reducer_.self_}) : std::nullopt;
      }
      reducer_.processor_->copy(result.data + offset, total, size);
      reducer_.processor_->wait();
    }
    if (followed_) fill_store();
    return Outcome{attempt_};
  }

  void fill_store() {
    const auto buckets = static_cast<memory::Slot>(left_in_bucket_.size());
    reducer_.transport_.publish(kFirstStoreSlot, buckets, stamp_of(attempt_) - 1);
    for (std::size_t tile = self_; tile < tiles_.size(); tile += peers_.size())
      reducer_.processor_->copy(in_store(tile), reducer_.buckets_.result.data + tiles_[tile].offset,
                                tiles_[tile].size);
    reducer_.processor_->wait();
    reducer_.transport_.publish(kFirstStoreSlot, buckets, stamp_of(attempt_));
  }

  std::byte* in_store(std::size_t tile) const {
    const std::size_t place = places_[tile];
    return reducer_.store_[place / reducer_.segment_bytes_].data + place % reducer_.segment_bytes_;
  }

  void make_room(std::size_t store_bytes) {
    const memory::Span whole = reducer_.sum_;
    for (auto& store = reducer_.store_; store.size() * reducer_.segment_bytes_ < store_bytes;) {
      const auto key = static_cast<memory::Key>(kFirstStoreKey + store.size());
      VICEROY_CHECK(key < kMeetingPointKey);
      store.push_back(reducer_.transport_.allocate(key, reducer_.segment_bytes_, whole.device));
    }
    const std::size_t bench_bytes = std::max<std::size_t>(peers_.size() - 1, 1) * reducer_.tile_bytes_;
    if (reducer_.scratch_.size < bench_bytes) {
      const std::size_t tiles = scratch_tiles(whole, reducer_.tile_bytes_);
      reducer_.scratch_ =
          reducer_.processor_->scratch(std::max(2 * bench_bytes, tiles * reducer_.tile_bytes_));
      reducer_.reader_->pin(reducer_.scratch_);
    }
    benches_.resize(reducer_.scratch_.size / bench_bytes);
    for (std::size_t index = 0; index < benches_.size(); ++index) {
      benches_[index].parts = reducer_.scratch_.data + index * bench_bytes;
      free_.push_back(&benches_[index]);
    }
  }

  void post(std::size_t peer, Bench* bench, memory::Read read) {
    read.id = ++serial_;
    read.owner = peers_[peer].address;
    read.stamp = stamp_of(attempt_);
    flights_.emplace(read.id, Flight{read, peer, bench});
    unposted_.push_back(std::move(read));
  }

  void read_own_tiles() {
    for (; next_own_ < tiles_.size() && !free_.empty(); next_own_ += peers_.size()) {
      const auto& [offset, size, bucket] = tiles_[next_own_];
      if (!reducer_.released_[bucket]) return;
      Bench* bench = free_.back();
      free_.pop_back();
      bench->tile = next_own_;
      for (std::size_t peer = 0; peer < peers_.size(); ++peer) {
        if (peer == self_) continue;
        post(peer, bench,
             {.slot = static_cast<memory::Slot>(kFirstSumSlot + bucket),
              .key = kSumKey,
              .offset = offset,
              .into = {bench->parts + bench->missing++ * reducer_.tile_bytes_, size, reducer_.sum_.device}});
      }
      if (bench->missing == 0) full_.push_back(bench);
    }
  }

  void read_others_tiles() {
    const std::size_t most =
        std::max<std::size_t>(32, 2 * scratch_tiles(reducer_.sum_, reducer_.tile_bytes_));
    for (; next_other_ < tiles_.size() && gathering_ < most; ++next_other_) {
      if (owner(next_other_) == self_) continue;
      const auto& [offset, size, bucket] = tiles_[next_other_];
      const std::size_t place = places_[next_other_];
      post(owner(next_other_), nullptr,
           {.slot = static_cast<memory::Slot>(kFirstStoreSlot + bucket),
            .key = static_cast<memory::Key>(kFirstStoreKey + place / reducer_.segment_bytes_),
            .offset = place % reducer_.segment_bytes_,
            .into = reducer_.buckets_.result.part(offset, size),
            .bypass_cache = bypass_cache_});
      ++gathering_;
    }
    for (memory::Read& read : unposted_) reducer_.reader_->post(std::move(read));
    unposted_.clear();
  }

  std::optional<Outcome> complete(const memory::Completion& completion) {
    Flight& flight = flights_.at(completion.id);
    if (completion.status == Status::kFailed && flight.tries++ < kTries) {
      unposted_.push_back(flight.read);
      return {};
    }
    if (completion.status != Status::kOk)
      return Outcome{attempt_, completion.status, peers_[flight.peer].replica};
    if (!flight.bench) {
      --gathering_;
      --tiles_left_;
    } else if (--flight.bench->missing == 0) {
      full_.push_back(flight.bench);
    }
    flights_.erase(completion.id);
    return {};
  }

  void add_up() {
    if (full_.empty()) return;
    const auto buckets = static_cast<memory::Slot>(left_in_bucket_.size());
    // As late as can be, since a healer may still want the last round's results.
    if (!std::exchange(store_taken_, true))
      reducer_.transport_.publish(kFirstStoreSlot, buckets, stamp_of(attempt_) - 1);
    for (const Bench* bench : full_) {
      const Tile& tile = tiles_[bench->tile];
      reducer_.processor_->sum({
          .dtype = dtype_,
          .size = tile.size,
          .first = reducer_.sum_.data + tile.offset,
          .parts = bench->parts,
          .stride = reducer_.tile_bytes_,
          .count = peers_.size() - 1,
          .out = reducer_.buckets_.result.data + tile.offset,
          .out_copy = in_store(bench->tile),
          .bypass_cache = bypass_cache_,
      });
    }
    reducer_.processor_->wait();
    for (Bench* bench : full_) {
      const std::size_t bucket = tiles_[bench->tile].bucket;
      if (--left_in_bucket_[bucket] == 0) {
        reducer_.transport_.publish(static_cast<memory::Slot>(kFirstStoreSlot + bucket), 1,
                                    stamp_of(attempt_));
      }
      --tiles_left_;
      free_.push_back(bench);
    }
    full_.clear();
  }

  Reducer& reducer_;
  const std::vector<Peer>& peers_;
  const std::uint64_t attempt_;
  const memory::Dtype dtype_;
  const std::string group_;
  const bool followed_;              // Healers may want the result.
  const std::size_t self_;           // Past the end for a replica that only reads the result.
  std::vector<std::size_t> places_;  // Of each tile in its owner's store.
  std::vector<std::size_t> left_in_bucket_;
  const std::vector<Tile> tiles_;
  const bool bypass_cache_ = tiles_.size() * reducer_.tile_bytes_ >= kLargerThanCache;
  std::size_t tiles_left_;
  std::size_t next_own_;
  std::size_t next_other_ = 0;
  std::size_t gathering_ = 0;
  bool store_taken_ = false;
  std::vector<Bench> benches_;
  std::vector<Bench*> free_;
  std::vector<Bench*> full_;
  std::map<std::uint64_t, Flight> flights_;
  std::vector<memory::Read> unposted_;
  std::uint64_t serial_ = 0;
  std::vector<std::array<char, Courier::kMaxMeetingPoint>> meeting_points_;
};

Reducer::Reducer(memory::Transport& transport, ReplicaId self, const Buckets& buckets, OnDone on_done)
    : transport_(transport),
      self_(self),
      buckets_(checked(buckets)),
      on_done_(std::move(on_done)),
      tile_bytes_(tile_bytes_for(buckets.result, transport)),
      segment_bytes_(round_up(buckets.result.size / kSegments + 1, tile_bytes_)),
      sum_(buckets.solo ? buckets.result
                        : transport.allocate(kSumKey, buckets.result.size, buckets.result.device)),
      processor_(memory::make_processor(sum_.device)),
      reader_(transport.reader()),
      released_(buckets.sizes.size()) {
  for (std::size_t bucket = 0, offset = 0; bucket < buckets.sizes.size(); ++bucket) {
    for (const std::size_t end = offset + buckets.sizes[bucket]; offset < end; offset += tiles_.back().size) {
      tiles_.push_back({offset, std::min(tile_bytes_, end - offset), bucket});
    }
  }
  if (buckets_.courier) {
    const memory::Span card = transport.allocate(kMeetingPointKey, Courier::kMaxMeetingPoint, memory::kHost);
    const std::string& text = buckets_.courier->meeting_point();
    std::memcpy(card.data, text.c_str(), text.size() + 1);
  }
  if (!buckets.solo) reader_->pin(buckets.result);
  thread_ = std::thread([this] { work(); });
}

Reducer::~Reducer() { close(); }

std::vector<Reducer::Tile> Reducer::tiles_of(const Plan& plan, const std::optional<Portion>& portion) const {
  if (portion) {
    std::vector<Tile> tiles(tiles_.begin(),
                            std::ranges::lower_bound(tiles_, portion->size, {}, &Tile::offset));
    tiles.back().size = portion->size - tiles.back().offset;
    return tiles;
  }
  const auto& fragments = buckets_.fragments;
  if (fragments.empty() || plan.final) return tiles_;
  const auto turn = fragments.begin() + static_cast<std::ptrdiff_t>((plan.round - 1) % fragments.size());
  const std::size_t first = std::reduce(fragments.begin(), turn);
  return {std::ranges::lower_bound(tiles_, first, {}, &Tile::bucket),
          std::ranges::lower_bound(tiles_, first + *turn, {}, &Tile::bucket)};
}

void Reducer::close() {
  {
    const std::lock_guard lock(mutex_);
    if (std::exchange(closed_, true)) return;
    plan_.reset();
  }
  reader_->wake();
  thread_.join();
  if (buckets_.courier) buckets_.courier->close();
  processor_->drain();
}

void Reducer::reopen() {
  const std::lock_guard lock(mutex_);
  ++openings_;
  released_.assign(released_.size(), false);
  if (published_ == 0) return;
  transport_.publish(kFirstSumSlot, static_cast<memory::Slot>(released_.size()),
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
      publish_sum(bucket);
    }
    reader_->wake();
  });
}

bool Reducer::all_released() {
  const std::lock_guard lock(mutex_);
  return std::find(released_.begin(), released_.end(), false) == released_.end();
}

void Reducer::publish_sum(std::size_t bucket) {
  if (!plan_ || !released_[bucket]) return;
  published_ = stamp_of(plan_->attempt);
  transport_.publish(static_cast<memory::Slot>(kFirstSumSlot + bucket), 1, published_);
}

void Reducer::run(std::optional<Plan> plan, std::optional<Portion> portion) {
  {
    const std::lock_guard lock(mutex_);
    if (closed_ || (plan ? plan->attempt : 0) == (plan_ ? plan_->attempt : 0)) return;
    plan_ = std::move(plan);
    portion_ = portion;
    for (std::size_t bucket = 0; bucket < released_.size(); ++bucket) publish_sum(bucket);
    if (!plan_ && !busy_) return;
  }
  reader_->wake();
}

void Reducer::wait_until_idle() {
  std::unique_lock lock(mutex_);
  idle_.wait(lock, [this] { return !busy_; });
}

void Reducer::work() try {
  for (std::uint64_t last = 0;;) {
    std::unique_lock lock(mutex_);
    if (closed_) return;
    const std::optional<Plan> plan = plan_;
    const std::optional<Portion> portion = portion_;
    busy_ = plan && plan->attempt != last;
    const bool idle = !busy_;
    lock.unlock();
    if (idle) {
      idle_.notify_all();
      reader_->poll(kNever);
      continue;
    }
    last = plan->attempt;
    Reduction reduction(*this, *plan, portion);
    const auto outcome = reduction.run();
    reader_->cancel();
    if (outcome) on_done_(*outcome);
  }
} catch (const std::exception& error) {
  {
    const std::lock_guard lock(mutex_);
    busy_ = false;
  }
  idle_.notify_all();
  on_done_({.error = error.what()});
}

}  // namespace viceroy::quorum
