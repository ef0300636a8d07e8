// Virtual time. Threads are fibers that run until they wait, so a seed decides every interleaving.
#pragma once

#include <ucontext.h>

#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "platform/platform.h"
#include "random.h"

namespace viceroy::simulation {

// What the scheduler and the network know of a process.
struct Process {
  std::uint32_t host = 0;
  Time paused_until;
  // It no longer affects the others. Its threads still run, until they have cleaned up.
  bool dead = false;
};

class Scheduler {
 public:
  struct Fiber {
    Process* process;
    std::function<void()> body;
    std::unique_ptr<char[]> stack;
    ucontext_t context{};
    std::uint64_t waits = 0;  // A wake-up that names an earlier wait comes too late.
    bool ended = false;
    Fiber* joiner = nullptr;
  };

  Time now() const { return now_; }
  // A task that belongs to a process is put off while that is paused.
  void at(Time time, Process* process, std::function<void()> task);
  // Runs the next task. An exception in a fiber comes out here.
  void run_next();
  std::size_t running_fibers() const { return running_; }

  Fiber& start(Process& process, std::function<void()> body);
  void wake(Fiber& fiber) { resume_at(now_, fiber); }

  // These are for a fiber.
  Fiber& current() const { return *current_; }
  void wait_until(Time deadline);
  void sleep(Duration duration);

  std::unique_ptr<ft::Condition> make_condition();
  std::unique_ptr<ft::Thread> start_thread(Process& process, std::function<void()> body);

 private:
  struct Task {
    Time time;
    std::uint64_t serial;
    Process* process;
    std::function<void()> run;
    bool operator>(const Task& other) const {
      return std::pair(time, serial) > std::pair(other.time, other.serial);
    }
  };

  static void enter();
  void resume_at(Time time, Fiber& fiber);

  Time now_{std::chrono::hours(1)};
  std::uint64_t serial_ = 0;
  std::vector<Task> tasks_;  // A heap.
  std::list<Fiber> fibers_;
  std::size_t running_ = 0;
  Fiber* current_ = nullptr;
  ucontext_t main_{};
  std::exception_ptr error_;
};

}  // namespace viceroy::simulation
