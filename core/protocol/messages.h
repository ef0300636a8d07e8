// What the lighthouse and the ranks of the replicas tell each other, over one ordered link for each rank.
//
// A round ends in one commit: it is one step, or in DiLoCo the steps up to a sync. An epoch is one
// membership, and its number is never used twice. An attempt is one try at a round's all-reduce.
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

struct Range {
  std::uint64_t first = 0;
  std::uint64_t end = 0;
  VICEROY_FIELDS(first, end)
  bool operator==(const Range&) const = default;
};
using Ranges = std::vector<Range>;

// A replica's work in a round is a list of micro-batches that only grows, so its ranks, which share
// collectives, do the same things in the same order whenever they hear of them. This entry voids all that
// comes before it.
inline constexpr Range kDiscard{};
// Any other entry with no micro-batch asks for a Fingerprint of the send buffer so far.
constexpr Range fingerprint_mark(std::uint64_t serial) { return {serial, serial}; }

// The work of a whole job. Micro-batch k holds the `micro_batch` samples from position k * micro_batch on.
struct JobSpec {
  std::uint64_t steps = 0;
  std::uint32_t micro_batches = 0;  // In one step.
  std::uint32_t micro_batch = 0;
  std::uint32_t sync_every = 0;  // Steps in a round. If it is not zero, nobody takes over another's work.
  // One in so many of a replica's micro-batches is computed on another too. With zero, none is ever repeated.
  std::uint32_t check_every = 0;
  // The members are Participants. Healers cannot follow commits, so they enter the epoch when they ask, and
  // the others wait for them. Any member may have a round skipped, and the job ends when they leave.
  bool external_loop = false;
  std::uint32_t min_replicas = 0;  // Replicas. It raises the lighthouse's own minimum.
  // A script's later job counts its steps on from the last of the one before. So does `steps`.
  std::uint64_t start = 0;
  double tolerance = 0;  // The distance by which two computations of a gradient may differ.
  VICEROY_FIELDS(steps, micro_batches, micro_batch, sync_every, check_every, external_loop, min_replicas,
                 start, tolerance)
  bool operator==(const JobSpec&) const = default;

  // Whether the job ends with the round that follows such a commit.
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

struct Record {
  CommitId commit_id;  // After this commit.
  std::uint64_t epoch = 0;
  std::uint64_t attempt = 0;  // It rises even when the job goes back, so it is also the version of the state.
  std::vector<ReplicaId> replicas;
  Ranges samples;
  Ranges ledger;    // The samples of this commit and all before it.
  double loss = 0;  // Mean over the tokens.
  std::uint64_t tokens = 0;
  double weight = 0;        // DiLoCo: the divisor of the summed change.
  bool skipped = false;     // Its samples gave two replicas no finite gradient, and change nothing.
  std::uint64_t start = 0;  // Its JobSpec's.
  Ranges
      added;  // What the send buffer has gained room for since the job began, in the members' own numbering.
  VICEROY_FIELDS(commit_id, epoch, attempt, replicas, samples, ledger, loss, tokens, weight, skipped, start,
                 added)

