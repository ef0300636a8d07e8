// Heals that the members wait for. The wait begins at a commit and ends before the next attempt, so the state
// stands still for it and nobody's work is lost.
#include <utility>

#include "protocol/lighthouse.h"

namespace viceroy::ft {
namespace {

using namespace std::chrono_literals;

// A spare is not needed yet, so waiting for it may take a hundredth of the job's time.
constexpr int kTrainingPerWait = 100;
constexpr Duration kLeastTraining = 10s;
constexpr Duration kReportEvery = 1s;
constexpr int kMostDoublings = 6;

const char* cause_of(Lag lag) {
  switch (lag) {
    case Lag::kGradients:
      return "it cannot read a gradient in the time of a step";
    case Lag::kState:
      return "it copies too little of the state between two updates";
    case Lag::kScript:
      return "a TorchFT script cannot heal in the background";
    default:
      return "it gets each state only when the others have left it";
  }
}

}  // namespace

Lag Lighthouse::Replica::lag() const {
  Lag worst = Lag::kNone;
  for (const auto& [index, rank] : ranks) worst = std::max(worst, rank.heartbeat.lag);
  return worst;
}

bool Lighthouse::has_vacancy() const {
  const auto in_epoch = [](const auto& entry) { return entry.second.in_epoch(); };
  return finished() || std::ranges::count_if(replicas_, in_epoch) < wanted_;
}

// Whether the healer is to stop reading, because it is cut off or is a spare that cannot keep up. Its reads
// would gain nothing, and would take the members' bandwidth.
bool Lighthouse::heal_paused(const Replica& replica) const {
  if (replica.membership != Membership::kHealing) return false;
  return replica.cut_off || (now_ < replica.next_wait && replica.lag() > Lag::kLate &&
                             !replica.ready_at(committed()) && !has_vacancy());
}

// Runs at a commit for each healer that cannot enter, and decides whether the members pause for it.
void Lighthouse::consider_waiting_for(Replica& replica) {
  Lag lag = replica.lag();
  if (lag == Lag::kNone && has_vacancy()) {
    for (const auto& [index, rank] : replica.ranks) lag = std::max(lag, rank.heartbeat.lag_at_commit);
  }
  if (lag == Lag::kNone || spec_->external_loop || replica.cut_off || silent(replica) ||
      paths_untested(replica))
    return;
  if (heal_paused(replica)) return stand_by(replica, cause_of(lag));
  if (lag == Lag::kLate && !has_vacancy()) return stand_by(replica, "");
  // A healer that stalled the last wait is not waited for again until it has made progress.
  if (!finished() && replica.advanced >= replica.stalled_at) begin_wait(replica, lag);
}

void Lighthouse::stand_by(Replica& replica, const std::string& behind) {
  if (std::exchange(replica.standby, behind.empty()) != behind.empty())
    effects_.emplace_back(Standby{replica.id, behind});
}

void Lighthouse::begin_wait(Replica& replica, Lag lag) {
  replica.awaited_since = now_;
  effects_.emplace_back(HealWait{replica.id, committed().step, cause_of(lag)});
}

void Lighthouse::end_wait(Replica& replica) {
  if (!replica.awaited_since) return;
  const Duration waited = now_ - *std::exchange(replica.awaited_since, {});
  replica.waited += waited;
  replica.next_wait = now_ + std::max(kLeastTraining, kTrainingPerWait * waited);
}

// Ends the waits that are over or in vain. Returns whether any is left.
bool Lighthouse::waits_for_heals() {
  bool waits = false;
  for (auto& [id, replica] : replicas_) {
    if (!replica.awaited_since || replica.membership != Membership::kHealing) continue;
    const Duration idle = now_ - std::max(replica.advanced, *replica.awaited_since);
    const bool stalled = idle > options_.silence_timeout * (1 << replica.stalls);
    if (stalled) {
      replica.stalls = std::min(replica.stalls + 1, kMostDoublings);
      replica.stalled_at = now_;
    }
    if (stalled || replica.ready_at(committed()) || silent(replica) || heal_paused(replica)) {
      end_wait(replica);
    } else {
      waits = true;
    }
  }
  return waits;
}

// A long heal reports less often, so that it takes a bounded part of the log.
void Lighthouse::report_progress(Replica& replica) {
  if (!replica.follows() || replica.admitted() || replica.initial_holder || replica.lag() == Lag::kLate ||
      replica.ready_at(committed()) || heal_paused(replica)) {
    replica.reported = now_;
    return;
  }
  if (now_ - std::max(replica.since, replica.reported) < std::max(kReportEvery, (now_ - replica.since) / 100))
    return;
  HealProgress progress{replica.id};
  for (const auto& [index, rank] : replica.ranks) {
    progress.bytes += rank.heartbeat.healed_bytes;
    progress.total += rank.heartbeat.state_bytes;
  }
  if (std::exchange(replica.reported_bytes, progress.bytes) == progress.bytes) return;
  replica.reported = now_;
  replica.standby.reset();
  effects_.emplace_back(progress);
}

}  // namespace viceroy::ft
