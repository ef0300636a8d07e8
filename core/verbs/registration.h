// Memory that cards can reach.
#pragma once

#include <mutex>

#include "verbs/queues.h"

namespace viceroy::verbs {

// It is registered with each card when that card first needs it. Safe to use from any thread.
class Registration {
 public:
  enum class Kind : std::uint8_t { kNone, kHost, kDmaBuf, kPeerMemory };

  // `device` is a GPU's ordinal, or negative for the host. `rights` are those of peers.
  Registration(void* data, std::size_t size, int device, unsigned rights)
      : data_(static_cast<std::byte*>(data)), size_(size), device_(device), rights_(rights) {}
  Registration(const Registration&) = delete;
  ~Registration();

  // Whether all these cards have it. Each is asked once, so the answer never changes.
  bool reaches(CardSet cards);
  // For a card that has it.
  Place local(std::size_t card, const void* at) const;
  Place remote(std::size_t card, const void* at) const;
  bool contains(const void* data, std::size_t size) const;
  Kind kind();
  std::string refusal();

 private:
  Mr* register_with(const Card& card);

  std::byte* const data_;
  const std::size_t size_;
  const int device_;
  const unsigned rights_;
  std::mutex mutex_;
  std::array<Mr*, kMostCards> regions_{};
  CardSet asked_ = 0;
  Kind kind_ = Kind::kNone;
  std::string refusal_;
};

// The registration cache. To register is slow, but a registration outlives an unmapping and then points at
// the old pages. So the cache holds only memory that is vouched for: it stays mapped while the token lives.
std::shared_ptr<void> keep_registered(void* data, std::size_t size, int device);
std::shared_ptr<Registration> find_cached(const void* data, std::size_t size);

// A card's atomics exclude one another, but not the processor's. So where peers use the first card's, so does
// the owner, through a connection to itself. That is tried once, and may not work.
bool can_loop_back();
std::uint64_t loop_back(Order atomic);

}  // namespace viceroy::verbs
