// What procs say to one another, and the places where it waits.
#pragma once

#include <atomic>
#include <deque>
#include <unordered_set>

#include "actor/supervisor.h"
#include "net/segment.h"
#include "net/spin_policy.h"

namespace viceroy::actor {

using PortId = std::uint64_t;
using Procs = std::shared_ptr<const std::vector<ProcRef>>;

enum class Kind : std::uint8_t {
  // To an actor.
  spawn,
  call,
  stop,
  cancel,
  // To a port.
  value,
  error,
  // About an actor; the payload is a Cause.
  ended,      // To its owner and all who ever called it.
  refused,    // To the sender of a message that came too late.
  fast_slot,  // About the link itself; the payload is a FastSlot::Key.
  credit,     // The sender has taken `port` bytes from its mailbox.
  // From the runtime to a local actor, ahead of its messages.
  directive,
  orphaned,
  probe,  // A question from the agent to the root actor. `port` has its number.
};

struct Header {
  Kind kind = Kind::call;
  bool bulk = false;
  std::uint32_t rank = 0;
  MeshId actor = 0;   // The receiver, or the subject.
  MeshId sender = 0;  // The actor that is told if a one-way message cannot be delivered.
  PortId port = 0;
  std::string selector;  // Which endpoint, and the shape of the view that was called.
  VICEROY_FIELDS(kind, bulk, rank, actor, sender, port, selector)
};

inline constexpr MeshId kNoSender = UINT64_MAX;

// Flow control counts this overhead for each message, and a receiver returns credit in batches of this size.
inline constexpr std::size_t kMessageOverhead = 256;
inline constexpr std::size_t kCreditBatch = std::size_t{64} << 10;

// Whether a message counts against its sender's limit. Replies do not, since each was asked for.
inline bool is_counted(const Header& header) {
  return header.kind == Kind::call ||
         (header.kind <= Kind::error && header.kind >= Kind::value && header.actor == 0);
}

struct Payload {
  std::string_view bytes;
  net::SharedFd bulk;
  std::size_t size = 0;
};

// Another proc, or this one. Guarded by the node's mutex.
struct Peer {
  ProcRef ref;
  // Direct links, which only a proc on this host has. Messages leave by the first; there are two if both ends
  // connected at once.
  std::vector<std::shared_ptr<net::Link>> links;
  bool gone = false;
  // Bytes by mailbox, where 0 also stands for all channels: sent but not yet taken, and taken but not yet
  // credited.
  std::unordered_map<MeshId, std::size_t> unread;
  std::unordered_map<MeshId, std::size_t> owed;
  std::unordered_map<MeshId, MeshId> one_way;  // For each local actor, where it last sent a one-way message.
};

struct Message {
  Header header;
  std::shared_ptr<Peer> from;
  std::string bytes;
  std::shared_ptr<net::Segment> segment;
  net::Clock::time_point popped{};
};

// Wakes a thread, or an asyncio loop that watches its descriptor.
class Notifier : public std::enable_shared_from_this<Notifier> {
 public:
  Notifier();
  int fd() const { return fd_.get(); }
  void notify(std::uint64_t token);
  std::vector<std::uint64_t> take_tokens();

  // Waits until notified or until `also` is readable, reading the loop's sockets meanwhile if `loop` is
  // set, and the fast slot of `likely`. Also returns at the deadline and on a signal.
  void sleep(net::Loop* loop, net::Link* likely, int also, net::Clock::time_point deadline);
  void reset() { notified_ = false; }

 private:
  Fd fd_;
  std::atomic<bool> notified_ = false;
  std::atomic<bool> asleep_ = false;
  net::SpinPolicy spin_;
  std::mutex mutex_;
  std::vector<std::uint64_t> tokens_;
};

// How many times this process's ancestors have forked. A node has no threads after a fork, and its
// sockets are the parent's, so nothing from an earlier generation may be used.
unsigned generation();

// Something that a thread can wait for, guarded by the node's mutex. Each subclass defines what `want` means.
struct Waitable {
  struct Waiter {
    std::shared_ptr<Notifier> notifier;
    std::uint64_t token;  // 0 for a sleeping thread.
    std::size_t want;
  };

  virtual ~Waitable() = default;
  virtual bool ready(std::size_t want) const = 0;
  void notify();

  std::vector<Waiter> waiters;
  unsigned born = generation();
};

// An actor's mailbox, or a channel.
struct Queue : Waitable {
  static constexpr std::size_t kAny = 0;
  static constexpr std::size_t kUrgent = 1;
  bool ready(std::size_t want) const override {
    return !urgent.empty() || (want == kAny && !messages.empty());
  }

  std::uint64_t id = 0;
  std::deque<Message> messages;
  std::deque<Message> urgent;
  std::shared_ptr<Peer> owner;  // Absent until the actor is spawned.
  std::unordered_set<std::shared_ptr<Peer>> callers;
  bool draining = false;
};

// The replies to one cast, in order of arrival. `want` counts them.
struct Call : Waitable {
  bool ready(std::size_t want) const override { return aborted || replies.size() >= want; }

  PortId port = 0;
  MeshId actor = 0;
  Procs procs;
  std::uint32_t first_rank = 0;
  bool settle = false;  // A member's end counts as its reply, and does not abort the call.
  std::vector<Message> replies;
  std::vector<bool> answered;
  std::optional<Message> aborted;  // Of kind `ended` or `cancel`.
  net::Loop::Timer deadline{};
};

}  // namespace viceroy::actor
