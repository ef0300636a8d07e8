// The one authority on membership, on who computes what, and on what is committed. It does no I/O: each
// call takes an event and the time, and returns what to do. Time affects progress, never safety.
#pragma once

#include <deque>
#include <map>
#include <set>
#include <unordered_map>

#include "protocol/cover.h"
#include "protocol/events.h"
#include "protocol/pool.h"
#include "protocol/shares.h"

namespace viceroy::ft {

using LinkId = std::uint64_t;

struct LighthouseOptions {
  std::string job;
  std::uint32_t term = 0;
  std::uint32_t replicas = 1;  // How many are given work. At the start it waits `start_grace` for them.
  std::uint32_t min_replicas = 1;
  Duration start_grace = std::chrono::seconds(20);
  Duration absence_timeout = std::chrono::seconds(1);   // Of silence, before a replica is left out.
  Duration silence_timeout = std::chrono::seconds(10);  // And before it is evicted.
  Duration step_timeout = std::chrono::minutes(10);     // Without progress, in a step or in a heal.
  std::uint64_t max_unlogged = 1 << 16;                 // Training pauses at this many records.
  std::string staging_dir;  // Where checkpoints are written. If it is set, a lost job waits for `restore`.
  std::uint64_t checkpoint_every = 0;  // Steps. The owner may also ask for one at any time.
  bool saves_last = false;             // The last step has a checkpoint too.
  bool must_save = false;              // A script that saves its own checkpoints is refused.
  // Set if the job may have had a lighthouse before: the last record that was logged.
  std::optional<Record> successor;
  // Zero if a successor needs this one's address, and so its death. Otherwise how long `renew` lets it
  // commit.
  Duration lease{};
  Duration predecessor_lease{};  // What may be left of that of an earlier one, which is not known to be dead.
};

struct Send {
  std::vector<LinkId> links;
  FromLighthouse message;
};
struct Close {
  LinkId link;
};
using Effect = std::variant<Send, Close, Event>;
using Effects = std::vector<Effect>;

class Lighthouse {
 public:
  Lighthouse(LighthouseOptions options, Time now);

  Effects receive(LinkId link, const ToLighthouse& message, Time now);
  Effects closed(LinkId link, Time now);
  // Call it several times in each `absence_timeout`.
  Effects tick(Time now);

  // These come from its owner. A death also fences an incarnation that has not joined yet.
  Effects declare_dead(ReplicaId replica, std::uint64_t incarnation, Time now);
  Effects logged(std::uint64_t round, std::uint64_t epoch, Time now);
  Effects scale(std::uint32_t replicas, Time now);
  // At the next commit. With no replica named, all go, and no more are taken.
  Effects release(std::optional<ReplicaId> replica, Time now);
  // Before anyone joins, or after Lost. The job goes on from the checkpoint or from the replicas' fallback,
  // whichever is newer. With neither, it is over.
  Effects restore(std::optional<Restored> checkpoint, Time now);
  // The answer to an InDoubt that awaits it. With no checkpoint the job goes on as it is.
  Effects roll_back(std::optional<Restored> checkpoint, Time now);
  // Of the next commit.
  Effects request_checkpoint(Time now);
  // The answer to each Saved.
  Effects published(std::uint64_t round, bool whole, Time now);
  // No successor had been started at the time `as_of`. With `heard`, whoever would start one has also heard
  // all events up to then.
  Effects renew(Time as_of, bool heard, Time now);

