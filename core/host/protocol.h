// What procs and host agents say to one another.
#pragma once

#include <functional>

#include "base/wire.h"
#include "net/link.h"

namespace viceroy::host {

using Strings = std::vector<std::string>;

// Chosen by the spawner, so that a handle works before its procs exist.
struct ProcId {
  std::uint64_t mesh = 0;
  std::uint32_t rank = 0;
  VICEROY_FIELDS(mesh, rank)
  bool operator==(const ProcId&) const = default;
};

struct ProcIdHash {
  std::size_t operator()(const ProcId& id) const { return id.mesh + id.rank; }
};

struct ProcRef {
  std::string host;  // The agent's address, as the spawner wrote it.
  ProcId id;
  VICEROY_FIELDS(host, id)
};

// An agent is addressed like a proc, so commands share the procs' routes, order and death notices.
inline constexpr std::uint32_t kAgentRank = UINT32_MAX;
inline ProcRef agent_of(const std::string& host) {
  return {host, {std::hash<std::string>()(host), kAgentRank}};
}
inline bool is_agent(const ProcId& id) { return id.rank == kAgentRank; }

// Why an actor, a proc or a host has ended.
struct Cause {
  bool fault = true;  // False if it was stopped on purpose.
  std::string text;
  std::optional<std::string> traceback;
  std::optional<std::int32_t> signal;
  std::optional<std::int32_t> exit_code;
  std::int32_t pid = 0;
  std::string host;
  Strings log;
  VICEROY_FIELDS(fault, text, traceback, signal, exit_code, pid, host, log)
};

struct Target {
  ProcId id;
  std::uint32_t rank = 0;  // Its position in the view that was called.
  VICEROY_FIELDS(id, rank)
};

// Leads every frame to or from an agent. One envelope serves all of a cast's procs on one host.
struct Envelope {
  enum class Kind : std::uint8_t {
    message,  // The rest of the frame is the receiver's, or a Command or Answer if an agent is one end.
    bulk,     // The same, with a segment attached.
    connect,  // One end of a direct link is attached.
    gone,     // `from` has ended; a Cause follows. From an agent, it means the whole host.
    absent,   // The same, in answer to a message that came too late.
  };
  Kind kind = Kind::message;
  ProcRef from;
  std::string host;
  std::vector<Target> to;
  Strings hosts;  // In place of `host`, each target's, if one segment goes to several hosts.
  VICEROY_FIELDS(kind, from, host, to, hosts)

