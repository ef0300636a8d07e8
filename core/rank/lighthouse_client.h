// A rank's connection to the lighthouse. It runs the Voter, sends heartbeats, makes probes, and finds the
// successor when the lighthouse is replaced.
#pragma once

#include <atomic>

#include "platform/platform.h"
#include "protocol/voter.h"
#include "rank/prober.h"

namespace viceroy::ft {

// The rank is out of the job, and must be restarted to come back.
struct Excluded : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct ClientOptions {
  std::string lighthouse;
  Join join;
  net::Limits limits;
  const std::atomic<bool>* resigns = nullptr;  // Polled, so that a signal handler can set it.
  Platform* platform = &this_process();
};

class LighthouseClient {
 public:
  // Both are called with the lock held, on the client's thread.
  struct Handlers {
    std::function<void()> on_change;
    std::function<Heartbeat()> make_heartbeat;
  };

  LighthouseClient(ClientOptions options, memory::Transport& transport);
  ~LighthouseClient() { uplink_->stop(); }
  void start(std::optional<std::uint64_t> digest, Handlers handlers);

  Lock lock() { return Lock(mutex_); }
  // The caller must hold the lock for the calls from here to `throw_excluded`.
  Voter& voter() { return voter_; }
  // Waits for a `notify` or a message from the lighthouse. Returns false once the deadline has passed.
  bool wait(Lock& lock, Time deadline);
  void notify() { changed_->notify_all(); }
  void send(const ToLighthouse& message);
  // For how long no lighthouse has answered.
  Duration unanswered() const;
  void send_heartbeat();
  void vote_if_due();
  // Puts the rank out of the job, as a dismissal by the lighthouse would.
  void exclude(std::string reason);
  [[noreturn]] void throw_excluded() const;

  // These take the lock themselves.
  void resign();
  void saved(const Saved& saved);
  void close(bool leave);

 private:
  void connect();
  void on_frame(std::string_view frame);
  void on_close(const std::string& reason);
  void tick();
  void poll_probe(Duration last_pause);
  void follow_redirection();

  ClientOptions options_;
  Handlers handlers_;
  std::mutex mutex_;
  const std::unique_ptr<Condition> changed_;
  Voter voter_;
  Prober prober_;
  bool resigned_ = false;
  bool linked_ = false;  // If not, a reconnection is due or unwanted.
  std::int64_t unanswered_heartbeats_ = 0;
  std::string last_error_;
  const std::unique_ptr<Uplink> uplink_;
};

}  // namespace viceroy::ft