 private:
  enum class Membership : std::uint8_t {
    kJoining,   // It has been told nothing yet.
    kReleased,  // It has been told all.
    kHealing,   // Follows the commits from outside the epoch.
    kInvited,   // In the epoch. Its work is held back until it has applied the last commit.
    kAdmitted,
  };
  enum class Phase : std::uint8_t {
    kRebuilding,
    kNoInitialState,  // No initial state has been chosen.
    kGathering,
    kTraining,
    kLost,  // Its owner may have a checkpoint.
    kOver,
  };
  struct Rank {
    LinkId link = 0;
    Join join;
    Time heard;
    Heartbeat heartbeat;
    std::optional<Ready> ready;
    Vote vote;
    Fallback fallback;
    Audited audited;
  };
  struct Replica {
    ReplicaId id = 0;
    std::uint64_t incarnation = 0;
    std::map<std::uint32_t, Rank> ranks;
    Membership membership = Membership::kJoining;
    Time joined;
    Time since;     // The start of its heal.
    Time advanced;  // Its last progress.
    // When a rank was last at a breakpoint or outside its loop. That can get it left out, but not evicted.
    Time excused;
    std::uint64_t heal = 0;
    std::optional<CommitId>
        kept;  // A state that it holds without a donor's help, and may have yet to report.
    bool initial_holder = false;
    bool newcomer = false;
    bool cold = false;
    bool heals_on_entry = false;
    bool has_held = false;        // It may have a fallback.
    std::optional<bool> standby;  // As last reported: whether it follows the commits.
    bool resigns = false;
    int read_failures = 0;  // Failed reads in this round, by it or from it.
    int stalls = 0;         // Of late. Each doubles the time that it is waited for.
    int bad_results = 0;    // Of late: sums that were not finite, and states that were not the others'.
    Pace pace;
    Ranges discarded;  // The start of its work in this round, up to the last kDiscard.
    Ranges batches;
    std::optional<CommitId> writing;
    bool may_finish = false;
    std::optional<Saved> saved;  // Held back until the state in it has been voted on.
    std::uint64_t trusted_from = 0;
    std::uint64_t voted_on = 0;
    std::uint64_t fallback_query = 0;
    std::uint64_t audit = 0;
    int doubts = 0;               // As a healer, since the last commit.
    bool suspect = false;         // It has computed wrongly, and has passed no check since.
    std::uint64_t blamed_in = 0;  // An attempt.

    std::optional<Time> awaited_since;
    Duration waited{};  // By the others, for this heal.
    Time next_wait;     // As a spare, it is not waited for before.
    Time stalled_at;
    Time reported;
    std::uint64_t reported_bytes = 0;

    bool cut_off = false;  // It is left out for a broken path.
    Time last_silent;
    std::set<ReplicaId> suspected;  // By its heal.
    std::uint64_t probe = 0;
    Time probe_began;
    std::set<std::uint32_t> probing;            // Ranks.
    std::map<ReplicaId, std::uint64_t> probed;  // With their incarnations.
    std::map<ReplicaId, std::string> probe_failures;
    // The probes that began with its heal: who makes each one, and its serial.
    std::map<ReplicaId, std::uint64_t> entry_probes;

    bool follows() const { return membership >= Membership::kHealing; }
    bool in_epoch() const { return membership >= Membership::kInvited; }
    bool admitted() const { return membership == Membership::kAdmitted; }
    bool ready_at(const CommitId& commit_id) const;
    bool asks(const CommitId& commit_id) const;  // For a pausing heal.
    Lag lag() const;
    Time heard() const;
    std::vector<LinkId> links() const;
    std::vector<memory::Sketch> inputs() const;  // As its ranks have voted.
  };

  struct Path {
    std::set<ReplicaId> failing;  // Its ends that have yet to read over it again.
    Time trusted_from;
    std::optional<Time> mended;
    int doublings = 0;

    bool broken() const { return !failing.empty(); }
  };
  // After a failed read in an attempt, all members probe each other.
  struct PathTest {
    ReplicaId reader;
    ReplicaId owner;
    Time due;
    bool begun = false;
  };

