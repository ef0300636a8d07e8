// Whole jobs on a toy model, with a real lighthouse and a transport that delays, fails and corrupts.
#include "rank/member.h"

#include <gtest/gtest.h>

#include <future>

#include "protocol/memory_layout.h"
#include "rank/lighthouse_server.h"
#include "unreliable.h"

namespace viceroy::ft {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kPieces = 24;
constexpr std::size_t kPieceSize = 64;
constexpr std::size_t kSize = kPieces * kPieceSize;
constexpr std::uint32_t kMicroBatches = 6;

// Exact arithmetic, so that any sharing of the work gives the same bits, and any mistake lasts.
struct Model {
  std::vector<float> weights = std::vector<float>(kSize);
  std::vector<float> momentum = std::vector<float>(kSize);
  int rate = 1;

  void add_gradient(std::uint64_t batch, float* sum) const {
    for (std::size_t i = 0; i < kSize; ++i)
      sum[i] += static_cast<float>((static_cast<int>(weights[i]) + batch * i) % 101);
  }
  void update(const float* gradient) {
    const auto whole = [](float number) {
      return number >= 0 && number < 1e6 ? static_cast<int>(number) : 0;
    };
    for (std::size_t i = 0; i < kSize; ++i) {
      momentum[i] = static_cast<float>((whole(momentum[i]) * 3 + whole(gradient[i])) % 1009);
      weights[i] = static_cast<float>((whole(weights[i]) + rate * whole(momentum[i])) % 10007);
    }
    rate = rate % 7 + 1;
  }
  bool operator==(const Model&) const = default;
};

Model train_alone(std::uint64_t steps) {
  Model model;
  for (std::uint64_t batch = 0; batch < steps * kMicroBatches;) {
    std::vector<float> sum(kSize);
    for (std::uint32_t index = 0; index < kMicroBatches; ++index) model.add_gradient(batch++, sum.data());
    model.update(sum.data());
  }
  return model;
}

class Trainer {
 public:
  Trainer(const LighthouseServer& server, ReplicaId replica, std::uint64_t incarnation, std::uint64_t steps,
          memory::Troubles troubles) {
    MemberOptions options{
        {server.address(), {"job", replica, incarnation, 0, 1, "", {steps, kMicroBatches, 1}}},
        incarnation == 0,
        {memory::Dtype::kFloat32, {kSize, 3 * kSize}}};
    for (std::size_t offset = 0; offset < 4 * kSize; offset += 4 * kPieceSize) {
      options.pieces.push_back({{memory::span_of(model.weights).part(offset, 4 * kPieceSize),
                                 memory::span_of(model.momentum).part(offset, 4 * kPieceSize)}});
    }
    member_ =
        std::make_unique<Member>(std::make_unique<memory::UnreliableTransport>(troubles), options, nullptr);
    done = std::async(std::launch::async, [this] { return run(); });
  }
  ~Trainer() {
    stop_ = true;
    if (done.valid()) done.wait();
  }

  Model model;
  std::atomic<int> replays = 0;
  std::future<bool> done;  // Whether it ended with the final state.

 private:
  bool run() {
    auto* sum = reinterpret_cast<float*>(member_->send_buffer().data);
    bool empty = true;
    for (const auto end = memory::Clock::now() + 60s; !stop_ && memory::Clock::now() < end;) {
      const auto action = member_->next(nullptr, memory::Clock::now() + 5ms);
      const bool computes =
          std::holds_alternative<Batch>(action) || std::holds_alternative<FinishWork>(action);
      if (computes && std::exchange(empty, false)) std::fill_n(sum, kSize, 0);
      if (const auto* batch = std::get_if<Batch>(&action)) {
        model.add_gradient(batch->id, sum);
      } else if (std::holds_alternative<FinishWork>(action)) {
        member_->release(0, nullptr);
        member_->release(1, nullptr);
        member_->finish_work({.tokens = 1}, nullptr);
      } else if (const auto* audit = std::get_if<Audit>(&action)) {
        member_->answer(*audit, nullptr);
      } else if (std::holds_alternative<Discard>(action)) {
        empty = true;
      } else if (const auto* apply = std::get_if<Apply>(&action)) {
        if (apply->replay) member_->agree(apply->readiness);
        if (!apply->replay || apply->readiness.fetched)
          model.update(reinterpret_cast<float*>(member_->result().data));
        replays += apply->readiness.fetched;
        empty = true;
      } else if (const auto* load = std::get_if<Load>(&action)) {
        model.rate = std::stoi(load->snapshot);
      } else if (std::holds_alternative<Offer>(action)) {
        member_->offer(std::to_string(model.rate), nullptr);
      } else if (const auto* finished = std::get_if<Finished>(&action)) {
        return finished->holds_state;
      }
    }
    return false;
  }

