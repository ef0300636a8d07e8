// Starts procs: from a warm fork server where one can serve, and otherwise as fresh interpreters.
// Either way the new process is this one's child. Used only by the loop's handlers.
#pragma once

#include <deque>
#include <list>

#include "host/protocol.h"

namespace viceroy::host {

class ProcStarter {
 public:
  // With the new process and the agent's end of its socket, or else with the reason for having none.
  using Started = std::function<void(pid_t pid, Fd socket, const std::string& error)>;

  ProcStarter(net::Loop& loop, Strings command, Strings path);

  // Fills in the host's defaults. With `preload_if_warm`, it drops the preloads unless their server is ready.
  Launch complete(Launch launch);
  // Takes a completed launch. `started` may run before this returns.
  void start(const std::shared_ptr<const Launch>& launch, Started started);
  void warm(const Launch& launch) { server_for(launch); }

  void reaped(pid_t pid);
  void kill_servers();

 private:
  struct Request {
    std::shared_ptr<const Launch> launch;
    Started started;
    Fd socket;
    int attempts = 0;
  };
  struct Server {
    enum class State { importing, ready, unfit };
    std::string key;
    Strings env;
    Strings read;  // The variables that its imports have read.
    State state = State::importing;
    pid_t pid = 0;
    std::shared_ptr<net::Link> link;
    std::deque<Request> waiting;
    std::deque<Request> sent;
  };

  Server& server_for(const Launch& launch);
  void submit(Request request);
  void feed(Server& server);
  void on_frame(Server& server, std::string_view frame);
  void retire(Server& server);
  static void start_fresh(const Request& request);

  net::Loop& loop_;
  Strings command_;
  Strings path_;
  bool can_fork_;
  std::list<Server> servers_;  // Most recently used first.
};

}  // namespace viceroy::host
