#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "memory/routing/router.h"

namespace viceroy::memory {

// A router with a thread of its own, which other threads can borrow.
class RouterThread {
 public:
  struct Callbacks {
    // Advances the router, and says when to do so again if there is no news before.
    std::function<Clock::time_point(Router&)> turn;
    // The router has thrown and is replaced. None of its operations will complete.
    std::function<void(const std::string& error)> on_error;
  };

  RouterThread(Options options, bool workers, Callbacks callbacks);
  ~RouterThread();

  // From any thread, and even after this object has gone.
  std::function<void()> waker() const;
  void wake() const;
  // Runs `work` between two turns. It must wake the thread if it leaves operations under way.
  void borrow(const std::function<void(Router&)>& work);
  // The same, unless that would mean waiting.
  bool try_borrow(const std::function<void(Router&)>& work);

 private:
  void run();
  void guarded(const std::function<void(Router&)>& work);

  const Options options_;
  const bool workers_;
  const Callbacks callbacks_;
  const std::shared_ptr<Fd> wake_;
  std::mutex
      gate_;  // Held while waiting for the other, so that a busy thread cannot take that again and again.
  std::mutex mutex_;
  std::unique_ptr<Router> router_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace viceroy::memory
