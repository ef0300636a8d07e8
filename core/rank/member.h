// One rank's part in a job whose loop Viceroy drives. The thread that trains asks `next` what to do, and
// everything else happens on native threads. While the replica is out of the epoch, a Follower heals the
// rank.
#pragma once

#include "rank/follower.h"
#include "rank/rank_core.h"

namespace viceroy::ft {

// Load this checkpoint, which holds the applied state.
struct Restore {
  std::string checkpoint;
};
// The state is up to date: call `offer`.
struct Offer {};
// The send buffer needs room for these, besides what it began with: call `resize`.
struct Resize {
  Ranges added;
};
struct Finished {
  // It has the state of the last step. False if it came too late to copy that, or was released before it.
  bool holds_state;
  bool released;
  std::string error;                       // Set if it was released because of an error.
  std::optional<std::uint64_t> last_step;  // As in Dismissed.
};

struct MemberOptions {
  ClientOptions seat;       // The Join's address and digest are filled in.
  bool initialised = true;  // Whether the state is one that a job could start from.
  Buckets buckets;
  std::vector<Piece> pieces;
  double heal_rate = 0;  // The most bytes a second, unless it is zero.
  // The host has room for a copy of the state, which keeps an old one safe while a heal overwrites it.
  bool backup = false;
};

class Member final : public RankCore {
 public:
  // The first alternative means that the deadline has passed.
  using Action = std::variant<std::monostate, Batch, FinishWork, Discard, Apply, Load, Restore, Offer, Save,
                              Resize, TakeFingerprint, Audit, SnapshotQuery, Finished>;

  Member(std::unique_ptr<memory::Transport> transport, MemberOptions options, void* stream);
  ~Member() override { close(false); }  // NOLINT(bugprone-exception-escape): only leaving can throw.

  // `stream` is the one on which the caller updates its state. After an Apply, the caller may change
  // `result()` until its next call. Throws Excluded.
  Action next(void* stream, Time deadline);
  // Call it after an Apply that is a replay, with what holds on all of the replica's ranks. Unless all have
  // fetched the gradient, the caller must leave its tensors as they are.
  void agree(Readiness all);
  // These two return what the transport's `retract` does. Call `replace` before an `offer`, or after a Load
  // or a Restore, with as many pieces as there were. With `blank`, some new tensors hold nothing yet.
  std::vector<std::shared_ptr<const void>> resize(Ranges added, std::vector<std::size_t> buckets,
                                                  std::size_t tail);
  std::vector<std::shared_ptr<const void>> replace(std::vector<Piece> pieces, bool blank);
  // The caller has changed its tensors in a step whose update it was told to pass over.
  void invalidate_state();
  // Whether the caller is outside its loop, and so is not hung however long it stays there.
  void set_outside(bool outside);
  Digests digests(void* stream) { return state_.digests(stream); }

  void release(std::size_t bucket, void* stream) { reducer_.release(bucket, stream); }  // From any thread.
  void fingerprint(std::uint64_t serial, void* stream);
  // Sketches the complete send buffer, and returns whether its numbers are within range. `finish_work` calls
  // it if the caller has not.
  bool sketch(void* stream);
  // Fills in the contribution's time, digest and sketches, and votes when the all-reduce is done. With
  // `touched`, the caller knows that its script has changed the state since the offer, which is then no
  // fault.
  void finish_work(Contribution contribution, void* stream, bool touched = false);
  void answer(const Audit& audit, void* stream, bool touched = false);
  void answer(const SnapshotAnswer& answer);
  // Whether the replica has a whole snapshot, so that the lighthouse may restart it early.
  void set_restorable(bool restorable);
  // Those of the state that was offered. They were taken right after its update.
  const Checksums& offered_checksums() const { return offered_checksums_; }
  // Whether the last `finish_work` has found another state than the one that was offered.
  bool changed_in_step() const { return changed_in_step_; }
  // Whether the state is still the one that was offered.
  bool intact(void* stream) { return hash_of(digests(stream)) == offered_digest_; }
  // Lets healers read the state of the applied commit.
  void offer(std::string_view snapshot, void* stream);
  Record applied();
  Backlog backlog();  // For a snapshot of the applied commit.
  // The commit whose state the rank holds, if its replica is a member. Any thread may call it.
  std::optional<Record> held();
  State& state() { return state_; }

  // Afterwards no peer reads the caller's memory and no thread writes it. Unless `leave`, it counts as a
  // fault.
  void close(bool leave);

 private:
  void react() override;
  Heartbeat make_heartbeat() override;
  void on_reduced(const Reducer::Outcome& outcome) override;

  memory::Sketch sketch_send_buffer(void* stream);
  std::optional<std::uint32_t> find_change(const Digests& now, bool touched);
  bool send_buffer_fits() const { return spec_.sync_every || voter_.added() == added_; }
  void run_reducer();
  std::optional<Finished> ending();
  std::optional<Save> save_due();
  std::optional<Action> follow(Lock& lock, void* stream, Time deadline);
  void stop_following(Lock& lock);
  std::optional<Action> take_work(Lock& lock);
  Action apply(Lock& lock, Apply apply);

  const JobSpec spec_;
  const bool initialised_;
  const bool scripted_;
  const double heal_rate_;
  const bool backup_;

  // The client's lock guards these.
  std::unique_ptr<Follower> follower_;  // Set whenever the replica is not admitted.
  bool was_member_ = false;
  std::uint64_t heal_ = 0;
  std::optional<CommitId> offered_;
  bool has_last_step_ = false;
  Time next_save_alone_;
  bool outside_ = false;
  bool restorable_ = false;
  Ranges added_;
  bool resizing_ = false;

  // For the thread that trains.
  // The state version and the heal for which `expected_` was taken.
  std::optional<std::pair<std::uint64_t, std::uint64_t>> digested_;
  std::uint64_t offered_digest_ = 0;
  Checksums offered_checksums_;
  bool changed_in_step_ = false;
  Digests expected_;  // The digests that were offered, or that the script has left since.
  // Kept through a new attempt, so that the check of the sum finds a bit that has flipped in the buffer
  // since.
  std::optional<memory::Sketch> sketch_;
  std::vector<Fingerprint> fingerprints_;
  std::optional<Time> working_since_;
  std::chrono::duration<double> busy_{};
};

}  // namespace viceroy::ft
