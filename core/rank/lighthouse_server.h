// Runs a Lighthouse on a thread of its own, so that no step waits for Python.
#pragma once

#include <condition_variable>

#include "net/link.h"
#include "protocol/lighthouse.h"

namespace viceroy::ft {

class LighthouseServer {
 public:
  // With no address it picks a local one. `origin` is a checkpoint to start from.
  explicit LighthouseServer(LighthouseOptions options, const std::string& address = "",
                            net::Limits limits = {}, const std::optional<Restored>& origin = {});
  ~LighthouseServer() { loop_.stop(); }

  const std::string& address() const { return listener_->address(); }
  // Waits for events, and takes them all. Training pauses if too many records are never marked `logged`.
  std::vector<Event> take_events(Duration timeout);

  // Makes one of the owner's calls, such as `call(&Lighthouse::logged, round, epoch)`.
  template <class Method, class... Arguments>
  void call(Method method, const Arguments&... arguments) {
    loop_.run([&] { perform((lighthouse_.*method)(arguments..., net::Clock::now())); });
  }

 private:
  void accept(const std::shared_ptr<net::Link>& link);
  void tick();
  void perform(Effects effects);

  Lighthouse lighthouse_;
  std::unordered_map<LinkId, std::shared_ptr<net::Link>> links_;
  LinkId last_link_ = 0;

  std::mutex mutex_;
  std::condition_variable has_events_;
  std::vector<Event> events_;

  net::Loop loop_;
  std::optional<net::Listener> listener_;
};

}  // namespace viceroy::ft
