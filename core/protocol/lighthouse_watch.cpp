// Silence and stalls. Suspending a replica costs little, so that comes early. Evicting it costs a restart, so
// that comes late.
#include <utility>

#include "protocol/lighthouse.h"

namespace viceroy::ft {
namespace {

constexpr int kMostDoublings = 6;
constexpr int kRoundsUntilHung = 10;

std::string in_seconds(Duration duration) {
  return std::to_string(std::chrono::round<std::chrono::seconds>(duration).count()) + " s";
}

}  // namespace

Effects Lighthouse::tick(Time now) {
  now_ = now;
  // During a pause of its own the lighthouse was not listening, so that time counts against nobody.
  if (const Duration gap = now - std::exchange(last_tick_, now); gap > options_.absence_timeout / 2) {
    const auto forgive = [&](Time& time) { time = std::min(now, time + gap); };
    for (Time* time : {&phase_began_, &round_began_, &round_advanced_}) forgive(*time);
    for (std::optional<Time>* time : {&first_work_done_, &query_began_, &first_snapshot_answer_}) {
      if (*time) forgive(**time);
    }
    for (auto& [id, replica] : replicas_) {
      forgive(replica.advanced);
      for (auto& [index, rank] : replica.ranks) forgive(rank.heard);
    }
  }
  // A Participant counts as done only while it waits in an all-reduce, so the mark may be taken back.
  if (running_ && (!first_work_done_ || spec_->external_loop)) {
    const bool any =
        std::ranges::any_of(replicas_, [&](const auto& entry) { return has_done_work(entry.second); });
    first_work_done_ = any ? std::optional(first_work_done_.value_or(now)) : std::nullopt;
  }
  for (auto next = replicas_.begin(); next != replicas_.end();) watch(next++->second);
  if (running_ && now - round_advanced_ > stall_limit()) evict_laggards();
  probe_in_background();
  unsettled_ = true;
  return take_effects();
}

bool Lighthouse::has_done_work(const Replica& replica) const {
  return replica.admitted() && std::ranges::all_of(replica.ranks, [&](const auto& entry) {
           return entry.second.heartbeat.work_done_in == attempt_ || entry.second.vote.attempt == attempt_;
         });
}

// Another member with which the job could go on without this replica, if there is one.
Lighthouse::Replica* Lighthouse::stand_in_for(const Replica& replica) {
  for (auto& [id, other] : replicas_) {
    if (id != replica.id && other.admitted() && !silent(other)) return &other;
  }
  return nullptr;
}

void Lighthouse::watch(Replica& replica) {
  const Duration silence = now_ - replica.heard();
  const Duration idle = now_ - replica.advanced;
  if (silent(replica)) replica.last_silent = now_;
  if (silent(replica) && replica.has_held && replica.follows()) miss(replica.id);
  if (!silent(replica) && replica.admitted()) missing_.erase(replica.id);
  if (silence > options_.silence_timeout) {
    // The job would be lost with its last holder, so that one is given longer unless it has a snapshot.
    const bool holds =
        (replica.has_held && replica.follows() && !restorable(replica)) || phase_ == Phase::kRebuilding;
    if (!holds || stopping_ || stand_in_for(replica) || silence > options_.step_timeout)
      return evict(replica, "it was silent for " + in_seconds(silence), true);
  }
  const bool parked = phase_ == Phase::kRebuilding || phase_ == Phase::kLost;
  // Ranks that were in the job find a new lighthouse at once. If some of this replica's have not, they were
  // released by the old one, and will never come.
  const bool returns =
      replica.membership == Membership::kJoining && replica.ranks.begin()->second.join.rejoin;
  if (returns && !parked && now_ - std::max(replica.joined, phase_began_) > options_.silence_timeout)
    return evict(replica, "some of its ranks did not find the new lighthouse", true);
  const bool done = finished() && replica.membership == Membership::kReleased;
  const bool waits = replica.asked_for_snapshot && !replica.follows() ? replica.has_looked_for_snapshot()
                                                                      : query_began_.has_value();
  const bool excused = parked || done || heal_paused(replica) || waits || (fenced_since_ && !may_commit());
  if (excused) replica.advanced = now_;
  const bool hung = std::min(idle, now_ - replica.excused) > options_.step_timeout;
  if (!excused && !replica.admitted() && !replica.ready_at(committed()) && hung)
    return evict(replica, "it made no progress for " + in_seconds(idle), true);
  report_progress(replica);
  if (!replica.in_epoch()) return;

  if (silent(replica)) {
    // After the last step it holds up nobody, and the last holder must stay.
    if (finished() || !stand_in_for(replica)) return;
    effects_.emplace_back(
        ReplicaSuspended{replica.id, SuspendReason::kSilent, "it was silent for " + in_seconds(silence)});
    return suspend(replica);
  }
  if (!running_ || !first_work_done_ || has_done_work(replica)) return;
  const Duration patience =
      2 * std::max(options_.absence_timeout, *first_work_done_ - round_began_) * (1 << replica.stalls);
  // Participants lose a step when a member is suspended. If they are then too few, they would also have to
  // wait for that very replica.
  const auto needed = [&] {
    const auto admitted = [](const auto& entry) { return entry.second.admitted(); };
    return spec_->external_loop && std::ranges::count_if(replicas_, admitted) <= min_replicas();
  };
  if (std::min(idle, now_ - *first_work_done_) > patience && !needed() && stand_in_for(replica)) {
    replica.stalls = std::min(replica.stalls + 1, kMostDoublings);
    const char* excuse =
        replica.ranks.begin()->second.heartbeat.outside ? ", outside its loop" : ", at a breakpoint";
    const char* place = replica.excused > replica.advanced ? excuse : "";
    const std::string cause = "it held up a step for " + in_seconds(now_ - *first_work_done_) + place;
    effects_.emplace_back(ReplicaSuspended{replica.id, SuspendReason::kStalled, cause});
    suspend(replica);
  }
}

// A lone member has nobody to be compared with. If its loop is the built-in one, which does nothing slow
// between steps, and a restart costs it little, its own earlier steps are the measure. A step that is slow
// again after that restart is given the whole timeout.
Duration Lighthouse::stall_limit() const {
  const auto only = last_.replicas.size() == 1 ? replicas_.find(last_.replicas[0]) : replicas_.end();
  const bool measured = only != replicas_.end() && restorable(only->second) && names_.empty() &&
                        last_.epoch == epoch_ && longest_round_ > Duration();
  if (!measured || stalled_round_ == committed().round + 1) return options_.step_timeout;
  return std::min(options_.step_timeout,
                  std::max(options_.silence_timeout, kRoundsUntilHung * longest_round_));
}

// The step has made no progress for too long. Evicts the members that have work undone, or else those
// that have yet to vote.
void Lighthouse::evict_laggards() {
  std::vector<Replica*> computing, reducing;
  for (auto& [id, replica] : replicas_) {
    const auto voted = [&](const auto& entry) { return entry.second.vote.attempt == attempt_; };
    if (replica.in_epoch() && !std::ranges::all_of(replica.ranks, voted))
      (has_done_work(replica) ? reducing : computing).push_back(&replica);
  }
  // If all have done their work and none can finish the all-reduce, one is kept, so that the state survives.
  if (computing.empty() && reducing.size() > 1) reducing.erase(reducing.begin());
  const std::string reason = "it held up a step for " + in_seconds(stall_limit());
  stalled_round_ = committed().round + 1;
  for (Replica* replica : computing.empty() ? reducing : computing) evict(*replica, reason, true);
}

}  // namespace viceroy::ft
