#include "scheduler.h"

#include <algorithm>
#include <utility>

namespace viceroy::simulation {
namespace {

constexpr std::size_t kStackBytes = 96 << 10;

Scheduler* entering = nullptr;  // A context's function takes no pointer.

class FiberCondition final : public ft::Condition {
 public:
  explicit FiberCondition(Scheduler& scheduler) : scheduler_(scheduler) {}

  void wait_until(ft::Lock& lock, Time deadline) override {
    Scheduler::Fiber* const fiber = &scheduler_.current();
    waiting_.push_back(fiber);
    lock.unlock();
    scheduler_.wait_until(deadline);
    lock.lock();
    std::erase(waiting_, fiber);
  }
  void notify_all() override {
    for (Scheduler::Fiber* fiber : std::exchange(waiting_, {})) scheduler_.wake(*fiber);
  }

 private:
  Scheduler& scheduler_;
  std::vector<Scheduler::Fiber*> waiting_;
};

class FiberThread final : public ft::Thread {
 public:
  FiberThread(Scheduler& scheduler, Scheduler::Fiber& fiber) : scheduler_(scheduler), fiber_(fiber) {}
  ~FiberThread() override {
    fiber_.joiner = &scheduler_.current();
    while (!fiber_.ended) scheduler_.wait_until(Time::max());
  }

 private:
  Scheduler& scheduler_;
  Scheduler::Fiber& fiber_;
};

}  // namespace

void Scheduler::at(Time time, Process* process, std::function<void()> task) {
  tasks_.push_back({std::max(time, now_), ++serial_, process, std::move(task)});
  std::ranges::push_heap(tasks_, [](const Task& a, const Task& b) { return a > b; });
}

void Scheduler::run_next() {
  VICEROY_CHECK(!tasks_.empty());
  std::ranges::pop_heap(tasks_, [](const Task& a, const Task& b) { return a > b; });
  Task task = std::move(tasks_.back());
  tasks_.pop_back();
  now_ = task.time;
  if (task.process && !task.process->dead && task.process->paused_until > now_)
    return at(task.process->paused_until, task.process, std::move(task.run));
  task.run();
  if (error_) std::rethrow_exception(std::exchange(error_, {}));
}

Scheduler::Fiber& Scheduler::start(Process& process, std::function<void()> body) {
  Fiber& fiber = fibers_.emplace_back(
      Fiber{&process, std::move(body), std::make_unique_for_overwrite<char[]>(kStackBytes)});
  getcontext(&fiber.context);
  fiber.context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_size = kStackBytes};
  fiber.context.uc_link = &main_;
  makecontext(&fiber.context, enter, 0);
  ++running_;
  wake(fiber);
  return fiber;
}

void Scheduler::enter() {
  Scheduler& self = *entering;
  Fiber& fiber = self.current();
  try {
    fiber.body();
  } catch (...) {
    self.error_ = std::current_exception();
  }
  fiber.ended = true;
  --self.running_;
  if (fiber.joiner) self.wake(*fiber.joiner);
}

void Scheduler::resume_at(Time time, Fiber& fiber) {
  at(time, fiber.process, [this, &fiber, wait = fiber.waits] {
    if (fiber.ended || fiber.waits != wait) return;
    ++fiber.waits;
    entering = this;
    current_ = &fiber;
    swapcontext(&main_, &fiber.context);
    current_ = nullptr;
    if (fiber.ended) fiber.stack.reset();
  });
}

void Scheduler::wait_until(Time deadline) {
  VICEROY_CHECK(current_ != nullptr);
  if (deadline != Time::max()) resume_at(deadline, *current_);
  swapcontext(&current_->context, &main_);
}

void Scheduler::sleep(Duration duration) {
  for (const Time end = now_ + duration; now_ < end;) wait_until(end);
}

std::unique_ptr<ft::Condition> Scheduler::make_condition() { return std::make_unique<FiberCondition>(*this); }

std::unique_ptr<ft::Thread> Scheduler::start_thread(Process& process, std::function<void()> body) {
  return std::make_unique<FiberThread>(*this, start(process, std::move(body)));
}

}  // namespace viceroy::simulation