  const std::string& host_of(std::size_t target) const {
    return target < hosts.size() ? hosts[target] : host;
  }
  bool has_attachment() const { return kind == Kind::bulk || kind == Kind::connect; }
  bool is_notice() const { return kind == Kind::gone || kind == Kind::absent; }
};

struct Packet {
  Envelope envelope;
  std::string body;
  net::SharedFd attached;
};

// How to start a process.
struct Launch {
  Strings command;             // An interpreter and its arguments; empty for the host's own.
  std::string program;         // If it differs from command[0].
  std::optional<Strings> env;  // NAME=value; the host's if absent.
  Strings extra_env;
  std::string directory;  // The host's if empty.
  Strings path;           // Python's; the host's if empty.
  Strings preload;
  bool preload_if_warm = false;  // Do not wait for a fork server that is still importing.
  bool fresh = false;            // Do not fork.
  VICEROY_FIELDS(command, program, env, extra_env, directory, path, preload, preload_if_warm, fresh)
};

// The sender owns these procs: they are killed when it ends. A rank that has ended may be spawned again.
struct Spawn {
  std::uint64_t mesh = 0;
  std::vector<std::uint32_t> ranks;
  Launch launch;
  std::string setup;  // Opaque here. The procs' Python code reads it.
  std::uint32_t start_timeout_ms = 0;
  std::uint32_t frozen_timeout_ms = 0;
  bool capture = false;  // Pass their output through the agent.
  std::uint32_t tail_lines = 0;
  std::string file_stem;       // If set, the output is also copied to files whose names start so.
  std::uint32_t lease_ms = 0;  // How long they outlive their owner, waiting for a Claim.
  std::string name;
  std::string journal;  // If set, their output is also kept in this folder.
  VICEROY_FIELDS(mesh, ranks, launch, setup, start_timeout_ms, frozen_timeout_ms, capture, tail_lines,
                 file_stem, lease_ms, name, journal)
};

// Makes the sender the owner of a mesh's leased procs on this host, if its term is above their owner's.
// The spawner's term is 0. Answered with the number of procs that changed hands.
struct Claim {
  std::uint64_t mesh = 0;
  std::uint64_t term = 0;
  VICEROY_FIELDS(mesh, term)
};

// Kills those that have not left within the grace period. Answered when all are reaped.
struct Stop {
  std::uint64_t mesh = 0;
  std::vector<std::uint32_t> ranks;
  std::uint32_t grace_ms = 0;
  VICEROY_FIELDS(mesh, ranks, grace_ms)
};

// Sends captured output to a port of the sender, or with port 0 back to the agent's own streams.
// Answered after all that the procs have written so far.
struct Stream {
  std::uint64_t mesh = 0;
  std::uint64_t port = 0;
  VICEROY_FIELDS(mesh, port)
};

// Who may be at the other end of a network link. With neither field set, nobody.
struct Access {
  std::optional<net::Credentials> credentials;
  bool open = false;  // Anyone, and unencrypted.
  VICEROY_FIELDS(credentials, open)
};

// To the sender's own agent: how to reach a worker.
struct Attach {
  std::string address;
  Access access;
  bool gateway = false;              // Every other host is reached through it.
  std::uint32_t patience_ms = 0;     // How long it may take to start listening.
  std::uint32_t timeout_ms = 30000;  // How long it may then be silent.
  std::string via;                   // The host through which it is reached, if not directly.
  VICEROY_FIELDS(address, access, gateway, patience_ms, timeout_ms, via)
};

// Answered with rows of text: one for the host, one of the other hosts that it reaches, and one for each
// proc.
struct Inspect {
  std::string prefix;    // Only procs whose names start with this are included.
  std::string question;  // If set, each proc's Python code is asked this.
  std::uint32_t patience_ms = 0;
  std::int32_t signal = 0;  // If set, a proc silent for a third of that time sends this handler's output.
  bool output = false;      // Include each proc's last lines, and those that no journal's file took.
  VICEROY_FIELDS(prefix, question, patience_ms, signal, output)
};

// From an agent to one of its procs, as an Answer to port 0.
struct Probe {
  std::uint64_t inspection = 0;
  std::string question;
  std::int32_t signal = 0;
  VICEROY_FIELDS(inspection, question, signal)
};

// The proc's reply.
struct ProbeReply {
  std::uint64_t inspection = 0;
  std::string text;
  VICEROY_FIELDS(inspection, text)
};

struct Describe {};  // Answered with the agent's pid, a space and its build.
struct Shutdown {};

struct Command {
  std::uint64_t port = 0;
  std::variant<Spawn, Stop, Stream, Attach, Describe, Shutdown, Claim, Inspect, ProbeReply> what;
  VICEROY_FIELDS(port, what)
};

struct Answer {
  std::uint64_t port = 0;
  std::string value;
  VICEROY_FIELDS(port, value)
};

// The first frame that a new proc reads. An empty frame follows with each of its `streams`: stdout, stderr,
// and one for the report of a crash.
struct Assignment {
  ProcRef self;
  Launch launch;  // With the host's defaults filled in.
  std::string setup;
  std::int32_t streams = 0;
  VICEROY_FIELDS(self, launch, setup, streams)
  int crash_fd = -1;
};

// Large messages are segments, and senders are held to a limit end to end, so these bounds are a last resort.
inline const net::Limits kLimits{.max_frame = std::size_t{256} << 20, .max_queued = std::size_t{32} << 30};

}  // namespace viceroy::host
