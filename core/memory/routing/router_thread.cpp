#include "memory/routing/router_thread.h"

#include <pthread.h>

#include <csignal>

namespace viceroy::memory {

RouterThread::RouterThread(Options options, bool workers, Callbacks callbacks)
    : options_(std::move(options)),
      workers_(workers),
      callbacks_(std::move(callbacks)),
      wake_(std::make_shared<Fd>(make_eventfd())),
      router_(std::make_unique<Router>(options_, workers_)),
      thread_([this] { run(); }) {}

RouterThread::~RouterThread() {
  stopping_ = true;
  wake();
  thread_.join();
}

std::function<void()> RouterThread::waker() const {
  return [wake = wake_] { ::eventfd_write(wake->get(), 1); };
}

void RouterThread::wake() const { ::eventfd_write(wake_->get(), 1); }

void RouterThread::borrow(const std::function<void(Router&)>& work) {
  std::unique_lock gate(gate_);
  const std::lock_guard lock(mutex_);
  gate.unlock();
  guarded(work);
}

bool RouterThread::try_borrow(const std::function<void(Router&)>& work) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (lock) guarded(work);
  return lock.owns_lock();
}

void RouterThread::guarded(const std::function<void(Router&)>& work) try {
  if (!router_) router_ = std::make_unique<Router>(options_, workers_);
  work(*router_);
} catch (const std::exception& error) {
  router_.reset();
  callbacks_.on_error(error.what());
}

void RouterThread::run() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, nullptr);  // Signals are meant for the program's own threads.
  pthread_setname_np(pthread_self(), "viceroy-memory");
  for (std::vector<pollfd> fds; !stopping_; fds.clear()) {
    auto next = Clock::now() + std::chrono::milliseconds(10);  // After an error.
    borrow([&](Router& router) {
      router.look({});
      next = callbacks_.turn(router);
      if (router.watch(fds)) next = {};
    });
    fds.push_back({wake_->get(), POLLIN, 0});
    ::poll(fds.data(), fds.size(), milliseconds_until(next));
    eventfd_t ignored = 0;
    if (fds.back().revents) ::eventfd_read(wake_->get(), &ignored);
  }
}

}  // namespace viceroy::memory
