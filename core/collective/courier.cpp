#include "collective/courier.h"

#include <stdexcept>
#include <utility>

namespace viceroy::ft {

Courier::Courier(std::string meeting_point) : meeting_point_(std::move(meeting_point)) {
  if (meeting_point_.size() >= kMaxMeetingPoint)
    throw std::invalid_argument("'" + meeting_point_ + "' is too long for an address");
}

Courier::Order Courier::take() {
  std::unique_lock lock(mutex_);
  ordered_.wait(lock, [this] { return order_.has_value(); });
  return *std::exchange(order_, {});
}

void Courier::answer(std::uint64_t serial, const std::byte* total) {
  const std::lock_guard lock(mutex_);
  if (serial != serial_ || !on_answer_) return;
  answer_ = total;
  on_answer_();
}

void Courier::post(Errand errand, std::function<void()> on_answer) {
  const std::lock_guard lock(mutex_);
  errand.serial = ++serial_;
  order_ = std::move(errand);
  on_answer_ = std::move(on_answer);
  answer_.reset();
  ordered_.notify_all();
}

std::optional<const std::byte*> Courier::answered() {
  const std::lock_guard lock(mutex_);
  return answer_;
}

void Courier::order(Order order) {
  const std::lock_guard lock(mutex_);
  order_ = std::move(order);
  on_answer_ = nullptr;
  ordered_.notify_all();
}

}  // namespace viceroy::ft
