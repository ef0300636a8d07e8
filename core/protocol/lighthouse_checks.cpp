// Gradients that are computed wrongly. Some micro-batches are computed on a second replica too, and so is any
// sum that stands out. The all-reduce's result is compared with what went into it.
#include <cmath>
#include <utility>

#include "protocol/lighthouse.h"
#include "protocol/sketches.h"

namespace viceroy::ft {
namespace {

constexpr double kStandsOut = 3;      // Times the largest that is usual.
constexpr double kUsualFades = 0.95;  // With each commit.
constexpr double kClearlyApart = 4;   // Times the distance between results that agree.
constexpr double kFarAbove = 100;     // Times another norm, beyond what noise explains.
constexpr double kMostTolerance = 0.5;
constexpr int kMostOrders = 6;
constexpr std::uint64_t kForgiveAfter = 10'000;  // Rounds.

}  // namespace

bool Lighthouse::recomputes() const { return spec_->check_every && tolerance_ <= kMostTolerance; }

// In a ring, so that every member has one more micro-batch, and none waits for another.
void Lighthouse::assign_checks(const std::vector<Replica*>& all) {
  std::vector<Replica*> members;
  std::ranges::copy_if(all, std::back_inserter(members), &Replica::admitted);
  const bool due = unchecked_ >= spec_->check_every || std::ranges::any_of(members, &Replica::suspect);
  if (!recomputes() || !due || members.size() < 2) return;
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

// It comes before the replica's own work, none of which it may have heard of.
void Lighthouse::add_check(Check& check, Replica& replica) {
  const std::uint64_t serial = next_serial();
  replica.discarded = joined(joined(replica.discarded, check.batches), {fingerprint_mark(serial), kDiscard});
  check.results.push_back({replica.id, serial});
}

// By a replica that has not computed it yet, or else by each that has.
void Lighthouse::compute_again(Check& check) {
  std::vector<Replica*> fresh, others;
  for (auto& [id, replica] : replicas_) {
    const bool has = std::ranges::count(check.results, id, &Check::Result::replica) > 0;
    if (replica.admitted()) (has ? others : fresh).push_back(&replica);
  }
  fresh.resize(std::min<std::size_t>(fresh.size(), 1));
  for (Replica* replica : fresh.empty() ? others : fresh) {
    discard(*replica);
    add_check(check, *replica);
  }
}

// All votes are in. False if the attempt has been ended.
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
  // Those who have computed an outlier again have had to do their own work again too.
  if (std::ranges::any_of(checks_, &Check::stands_out)) evaluate_checks();
  if (running_) look_for_outlier();
  if (running_) evaluate_checks();
  return running_;
}

void Lighthouse::evaluate_checks() {
  for (Check& check : std::exchange(checks_, {})) {
    if (!error_.empty() || evaluate(check)) continue;
    if (++check.orders > kMostOrders) {
      if (check.stands_out) confirmed_norm_ = std::max(confirmed_norm_, norm_of(check.results[0].sketches));
      continue;
    }
    compute_again(check);
    checks_.push_back(std::move(check));
  }
}

// The norm of a sum of k gradients is from the root of k to k times that of one.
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
  if (!recomputes() || norms.empty() || std::ranges::any_of(norms, overflows)) return;
  std::ranges::sort(norms, {}, most);
  // A moderate spike in all of them needs no second look.
  const double calmest = norms.size() > 1 ? most(norms.front()) : 0;
  const double usual = usual_norm_ > 0 ? std::clamp(calmest, usual_norm_, kFarAbove * usual_norm_) : calmest;
  if (std::isfinite(norms.back().second)) largest_norm_ = most(norms.back());
  for (const auto& entry : norms) {
    if (usual == 0 || entry.second <= kStandsOut * usual * count(entry) ||
        entry.second <= 2 * confirmed_norm_)
      continue;
    Replica& replica = *entry.first;
    checks_.push_back({.batches = merged(replica.batches),
                       .results = {{replica.id, 0, replica.inputs()}},
                       .stands_out = true});
  }
}

