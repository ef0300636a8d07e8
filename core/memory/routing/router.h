// Sends each operation by the fastest route that reaches its owner.
#pragma once

#include <optional>

#include "base/fd.h"
#include "base/recent.h"
#include "memory/route.h"

namespace viceroy::memory {

namespace rdma {
class CardRoute;
}
namespace shm {
class SharedRoute;
}

// An owner that has RDMA cards ends its address with this word.
inline constexpr const char* kVerbsWord = "verbs";

unsigned usable_cores();

// For one thread at a time, except for `wake`.
class Router final : public Reader {
 public:
  // With `workers`, large operations are spread over threads of its own.
  explicit Router(Options options, bool workers = true);
  ~Router() override;

  void post(Read read) override;
  std::vector<Completion> poll(Clock::time_point deadline) override;
  void cancel() override;
  void pin(Span span) override;
  void wake() override;

  void start(Operation operation);
  void forget(const Chosen& chosen);

  // The parts of `poll`, for a caller that sleeps by itself.
  std::vector<Completion> advance();
  bool watch(std::vector<pollfd>& fds);   // True if there is work already.
  bool look(Clock::time_point deadline);  // False after a `wake`, or at the deadline.

 private:
  struct Choice {
    Path path = Path::kShared;  // Never a staged one.
    std::vector<std::string> listeners;
    std::string trouble;  // With no listeners, why there are none.
  };

  Choice choose(const std::string& owner);
  Path path_now(const Choice& choice, const Operation& operation);
  void fall_back(PathFallback fallback, const std::string& reason);
  Choice without_verbs(Choice choice, PathFallback fallback, const std::string& reason);
  void start_on_workers(const Operation& operation, const Choice& choice, std::size_t pieces,
                        std::size_t workers);
  void on_verbs_failure(Operation operation, const std::string& reason);

  const Options options_;
  const unsigned worker_count_;
  const Fd wake_;
  std::vector<std::shared_ptr<void>> pinned_;
  std::unique_ptr<shm::SharedRoute> shared_;
  std::unique_ptr<rdma::CardRoute> verbs_;
  std::unique_ptr<Route> tcp_;
  std::unique_ptr<class IoWorkers> workers_;
  std::vector<Route*> routes_;        // Those that have been needed.
  std::vector<std::size_t> watched_;  // How many descriptors each gave.
  Recent<std::string, Choice> choices_{1 << 14};
  std::vector<Operation> retries_;
  // A fallback to TCP is reported only once TCP has worked, since the owner may just have died.
  std::optional<std::pair<PathFallback, std::string>> unreported_;
  std::vector<Completion> done_;
  std::size_t turn_;
};

}  // namespace viceroy::memory
