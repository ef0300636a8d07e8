// One-sided memory as training sees it; routing/endpoint.h adds writes. An owner registers regions; peers
// read them, and never write. Reads may be slow, fail or be cancelled, and no peer's pointer is ever visible
// above this interface.
//
// An owner also has numbered slots, each holding a version that only rises. An even version says that some
// bytes are ready; the owner publishes a higher, odd one before it changes them. A read names a slot and a
// version. It waits for that version, and counts only if the slot still holds it when the bytes have been
// copied. It writes nothing unless the slot has held that very version.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "memory/span.h"

namespace viceroy::net {
class TlsContext;
}

namespace viceroy::memory {

using Key = std::uint32_t;
using Slot = std::uint32_t;
using Version = std::uint64_t;
using Clock = std::chrono::steady_clock;

inline constexpr Key kKeys = 1 << 16;
inline constexpr Slot kSlots = 1 << 16;

// How bytes travel. The staged paths copy twice, with the help of a thread of the owner's.
enum class Path : std::uint8_t { kShared, kSharedStaged, kGpuIpc, kVerbs, kVerbsStaged, kTcp };
inline constexpr const char* kPathNames[] = {"shared", "shared-staged", "gpu-ipc",
                                             "verbs",  "verbs-staged",  "tcp"};

// What this process has read and written so far.
std::uint64_t bytes_moved(Path path);

struct Read {
  enum class Kind : std::uint8_t {
    kCopy,      // Fills `into`.
    kChecksum,  // Has the owner sum the `into.size` bytes. Nothing is written.
    kVersion,   // Waits for any even version from `version` on, and reports it.
  };
  std::uint64_t id = 0;  // The caller's own.
  std::string owner;
  Slot slot = 0;
  Version version = 0;
  Kind kind = Kind::kCopy;
  Key key = 0;
  std::uint64_t offset = 0;
  Span into;
  bool bypass_cache = false;  // A hint: `into` will have left the cache before it is next used.
  // Unless it is zero, the read fails once the path to a remote owner has carried nothing for this long. A
  // slow path, or an owner whose version is late, does not count.
  Clock::duration timeout{};
  // A reader may remember where a key's memory lies for as long as this stays the same.
  std::uint64_t generation = 0;
};

struct Completion {
  enum class Status : std::uint8_t {
    kOk,
    kStale,   // The owner has moved past the version.
    kFailed,  // The owner is gone or out of reach, or has no such bytes.
  };
  std::uint64_t id = 0;
  Status status = Status::kOk;  // Unless it is kOk, `into` holds garbage.
  std::uint64_t value = 0;      // The checksum, the version, or what an atomic found.
  Path path = Path::kShared;
  std::string cause;             // If it failed.
  bool timed_out = false;        // If so, a retry would probably wait as long again.
  Clock::duration round_trip{};  // To the owner when the path is idle, if that is known.
};

inline constexpr const char* kOutOfReach = "its owner has gone, or is out of reach: ";  // The cause follows.

// A queue of reads, driven by one thread. The caller bounds how many are outstanding.
class Reader {
 public:
  virtual ~Reader() = default;
  virtual void post(Read read) = 0;
  // Returns at the first completions, at a `wake`, or at the deadline. An idle reader should be polled too:
  // that is when it lets go of dead owners' memory.
  virtual std::vector<Completion> poll(Clock::time_point deadline) = 0;
  // Drops all outstanding reads. None completes or touches memory afterwards.
  virtual void cancel() = 0;
  // Promises that memory which reads will fill stays mapped while the reader lives, so that a card can keep
  // it registered. Memory that was allocated or exposed needs no such promise.
  virtual void pin(Span /*span*/) {}
  // From any thread.
  virtual void wake() = 0;
};

// Safe to use from any thread. A key has one region at a time.
class Transport {
 public:
  virtual ~Transport() = default;
  // No other transport has had this address, or will.
  virtual const std::string& address() const = 0;
  // Memory of the kind that peers read fastest. It lives as long as the transport, unless it is
  // retracted.
  virtual Span allocate(Key key, std::size_t size, int device) = 0;
  // The same on the host, for a large span of which few pages will be written.
  virtual Span allocate_sparse(Key key, std::size_t size) { return allocate(key, size, kHost); }
  // The caller's own memory, which must stay valid until `close`.
  virtual void expose(Key key, Span span) = 0;
  // Frees the key. The caller must first withdraw any version that covers its bytes, and later reads need
  // another `generation`. Allocated memory loses its contents, and stays valid while the result is held.
  // Exposed memory must stay valid until nothing else shares the result.
  virtual std::shared_ptr<const void> retract(Key key) = 0;
  // Raises `count` slots to `version`. A slot that is higher already stays so.
  virtual void publish(Slot first, Slot count, Version version) = 0;
  virtual std::unique_ptr<Reader> reader() = 0;
  // The size of read into host memory that is fastest. By default it is one that stays in the cache.
  virtual std::size_t best_read_bytes() const { return 128 << 10; }
  // How many threads carry the large reads of one reader.
  virtual std::size_t parallel_reads() const { return 1; }
  // No read succeeds afterwards, unless all its bytes had already been sent.
  virtual void close() = 0;
};

// Why bytes take a slower path than they might.
enum class PathFallback : std::uint8_t { kNoCard, kNoVerbs, kProcess, kGpu, kUnregistered };

struct Options {
  // A reader takes the first of these that both sides allow and that works.
  bool shared = true;  // Between one user's processes on one host.
  bool verbs = true;   // It needs `host`: connections are set up over TCP.
  bool tcp = true;
  bool direct = true;  // False takes the staged paths even where the others would work.

  std::string host;  // The numeric address to listen on and to publish, if any. Ports are chosen.
  std::shared_ptr<const net::TlsContext>
      tls;             // Null admits anyone who has the address, and encrypts nothing.
  bool plain = false;  // With `tls`, and if both sides say so: admit by a one-time token, and do not encrypt.
  unsigned streams =
      0;  // TCP connections to each peer, each with a thread at both ends. Zero goes by the cores.

  // Called from any thread. By default each kind is printed once, except for the lack of a card.
  std::function<void(PathFallback, const std::string& text)> on_fallback;

  // Allows just one path, by its name, or all with "auto". Throws std::invalid_argument.
  Options& force(const std::string& name);
};

}  // namespace viceroy::memory
