// The messages between the lighthouse and the ranks of the replicas. Each rank has one ordered link.
//
// A round is the work between two commits: one step, or in DiLoCo the steps up to a sync. An epoch is one set
// of members, and its number is never used twice. An attempt is one try at a round's all-reduce. A member is
// a replica in the current epoch. A healer is one that copies the state from members, which are its donors.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/wire.h"
#include "memory/sketch.h"

namespace viceroy::ft {

using ReplicaId = std::uint32_t;

inline constexpr int kTermShift = 32;  // An epoch's high bits hold the lighthouse's term.

// The numbers from `first` up to, but not including, `end`.
struct Range {
  std::uint64_t first = 0;
  std::uint64_t end = 0;
  VICEROY_FIELDS(first, end)
  bool operator==(const Range&) const = default;
};
using Ranges = std::vector<Range>;

// A replica's work in a round is a list of micro-batches that only grows. Its ranks share collectives, and
// would deadlock if they did different things because one heard of a change later than another. So the
// lighthouse takes work back by appending this entry, which tells each rank to throw away what came before.
inline constexpr Range kDiscard{};
// Any other empty entry tells the rank to take a Fingerprint of its send buffer as it stands.
constexpr Range fingerprint_mark(std::uint64_t serial) { return {serial, serial}; }

// The work of a whole job. Micro-batch k holds the `micro_batch` samples from position k * micro_batch on.
struct JobSpec {
  std::uint64_t steps = 0;
  std::uint32_t micro_batches = 0;  // How many make up one step.
  std::uint32_t micro_batch = 0;
  // DiLoCo's steps in a round, or zero. In DiLoCo no replica takes over the work of one that has failed.
  std::uint32_t sync_every = 0;
  // A second replica computes one in this many of each replica's micro-batches too. Zero turns off all checks
  // that compute a micro-batch twice.
  std::uint32_t check_every = 0;
  // The ranks are Participants, whose script drives the loop. Its updates cannot be replayed, so a healer
  // enters the epoch as soon as it asks, and the members wait for it. Any member may abort a step, and the
  // job ends when all have left.
  bool external_loop = false;
  std::uint32_t min_replicas = 0;  // It applies if it is above the lighthouse's own minimum.
  // The step at which the script's previous job ended. Steps count on from there, and `steps` includes them.
  std::uint64_t start = 0;
  double tolerance = 0;  // The distance by which two computations of a gradient may differ.
  VICEROY_FIELDS(steps, micro_batches, micro_batch, sync_every, check_every, external_loop, min_replicas,
                 start, tolerance)
  bool operator==(const JobSpec&) const = default;

  // Whether the round that follows the commit of that step is the job's last.
  bool ends_after(std::uint64_t step) const { return steps - step <= std::max(sync_every, 1U); }
};

// Identifies a state: two replicas with one CommitId hold the same bytes.
struct CommitId {
  std::uint64_t round = 0;
  std::uint64_t step = 0;
  std::uint64_t chain = 0;
  VICEROY_FIELDS(round, step, chain)
  bool operator==(const CommitId&) const = default;
};

// One commit, as the event log has it.
struct Record {
  CommitId commit_id;  // The state after this commit.
  std::uint64_t epoch = 0;
  // Attempt numbers rise even when the job goes back, so this also serves as the version of the state.
  std::uint64_t attempt = 0;
  std::vector<ReplicaId> replicas;
  Ranges samples;
  Ranges ledger;    // The samples of this commit and all before it.
  double loss = 0;  // Mean over the tokens.
  std::uint64_t tokens = 0;
  double weight = 0;  // DiLoCo: the divisor of the summed change.
  // The round changes no weights: a Participant aborted it, or its samples gave two replicas no finite
  // gradient.
  bool skipped = false;
  std::uint64_t start = 0;  // As in the JobSpec.
  // The tensors that the send buffer has gained room for since the job began, as the members number them.
  Ranges added;
  VICEROY_FIELDS(commit_id, epoch, attempt, replicas, samples, ledger, loss, tokens, weight, skipped, start,
                 added)

  // Whether this is no real commit, and stands for the state that the job began with.
  bool initial() const { return commit_id.round == 0 || (start > 0 && commit_id.step == start); }
};

// Hashes the record together with the previous commit's chain. So a chain identifies a whole history.
std::uint64_t chain_of(std::uint64_t previous, Record record);

// A member, as one rank of another replica sees it.
struct Peer {
  ReplicaId replica = 0;
  std::string address;  // Where the memory of its rank with the receiver's index can be read.
  std::uint64_t incarnation = 0;
  bool healing = false;         // It had yet to be admitted when the view was made.
  bool heals_on_entry = false;  // It gets its state in the round in which the view was made.
  bool newcomer = false;        // It has had no part in a commit since it entered.
  VICEROY_FIELDS(replica, address, incarnation, healing, heals_on_entry, newcomer)
};

// The members of an epoch.
struct View {
  std::uint64_t epoch = 0;
  std::vector<Peer> peers;
  VICEROY_FIELDS(epoch, peers)

