// What a rank needs from its process: a clock, threads, and a link to the lighthouse. The simulation brings
// its own, and so runs the shipped classes on virtual time.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "net/link.h"
#include "protocol/events.h"

namespace viceroy::ft {

using Lock = std::unique_lock<std::mutex>;

class Condition {
 public:
  virtual ~Condition() = default;
  // It may return early. Nothing else may block while it holds a lock.
  virtual void wait_until(Lock& lock, Time deadline) = 0;
  virtual void notify_all() = 0;
};

// Its destructor waits for it to end.
class Thread {
 public:
  virtual ~Thread() = default;
};

// One link at a time, and the thread on which its handlers and timers run.
class Uplink {
 public:
  virtual ~Uplink() = default;
  // Closes any earlier link, whose handlers are not called again.
  virtual void connect(const std::string& address, net::Link::Handlers handlers) = 0;
  virtual void send(std::string_view frame) = 0;
  virtual void after(Duration delay, std::function<void()> task) = 0;
  // Waits for the running handler. No other starts afterwards.
  virtual void stop() = 0;
};

class Platform {
 public:
  virtual ~Platform() = default;
  virtual Time now() = 0;
  virtual std::unique_ptr<Condition> make_condition() = 0;
  virtual std::unique_ptr<Thread> start_thread(std::function<void()> body) = 0;
  virtual std::unique_ptr<Uplink> make_uplink(const net::Limits& limits) = 0;
  // Where that job's lighthouse has moved to, if it has.
  virtual std::optional<std::string> redirection(const std::string& job) = 0;
};

Platform& this_process();

// From now on, this process's ranks of that job look for their lighthouse there, leaving any that they have.
void redirect_members(const std::string& job, const std::string& address);

}  // namespace viceroy::ft
