// The all-reduce of GPU memory, on every way.
#include <gtest/gtest.h>

#include <future>

#include "collective/reducer.h"
#include "gpu.h"
#include "unreliable.h"

namespace viceroy::ft {
namespace {

using namespace std::chrono_literals;

class GpuAllReduce : public testing::TestWithParam<memory::Way> {};
INSTANTIATE_TEST_SUITE_P(Collective, GpuAllReduce,
                         testing::Values(memory::Way::kShared, memory::Way::kTcpOpen, memory::Way::kVerbs),
                         testing::PrintToStringParamName());

TEST_P(GpuAllReduce, GivesEveryReplicaTheSum) {
  if (!has_gpu() || !is_built(GetParam())) GTEST_SKIP() << "needs a GPU, and for verbs a card";
  constexpr std::size_t kReplicas = 3;
  std::vector<float> values(200'000);
  const memory::Span host = memory::span_of(values);
  const auto processor = memory::make_processor(0);
  std::array<std::promise<Reducer::Outcome>, kReplicas> outcomes;
  std::vector<std::unique_ptr<memory::Transport>> transports;
  std::vector<std::unique_ptr<Reducer>> reducers;
  View view;
  for (ReplicaId id = 0; id < kReplicas; ++id) {
    auto& transport = *transports.emplace_back(memory::make_transport(GetParam()));
    const Buckets buckets{memory::Dtype::kFloat32, {host.size / 4, host.size / 4 * 3}, 0};
    reducers.push_back(std::make_unique<Reducer>(
        transport, id, buckets, [&outcomes, id](const auto& outcome) { outcomes[id].set_value(outcome); }));
    for (std::size_t index = 0; index < values.size(); ++index)
      values[index] = static_cast<float>(index * (id + 1));
    processor->copy(reducers.back()->send_buffer().data, host.data, host.size);
    processor->wait();
    view.peers.push_back({id, transport.address()});
  }
  for (const auto& reducer : reducers) {
    reducer->run(Plan{1, std::make_shared<View>(view)});
    for (const std::size_t bucket : {0, 1}) reducer->release(bucket, nullptr);
  }
  for (ReplicaId id = 0; id < kReplicas; ++id) {
    auto outcome = outcomes[id].get_future();
    ASSERT_EQ(outcome.wait_for(100s), std::future_status::ready);
    ASSERT_EQ(outcome.get().error, "");
    processor->copy(host.data, reducers[id]->result().data, host.size);
    processor->wait();
    for (std::size_t index = 0; index < values.size(); ++index) ASSERT_EQ(values[index], index * 6) << index;
  }
}

}  // namespace
}  // namespace viceroy::ft