  // The number of peers if that replica is not among them.
  std::size_t index_of(ReplicaId replica) const;
  bool has(ReplicaId replica) const { return index_of(replica) < peers.size(); }
  // Whether every member of the other view is here too, with the same processes.
  bool has_all_of(const View& other) const;
};

// ---- To the lighthouse. The Join binds its link to one job, incarnation and rank.

// All that a rank has been told by an earlier lighthouse. A successor stores nothing, and learns the job from
// this.
struct RejoinState {
  Record last;
  std::vector<Record> unlogged;
  View view;
  std::uint64_t attempt = 0;
  Ranges work;
  bool admitted = false;
  bool holds_state = false;
  std::uint64_t heal = 0;
  bool has_held = false;  // It has held some committed state, which nobody has doubted since.
  Record rollback_point;
  bool may_finish = false;
  Ranges added;  // As in the Record, for the send buffer that holds its work.
  VICEROY_FIELDS(last, unlogged, view, attempt, work, admitted, holds_state, heal, has_held, rollback_point,
                 may_finish, added)
};

struct Join {
  std::string job;
  ReplicaId replica = 0;
  std::uint64_t incarnation = 0;
  std::uint32_t rank = 0;
  std::uint32_t ranks = 1;
  std::string address;  // Where peers can read its memory.
  JobSpec spec;
  std::uint64_t layout = 0;             // A hash of names, shapes, types, sharding and settings.
  std::optional<std::uint64_t> digest;  // The digest of its initial state, if it made one.
  std::optional<RejoinState> rejoin;
  // The names of the state's pieces. Empty unless a user's script can change them.
  std::vector<std::string> names;
  bool restoring = false;  // An earlier lighthouse has sent it a SnapshotQuery, and no Welcome.
  VICEROY_FIELDS(job, replica, incarnation, rank, ranks, address, spec, layout, digest, rejoin, names,
                 restoring)
};

// Why a healer asks the others to wait.
enum class Lag : std::uint8_t {
  kNone,
  kLate,       // It has each step's state, but may get it only after the members have gone on to the next.
  kState,      // It copies too little between two updates.
  kGradients,  // It cannot read each gradient in time.
  kScript,     // It cannot replay updates at all.
};

struct Heartbeat {
  std::uint64_t work_done_in = 0;  // The last attempt for which it has computed all its work.
  std::uint64_t progress = 0;  // Rises with each micro-batch, and with each read of a heal or an all-reduce.
  Lag lag = Lag::kNone;
  Lag lag_at_commit = Lag::kNone;  // What a healer would have to report if the round ended now.
  bool debugged = false;           // It sits at a breakpoint.
  bool loading = false;            // A Participant's script is loading the state that it has received.
  std::uint64_t healed_bytes = 0;
  std::uint64_t state_bytes = 0;
  bool outside = false;     // A Member's script has left its loop.
  bool restorable = false;  // Its replica has a whole snapshot in its hosts' memory.
  VICEROY_FIELDS(work_done_in, progress, lag, lag_at_commit, debugged, loading, healed_bytes, state_bytes,
                 outside, restorable)
};

// Checksums of a state. Each piece has one for each quarter of its first tensor, and one for its other
// tensors. Where there are no bytes it is zero.
using Digests = std::vector<std::uint64_t>;
inline constexpr std::size_t kQuarters = 4;
inline constexpr std::size_t kDigestsPerPiece = kQuarters + 1;

std::uint64_t hash_of(const Digests& digests);
// The first piece whose first tensor differs in nearly every quarter. That points to a script's operation,
// which changes all of a tensor, and not to a flipped bit, which changes one place.
std::optional<std::size_t> differing_throughout(const Digests& some, const Digests& others);

// The sketch of a send buffer at a mark in the list of work, by which two computations are compared.
struct Fingerprint {
  std::uint64_t serial = 0;
  memory::Sketch sketch;
  VICEROY_FIELDS(serial, sketch)
};

// What a rank has put into its send buffer.
struct Contribution {
  double loss_sum = 0;
  std::uint64_t tokens = 0;
  double weight = 0;
  bool finite = true;  // The gradient is finite, and so small that no sum of such gradients can overflow.
  double busy_seconds = 0;
  std::uint64_t digest = 0;              // The hash of the digests of the state that it trained from.
  std::optional<std::uint32_t> changed;  // A piece that is not as it was after the rank's own update.
  std::uint64_t unscored = 0;            // Tokens that have no part in `loss_sum`.
  // Tensors that the send buffer lacks room for. If there are any, the round must be done again.
  Ranges wanted;
  // The sketch of the whole send buffer.
  memory::Sketch input;
  double rounding = 0;                    // As `adds_up` takes it.
  std::vector<Fingerprint> fingerprints;  // All that it has taken in this round.
  VICEROY_FIELDS(loss_sum, tokens, weight, finite, busy_seconds, digest, changed, unscored, wanted, input,
                 rounding, fingerprints)
};

// A rank's word that it has finished an attempt, or that it could not.
struct Vote {
  std::uint64_t epoch = 0;
  std::uint64_t attempt = 0;
  // Set in a vote against: the replica that could not be read. A rank that blames no peer names its own
  // replica.
  std::optional<ReplicaId> unreachable;
  Contribution contribution;
  std::optional<memory::Sketch> result;  // The sketch of the all-reduce's result.
  VICEROY_FIELDS(epoch, attempt, unreachable, contribution, result)
};

// The answer to an Audit.
struct Audited {
  std::uint64_t serial = 0;
  Digests digests;
  std::optional<std::uint32_t> changed;  // As in a Contribution.
  VICEROY_FIELDS(serial, digests, changed)
};
// A healer's copy of that state does not match the digests that its donors took after their update.
struct Doubt {
  CommitId commit_id;
  VICEROY_FIELDS(commit_id)
};

// A healing rank holds the verified state of `commit_id`.
struct Ready {
  CommitId commit_id;
  std::uint64_t heal = 0;
  std::vector<ReplicaId> donors;
  std::uint64_t bytes = 0;
  bool cold = false;  // Its GPU has yet to load the kernels of a step.
  VICEROY_FIELDS(commit_id, heal, donors, bytes, cold)
};

// A checkpoint is written, and may be published.
struct Saved {
  CommitId commit_id;
  std::string staged_path;
  std::string error;
  double cost = 0;  // The seconds that it has taken from training.
  VICEROY_FIELDS(commit_id, staged_path, error, cost)
};

// The rank's replica was invited into the epoch, but the rank could not apply the last commit.
struct Missed {};
// A healing rank could not read from that peer. The lighthouse then has the path probed.
struct Unreachable {
  ReplicaId peer = 0;
  VICEROY_FIELDS(peer)
};
// The answer to a Probe.
struct Probed {
  struct Failure {
    ReplicaId peer = 0;
    std::string cause;
    VICEROY_FIELDS(peer, cause)
  };
  std::uint64_t serial = 0;
  std::vector<Failure> failures;
  VICEROY_FIELDS(serial, failures)
};
// The answer to a FallbackQuery: the newest commit whose state the rank can go back to.
struct Fallback {
  std::uint64_t serial = 0;
  std::optional<Record> record;
  VICEROY_FIELDS(serial, record)
};
// What the log may have lacked when a rank took a snapshot. The snapshot keeps it, since every process that
// knows it may die.
struct Backlog {
  std::vector<Record> unlogged;
  Record rollback_point;  // As in the Welcome.
  VICEROY_FIELDS(unlogged, rollback_point)
};
// The answer to a SnapshotQuery.
struct SnapshotAnswer {
  std::optional<Record> record;  // Of the state that the rank holds now.
  bool rebuilt = false;          // Some of the replica's parts came from parity.
  std::string trouble;           // Why it has found none, or has passed over a newer one.
  Backlog backlog;
  VICEROY_FIELDS(record, rebuilt, trouble, backlog)
};
// Two Participants have made different calls at the same point of a step.
struct Mismatch {
  std::uint64_t attempt = 0;
  std::string cause;
  VICEROY_FIELDS(attempt, cause)
};
// The rank asks that its replica be released at the next commit.
struct Resign {};
// The rank is closing its link on purpose, which is no fault.
struct Leave {};
// The rank has been redirected to a successor, so this lighthouse has been replaced.
struct Superseded {};
// A Participant asks that no healer enter in this round, since the members would have to wait for it.
struct Shrink {
  std::uint64_t round = 0;
  VICEROY_FIELDS(round)
};

using ToLighthouse =
    std::variant<Join, Heartbeat, Vote, Ready, Saved, Missed, Resign, Leave, Shrink, Unreachable, Probed,
                 Fallback, Mismatch, Superseded, Audited, Doubt, SnapshotAnswer>;

// ---- From the lighthouse.

// Sent to all ranks of a replica at once, so that they follow the same commits from then on. It comes again
// if the job goes back after a FallbackQuery.
struct Welcome {
  Record last;
  std::vector<Record> unlogged;
  // The replica needs no heal: it has the state, or will once it has loaded `checkpoint`.
  bool holds_state = false;
  std::string checkpoint;
  std::string staging_dir;  // The folder for new checkpoints.
  // How long the rank goes on looking for a lighthouse when none answers.
  std::uint64_t patience_ms = 0;
  std::uint64_t read_timeout_ms = 0;
  Record rollback_point;  // The commit that the job last went back to. The log may not have that yet.
  bool saves_last = false;
  std::uint32_t replicas = 0;  // How many replicas are given work.
  VICEROY_FIELDS(last, unlogged, holds_state, checkpoint, staging_dir, patience_ms, read_timeout_ms,
                 rollback_point, saves_last, replicas)
};

struct HeartbeatReply {
  bool pause_heal = false;  // The rank is to read nothing for its heal until a later reply says otherwise.
  VICEROY_FIELDS(pause_heal)
};

// Test the paths to these peers.
struct Probe {
  std::uint64_t serial = 0;
  std::vector<Peer> peers;
  VICEROY_FIELDS(serial, peers)
};

// Nobody holds the last commit. Stop healing until the next View or Welcome, and answer with a Fallback.
struct FallbackQuery {
  std::uint64_t serial = 0;
  VICEROY_FIELDS(serial)
};

// The job's history has the commits of that epoch up to that round.
struct EpochEnd {
  std::uint64_t epoch = 0;
  std::uint64_t round = 0;
  VICEROY_FIELDS(epoch, round)
};
// Nobody holds the last commit. Together with the replica's other ranks, load the newest snapshot that is in
// the history. An incarnation gets at most one, before its Welcome.
struct SnapshotQuery {
  // As the last epoch's round: the history may go on, in that epoch and in later ones.
  static constexpr std::uint64_t kOpenEnd = UINT64_MAX;

