// Finds gradients that were computed wrongly. A second replica computes a sample of the micro-batches, and
// any replica's share whose norm is an outlier. The all-reduce's result is compared with what went into it.
#include <cmath>
#include <utility>

#include "protocol/lighthouse.h"
#include "protocol/sketches.h"

namespace viceroy::ft {
namespace {

constexpr double kOutlierFactor = 3;  // A gradient is an outlier above this many times the usual norm.
constexpr double kDecay = 0.95;      // The usual norm and a raised tolerance shrink by this as they are used.
constexpr double kClearlyApart = 4;  // A wrong result is this many times as far off as those that agree.
constexpr double kFarAbove = 100;    // No noise in a computation explains this ratio between two norms.
constexpr double kMostTolerance = 0.5;
constexpr int kMostRetries = 6;
constexpr std::uint64_t kForgiveAfter = 10'000;  // Rounds after which a replica's one error is forgotten.

}  // namespace

// False once computations of one micro-batch have differed so much that comparing them shows nothing, as with
// a loss that draws unseeded random numbers. Only their norms are compared then, and only for outliers.
bool Lighthouse::gradients_repeat() const { return tolerance_ <= kMostTolerance; }

// Has each member check the first micro-batch of another, in a ring. So all have one more micro-batch, and
// none waits for another.
void Lighthouse::assign_checks(const std::vector<Replica*>& all) {
  std::vector<Replica*> members;
  std::ranges::copy_if(all, std::back_inserter(members), &Replica::admitted);
  const bool due = unchecked_ >= spec_->check_every || std::ranges::any_of(members, &Replica::suspect);
  if (!spec_->check_every || !gradients_repeat() || !due || members.size() < 2) return;
  unchecked_ = 0;
  const std::size_t shift = 1 + committed().round % (members.size() - 1);
  for (std::size_t index = 0; index < members.size(); ++index) {
    Replica& owner = *members[index];
    if (owner.batches.empty()) continue;
    const Range first = owner.batches.front(), one{first.first, first.first + 1};
    const std::uint64_t serial = next_serial();
    Ranges split{one, fingerprint_mark(serial)};
    if (first != one) split.push_back({one.end, first.end});
    owner.batches.erase(owner.batches.begin());
    owner.batches = joined(std::move(split), owner.batches);
    Check& check = checks_.emplace_back(Check{.batches = {one}, .results = {{owner.id, serial}}});
    add_check(check, *members[(index + shift) % members.size()]);
  }
}

// Puts the check ahead of the replica's own work. So the replica must not have been told of any work since
// its last kDiscard.
void Lighthouse::add_check(Check& check, Replica& replica) {
  const std::uint64_t serial = next_serial();
  replica.discarded = joined(joined(replica.discarded, check.batches), {fingerprint_mark(serial), kDiscard});
  check.results.push_back({replica.id, serial});
}

// A member that has not computed these micro-batches yet, if there is one.
Lighthouse::Replica* Lighthouse::fresh_checker(const Check& check) {
  for (auto& [id, replica] : replicas_) {
    if (replica.admitted() && std::ranges::count(check.results, id, &Check::Result::replica) == 0)
      return &replica;
  }
  return nullptr;
}

// If every member has a result already, all compute it again, which shows whose result repeats. A checker
// needs an empty send buffer, so it loses its own work of this round.
void Lighthouse::compute_again(Check& check) {
  const Replica* const fresh = fresh_checker(check);
  for (auto& [id, replica] : replicas_) {
    if (fresh ? &replica != fresh : !replica.admitted()) continue;
    discard(replica);
    add_check(check, replica);
  }
}

// Runs when all votes are in. Returns false if a check has ended the attempt.
bool Lighthouse::gradients_hold() {
  for (Check& check : checks_) {
    for (Check::Result& result : check.results) {
      const auto replica = replicas_.find(result.replica);
      if (!result.sketches.empty() || replica == replicas_.end() || !replica->second.in_epoch()) continue;
      for (const auto& [index, rank] : replica->second.ranks) {
        const auto& all = rank.vote.contribution.fingerprints;
        const auto found = std::ranges::find(all, result.serial, &Fingerprint::serial);
        if (found != all.end()) result.sketches.push_back(found->sketch);
      }
    }
    std::erase_if(check.results,
                  [&](const Check::Result& result) { return result.sketches.size() != ranks_; });
  }
  // Open outliers are settled first. Their checkers have had to do their own work again, so there are new
  // gradients to look at.
  if (std::ranges::any_of(checks_, &Check::outlier)) evaluate_checks();
  if (running_) look_for_outlier();
  if (running_) evaluate_checks();
  return running_;
}

void Lighthouse::evaluate_checks() {
  for (Check& check : std::exchange(checks_, {})) {
    if (!error_.empty() || evaluate(check)) continue;
    if (++check.retries > kMostRetries) {
      abandon(check);
    } else {
      compute_again(check);
      checks_.push_back(std::move(check));
    }
  }
}

// Each replica that was asked to check these micro-batches has left the epoch before its vote. Asking for
// ever would let one replica that keeps crashing hold up the job, so the step goes on and the log says so.
void Lighthouse::abandon(const Check& check) {
  const Check::Result& first = check.results.front();
  const std::uint64_t step = committed().step + 1;
  effects_.emplace_back(
      InDoubt{step, step,
              "a gradient of replica " + std::to_string(first.replica) +
                  (check.outlier ? " was unusually large" : " differed from a second computation") +
                  ", and every replica that was to check it was lost first"});
  // A flipped bit does not happen twice, so the first replica does its work afresh. If the data is the cause,
  // the new gradient is as large again, and must not start another check.
  if (check.outlier) confirmed_norm_ = std::max(confirmed_norm_, norm_of(first.sketches));
  if (const auto found = replicas_.find(first.replica); found != replicas_.end() && found->second.admitted())
    discard(found->second);
}

// Starts a check of each member whose gradient is unusually large. The norm of a sum of k gradients is
// between the root of k and k times that of one, so the first bound is used to learn what is usual, and the
// second to suspect a replica.
void Lighthouse::look_for_outlier() {
  std::vector<std::pair<Replica*, double>> norms;
  for (auto& [id, replica] : replicas_) {
    if (replica.in_epoch() && count_of(replica.batches) > 0)
      norms.emplace_back(&replica, norm_of(replica.inputs()));
  }
  const auto count = [](const auto& entry) { return static_cast<double>(count_of(entry.first->batches)); };
  const auto most = [&](const auto& entry) { return entry.second / std::sqrt(count(entry)); };
  // Under a loss scale, an overflow is nobody's fault, and the scaler passes over the update.
  const auto overflows = [](const auto& entry) {
    return !std::ranges::all_of(entry.first->inputs(), &memory::Sketch::finite);
  };
  if (!spec_->check_every || norms.empty() || std::ranges::any_of(norms, overflows)) return;
  std::ranges::sort(norms, {}, most);
  // A moderate spike in all replicas at once comes from the model, so the calmest one raises the bar.
  const double calmest = norms.size() > 1 ? most(norms.front()) : 0;
  const double usual = usual_norm_ > 0 ? std::clamp(calmest, usual_norm_, kFarAbove * usual_norm_) : calmest;
  if (std::isfinite(norms.back().second)) largest_norm_ = most(norms.back());
  // Norms alone can convict only a gradient that is far above the others, so no smaller one is computed
  // again.
  const double factor = gradients_repeat() ? kOutlierFactor : kFarAbove;
  for (const auto& entry : norms) {
    if (usual == 0 || entry.second <= factor * usual * count(entry) || entry.second <= 2 * confirmed_norm_)
      continue;
    Replica& replica = *entry.first;
    checks_.push_back({.batches = merged(replica.batches),
                       .results = {{replica.id, 0, replica.inputs()}},
                       .outlier = true});
  }
}

Lighthouse::Check::Sides Lighthouse::Check::divide(bool exact, double tolerance) const {
  const auto apart = [&](const Result* one, const Result* other) {
    return distance(one->sketches, other->sketches, exact);
  };
  const Result *one = results.data(), *other = &results[1];
  for (const Result* first = results.data(); first != &results.back(); ++first) {
    for (const Result* second = first + 1; second <= &results.back(); ++second) {
      if (apart(first, second) < apart(one, other)) one = first, other = second;
    }
  }
  Sides sides{apart(one, other)};
  const double allowed = std::max(tolerance, kClearlyApart * sides.closest);
  for (const Result& result : results) {
    const bool far = std::min(apart(&result, one), apart(&result, other)) > allowed;
    (far ? sides.wrong : sides.right).push_back(&result);
  }
  sides.wrong_repeats = sides.wrong.size() > 1 && apart(sides.wrong[0], sides.wrong[1]) <= tolerance;
  return sides;
}

// Acts on the check's results. Returns false if they settle nothing yet, so that another computation is
// needed.
bool Lighthouse::evaluate(const Check& check) {
  if (check.results.size() < 2) return !check.outlier;  // A sample whose checker was lost is dropped.
  if (!gradients_repeat()) return evaluate_by_norm(check);
  const double tolerance = std::max(tolerance_, spec_->tolerance);
  Check::Sides sides = check.divide(spec_->tolerance == 0, tolerance);
  if (sides.closest > tolerance) {
    if (check.results.size() == 2) return false;
    // No two of three or more agree. The computation itself does not repeat that closely, so nobody is at
    // fault.
    tolerance_ = kClearlyApart * sides.closest;
    if (!gradients_repeat()) effects_.emplace_back(Unchecked{committed().step + 1});
    return evaluate_by_norm(check);
  }
  tolerance_ *= kDecay;
  if (!sides.wrong.empty() && norm_of(sides.right[0]->sketches) == 0) {
    stop_for_empty_check();
  } else if (!sides.wrong_repeats || break_tie(check, sides)) {
    apply_outcome(check, sides);
  } else if (may_get_third(check)) {
    return false;
  } else {
    stop_with("Replicas " + std::to_string(sides.right[0]->replica) + " and " +
              std::to_string(sides.wrong[0]->replica) +
              " compute different gradients from the same samples of step " +
              std::to_string(committed().step + 1) +
              ", and each repeats its own. Either the loss depends on the replica, or one of their devices "
              "computes wrongly. With a third replica, that one is found and set aside.");
  }
  return true;
}

// The same for results that are too noisy to compare by their distance. An outlier is wrong if two other
// computations are far smaller, and the data is its cause if one other is about as large.
bool Lighthouse::evaluate_by_norm(const Check& check) {
  if (!check.outlier) return true;
  const Check::Result& outlier = check.results.front();
  const double norm = norm_of(outlier.sketches);
  std::vector<const Check::Result*> smaller;
  for (const Check::Result& result : check.results) {
    if (norm > kFarAbove * norm_of(result.sketches)) smaller.push_back(&result);
  }
  if (smaller.size() >= 2) {
    norm_of(smaller[0]->sketches) == 0 ? stop_for_empty_check() : blame_result(outlier, *smaller[0]);
    return true;
  }
  if (check.results.size() - smaller.size() < 2) return false;
  confirmed_norm_ = std::max(confirmed_norm_, norm);
  return true;
}

// Both sides repeat their own result, so being the closest pair proves nothing. The side with more replicas
// is right. With as many on each, an outlier is wrong if the other side is much smaller. Returns false
// otherwise.
bool Lighthouse::break_tie(const Check& check, Check::Sides& sides) {
  const auto replicas_in = [](const std::vector<const Check::Result*>& side) {
    std::set<ReplicaId> ids;
    for (const Check::Result* result : side) ids.insert(result->replica);
    return ids.size();
  };
  bool swapped = replicas_in(sides.wrong) > replicas_in(sides.right);
  if (replicas_in(sides.wrong) == replicas_in(sides.right)) {
    const double ratio = norm_of(sides.right[0]->sketches) / norm_of(sides.wrong[0]->sketches);
    if (!check.outlier || (ratio < kOutlierFactor && ratio > 1 / kOutlierFactor)) return false;
    swapped = ratio > 1;
  }
  if (swapped) std::swap(sides.right, sides.wrong);
  return true;
}

// Whether another replica can settle a tie. If the job should have a third and that one is being restarted,
// the lighthouse waits for it, since the only other way out is to stop the job.
bool Lighthouse::may_get_third(const Check& check) {
  if (check.retries >= kMostRetries) return false;
  if (fresh_checker(check)) return true;
  if (!third_due_ && wanted_ > 2) third_due_ = now_ + options_.step_timeout;
  return wanted_ > 2 && now_ < third_due_;
}

// A loop that skips the micro-batches that do not count gives zeros for each check. Those would agree with
// each other, and get the blame put on the one replica whose gradient is right.
void Lighthouse::stop_for_empty_check() {
  stop_with("In step " + std::to_string(committed().step + 1) +
            ", a micro-batch gave no gradient when it was computed again as a check. Run its forward and "
            "backward passes also where batch.counts is false.");
}

// A replica passes only if another has confirmed its result, and none of its own results was wrong.
void Lighthouse::apply_outcome(const Check& check, const Check::Sides& sides) {
  if (check.outlier) confirmed_norm_ = std::max(confirmed_norm_, norm_of(sides.right[0]->sketches));
  for (const Check::Result* result : sides.right) {
    const auto is_own = [&](const Check::Result* each) { return each->replica == result->replica; };
    if (std::ranges::all_of(sides.right, is_own) || std::ranges::any_of(sides.wrong, is_own)) continue;
    passed_.insert(result->replica);
  }
  for (const Check::Result* result : sides.wrong) blame_result(*result, *sides.right[0]);
}

void Lighthouse::blame_result(const Check::Result& result, const Check::Result& right) {
  const auto found = replicas_.find(result.replica);
  if (found == replicas_.end()) return;
  const std::string gradient = "its gradient for step " + std::to_string(committed().step + 1);
  if (std::isfinite(norm_of(result.sketches)) || !stand_in_for(found->second)) {
    miscomputed(found->second, farthest_rank(result.sketches, right.sketches),
                gradient + " differs from two other computations of it");
  } else {
    distrust(found->second, SuspendReason::kNotFinite, gradient + " is not finite");
  }
}

// Compares the all-reduce's result with its inputs, and returns false if that ends the attempt. Each chunk is
// added up on one replica only, so an error there would reach all alike, and no comparison of their states
// would show it. After a second wrong sum the members are left out in turn, until the sum is right.
bool Lighthouse::sums_hold() {
  std::vector<Replica*> members;
  for (auto& [id, replica] : replicas_) {
    if (replica.in_epoch()) members.push_back(&replica);
  }
  std::optional<std::uint32_t> failed;
  for (std::uint32_t rank = 0; rank < ranks_ && !failed; ++rank) {
    const Vote& first = members[0]->ranks.at(rank).vote;
    std::vector<memory::Sketch> parts;
    for (const Replica* member : members) {
      const Vote& vote = member->ranks.at(rank).vote;
      parts.push_back(vote.contribution.input);
      if (vote.result && first.result && vote.result->checksum != first.result->checksum) failed = rank;
    }
    if (first.result && !adds_up(parts, *first.result, first.contribution.rounding)) failed = rank;
  }
  const auto left_out = std::exchange(left_out_of_sum_, {});
  const std::string reason =
      "the all-reduce of step " + std::to_string(committed().step + 1) + " gave a wrong sum";
  if (!failed) {
    const auto found = left_out ? replicas_.find(left_out->first) : replicas_.end();
    if (found != replicas_.end() && !found->second.in_epoch())
      miscomputed(found->second, left_out->second, reason + " until it was left out");
    return running_;
  }
  effects_.emplace_back(WrongSum{committed().step + 1, reason});
  // A bit may have flipped in a send buffer, so all are filled again.
  for (Replica* member : members) discard(*member);
  if (++wrong_sums_ == 1) return false;
  if (wrong_sums_ > 2 * wanted_ + 2) {
    stop_with("The all-reduce of step " + std::to_string(committed().step + 1) +
              " gives a wrong sum at every try.");
  } else if (members.size() == 1) {
    miscomputed(*members[0], *failed, reason + " twice");
  } else {
    Replica& suspect = *members[wrong_sums_ % members.size()];
    left_out_of_sum_ = {suspect.id, *failed};
    heal_again(suspect);
  }
  return false;
}

// Blames a replica for a wrong computation. The first time it is healed. A heal does not mend a chip, so the
// second time it is set aside, and the steps since its last passed check are in doubt.
void Lighthouse::miscomputed(Replica& replica, std::uint32_t rank, const std::string& reason) {
  passed_.erase(replica.id);
  if (std::exchange(replica.blamed_in, attempt_) == attempt_) return;
  Reliability& reliability = reliability_.try_emplace(replica.id, committed().step).first->second;
  const auto before = std::exchange(reliability.erred_in, committed().round);
  if (!before || committed().round > *before + kForgiveAfter) {
    replica.suspect = true;
    if (!replica.admitted() || stand_in_for(replica))
      return distrust(replica, SuspendReason::kMiscomputed, reason);
    // The replica is the only holder, so it cannot heal, and its state has shown no fault. It computes the
    // step again.
    effects_.emplace_back(
        WrongSum{committed().step + 1, "replica " + std::to_string(replica.id) + " has erred: " + reason});
    return discard(replica);
  }
  const std::uint64_t trusted = reliability.passed_at;
  effects_.emplace_back(SetAside{replica.id, replica.incarnation, rank, reason + ", its second such fault"});
  if (trusted < committed().step) {
    const std::string cause = "replica " + std::to_string(replica.id) + " computes wrongly";
    effects_.emplace_back(InDoubt{trusted + 1, committed().step, cause, can_save()});
    if (can_save()) rollback_due_ = now_ + options_.step_timeout;
  }
  reliability_.erase(replica.id);
  evict(replica, "it computes wrongly", false);
}

// Runs at each commit, and keeps what the round's checks have shown.
void Lighthouse::close_checks() {
  std::uint64_t most = 0;
  for (auto& [id, replica] : replicas_) {
    most = std::max(most, count_of(replica.batches));
    if (!passed_.contains(id)) continue;
    replica.suspect = false;
    reliability_[id].passed_at = committed().step;
  }
  unchecked_ += most;
  usual_norm_ = std::max(usual_norm_ * kDecay,
                         std::min(largest_norm_, usual_norm_ > 0 ? 2 * usual_norm_ : largest_norm_));
  forget_checks();
}

void Lighthouse::forget_checks() {
  checks_.clear();
  passed_.clear();
  third_due_.reset();
  left_out_of_sum_.reset();
  confirmed_norm_ = largest_norm_ = 0;
  wrong_sums_ = 0;
}

}  // namespace viceroy::ft
