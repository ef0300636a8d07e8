// Hosts, the paths between them, and ordered links that behave as TCP does when a path is cut.
#pragma once

#include <deque>
#include <map>
#include <set>

#include "scheduler.h"

namespace viceroy::simulation {

using Host = std::uint32_t;

// What becomes of the connections that one host makes to another.
enum class Cut : std::uint8_t { kNone, kDrop, kReset, kLargePackets };

class Network {
 public:
  Network(Scheduler& scheduler, Random& random, double bytes_a_second, Duration delay)
      : scheduler(scheduler), random(random), bytes_a_second_(bytes_a_second), delay_(delay) {}

  // Hosts on different sides of a partition exchange nothing.
  bool connected(Host one, Host other) const { return far_side.contains(one) == far_side.contains(other); }
  Cut cut(Host from, Host to) const {
    const auto found = cuts.find({from, to});
    return !connected(from, to) ? Cut::kDrop : found == cuts.end() ? Cut::kNone : found->second;
  }
  Duration delay() const { return delay_ + random.up_to(random.chance(20) ? 20 * jitter : jitter); }
  // Takes its turn on both hosts' links, and says when the last byte has left.
  Time transmit(Host from, Host to, std::size_t bytes) {
    const auto needed = std::chrono::duration_cast<Duration>(
        std::chrono::duration<double>(static_cast<double>(bytes) / bytes_a_second_));
    const auto reserve = [&](Time& busy) { return busy = std::max(busy, scheduler.now()) + needed; };
    return std::max(reserve(sending_until_[from]), reserve(receiving_until_[to]));
  }

  Scheduler& scheduler;
  Random& random;
  Duration jitter = std::chrono::microseconds(100);
  std::set<Host> far_side;
  std::map<std::pair<Host, Host>, Cut> cuts;  // They concern only the replicas' memory.

 private:
  const double bytes_a_second_;
  const Duration delay_;
  std::map<Host, Time> sending_until_, receiving_until_;
};

// One direction of a link. A partition delays what is in it, and loses nothing.
class Pipe : public std::enable_shared_from_this<Pipe> {
 public:
  Pipe(Network& network, Host from, Process& receiver)
      : network_(network), from_(from), receiver_(receiver) {}

  void send(std::function<void()> delivery) {
    arrival_ = std::max(arrival_, network_.scheduler.now() + network_.delay());
    queue_.emplace_back(arrival_, std::move(delivery));
    if (!std::exchange(due_, true)) deliver_at(arrival_);
  }
  // As when its sender dies: what was on its way is lost from some point on.
  void lose_some() { queue_.resize(network_.random.below(queue_.size() + 1)); }

 private:
  void deliver_at(Time time) {
    network_.scheduler.at(time, &receiver_, [self = shared_from_this()] { self->deliver(); });
  }
  void deliver() {
    const Time now = network_.scheduler.now();
    if (receiver_.dead) queue_.clear();
    if (!queue_.empty() && !network_.connected(from_, receiver_.host))
      return deliver_at(now + std::chrono::milliseconds(200));
    if (!queue_.empty() && queue_.front().first <= now) {
      const auto delivery = std::move(queue_.front().second);
      queue_.pop_front();
      delivery();
    }
    due_ = !queue_.empty();
    if (due_) deliver_at(queue_.front().first);
  }

  Network& network_;
  const Host from_;
  Process& receiver_;
  std::deque<std::pair<Time, std::function<void()>>> queue_;
  Time arrival_;
  bool due_ = false;
};

}  // namespace viceroy::simulation
