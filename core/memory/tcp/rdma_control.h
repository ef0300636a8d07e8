// The requests that the TCP transport carries for the RDMA transport, which has no connections of its own
// until the two sides have exchanged their cards' addresses.
#pragma once

#include "memory/registry.h"
#include "verbs/queues.h"

namespace viceroy::memory::tcp {

// The bytes of kOffer, from the owner, and then of kAccept, from the reader.
struct ConnectionInfo {
  std::uint64_t versions = 0;  // Their address.
  std::array<std::uint32_t, verbs::kMostCards> version_keys{};
  std::array<verbs::Address, verbs::kMostCards> ends{};
  verbs::CardSet rails = 0;
  std::array<char, 188> trouble{};  // If there are none.
};

// The bytes of kLocate, whose operand is the rails that work, and whose `expected` asks for staging.
struct Location {
  std::uint64_t address = 0;
  std::uint64_t size = 0;
  std::array<std::uint32_t, verbs::kMostCards> keys{};
  verbs::CardSet rails = 0;   // With none, the region's bytes go over TCP.
  std::uint8_t staged = 0;    // The address and keys are those of the service's bounce buffers.
  std::uint8_t exported = 0;  // They are good only under this version.
  std::uint8_t writable = 0;
  std::uint8_t atomics = 0;  // Through the first rail.
};
static_assert(std::has_unique_object_representations_v<ConnectionInfo> &&
              std::has_unique_object_representations_v<Location>);

// Answers one reader's requests on the owner's side. The arguments come from that reader, and may be wrong.
class RdmaService {
 public:
  virtual ~RdmaService() = default;

  virtual ConnectionInfo offer() = 0;
  virtual bool accept(const ConnectionInfo& info) = 0;
  virtual Location locate(const Region& region, const Request& request) = 0;
  virtual Registry::Grant stage(const Request& request, Processors& processors) = 0;
};

}  // namespace viceroy::memory::tcp
