#include "actor/supervisor.h"

#include <gtest/gtest.h>

namespace viceroy::actor {
namespace {

using namespace std::chrono_literals;

constexpr MeshId kOwner = 1;
constexpr MeshId kProcs = 10;
constexpr MeshId kActors = 20;

// Three procs, two on host "a" and one on "b", with an actor in each.
struct SupervisorTest : testing::Test {
  SupervisorTest() {
    supervisor.adopt(kOwner, kProcs, procs);
    supervisor.adopt(kOwner, kActors, procs);
  }

  static std::string tell(const Supervisor::Directives& directives) {
    std::string story;
    for (const Directive& directive : directives) {
      story += directive.restart_after
                   ? "restart in " + std::to_string(static_cast<int>(*directive.restart_after)) + "s"
                   : "report";
      story += directive.mesh == kProcs ? " procs" : " actors";
      for (const auto rank : directive.ranks) story += " " + std::to_string(rank);
      story += ";";
    }
    return story;
  }
  std::string fail(std::size_t rank) {
    return tell(supervisor.actor_ended(kActors, procs[rank].id, {}, now));
  }
  std::string kill(std::size_t rank, bool fault = true) {
    return tell(supervisor.proc_ended(procs[rank], {fault}, now));
  }

  std::vector<ProcRef> procs{{"a", {kProcs, 0}}, {"a", {kProcs, 1}}, {"b", {kProcs, 2}}};
  Supervisor supervisor;
  Supervisor::Time now;
};

TEST_F(SupervisorTest, EachRankIsReportedOnce) {
  EXPECT_EQ(fail(1), "report actors 1;");
  EXPECT_EQ(fail(1), "");
  EXPECT_EQ(supervisor.first_ended(kActors, procs)->first, 1);
  EXPECT_FALSE(supervisor.first_ended(kActors, {procs[0], procs[2]}));
}

TEST_F(SupervisorTest, ABareProcIsReportedOnlyIfItsOwnerHearsOfNoActorThere) {
  EXPECT_EQ(kill(0), "report actors 0;");
  fail(1);
  EXPECT_EQ(kill(1), "report procs 1;");
  supervisor.adopt(kOwner + 1, kActors, procs);
  EXPECT_EQ(kill(2), "report actors 2;report procs 2;");
}

TEST_F(SupervisorTest, ALostHostIsOneReport) {
  EXPECT_EQ(tell(supervisor.proc_ended(host::agent_of("a"), {}, now)), "report actors 0 1;");
}

TEST_F(SupervisorTest, WhatWasAskedForIsNotReported) {
  EXPECT_EQ(kill(0, false), "");
  supervisor.forget(kProcs);
  supervisor.forget(kActors);
  EXPECT_EQ(kill(1), "");
}

TEST_F(SupervisorTest, ARetiredMeshReportsButNeverRestartsAndIsDroppedAtItsEnd) {
  supervisor.set_policy(kActors, {.attempts = 5, .within = 1h});
  supervisor.retire(kActors);
  EXPECT_EQ(fail(0), "report actors 0;");
  kill(1, false);
  EXPECT_TRUE(supervisor.owns(kActors));
  kill(2, false);
  EXPECT_FALSE(supervisor.owns(kActors));
}

TEST_F(SupervisorTest, BackoffDoublesUntilTheBudgetIsSpentAndTimeRefillsIt) {
  supervisor.set_policy(kActors, {.attempts = 3, .within = 60s, .backoff = 1s, .max_backoff = 3s});
  for (const char* expected : {"restart in 1s actors 2;", "restart in 2s actors 2;",
                               "restart in 3s actors 2;", "report actors 2;"}) {
    EXPECT_EQ(fail(2), expected);
    supervisor.revive(kActors, {2});
  }
  now += 60s;
  EXPECT_EQ(fail(2), "restart in 1s actors 2;");
}

TEST_F(SupervisorTest, OneForAllCountsFailuresThatComeTogetherOnce) {
  supervisor.set_policy(kActors, {.one_for_all = true, .attempts = 1, .within = 60s});
  EXPECT_EQ(kill(1), "restart in 0s actors 0 1 2;");
  EXPECT_EQ(fail(0), "");
  EXPECT_EQ(kill(0), "");
  supervisor.revive(kActors, {0, 1, 2});
  EXPECT_EQ(fail(2), "report actors 2;");
}

}  // namespace
}  // namespace viceroy::actor
