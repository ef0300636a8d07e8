#include "memory/routing/router.h"

#include <sched.h>

#include <algorithm>
#include <sstream>

#include "base/random.h"
#include "memory/rdma/rdma.h"
#include "memory/routing/io_workers.h"
#include "memory/shm/protocol.h"
#include "memory/tcp/protocol.h"

namespace viceroy::memory {
namespace {

using Status = Completion::Status;

// Smaller pieces are not worth handing to another thread.
constexpr std::size_t kTcpPieceBytes = 512 << 10;
constexpr std::size_t kCopyPieceBytes = 4 << 20;
constexpr unsigned kMostCopyWorkers = 4;

}  // namespace

unsigned usable_cores() {
  cpu_set_t set;
  return ::sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : 1;
}

Router::Router(Options options, bool workers)
    : options_(std::move(options)),
      worker_count_(workers ? std::min(usable_cores(), kMostCopyWorkers) : 0),
      wake_(make_eventfd()),
      turn_(random_id() >> 32) {}

Router::~Router() = default;

void Router::post(Read read) {
  Operation operation{read.id,  std::move(read.owner), read.slot, read.version, static_cast<Verb>(read.kind),
                      read.key, read.offset,           read.into};
  operation.bypass_cache = read.bypass_cache;
  operation.timeout = read.timeout;
  operation.generation = read.generation;
  start(std::move(operation));
}

void Router::pin(Span span) { pinned_.push_back(verbs::keep_registered(span.data, span.size, span.device)); }

void Router::wake() { ::eventfd_write(wake_.get(), 1); }

Router::Choice Router::choose(const std::string& owner) {
  Choice choice{Path::kTcp};
  bool has_cards = false, has_shared = false;
  std::istringstream words(owner);
  for (std::string word; words >> word;) {
    if (word == kVerbsWord) {
      has_cards = true;
    } else if (word.starts_with("tcp://")) {
      choice.listeners.push_back(word);
    } else if (options_.shared) {
      has_shared = true;
      if (!shared_) routes_.push_back((shared_ = shm::make_route(options_)).get());
      if (shared_->reaches(word)) return {Path::kShared, {word}};
    }
  }
  if (choice.listeners.empty() || (!options_.tcp && !options_.verbs)) {
    return {.trouble = has_shared ? "its owner has gone, or is on another host and has no network address"
                                  : "its owner allows none of the transports that this process does"};
  }
  // Each reader starts at a random listener, so that readers spread over the owner's threads.
  std::ranges::rotate(choice.listeners, choice.listeners.begin() +
                                            static_cast<std::ptrdiff_t>(turn_ % choice.listeners.size()));
  if (!options_.verbs) return choice;
  if (const verbs::Inventory& inventory = verbs::inventory(); inventory.cards.empty())
    return without_verbs(choice, inventory.listed ? PathFallback::kNoVerbs : PathFallback::kNoCard,
                         inventory.summary());
  if (!has_cards) return without_verbs(choice, PathFallback::kNoVerbs, "a peer has no usable RDMA card");
  choice.path = Path::kVerbs;
  return choice;
}

void Router::fall_back(PathFallback fallback, const std::string& reason) {
  unreported_ = {fallback, "memory moves between hosts over TCP, since " + reason};
}

// The choice of verbs stands through an outage, so that the cards are used again after it.
Path Router::path_now(const Choice& choice, const Operation& operation) {
  if (choice.path != Path::kVerbs || !verbs_ || !options_.tcp) return choice.path;
  const std::string reason = verbs_->outage(choice.listeners[0], operation);
  if (reason.empty()) return Path::kVerbs;
  fall_back(PathFallback::kNoVerbs, reason);
  return Path::kTcp;
}

Router::Choice Router::without_verbs(Choice choice, PathFallback fallback, const std::string& reason) {
  if (!options_.tcp) return {.trouble = "verbs cannot be used, and TCP is not allowed: " + reason};
  fall_back(fallback, reason);
  choice.path = Path::kTcp;
  return choice;
}

void Router::on_verbs_failure(Operation operation, const std::string& reason) {
  const Choice choice = without_verbs({.listeners = {operation.owner}}, PathFallback::kNoVerbs, reason);
  // With nothing to fall back on, the next operation tries again.
  if (choice.listeners.empty())
    return done_.push_back(completed(operation, {}, Status::kFailed, 0, choice.trouble));
  // The operation's `owner` is now one listener's address. So TCP is recorded only for that, and the owner's
  // whole address keeps its choice of verbs.
  choices_.put(operation.owner, choice);
  retries_.push_back(std::move(operation));
}

void Router::start(Operation operation) {
  if (operation.slot >= kSlots || operation.key >= kKeys)
    return done_.push_back(completed(operation, {}, Status::kFailed));
  const Choice* known = choices_.find(operation.owner);
  if (!known || known->listeners.empty()) choices_.put(operation.owner, choose(operation.owner));
  const Choice& choice = *choices_.find(operation.owner);
  if (choice.listeners.empty())
    return done_.push_back(completed(operation, {}, Status::kFailed, 0, choice.trouble));
  const Path path = path_now(choice, operation);

  if (worker_count_ > 0 && (operation.verb == Verb::kCopy || operation.verb == Verb::kWrite)) {
    const std::size_t size = operation.local.size;
    if (path == Path::kTcp && options_.streams > 1 && size >= kTcpPieceBytes)
      return start_on_workers(operation, choice,
                              std::min<std::size_t>(size / kTcpPieceBytes, options_.streams),
                              options_.streams);
    const std::size_t copies = std::min<std::size_t>(size / kCopyPieceBytes, worker_count_);
    if (path == Path::kShared && options_.direct && operation.local.device == kHost && copies > 1)
      return start_on_workers(operation, choice, copies, worker_count_);
  }
  operation.owner = choice.listeners[0];
  if (path == Path::kShared) return shared_->post(std::move(operation));
  if (path == Path::kTcp) {
    if (!tcp_) routes_.push_back((tcp_ = tcp::make_route(options_)).get());
    return tcp_->post(std::move(operation));
  }
  if (!verbs_)
    routes_.push_back(
        (verbs_ = rdma::make_route(options_, std::bind_front(&Router::on_verbs_failure, this))).get());
  verbs_->post(std::move(operation));
}

void Router::start_on_workers(const Operation& operation, const Choice& choice, std::size_t pieces,
                              std::size_t workers) {
  if (!workers_) routes_.push_back((workers_ = std::make_unique<IoWorkers>(options_)).get());
  workers_->spread(operation, choice.listeners, pieces, workers);
}

std::vector<Completion> Router::advance() {
  for (Route* route : routes_) route->advance(done_);
  for (Operation& operation : std::exchange(retries_, {})) start(std::move(operation));
  const auto by_tcp = [](const Completion& done) {
    return done.status == Status::kOk && done.path == Path::kTcp;
  };
  if (unreported_ && std::ranges::any_of(done_, by_tcp))
    std::apply(options_.on_fallback, *std::exchange(unreported_, {}));
  return std::exchange(done_, {});
}

bool Router::watch(std::vector<pollfd>& fds) {
  fds = {{wake_.get(), POLLIN, 0}};
  watched_.clear();
  bool busy = !done_.empty() || !retries_.empty();
  for (Route* route : routes_) {
    const std::size_t before = fds.size();
    busy |= route->watch(fds);
    watched_.push_back(fds.size() - before);
  }
  return busy;
}

bool Router::look(Clock::time_point deadline) {
  std::vector<pollfd> fds;
  const bool busy = watch(fds);
  ::poll(fds.data(), fds.size(), busy ? 0 : milliseconds_until(deadline));
  for (std::size_t index = 0, first = 1; index < routes_.size(); first += watched_[index++])
    routes_[index]->notice(std::span(fds).subspan(first, watched_[index]));
  eventfd_t ignored = 0;
  if (fds[0].revents) ::eventfd_read(wake_.get(), &ignored);
  return !fds[0].revents && Clock::now() < deadline;
}

std::vector<Completion> Router::poll(Clock::time_point deadline) {
  // The descriptors are looked at even when there is work, or a route that is always busy would starve the
  // others. The shared route alone may skip that, to save a system call.
  const bool only_shared = routes_.size() == 1 && shared_;
  for (bool again = true, first = true;; first = false) {
    if (!first || !only_shared) again = look(deadline);
    std::vector<Completion> done = advance();
    if (!done.empty() || !again) return done;
  }
}

void Router::forget(const Chosen& chosen) {
  for (Route* route : routes_) route->forget(chosen);
  std::erase_if(retries_, [&](const Operation& operation) { return chosen(operation.id); });
  std::erase_if(done_, [&](const Completion& completion) { return chosen(completion.id); });
}

void Router::cancel() {
  forget([](std::uint64_t /*id*/) { return true; });
}

}  // namespace viceroy::memory