  std::unique_ptr<Member> member_;
  std::atomic<bool> stop_ = false;
};

class Job : public testing::Test {
 protected:
  // Steps take some milliseconds, because every read of the all-reduce is late.
  void start(ReplicaId id, std::uint64_t incarnation, memory::Troubles troubles = {0, 2ms, 0.01}) {
    troubles.seed = id + 10 * incarnation;
    troubles.way = way;
    trainers.erase(id);
    trainers[id] = std::make_unique<Trainer>(server, id, incarnation, kSteps, troubles);
  }
  template <class Kind>
  Kind await() {
    for (const auto end = memory::Clock::now() + 60s; memory::Clock::now() < end;) {
      if (events.empty()) std::ranges::move(server.take_events(1s), std::back_inserter(events));
      for (; !events.empty(); events.pop_front()) {
        if (!std::holds_alternative<Kind>(events.front())) continue;
        const Kind found = std::get<Kind>(events.front());
        events.pop_front();
        return found;
      }
    }
    throw std::runtime_error("the event never came");
  }
  void expect_the_weights_of_a_run_without_faults() {
    const Model expected = train_alone(kSteps);
    for (auto& [id, trainer] : trainers) {
      ASSERT_TRUE(trainer->done.get());
      EXPECT_TRUE(trainer->model == expected) << "replica " << id;
    }
  }
  void SetUp() override {
    for (const ReplicaId id : {0, 1, 2}) start(id, 0);
    await<Record>();
  }

  static constexpr std::uint64_t kSteps = 100;
  memory::Way way = memory::Way::kShared;
  LighthouseServer server{{.job = "job", .replicas = 3}};
  std::deque<Event> events;
  std::map<ReplicaId, std::unique_ptr<Trainer>> trainers;
};

TEST_F(Job, ASlowHealSpansStepsUsesAllDonorsAndCatchesDamage) {
  start(2, 1, {0, 100us, 0.02, 0.05, kFirstStateKey, 1ms});
  const Healed healed = await<Healed>();
  EXPECT_EQ(healed.donors, (std::vector<ReplicaId>{0, 1}));
  EXPECT_GT(healed.bytes, 8 * kSize);
  // On a busy machine it cannot keep up, and the others wait for it.
  EXPECT_TRUE(trainers[2]->replays > 3 || healed.waited > Duration());
  expect_the_weights_of_a_run_without_faults();
}

class VerbsJob : public Job {
  void SetUp() override {
    way = memory::Way::kVerbs;
    if (!is_built(way)) GTEST_SKIP() << "needs an RDMA card";
    Job::SetUp();
  }
};

TEST_F(VerbsJob, ReducesAndHeals) {
  start(2, 1);
  EXPECT_GE(await<Healed>().bytes, 8 * kSize);
  expect_the_weights_of_a_run_without_faults();
}

TEST_F(Job, AHealOutlivesADonor) {
  start(2, 1, {0, 100us, 0, 0, kFirstStateKey, 2ms});
  await<Healing>();
  await<Record>();
  await<Record>();
  trainers.erase(0);
  expect_the_weights_of_a_run_without_faults();
}

TEST_F(Job, TwoHealAtOnceAgainAndAgain) {
  for (std::uint64_t incarnation = 1; incarnation <= 4; ++incarnation) {
    start(incarnation % 3, incarnation);
    start((incarnation + 1) % 3, incarnation);
    await<Healed>();
    await<Healed>();
  }
  expect_the_weights_of_a_run_without_faults();
}

TEST_F(Job, ALateJoinerGetsTheFinalStateWhileAnyoneHoldsIt) {
  trainers[0]->done.wait();
  start(1, 1);
  expect_the_weights_of_a_run_without_faults();
  trainers.clear();
  await<Lost>();
  start(1, 2);
  EXPECT_FALSE(trainers[1]->done.get());
}

}  // namespace
}  // namespace viceroy::ft
