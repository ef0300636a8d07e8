// A script's jobs, one after another. Each has its own course, first state and samples. Rounds and steps
// count on, so that the run keeps one log and one row of checkpoints.
#include <utility>

#include "protocol/lighthouse.h"

namespace viceroy::ft {

// Whether an incarnation that has been removed from one job is joining a later one.
bool Lighthouse::goes_on(const Join& join) const {
  const auto found = done_with_.find(join.replica);
  return found != done_with_.end() && found->second.first == join.incarnation &&
         found->second.second < join.course.start;
}

// Whether a member other than the joiner may still train on the present job.
bool Lighthouse::is_in_loop(const Join& join) const {
  const auto inside = [](const auto& entry) { return !entry.second.beat.outside; };
  return !finished() && std::ranges::any_of(replicas_, [&](const auto& entry) {
    return entry.first != join.replica && entry.second.admitted() &&
           std::ranges::any_of(entry.second.ranks, inside);
  });
}

// A replica has the last job's result, and wants the next. Any that lack it will find it in a checkpoint.
void Lighthouse::begin_job(const Course& course) {
  while (!replicas_.empty())
    remove(replicas_.begin()->second,
           {"the script has gone on to its next job", true, course.start, options_.drafts});
  course_ = course;
  layouts_.clear();
  if (phase_ != Phase::kRebuilding) awaits_first_state();
}

// True if the last record is of an earlier job than the replicas'.
bool Lighthouse::awaits_first_state() {
  if (!course_ || course_->start <= last_.start) return false;
  phase_ = Phase::kUnfounded;
  origin_.clear();
  recall_began_.reset();
  left_when_done_ = false;
  return true;
}

void Lighthouse::found(std::uint64_t digest) {
  phase_ = Phase::kGathering;
  phase_began_ = now_;
  last_ = {.head = {head().round, course_->start, digest},
           .epoch = ++epoch_,
           .attempt = course_->start ? ++highest_attempt_ : 0,
           .start = course_->start};
  epoch_outdated_ |= course_->start > 0;
  added_.clear();
  pool_.reset();
  last_save_.reset();
  suspects_.clear();
  repaired_.clear();
  audit_.reset();
  forget_checks();
  tolerance_ = usual_norm_ = 0;
  for (auto& [id, past] : reliability_) past.passed_at = head().step;
}

// For a replica that is still there when nobody holds the state any more.
Dismissed Lighthouse::ending(std::string reason) const {
  const bool done = finished() || left_when_done_;
  return {std::move(reason), done || stopping_,
          done && !stopping_ ? std::optional(head().step) : std::nullopt, options_.drafts};
}

}  // namespace viceroy::ft
