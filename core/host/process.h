// How the agent starts processes, and what a fork server or a new proc does at its start.
#pragma once

#include <sys/types.h>

#include <csignal>

#include "host/protocol.h"

namespace viceroy::host {

inline constexpr int kInheritedFd = 3;

// Runs `launch.command` with `role` as its last argument and `socket` as descriptor 3, in a session
// of its own, where a terminal's Ctrl-C does not reach it. Throws std::system_error.
pid_t execute(const Launch& launch, const std::string& role, int socket, const sigset_t& blocked = {});

// Tells how a process ended, from its wait status.
Cause describe_exit(int status);

Strings environment();
std::string hostname();
void raise_limits();

// A fork server's side of its socket. Each request brings the socket of a new proc, and is answered
// with that proc's pid. The interpreter's hooks run around each fork.
struct ForkHooks {
  std::function<bool()> is_current;  // If not, the server leaves, and the agent starts another.
  void (*before)();
  void (*in_parent)();
  void (*in_child)();
};
// Returns true in each new proc, with its socket as descriptor 3, and false when the agent has gone.
// `read` names the variables that the server's imports have read.
bool serve_forks(const Strings& read, const ForkHooks& hooks);
// In place of serving: tells the agent to start fresh interpreters.
void decline_forks();

// Reads this process's Assignment from descriptor 3, and arranges to be killed when the agent dies. A proc is
// also sent the pid with which to mark its descendants (see strays.h).
std::optional<Assignment> await_assignment();

}  // namespace viceroy::host