  struct OpenAudit {
    std::uint64_t serial;
    Time began;
    std::optional<Duration> first_answer;
  };
  // Micro-batches that are computed more than once in this round, and what each computation gave.
  struct Check {
    struct Result {
      ReplicaId replica;
      std::uint64_t serial;                  // Of the Fingerprint that brings the sketches.
      std::vector<memory::Sketch> sketches;  // One for each rank. Empty until the replica has voted.
    };
    // The results, divided by whether they agree with the two that are closest to each other.
    struct Sides {
      double closest = 0;  // The distance between those two.
      std::vector<const Result*> right;
      std::vector<const Result*> wrong;
      bool wrong_repeats = false;  // Two of the wrong ones agree with each other too.
    };

    Sides divide(bool exact, double tolerance) const;

    Ranges batches;
    std::vector<Result> results;
    bool outlier = false;  // It checks the first result, whose norm is unusual. Otherwise it is a sample.
    int retries = 0;
  };
  // It outlasts a restart, which is on the same device.
  struct Reliability {
    std::uint64_t passed_at = 0;  // The step before its last passed check, or before its first work.
    std::optional<std::uint64_t> erred_in;  // A round.
  };

  struct LastSave {
    CommitId commit_id;
    std::optional<ReplicaId> writer;
    std::optional<ReplicaId> audited;  // The last for which it has asked for another audit.
    bool publishing = false;
    Time due;  // Of the present try, or of the next.
    int failures = 0;
    std::set<ReplicaId> failed;
    bool settled = false;  // It is whole, or has been given up.
  };

  // Membership, in lighthouse.cpp.
  Effects take_effects();
  void join(LinkId link, const Join& join);
  std::optional<std::string> refusal_reason(const Join& join) const;
  void greet_all();
  void greet(Replica& replica);
  void welcome(Replica& replica, bool holds_state);
  void on_heartbeat(Replica& replica, Rank& rank, const Heartbeat& heartbeat);
  void ready(Replica& replica, Rank& rank, const Ready& ready);
  void heal_again(Replica& replica);
  void invite(Replica& replica);
  void admit(Replica& replica);
  void discard(Replica& replica);
  void suspend(Replica& replica);
  void shrink();
  void release_resigned();
  void evict(Replica& replica, const std::string& reason, bool alive);
  void remove(Replica& replica, const Dismissed& notice);
  void announce();
  void send_view(const std::vector<const Replica*>& receivers);
  void tell(const Replica& replica, FromLighthouse message);

  // Rounds, in lighthouse_rounds.cpp.
  void advance();
  void suspend_surplus();
  std::vector<Replica*> fill_epoch();
  void assign_work(const std::vector<Replica*>& members);
  void send_attempt(const Replica& replica);
  void vote(Replica& replica, Rank& rank, const Vote& vote);
  bool accept_not_finite(Replica& replica);
  bool abort_step(const std::string& mismatch = "");
  void disagree(const Mismatch& mismatch);
  void distrust(Replica& replica, SuspendReason kind, const std::string& reason);
  bool grow_send_buffers(const Ranges& wanted);
  void update_paces();
  void check_commit_invariants() const;
  void commit();

  // States that differ, in lighthouse_audits.cpp.
  std::string name_of(std::size_t piece) const;
  void blame_change(Replica& replica, std::uint32_t piece);
  void stop_with(const std::string& error);
  bool states_agree();
  void begin_audit();
  void doubt(Replica& healer, const Doubt& doubt);
  bool audits();
  std::optional<std::string> changed_by_script(std::uint32_t rank, const Digests& some, const Digests& others,
                                               bool outvoted);
  void compare_states(const std::vector<Replica*>& answered);
  void distrust_all(const std::string& difference);

  // Wrong gradients, in lighthouse_checks.cpp.
  bool gradients_repeat() const;
  void assign_checks(const std::vector<Replica*>& all);
  void add_check(Check& check, Replica& replica);
  Replica* fresh_checker(const Check& check);
  void compute_again(Check& check);
  bool gradients_hold();
  void look_for_outlier();
  void evaluate_checks();
  void abandon(const Check& check);
  bool evaluate(const Check& check);
  bool evaluate_by_norm(const Check& check);
  static bool break_tie(const Check& check, Check::Sides& sides);
  bool may_get_third(const Check& check);
  void stop_for_empty_check();
  void apply_outcome(const Check& check, const Check::Sides& sides);
  void blame_result(const Check::Result& result, const Check::Result& right);
  bool sums_hold();
  void miscomputed(Replica& replica, std::uint32_t rank, const std::string& reason);
  void close_checks();
  void forget_checks();

