#include "platform/platform.h"

#include <condition_variable>
#include <map>
#include <thread>

namespace viceroy::ft {
namespace {

class SystemCondition final : public Condition {
 public:
  void wait_until(Lock& lock, Time deadline) override { variable_.wait_until(lock, deadline); }
  void notify_all() override { variable_.notify_all(); }

 private:
  std::condition_variable variable_;
};

class SystemThread final : public Thread {
 public:
  explicit SystemThread(std::function<void()> body) : thread_(std::move(body)) {}
  ~SystemThread() override { thread_.join(); }

 private:
  std::thread thread_;
};

class SocketUplink final : public Uplink {
 public:
  explicit SocketUplink(net::Limits limits) : limits_(std::move(limits)) {}
  ~SocketUplink() override { loop_.stop(); }

  void connect(const std::string& address, net::Link::Handlers handlers) override {
    if (link_) link_->close();
    link_ = net::Link::connect(loop_, address, limits_);
    link_->start(std::move(handlers));
  }
  void send(std::string_view frame) override { link_->send(frame); }
  void after(Duration delay, std::function<void()> task) override { loop_.after(delay, std::move(task)); }
  void stop() override { loop_.stop(); }

 private:
  const net::Limits limits_;
  net::Loop loop_;
  std::shared_ptr<net::Link> link_;
};

class Process final : public Platform {
 public:
  Time now() override { return std::chrono::steady_clock::now(); }
  std::unique_ptr<Condition> make_condition() override { return std::make_unique<SystemCondition>(); }
  std::unique_ptr<Thread> start_thread(std::function<void()> body) override {
    return std::make_unique<SystemThread>(std::move(body));
  }
  std::unique_ptr<Uplink> make_uplink(const net::Limits& limits) override {
    return std::make_unique<SocketUplink>(limits);
  }
  std::optional<std::string> redirection(const std::string& job) override {
    const std::scoped_lock lock(mutex_);
    const auto found = redirections_.find(job);
    return found == redirections_.end() ? std::nullopt : std::optional(found->second);
  }
  void redirect(const std::string& job, const std::string& address) {
    const std::scoped_lock lock(mutex_);
    redirections_[job] = address;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::string> redirections_;
};

// Never destroyed: a rank may send a heartbeat while the process exits.
Process& process() {
  static auto* const only = new Process;
  return *only;
}

}  // namespace

Platform& this_process() { return process(); }

void redirect_members(const std::string& job, const std::string& address) {
  process().redirect(job, address);
}

}  // namespace viceroy::ft
