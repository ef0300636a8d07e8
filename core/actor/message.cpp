#include "actor/message.h"

#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <sys/eventfd.h>

#include <array>

namespace viceroy::actor {
namespace {

using namespace std::chrono_literals;

// How many notifications this thread has sent.
thread_local std::uint64_t notifications = 0;

}  // namespace

unsigned generation() {
  static std::atomic<unsigned> forks = 0;
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

Notifier::Notifier() : fd_(Fd::checked(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd")) {}

void Notifier::notify(std::uint64_t token) {
  ++notifications;
  if (token == 0) {
    notified_ = true;
    if (asleep_) eventfd_write(fd(), 1);
    return;
  }
  const std::scoped_lock lock(mutex_);
  tokens_.push_back(token);
  if (tokens_.size() == 1) eventfd_write(fd(), 1);
}

std::vector<std::uint64_t> Notifier::take_tokens() {
  const std::scoped_lock lock(mutex_);
  eventfd_t ignored = 0;
  eventfd_read(fd(), &ignored);
  return std::exchange(tokens_, {});
}

void Notifier::sleep(net::Loop* loop, net::Link* likely, int also, net::Clock::time_point deadline) {
  const auto start = net::Clock::now();
  const bool spins = loop != nullptr && spin_.worth_spinning();
  const auto spin_until = spins ? start + net::SpinPolicy::kSpin : start;
  if (!spins) likely = nullptr;
  if (likely) likely->poll_fast_slot(true);
  bool borrowed = loop != nullptr && loop->borrow();
  auto now = start;
  for (bool readable = false; !notified_ && now < deadline; now = net::Clock::now()) {
    const std::uint64_t notifications_before = notifications;
    const bool spinning = now < spin_until;
    if (likely) (spinning ? likely : std::exchange(likely, nullptr))->poll_fast_slot(spinning);
    if (!notified_ && borrowed && (readable || spinning)) loop->poll();
    if (notified_) break;
    const bool served_another = notifications != notifications_before;
    if (spinning && !served_another) sched_yield();
    if (spinning && !served_another && also < 0) continue;

    std::array<pollfd, 3> fds{{{fd(), POLLIN}, {also, POLLIN}, {borrowed ? loop->fd() : -1, POLLIN}}};
    const auto left = spinning || served_another ? 0ns : std::min<net::Clock::duration>(deadline - now, 1h);
    const timespec timeout{left / 1s, (left % 1s).count()};
    asleep_ = true;
    const int count = notified_ ? 0 : ppoll(fds.data(), fds.size(), &timeout, nullptr);
    asleep_ = false;
    eventfd_t ignored = 0;
    if (fds[0].revents != 0) eventfd_read(fd(), &ignored);
    if (count < 0 || fds[1].revents != 0) break;
    readable = fds[2].revents != 0;
    // This thread has woken another, so the traffic is for that one. Give the loop back, so that it can read
    // the sockets itself.
    if (served_another && std::exchange(borrowed, false)) loop->give_back();
  }
  if (likely) likely->poll_fast_slot(false);
  if (borrowed) loop->give_back();
  spins ? spin_.spun(now < spin_until) : spin_.skipped();
  spin_.waited(net::Clock::now() - start);
}

void Waitable::notify() {
  std::erase_if(waiters, [this](const Waiter& waiter) {
    if (!ready(waiter.want)) return false;
    waiter.notifier->notify(waiter.token);
    return true;
  });
}

}  // namespace viceroy::actor