  std::vector<EpochEnd> history;
  VICEROY_FIELDS(history)
};

// The replica's state is in doubt, so the rank must check all of it against a donor. `heal` counts these
// orders, so that the lighthouse can ignore a Ready from before this one.
struct HealAgain {
  std::uint64_t heal = 0;
  VICEROY_FIELDS(heal)
};

// All ranks of the replica hold the state. It is now a donor, and will be given work.
struct Admitted {};

// The replica is out of the epoch, and follows the commits like any healer.
struct Suspended {
  std::uint64_t round = 0;
  Ranges work;  // Ends with kDiscard.
  VICEROY_FIELDS(round, work)
};

// Starts an attempt, and gives the replica's whole list of work in this round. A successor sends one with
// `attempt` zero, only to give all ranks the longest list that any of them had from the old lighthouse.
struct Attempt {
  std::uint64_t epoch = 0;
  std::uint64_t round = 0;
  std::uint64_t attempt = 0;
  Ranges work;
  Ranges added;  // As in the Record. It changes only with a kDiscard.
  VICEROY_FIELDS(epoch, round, attempt, work, added)
};

// A Participant has voted to skip the round, so the others must not wait for it in any further all-reduce.
struct StepAborted {
  std::uint64_t attempt = 0;
  std::string mismatch;  // How the calls differed, if that is the cause.
  VICEROY_FIELDS(attempt, mismatch)
};

struct Commit {
  Record record;                    // Without `replicas`, which are those of the epoch.
  std::uint64_t logged = 0;         // The last round whose record is safe elsewhere.
  std::optional<ReplicaId> writer;  // The replica that is to write a checkpoint of this commit.
  bool followed = false;            // A replica outside the epoch may read the result.
  VICEROY_FIELDS(record, logged, writer, followed)
};

// The rank is to end without an error, once it has done what it was told before.
struct Released {
  std::string error;  // Set if the job stops because of an error.
  VICEROY_FIELDS(error)
};

// Write a checkpoint of this commit, which the job waits for.
struct Save {
  CommitId commit_id;
  std::uint64_t serial = 0;  // Zero if a rank that hears from no lighthouse has decided it alone.
  VICEROY_FIELDS(commit_id, serial)
};
// Take the digests of that commit's state again, and send them.
struct Audit {
  CommitId commit_id;
  std::uint64_t serial = 0;
  VICEROY_FIELDS(commit_id, serial)
};
// The members may leave their loops: their last states have been compared, and the last checkpoint is whole,
// given up or not wanted.
struct MayFinish {};

// The rank is out of the job. Unless `job_done`, that is a fault, and the replica is to be restarted.
struct Dismissed {
  std::string reason;
  bool job_done = false;
  // Set if the job has a result: its last step, or that of a later job of the script.
  std::optional<std::uint64_t> last_step;
  std::string staging_dir;
  VICEROY_FIELDS(reason, job_done, last_step, staging_dir)
};

using FromLighthouse =
    std::variant<Welcome, View, HealAgain, Admitted, Suspended, Attempt, Commit, Released, Dismissed,
                 HeartbeatReply, StepAborted, Probe, FallbackQuery, Save, MayFinish, Audit, SnapshotQuery>;

}  // namespace viceroy::ft
