#include "host/poller.h"

#include <pthread.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <csignal>
#include <future>

#include "net/spin_policy.h"

namespace viceroy::host {
namespace {

using namespace std::chrono_literals;

constexpr auto kLongestRun = 10ms;

}  // namespace

Poller::Poller(net::Loop& loop, net::Task poll)
    : loop_(loop),
      wake_(Fd::checked(eventfd(0, EFD_CLOEXEC), "eventfd")),
      watch_(loop.watch(wake_.get(), {[](std::uint32_t) {}})) {
  loop_.want(watch_, EPOLLIN);
  VICEROY_CHECK(loop_.borrow());
  // Handlers expect all signals to be blocked, as they are on the loop's thread.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  thread_ = std::thread([this, poll = std::move(poll)] { run(poll); });
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

Poller::~Poller() {
  stopping_ = true;
  eventfd_write(wake_.get(), 1);
  thread_.join();
  loop_.unwatch(watch_);
  loop_.give_back();
}

// The loop's events are level-triggered, so this takes none of them away.
bool Poller::is_ready(int timeout_ms) const {
  epoll_event event{};
  return epoll_wait(loop_.fd(), &event, 1, timeout_ms) > 0;
}

void Poller::run(const net::Task& poll) {
  pthread_setname_np(pthread_self(), "viceroy-poller");
  net::SpinPolicy spin;
  for (auto run_start = net::Clock::now(); !stopping_;) {
    const auto start = net::Clock::now();
    bool ready = false;
    if (spin.worth_spinning()) {
      const auto spin_until = start + net::SpinPolicy::kSpin;
      while (!(ready = is_ready(0)) && net::Clock::now() < spin_until) sched_yield();
      spin.spun(net::Clock::now() < spin_until);
    } else {
      spin.skipped();
    }
    if (!ready && !is_ready(-1)) continue;
    spin.waited(net::Clock::now() - start);
    if (!spin.busy()) run_start = net::Clock::now();
    loop_.run(poll);
    if (start - run_start < kLongestRun) continue;
    // The loop's lock is not fair. Under steady traffic its timers, which send the heartbeats, might never
    // get it.
    const auto turn = std::make_shared<std::promise<void>>();
    const std::future<void> taken = turn->get_future();
    loop_.post([turn] { turn->set_value(); });
    taken.wait();
    run_start = net::Clock::now();
  }
}

}  // namespace viceroy::host