  // A script's jobs, one after another, in lighthouse_jobs.cpp.
  std::uint64_t current_start() const { return std::max(last_.start, spec_ ? spec_->start : 0); }
  bool goes_on(const Join& join) const;
  bool is_in_loop(const Join& join) const;
  void begin_job(const JobSpec& spec);
  bool awaits_first_state();
  void start_chain(std::uint64_t digest);
  Dismissed ending(std::string reason) const;

  // Checkpoints, in lighthouse_saves.cpp.
  bool can_save() const { return !options_.staging_dir.empty() && spec_ && !spec_->external_loop; }
  bool checkpoint_due(std::uint64_t step);
  void pass_on_saved(Replica& replica);
  void abandon_save(Replica& replica);
  bool needs_last_save() const;
  void settle_last_save();
  void fail_last_save();
  bool awaits_last_save();
  void let_finish();

  // Time, in lighthouse_watch.cpp.
  bool silent(const Replica& replica) const { return now_ - replica.heard() > options_.absence_timeout; }
  bool has_done_work(const Replica& replica) const;
  Replica* stand_in_for(const Replica& replica);
  void watch(Replica& replica);
  void evict_laggards();

  // Waiting for heals, in lighthouse_heals.cpp.
  bool has_vacancy() const;
  bool heal_paused(const Replica& replica) const;
  void consider_waiting_for(Replica& replica);
  void stand_by(Replica& replica, const std::string& behind);
  void begin_wait(Replica& replica, Lag lag);
  void end_wait(Replica& replica);
  bool waits_for_heals();
  void report_progress(Replica& replica);

  // Broken paths, in lighthouse_paths.cpp.
  void blame_read(Replica& reader, ReplicaId owner);
  bool tests_paths();
  void probe(Replica& replica, const std::set<ReplicaId>& peers);
  void probe_paths_of(Replica& healer);
  bool paths_untested(const Replica& healer) const;
  void probe_in_background();
  void on_probed(Replica& replica, const Rank& rank, const Probed& probed);
  void update_path(ReplicaId reader, ReplicaId owner, const std::string* failure);
  void forget_paths_of(ReplicaId id);
  void leave_out_for_paths();

  // Going back, in lighthouse_loss.cpp.
  const Record* fallback_of(const Replica& replica) const;
  bool answered(const Replica& replica) const;
  const Record* newest_fallback() const;
  void ask_for_fallbacks();
  void give_up();
  void dismiss_followers();
  void go_back_to_replica(Record record);
  Restored go_back(Restored origin);

  // Taking over and being replaced, in lighthouse_succession.cpp.
  void miss(ReplicaId id) { missing_.try_emplace(id, now_); }
  bool may_commit() const;
  bool fenced();
  void rebuild();
  bool gone(const Peer& peer) const;
  bool continues(const Replica& replica, const Record& last) const;
  bool take_back(Replica& replica);
  void resume(Replica& replica, bool member);

  // The term is in it, so that no other lighthouse uses the same.
  std::uint64_t next_serial() { return (epoch_ >> kTermShift << kTermShift) + ++serials_; }
  const CommitId& committed() const { return last_.commit_id; }
  bool finished() const { return spec_ && committed().step >= spec_->steps; }
  std::uint64_t steps_in_round() const;
  std::uint32_t min_replicas() const { return std::max(options_.min_replicas, spec_->min_replicas); }

  const LighthouseOptions options_;
  Time now_;
  Effects effects_;

  // Fixed by the first to join.
  std::optional<JobSpec> spec_;
  std::uint32_t ranks_ = 0;
  std::map<std::uint32_t, std::uint64_t> layouts_;
  std::vector<std::string> names_;

