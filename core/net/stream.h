// Bulk bytes over TCP, moved between the socket and the caller's own memory. No call blocks.
#pragma once

#include <sys/uio.h>

#include <chrono>
#include <span>

#include "base/fd.h"

namespace viceroy::net {

// The connection has ended, or is of no more use.
struct Broken : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// For one thread at a time. Calls throw Broken.
class Stream {
 public:
  // The socket may still be connecting. It breaks when the peer's kernel is silent for half a minute.
  explicit Stream(Fd socket);
  virtual ~Stream() = default;

  // Copies as much as it can now, and says how much. `more` promises that another call follows.
  virtual std::size_t send(std::span<const iovec> parts, bool more);
  // Call it until it returns zero before polling: TLS may hold bytes that the socket no longer shows.
  virtual std::size_t receive(std::span<const iovec> parts);

  // If so, call `send`, even with no parts, when the socket is writable.
  bool blocked() const { return blocked_; }
  // The shortest round trip that the kernel has seen, or zero if it does not say.
  std::chrono::microseconds round_trip() const;
  int fd() const { return socket_.get(); }

 private:
  Fd socket_;
  bool blocked_ = false;
};

// Takes `count` bytes off the front.
void advance(std::span<iovec>& parts, std::size_t count);

}  // namespace viceroy::net
