#include "protocol/lighthouse.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "protocol/voter.h"

namespace viceroy::ft {
namespace {

using namespace std::chrono_literals;
using Ranges = std::vector<Range>;
using Ids = std::vector<ReplicaId>;

// Replicas of two ranks. A link's number is made of its replica, incarnation and rank.
class LighthouseTest : public testing::Test {
 protected:
  void begin(LighthouseOptions options = {.replicas = 3}) {
    options.job = "job";
    lighthouse.emplace(options, now);
    for (ReplicaId id = 0; id < options.replicas; ++id) join(id, 0, 5);
  }
  Join request(ReplicaId id, std::uint32_t rank) {
    return {"job", id, incarnations[id], rank, 2, "", spec, 7};
  }
  void join(ReplicaId id, std::uint64_t incarnation, std::optional<std::uint64_t> digest = {}) {
    incarnations[id] = incarnation;
    for (const std::uint32_t rank : {0, 1}) {
      Join join = request(id, rank);
      join.digest = digest;
      say(id, rank, join);
    }
    for (const auto& [each, incarnation] : incarnations) {
      if (const Probe probe = last<Probe>(each); probe.serial != 0) both_say(each, Probed{probe.serial});
    }
    if (last<Welcome>(id).holds_state) both_say(id, Ready{last<Welcome>(id).last.commit_id});
  }
  LinkId link(ReplicaId id, std::uint32_t rank) { return id * 1000 + incarnations[id] * 10 + rank; }
  void say(ReplicaId id, std::uint32_t rank, const ToLighthouse& message) {
    take(lighthouse->receive(link(id, rank), message, now));
  }
  void both_say(ReplicaId id, const ToLighthouse& message) {
    say(id, 0, message);
    say(id, 1, message);
  }
  Vote yes(ReplicaId id) { return {last<Attempt>(id).epoch, last<Attempt>(id).attempt, {}, {1.0, 10}}; }
  void vote(const Ids& ids) {
    const Vote cast = yes(ids[0]);
    for (const ReplicaId id : ids) both_say(id, cast);
  }
  void kill(ReplicaId id) { take(lighthouse->closed(link(id, 1), now)); }
  void tick(Duration passed, const Ids& beating = {}, std::uint64_t work_done_in = 0) {
    for (const Time end = now + passed; now < end;) {
      now += 100ms;
      for (const ReplicaId id : beating) both_say(id, Heartbeat{work_done_in});
      take(lighthouse->tick(now));
    }
  }
  CommitId committed() { return all<Record>().back().commit_id; }

  template <class Kind>
  std::vector<Kind> all() {
    std::vector<Kind> found;
    for (const Event& event : events) {
      if (const auto* kind = std::get_if<Kind>(&event)) found.push_back(*kind);
    }
    return found;
  }
  template <class Kind>
  Kind last(ReplicaId id) {
    const auto& inbox = inboxes[link(id, 0)];
    const auto found = std::find_if(inbox.rbegin(), inbox.rend(),
                                    [](const auto& each) { return std::holds_alternative<Kind>(each); });
    return found == inbox.rend() ? Kind{} : std::get<Kind>(*found);
  }
  // Ranks answer an audit at once, with their replica's entry in `states`.
  void take(const Effects& effects) {
    take_unanswered(effects);
    for (const Effect& effect : effects) {
      const auto* send = std::get_if<Send>(&effect);
      const auto* audit = send ? std::get_if<Audit>(&send->message) : nullptr;
      for (const LinkId to : audit ? send->links : std::vector<LinkId>())
        take(lighthouse->receive(to, Audited{audit->serial, {states[to / 1000]}}, now));
    }
  }
  void take_unanswered(const Effects& effects) {
    for (const Effect& effect : effects) {
      if (const auto* event = std::get_if<Event>(&effect)) events.push_back(*event);
      if (const auto* send = std::get_if<Send>(&effect)) {
        for (const LinkId to : send->links) inboxes[to].push_back(send->message);
      }
    }
  }

