#include "collective/backend.h"

#include <algorithm>
#include <set>
#include <stdexcept>
#include <utility>

namespace viceroy::ft {
namespace {

// The pause after a failure starts at 1 s, and doubles this often.
constexpr std::uint32_t kMostDoublings = 9;

bool on_one_host(std::span<const BackendStatus> members) {
  return std::ranges::count(members, members[0].host, &BackendStatus::host) == std::ssize(members);
}

// Without a fabric NCCL would send gradients through plain sockets, and it refuses two ranks on one device.
bool suits_library(std::span<const BackendStatus> members) {
  if (std::ranges::all_of(members, &BackendStatus::required)) return true;
  std::set<std::uint64_t> devices;
  for (const BackendStatus& member : members) devices.insert(member.device);
  return devices.size() == members.size() &&
         (on_one_host(members) || std::ranges::all_of(members, &BackendStatus::fabric));
}

}  // namespace

BackendChoice choose_backend(std::span<const BackendStatus> members) {
  const std::uint64_t first = members[0].communicator;
  if (first != 0 && std::ranges::count(members, first, &BackendStatus::communicator) == std::ssize(members))
    return std::ranges::all_of(members, &BackendStatus::ready) ? BackendChoice::kUse : BackendChoice::kWait;
  const bool wanted = std::ranges::all_of(members, &BackendStatus::willing) && suits_library(members);
  return wanted ? BackendChoice::kConnect : BackendChoice::kNone;
}

CollectiveBackend::CollectiveBackend(const std::string& rendezvous, BackendPlacement placement)
    : status_{.host = placement.host,
              .device = placement.device,
              .fabric = placement.fabric,
              .required = placement.required} {
  if (rendezvous.size() >= status_.rendezvous.size())
    throw std::invalid_argument("'" + rendezvous + "' is too long for an address");
  std::ranges::copy(rendezvous, status_.rendezvous.begin());
}

CollectiveBackend::Order CollectiveBackend::take() {
  std::unique_lock lock(mutex_);
  ordered_.wait(lock, [this] { return closed_ || !orders_.empty(); });
  if (orders_.empty()) return Closed{};
  Order order = std::move(orders_.front());
  orders_.pop_front();
  return order;
}

void CollectiveBackend::connected(std::uint64_t communicator) {
  const std::lock_guard lock(mutex_);
  if (communicator == status_.communicator) status_.ready = 1;
}

void CollectiveBackend::failed(std::uint64_t communicator) {
  const std::lock_guard lock(mutex_);
  if (communicator == status_.communicator) fail();
}

void CollectiveBackend::give_up() {
  const std::lock_guard lock(mutex_);
  fail();
}

// The first failure is usually a peer's death, which is no reason to pause.
void CollectiveBackend::fail() {
  drop();
  if (const std::uint32_t earlier = status_.failures++; earlier > 0)
    not_before_ = memory::Clock::now() + std::chrono::seconds(1U << std::min(earlier - 1, kMostDoublings));
  if (on_change_) on_change_();
}

void CollectiveBackend::finished() {
  const std::lock_guard lock(mutex_);
  VICEROY_CHECK(running_ > 0);
  --running_;
  if (on_change_) on_change_();
}

void CollectiveBackend::set_listener(std::function<void()> on_change) {
  const std::lock_guard lock(mutex_);
  on_change_ = std::move(on_change);
}

void CollectiveBackend::enter_epoch(std::uint64_t epoch) {
  const std::lock_guard lock(mutex_);
  if (epoch <= epoch_) return;
  epoch_ = epoch;
  status_.failures = 0;
  not_before_ = {};
  drop();
}

// A round may be repeated because the library's sum was wrong. If the library made that sum again, the
// lighthouse would look for a bad chip among healthy replicas. So the repeat takes Viceroy's own path.
BackendStatus CollectiveBackend::status(std::uint64_t round) {
  const std::lock_guard lock(mutex_);
  const bool repeated = round != 0 && round == completed_round_;
  if (repeated && std::exchange(repeated_round_, round) == round - 1 && round > 1) fail();
  BackendStatus status = status_;
  status.willing = memory::Clock::now() >= not_before_;
  if (repeated) status.ready = 0;
  return status;
}

void CollectiveBackend::completed(std::uint64_t round) {
  const std::lock_guard lock(mutex_);
  completed_round_ = round;
}

bool CollectiveBackend::agree(std::span<const BackendStatus> members, std::size_t rank, std::uint64_t epoch,
                              std::uint64_t attempt) {
  const BackendChoice choice = choose_backend(members);
  if (choice == BackendChoice::kUse || choice == BackendChoice::kWait) return choice == BackendChoice::kUse;
  const std::lock_guard lock(mutex_);
  drop();
  // A communicator of an earlier epoch's members must never pass for one of this epoch's.
  if (choice == BackendChoice::kNone || closed_ || epoch != epoch_) return false;
  const auto& rendezvous = members[0].rendezvous;
  status_.communicator = attempt;  // No later attempt has this number, so no two communicators share keys.
  orders_.emplace_back(Connect{.communicator = attempt,
                               .rendezvous = {rendezvous.begin(), std::ranges::find(rendezvous, '\0')},
                               .rank = rank,
                               .ranks = members.size(),
                               .failures = std::ranges::max(members, {}, &BackendStatus::failures).failures,
                               .one_host = on_one_host(members)});
  ordered_.notify_all();
  return false;
}

void CollectiveBackend::all_reduce(memory::Dtype dtype, std::size_t offset, std::size_t size) {
  const std::lock_guard lock(mutex_);
  if (!status_.ready) return;
  ++running_;
  orders_.emplace_back(AllReduce{status_.communicator, dtype, offset, size});
  ordered_.notify_all();
}

CollectiveBackend::Progress CollectiveBackend::progress() {
  const std::lock_guard lock(mutex_);
  return {running_, status_.ready != 0};
}

void CollectiveBackend::abort() {
  const std::lock_guard lock(mutex_);
  drop();
}

void CollectiveBackend::close() {
  const std::lock_guard lock(mutex_);
  drop();
  closed_ = true;
  on_change_ = nullptr;
  ordered_.notify_all();
}

void CollectiveBackend::drop() {
  status_.ready = 0;
  if (std::exchange(status_.communicator, 0) == 0) return;
  for (const Order& order : std::exchange(orders_, {Abort{}}))
    running_ -= std::holds_alternative<AllReduce>(order);
  ordered_.notify_all();
}

}  // namespace viceroy::ft