// False if it takes another computation.
bool Lighthouse::evaluate(const Check& check) {
  const auto& results = check.results;
  if (results.size() < 2) return !check.stands_out;
  const bool exact = spec_->tolerance == 0;
  const double tolerance = std::max(tolerance_, spec_->tolerance);
  const auto apart = [&](const Check::Result* one, const Check::Result* other) {
    return distance(one->sketches, other->sketches, exact);
  };
  const Check::Result *one = results.data(), *other = &results[1];
  for (const auto* first = results.data(); first != &results.back(); ++first) {
    for (const auto* second = first + 1; second <= &results.back(); ++second) {
      if (apart(first, second) < apart(one, other)) one = first, other = second;
    }
  }
  const double closest = apart(one, other);
  if (closest > tolerance && results.size() == 2) return false;
  if (closest > tolerance) {  // No two agree, so the computation itself does not repeat.
    tolerance_ = kClearlyApart * closest;
    if (!recomputes()) effects_.emplace_back(Unchecked{committed().step + 1});
    if (!check.stands_out) return true;
    const auto norm = [](const Check::Result& result) { return norm_of(result.sketches); };
    const Check::Result& largest = *std::ranges::max_element(results.begin() + 1, results.end(), {}, norm);
    if (norm(results[0]) > kFarAbove * norm(largest)) {
      blame_result(results[0], largest);
    } else {
      confirmed_norm_ = std::max(confirmed_norm_, norm(results[0]));
    }
    return true;
  }
  tolerance_ *= kUsualFades;

  std::vector<const Check::Result*> right, wrong;
  for (const Check::Result& result : results) {
    const bool far =
        std::min(apart(&result, one), apart(&result, other)) > std::max(tolerance, kClearlyApart * closest);
    (far ? wrong : right).push_back(&result);
  }
  const std::string step = std::to_string(committed().step + 1);
  if (!wrong.empty() && norm_of(right[0]->sketches) == 0) {
    stop_with("In step " + step +
              ", a micro-batch gave no gradient when it was computed again as a check. Run its forward and "
              "backward passes also where batch.counts is false.");
    return true;
  }
  const auto replicas_in = [](const std::vector<const Check::Result*>& some) {
    std::set<ReplicaId> ids;
    for (const Check::Result* result : some) ids.insert(result->replica);
    return ids.size();
  };
  const bool repeats = wrong.size() > 1 && apart(wrong[0], wrong[1]) <= tolerance;
  if (repeats && replicas_in(wrong) > replicas_in(right)) {
    std::swap(right, wrong);
  } else if (repeats && replicas_in(wrong) == replicas_in(right)) {
    // Two replicas each repeat their own result. Only one that is far above the usual is to blame.
    const double ratio = norm_of(right[0]->sketches) / norm_of(wrong[0]->sketches);
    if (!check.stands_out || (ratio < kStandsOut && ratio > 1 / kStandsOut)) {
      if (may_get_third(check)) return false;
      stop_with("Replicas " + std::to_string(right[0]->replica) + " and " +
                std::to_string(wrong[0]->replica) +
                " compute different gradients from the same samples of step " + step +
                ", and each repeats its own. Either the loss depends on the replica, or one of their devices "
                "computes wrongly. With a third replica, that one is found and set aside.");
      return true;
    }
    if (ratio > 1) std::swap(right, wrong);
  }
  if (check.stands_out) confirmed_norm_ = std::max(confirmed_norm_, norm_of(right[0]->sketches));
  for (const Check::Result* result : right) {
    const auto is_own = [&](const Check::Result* each) { return each->replica == result->replica; };
    if (std::ranges::all_of(right, is_own) || std::ranges::any_of(wrong, is_own)) continue;
    passed_.insert(result->replica);
  }
  for (const Check::Result* result : wrong) blame_result(*result, *right[0]);
  return true;
}

// One that is being restarted is waited for.
bool Lighthouse::may_get_third(const Check& check) {
  if (check.orders >= kMostOrders) return false;
  for (const auto& [id, replica] : replicas_) {
    if (replica.in_epoch() && std::ranges::count(check.results, id, &Check::Result::replica) == 0)
      return true;
  }
  if (!third_due_ && wanted_ > 2) third_due_ = now_ + options_.step_timeout;
  return wanted_ > 2 && now_ < third_due_;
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

// Each chunk is added up once, so an error there would reach all replicas alike.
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
  for (Replica* member : members) discard(*member);  // A sum may have changed where it lay.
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

// A heal does not mend a chip, so the second time it is set aside.
void Lighthouse::miscomputed(Replica& replica, std::uint32_t rank, const std::string& reason) {
  passed_.erase(replica.id);
  if (std::exchange(replica.blamed_in, attempt_) == attempt_) return;
  Reliability& reliability = reliability_.try_emplace(replica.id, committed().step).first->second;
  const auto before = std::exchange(reliability.erred_in, committed().round);
  if (!before || committed().round > *before + kForgiveAfter) {
    replica.suspect = true;
    if (!replica.admitted() || stand_in_for(replica))
      return distrust(replica, SuspendReason::kMiscomputed, reason);
    // It has the only state, in which no fault has been found.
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

// At a commit.
void Lighthouse::close_checks() {
  std::uint64_t most = 0;
  for (auto& [id, replica] : replicas_) {
    most = std::max(most, count_of(replica.batches));
    if (!passed_.contains(id)) continue;
    replica.suspect = false;
    reliability_[id].passed_at = committed().step;
  }
  unchecked_ += most;
  usual_norm_ = std::max(usual_norm_ * kUsualFades,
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

Effects Lighthouse::roll_back(std::optional<Restored> checkpoint, Time now) {
  now_ = now;
  unsettled_ = true;
  if (!std::exchange(rollback_due_, {}) || !checkpoint) return take_effects();
  const std::string reason = "the job goes back to step " + std::to_string(checkpoint->record.commit_id.step);
  for (auto next = replicas_.begin(); next != replicas_.end();) {
    if (Replica& replica = next++->second; replica.follows()) evict(replica, reason, true);
  }
  query_began_.reset();
  phase_ = Phase::kLost;
  return restore(std::move(checkpoint), now);
}

}  // namespace viceroy::ft
