#include "collective/reducer.h"

#include <gtest/gtest.h>

#include <bit>

#include "protocol/memory_layout.h"
#include "unreliable.h"

namespace viceroy::ft {
namespace {

using namespace std::chrono_literals;
using memory::Dtype;
using Status = memory::Completion::Status;

const std::size_t kElements[] = {70'001, 1, 300'000, 513};  // In each bucket.
constexpr std::size_t kTotal = 70'001 + 1 + 300'000 + 513;

// Small whole numbers, so that sums are exact in either type.
float value(ReplicaId replica, std::size_t index) {
  return static_cast<float>((index * 7 + replica * 3) % 19);
}

class Rank {
 public:
  Rank(ReplicaId id, Dtype dtype, memory::Troubles troubles, std::vector<std::size_t> fragments = {})
      : id_(id),
        dtype_(dtype),
        transport(troubles),
        reducer(transport, id, buckets(std::move(fragments)), [this](const Reducer::Outcome& outcome) {
          const std::lock_guard lock(mutex_);
          outcomes_[outcome.attempt] = outcome;
          changed_.notify_all();
        }) {}

  void fill(float extra = 0) {
    reducer.reopen();
    const std::size_t size = size_of(dtype_);
    for (std::size_t index = 0; index < kTotal; ++index) {
      const float number = value(id_, index) + extra;
      std::memcpy(reducer.send_buffer().data + index * size,
                  reinterpret_cast<const char*>(&number) + 4 - size, size);
    }
  }
  // As a loop's clipping does, it changes the result.
  void update(const Plan& plan) {
    reducer.reopen();
    reducer.committed(plan, true);
    std::memset(reducer.result().data, 0, reducer.result().size);
    reducer.serve_followers(nullptr);
  }
  void release(std::initializer_list<std::size_t> buckets = {0, 1, 2, 3}) {
    for (const std::size_t bucket : buckets) reducer.release(bucket, nullptr);
  }
  Reducer::Outcome outcome(std::uint64_t attempt) {
    std::unique_lock lock(mutex_);
    EXPECT_TRUE(changed_.wait_for(lock, 30s, [&] { return outcomes_.contains(attempt); }));
    return outcomes_.at(attempt);
  }
  void expect_sum(const Plan& plan, float extra = 0) {
    ASSERT_EQ(outcome(plan.attempt).status, Status::kOk);
    if (const auto sketch = outcome(plan.attempt).sketch) {  // It was made chunk by chunk.
      const memory::Sketch whole = memory::make_host_processor()->sketch(dtype_, reducer.result());
      EXPECT_EQ(std::tie(sketch->lanes, sketch->squares, sketch->checksum, sketch->largest),
                std::tie(whole.lanes, whole.squares, whole.checksum, whole.largest));
    }
    const std::size_t size = size_of(dtype_);
    for (std::size_t index = 0; index < kTotal; index += index < 1000 || index > kTotal - 1000 ? 1 : 37) {
      float expected = extra, found = 0;
      for (const Peer& peer : plan.view->peers) expected += value(peer.replica, index);
      std::memcpy(reinterpret_cast<char*>(&found) + 4 - size, reducer.result().data + index * size, size);
      ASSERT_EQ(found, expected) << "replica " << id_ << ", element " << index;
    }
  }

 private:
  Buckets buckets(std::vector<std::size_t> fragments) {
    Buckets all{.dtype = dtype_, .fragments = std::move(fragments)};
    for (const std::size_t count : kElements) all.sizes.push_back(count * size_of(dtype_));
    return all;
  }

  ReplicaId id_;
  Dtype dtype_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::uint64_t, Reducer::Outcome> outcomes_;

 public:
  memory::UnreliableTransport transport;
  Reducer reducer;
};

// In both types, over a sound transport and over one that delays and fails.
class AllReduce : public testing::TestWithParam<std::tuple<Dtype, bool, memory::Way>> {
 protected:
  AllReduce() {
    const auto [dtype, troubled, way] = GetParam();
    for (ReplicaId id = 0; id < 4; ++id) {
      memory::Troubles troubles = troubled ? memory::Troubles{id, 500us, 0.02} : memory::Troubles{};
      troubles.way = way;
      ranks[id] = std::make_unique<Rank>(id, dtype, troubles);
      ranks[id]->fill();
    }
  }
  Plan start(std::uint64_t attempt, std::initializer_list<ReplicaId> members) {
    View view;
    for (const ReplicaId id : members) view.peers.push_back({id, ranks[id]->transport.address()});
    const Plan plan{attempt, std::make_shared<View>(view)};
    for (const ReplicaId id : members) ranks[id]->reducer.run(plan);
    return plan;
  }

