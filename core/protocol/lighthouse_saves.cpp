// Checkpoints: who writes them, which may be published, and the last one, which its holders wait for.
#include <utility>

#include "protocol/lighthouse.h"

namespace viceroy::ft {
namespace {

using namespace std::chrono_literals;

// The pause after each failure doubles, so the last save is tried for 15 s.
constexpr int kLastSaveTries = 5;
constexpr Duration kFirstPause = 1s;

}  // namespace

Effects Lighthouse::request_checkpoint(Time /*now*/) {
  checkpoint_wanted_ = true;
  return {};
}

Effects Lighthouse::published(std::uint64_t round, bool whole, Time now) {
  now_ = now;
  checkpointed_ |= whole;
  if (whole) saved_round_ = round;
  effects_.emplace_back(Published{});
  if (last_save_ && last_save_->commit_id.round == round) {
    if (whole) settle_last_save();
    if (!whole && last_save_->writer && last_save_->publishing) fail_last_save();
  }
  return take_effects();
}

// Whether the commit that is being made, which ends that step, is to have a checkpoint.
bool Lighthouse::checkpoint_due(std::uint64_t step) {
  if (!can_save() || (options_.saves_last && step >= spec_->steps)) return false;
  const std::uint64_t every = options_.checkpoint_every;
  return std::exchange(checkpoint_wanted_, false) || (every && step / every > committed().step / every);
}

// Tells the owner of a written checkpoint, once a vote or an audit has verified the writer's state. A bit may
// have flipped before the state was copied, and a checkpoint with that in it would bring it back after every
// restore.
void Lighthouse::pass_on_saved(Replica& replica) {
  if (!replica.saved) return;
  Saved& saved = *replica.saved;
  const bool verified = replica.voted_on >= saved.commit_id.round;
  // The owner may already have set aside the doubtful checkpoints, and would miss one that came after them.
  const bool doubted = saved.commit_id.round < replica.trusted_from || rollback_due_ ||
                       (replica.membership == Membership::kReleased && !verified);
  if (doubted && saved.error.empty())
    saved.error = "the state of replica " + std::to_string(replica.id) + " was in doubt";
  if (saved.error.empty() && !verified) return;
  if (replica.writing == saved.commit_id) replica.writing.reset();
  if (last_save_ && last_save_->commit_id == saved.commit_id && last_save_->writer == replica.id)
    last_save_->publishing = true;
  effects_.emplace_back(*std::exchange(replica.saved, {}));
}

// The replica is being removed, so the owner must hear that its checkpoint will not come.
void Lighthouse::abandon_save(Replica& replica) {
  if (last_save_ && last_save_->writer == replica.id && !last_save_->publishing) last_save_->writer.reset();
  if (replica.writing && replica.writing->round <= committed().round)
    effects_.emplace_back(
        Saved{*replica.writing, "", "replica " + std::to_string(replica.id) + " was lost as it wrote"});
}

// A last checkpoint is needed when the job ends or may be about to fail, or when all holders want to leave.
bool Lighthouse::needs_last_save() const {
  if (!can_save() || last_.initial() || !origin_.empty() || !error_.empty()) return false;
  if (last_save_ && last_save_->commit_id == committed() && last_save_->settled) return false;
  if (save_before_training_ == committed()) return true;
  // A replica that has missed the last step of a script's job may find no donor left, and then needs the
  // checkpoint.
  const bool missed = !names_.empty() && last_.replicas.size() < wanted_;
  if (finished() && (options_.saves_last || missed)) return true;
  const auto stays = [](const auto& entry) { return entry.second.admitted() && !entry.second.resigns; };
  return std::ranges::none_of(replicas_, stays);
}

void Lighthouse::settle_last_save() {
  last_save_->settled = true;
  unsettled_ = true;
}

void Lighthouse::fail_last_save() {
  LastSave& save = *last_save_;
  save.failed.insert(*std::exchange(save.writer, {}));
  save.due = now_ + kFirstPause * (1 << save.failures);
  if (++save.failures >= kLastSaveTries) settle_last_save();
}

// Advances the last checkpoint. Returns true while the holders must stay, so that another can write if the
// writer dies.
bool Lighthouse::awaits_last_save() {
  VICEROY_CHECK(!running_);
  if (!needs_last_save()) return false;
  if (std::ranges::none_of(replicas_, [](const auto& entry) { return entry.second.admitted(); })) {
    // A holder outside the epoch is about to be admitted, and can then write.
    return std::ranges::any_of(replicas_, [&](const auto& entry) {
      const Replica& each = entry.second;
      return each.follows() && !silent(each) && !each.cut_off &&
             (each.ready_at(committed()) || each.kept == committed());
    });
  }
  if (!last_save_ || last_save_->commit_id != committed()) last_save_ = {.commit_id = committed()};
  LastSave& save = *last_save_;
  if (save.writer) {
    const auto found = replicas_.find(*save.writer);
    Replica* const writer = found == replicas_.end() ? nullptr : &found->second;
    const bool absent = !writer || !writer->admitted() || (silent(*writer) && stand_in_for(*writer));
    if (absent && !save.publishing) {
      save.writer.reset();
    } else if (now_ - std::max(save.due, writer ? writer->advanced : Time()) > options_.step_timeout) {
      effects_.emplace_back(Saved{committed(), "", "its writing made no progress"});
      save.failures = std::max(save.failures, kLastSaveTries - 2);  // One more try, since each takes so long.
      fail_last_save();
    }
  }
  if (save.settled) return false;
  if (save.writer || now_ < save.due) return true;
  Replica* best = nullptr;
  const auto rank_of = [&](const Replica& each) {
    return std::tuple(silent(each), each.voted_on < committed().round, save.failed.contains(each.id),
                      each.since);
  };
  for (auto& [id, replica] : replicas_) {
    if (replica.admitted() && (!best || rank_of(replica) < rank_of(*best))) best = &replica;
  }
  // The writer's state is not verified: it has entered since the audit, or was too slow to answer.
  if (best->voted_on < committed().round && std::exchange(save.audited, best->id) != best->id) {
    begin_audit();
    return true;
  }
  save.writer = best->id;
  save.publishing = false;
  save.due = now_;
  best->writing = committed();
  tell(*best, Save{committed(), next_serial()});
  return true;
}

// After the last step the members wait to hear that it is verified, and that its checkpoint is settled.
void Lighthouse::let_finish() {
  if (!finished() || spec_->external_loop || !error_.empty()) return;
  if (std::ranges::any_of(replicas_,
                          [](const auto& entry) { return entry.second.awaited_since.has_value(); }))
    return;
  for (auto& [id, replica] : replicas_) {
    if (!replica.admitted() || std::exchange(replica.may_finish, true)) continue;
    tell(replica, MayFinish{});
    // The replica leaves its loop now, and would not hear a later request to save.
    last_save_ = {.commit_id = committed(), .settled = true};
  }
}

}  // namespace viceroy::ft
