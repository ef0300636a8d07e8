// The host agent: the parent of every proc on its host. It starts them, introduces them to one
// another, carries their messages to other hosts, says at once when one has ended, and kills those
// whose owner has.
#pragma once

#include <csignal>

#include "host/protocol.h"

namespace viceroy::host {

struct AgentOptions {
  std::string address;
  Access access;
  Strings command;               // Starts an interpreter that takes its role from its last argument.
  Strings path;                  // For procs whose spawner gives none.
  std::optional<ProcId> client;  // Set if the starter is a program's client, and not a worker.
  std::int32_t starter = 0;
  std::string build;  // The versions that a client must share with this host.
  VICEROY_FIELDS(address, access, command, path, client, starter, build)
};

// The signals that an agent waits for, and which its caller must have blocked. SIGTERM is among them unless
// it is ignored: SLURM sends it to every process of a job as a warning, minutes before the end.
sigset_t agent_signals();
// Asks an agent monitor or an agent to exit once no proc with a lease is left. To a client's agent it also
// means that the client has died, which its socket does not show if a forked child still holds that open.
inline constexpr int kDrain = SIGUSR1;

// Takes over the process's children. Returns when the host has been shut down, by a signal, by the
// starter's end or by command, and its processes have been reaped: true if it was by command.
bool run_agent(AgentOptions options, Fd listener) noexcept;

}  // namespace viceroy::host
