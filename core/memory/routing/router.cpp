#include "memory/routing/router.h"

#include <sched.h>

#include <algorithm>
#include <sstream>

#include "base/random.h"
#include "memory/rdma/rdma.h"
#include "memory/routing/lanes.h"
#include "memory/shm/protocol.h"
#include "memory/tcp/protocol.h"

namespace viceroy::memory {
namespace {

using Status = Completion::Status;

// The least that is worth another thread.
constexpr std::size_t kTcpPieceBytes = 512 << 10;
constexpr std::size_t kCopyPieceBytes = 4 << 20;
constexpr unsigned kMostCopyLanes = 4;

}  // namespace

unsigned usable_cores() {
  cpu_set_t set;
  return ::sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set) : 1;
}

Router::Router(Options options, bool lanes)
    : options_(std::move(options)),
      lane_count_(lanes ? std::min(usable_cores(), kMostCopyLanes) : 0),
      wake_(make_eventfd()),
      turn_(random_id() >> 32) {}

Router::~Router() = default;

void Router::post(Read read) {
  Operation operation{read.id,  std::move(read.owner), read.slot, read.stamp, static_cast<Verb>(read.kind),
                      read.key, read.offset,           read.into};
  operation.bypass_cache = read.bypass_cache;
  operation.timeout = read.timeout;
  operation.generation = read.generation;
  start(std::move(operation));
}

void Router::pin(Span span) { pinned_.push_back(verbs::vouch_for(span.data, span.size, span.device)); }

void Router::wake() { ::eventfd_write(wake_.get(), 1); }

Router::Choice Router::choose(const std::string& owner) {
  Choice choice{Path::kTcp};
  bool has_cards = false, has_shared = false;
  std::istringstream words(owner);
  for (std::string word; words >> word;) {
    if (word == kVerbsWord) {
      has_cards = true;
    } else if (word.starts_with("tcp://")) {
      choice.doors.push_back(word);
    } else if (options_.shared) {
      has_shared = true;
      if (!shared_) routes_.push_back((shared_ = shm::make_route(options_)).get());
      if (shared_->reaches(word)) return {Path::kShared, {word}};
    }
  }
  if (choice.doors.empty() || (!options_.tcp && !options_.verbs)) {
    return {.trouble = has_shared ? "its owner has gone, or is on another host and has no network address"
                                  : "its owner allows none of the transports that this process does"};
  }
  // So that readers spread over an owner's threads.
  std::ranges::rotate(choice.doors,
                      choice.doors.begin() + static_cast<std::ptrdiff_t>(turn_ % choice.doors.size()));
  if (!options_.verbs) return choice;
  if (const verbs::Survey& survey = verbs::survey(); survey.cards.empty())
    return without_verbs(choice, survey.listed ? Detour::kNoVerbs : Detour::kNoCard, survey.summary());
  if (!has_cards) return without_verbs(choice, Detour::kNoVerbs, "a peer has no usable RDMA card");
  choice.path = Path::kVerbs;
  return choice;
}

Router::Choice Router::without_verbs(Choice choice, Detour detour, const std::string& reason) {
  if (!options_.tcp) return {.trouble = "verbs cannot be used, and TCP is not allowed: " + reason};
  untold_ = {detour, "memory moves between hosts over TCP, since " + reason};
  choice.path = Path::kTcp;
  return choice;
}

void Router::on_verbs_failure(Operation operation, const std::string& reason) {
  const Choice choice = without_verbs({.doors = {operation.owner}}, Detour::kNoVerbs, reason);
  // With nothing to fall back on, the next operation tries again.
  if (choice.doors.empty())
    return done_.push_back(completed(operation, {}, Status::kFailed, 0, choice.trouble));
  verbs_failures_.put(operation.owner, reason);
  choices_.put(operation.owner, choice);
  turned_back_.push_back(std::move(operation));
}

void Router::start(Operation operation) {
  if (operation.slot >= kSlots || operation.key >= kKeys)
    return done_.push_back(completed(operation, {}, Status::kFailed));
  const Choice* known = choices_.find(operation.owner);
  if (!known || known->doors.empty()) choices_.put(operation.owner, choose(operation.owner));
  const Choice& choice = *choices_.find(operation.owner);
  if (const std::string* reason =
          choice.path == Path::kVerbs ? verbs_failures_.find(choice.doors[0]) : nullptr)
    choices_.put(operation.owner, without_verbs(choice, Detour::kNoVerbs, *reason));
  if (choice.doors.empty())
    return done_.push_back(completed(operation, {}, Status::kFailed, 0, choice.trouble));

  if (lane_count_ > 0 && (operation.verb == Verb::kCopy || operation.verb == Verb::kWrite)) {
    const std::size_t size = operation.local.size;
    if (choice.path == Path::kTcp && options_.streams > 1 && size >= kTcpPieceBytes)
      return start_on_lanes(operation, choice,
                            std::min<std::size_t>(size / kTcpPieceBytes, options_.streams));
    const std::size_t copies = std::min<std::size_t>(size / kCopyPieceBytes, lane_count_);
    if (choice.path == Path::kShared && options_.direct && operation.local.device == kHost && copies > 1)
      return start_on_lanes(operation, choice, copies);
  }
  operation.owner = choice.doors[0];
  if (choice.path == Path::kShared) return shared_->post(std::move(operation));
  std::unique_ptr<Route>& route = choice.path == Path::kTcp ? tcp_ : verbs_;
  if (!route) {
    route = choice.path == Path::kTcp
                ? std::unique_ptr<Route>(tcp::make_route(options_))
                : rdma::make_route(options_, std::bind_front(&Router::on_verbs_failure, this));
    routes_.push_back(route.get());
  }
  route->post(std::move(operation));
}

void Router::start_on_lanes(const Operation& operation, const Choice& choice, std::size_t pieces) {
  if (!lanes_) routes_.push_back((lanes_ = std::make_unique<Lanes>(options_)).get());
  lanes_->spread(operation, choice.doors, pieces, choice.path == Path::kTcp ? options_.streams : lane_count_);
}

std::vector<Completion> Router::advance() {
  for (Route* route : routes_) route->advance(done_);
  for (Operation& operation : std::exchange(turned_back_, {})) start(std::move(operation));
  const auto by_tcp = [](const Completion& done) {
    return done.status == Status::kOk && done.path == Path::kTcp;
  };
  if (untold_ && std::ranges::any_of(done_, by_tcp))
    std::apply(options_.on_detour, *std::exchange(untold_, {}));
  return std::exchange(done_, {});
}

bool Router::watch(std::vector<pollfd>& fds) {
  fds = {{wake_.get(), POLLIN, 0}};
  watched_.clear();
  bool busy = !done_.empty() || !turned_back_.empty();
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
  // Otherwise one route or peer that always has news would starve the others.
  const bool only_shared = routes_.size() == 1 && shared_;
  for (bool again = true, first = true;; first = false) {
    if (!first || !only_shared) again = look(deadline);
    std::vector<Completion> done = advance();
    if (!done.empty() || !again) return done;
  }
}

void Router::forget(const Chosen& chosen) {
  for (Route* route : routes_) route->forget(chosen);
  std::erase_if(turned_back_, [&](const Operation& operation) { return chosen(operation.id); });
  std::erase_if(done_, [&](const Completion& completion) { return chosen(completion.id); });
}

void Router::cancel() {
  forget([](std::uint64_t /*id*/) { return true; });
}

}  // namespace viceroy::memory
