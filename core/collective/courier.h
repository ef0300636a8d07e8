// Hands the all-reduce to a collective library that the core does not link, such as PyTorch's NCCL or Gloo.
// The reducer posts errands, and a thread of the caller's runs them. The reducer never waits for that thread
// to stop, since it writes only to memory of its own.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <variant>

#include "memory/processor.h"

namespace viceroy::ft {

// Add up these bytes of the members' sums.
struct Errand {
  std::uint64_t serial = 0;
  // Members keep their communicator while this stays the same. It changes after any failure.
  std::string group;
  std::string meeting_point;
  std::size_t rank = 0;
  std::size_t ranks = 0;
  memory::Dtype dtype = memory::Dtype::kFloat32;
  std::size_t offset = 0;
  std::size_t size = 0;
};

class Courier {
 public:
  static constexpr std::size_t kMaxMeetingPoint = 128;
  static constexpr std::size_t kMaxErrandBytes = 64 << 20;

  // Abort the errand, and give up its communicator.
  struct Recall {};
  struct Closed {};
  using Order = std::variant<Errand, Recall, Closed>;

  // Where the members meet to make a communicator, if this one is their first.
  explicit Courier(std::string meeting_point);
  const std::string& meeting_point() const { return meeting_point_; }

  // For the caller. `total` is null after a failure, and must stay valid until the next order.
  Order take();
  void answer(std::uint64_t serial, const std::byte* total);

  // For the reducer.
  void post(Errand errand, std::function<void()> on_answer);
  std::optional<const std::byte*> answered();
  void recall() { order(Recall{}); }
  void close() { order(Closed{}); }

 private:
  void order(Order order);

  const std::string meeting_point_;
  std::mutex mutex_;
  std::condition_variable ordered_;
  std::optional<Order> order_;  // A new one replaces one that was not taken.
  std::uint64_t serial_ = 0;
  std::function<void()> on_answer_;
  std::optional<const std::byte*> answer_;
};

}  // namespace viceroy::ft