  // It stands for the state that its job began with.
  bool initial() const { return commit_id.round == 0 || (start > 0 && commit_id.step == start); }
};

// Hashes the record onto the chain before it.
std::uint64_t chain_of(std::uint64_t previous, Record record);

struct Peer {
  ReplicaId replica = 0;
  std::string address;  // Of the rank that matches the receiver's.
  std::uint64_t incarnation = 0;
  bool healing = false;         // When the view was made.
  bool heals_on_entry = false;  // It gets its state in the round in which the view was made.
  bool newcomer = false;        // It has had no part in a commit since it entered.
  VICEROY_FIELDS(replica, address, incarnation, healing, heals_on_entry, newcomer)
};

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

// All that a rank has been told by an earlier lighthouse.
struct RejoinState {
  Record last;
  std::vector<Record> unlogged;
  View view;
  std::uint64_t attempt = 0;
  Ranges work;
  bool admitted = false;
  bool holds_state = false;
  std::uint64_t heal = 0;
  bool has_held = false;  // Some state, which nobody has doubted since.
  Record rollback_point;
  bool may_finish = false;
  Ranges added;  // To the send buffer that holds its work.
  VICEROY_FIELDS(last, unlogged, view, attempt, work, admitted, holds_state, heal, has_held, rollback_point,
                 may_finish, added)
};

struct Join {
  std::string job;
  ReplicaId replica = 0;
  std::uint64_t incarnation = 0;
  std::uint32_t rank = 0;
  std::uint32_t ranks = 1;
  std::string address;  // Of its memory.
  JobSpec spec;
  std::uint64_t layout = 0;             // A hash of names, shapes, types, sharding and settings.
  std::optional<std::uint64_t> digest;  // Of its initial state, if it made one.
  std::optional<RejoinState> rejoin;
  std::vector<std::string> names;  // Of its pieces, if a user's script can change them.
  VICEROY_FIELDS(job, replica, incarnation, rank, ranks, address, spec, layout, digest, rejoin, names)
};

// Why a healer asks the others to wait.
enum class Lag : std::uint8_t {
  kNone,
  kLate,       // It holds each state, but perhaps only once the others have left it.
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
  bool outside = false;  // A Member's script has left its loop.
  VICEROY_FIELDS(work_done_in, progress, lag, lag_at_commit, debugged, loading, healed_bytes, state_bytes,
                 outside)
};

// Checksums of a state. Each piece has one for each quarter of its first tensor, and one for its other
// tensors. Where there are no bytes it is zero.
using Digests = std::vector<std::uint64_t>;
inline constexpr std::size_t kQuarters = 4;
inline constexpr std::size_t kDigestsPerPiece = kQuarters + 1;

std::uint64_t hash_of(const Digests& digests);
// The first such piece. A flipped bit changes one place of a tensor, and a script's operation all of it.
std::optional<std::size_t> differing_throughout(const Digests& some, const Digests& others);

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
  bool finite = true;  // And small enough that no sum of such can overflow.
  double busy_seconds = 0;
  std::uint64_t digest = 0;              // The hash of the digests of the state that it trained from.
  std::optional<std::uint32_t> changed;  // A piece that is not as it was after the rank's own update.
  std::uint64_t unscored = 0;            // Tokens that have no part in `loss_sum`.
  Ranges wanted;  // The send buffer lacks room for these, so the round must be done again.
  memory::Sketch input;
  double rounding = 0;                    // As `adds_up` takes it.
  std::vector<Fingerprint> fingerprints;  // All of this round.
  VICEROY_FIELDS(loss_sum, tokens, weight, finite, busy_seconds, digest, changed, unscored, wanted, input,
                 rounding, fingerprints)
};

struct Vote {
  std::uint64_t epoch = 0;
  std::uint64_t attempt = 0;
  std::optional<ReplicaId> unreachable;  // Set in a vote against. A rank that blames nobody names itself.
  Contribution contribution;
  std::optional<memory::Sketch> result;  // Of the all-reduce.
  VICEROY_FIELDS(epoch, attempt, unreachable, contribution, result)
};

// The answer to an Audit.
struct Audited {
  std::uint64_t serial = 0;
  Digests digests;
  std::optional<std::uint32_t> changed;  // As in a Contribution.
  VICEROY_FIELDS(serial, digests, changed)
};
// What a healer has copied of that state does not match its donors' digests.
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

