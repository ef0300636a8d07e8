// A training process. Its loop stands where Python would, and calls the shipped Member or Participant.
#pragma once

#include "history.h"
#include "host_memory.h"
#include "rank/member.h"
#include "rank/participant.h"
#include "scheduler.h"

namespace viceroy::simulation {

class Trainer;

// One start of a replica's processes.
struct Incarnation {
  ft::ReplicaId replica;
  std::uint64_t number;
  std::uint32_t host;
  bool initialised;
  std::string lighthouse;  // Its supervisor keeps this up to date.
  std::list<Trainer> trainers;
  bool killed = false;
  bool replaced = false;

  struct Collective {
    std::uint64_t operation;
    std::uint32_t arrived = 0;
    std::uint64_t sum = 0;
  };
  std::vector<Collective> collectives;
  std::map<std::uint32_t, std::string> snapshot_addresses;  // By rank.
};

class Trainer final : public ft::Platform {
 public:
  Trainer(Simulation& simulation, Incarnation& incarnation, std::uint32_t rank);

  void start();
  // What it last put into an all-reduce.
  const Part* part() const { return part_ ? &*part_ : nullptr; }

  Time now() override;
  std::unique_ptr<ft::Condition> make_condition() override;
  std::unique_ptr<ft::Thread> start_thread(std::function<void()> body) override;
  std::unique_ptr<ft::Uplink> make_uplink(const net::Limits& limits) override;
  std::optional<std::string> redirection(const std::string& /*job*/) override {
    return incarnation.lighthouse;
  }

  Incarnation& incarnation;
  const std::uint32_t rank;
  Process process;
  std::atomic<bool> resigns = false;
  std::optional<ft::CommitId> finished;  // It has the job's last state.
  int loads = 0;
  bool flips = false;  // A bit of its weights, in its next micro-batch.
  std::function<void()> reset_link;

 private:
  struct Killed {};

  void main();
  ft::ClientOptions seat();
  void spend(Duration time);
  std::uint64_t collective(std::uint64_t operation, std::uint64_t value = 0);
  void update(std::span<const std::uint64_t> gradient, Tensors tensors);

  // The loop of ft.Job.
  void run_member();
  std::vector<ft::Piece> pieces();
  void load(const std::string& snapshot);
  void declare_pieces(bool blank);
  void resize(const ft::Ranges& added);
  void compute(const ft::Batch& batch);
  void finish_work();
  void apply(const ft::Apply& apply);
  void offer();
  void save();
  void open_snapshots();
  void take_snapshot();
  void await_snapshot();
  void load_snapshot(const ft::SnapshotQuery& query);

  // That of a TorchFT script.
  void run_participant();
  template <class Ask>
  auto serve(const Ask& ask);
  void load_received();
  void sum_up(Words& gradient, bool odd);

  Simulation& simulation_;
  const Scenario& scenario_;
  Scheduler::Fiber* fiber_ = nullptr;
  Model model_;
  Words local_;  // DiLoCo's inner optimizer.
  std::size_t collectives_ = 0;

  std::unique_ptr<ft::Member> member_;
  std::unique_ptr<snapshot::Snapshots> snapshots_;
  std::pair<std::uint64_t, std::uint64_t> snapshot_taken_;  // The epoch and the round.
  Part working_;
  std::optional<Model> offered_;
  std::optional<Part> part_;
  bool save_due_ = false;
  bool declared_grown_ = false;
  bool has_room_ = false;
  bool needs_room_ = false;

  std::unique_ptr<ft::Participant> participant_;
  std::optional<Model> room_, received_;
  std::uint64_t step_ = 0, received_step_ = 0;
};

}  // namespace viceroy::simulation
