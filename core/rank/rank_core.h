// What Member and Participant have in common: one rank's transport, the state that peers can read through it,
// its all-reduce and its client of the lighthouse. Each subclass adds its own way to drive a step.
#pragma once

#include "collective/reducer.h"
#include "heal/state.h"
#include "rank/lighthouse_client.h"

namespace viceroy::ft {

class RankCore {
 public:
  RankCore(const RankCore&) = delete;
  RankCore& operator=(const RankCore&) = delete;

  // The all-reduce's input and output.
  Reducer::Route route() const { return reducer_.route(); }
  memory::Span send_buffer() const { return reducer_.send_buffer(); }
  memory::Span result() const { return reducer_.result(); }
  // Tells the lighthouse that the caller is at work, such as on a checkpoint, so that the rank is not taken
  // to have stalled. Any thread may call it.
  void report_progress();
  LighthouseClient& client() { return client_; }

 protected:
  // `quarters` is as in State.
  RankCore(ClientOptions seat, std::unique_ptr<memory::Transport> transport, const Buckets& buckets,
           std::vector<Piece> pieces = {}, bool quarters = false);
  virtual ~RankCore() = default;

  // Joins the job. Native threads call the three handlers below from then until `stop`, so a subclass calls
  // this last in its constructor, and `stop` first in its destructor.
  void start(std::optional<std::uint64_t> initial_digest);
  // Afterwards no peer reads the caller's memory and no thread writes it. Without `leave`, the lighthouse
  // counts the rank's end as a fault. Returns false if the rank had been stopped already.
  bool stop(bool leave);
  // Takes the client's lock. Throws Excluded if the rank has been stopped.
  Lock lock_if_running();

  // The handlers run with the client's lock held. This one follows each change of the Voter.
  virtual void react() = 0;
  // The core adds `progress_` and the all-reduce's progress to what this returns.
  virtual Heartbeat make_heartbeat() = 0;
  // An error that this process cannot recover from never gets here, since the core excludes the rank for it.
  virtual void on_reduced(const Reducer::Outcome& outcome) = 0;

  Platform& platform_;
  const ReplicaId self_;
  const std::unique_ptr<memory::Transport> transport_;
  State state_;

  // The client's lock guards these two.
  std::uint64_t progress_ = 0;
  bool stopped_ = false;

  Reducer reducer_;
  LighthouseClient client_;
  Voter& voter_ = client_.voter();

 private:
  void on_reducer_done(const Reducer::Outcome& outcome);
};

}  // namespace viceroy::ft
