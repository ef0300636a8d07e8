// The reader's side of one way to reach owners.
#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <span>

#include "base/fd.h"
#include "memory/operation.h"

namespace viceroy::memory {

using Chosen = std::function<bool(std::uint64_t id)>;

inline Fd make_eventfd() { return Fd::checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"); }

// For poll().
inline int milliseconds_until(Clock::time_point deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
  return static_cast<int>(std::clamp<std::int64_t>(left, 0, 1 << 30));
}

// For one thread at a time. No call waits for a peer. An operation's `owner` is the address of one listener.
class Route {
 public:
  virtual ~Route() = default;
  virtual void post(Operation operation) = 0;
  // Does what can be done now.
  virtual void advance(std::vector<Completion>& done) = 0;
  // Adds what to sleep on. True if it has work already.
  virtual bool watch(std::vector<pollfd>& fds) = 0;
  // Is given those back, with their events.
  virtual void notice(std::span<const pollfd> fds) = 0;
  // The chosen operations will not complete or touch local memory. They may still change a peer's.
  virtual void forget(const Chosen& chosen) = 0;
};

}  // namespace viceroy::memory
