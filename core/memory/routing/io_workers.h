// Spreads a large operation over several threads, each with connections of its own. One core can neither
// fill a fast network nor copy at the speed of memory.
#pragma once

#include <map>

#include "base/fd.h"
#include "memory/route.h"

namespace viceroy::memory {

class IoWorkers final : public Route {
 public:
  explicit IoWorkers(Options options);
  ~IoWorkers() override;

  // Cuts the operation into pieces, and gives them in turn to the first `workers` workers. Each worker always
  // uses the same one of the listeners.
  void spread(const Operation& operation, std::span<const std::string> listeners, std::size_t pieces,
              std::size_t workers);

  void post(Operation operation) override { spread(operation, {&operation.owner, 1}, 1, 1); }
  void advance(std::vector<Completion>& done) override;
  bool watch(std::vector<pollfd>& fds) override;
  void notice(std::span<const pollfd> fds) override;
  void forget(const Chosen& chosen) override;

 private:
  class Worker;
  struct Whole {
    Completion outcome;
    std::size_t pieces;
  };

  Options options_;
  const Fd news_;
  std::vector<std::unique_ptr<Worker>> workers_;
  std::map<std::uint64_t, Whole> wholes_;  // By serial, which is each piece's id.
  std::uint64_t serial_ = 0;
  std::size_t turn_ = 0;
};

}  // namespace viceroy::memory
