// The requests that the TCP transport carries for the RDMA transport, which has no connections of its own
// until the two sides have exchanged their cards' addresses.
#pragma once

#include <bit>

#include "memory/registry.h"
#include "verbs/queues.h"

namespace viceroy::memory::tcp {

// The bytes of kOffer, from the owner. kAccept brings the reader's `rails` and `ends`, which replace whatever
// connections the owner had on those rails.
struct ConnectionInfo {
  std::uint64_t versions = 0;  // The address of the owner's version slots.
  std::array<std::uint32_t, verbs::kMostCards> version_keys{};
  std::array<verbs::Address, verbs::kMostCards> ends{};
  std::uint32_t positions = 0;  // How many cards it has, with those whose link is down.
  verbs::CardSet rails = 0;     // Those that can be connected.
  verbs::CardSet connecting = 0;
  verbs::CardSet connected = 0;
  std::array<char, 184> trouble{};  // Why a rail last failed to connect.
};

// The bytes of kLocate, whose operand is the rails that work, and whose `expected` asks for staging.
struct Location {
  std::uint64_t address = 0;
  std::uint64_t size = 0;
  std::uint64_t stride = 0;              // Between the pieces in which it is registered.
  std::array<std::uint32_t, 64> keys{};  // For each piece, one for each rail.
  verbs::CardSet rails = 0;              // With none, the region's bytes go over TCP.
  std::uint8_t staged = 0;               // The address and keys are those of the service's bounce buffers.
  std::uint8_t exported = 0;             // They are good only under this version.
  std::uint8_t writable = 0;
  std::uint8_t atomics = 0;  // Through the first rail.

  std::size_t key_index(int rail, std::uint64_t offset) const {
    return offset / std::max<std::uint64_t>(stride, 1) * std::popcount(rails) +
           std::popcount(rails & ((1U << rail) - 1));
  }
};
static_assert(std::has_unique_object_representations_v<ConnectionInfo> &&
              std::has_unique_object_representations_v<Location>);

// Answers one reader's requests on the owner's side. The arguments come from that reader, and may be wrong.
class RdmaService {
 public:
  virtual ~RdmaService() = default;

  virtual ConnectionInfo offer() = 0;
  // Starts to connect, and says whether it could on any rail.
  virtual bool accept(const ConnectionInfo& info) = 0;
  virtual Location locate(const Region& region, const Request& request) = 0;
  virtual Registry::Grant stage(const Request& request, Processors& processors) = 0;
};

}  // namespace viceroy::memory::tcp
