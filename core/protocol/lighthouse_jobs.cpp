// A script's jobs, one after another. Each has its own spec, first state and samples. Rounds and steps
// count on, so that the run keeps one log and one row of checkpoints.
#include <utility>

#include "protocol/lighthouse.h"

namespace viceroy::ft {

// Whether an incarnation that has been removed from one job is joining a later one.
bool Lighthouse::goes_on(const Join& join) const {
  const auto found = done_with_.find(join.replica);
  return found != done_with_.end() && found->second.first == join.incarnation &&
         found->second.second < join.spec.start;
}

// Whether a member other than the joiner may still train on the present job.
bool Lighthouse::is_in_loop(const Join& join) const {
  const auto inside = [](const auto& entry) { return !entry.second.heartbeat.outside; };
  return !finished() && std::ranges::any_of(replicas_, [&](const auto& entry) {
    return entry.first != join.replica && entry.second.admitted() &&
           std::ranges::any_of(entry.second.ranks, inside);
  });
}

// A replica has the last job's result, and wants to begin the next. The lighthouse dismisses all, and any
// that lacks that result will load it from a checkpoint.
void Lighthouse::begin_job(const JobSpec& spec) {
  while (!replicas_.empty())
    remove(replicas_.begin()->second,
           {"the script has gone on to its next job", true, spec.start, options_.staging_dir});
  spec_ = spec;
  layouts_.clear();
  if (phase_ != Phase::kRebuilding) awaits_first_state();
}

// If the last record is of an earlier job than the one that the replicas have joined, the lighthouse needs an
// initial state from one of them. Returns whether that is so.
bool Lighthouse::awaits_first_state() {
  if (!spec_ || spec_->start <= last_.start) return false;
  phase_ = Phase::kNoInitialState;
  origin_.clear();
  query_began_.reset();
  left_when_done_ = false;
  return true;
}

void Lighthouse::start_chain(std::uint64_t digest) {
  phase_ = Phase::kGathering;
  phase_began_ = now_;
  last_ = {.commit_id = {committed().round, spec_->start, digest},
           .epoch = ++epoch_,
           .attempt = spec_->start ? ++highest_attempt_ : 0,
           .start = spec_->start};
  epoch_outdated_ |= spec_->start > 0;
  history_.clear();
  note_history(last_);
  added_.clear();
  pool_.reset();
  last_save_.reset();
  suspects_.clear();
  repaired_.clear();
  audit_.reset();
  forget_checks();
  tolerance_ = usual_norm_ = 0;
  for (auto& [id, reliability] : reliability_) reliability.passed_at = committed().step;
}

// The notice for a replica that is still there when nobody holds the state any more.
Dismissed Lighthouse::ending(std::string reason) const {
  const bool done = finished() || left_when_done_;
  return {std::move(reason), done || stopping_,
          done && !stopping_ ? std::optional(committed().step) : std::nullopt, options_.staging_dir};
}

}  // namespace viceroy::ft