  JobSpec spec{.steps = 50, .micro_batches = 6, .micro_batch = 4};
  std::optional<Lighthouse> lighthouse;
  Time now{1h};
  std::map<ReplicaId, std::uint64_t> incarnations;
  std::map<LinkId, std::vector<FromLighthouse>> inboxes;
  std::vector<Event> events;
  std::map<LinkId, std::uint64_t> states;
};

TEST_F(LighthouseTest, AStepCommitsOnceEveryRankHasVotedOnce) {
  begin();
  const Vote cast = yes(0);
  vote({0, 1});
  say(2, 0, cast);
  say(2, 0, cast);
  EXPECT_TRUE(all<Record>().empty());
  say(2, 1, cast);
  for (const ReplicaId id : {0, 1, 2}) both_say(id, cast);
  ASSERT_EQ(all<Record>().size(), 1U);
  const Record record = all<Record>()[0];
  EXPECT_EQ(record.replicas, (Ids{0, 1, 2}));
  EXPECT_EQ(record.samples, (Ranges{{0, 24}}));
  EXPECT_EQ(record.tokens, 60U);
  EXPECT_DOUBLE_EQ(record.loss, 0.1);
}

TEST_F(LighthouseTest, SurvivorsKeepTheirWorkAndShareTheDeadOnesAndOldVotesAreVoid) {
  begin();
  const Vote old = yes(0);
  vote({0, 1});
  kill(1);
  EXPECT_EQ(last<Attempt>(0).work, (Ranges{{0, 2}, {2, 3}}));
  EXPECT_EQ(last<Attempt>(2).work, (Ranges{{4, 6}, {3, 4}}));
  EXPECT_NE(last<Dismissed>(1).reason.find("rank 1"), std::string::npos);
  for (const ReplicaId id : {0, 1, 2}) both_say(id, old);
  vote({2, 1});
  EXPECT_TRUE(all<Record>().empty());
  vote({0});
  EXPECT_EQ(all<Record>().at(0).replicas, (Ids{0, 2}));
}

TEST_F(LighthouseTest, AHealerJoinsAtABoundaryAndWorksOnlyOnceItHasCaughtUp) {
  begin();
  kill(2);
  vote({0, 1});
  join(2, 1);
  const std::uint64_t running = last<Attempt>(0).attempt;
  both_say(2, Ready{committed(), 0, {0, 1}, 100});
  EXPECT_EQ(last<Attempt>(0).attempt, running);
  vote({0, 1});
  EXPECT_EQ(last<View>(0).peers.size(), 3U);
  say(2, 0, Ready{committed(), 0, {0}, 100});
  EXPECT_EQ(last<Attempt>(2).attempt, 0U);
  say(2, 1, Ready{committed(), 0, {1}, 100});
  EXPECT_EQ(count_of(last<Attempt>(2).work), 2U);
  EXPECT_EQ(all<Healed>().at(0).donors, (Ids{0, 1}));
  EXPECT_EQ(all<Healed>().at(0).bytes, 200U);
}

TEST_F(LighthouseTest, AColdNewcomerGetsOneMicroBatchAndThenItsShare) {
  spec.micro_batches = 9;
  begin();
  kill(2);
  vote({0, 1});
  join(2, 1);
  both_say(2, Ready{.commit_id = committed(), .cold = true});
  vote({0, 1});
  both_say(2, Ready{.commit_id = committed(), .cold = true});
  EXPECT_EQ(count_of(last<Attempt>(2).work), 1U);
  vote({0, 1, 2});
  EXPECT_EQ(count_of(last<Attempt>(2).work), 3U);
}

TEST_F(LighthouseTest, AnInvitedHealerThatMissesTheGradientHoldsUpNobody) {
  begin();
  kill(2);
  vote({0, 1});
  join(2, 1);
  both_say(2, Ready{committed()});
  vote({0, 1});
  say(2, 1, Missed{});
  EXPECT_EQ(count_of(last<Attempt>(0).work) + count_of(last<Attempt>(1).work), 6U);
  say(2, 0, Ready{committed()});
  vote({0, 1});
  EXPECT_EQ(last<View>(0).peers.size(), 2U);
}

TEST_F(LighthouseTest, TheOthersWaitForAHealFromTheNextCommitUntilItStalls) {
  begin();
  kill(2);
  join(2, 1);
  say(2, 1, Heartbeat{.lag = Lag::kGradients});
  vote({0, 1});
  const std::uint64_t last_attempt = last<Attempt>(0).attempt;
  EXPECT_EQ(last_attempt, all<Record>().at(0).attempt);
  EXPECT_EQ(all<HealWait>().at(0).replica, 2U);
  for (std::uint64_t reads = 1; reads < 300; ++reads) {
    both_say(2, Heartbeat{.progress = reads, .lag = Lag::kGradients});
    tick(100ms, {0, 1});
  }
  tick(9s, {0, 1, 2});
  EXPECT_EQ(last<Attempt>(0).attempt, last_attempt);
  tick(2s, {0, 1, 2});
  say(2, 1, Heartbeat{.lag = Lag::kGradients});
  vote({0, 1});
  vote({0, 1});
  EXPECT_EQ(committed().round, 3U);
}

TEST_F(LighthouseTest, AnotherHistoryOrInitialStateMustHeal) {
  begin({.replicas = 1});
  join(1, 0, 6);
  EXPECT_FALSE(last<Welcome>(1).holds_state);
  vote({0});
  both_say(1, Ready{{committed().round, committed().step, committed().chain + 1}});
  vote({0});
  EXPECT_EQ(last<View>(0).peers.size(), 1U);
}

TEST_F(LighthouseTest, WrongJobsAndEndedIncarnationsAreRefused) {
  begin();
  take(lighthouse->declare_dead(7, 0, now));
  const std::vector<std::pair<std::function<void(Join&)>, std::string>> cases{
      {[](Join& join) { join.job = "other"; }, "another job"},
      {[](Join& join) { ++join.layout; }, "shapes"},
      {[](Join& join) { ++join.spec.steps; }, "steps"},
      {[](Join& join) { ++join.ranks; }, "2 ranks"},
      {[](Join& join) { join.replica = 7; }, "has ended"},
      {[](Join& join) { join.replica = 0; }, "joined already"},
  };
  for (const auto& [change, reason] : cases) {
    Join join = request(5, 0);
    change(join);
    say(5, 0, join);
    EXPECT_NE(last<Dismissed>(5).reason.find(reason), std::string::npos) << reason;
  }
  EXPECT_TRUE(all<Evicted>().empty());
}

TEST_F(LighthouseTest, BelowTheMinimumItWaitsAndThenFinishesTheSameStep) {
  begin({.replicas = 2, .min_replicas = 2});
  vote({0, 1});
  kill(1);
  vote({0});
  EXPECT_EQ(all<Waiting>().size(), 1U);
  join(1, 1);
  both_say(1, Ready{committed()});
  vote({1, 0});
  EXPECT_EQ(all<Record>().at(1).samples, (Ranges{{24, 48}}));
}

TEST_F(LighthouseTest, WithTheLastHolderGoneItNeverStartsOver) {
  begin({.replicas = 2});
  vote({0, 1});
  kill(0);
  join(0, 1, 5);
  kill(1);
  EXPECT_EQ(all<Lost>().at(0).step, 1U);
  join(1, 1, 5);
  for (const ReplicaId id : {0, 1}) EXPECT_EQ(last<Dismissed>(id).reason, "no replica holds step 1 any more");
}

TEST_F(LighthouseTest, SilenceSuspendsEarlyAndEvictsLate) {
  begin();
  now += 1min;  // The whole machine was paused.
  tick(900ms, {0, 1});
  EXPECT_TRUE(all<ReplicaSuspended>().empty());
  tick(300ms, {0, 1});
  EXPECT_EQ(all<ReplicaSuspended>().at(0).replica, 2U);
  EXPECT_EQ(last<Suspended>(2).work, (Ranges{{4, 6}, kDiscard}));
  vote({0, 1});
  EXPECT_EQ(all<Record>().at(0).samples, (Ranges{{0, 24}}));
  tick(8s, {0, 1});
  EXPECT_TRUE(all<Evicted>().empty());
  tick(1s, {0, 1});
  ASSERT_EQ(all<Evicted>().size(), 1U);
  EXPECT_EQ(all<Evicted>()[0].replica, 2U);
}

TEST_F(LighthouseTest, OneThatWasLeftOutSavesTheJobIfTheOthersDie) {
  begin({.replicas = 2});
  vote({0, 1});
  tick(2s, {0});
  kill(0);
  tick(1min);
  EXPECT_TRUE(all<Lost>().empty());
  both_say(1, Ready{committed()});
  EXPECT_EQ(last<Attempt>(1).work, (Ranges{{9, 12}, kDiscard, {6, 12}}));
}

TEST_F(LighthouseTest, AHangIsBlamedOnTheOneWithWorkUndone) {
  begin({.replicas = 3, .step_timeout = 7s});
  for (int tenth = 0; tenth < 80; ++tenth) {
    both_say(1, Heartbeat{});
    tick(100ms, {0, 2}, yes(0).attempt);
    if (tenth == 25) vote({0, 2});
  }
  EXPECT_EQ(all<ReplicaSuspended>().at(0).kind, SuspendReason::kStalled);
  EXPECT_EQ(all<Record>().at(0).replicas, (Ids{0, 2}));
  ASSERT_EQ(all<Evicted>().size(), 1U);
  EXPECT_EQ(all<Evicted>()[0].replica, 1U);
}

TEST_F(LighthouseTest, ThoseWhoAllCompileForLongAreWaitedFor) {
  begin();
  tick(30s, {0, 1, 2});
  for (int tenth = 0; tenth < 450; ++tenth) {
    both_say(1, Heartbeat{});
    tick(100ms, {0, 2}, yes(0).attempt);
  }
  vote({0, 1, 2});
  EXPECT_EQ(all<Record>().at(0).replicas.size(), 3U);
}

TEST_F(LighthouseTest, AStragglerIsNamedAndGetsLessUntilItRecovers) {
  spec = {200, 12, 1};
  begin();
  const auto round = [&](double slowdown) {
    const Vote cast = yes(0);
    std::map<ReplicaId, Vote> votes{{0, cast}, {1, cast}, {2, cast}};
    for (auto& [id, each] : votes)
      each.contribution.busy_seconds =
          (id == 1 ? slowdown : 1) * static_cast<double>(count_of(last<Attempt>(id).work));
    for (const auto& [id, each] : votes) both_say(id, each);
  };
  for (int step = 0; step < 8; ++step) round(2.5);
  EXPECT_EQ(all<Straggling>().at(0).replica, 1U);
  EXPECT_EQ(count_of(last<Attempt>(1).work), 2U);
  for (int step = 0; step < 3; ++step) round(20);
  EXPECT_TRUE(last<Attempt>(1).work.empty());
  for (int step = 0; step < 100; ++step) round(1);
  EXPECT_EQ(all<Straggling>().at(1).slowdown, 1);
  EXPECT_EQ(count_of(last<Attempt>(1).work), 4U);
}

TEST_F(LighthouseTest, ASpareStepsInWithinTheStep) {
  begin({.replicas = 2});
  join(2, 0, 5);
  vote({0, 1});
  EXPECT_EQ(all<Standby>().at(0).replica, 2U);
  both_say(2, Ready{committed()});
  kill(0);
  EXPECT_EQ(count_of(last<Attempt>(1).work), 3U);
  vote({1, 2});
  EXPECT_EQ(all<Record>().at(1).replicas, (Ids{1, 2}));
}

TEST_F(LighthouseTest, TheLastToResignSavesAndOnlyALiveLinkPublishes) {
  begin({.replicas = 2, .staging_dir = "drafts"});
  say(0, 1, Resign{});
  vote({0, 1});
  last<Released>(0);
  say(0, 0, Leave{});
  say(0, 0, Saved{committed(), "late"});
  take(lighthouse->release({}, now));
  vote({1});
  EXPECT_EQ(last<Save>(1).commit_id, committed());
  say(1, 0, Saved{committed(), "last"});
  ASSERT_EQ(all<Saved>().size(), 1U);
  EXPECT_EQ(all<Saved>()[0].staged_path, "last");
  EXPECT_TRUE(all<Lost>().empty());
  take(lighthouse->published(committed().round, true, now));
  EXPECT_EQ(all<Lost>().at(0).step, 2U);
}

TEST_F(LighthouseTest, ACheckpointOfAStateThatProvesWrongIsNotPublished) {
  begin({.replicas = 3, .staging_dir = "drafts", .checkpoint_every = 1});
  vote({0, 1, 2});
  say(0, 0, Saved{committed(), "draft"});
  EXPECT_TRUE(all<Saved>().empty());
  Vote drifted = yes(0);
  drifted.contribution.digest = states[0] = 1;
  say(0, 1, drifted);
  vote({0, 1, 2});
  EXPECT_NE(all<Saved>().at(0).error, "");
}

TEST_F(LighthouseTest, AJobThatWasLeftEarlyIsFollowedOnlyOnceNobodyIsInItsLoop) {
  begin({.replicas = 2, .staging_dir = "drafts"});
  vote({0, 1});
  say(0, 0, Leave{});
  const JobSpec first = std::exchange(spec, {.steps = 9, .micro_batches = 2, .micro_batch = 1, .start = 1});
  Join next = request(0, 0);
  take(lighthouse->receive(77, next, now));
  EXPECT_FALSE(last<Dismissed>(1).job_done);
  both_say(1, Heartbeat{.outside = true});
  join(0, 0, 6);
  EXPECT_EQ(last<Dismissed>(1).last_step, 1U);
  join(1, 0, 6);
  vote({0, 1});
  EXPECT_EQ(committed().step, 2U);
  EXPECT_EQ(all<Record>().back().ledger, (Ranges{{0, 2}}));

  spec = first;
  join(1, 1);
  EXPECT_EQ(last<Dismissed>(1).last_step, 1U);
  EXPECT_EQ(last<Dismissed>(1).staging_dir, "drafts");
}

TEST_F(LighthouseTest, AReplicaThatAloneHasLeftAJobCannotBeginTheNext) {
  begin({.replicas = 2});
  vote({0, 1});
  say(0, 0, Leave{});
  vote({1});
  spec.start = 1;
  say(0, 0, request(0, 0));
  EXPECT_NE(last<Dismissed>(0).reason.find("the other replicas went on"), std::string::npos);
}

TEST_F(LighthouseTest, RetriesEndWithTheReplicaThatIsInEveryFailure) {
  begin();
  for (const ReplicaId unreachable : {0, 2, 0}) {
    Vote against = yes(1);
    against.unreachable = unreachable;
    say(1, 0, against);
    tick(100ms, {0, 1, 2});
    for (const ReplicaId id : {0, 1, 2}) both_say(id, Probed{last<Probe>(id).serial});
  }
  ASSERT_EQ(all<Evicted>().size(), 1U);
  EXPECT_EQ(all<Evicted>()[0].replica, 1U);
}

TEST_F(LighthouseTest, APathThatBreaksAgainIsTrustedLaterEachTime) {
  begin({.replicas = 2});
  Duration longest{};
  for (int turn = 0; turn < 4; ++turn) {
    Vote against = yes(0);
    against.unreachable = 1;
    say(0, 0, against);
    tick(100ms, {0, 1});
    both_say(0, Probed{last<Probe>(0).serial, {{1, "no answer"}}});
    both_say(1, Probed{last<Probe>(1).serial});
    EXPECT_EQ(all<ReplicaSuspended>().back().replica, 1U);
    const Time broken = now;
    while (std::ssize(all<PathMended>()) == turn && now < broken + 1min) {
      tick(100ms, {0, 1});
      for (const ReplicaId id : {0, 1}) both_say(id, Probed{last<Probe>(id).serial});
    }
    EXPECT_GT(now - broken, longest * 3 / 2);
    longest = now - broken;
    vote({0});
    both_say(1, Ready{committed()});
    vote({0});
    both_say(1, Ready{committed()});
  }
  EXPECT_LT(longest, 10s);
}

// The next successor takes whoever has an epoch's view to know whether it is a member.
TEST_F(LighthouseTest, AReplicaThatReturnsLateIsSuspendedBeforeItGetsTheView) {
  begin();
  vote({0, 1, 2});
  const RejoinState rejoin{
      .last = all<Record>().back(), .view = last<View>(0), .admitted = true, .holds_state = true};
  lighthouse.emplace(LighthouseOptions{.job = "job", .term = 1, .replicas = 3, .successor = rejoin.last},
                     now);
  inboxes.clear();
  for (const ReplicaId id : {0, 1, 2}) {
    if (id == 2) tick(2s, {0, 1});
    for (const std::uint32_t rank : {0, 1}) {
      Join join = request(id, rank);
      join.rejoin = rejoin;
      say(id, rank, join);
    }
  }
  const auto& inbox = inboxes[link(2, 0)];
  ASSERT_EQ(inbox.size(), 2U);
  EXPECT_TRUE(std::holds_alternative<Suspended>(inbox[0]) && std::holds_alternative<View>(inbox[1]));
}

TEST_F(LighthouseTest, WhatItSendsForEachReplicaInAStepDoesNotGrowWithTheirNumber) {
  const auto bytes_for_each = [](std::uint32_t replicas) {
    Lighthouse large({.job = "job", .replicas = replicas}, {});
    std::size_t bytes = 0;
    Attempt attempt;
    CommitId commit_id;
    const auto tell_all = [&](const std::function<ToLighthouse(ReplicaId)>& message) {
      for (ReplicaId id = 0; id < replicas; ++id) {
        for (const Effect& effect : large.receive(id + 1, message(id), {})) {
          const auto* send = std::get_if<Send>(&effect);
          if (!send) continue;
          bytes += send->links.size() * wire::encode(send->message).size();
          if (const auto* each = std::get_if<Attempt>(&send->message)) attempt = *each;
          if (const auto* each = std::get_if<Welcome>(&send->message)) commit_id = each->last.commit_id;
        }
      }
    };
    tell_all([&](ReplicaId id) { return Join{"job", id, 0, 0, 1, "address", {9, 3 * replicas, 1}, 0, 5}; });
    tell_all([&](ReplicaId) { return Ready{commit_id}; });
    bytes = 0;
    tell_all([cast = Vote{attempt.epoch, attempt.attempt}](ReplicaId) { return cast; });
    EXPECT_EQ(attempt.round, 2U);
    return bytes / replicas;
  };
  EXPECT_EQ(bytes_for_each(2048), bytes_for_each(16));
}

TEST(Cover, IsTheLightestOnSmallGraphsAndQuickOnLargeOnes) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  std::map<ReplicaId, std::uint64_t> weights;
  for (int round = 0; round < 200; ++round) {
    std::vector<Pair> pairs;
    for (ReplicaId one = 0; one < 8; ++one) {
      weights[one] = 8 + random() % 2;
      for (ReplicaId other = 0; other < one; ++other) {
        if (random() % 4 == 0) pairs.emplace_back(other, one);
      }
    }
    const auto weight_of = [&](unsigned set) {
      std::uint64_t weight = 0;
      for (const auto& [id, each] : weights) weight += (set >> id & 1) * each;
      const auto covered = [&](const Pair& pair) {
        return ((set >> pair.first | set >> pair.second) & 1) != 0;
      };
      return std::ranges::all_of(pairs, covered) ? weight : UINT64_MAX;
    };
    unsigned found = 0;
    for (const ReplicaId id : lightest_cover(pairs, weights)) found |= 1U << id;
    for (unsigned set = 0; set < 256; ++set) ASSERT_LE(weight_of(found), weight_of(set));
  }
  std::vector<Pair> two_switches;
  for (ReplicaId id = 0; id < 128; ++id) {
    weights[id] = 1;
    for (ReplicaId other = 0; id >= 60 && other < 60; ++other) two_switches.emplace_back(other, id);
  }
  EXPECT_EQ(lightest_cover(two_switches, weights).size(), 60U);
}

TEST_F(LighthouseTest, AReplicaThatHasDriftedIsPutOutBeforeItsGradientCounts) {
  spec.steps = 100;
  begin();
  vote({0, 1, 2});
  Vote drifted = yes(0);
  drifted.contribution.digest = states[0] = 1;
  say(0, 1, drifted);
  vote({0, 1, 2});
  EXPECT_EQ(committed().round, 1U);
  EXPECT_EQ(all<ReplicaSuspended>().at(0).kind, SuspendReason::kCorrupt);
  vote({1, 2});
  EXPECT_EQ(all<Record>().back().replicas, (Ids{1, 2}));
}

TEST_F(LighthouseTest, ALongRoundIsNoHangWhileAnyoneAdvances) {
  spec.sync_every = 20;
  begin({.replicas = 2, .step_timeout = 7s});
  for (std::uint64_t progress = 1; progress < 9; ++progress) {
    for (int tenth = 0; tenth < 40; ++tenth) {
      both_say(0, Heartbeat{0, progress});
      tick(100ms, {1});
    }
  }
  EXPECT_TRUE(all<Evicted>().empty());
  for (int tenth = 0; tenth < 40; ++tenth) {
    both_say(0, Heartbeat{0, 8});
    tick(100ms, {1}, yes(0).attempt);
  }
  EXPECT_EQ(all<Evicted>().at(0).replica, 0U);
}

TEST_F(LighthouseTest, LeavingAFinishedJobLosesNothing) {
  spec.steps = 1;
  begin({.replicas = 2});
  vote({0, 1});
  for (const ReplicaId id : {0, 1}) both_say(id, Leave{});
  EXPECT_TRUE(all<Lost>().empty());
  join(0, 1);
  EXPECT_TRUE(last<Dismissed>(0).job_done);
}

TEST_F(LighthouseTest, TrainingPausesWhenTooManyRecordsAreUnlogged) {
  begin({.replicas = 1, .max_unlogged = 2});
  for (int round = 0; round < 3; ++round) vote({0});
  EXPECT_EQ(committed().round, 2U);
  take(lighthouse->logged(1, 1, now));
  vote({0});
  EXPECT_EQ(committed().round, 3U);
}

TEST_F(LighthouseTest, InDiLoCoADeadReplicasSamplesGoBackToThePool) {
  spec.sync_every = 20;
  begin();
  kill(1);
  vote({0, 2});
  EXPECT_EQ(all<Record>().at(0).samples, (Ranges{{0, 160}, {320, 480}}));
  EXPECT_EQ(last<Attempt>(0).work, (Ranges{{40, 80}}));
  vote({0, 2});
  vote({0, 2});
  EXPECT_EQ(all<Record>().at(1).commit_id.step, 40U);
  EXPECT_EQ(committed().step, 50U);
}

TEST_F(LighthouseTest, EpochsCarryTheTermAndLeavingIsNoFailure) {
  begin({.term = 2, .replicas = 2});
  say(1, 0, Leave{});
  vote({0});
  EXPECT_EQ(all<Record>().at(0).epoch >> kTermShift, 2U);
  EXPECT_TRUE(all<Evicted>().empty());
}

TEST_F(LighthouseTest, AMalformedHistoryIsRefused) {
  begin();
  const std::vector<RejoinState> cases{{.last = {.ledger = {{8, 4}}}},
                                       {.last = {.ledger = {{0, UINT64_MAX}}}},
                                       {.work = {{8, 4}}},
                                       {.work = {{0, UINT64_MAX / 2}}}};
  for (const RejoinState& rejoin : cases) {
    Join join = request(5, 0);
    join.rejoin = rejoin;
    inboxes.erase(link(5, 0));
    say(5, 0, join);
    EXPECT_NE(last<Dismissed>(5).reason.find("out of range"), std::string::npos);
  }
  vote({0, 1, 2});
  EXPECT_EQ(committed().step, 1U);
}

TEST(Voter, LeavesTheJobWhenTheLighthouseBreaksTheProtocol) {
  const auto commit_of = [](std::uint64_t round) {
    Record record{.commit_id = {round, round}};
    record.commit_id.chain = chain_of(0, record);
    return Commit{record};
  };
  const auto leaves_after = [](const std::vector<FromLighthouse>& messages) {
    Voter voter(0, {.steps = 9});
    for (const FromLighthouse& message : messages) voter.receive(message);
    return voter.dismissal().has_value();
  };
  EXPECT_FALSE(leaves_after({Welcome{}, commit_of(1)}));
  EXPECT_TRUE(leaves_after({commit_of(1)}));
  EXPECT_TRUE(leaves_after({Welcome{}, commit_of(2)}));
  EXPECT_TRUE(leaves_after({Welcome{}, commit_of(1), Welcome{.last = {.epoch = 1}}}));
}

// Members work through their lists as trainers do, and vote with sketches of what they have computed.
class GradientCheckTest : public LighthouseTest {
 protected:
  void start(std::uint32_t replicas, std::uint32_t check_every) {
    spec.check_every = check_every;
    spec.tolerance = 0.03;
    begin({.replicas = replicas});
    for (int step = 0; step < 2; ++step) run_step();
  }