  std::map<ReplicaId, std::unique_ptr<Rank>> ranks;
};
INSTANTIATE_TEST_SUITE_P(Collective, AllReduce,
                         testing::Combine(testing::Values(Dtype::kFloat32, Dtype::kBfloat16), testing::Bool(),
                                          testing::Values(memory::Way::kShared, memory::Way::kTcpOpen)));

TEST_P(AllReduce, SumsWhateverTheOrderOfRelease) {
  ranks[0]->release({3, 2, 1, 0});
  const Plan plan = start(1, {0, 1, 2, 3});
  for (const ReplicaId id : {1, 2, 3}) ranks[id]->release();
  for (auto& [id, rank] : ranks) rank->expect_sum(plan);
}

TEST_P(AllReduce, PassesOverABucketThatIsNotReleased) {
  const Plan plan = start(1, {0, 1});
  for (const ReplicaId id : {0, 1}) ranks[id]->release({2});
  const auto reader = memory::make_transport(std::get<2>(GetParam()))->reader();
  reader->post({.owner = ranks[0]->transport.address(),
                .slot = kFirstResultSlot + 2,  // The first two buckets are a segment each.
                .version = slot_version(1),
                .kind = memory::Read::Kind::kVersion});
  ASSERT_EQ(reader->poll(memory::Clock::now() + 30s).size(), 1U);
  for (const ReplicaId id : {0, 1}) ranks[id]->release({0, 1, 3});
  for (const ReplicaId id : {0, 1}) ranks[id]->expect_sum(plan);
}

TEST_P(AllReduce, IsFinishedAmongSurvivorsAfterSomeBucketsWereDone) {
  start(1, {0, 1, 2, 3});
  for (const ReplicaId id : {0, 1, 2}) ranks[id]->release();
  ranks[3]->release({0, 1});
  const auto reader = memory::make_transport(std::get<2>(GetParam()))->reader();
  reader->post({.owner = ranks[0]->transport.address(),
                .slot = kFirstResultSlot,
                .version = slot_version(1),
                .kind = memory::Read::Kind::kVersion});
  ASSERT_EQ(reader->poll(memory::Clock::now() + 30s).size(), 1U);
  ranks.erase(3);
  EXPECT_NE(ranks[0]->outcome(1).status, Status::kOk);

  ranks[1]->fill(5);  // It has taken over some of the dead one's work.
  const Plan plan = start(2, {0, 1, 2});
  ranks[1]->release();
  for (auto& [id, rank] : ranks) rank->expect_sum(plan, 5);
  ranks[2]->expect_sum(start(3, {2}));
}

TEST(Fragments, AFollowerReadsTheLastOneWhileTheNextIsReduced) {
  const auto make = [](ReplicaId id) { return Rank(id, Dtype::kFloat32, {}, {2, 2}); };
  Rank first = make(0), second = make(1), follower = make(2);
  const auto view =
      std::make_shared<View>(View{1, {{0, first.transport.address()}, {1, second.transport.address()}}});
  for (const std::uint64_t round : {1, 2}) {
    for (Rank* rank : {&first, &second}) {
      if (round == 2) rank->update({1, view, 1});
      rank->fill();
      rank->reducer.run(Plan{round, view, round});
      rank->release();
    }
    for (Rank* rank : {&first, &second}) ASSERT_EQ(rank->outcome(round).status, Status::kOk);
  }
  follower.reducer.run(Plan{1, view, 1});
  ASSERT_EQ(follower.outcome(1).status, Status::kOk);
  const auto* sums = reinterpret_cast<const float*>(follower.reducer.result().data);
  for (std::size_t index = 0; index < kElements[0]; ++index)
    ASSERT_EQ(sums[index], value(0, index) + value(1, index));
}

TEST_P(AllReduce, LetsAnOutsiderReadTheResultUntilTheNextIsMade) {
  const Plan first = start(1, {0, 1});
  for (const ReplicaId id : {0, 1}) ranks[id]->release();
  for (const ReplicaId id : {0, 1}) ranks[id]->expect_sum(first);
  for (const ReplicaId id : {0, 1}) ranks[id]->update(first);
  for (const ReplicaId id : {0, 1}) ranks[id]->fill(1);
  const Plan second = start(2, {0, 1});
  ranks[2]->reducer.run(first);
  ranks[2]->expect_sum(first);
  for (const ReplicaId id : {0, 1}) ranks[id]->release();
  for (const ReplicaId id : {0, 1}) ranks[id]->expect_sum(second, 2);
  for (const ReplicaId id : {0, 1}) ranks[id]->update(second);
  ranks[3]->reducer.run(first);
  EXPECT_EQ(ranks[3]->outcome(1).status, Status::kStale);
}

}  // namespace
}  // namespace viceroy::ft
