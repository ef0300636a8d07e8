// All that one process can ask of another's memory. A Read is the part of it that training may use.
#pragma once

#include <algorithm>
#include <type_traits>

#include "memory/transport.h"

namespace viceroy::memory {

enum class Verb : std::uint8_t {
  kCopy,  // These three are Read's kinds, and wait for their version.
  kChecksum,
  kVersion,
  kWrite,     // These four work only on exported regions.
  kFetchAdd,  // The atomics take eight aligned bytes, and report the old value.
  kCompareSwap,
  kWithdraw,
  kLocate,  // The rest are used only between a route and its listener.
  kOffer,
  kAccept,
  kStage,     // Copies from the region to a bounce buffer.
  kUnstage,   // And back.
  kUnmapped,  // A reader on the host no longer maps the GPU memory that it located.
};

constexpr bool is_atomic(Verb verb) { return verb == Verb::kFetchAdd || verb == Verb::kCompareSwap; }
constexpr bool changes(Verb verb) {
  return verb == Verb::kWrite || verb == Verb::kUnstage || is_atomic(verb);
}

// A bounce buffer is host memory that both sides can reach, through which a staged path passes a piece at a
// time.
inline constexpr std::size_t kBounceBuffers = 8;
inline constexpr std::size_t kBounceBufferBytes = 256 << 10;

// An operation as its owner is sent it.
struct Request {
  std::uint64_t serial = 0;
  Version version = 0;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  std::uint64_t operand = 0;
  std::uint64_t expected = 0;
  std::uint64_t reach = 0;
  Key key = 0;
  std::uint16_t slot = 0;
  Verb verb{};
  std::uint8_t bounce_buffer = 0;
};
static_assert(kSlots <= 1 << 16 && std::has_unique_object_representations_v<Request>);

struct Operation {
  std::uint64_t id = 0;  // The caller's own.
  std::string owner;
  Slot slot = 0;
  Version version = 0;
  Verb verb = Verb::kCopy;
  Key key = 0;
  std::uint64_t offset = 0;
  Span local;                 // Its size is the operation's.
  std::uint64_t operand = 0;  // What an atomic adds, or swaps in.
  std::uint64_t expected = 0;
  std::uint8_t bounce_buffer = 0;
  std::shared_ptr<const net::TlsContext> tls;  // The owner's credentials, if they are not the reader's own.
  // In a part of an operation, where the whole ends. If that is out of bounds, no part touches memory.
  std::uint64_t reach = 0;
  bool bypass_cache = false;
  Clock::duration timeout{};
  std::uint64_t generation = 0;

  bool fits(std::uint64_t size) const {
    return offset <= size && local.size <= size - offset && reach <= size;
  }

  Request request(std::uint64_t serial) const {
    const auto narrow = static_cast<std::uint16_t>(slot);
    return {serial, version, offset, local.size, operand, expected, reach, key, narrow, verb, bounce_buffer};
  }

  Operation part(std::size_t start, std::size_t size) const {
    Operation some = *this;
    some.reach = std::max(reach, offset + std::min<std::uint64_t>(local.size, UINT64_MAX - offset));
    some.offset += start;
    some.local = local.part(start, size);
    return some;
  }
};

inline constexpr const char* kRefused = "its owner has no such bytes, or does not allow that";

// Makes the operation's Completion, and adds its bytes to `bytes_moved`.
Completion completed(const Operation& operation, Path path, Completion::Status status,
                     std::uint64_t value = 0, const std::string& cause = kRefused);

}  // namespace viceroy::memory
