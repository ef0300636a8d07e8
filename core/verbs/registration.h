// Memory that cards can reach.
#pragma once

#include <algorithm>
#include <mutex>

#include "verbs/queues.h"
#include "verbs/settings.h"

namespace viceroy::verbs {

// Relaxed ordering lets a card's accesses to memory pass each other on the PCI bus. Without it some
// processors, AMD's among them, reach only part of a card's speed.
enum class Ordering : std::uint8_t { kRelaxed, kStrict };

// How a span that is larger than a card's limit is registered. Each piece runs kMostBytes into the next, so
// an Order lies wholly in the piece in which it starts.
struct Pieces {
  Pieces(std::size_t size, std::size_t limit);

  std::size_t count() const { return (size + stride - 1) / stride; }
  std::size_t length(std::size_t piece) const { return std::min(stride + kMostBytes, size - piece * stride); }

  std::size_t size;
  std::size_t stride;
};

// It is registered with each card when that card first needs it. Safe to use from any thread.
class Registration {
 public:
  enum class Kind : std::uint8_t { kNone, kHost, kDmaBuf, kPeerMemory };

  // `device` is a GPU's ordinal, or negative for the host. `rights` are those of peers. Memory that peers may
  // change is always strictly ordered, since programs keep flags in it.
  Registration(void* data, std::size_t size, int device, unsigned rights,
               Ordering ordering = Ordering::kRelaxed);
  Registration(const Registration&) = delete;
  ~Registration();

  // Whether all these cards have it. Each is asked once, so the answer never changes.
  bool reaches(CardSet cards);
  // For a card that has it, and for up to kMostBytes from `at` on.
  Place local(std::size_t card, const void* at) const;
  Place remote(std::size_t card, const void* at) const;
  // Once a card has it.
  const Pieces& pieces() const { return pieces_; }
  bool contains(const void* data, std::size_t size) const;
  Kind kind();
  std::string refusal();

 private:
  std::vector<Mr*> register_with(const Card& card);
  std::string gpu_refusal(const Card& card) const;
  Mr* register_piece(const Card& card, Kind kind, std::byte* start, std::size_t length) const;
  const Mr& region_at(std::size_t card, const void* at) const;

  std::byte* const data_;
  const std::size_t size_;
  const int device_;
  const unsigned rights_;
  const Ordering ordering_;
  std::mutex mutex_;
  Pieces pieces_;
  std::array<std::vector<Mr*>, kMostCards> regions_;  // Empty for a card that does not have it.
  CardSet asked_ = 0;
  Kind kind_ = Kind::kNone;
  std::string refusal_;
};

// Whether the kernel with this configuration lets a card reach an AMD GPU's memory through a dma-buf. If not,
// the registration still succeeds, but the driver moves the memory to the host. Nothing if the text is empty.
std::optional<bool> has_peer_dmabuf(std::string_view kernel_configuration);
// The ways to register GPU memory, in the order in which they are tried.
std::vector<Registration::Kind> gpu_memory_kinds(bool amd, const Settings& site,
                                                 std::optional<bool> peer_dmabuf);

// The registration cache. To register is slow, but a registration outlives an unmapping and then points at
// the old pages. So the cache holds only memory that the caller promises to keep mapped while it holds the
// result of `keep_registered`.
std::shared_ptr<void> keep_registered(void* data, std::size_t size, int device);
std::shared_ptr<Registration> find_cached(const void* data, std::size_t size);

// A card's atomics are not atomic against the processor's. So where peers do atomics through the first card,
// the owner does too, over a connection from that card to itself. `can_loop_back` tests that once.
bool can_loop_back();
std::uint64_t loop_back(Order atomic);

}  // namespace viceroy::verbs