// It was invited into the epoch, and could not apply the last commit.
struct Missed {};
// A healing rank's read has failed.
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
// The answer to a FallbackQuery: the newest commit whose state it can go back to.
struct Fallback {
  std::uint64_t serial = 0;
  std::optional<Record> record;
  VICEROY_FIELDS(serial, record)
};
// Two Participants have made unlike calls.
struct Mismatch {
  std::uint64_t attempt = 0;
  std::string cause;
  VICEROY_FIELDS(attempt, cause)
};
// It asks to be released at the next commit.
struct Resign {};
struct Leave {};
// The rank has been sent to a successor.
struct Superseded {};
// No pausing heal is to hold up this round.
struct Shrink {
  std::uint64_t round = 0;
  VICEROY_FIELDS(round)
};

using ToLighthouse = std::variant<Join, Heartbeat, Vote, Ready, Saved, Missed, Resign, Leave, Shrink,
                                  Unreachable, Probed, Fallback, Mismatch, Superseded, Audited, Doubt>;

// ---- From the lighthouse.

// Sent to all ranks of a replica at once, so that they follow the same commits from then on. It comes again
// if the job goes back after a FallbackQuery.
struct Welcome {
  Record last;
  std::vector<Record> unlogged;
  bool holds_state = false;  // It does already, or will once it has loaded `checkpoint`.
  std::string checkpoint;
  std::string staging_dir;  // The folder for new checkpoints.
  std::uint64_t patience_ms = 0;
  std::uint64_t read_timeout_ms = 0;
  Record rollback_point;  // The one that the job last went back to, which may not be logged yet.
  bool saves_last = false;
  std::uint32_t replicas = 0;  // How many are given work.
  VICEROY_FIELDS(last, unlogged, holds_state, checkpoint, staging_dir, patience_ms, read_timeout_ms,
                 rollback_point, saves_last, replicas)
};

struct HeartbeatReply {
  bool pause_heal = false;  // A healer is to read nothing for now.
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

// Trust nothing that it holds until it has been checked against a donor.
struct HealAgain {
  std::uint64_t heal = 0;
  VICEROY_FIELDS(heal)
};

// All its ranks hold the state: it may donate, and will be given work.
struct Admitted {};

// It is out of the epoch, and follows the commits like any healer.
struct Suspended {
  std::uint64_t round = 0;
  Ranges work;  // Ends with kDiscard.
  VICEROY_FIELDS(round, work)
};

// With the number zero it only brings the work that another rank of the replica has heard of.
struct Attempt {
  std::uint64_t epoch = 0;
  std::uint64_t round = 0;
  std::uint64_t attempt = 0;
  Ranges work;
  Ranges added;  // As in the Record. It changes only with a kDiscard.
  VICEROY_FIELDS(epoch, round, attempt, work, added)
};

// A Participant has voted to skip the round, and will take no part in more of its send buffers.
struct StepAborted {
  std::uint64_t attempt = 0;
  std::string mismatch;  // If that is why.
  VICEROY_FIELDS(attempt, mismatch)
};

struct Commit {
  Record record;                    // Without `replicas`, which are those of the epoch.
  std::uint64_t logged = 0;         // The last round whose record is safe elsewhere.
  std::optional<ReplicaId> writer;  // Of a checkpoint.
  bool followed = false;            // A replica outside the epoch may read the result.
  VICEROY_FIELDS(record, logged, writer, followed)
};

// It may go in peace, once it has done what it was told before.
struct Released {
  std::string error;  // If that is why the job stops.
  VICEROY_FIELDS(error)
};

// Write a checkpoint of this commit, which the job waits for.
struct Save {
  CommitId commit_id;
  std::uint64_t serial = 0;  // Zero if a rank has decided it alone.
  VICEROY_FIELDS(commit_id, serial)
};
// Take the digests of that commit's state again, and send them.
struct Audit {
  CommitId commit_id;
  std::uint64_t serial = 0;
  VICEROY_FIELDS(commit_id, serial)
};
// The last state has been compared, and its checkpoint is whole, given up or not wanted.
struct MayFinish {};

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
                 HeartbeatReply, StepAborted, Probe, FallbackQuery, Save, MayFinish, Audit>;

}  // namespace viceroy::ft
