// Runs batches of operations in the background, for any number of threads.
#pragma once

#include <condition_variable>
#include <list>

#include "memory/processor.h"
#include "memory/routing/router_thread.h"

namespace viceroy::memory {

class Transfers;

class Transfer {
 public:
  struct Outcome {
    Completion::Status status = Completion::Status::kOk;
    bool timed_out = false;
    std::size_t operation = 0;  // The one that failed.
    std::string cause;
    unsigned paths = 0;  // A bit for each that was taken.
  };

  // An atomic's old value goes to its local span. The transfer fails when `patience` passes with no progress.
  // `keep` is let go when no local memory will be touched any more.
  Transfer(std::vector<Operation> operations, Clock::duration patience, std::shared_ptr<void> keep)
      : operations_(std::move(operations)), patience_(patience), keep_(std::move(keep)) {}

  // Before it is submitted: it starts only when that stream has done its present work.
  void after(int device, void* stream) { streams_.emplace_back(device, stream); }

  // Waits for the end. The calling thread may run the transfer itself, which saves two wake-ups.
  bool wait(Clock::duration timeout);
  // False if it has ended. Otherwise `function` is called when it does, on any thread.
  bool on_end(std::uint64_t token, std::function<void()> function);
  void forget(std::uint64_t token);
  const Outcome& outcome() const { return outcome_; }  // Once it has ended.

 private:
  friend class Transfers;
  void end();

  std::vector<Operation> operations_;
  const Clock::duration patience_;
  std::shared_ptr<void> keep_;
  std::vector<std::pair<int, void*>> streams_;
  std::atomic<int> busy_streams_ = 0;
  Transfers* runner_ = nullptr;
  bool uses_gpu_ = false;

  // Only the thread that holds the router uses these.
  Clock::time_point deadline_;
  std::size_t next_ = 0;    // The operation that is to start next,
  std::size_t offset_ = 0;  // and how much of it has.
  std::size_t pieces_ = 0;  // Under way.
  std::size_t weight_ = 0;
  Outcome outcome_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool ended_ = false;
  std::vector<std::pair<std::uint64_t, std::function<void()>>> watchers_;
};

class Transfers {
 public:
  static constexpr std::size_t kMost = 1 << 14;

  // `piece_bytes` is the unit of progress.
  Transfers(const Options& options, std::size_t piece_bytes);

  // A small one may end at once. Throws std::length_error if kMost have not ended.
  void submit(const std::shared_ptr<Transfer>& transfer);

 private:
  friend class Transfer;
  struct Piece {
    Transfer* transfer;
    std::size_t operation;
    std::size_t weight;
  };

  void start_here(Transfer& transfer);
  Clock::time_point turn(Router& router);
  Clock::time_point advance(Router& router);
  void start_pieces(Router& router, Transfer& transfer);
  void take(const Completion& completion);
  void fail_all(const std::string& error);
  void end(Transfer& transfer);

  const std::size_t piece_bytes_;
  std::atomic<std::size_t> unfinished_ = 0;
  std::mutex mutex_;
  std::list<std::shared_ptr<Transfer>> inbox_;

  // Only the thread that holds the router uses these.
  std::list<std::shared_ptr<Transfer>> active_;
  std::unordered_map<std::uint64_t, Piece> pieces_;
  std::uint64_t serial_ = 0;
  Processors processors_;
  RouterThread router_thread_;
};

}  // namespace viceroy::memory
