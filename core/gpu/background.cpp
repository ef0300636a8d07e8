#include "gpu/background.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <mutex>
#include <thread>
#include <tuple>

namespace viceroy::gpu {
namespace {

using namespace std::chrono_literals;

constexpr auto kWaitAtExit = 2s;

std::atomic<bool> exiting = false;
std::atomic<int> running = 0;

// Exit handlers run in reverse order, so this one precedes those of a driver that is already loaded.
void wait_for_calls_at_exit() {
  static std::once_flag registered;
  std::call_once(registered, [] {
    ::pthread_atfork(nullptr, nullptr, [] { running = 0; });
    std::ignore = std::atexit([] {
      exiting = true;
      const auto deadline = std::chrono::steady_clock::now() + kWaitAtExit;
      while (running > 0 && std::chrono::steady_clock::now() < deadline) std::this_thread::sleep_for(1ms);
    });
  });
}

}  // namespace

struct BackgroundCalls::Queue {
  std::mutex mutex;
  std::deque<std::function<void()>> calls;
  bool has_thread = false;

  void run() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, nullptr);  // Signals are meant for the program's own threads.
    pthread_setname_np(pthread_self(), "viceroy-driver");
    std::unique_lock lock(mutex);
    for (; !calls.empty(); lock.lock()) {
      std::function<void()> call;
      call.swap(calls.front());
      calls.pop_front();
      lock.unlock();
      ++running;
      if (exiting) {
        --running;
        // Returning would destroy the calls' captures, and their destructors call the driver.
        for (;;) ::pause();
      }
      call();
      call = nullptr;
      --running;
    }
    has_thread = false;
  }
};

BackgroundCalls::BackgroundCalls() : queue_(std::make_shared<Queue>()) {}

void BackgroundCalls::post(std::function<void()> call) {
  wait_for_calls_at_exit();
  const std::lock_guard lock(queue_->mutex);
  queue_->calls.push_back(std::move(call));
  if (queue_->has_thread) return;
  std::thread([queue = queue_] { queue->run(); }).detach();
  queue_->has_thread = true;
}

}  // namespace viceroy::gpu