  std::map<ReplicaId, Replica> replicas_;
  std::unordered_map<LinkId, std::pair<Replica*, Rank*>> links_;
  std::map<ReplicaId, std::uint64_t> lowest_incarnation_;
  // Incarnations that are done with the job of that start, and may join a later one.
  std::map<ReplicaId, std::pair<std::uint64_t, std::uint64_t>> done_with_;

  Phase phase_;
  Time phase_began_;
  std::uint32_t wanted_;
  bool stopping_ = false;
  bool superseded_ = false;
  bool left_when_done_ = false;  // Someone had the result and left in peace, so nothing can be lost.
  bool waiting_ = false;
  bool unsettled_ = false;  // Something has changed that may let an attempt start.
  Time last_tick_;
  Record last_;
  Record rollback_point_;
  std::string origin_;  // A checkpoint of the last commit.
  std::uint64_t logged_ = 0;
  std::deque<Record> unlogged_;
  std::optional<Pool> pool_;
  std::vector<std::pair<ReplicaId, Ranges>> suspects_;  // Uncommitted work whose sum was not finite.

  Ranges added_;
  std::string error_;  // For which the job stops.

  std::optional<OpenAudit> audit_;
  std::optional<CommitId> verified_;
  std::set<std::pair<std::uint32_t, std::size_t>> repaired_;  // By the last audit: ranks and their digests.
  std::uint64_t repaired_in_ = 0;                             // A round,
  std::uint64_t repaired_attempt_ = 0;                        // and the version of its state.
  std::optional<std::uint64_t> spread_in_;                    // The version in which most tensors differed.

  std::map<ReplicaId, Reliability> reliability_;
  std::uint64_t unchecked_ = 0;  // The most micro-batches that any member has computed since the last checks.
  double tolerance_ = 0;         // Raised above the spec's where computations have been seen to differ.
  double usual_norm_ = 0;        // Of one micro-batch's gradient, at most, in recent steps.
  std::optional<Time> rollback_due_;
  // These are of the present round.
  std::vector<Check> checks_;
  std::set<ReplicaId> passed_;
  std::optional<Time> third_due_;  // Two replicas disagree, and until then wait for another.
  double largest_norm_ = 0;
  double confirmed_norm_ = 0;  // Of a sum that stood out, and proved to be right.
  std::size_t wrong_sums_ = 0;
  std::optional<std::pair<ReplicaId, std::uint32_t>> left_out_of_sum_;  // With the rank whose sum was wrong.

  std::uint64_t epoch_;
  bool epoch_outdated_ = false;
  std::uint64_t attempt_ = 0;
  std::uint64_t highest_attempt_ = 0;  // That any member has heard of.
  bool running_ = false;               // That attempt may still commit.
  bool skipping_ = false;
  std::uint64_t shrunk_round_ = 0;
  Time round_began_;
  Time round_advanced_;
  std::optional<Time> first_work_done_;
  std::size_t votes_missing_ = 0;
  std::uint64_t disagreed_in_ = 0;  // An attempt.

  std::map<Pair, Path> paths_;  // Those that are broken, or have been.
  std::optional<PathTest> path_test_;
  std::uint64_t last_probe_ = 0;
  bool any_cut_off_ = false;

  std::uint64_t fallback_query_ = 0;
  std::optional<Time> query_began_;
  std::optional<Time> lost_at_;

  bool checkpointed_ = false;
  bool checkpoint_wanted_ = false;
  std::optional<LastSave> last_save_;
  std::uint64_t serials_ = 0;

  // Since when each has been unaccounted for. A successor could go on from any of them.
  std::map<ReplicaId, Time> missing_;
  Time owner_heard_;
  Time leased_until_;
  std::optional<Time> first_commit_;
  std::optional<Time> fenced_since_;
  const Time began_ = now_;
};

}  // namespace viceroy::ft
