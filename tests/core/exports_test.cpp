// Writes, atomics and withdrawals on every way, and what keeps them from training's memory.
#include <gtest/gtest.h>

#include <future>

#include "memory/routing/endpoint.h"
#include "memory/routing/transfers.h"
#include "memory/shm/protocol.h"
#include "unreliable.h"

namespace viceroy::memory {
namespace {

using namespace std::chrono_literals;
using Status = Completion::Status;

class Exports : public testing::TestWithParam<Way> {
 protected:
  void SetUp() override {
    if (!is_built(GetParam())) GTEST_SKIP() << "needs TLS or an RDMA card";
    owner.emplace(options_for(GetParam()));
    transfers.emplace(options_for(GetParam()), 1 << 20);
  }
  Operation on(Export handle, Verb verb, Span local, std::uint64_t operand = 0) const {
    return {0, owner->address(), handle.key, handle.version, verb, handle.key, 0, local, operand};
  }
  std::shared_ptr<Transfer> start(std::vector<Operation> operations) {
    auto transfer = std::make_shared<Transfer>(std::move(operations), 60s, nullptr);
    transfers->submit(transfer);
    return transfer;
  }
  Status run(std::vector<Operation> operations) {
    const auto transfer = start(std::move(operations));
    EXPECT_TRUE(transfer->wait(100s));
    return transfer->outcome().status;
  }

  std::vector<std::uint64_t> memory = std::vector<std::uint64_t>(300'000, 1);
  std::vector<std::uint64_t> local = std::vector<std::uint64_t>(memory.size(), 2);
  std::optional<Endpoint> owner;
  std::optional<Transfers> transfers;
};
INSTANTIATE_TEST_SUITE_P(Memory, Exports, testing::ValuesIn(kWays), testing::PrintToStringParamName());

TEST_P(Exports, WhatTrainingExposesCannotBeChangedOrWithdrawn) {
  owner->expose(0, span_of(memory));
  owner->publish(0, 1, 2);
  const Span word = span_of(local).part(0, 8);
  EXPECT_EQ(run({on({0, 2}, Verb::kWrite, span_of(local))}), Status::kFailed);
  EXPECT_EQ(run({on({0, 2}, Verb::kFetchAdd, word, 5)}), Status::kFailed);
  run({on({0, 2}, Verb::kWithdraw, {})});
  EXPECT_EQ(run({on({0, 2}, Verb::kCopy, span_of(local))}), Status::kOk);
  EXPECT_EQ(local, std::vector<std::uint64_t>(memory.size(), 1));
}

TEST_P(Exports, CanBeWrittenAndAddedTo) {
  const Export handle = owner->export_region(span_of(memory), true, nullptr);
  ASSERT_EQ(run({on(handle, Verb::kWrite, span_of(local))}), Status::kOk);
  std::vector<std::uint64_t> old(1);
  ASSERT_EQ(run({on(handle, Verb::kFetchAdd, span_of(old), 5)}), Status::kOk);
  EXPECT_EQ(old[0], 2U);
  owner->close();  // The sanitizer sees no order through a socket.
  local[0] = 7;
  EXPECT_EQ(memory, local);
}

TEST_P(Exports, NoPieceOfAWriteThatIsTooLongLands) {
  const Export handle =
      owner->export_region(span_of(memory).part(0, span_of(memory).size - 1), true, nullptr);
  EXPECT_EQ(run({on(handle, Verb::kWrite, span_of(local))}), Status::kFailed);
  EXPECT_EQ(memory[0], 1U);
}

// Under the address sanitizer, a late touch is a use after free.
TEST_P(Exports, EndOnlyWhenNobodyTouchesThem) {
  std::vector<std::uint64_t> copy(local.size());
  for (int round = 0; round < 5; ++round) {
    auto exported = std::make_shared<std::vector<std::uint64_t>>(local.size());
    const std::weak_ptr watched = exported;
    const Span span = span_of(*exported);
    const Export handle = owner->export_region(span, true, std::move(exported));
    ASSERT_EQ(run({on(handle, Verb::kWrite, span_of(local))}), Status::kOk);
    const auto busy = start(
        {round % 2 ? on(handle, Verb::kCopy, span_of(copy)) : on(handle, Verb::kWrite, span_of(local))});
    owner->withdraw(handle);
    ASSERT_EQ(run({on({handle.key, handle.version + 2}, Verb::kVersion, {})}), Status::kOk);
    EXPECT_TRUE(watched.expired());
    ASSERT_TRUE(busy->wait(100s));
    EXPECT_NE(busy->outcome().status, Status::kFailed) << busy->outcome().cause;
    EXPECT_EQ(run({on(handle, Verb::kWrite, span_of(local))}), Status::kStale);
  }
  EXPECT_EQ(owner->export_count(), 0U);
}

TEST(Export, WaitsForAReaderThatIsInAPassUntilItLeavesOrDies) {
  Endpoint owner({});
  std::vector<char> memory(8);
  for (const bool dies : {false, true}) {
    Fd socket = shm::make_socket();
    const shm::SocketAddress name(owner.address());
    ASSERT_EQ(::connect(socket.get(), name.get(), name.size), 0);
    pollfd greeted{socket.get(), POLLIN, 0};
    ASSERT_EQ(::poll(&greeted, 1, 20'000), 1);
    const auto mapping =
        map_file(shm::receive_greeting(socket).value().control_block, 0, sizeof(shm::ControlBlock), 3);
    auto& passes = reinterpret_cast<shm::ControlBlock*>(mapping.get())->passes;
    auto ended = std::make_shared<std::promise<void>>();
    const auto end = ended->get_future();  // It becomes ready when the promise is destroyed.
    const Export handle = owner.export_region(span_of(memory), true, std::move(ended));
    ++passes;
    owner.withdraw(handle);
    EXPECT_EQ(end.wait_for(30ms), std::future_status::timeout);
    dies ? socket.reset() : void(++passes);
    EXPECT_EQ(end.wait_for(20s), std::future_status::ready);
  }
}

}  // namespace
}  // namespace viceroy::memory
