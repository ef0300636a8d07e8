// The agent monitor is the host agent's parent, and does nothing until the agent is killed. Then it kills
// what the agent's procs had started and, on a worker, starts a new agent on the same socket: to its peers
// the machine has rebooted.
#pragma once

#include "host/agent.h"

namespace viceroy::host {

// Runs `command`, which must call run_agent_monitor(), and returns its pid and the starter's socket to the
// agent. Both end when this process does.
std::pair<pid_t, Fd> start_agent_monitor(Strings command, AgentOptions options, const Fd& listener);

// Takes over the process's signals and children. Returns when the host has ended: true if that was by
// command.
bool run_agent_monitor();

}  // namespace viceroy::host
