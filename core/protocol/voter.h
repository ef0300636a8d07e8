// One rank's side of the protocol, without I/O. The lighthouse may be several rounds ahead of the thread that
// trains, so the Voter queues its messages. Every rank of a replica thus gets the same work in the same
// order.
#pragma once

#include <deque>
#include <memory>
#include <utility>

#include "protocol/events.h"

namespace viceroy::ft {

// One attempt's all-reduce.
struct Plan {
  std::uint64_t attempt = 0;
  std::shared_ptr<const View> view;
  std::uint64_t round = 0;
  bool final = false;  // The job ends with this round.
  Duration timeout{};  // For each read.
};

// Compute this micro-batch, and add its gradient to the send buffer.
struct Batch {
  std::uint64_t id;
  // Its place among the `count` micro-batches that the send buffer is so far known to need.
  std::uint64_t index;
  std::uint64_t count;
  bool counts;  // False if its gradient is known to be discarded, as that of a second computation is.
};
// Complete the send buffer as it stands, then call `fingerprint`.
struct TakeFingerprint {
  std::uint64_t serial;
};
// All work assigned so far is done: release the rest of the send buffer, then call `finish_work`.
struct FinishWork {};
// Empty the send buffer, and undo what else the round's work has changed.
struct Discard {};
// What a rank has before the update of a round in which it had no part.
struct Readiness {
  bool whole = false;    // It holds all of the state before that round.
  bool fetched = false;  // It has the round's result.
};
// Update the state with the round's result.
struct Apply {
  Record record;
  Plan plan;
  bool replay;    // This rank took no part.
  bool save;      // Then write a checkpoint.
  bool followed;  // Others may replay it.
  std::uint64_t previous_version;
  Readiness readiness;
};

class Voter {
 public:
  using Work = std::variant<std::monostate, Batch, FinishWork, Discard, Apply, TakeFingerprint>;
  static constexpr std::size_t kMaxRoundsBehind = 1 << 16;

  Voter(ReplicaId self, const JobSpec& spec) : self_(self), spec_(spec) {}

  void receive(const FromLighthouse& message);
  // What to put into the Join on a new link. Nothing from the old link may be received afterwards, or the new
  // lighthouse would not know of it.
  std::optional<RejoinState> rejoin_state() const;

  // The next thing for the thread that trains to do. The first alternative means that there is nothing.
  Work next();
  void finish_work(const Contribution& contribution);
  // The attempt whose micro-batches are exactly those in the send buffer, or on their way there.
  std::optional<Plan> reducible() const;
  void reduced(std::uint64_t attempt, std::optional<ReplicaId> unreachable,
               const std::optional<memory::Sketch>& result = {});
  // Yields the vote once the attempt's work and its all-reduce are both done, and only once.
  std::optional<Vote> vote();
  // Call it when the rank holds the applied state. Yields a report of that, unless the lighthouse has one.
  std::optional<Ready> ready();
  // The rank's state has proved wrong, so its RejoinState must not claim it any longer.
  void disown() { holds_state_ = false; }
  // Yields each request once, when its commit has been applied.
  std::optional<Save> take_save();
  std::optional<Audit> take_audit();
  std::optional<SnapshotQuery> take_snapshot_query() { return std::exchange(snapshot_query_, {}); }
  bool restoring() const { return asked_for_snapshot_ && !welcome_; }
  // Yields the serial of each FallbackQuery once, so that the rank answers it once.
  std::optional<std::uint64_t> take_fallback_query();

  const std::optional<Welcome>& welcome() const { return welcome_; }
  const std::optional<Released>& release() const { return release_; }
  const std::optional<Dismissed>& dismissal() const { return dismissal_; }
  const std::shared_ptr<const View>& view() const { return view_; }
  // Whether the replica is a member, as the thread that trains must see it. A suspension counts only from its
  // Discard on, so that all ranks stop working at the same point.
  bool admitted() const;
  bool may_finish() const { return may_finish_ || (admitted() && dismissal_); }
  std::uint64_t heal() const { return heal_; }
  const StepAborted& aborted() const { return aborted_; }
  std::uint64_t fallback_query() const { return fallback_query_; }  // Zero unless one is in force.
  bool heal_paused() const { return heal_paused_; }
  Duration read_timeout() const {
    return std::chrono::milliseconds(welcome_ ? welcome_->read_timeout_ms : 0);
  }
  const Record& applied() const { return applied_; }
  // What the send buffer must have room for, before any more work is taken or any plan is run.
  const Ranges& added() const { return rounds_.front().added; }
  // Whether a commit is waiting to be applied.
  bool behind() const { return rounds_.size() > 1; }
  bool idle() const { return !behind() && rounds_.front().all_taken(); }
  // The running attempt if the rank has finished its work for it, and otherwise zero.
  std::uint64_t work_done_in() const;

 private:
  struct Round {
    Ranges work;
    Ranges added;
    bool works = false;  // This replica's part counts, or did when the round was committed.
    std::size_t admitted_until = 0;
    std::optional<Plan> plan;
    std::optional<Commit> commit;

    std::size_t entry = 0;     // The next of `work`,
    std::uint64_t offset = 0;  // the next micro-batch in that,
    std::uint64_t index = 0;   // and how many are in the send buffer.
    std::optional<Contribution> contribution;
    std::uint64_t reduced = 0;
    std::optional<ReplicaId> unreachable;
    std::optional<memory::Sketch> result;
    std::uint64_t voted = 0;

    bool all_taken() const { return entry == work.size(); }
    bool discard_due() const;
  };

  void on_welcome(const Welcome& welcome);
  void on_commit(Commit commit);
  Plan plan_for(std::uint64_t attempt) const;

  const ReplicaId self_;
  const JobSpec spec_;
  std::optional<Welcome> welcome_;
  std::optional<Released> release_;
  std::optional<Dismissed> dismissal_;
  std::shared_ptr<const View> view_ = std::make_shared<View>();
  bool admitted_ = false;
  bool holds_state_ = false;  // It has the last record's state, or gets it with no help from a donor.
  bool has_held_ = false;
  bool heal_paused_ = false;
  bool may_finish_ = false;
  std::optional<Save> save_;
  std::optional<Audit> audit_;
  std::optional<SnapshotQuery> snapshot_query_;
  bool asked_for_snapshot_ = false;
  std::uint64_t heal_ = 0;
  std::uint64_t newest_attempt_ = 0;
  std::uint64_t fallback_query_ = 0;
  std::uint64_t answered_query_ = 0;
  StepAborted aborted_;
  std::optional<CommitId> reported_;
  Record announced_;
  Record applied_;
  std::deque<Round> rounds_ = std::deque<Round>(1);  // All but the last are committed.
  std::deque<Record> unlogged_;                      // These may so far exist only in the members' memory.
};

}  // namespace viceroy::ft
