// What a Member does outside the epoch: it heals, replays the others' commits, and says when it cannot keep
// up. It also knows the newest state that it could go back to, should all newer ones be lost.
//
// Every call needs the client's lock.
#pragma once

#include "collective/reducer.h"
#include "heal/healer.h"
#include "rank/lighthouse_client.h"

namespace viceroy::ft {

// Load this snapshot: a donor's, or its own of an earlier step.
struct Load {
  std::string snapshot;
};

// Decides whether a heal gains ground: at least half of its time must go into slices that stay current. So a
// heal in the background takes at most twice as long as one that the others wait for.
class HealPace {
 public:
  // At the end of each round. `pause` is how long the heal may rightly go without a gain.
  bool falls_behind(Time now, Duration gained, Duration pause);
  bool would_fall_behind(Time now, Duration gained, Duration pause) const {
    return HealPace(*this).falls_behind(now, gained, pause);
  }
  void restart() { *this = {}; }

 private:
  static constexpr Duration kLeastSlack = std::chrono::milliseconds(250);

  std::optional<Time> measured_;
  Duration gained_{};
  Duration slack_ = kLeastSlack;
};

class Follower {
 public:
  struct Parts {
    Platform& platform;
    memory::Transport& transport;
    State& state;
    Reducer& reducer;
    LighthouseClient& client;
    ReplicaId self;
    double heal_rate;
    bool backup;
  };
  // The first alternative means that it has more to do at once.
  using Action = std::variant<std::monostate, Apply, Load>;

  // `heal` is the number of the last HealAgain that the rank has acted on. A rank that has offered the
  // applied state as a member gives that state's `digest`.
  Follower(const Parts& parts, Healer::Start start, std::uint64_t heal, std::optional<std::uint64_t> digest);

  // Does some of the heal, and lets go of the lock while it reads. Returns nothing if there is nothing to do.
  std::optional<Action> advance(Lock& lock, void* stream, Time deadline);
  // Takes a commit in which this replica had no part. `advance` returns it, with or without its gradient.
  void replay(Apply apply);
  bool replays() const { return replay_.has_value(); }
  void agree(Lock& lock, Readiness all);

  // The state has other tensors after a Load. `before` are the pieces that it had until then.
  void replaced(const std::vector<Piece>& before, bool blank);
  // The caller has changed its tensors, although it was to leave them as they are.
  void invalidate_state();

  // Returns false if the outcome is not that of the Follower's own read of a gradient.
  bool on_reduced(const Reducer::Outcome& outcome);
  void wake() { healer_->wake(); }
  void report(Heartbeat& heartbeat) const;
  std::uint64_t heal() const { return heal_; }

 private:
  // All of a committed state except its tensors.
  struct RestorePoint {
    Record record;
    std::string snapshot;
    std::uint64_t digest;
  };

  void start_healer(Healer::Start start);
  void handle_heal_again();
  std::optional<Action> go_back(Lock& lock, void* stream);
  Action fetch(Lock& lock, void* stream, Time deadline);
  bool worth_fetching() const;
  bool fetch_is_hopeless() const;
  Healer::Source source_in(const View& view) const;
  Action copy(Lock& lock, void* stream, Time deadline);
  void protect_fallback(Lock& lock);
  bool has_digest(Lock& lock, void* stream, std::uint64_t digest);
  void verify(Lock& lock, void* stream);
  void check_whole(Lock& lock, void* stream);
  void report_ready();
  void measure_pace();
  void foresee_pace(Lag cause);
  void set_lag(Lag lag);

  const Parts parts_;
  Voter& voter_ = parts_.client.voter();
  const bool cold_;
  std::uint64_t heal_;
  std::uint64_t welcome_epoch_;
  std::unique_ptr<Healer> healer_;
  std::uint64_t earlier_progress_ = 0;
  std::uint64_t interruptions_ = 0;
  std::optional<std::uint64_t> drained_;   // The version whose update the GPU has finished.
  std::optional<std::uint64_t> verified_;  // The version whose digests have been seen to be right.
  HealPace pace_;
  bool expects_match_ = true;
  bool tried_ = false;      // It has tried to read since the last commit.
  bool was_whole_ = false;  // This rank held the whole state before the last commit.
  // Its last try to fetch a gradient failed.
  bool missed_ = false;
  Lag lag_ = Lag::kNone;
  Lag lag_at_commit_ = Lag::kNone;

  std::optional<Apply> replay_;
  bool fetching_ = false;
  std::optional<bool> fetched_;
  std::optional<std::string> next_snapshot_;  // It is loaded after the update.
  std::optional<RestorePoint> loaded_;
  std::optional<RestorePoint> fallback_;  // Its tensors are in place, unless there is a backup.
  std::unique_ptr<Backup> backup_;
};

}  // namespace viceroy::ft
