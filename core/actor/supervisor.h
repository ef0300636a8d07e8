// Decides what follows when members of a mesh end. It is a state machine without I/O: events and the
// time go in, directives come out. One serves all the owners in a proc.
#pragma once

#include <deque>
#include <map>
#include <unordered_map>

#include "host/protocol.h"

namespace viceroy::actor {

using host::Cause;
using host::ProcId;
using host::ProcRef;
using MeshId = std::uint64_t;  // Also names an actor within its proc, where 0 is the root.
using Ranks = std::vector<std::uint32_t>;

struct Policy {
  bool one_for_all = false;
  std::uint32_t attempts = 0;  // Restarts allowed within any `within`; one more failure goes to the owner.
  net::Clock::duration within{};
  net::Clock::duration backoff{};  // Doubles with each restart that still counts.
  net::Clock::duration max_backoff{};
};

struct Directive {
  MeshId owner = 0;
  MeshId mesh = 0;
  Ranks ranks;
  Cause cause;
  std::optional<double> restart_after;  // Seconds. If absent, the owner is to be told.
  VICEROY_FIELDS(owner, mesh, ranks, cause, restart_after)
};

class Supervisor {
 public:
  using Time = net::Clock::time_point;
  using Directives = std::vector<Directive>;

  // A mesh counts as a proc mesh if its id is the one in its members' ProcIds.
  void adopt(MeshId owner, MeshId mesh, const std::vector<ProcRef>& members);
  void set_policy(MeshId mesh, Policy policy);
  void revive(MeshId mesh, const Ranks& ranks);
  // The owner is stopping it: faults are still reported, but nothing restarts.
  void retire(MeshId mesh);
  // Nothing more is reported.
  void forget(MeshId mesh);

  Directives actor_ended(MeshId mesh, const ProcId& proc, const Cause& cause, Time now);
  // If `proc` is a host's agent, every proc on that host has ended.
  Directives proc_ended(const ProcRef& proc, const Cause& cause, Time now);

  bool owns(MeshId mesh) const { return meshes_.contains(mesh); }
  Ranks ended_ranks(MeshId mesh) const;
  // The first of `procs` where the mesh's member has ended, and why.
  std::optional<std::pair<std::uint32_t, Cause>> first_ended(MeshId mesh,
                                                             const std::vector<ProcRef>& procs) const;

 private:
  struct Mesh {
    MeshId owner = 0;
    bool of_procs = false;
    bool retired = false;
    bool restarting_all = false;
    std::vector<ProcRef> members;
    std::unordered_map<ProcId, std::uint32_t, host::ProcIdHash> rank_of;
    std::map<std::uint32_t, Cause> ended;
    Policy policy;
    std::deque<Time> restarts;
  };

  static void decide(MeshId id, Mesh& mesh, Ranks ranks, const Cause& cause, Time now,
                     Directives& directives);
  void drop_finished();

  std::map<MeshId, Mesh> meshes_;
};

}  // namespace viceroy::actor
