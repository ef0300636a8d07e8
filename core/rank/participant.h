// One rank's part in a job whose loop it does not drive, as with TorchFT's Manager: the caller opens a step,
// has tensors summed one by one, and asks whether to apply them.
//
// Each step is one round. One that cannot be finished is committed as skipped, so all discard it or none
// does. Nobody can follow commits from outside, so a healer enters the epoch at once, and the others offer
// their state until it is admitted.
//
// Every call that waits takes a deadline, and may be repeated after it. All throw Excluded.
#pragma once

#include "heal/healer.h"
#include "rank/rank_core.h"

namespace viceroy::ft {

// The deadline has passed.
struct Pending {
  bool moved = false;    // A round has ended since the last call.
  bool excused = false;  // A heal or an attempt is under way.
};
// The members that take part in an attempt.
struct Quorum {
  std::uint64_t attempt = 0;
  std::vector<bool> healed;  // For each member: it got its state in this step.
  std::size_t self = 0;      // Past the end if this replica is out.
  bool received = false;     // From `open`: the state that it has received is the job's, and is to be loaded.
};
// Call `export_state`.
struct ExportState {
  bool received = false;  // Export the state that the rank has received, which `open` has yet to report.
};
// What the tensors that are to receive a state hold now. Whatever may be right is not copied again.
enum class Destination : std::uint8_t {
  kFresh,
  kUsed,  // An earlier try has filled some of them.
  kOwn,   // Some are those of the caller's own state, which is lost by that.
};
// Call `receive`, with room for the tensors that a donor has described.
struct Receive {
  std::string description;
};
struct Decision {
  bool committed;
  Quorum quorum;
};
// No more steps will come.
struct JobOver {
  bool released;
};

struct ParticipantOptions {
  ClientOptions seat;
  std::uint64_t digest = 0;  // Replicas that start with the same one need no heal.
  // Whether `open` waits for an attempt that is still running. Otherwise any attempt of the round will do, so
  // that a replica's ranks get the same answer whenever they ask.
  bool fresh_quorums = false;
  Buckets buckets;  // There is one bucket, through which all tensors pass in turn.
  // Tensors cannot be withdrawn from a transport, so each state export has one of its own.
  std::function<std::unique_ptr<memory::Transport>()> make_transport;
};

class Participant final : public RankCore {
 public:
  using Deadline = memory::Clock::time_point;
  static JobSpec spec(std::uint32_t min_replicas);

  explicit Participant(ParticipantOptions options);
  ~Participant() override { close(false); }  // NOLINT(bugprone-exception-escape): only leaving can throw.

  // With `shrink`, no healer enters in this step.
  std::variant<Pending, Quorum, ExportState, Receive, JobOver> open(bool shrink, Deadline deadline);
  std::variant<Pending, Decision, ExportState, JobOver> decide(Deadline deadline);
  // The tensors must stay as they are until the call that asked for them has another answer.
  void export_state(std::string_view description, const std::vector<memory::Span>& tensors, void* stream);
  // Each call of `open` may write to them, until it returns something other than Pending.
  void receive(const std::vector<memory::Span>& tensors, Destination room, void* stream);

  // The members of the running attempt, or between steps those of the last commit. Nothing if the step will
  // have no attempt.
  std::variant<Pending, std::optional<Quorum>> quorum(Deadline deadline);
  // Starts to add up the first bytes of the members' send buffers, once `stream` has written them. Unless all
  // describe their `call` alike, the step is discarded. Peers read `result()` too, so the caller must not
  // change it.
  void reduce(std::uint64_t attempt, memory::Dtype dtype, std::size_t size, std::string call, void* stream);
  // Waits for that sum. Returns false if the attempt has ended. Otherwise the step is now bound to that
  // attempt.
  std::variant<Pending, bool> reduced(Deadline deadline);

  // Any thread may call the rest. After `bind`, the step is discarded unless it is committed in that attempt,
  // since the caller has used a sum over that attempt's members.
  void bind(std::uint64_t attempt);
  void abort_step();
  // While the caller loads a state, the others wait for it as long as for any step.
  void loading(bool begins);
  // How the members' calls have differed since the last `open`, if they have.
  std::string mismatch();
  void close(bool leave) { stop(leave); }

 private:
  struct Step {
    bool assigned = false;  // It has been part of an attempt.
    bool open = false;
    bool deciding = false;
    bool aborted = false;
    std::uint64_t bound = 0;
    std::uint64_t closed_in = 0;  // The attempt in which it has told its peers that no sum follows.
    Record before;                // The last commit.
    std::optional<Apply> end;
  };
  struct StateExport {
    StateExport(std::unique_ptr<memory::Transport> own, std::vector<Piece> pieces, int device)
        : transport(std::move(own)), state(*transport, std::move(pieces), device) {}
    std::unique_ptr<memory::Transport> transport;
    State state;
  };
  // First the description comes, from any donor, and then that donor's tensors.
  struct Heal {
    std::uint64_t epoch;
    View donors;
    std::unique_ptr<Healer> healer;
    bool described = false;
    std::uint64_t bytes = 0;  // Those that have been counted.
  };

  void react() override;
  Heartbeat make_heartbeat() override;
  void on_reduced(const Reducer::Outcome& outcome) override;

  void catch_up();
  std::optional<JobOver> over() const;
  Quorum quorum_of(const Plan& plan, bool first_of_epoch) const;
  bool healers_present() const;
  bool export_due() const;
  bool reduction_is_obsolete();
  void report_ready();
  std::uint64_t next_number(std::uint64_t attempt);
  std::optional<Receive> heal(Lock& lock, Deadline deadline);
  std::unique_ptr<Healer> make_healer(const std::vector<memory::Span>& tensors, Healer::Start start);
  template <class Answer>
  Answer settle(Lock& lock, Answer answer);
  Pending pending(bool excused);

  const bool fresh_quorums_;
  const int device_;
  const std::function<std::unique_ptr<memory::Transport>()> make_transport_;

  // For the thread that opens and decides.
  std::unique_ptr<StateExport> state_export_;
  std::optional<Heal> heal_;
  std::uint64_t exported_in_ = 0;  // An epoch.
  std::uint64_t seen_round_ = 0;
  std::uint64_t shrunk_in_ = 0;
  std::optional<Record> fallback_;  // The last commit that the caller has applied or loaded.

  // The client's lock guards these.
  Step step_;
  // Whether the rank has the state of the applied commit. Unknown before the Welcome.
  std::optional<bool> holds_;
  std::uint64_t welcome_epoch_ = 0;
  bool received_ = false;  // That state is in the tensors of `receive`.
  Ready healed_;
  Heartbeat heal_progress_;
  // The plan of the last step, if that was committed and all has gone well since. Sums between steps use it.
  std::optional<Plan> last_plan_;
  Quorum last_quorum_;
  std::optional<Deadline> member_lost_at_;  // Since then, a member of that plan has been out of the job.
  std::optional<Plan> reducing_;            // The sum under way. Its `attempt` is the sum's own number.
  std::string call_;
  std::string mismatch_;
  std::optional<bool> reduced_;
  std::uint64_t last_sum_ = 0;
  std::uint64_t failed_attempt_ = 0;
  // The rank lacks the state, and asks to enter and heal.
  bool asks_ = false;
  // The caller waits for an attempt to start.
  bool blocked_ = false;
  bool loading_ = false;
};

}  // namespace viceroy::ft
