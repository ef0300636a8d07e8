// What the two sides of the TCP transport agree on.
//
// An address is `tcp://host:port/id`. A reader connects, says Hello, and sends Requests. The owner holds a
// read until its version is there, so Replies come in any order: a read's bytes in pieces, and then its
// final status. A write is sent in pieces, each a Request with its bytes behind it, and each gets a final
// status. Serial zero withdraws all earlier reads, some of which may still be answered. With the verb
// kVersion it is a ping instead, whose answer is a piece for nobody.
//
// To go without encryption, a reader asks for a Token over TLS, and shows it on a second connection.
#pragma once

#include <array>
#include <type_traits>

#include "memory/registry.h"
#include "memory/route.h"
#include "net/stream.h"

namespace viceroy::memory::tcp {

// All zero stands for none.
using Token = std::array<std::uint64_t, 2>;

struct Hello {
  // The first byte is not that of a TLS handshake, and the last is the protocol's revision.
  std::array<char, 7> magic{'v', 'i', 'c', 'e', 'r', 'o', 3};
  // The owner answers with a Token. If it is all zero this connection is used, or else the reader redials.
  std::uint8_t wants_token = 0;
  std::uint64_t owner = 0;  // The id in the address. Ports are reused.
  Token token{};
};

struct Reply {
  std::uint64_t serial = 0;
  std::uint64_t value = 0;
  std::uint32_t size = 0;  // Of the piece that follows. Zero makes this the final status.
  Completion::Status status{};
  std::array<std::uint8_t, 3> unused{};
};

static_assert(std::has_unique_object_representations_v<Hello> &&
              std::has_unique_object_representations_v<Reply>);

constexpr bool brings_bytes(Verb verb) { return verb == Verb::kWrite || verb == Verb::kAccept; }
constexpr bool fetches_bytes(Verb verb) {
  return verb == Verb::kCopy || verb == Verb::kLocate || verb == Verb::kOffer;
}

// One connection's turn, and the largest piece.
inline constexpr std::size_t kBatchBytes = 1 << 20;
// More than a jumbo frame, so that a path which drops only large packets drops it.
inline constexpr std::size_t kPingBytes = 10 << 10;
// A connection with more unanswered requests than this is dropped.
inline constexpr std::size_t kMostRequests = 1 << 16;
// If more connections than this await admission, the oldest is dropped. As many tokens are remembered.
inline constexpr std::size_t kMostPendingConnections = 128;

// Moves the front of `bytes` into `message`, if all of it is there.
template <class Message>
bool take(std::string_view& bytes, Message& message) {
  if (bytes.size() < sizeof message) return false;
  bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(&message), sizeof message));
  return true;
}

class TcpRoute : public Route {
 public:
  // Closes the connection. Its operations are dropped, with no completion.
  virtual void hang_up(const std::string& listener) = 0;
  // Called inside `advance` when a connection has broken, before its operations fail. The next dials again.
  std::function<void(const std::string& listener, const std::string& cause, bool timed_out)> on_broken;
};

class RdmaService;
using MakeRdmaService = std::unique_ptr<RdmaService> (*)(Registry& registry, const Options& options);

std::unique_ptr<Listener> make_listener(Registry& registry, const Options& options,
                                        MakeRdmaService make_rdma_service);
std::unique_ptr<TcpRoute> make_route(const Options& options);

}  // namespace viceroy::memory::tcp
