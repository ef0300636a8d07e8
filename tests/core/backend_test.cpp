#include "collective/backend.h"

#include <gtest/gtest.h>

#include "net/interfaces.h"

namespace viceroy::ft {
namespace {

using enum BackendChoice;

BackendChoice choice(std::initializer_list<BackendStatus> members) { return choose_backend(members); }

BackendStatus on(std::uint64_t host, std::uint64_t device, bool fabric) {
  return {.host = host, .device = device, .willing = 1, .fabric = fabric};
}

TEST(BackendChoice, TakesTheLibraryOnAFabricOrBetweenTheGpusOfOneHost) {
  EXPECT_EQ(choice({on(1, 1, true), on(2, 2, true)}), kConnect);
  EXPECT_EQ(choice({on(1, 1, false), on(1, 2, false)}), kConnect);
  EXPECT_EQ(choice({on(1, 1, true), on(2, 2, false)}), kNone);  // NCCL would use plain sockets.
  EXPECT_EQ(choice({on(1, 1, true), on(1, 1, true)}), kNone);   // They share a GPU.
  EXPECT_EQ(choice({on(1, 1, true), {}}), kNone);
  EXPECT_EQ(choice({{.willing = 1, .required = 1}, {.willing = 1, .required = 1}}), kConnect);
}

class TwoBackends : public testing::Test {
 protected:
  bool agree(std::uint64_t attempt, std::uint64_t epoch = 1) {
    for (CollectiveBackend* each : {&first, &second}) each->enter_epoch(epoch);
    const BackendStatus statuses[] = {first.status(), second.status()};
    const bool used = first.agree(statuses, 0, epoch, attempt);
    EXPECT_EQ(second.agree(statuses, 1, epoch, attempt), used);
    return used;
  }
  static std::uint64_t connect(CollectiveBackend& backend) {
    CollectiveBackend::Order order = backend.take();
    if (std::holds_alternative<CollectiveBackend::Abort>(order)) order = backend.take();
    const auto& connect = std::get<CollectiveBackend::Connect>(order);
    EXPECT_EQ(connect.rendezvous, "first:1");
    backend.connected(connect.communicator);
    return connect.communicator;
  }

  CollectiveBackend first{"first:1", {.required = true}}, second{"second:1", {.required = true}};
};

TEST_F(TwoBackends, AreUsedOnlyOnceBothAreReady) {
  EXPECT_FALSE(agree(1));
  connect(first);
  EXPECT_FALSE(agree(2));
  connect(second);
  EXPECT_TRUE(agree(3));
  EXPECT_FALSE(agree(4, 2));  // The members have changed.
  EXPECT_EQ(connect(first), 4U);
}

TEST_F(TwoBackends, BothConnectAgainWhenOneHasAborted) {
  agree(1);
  connect(first), connect(second);
  second.all_reduce(memory::Dtype::kFloat32, 0, 4);
  second.abort();
  EXPECT_EQ(second.progress().running, 0U);  // Nobody had taken that order.
  EXPECT_FALSE(agree(2));
  EXPECT_EQ(connect(first), connect(second));
  EXPECT_TRUE(agree(3));
}

TEST_F(TwoBackends, LeaveARepeatedRoundToOurOwnPathAndCountTwoInARowAsAFailure) {
  agree(1);
  connect(first), connect(second);
  first.completed(7);
  EXPECT_EQ(choice({first.status(7), second.status(7)}), kWait);
  EXPECT_EQ(choice({first.status(8), second.status(8)}), kUse);
  first.completed(8);
  EXPECT_EQ(first.status(8).failures, 1U);
}

TEST_F(TwoBackends, PauseAfterRepeatedFailures) {
  const BackendStatus willing[] = {first.status(), second.status()};
  for (std::uint64_t attempt = 1; attempt <= 8; ++attempt) {
    first.agree(willing, 0, 0, attempt);
    first.failed(attempt);
    EXPECT_TRUE(attempt > 1 || first.status().willing);
  }
  EXPECT_EQ(choice({first.status(), second.status()}), kNone);
  first.enter_epoch(1);
  EXPECT_EQ(choice({first.status(), second.status()}), kConnect);
}

TEST_F(TwoBackends, MakeNoCommunicatorForAnEpochThatHasEnded) {
  const BackendStatus statuses[] = {first.status(), second.status()};
  first.enter_epoch(2);
  EXPECT_FALSE(first.agree(statuses, 0, 1, 1));
  EXPECT_EQ(first.status().communicator, 0U);
}

TEST(BulkAddress, FollowsTheInterfacesThatNcclWasGiven) {
  const auto chosen = [](const char* filter, const char* routed = "10.0.0.1") {
    return net::choose_address(
        {{"lo", "127.0.0.1"}, {"eth0", "10.0.0.1"}, {"ib10", "10.2.0.1"}, {"ib1", "10.1.0.1"}}, filter,
        routed);
  };
  for (const char* filter : {"", "lo", "^lo,docker", "ib,eth", "absent", "=ib"})
    EXPECT_EQ(chosen(filter), "10.0.0.1") << filter;
  EXPECT_EQ(chosen("ib1"), "10.2.0.1");
  EXPECT_EQ(chosen("=ib1"), "10.1.0.1");
  EXPECT_EQ(chosen("^=eth0,ib10"), "10.1.0.1");
  EXPECT_EQ(chosen("ib", "127.0.0.1"), "127.0.0.1");
}

}  // namespace
}  // namespace viceroy::ft