  void run_attempt() {
    std::uint64_t newest = 0;
    for (const auto& [id, incarnation] : incarnations) newest = std::max(newest, last<Attempt>(id).attempt);
    std::map<ReplicaId, Vote> votes;
    for (const auto& [id, incarnation] : incarnations) {
      const Attempt attempt = last<Attempt>(id);
      if (attempt.attempt == newest) votes[id] = {attempt.epoch, newest, {}, work_through(id, attempt)};
    }
    for (const auto& [id, cast] : votes) both_say(id, cast);
  }

  void run_step() {
    const std::size_t before = all<Record>().size();
    for (int tries = 0; tries < 10 && all<Record>().size() == before; ++tries) run_attempt();
    ASSERT_EQ(all<Record>().size(), before + 1);
  }

  bool repeats = true;  // Otherwise each computation points in another direction.
  std::function<double(ReplicaId)> norm = [](ReplicaId) { return 1; };
  double voted_norm(ReplicaId id) { return std::sqrt(progress_.at(link(id, 0)).done.input.squares); }

 private:
  struct Progress {
    std::uint64_t round = 0;
    std::size_t entry = 0;
    Contribution done;
  };

  Contribution work_through(ReplicaId id, const Attempt& attempt) {
    Progress& progress = progress_[link(id, 0)];
    if (progress.round != attempt.round) progress = {attempt.round};
    for (Contribution& done = progress.done; progress.entry < attempt.work.size(); ++progress.entry) {
      const Range entry = attempt.work[progress.entry];
      if (entry == kDiscard) {
        done.input = {};
      } else if (entry.first == entry.end) {
        done.fingerprints.push_back({entry.first, done.input});
      }
      for (std::uint64_t batch = entry.first; batch < entry.end; ++batch) {
        const double value = norm(id);
        const std::uint64_t direction = repeats ? batch : ++computations_;
        memory::Sketch gradient{.squares = value * value,
                                .checksum = std::bit_cast<std::uint64_t>(value) + direction,
                                .largest = std::bit_cast<std::uint32_t>(static_cast<float>(value))};
        gradient.lanes[direction % gradient.lanes.size()] = value;
        done.input.add(gradient);
      }
    }
    return progress.done;
  }

