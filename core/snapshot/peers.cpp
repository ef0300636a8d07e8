#include "snapshot/peers.h"

#include <algorithm>

namespace viceroy::snapshot {
namespace {

using namespace std::chrono_literals;

// Each of these keys has the slot of the same number.
constexpr memory::Key kMessageKey = 0;
constexpr memory::Key kResultKey = 1;
constexpr memory::Key kOfferKey = 2;
// The rotation keeps a buffer unchanged while peers read it, so one version serves all buffers for ever.
constexpr memory::Slot kBufferSlot = 3;
constexpr memory::Key kFirstBufferKey = 8;

constexpr std::size_t kMessageBytes = 512;
constexpr std::size_t kMessageLanes = 64;
constexpr int kTries = 4;
constexpr Duration kRetryAfter = 250ms;
constexpr Duration kPathTimeout = 15s;

constexpr memory::Version version_of(std::uint64_t number) { return 2 * (number + 1); }

memory::Read read_box(memory::Key key, std::uint64_t number, void* into, std::size_t size) {
  return {
      .slot = key, .version = version_of(number), .key = key, .into = {static_cast<std::byte*>(into), size}};
}

std::string contents_of(std::string_view box) { return wire::get<std::string>(box); }

}  // namespace

void Reads::run(std::size_t count, std::size_t lanes,
                const std::function<Wanted(std::size_t index, std::size_t lane)>& make,
                const std::function<void(std::size_t index, std::size_t lane)>& done) try {
  struct Lane {
    std::size_t index = 0;
    Wanted wanted;
    int tries = 0;
    std::optional<ft::Time> retry;
  };
  std::vector<Lane> all(std::min(count, lanes));
  std::size_t next = 0;
  const auto post = [&](std::size_t lane) {
    memory::Read read = all[lane].wanted.read;
    read.id = lane;
    read.owner = addresses_[all[lane].wanted.owner];
    read.timeout = kPathTimeout;
    all[lane].retry.reset();
    reader_->post(std::move(read));
  };
  const auto start = [&](std::size_t lane) {
    all[lane] = {next, make(next, lane)};
    ++next;
    post(lane);
  };
  for (std::size_t lane = 0; lane < all.size(); ++lane) start(lane);
  for (std::size_t left = count; left > 0;) {
    if (closed_) throw Interrupted("this rank has stopped taking snapshots");
    for (const memory::Completion& completion : reader_->poll(platform_.now() + kRetryAfter)) {
      Lane& lane = all[completion.id];
      if (completion.status == memory::Completion::Status::kOk) {
        done(lane.index, completion.id);
        --left;
        if (next < count) start(completion.id);
        continue;
      }
      const std::string owner = "rank " + std::to_string(lane.wanted.owner);
      if (completion.status == memory::Completion::Status::kStale)
        throw Interrupted(owner + " has stopped taking snapshots");
      if (++lane.tries == kTries) throw Interrupted(owner + " cannot be read: " + completion.cause);
      lane.retry = platform_.now() + kRetryAfter;
    }
    for (std::size_t lane = 0; lane < all.size(); ++lane) {
      if (all[lane].retry && *all[lane].retry <= platform_.now()) post(lane);
    }
  }
} catch (...) {
  reader_->cancel();  // The caller is about to free the memory that the reads would fill.
  throw;
}

void Reads::close() {
  closed_ = true;
  reader_->wake();
}

Peers::Peers(ft::Platform& platform, std::unique_ptr<memory::Transport> transport,
             std::vector<std::string> addresses, Rank rank)
    : platform_(platform), transport_(std::move(transport)), addresses_(std::move(addresses)), rank_(rank) {
  if (!transport_) return;
  reads_ = make_reads();
  message_ = transport_->allocate(kMessageKey, kMessageBytes, memory::kHost);
  // A choice may name half of the ranks as rebuilt.
  result_ = transport_->allocate(kResultKey, kMessageBytes + addresses_.size() * sizeof(Rank), memory::kHost);
  offer_ = transport_->allocate(kOfferKey, sizeof(Offer), memory::kHost);
  transport_->publish(kBufferSlot, 1, version_of(0));
}

void Peers::close() {
  if (!transport_) return;
  reads_->close();
  transport_->close();
}

void Peers::publish(memory::Key key, memory::Span box, std::uint64_t number, std::string_view bytes) {
  VICEROY_CHECK(bytes.size() <= box.size);
  transport_->publish(key, 1, version_of(number) - 1);
  std::memcpy(box.data, bytes.data(), bytes.size());
  transport_->publish(key, 1, version_of(number));
}

// One box each way is enough. A rank writes its next message only after it has read the result, and rank 0
// writes the next result only after it has read every next message.
std::string Peers::exchange(const std::string& own,
                            const std::function<std::string(const std::vector<std::string>&)>& combine) {
  if (!transport_) return combine({own});
  const std::uint64_t number = ++exchanges_;
  if (rank_ > 0) {
    publish(kMessageKey, message_, number, wire::encode(own));
    std::string box(result_.size, 0);
    const auto make = [&](std::size_t, std::size_t) {
      return Reads::Wanted{0, read_box(kResultKey, number, box.data(), box.size())};
    };
    reads_->run(1, 1, make, [](std::size_t, std::size_t) {});
    return contents_of(box);
  }
  std::vector<std::string> messages(addresses_.size(), std::string(kMessageBytes, 0));
  messages[0] = own;
  const auto make = [&](std::size_t index, std::size_t) {
    return Reads::Wanted{static_cast<Rank>(index + 1),
                         read_box(kMessageKey, number, messages[index + 1].data(), kMessageBytes)};
  };
  reads_->run(messages.size() - 1, kMessageLanes, make, [&](std::size_t index, std::size_t) {
    messages[index + 1] = contents_of(messages[index + 1]);
  });
  std::string result = combine(messages);
  publish(kResultKey, result_, number, wire::encode(result));
  return result;
}

bool Peers::all(bool own) {
  return agree(std::uint8_t{own},
               [](const std::vector<std::uint8_t>& each) { return std::ranges::count(each, 0) == 0; });
}

Place Peers::expose(std::size_t number, memory::Span buffer, std::size_t size) {
  const auto key = static_cast<memory::Key>(kFirstBufferKey + number);
  if (const std::size_t before = std::exchange(exposed_[number], buffer.size); before != buffer.size) {
    if (before > 0) transport_->retract(key);
    transport_->expose(key, buffer);
  }
  return {key, buffer.size, size};
}

std::uint64_t Peers::offer(const Offer& offer) {
  publish(kOfferKey, offer_, ++offers_, {reinterpret_cast<const char*>(&offer), sizeof offer});
  return offers_;
}

std::vector<Offer> Peers::read_offers(Reads& reads, const std::vector<Rank>& ranks,
                                      std::uint64_t number) const {
  std::vector<Offer> offers(ranks.size());
  const auto own = static_cast<std::size_t>(std::ranges::find(ranks, rank_) - ranks.begin());
  std::memcpy(&offers[own], offer_.data, sizeof(Offer));
  const auto make = [&](std::size_t index, std::size_t) {
    index += index >= own;
    return Reads::Wanted{ranks[index], read_box(kOfferKey, number, &offers[index], sizeof(Offer))};
  };
  reads.run(ranks.size() - 1, kMessageLanes, make, [](std::size_t, std::size_t) {});
  return offers;
}

memory::Read Peers::read_of(const Place& place, std::size_t offset, memory::Span into) {
  return {.slot = kBufferSlot,
          .version = version_of(0),
          .key = place.key,
          .offset = offset,
          .into = into,
          .generation = place.generation};
}

}  // namespace viceroy::snapshot
