// Replicas that reach the lighthouse and not each other. A failed read only raises the suspicion, since its
// owner may have died. Probes then show which paths are broken, and later when they work again.
#include <utility>

#include "protocol/lighthouse.h"

namespace viceroy::ft {
namespace {

using namespace std::chrono_literals;

// How long after a failed read the probes begin. A death fails reads too, and the lighthouse hears of it
// sooner than this, which makes the probes needless.
constexpr auto kPathTestAfter = 50ms;
constexpr auto kProbeEvery = 1s;
// A path that breaks again within this time is trusted later each time, so that its tries cost little.
constexpr auto kRemembered = 10min;
constexpr int kMostDoublings = 8;
constexpr int kMostReadFailures = 3;

}  // namespace

// A member has voted against the attempt. Either end of its failed read may be at fault, or the path between
// them, so the lighthouse tests the paths before it blames anyone.
void Lighthouse::blame_read(Replica& reader, ReplicaId owner) {
  running_ = false;
  unsettled_ = true;
  if (owner != reader.id) {
    path_test_ = {.reader = reader.id, .owner = owner, .due = now_ + kPathTestAfter};
  } else if (++reader.read_failures >= kMostReadFailures && stand_in_for(reader)) {
    evict(reader, "it failed a step three times", true);
  }
}

// Advances the test of the paths. Returns true while it goes on, since another attempt would only fail again.
bool Lighthouse::tests_paths() {
  if (!path_test_) return false;
  if (now_ < path_test_->due) return true;
  std::set<ReplicaId> members;
  for (const auto& [id, replica] : replicas_) {
    if (replica.in_epoch()) members.insert(id);
  }
  if (!std::exchange(path_test_->begun, true)) {
    for (const ReplicaId id : members) probe(replicas_.at(id), members);
  }
  if (std::ranges::any_of(members, [&](ReplicaId id) { return !replicas_.at(id).probing.empty(); }))
    return true;

  const PathTest path_test = *std::exchange(path_test_, {});
  const auto among_members = [&](const auto& entry) {
    return members.contains(entry.first.first) && members.contains(entry.first.second) &&
           entry.second.broken();
  };
  if (std::ranges::any_of(paths_, among_members) || !members.contains(path_test.owner)) return false;
  // All paths work, so one of the two ends is at fault. Both are counted, since the faulty one shows up in
  // every failure.
  Replica& reader = replicas_.at(path_test.reader);
  ++reader.read_failures;
  if (Replica& owner = replicas_.at(path_test.owner); ++owner.read_failures >= kMostReadFailures) {
    evict(owner, "its peers could not read its memory", true);
  } else if (reader.read_failures >= kMostReadFailures && stand_in_for(reader)) {
    evict(reader, "it could not read its peers' memory", true);
  }
  return false;
}

void Lighthouse::probe(Replica& replica, const std::set<ReplicaId>& peers) {
  replica.probe = ++last_probe_;
  replica.probed.clear();
  replica.probe_failures.clear();
  replica.suspected.clear();
  replica.probe_began = now_;
  for (const ReplicaId id : peers) {
    const auto peer = replicas_.find(id);
    if (id != replica.id && peer != replicas_.end() && peer->second.follows())
      replica.probed[id] = peer->second.incarnation;
  }
  for (const auto& [index, rank] : replica.ranks) {
    Probe message{replica.probe};
    for (const auto& [id, incarnation] : replica.probed)
      message.peers.push_back({id, replicas_.at(id).ranks.at(index).join.address});
    effects_.emplace_back(Send{{rank.link}, std::move(message)});
    replica.probing.insert(index);
  }
}

// Tests the paths between a new healer and the members in both directions, while it heals. Otherwise a path
// that drops packets one way would stall the members twice:
// 1. The healer copies the state from the members that it can read, but never gets a whole gradient. So the
//    members pause for its heal.
// 2. It enters the epoch, and the first attempt hangs until a read times out, and then until the probes do.
// The members of a Participant pause for every heal, so nothing could be tested in the background there.
void Lighthouse::probe_paths_of(Replica& healer) {
  healer.entry_probes.clear();
  if (spec_->external_loop || finished() || path_test_) return;
  std::set<ReplicaId> members;
  for (auto& [id, member] : replicas_) {
    if (!member.admitted()) continue;
    members.insert(id);
    if (!member.probing.empty()) continue;  // A new probe would cancel the one that is under way.
    probe(member, {healer.id});
    healer.entry_probes[id] = member.probe;
  }
  if (members.empty()) return;
  probe(healer, members);
  healer.entry_probes[healer.id] = healer.probe;
}

// Until those probes have ended, the healer is neither waited for nor invited. Each ends within a read's
// timeout, unless the replica that makes it falls silent.
bool Lighthouse::paths_untested(const Replica& healer) const {
  return !finished() && std::ranges::any_of(healer.entry_probes, [&](const auto& entry) {
    const auto prober = replicas_.find(entry.first);
    return prober != replicas_.end() && prober->second.probe == entry.second &&
           !prober->second.probing.empty() && prober->second.follows() && !silent(prober->second);
  });
}

// Has the ends of each broken path probe each other, and has healers probe the peers that they could not
// read.
void Lighthouse::probe_in_background() {
  // The test ends when no member is probing. If new probes kept starting, that might never be.
  if (path_test_) return;
  std::map<ReplicaId, std::set<ReplicaId>> partners;
  for (const auto& [pair, path] : paths_) {
    if (!path.broken()) continue;
    partners[pair.first].insert(pair.second);
    partners[pair.second].insert(pair.first);
  }
  for (auto& [id, replica] : replicas_) {
    if (!replica.follows() || !replica.probing.empty() || now_ - replica.probe_began < kProbeEvery) continue;
    std::erase_if(replica.suspected, [&](ReplicaId peer) { return !replicas_.contains(peer); });
    std::set<ReplicaId>& peers = partners[id];
    peers.insert(replica.suspected.begin(), replica.suspected.end());
    if (!peers.empty()) probe(replica, peers);
  }
}

void Lighthouse::on_probed(Replica& replica, const Rank& rank, const Probed& probed) {
  if (probed.serial != replica.probe || replica.probing.erase(rank.join.rank) == 0) return;
  for (const auto& [peer, cause] : probed.failures) replica.probe_failures.try_emplace(peer, cause);
  if (!replica.probing.empty()) return;
  unsettled_ = true;
  for (const auto& [id, incarnation] : replica.probed) {
    const auto peer = replicas_.find(id);
    // A peer that has died or was frozen fails every probe, which says nothing of the path.
    if (peer == replicas_.end() || peer->second.incarnation != incarnation || !peer->second.follows() ||
        peer->second.last_silent >= replica.probe_began) {
      continue;
    }
    const auto failure = replica.probe_failures.find(id);
    update_path(replica.id, id, failure == replica.probe_failures.end() ? nullptr : &failure->second);
  }
}

// A path is mended when both its ends have read over it.
void Lighthouse::update_path(ReplicaId reader, ReplicaId owner, const std::string* failure) {
  const Pair pair = std::minmax(reader, owner);
  if (!failure && !paths_.contains(pair)) return;
  Path& path = paths_[pair];
  if (failure && !path.broken()) {
    path.doublings =
        path.mended && now_ - *path.mended < kRemembered ? std::min(path.doublings + 1, kMostDoublings) : 0;
    path.trusted_from = now_ + kProbeEvery * (1 << path.doublings);
    path.failing = {reader, owner};
    effects_.emplace_back(PathBroken{reader, owner, *failure});
  } else if (failure) {
    path.failing.insert(reader);
  } else if (now_ >= path.trusted_from && path.failing.erase(reader) > 0 && !path.broken()) {
    path.mended = now_;
    effects_.emplace_back(PathMended{pair.first, pair.second});
  }
}

void Lighthouse::forget_paths_of(ReplicaId id) {
  std::erase_if(paths_,
                [&](const auto& entry) { return entry.first.first == id || entry.first.second == id; });
}

// Leaves out as few replicas as cover all broken paths, and rather healers than members. At least one holder
// stays, or the job would be lost to a fault of the network.
void Lighthouse::leave_out_for_paths() {
  if (paths_.empty() && !any_cut_off_) return;
  std::vector<Pair> pairs;
  std::map<ReplicaId, std::uint64_t> weights;
  for (const auto& [pair, path] : paths_) {
    const auto counts = [&](ReplicaId id) { return replicas_.at(id).follows(); };
    if (!path.broken() || !counts(pair.first) || !counts(pair.second)) continue;
    pairs.push_back(pair);
    for (const ReplicaId id : {pair.first, pair.second}) {
      const Replica& replica = replicas_.at(id);
      weights[id] = silent(replica) ? 0 : replicas_.size() + replica.admitted();
    }
  }
  std::set<ReplicaId> cover = lightest_cover(pairs, weights);
  std::optional<ReplicaId> holder;
  for (const auto& [id, replica] : replicas_) {
    const bool holds = replica.admitted() || replica.ready_at(committed()) || replica.kept == committed();
    const auto rank = [&](ReplicaId each) {
      return std::pair(!silent(replicas_.at(each)), !cover.contains(each));
    };
    if (holds && replica.follows() && (!holder || rank(id) > rank(*holder))) holder = id;
  }
  if (holder && cover.contains(*holder)) {
    weights[*holder] = replicas_.size() * (replicas_.size() + 1);
    cover = lightest_cover(pairs, weights);
  }
  any_cut_off_ = !cover.empty();
  for (auto& [id, replica] : replicas_) {
    replica.cut_off = cover.contains(id);
    if (!replica.cut_off || !replica.in_epoch()) continue;
    std::string others;
    for (const auto& [one, other] : pairs) {
      if (one == id || other == id) others += (others.empty() ? "" : ", ") + std::to_string(one + other - id);
    }
    effects_.emplace_back(ReplicaSuspended{id, SuspendReason::kUnreachable,
                                           "the path between it and replica " + others + " is broken"});
    suspend(replica);
  }
}

}  // namespace viceroy::ft
