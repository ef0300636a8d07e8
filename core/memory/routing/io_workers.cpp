#include "memory/routing/io_workers.h"

#include <set>

#include "memory/routing/router_thread.h"

namespace viceroy::memory {

class IoWorkers::Worker {
 public:
  Worker(const Options& options, const Fd& news)
      : news_(news),
        router_thread_(options, false,
                       {std::bind_front(&Worker::turn, this), std::bind_front(&Worker::fail, this)}) {}

  void post(Operation operation) {
    const std::lock_guard lock(mutex_);
    owed_.insert(operation.id);
    inbox_.push_back(std::move(operation));
    if (inbox_.size() == 1) router_thread_.wake();
  }

  std::vector<Completion> take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(outbox_, {});
  }

  void forget(const Chosen& chosen) {
    router_thread_.borrow([&](Router& router) {
      router.forget(chosen);
      const std::lock_guard lock(mutex_);
      std::erase_if(inbox_, [&](const Operation& operation) { return chosen(operation.id); });
      std::erase_if(owed_, chosen);
    });
    router_thread_.wake();
  }

 private:
  Clock::time_point turn(Router& router) {
    std::unique_lock lock(mutex_);
    std::vector<Operation> fresh = std::exchange(inbox_, {});
    lock.unlock();
    for (Operation& operation : fresh) router.start(std::move(operation));
    std::vector<Completion> done = router.advance();
    if (done.empty()) return Clock::time_point::max();
    lock.lock();
    for (Completion& completion : done) {
      owed_.erase(owed_.find(completion.id));
      outbox_.push_back(std::move(completion));
    }
    ::eventfd_write(news_.get(), 1);
    return {};
  }

  void fail(const std::string& error) {
    const std::lock_guard lock(mutex_);
    inbox_.clear();
    for (const std::uint64_t id : std::exchange(owed_, {}))
      outbox_.push_back({.id = id, .status = Completion::Status::kFailed, .cause = error});
    ::eventfd_write(news_.get(), 1);
  }

  const Fd& news_;
  std::mutex mutex_;
  std::vector<Operation> inbox_;
  std::multiset<std::uint64_t> owed_;
  std::vector<Completion> outbox_;
  RouterThread router_thread_;
};

IoWorkers::IoWorkers(Options options) : options_(std::move(options)), news_(make_eventfd()) {
  options_.verbs = false;
}

IoWorkers::~IoWorkers() = default;

void IoWorkers::spread(const Operation& operation, std::span<const std::string> listeners, std::size_t pieces,
                       std::size_t workers) {
  while (workers_.size() < workers) workers_.push_back(std::make_unique<Worker>(options_, news_));
  wholes_[++serial_] = {{operation.id}, pieces};
  const std::size_t share = operation.local.size / pieces / 4096 * 4096;
  for (std::size_t index = 0; index < pieces; ++index) {
    const std::size_t worker = turn_++ % workers;
    Operation piece =
        operation.part(index * share, index + 1 < pieces ? share : operation.local.size - index * share);
    piece.id = serial_;
    piece.owner = listeners[worker % listeners.size()];
    workers_[worker]->post(std::move(piece));
  }
}

void IoWorkers::advance(std::vector<Completion>& done) {
  for (const auto& worker : workers_) {
    for (Completion& piece : worker->take()) {
      const auto found = wholes_.find(piece.id);
      if (found == wholes_.end()) continue;
      Whole& whole = found->second;
      piece.id = whole.outcome.id;
      if (whole.outcome.status == Completion::Status::kOk) whole.outcome = std::move(piece);
      if (--whole.pieces == 0) done.push_back(std::move(wholes_.extract(found).mapped().outcome));
    }
  }
}

bool IoWorkers::watch(std::vector<pollfd>& fds) {
  fds.push_back({news_.get(), POLLIN, 0});
  return false;
}

void IoWorkers::notice(std::span<const pollfd> fds) {
  eventfd_t ignored = 0;
  if (fds[0].revents) ::eventfd_read(news_.get(), &ignored);
}

void IoWorkers::forget(const Chosen& chosen) {
  if (std::erase_if(wholes_, [&](const auto& whole) { return chosen(whole.second.outcome.id); }) == 0) return;
  for (const auto& worker : workers_)
    worker->forget([this](std::uint64_t serial) { return !wholes_.contains(serial); });
}

}  // namespace viceroy::memory
