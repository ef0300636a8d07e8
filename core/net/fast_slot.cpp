#include "net/fast_slot.h"

#include <sys/shm.h>

#include <algorithm>
#include <atomic>
#include <utility>

#include "base/random.h"

namespace viceroy::net {
namespace {

// Any other state is that of an open fast slot: the bytes read, plus one.
constexpr std::uint64_t kClosed = 0;
constexpr std::uint64_t kFull = UINT64_MAX;

// A machine has 4,096 segments by default, for all its programs.
constexpr int kMostMapped = 16;
std::atomic<int> mapped = 0;

void* map(int id) {
  if (mapped >= kMostMapped) return nullptr;
  void* address = shmat(id, nullptr, 0);
  if (reinterpret_cast<std::intptr_t>(address) == -1) return nullptr;
  ++mapped;
  return address;
}

}  // namespace

struct FastSlot::Page {
  std::uint64_t token;
  std::atomic<std::uint64_t> state;
  std::uint64_t size;
  char bytes[4072];
};

void FastSlot::Detach::operator()(Page* page) const {
  shmdt(page);
  --mapped;
}

FastSlot FastSlot::create() {
  FastSlot fast_slot;
  fast_slot.key_ = {shmget(IPC_PRIVATE, sizeof(Page), 0600), random_id()};
  fast_slot.page_.reset(static_cast<Page*>(map(fast_slot.key_.id)));
  shmctl(fast_slot.key_.id, IPC_RMID,
         nullptr);  // Linux keeps it, and lets it be attached, while it is mapped.
  if (fast_slot) fast_slot.page_->token = fast_slot.key_.token;
  return fast_slot;
}

FastSlot FastSlot::attach(Key key) {
  FastSlot fast_slot;
  fast_slot.page_.reset(static_cast<Page*>(map(key.id)));
  // In another IPC namespace the same id names some other segment, which must not be used.
  if (fast_slot && fast_slot.page_->token != key.token) fast_slot.page_.reset();
  return fast_slot;
}

bool FastSlot::pass(std::uint64_t bytes_sent, std::span<const std::string_view> parts) {
  std::uint64_t expected = bytes_sent + 1;
  if (!page_ || page_->state != expected) return false;
  std::size_t size = 0;
  for (const std::string_view part : parts) {
    if (part.size() > sizeof page_->bytes - size) return false;
    size += part.copy(page_->bytes + size, part.size());
  }
  page_->size = size;
  return page_->state.compare_exchange_strong(expected, kFull);
}

void FastSlot::open(std::uint64_t bytes_read) {
  page_->state.store(bytes_read + 1, std::memory_order_release);
  open_ = true;
}

bool FastSlot::is_full() const { return page_->state == kFull; }

std::string FastSlot::close() {
  if (!std::exchange(open_, false) || page_->state.exchange(kClosed) != kFull) return {};
  return {page_->bytes, std::min<std::size_t>(page_->size, sizeof page_->bytes)};
}

}  // namespace viceroy::net
