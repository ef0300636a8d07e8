// Reads an agent's sockets on a thread of its own, in place of the loop's thread. A call between hosts passes
// through an agent four times, and waking a sleeping core for each would take most of its time. So while
// messages follow each other closely, this thread spins between them.
#pragma once

#include <atomic>
#include <thread>

#include "base/fd.h"
#include "net/loop.h"

namespace viceroy::host {

class Poller {
 public:
  // `poll` must poll the loop. It runs as a handler, whenever a socket is ready.
  Poller(net::Loop& loop, net::Task poll);
  ~Poller();  // Before the loop stops, and never from a handler.

 private:
  bool is_ready(int timeout_ms) const;
  void run(const net::Task& poll);

  net::Loop& loop_;
  const Fd wake_;
  net::Loop::Watch watch_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace viceroy::host
