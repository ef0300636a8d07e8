#include "net/loop.h"

#include <pthread.h>
#include <sys/epoll.h>

#include <array>
#include <atomic>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/basic_stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <csignal>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "base/fd.h"

namespace viceroy::net {

namespace asio = boost::asio;
using Executor = asio::io_context::executor_type;
using SteadyTimer = asio::basic_waitable_timer<Clock, asio::wait_traits<Clock>, Executor>;

// Descriptors are in the epoll set `ready`, which Asio sees through a second set, `gate`. A thread that
// borrows the loop disables the gate, so that a message wakes that thread and not the loop's.
struct Loop::State {
  struct Entry {
    int fd;
    std::uint32_t events;
    std::shared_ptr<Watcher> watcher;
  };

  asio::io_context io{1};
  Fd ready = Fd::checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1");
  asio::posix::basic_stream_descriptor<Executor> gate{
      io, Fd::checked(epoll_create1(EPOLL_CLOEXEC), "epoll_create1").release()};
  std::atomic<bool> borrowed = false;
  std::recursive_mutex turn;  // Held while a handler runs.

  std::mutex tables;
  std::uint64_t last_id = 0;
  std::unordered_map<Timer, SteadyTimer> timers;
  std::unordered_map<Watch, Entry> watches;

  std::thread thread;

  void set_gate(int operation, std::uint32_t events) {
    epoll_event event{.events = events};
    if (epoll_ctl(gate.native_handle(), operation, ready.get(), &event) != 0) throw_errno("epoll_ctl");
  }

  void await_gate(Loop& loop) {
    gate.async_wait(asio::posix::descriptor_base::wait_read, [this, &loop](boost::system::error_code error) {
      if (error) return;
      loop.poll();
      await_gate(loop);
    });
  }
};

Loop::Loop() : state_(std::make_unique<State>()) {
  state_->set_gate(EPOLL_CTL_ADD, EPOLLIN);
  state_->await_gate(*this);
  // The thread starts with all signals blocked, since they are meant for the program's own threads.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  state_->thread = std::thread([this] {
    pthread_setname_np(pthread_self(), "viceroy-loop");
    state_->io.run();
  });
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

Loop::~Loop() { stop(); }

void Loop::stop() {
  if (!state_->thread.joinable()) return;
  VICEROY_CHECK(state_->thread.get_id() != std::this_thread::get_id());
  state_->io.stop();
  state_->thread.join();
  const std::scoped_lock turn(state_->turn);
  std::unique_lock lock(state_->tables);
  const auto watches = std::exchange(state_->watches, {});
  lock.unlock();
  for (const auto& [id, entry] : watches) {
    if (entry.watcher->on_stop) entry.watcher->on_stop();
  }
}

void Loop::post(Task task) {
  asio::post(state_->io, [this, task = std::move(task)] { run(task); });
}

void Loop::run(const Task& task) {
  const std::scoped_lock turn(state_->turn);
  task();
}

Loop::Timer Loop::after(Clock::duration delay, Task task) {
  const std::scoped_lock lock(state_->tables);
  const Timer id{++state_->last_id};
  SteadyTimer& timer = state_->timers.try_emplace(id, state_->io, delay).first->second;
  timer.async_wait([this, id, task = std::move(task)](boost::system::error_code) {
    const std::scoped_lock turn(state_->turn);
    std::unique_lock lock(state_->tables);
    if (state_->timers.erase(id) == 0) return;
    lock.unlock();
    task();
  });
  return id;
}

void Loop::cancel(Timer timer) {
  const std::scoped_lock lock(state_->tables);
  state_->timers.erase(timer);
}

Loop::Watch Loop::watch(int fd, Watcher watcher) {
  const std::scoped_lock lock(state_->tables);
  const Watch id{++state_->last_id};
  state_->watches.emplace(id, State::Entry{fd, 0, std::make_shared<Watcher>(std::move(watcher))});
  return id;
}

void Loop::want(Watch watch, std::uint32_t events) {
  const std::scoped_lock lock(state_->tables);
  const auto found = state_->watches.find(watch);
  if (found == state_->watches.end() || found->second.events == events) return;
  const std::uint32_t before = std::exchange(found->second.events, events);
  const int operation = events == 0 ? EPOLL_CTL_DEL : before == 0 ? EPOLL_CTL_ADD : EPOLL_CTL_MOD;
  epoll_event event{.events = events, .data = {.u64 = static_cast<std::uint64_t>(watch)}};
  if (epoll_ctl(state_->ready.get(), operation, found->second.fd, &event) != 0) throw_errno("epoll_ctl");
}

void Loop::unwatch(Watch watch) {
  want(watch, 0);
  std::unique_lock lock(state_->tables);
  const auto removed = state_->watches.extract(watch);
  lock.unlock();  // Destroying the watcher may call the loop, which takes this lock.
}

bool Loop::borrow() {
  if (state_->borrowed.exchange(true)) return false;
  state_->set_gate(EPOLL_CTL_MOD, 0);
  return true;
}

void Loop::give_back() {
  state_->set_gate(EPOLL_CTL_MOD, EPOLLIN);
  state_->borrowed = false;
}

int Loop::fd() const { return state_->ready.get(); }

bool Loop::poll() {
  std::array<epoll_event, 64> events;
  const int count = epoll_wait(fd(), events.data(), events.size(), 0);
  if (count <= 0) return false;
  const std::scoped_lock turn(state_->turn);
  for (int i = 0; i < count; ++i) {
    std::unique_lock lock(state_->tables);
    const auto found = state_->watches.find(Watch{events[i].data.u64});
    if (found == state_->watches.end()) continue;
    const auto watcher = found->second.watcher;
    lock.unlock();
    watcher->on_ready(events[i].events);
  }
  return true;
}

}  // namespace viceroy::net