  std::map<LinkId, Progress> progress_;
  std::uint64_t computations_ = 0;
};

class GradientsThatDoNotRepeat : public GradientCheckTest, public testing::WithParamInterface<std::uint32_t> {
 protected:
  void SetUp() override {
    repeats = false;
    start(GetParam(), 2);
    ASSERT_EQ(all<Unchecked>().size(), 1U);
  }
};
INSTANTIATE_TEST_SUITE_P(Replicas, GradientsThatDoNotRepeat, testing::Values(2U, 3U));

TEST_P(GradientsThatDoNotRepeat, AreStillComputedAgainWhenOneIsHuge) {
  norm = [](ReplicaId id) { return id == 1 ? 1e30 : 1; };
  run_step();
  EXPECT_EQ(std::ranges::count(all<Record>().back().replicas, 1U), 0);
  ASSERT_EQ(all<ReplicaSuspended>().size(), 1U);
  EXPECT_EQ(all<ReplicaSuspended>()[0].replica, 1U);
  EXPECT_EQ(all<ReplicaSuspended>()[0].kind, SuspendReason::kMiscomputed);
}

TEST_P(GradientsThatDoNotRepeat, CommitWhenTheDataMakesThemHuge) {
  norm = [](ReplicaId) { return 1e9; };
  run_step();
  EXPECT_EQ(all<Record>().back().replicas.size(), GetParam());
  EXPECT_TRUE(all<ReplicaSuspended>().empty());
  EXPECT_EQ(all<Unchecked>().size(), 1U);
}

TEST_F(GradientCheckTest, AnOutlierWhoseCheckersKeepDyingIsLoggedAndComputedAfresh) {
  start(3, 1000);
  norm = [flipped = false](ReplicaId id) mutable {
    return id == 0 && !std::exchange(flipped, true) ? 1e30 : 1;
  };
  run_attempt();
  for (const ReplicaId checker : {1, 2, 1, 2, 1, 2}) {
    EXPECT_TRUE(all<InDoubt>().empty());
    kill(checker);
    join(checker, incarnations[checker] + 1);
    both_say(checker, Ready{committed()});
    run_attempt();
  }
  ASSERT_EQ(all<InDoubt>().size(), 1U);
  EXPECT_EQ(all<InDoubt>()[0].first, 3U);
  EXPECT_FALSE(all<InDoubt>()[0].awaits_rollback);
  run_step();
  EXPECT_EQ(committed().step, 3U);
  EXPECT_LT(voted_norm(0), 10);
}

}  // namespace
}  // namespace viceroy::ft
