// The one authority on membership, on who computes what, and on what is committed. It does no I/O: each call
// takes an event and the time, and returns what to do. Time affects progress, never safety.
//
// Its owner is the program that runs it, logs its events and publishes checkpoints. A replica joins, heals,
// is invited into the epoch and is admitted. A suspended replica keeps its processes and follows the commits
// until it can be admitted again; an evicted one must be restarted. A follower is any replica that is sent
// the commits, and a holder is one that has the state of the last commit.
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
  // How many replicas are given work. At the start the lighthouse waits `start_grace` for that many.
  std::uint32_t replicas = 1;
  std::uint32_t min_replicas = 1;
  Duration start_grace = std::chrono::seconds(20);
  Duration absence_timeout = std::chrono::seconds(1);   // Silence for this long suspends a replica.
  Duration silence_timeout = std::chrono::seconds(10);  // Silence for this long evicts it.
  // The longest that a step or a heal may go without progress.
  Duration step_timeout = std::chrono::minutes(10);
  std::uint64_t max_unlogged = 1 << 16;  // Training pauses at this many records.
  std::string staging_dir;  // Where checkpoints are written. If it is set, a lost job waits for `restore`.
  std::uint64_t checkpoint_every = 0;  // In steps. The owner may also ask for one at any time.
  bool saves_last = false;             // The last step has a checkpoint too.
  bool must_save = false;              // A script that saves its own checkpoints is refused.
  // Set if the job may have had a lighthouse before: the last record that was logged.
  std::optional<Record> successor;
  // How long each `renew` lets this lighthouse commit. Zero if it needs no lease, because a successor listens
  // at the same address and so cannot start while this one lives.
  Duration lease{};
  // How long an earlier lighthouse that is not known to be dead may still commit.
  Duration predecessor_lease{};
  // Failed replicas are restarted, and keep snapshots in their hosts' memory. A lost job waits for them.
  bool snapshots = false;
  // For a successor: the log's history up to its last record, in the order of the epochs.
  std::vector<EpochEnd> history;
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

  // The owner makes the calls from here on. This one also keeps out an incarnation that has not joined yet.
  Effects declare_dead(ReplicaId replica, std::uint64_t incarnation, Time now);
  // The log has all records up to that one, so the members need not keep them any longer.
  Effects logged(std::uint64_t round, std::uint64_t epoch, Time now);
  Effects scale(std::uint32_t replicas, Time now);
  // Releases the replica at the next commit. With none named, the job stops: all go, and no more are taken.
  Effects release(std::optional<ReplicaId> replica, Time now);
  // Call it before anyone joins, or after Lost. The job goes on from the checkpoint or from the replicas'
  // fallback, whichever is newer. With neither, it is over.
  Effects restore(std::optional<Restored> checkpoint, Time now);
  // The answer to an InDoubt that awaits it. With no checkpoint the job goes on as it is.
  Effects roll_back(std::optional<Restored> checkpoint, Time now);
  // No replica will be restarted any more, so nobody can bring a snapshot.
  Effects forgo_snapshots(Time now);
  // Asks for a checkpoint of the next commit.
  Effects request_checkpoint(Time now);
  // The answer to each Saved.
  Effects published(std::uint64_t round, bool whole, Time now);
  // Renews the commit lease: no successor had been started at the time `as_of`. With `heard`, whoever would
  // start one has also heard all events up to then.
  Effects renew(Time as_of, bool heard, Time now);

 private:
  enum class Membership : std::uint8_t {
    kJoining,   // It has not been welcomed yet.
    kReleased,  // It has been told to end, and is sent no more commits.
    kHealing,   // Follows the commits from outside the epoch.
    kInvited,   // In the epoch. Its work is held back until it has applied the last commit.
    kAdmitted,
  };
  enum class Phase : std::uint8_t {
    // A successor waits for the ranks of the earlier lighthouse to tell it about the job.
    kRebuilding,
    kNoInitialState,  // No initial state has been chosen.
    // The job has a state, and waits for enough replicas to start.
    kGathering,
    kTraining,
    kRestoring,  // No replica holds the last commit, and restarted ones are loading their snapshots.
    kLost,       // No replica holds the last commit, and the owner is looking for a checkpoint.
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
    std::optional<SnapshotAnswer> snapshot;
  };
  struct Replica {
    ReplicaId id = 0;
    std::uint64_t incarnation = 0;
    std::map<std::uint32_t, Rank> ranks;
    Membership membership = Membership::kJoining;
    Time joined;
    Time since;     // The start of its heal.
    Time advanced;  // Its last progress.
    // When one of its ranks was last at a breakpoint or outside its loop. Holding up a step in that way gets
    // the replica suspended, but never evicted.
    Time excused;
    // The number of the last HealAgain that it was sent.
    std::uint64_t heal = 0;
    // A state that it holds without a donor's help. The job is not lost while that is the last commit, even
    // if the replica has yet to report it.
    std::optional<CommitId> kept;
    // It had the state when it was welcomed, so its admission is not logged as a heal.
    bool initial_holder = false;
    bool newcomer = false;
    bool cold = false;
    bool heals_on_entry = false;
    bool has_held = false;        // It has held some committed state, so it may have a fallback.
    std::optional<bool> standby;  // What the last Standby event said: whether it follows the commits.
    bool resigns = false;
    bool asked_for_snapshot = false;
    int read_failures = 0;  // Failed reads in this round, by it or from it.
    int stalls = 0;         // Recent stalls. Each doubles the time that it is waited for.
    int bad_results = 0;    // Recent gradients or states that were wrong.
    Pace pace;
    Ranges discarded;  // Its list of work in this round, up to the last kDiscard.
    Ranges batches;
    std::optional<CommitId> writing;
    bool may_finish = false;
    std::optional<Saved> saved;  // Kept from the owner until a vote or an audit has verified the state in it.
    // Its checkpoints of earlier rounds than this are in doubt.
    std::uint64_t trusted_from = 0;
    // The last round whose state a vote or an audit has verified on this replica.
    std::uint64_t voted_on = 0;
    // The serials of the last FallbackQuery and Audit that it was sent.
    std::uint64_t fallback_query = 0;
    std::uint64_t audit = 0;
    int doubts = 0;               // The audits that it has caused as a healer since the last commit.
    bool suspect = false;         // It has computed wrongly, and has passed no check since.
    std::uint64_t blamed_in = 0;  // An attempt.

    std::optional<Time> awaited_since;
    Duration waited{};  // How long the members have paused for this heal.
    Time next_wait;     // While it is a spare, the members do not pause for it before this time.
    Time stalled_at;
    Time reported;
    std::uint64_t reported_bytes = 0;

    bool cut_off = false;  // It is left out for a broken path.
    Time last_silent;
    std::set<ReplicaId> suspected;  // Peers that its heal could not read. The paths to them are to be probed.
    // The serial of its last Probe, which the next four describe.
    std::uint64_t probe = 0;
    Time probe_began;
    std::set<std::uint32_t> probing;            // Its ranks that have yet to answer.
    std::map<ReplicaId, std::uint64_t> probed;  // The peers, with their incarnations.
    std::map<ReplicaId, std::string> probe_failures;
    // The probes that began with its heal: who makes each one, and its serial.
    std::map<ReplicaId, std::uint64_t> entry_probes;

    bool follows() const { return membership >= Membership::kHealing; }
    bool in_epoch() const { return membership >= Membership::kInvited; }
    bool admitted() const { return membership == Membership::kAdmitted; }
    bool ready_at(const CommitId& commit_id) const;
    bool asks(const CommitId& commit_id) const;  // Whether it is a Participant that asks to enter and heal.
    bool has_looked_for_snapshot() const;
    Lag lag() const;
    Time heard() const;
    std::vector<LinkId> links() const;
    std::vector<memory::Sketch> inputs() const;  // The sketches of its send buffers, from its ranks' votes.
  };

  struct Path {
    std::set<ReplicaId> failing;  // The ends of the path that have yet to read over it again.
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
  // What is known of a replica's device. It outlasts a restart, since the new incarnation has the same one.
  struct Reliability {
    std::uint64_t passed_at = 0;  // The step before its last passed check, or before its first work.
    std::optional<std::uint64_t> erred_in;  // A round.
  };

  // The checkpoint at a stop or after the last step, which the holders stay for.
  struct LastSave {
    CommitId commit_id;
    std::optional<ReplicaId> writer;
    // The last would-be writer for which the lighthouse has begun another audit.
    std::optional<ReplicaId> audited;
    bool publishing = false;
    Time due;  // When the present try began, or when the next may.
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
  Duration stall_limit() const;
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
  void go_back_to_replica(Record record, Tier tier = Tier::kReplica);
  Restored go_back(Restored origin);

  // Going back to a snapshot, in lighthouse_snapshots.cpp.
  void note_history(const Record& record);
  bool expects_snapshots() const;
  bool restorable(const Replica& replica) const;
  void look_for_snapshots();
  void ask_for_snapshot(Replica& replica);
  bool in_history(const Record& record) const;
  const CommitId& fork_of(const Backlog& backlog) const;
  bool extends_history(const SnapshotAnswer& snapshot) const;
  void extend_history(SnapshotAnswer snapshot);
  const SnapshotAnswer* snapshot_of(const Replica& replica) const;
  const SnapshotAnswer* newest_snapshot() const;
  bool snapshots_are_due();
  void await_snapshots();
  void go_back_to_snapshot(CommitId reported);

  // Taking over and being replaced, in lighthouse_succession.cpp.
  void miss(ReplicaId id) { missing_.try_emplace(id, now_); }
  bool may_commit() const;
  bool fenced();
  void rebuild();
  void catch_up(const Record& last, std::vector<Record> unlogged);
  bool gone(const Peer& peer) const;
  bool continues(const Replica& replica, const Record& last) const;
  bool take_back(Replica& replica);
  void resume(Replica& replica, bool member);

  // A serial holds the term, so that no rank takes a successor's request for one that it has answered.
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
  // For each replica, an incarnation that is done with a job and may join a later one, and that job's start.
  std::map<ReplicaId, std::pair<std::uint64_t, std::uint64_t>> done_with_;

  Phase phase_;
  Time phase_began_;
  std::uint32_t wanted_;
  bool stopping_ = false;
  bool superseded_ = false;
  // A replica had the job's result and left by choice, so nothing counts as lost.
  bool left_when_done_ = false;
  bool waiting_ = false;
  bool unsettled_ = false;  // Something has changed that may let an attempt start.
  Time last_tick_;
  // The last commit.
  Record last_;
  Record rollback_point_;
  std::string origin_;  // A checkpoint of the last commit.
  // The last round that the owner has logged, and the records since.
  std::uint64_t logged_ = 0;
  std::deque<Record> unlogged_;
  std::optional<Pool> pool_;
  std::vector<std::pair<ReplicaId, Ranges>> suspects_;  // Uncommitted work whose sum was not finite.

  Ranges added_;
  std::string error_;  // Set when the job stops because of an error.

  std::optional<OpenAudit> audit_;
  // The last commit whose state an audit has compared.
  std::optional<CommitId> verified_;
  // The places that the last audit had repaired, as ranks and indices of digests, and the round and state
  // version in which it did.
  std::set<std::pair<std::uint32_t, std::size_t>> repaired_;
  std::uint64_t repaired_in_ = 0;
  std::uint64_t repaired_attempt_ = 0;
  std::optional<std::uint64_t> spread_in_;  // The state version in which most tensors differed.

  std::map<ReplicaId, Reliability> reliability_;
  std::uint64_t unchecked_ = 0;  // The most micro-batches that any member has computed since the last checks.
  double tolerance_ = 0;         // Raised above the spec's where computations have been seen to differ.
  double usual_norm_ = 0;        // The largest norm that one micro-batch's gradient has had in recent steps.
  // No attempt starts before this time, unless the owner calls `roll_back`.
  std::optional<Time> rollback_due_;
  // These are of the present round.
  std::vector<Check> checks_;
  std::set<ReplicaId> passed_;
  std::optional<Time> third_due_;  // Two replicas disagree, and the lighthouse waits until then for a third.
  double largest_norm_ = 0;
  double confirmed_norm_ = 0;  // The norm of an outlier that proved to be right.
  std::size_t wrong_sums_ = 0;
  // The replica that is left out to see whether it spoils the sum, and the rank whose sum was wrong.
  std::optional<std::pair<ReplicaId, std::uint32_t>> left_out_of_sum_;

  std::uint64_t epoch_;
  bool epoch_outdated_ = false;
  std::uint64_t attempt_ = 0;
  std::uint64_t highest_attempt_ = 0;  // The highest that any member has heard of.
  bool running_ = false;               // `attempt_` may still commit.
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

  bool snapshots_ = options_.snapshots;
  std::vector<EpochEnd> history_ = options_.history;  // As far back as this lighthouse knows it.
  // It is a successor that has added nothing to the history yet, so a snapshot may hold later commits.
  bool open_ended_ = false;
  std::optional<Time> first_snapshot_answer_;
  std::optional<CommitId> reported_snapshot_;  // The owner is looking for a newer checkpoint than this.
  std::string snapshot_trouble_;
  std::optional<CommitId> save_before_training_;
  std::optional<std::uint64_t> saved_round_;  // Of the newest checkpoint that has been published.
  Duration longest_round_{};                  // Without those in which a replica was warming up.
  std::uint64_t stalled_round_ = 0;           // The last round for which a replica was evicted as hung.

  bool checkpointed_ = false;
  bool checkpoint_wanted_ = false;
  std::optional<LastSave> last_save_;
  std::uint64_t serials_ = 0;

  // Replicas that may hold the state and are out of touch, with the time since when. A successor could go on
  // from any of them.
  std::map<ReplicaId, Time> missing_;
  Time owner_heard_;
  Time leased_until_;
  std::optional<Time> first_commit_;
  std::optional<Time> fenced_since_;
  const Time began_ = now_;
};

}  // namespace viceroy::ft
