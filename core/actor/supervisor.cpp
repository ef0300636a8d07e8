#include "actor/supervisor.h"

#include <algorithm>
#include <numeric>

namespace viceroy::actor {

void Supervisor::adopt(MeshId owner, MeshId id, const std::vector<ProcRef>& members) {
  Mesh& mesh = meshes_[id] = {.owner = owner, .of_procs = members.at(0).id.mesh == id, .members = members};
  for (std::uint32_t rank = 0; rank < members.size(); ++rank) mesh.rank_of[members[rank].id] = rank;
}

void Supervisor::set_policy(MeshId mesh, Policy policy) {
  if (owns(mesh)) meshes_.at(mesh).policy = policy;
}

void Supervisor::revive(MeshId id, const Ranks& ranks) {
  if (!owns(id)) return;
  Mesh& mesh = meshes_.at(id);
  mesh.restarting_all = false;
  for (const std::uint32_t rank : ranks) mesh.ended.erase(rank);
}

void Supervisor::retire(MeshId mesh) {
  if (owns(mesh)) meshes_.at(mesh).retired = true;
  drop_finished();
}

void Supervisor::forget(MeshId mesh) { meshes_.erase(mesh); }

void Supervisor::drop_finished() {
  std::erase_if(meshes_, [](const auto& entry) {
    return entry.second.retired && entry.second.ended.size() == entry.second.members.size();
  });
}

void Supervisor::decide(MeshId id, Mesh& mesh, Ranks ranks, const Cause& cause, Time now,
                        Directives& directives) {
  // One fault often brings down the other ranks, and the restart that is under way covers them.
  if (ranks.empty() || !cause.fault || mesh.restarting_all) return;
  Directive& directive = directives.emplace_back(Directive{mesh.owner, id, std::move(ranks), cause});
  const Policy& policy = mesh.policy;
  while (!mesh.restarts.empty() && now - mesh.restarts.front() >= policy.within) mesh.restarts.pop_front();
  if (mesh.retired || mesh.restarts.size() >= policy.attempts) return;
  auto delay = policy.backoff;
  for (std::size_t i = 0; i < mesh.restarts.size() && delay < policy.max_backoff; ++i) delay *= 2;
  directive.restart_after = std::chrono::duration<double>(std::min(delay, policy.max_backoff)).count();
  mesh.restarts.push_back(now);
  if (!policy.one_for_all) return;
  mesh.restarting_all = true;
  directive.ranks.resize(mesh.members.size());
  std::iota(directive.ranks.begin(), directive.ranks.end(), 0);
}

Supervisor::Directives Supervisor::actor_ended(MeshId id, const ProcId& proc, const Cause& cause, Time now) {
  Directives directives;
  if (!owns(id)) return directives;
  Mesh& mesh = meshes_.at(id);
  const auto member = mesh.rank_of.find(proc);
  if (member != mesh.rank_of.end() && mesh.ended.try_emplace(member->second, cause).second) {
    decide(id, mesh, {member->second}, cause, now, directives);
  }
  drop_finished();
  return directives;
}

Supervisor::Directives Supervisor::proc_ended(const ProcRef& proc, const Cause& cause, Time now) {
  Directives directives;
  // An owner that is told of its actors on a proc is not told of the proc as well, or it would handle one
  // fault twice.
  std::vector<std::pair<MeshId, ProcId>> covered;
  for (const bool of_procs : {false, true}) {
    for (auto& [id, mesh] : meshes_) {
      if (mesh.of_procs != of_procs) continue;
      Ranks ranks;
      const auto lose = [&, &mesh = mesh](std::uint32_t rank) {
        const std::pair key(mesh.owner, mesh.members[rank].id);
        if (mesh.restarting_all) covered.push_back(key);  // That restart replaces the proc as well.
        if (!mesh.ended.try_emplace(rank, cause).second) return;
        if (of_procs && std::ranges::find(covered, key) != covered.end()) return;
        covered.push_back(key);
        ranks.push_back(rank);
      };
      if (host::is_agent(proc.id)) {
        for (std::uint32_t rank = 0; rank < mesh.members.size(); ++rank) {
          if (mesh.members[rank].host == proc.host) lose(rank);
        }
      } else if (const auto member = mesh.rank_of.find(proc.id); member != mesh.rank_of.end()) {
        lose(member->second);
      }
      decide(id, mesh, std::move(ranks), cause, now, directives);
    }
  }
  drop_finished();
  return directives;
}

Ranks Supervisor::ended_ranks(MeshId mesh) const {
  Ranks ranks;
  if (!owns(mesh)) return ranks;
  for (const auto& [rank, cause] : meshes_.at(mesh).ended) ranks.push_back(rank);
  return ranks;
}

std::optional<std::pair<std::uint32_t, Cause>> Supervisor::first_ended(
    MeshId id, const std::vector<ProcRef>& procs) const {
  const auto found = meshes_.find(id);
  if (found == meshes_.end() || found->second.ended.empty()) return std::nullopt;
  const Mesh& mesh = found->second;
  for (std::uint32_t i = 0; i < procs.size(); ++i) {
    const auto member = mesh.rank_of.find(procs[i].id);
    if (member == mesh.rank_of.end()) continue;
    if (const auto end = mesh.ended.find(member->second); end != mesh.ended.end()) return {{i, end->second}};
  }
  return std::nullopt;
}

}  // namespace viceroy::actor
