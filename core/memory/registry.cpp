#include "memory/registry.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <limits>

#include "base/random.h"
#include "gpu/device.h"
#include "verbs/registration.h"

namespace viceroy::memory {
namespace {

using Status = Completion::Status;

std::shared_ptr<void> map_private(std::size_t size, bool sparse) {
  void* start = ::mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw_errno("allocate memory");
  if (!sparse) ::madvise(start, size, MADV_HUGEPAGE);
  return {start, [size](void* mapped) { ::munmap(mapped, size + 1); }};
}

void check_key(Key key) {
  if (key >= kKeys)
    throw std::length_error("at most " + std::to_string(kKeys) + " regions can be registered");
}

}  // namespace

std::shared_ptr<std::byte> map_file(const Fd& file, std::uint64_t offset, std::size_t size, int protection) {
  void* start = ::mmap(nullptr, size, protection, MAP_SHARED, file.get(), static_cast<off_t>(offset));
  if (start == MAP_FAILED) return nullptr;
  return {static_cast<std::byte*>(start), [size](std::byte* mapped) { ::munmap(mapped, size); }};
}

Fd make_shared_file() {
  Fd file = Fd::checked(::memfd_create("viceroy", MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create");
  if (::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK) != 0) throw_errno("seal shared memory");
  return file;
}

bool Region::atomics_use_card() const {
  return remote && writable && span.device == kHost && verbs::can_loop_back() && remote->reaches(1);
}

Registry::Registry(bool shared, bool cards)
    : shared_(shared),
      arena_(make_shared_file()),
      directory_(reinterpret_cast<Directory*>(grow(sizeof(Directory)))) {
  directory_->cookie = random_id();
  directory_->cookie_address = reinterpret_cast<std::uint64_t>(&directory_->cookie);
  if (!cards) return;
  registered_versions_ = std::make_unique<verbs::Registration>(
      directory_->versions, sizeof directory_->versions, kHost, verbs::kRemoteRead, verbs::Ordering::kStrict);
}

Registry::~Registry() { close(); }

void Registry::close() {
  std::call_once(closed_, [this] {
    publish(0, kSlots, std::numeric_limits<Version>::max());
    for (const auto& listener : listeners_) listener->close();
    std::unique_lock lock(mutex_);
    const auto regions = std::exchange(regions_, {});
    lock.unlock();  // Destroying an exported region takes the lock.
  });
}

std::byte* Registry::grow(std::size_t size) {
  const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  const std::size_t rounded = (size / page + 1) * page;
  if (::ftruncate(arena_.get(), static_cast<off_t>(arena_size_ + rounded)) != 0)
    throw_errno("grow shared memory");
  const auto mapping = map_file(arena_, arena_size_, rounded, PROT_READ | PROT_WRITE);
  if (!mapping) throw_errno("map shared memory");
  arena_size_ += rounded;
  owned_.push_back(mapping);
  return mapping.get();
}

Span Registry::allocate(Key key, std::size_t size, int device, bool sparse) {
  Region region{.span = {nullptr, size, device}};
  std::unique_lock lock(mutex_);
  if (device == kHost && shared_) {
    region.arena_offset = arena_size_;
    region.span.data = grow(size);
  } else {
    owned_.push_back(device == kHost ? map_private(size, sparse) : gpu::allocate(device, size));
    region.span.data = static_cast<std::byte*>(owned_.back().get());
  }
  region.allocation = owned_.back();
  lock.unlock();
  enter(key, region, !sparse);  // A sparse region is not registered, since a card would pin every page.
  return region.span;
}

void Registry::expose(Key key, Span span) { enter(key, {.span = span}, true); }

std::shared_ptr<const Region> Registry::retract(Key key) {
  std::unique_lock lock(mutex_);
  auto found = regions_.extract(key);
  if (!found) return nullptr;
  const auto region = std::move(found.mapped());
  std::erase(owned_, region->allocation);
  lock.unlock();
  for (const auto& listener : listeners_) listener->withdrawn(key, region);
  if (region->arena_offset) ::madvise(region->span.data, region->span.size, MADV_REMOVE);
  return region;
}

void Registry::enter(Key key, Region region, bool for_cards) {
  check_key(key);
  if (const auto [data, size, device] = region.span; registered_versions_ && for_cards && size > 0) {
    const unsigned changing = verbs::kRemoteWrite | (device == kHost ? verbs::kRemoteAtomic : 0);
    region.cached = verbs::keep_registered(data, size, device);
    region.remote = std::make_shared<verbs::Registration>(
        data, size, device, verbs::kRemoteRead | (region.writable ? changing : 0));
  }
  for (const auto& listener : listeners_) listener->entered(key, region);
  const std::lock_guard lock(mutex_);
  VICEROY_CHECK(regions_.emplace(key, std::make_shared<const Region>(std::move(region))).second);
}

Export Registry::export_region(Span span, bool writable, std::shared_ptr<void> keep) {
  std::unique_lock lock(mutex_);
  if (free_keys_.empty()) {
    check_key(next_key_);
    free_keys_.push_back(next_key_++);
  }
  const Export handle{free_keys_.back(), version(free_keys_.back()) + 2};
  free_keys_.pop_back();
  lock.unlock();
  auto end = [this, handle](void* /*data*/) {
    {
      // Both change under one lock, so that a thread which sees the final version also finds the key free,
      // and the reverse.
      const std::lock_guard ending(mutex_);
      if (version(handle.key) < handle.version + 2) directory_->versions[handle.key] = handle.version + 2;
      free_keys_.push_back(handle.key);
    }
    for (const auto& listener : listeners_) listener->published();
  };
  enter(handle.key,
        {.keep_alive = {span.data, end}, .allocation = std::move(keep), .span = span, .writable = writable},
        true);
  publish(handle.key, 1, handle.version);
  return handle;
}

void Registry::withdraw(Export handle) {
  std::unique_lock lock(mutex_);
  const auto found = regions_.find(handle.key);
  if (found == regions_.end() || !found->second->keep_alive ||
      !directory_->versions[handle.key].compare_exchange_strong(handle.version, handle.version + 1)) {
    return;
  }
  const auto region = std::move(regions_.extract(found).mapped());
  lock.unlock();
  for (const auto& listener : listeners_) listener->withdrawn(handle.key, region);
}

std::size_t Registry::export_count() {
  const std::lock_guard lock(mutex_);
  return next_key_ - free_keys_.size();
}

void Registry::publish(Slot first, Slot count, Version version) {
  VICEROY_CHECK(first <= kSlots && count <= kSlots - first);
  for (std::atomic<Version>& held : std::span(directory_->versions).subspan(first, count)) {
    Version old = held.load();
    while (old < version && !held.compare_exchange_weak(old, version)) {
    }
  }
  for (const auto& listener : listeners_) listener->published();
}

Registry::Grant Registry::grant(const Request& request) {
  std::unique_lock lock(mutex_);
  const auto found = regions_.find(request.key);
  auto region = found == regions_.end() ? nullptr : found->second;
  lock.unlock();
  // The version is checked only after the region is held. In the other order, the key could be reused in
  // between, and the request would reach another region.
  if (version(request.slot) != request.version) return {Status::kStale};
  if (!region || request.offset > region->span.size || request.size > region->span.size - request.offset ||
      request.reach > region->span.size || (changes(request.verb) && !region->writable)) {
    return {};
  }
  const Span span = region->span.part(request.offset, request.size);
  return {Status::kOk, std::move(region), span};
}

Registry::Grant Registry::perform(const Request& request, Processors& processors) {
  if (request.verb == Verb::kWithdraw) {
    withdraw({request.key, request.version});
    return {Status::kOk};
  }
  const Grant granted = grant(request);
  if (granted.status != Status::kOk) return {granted.status};
  if (request.size != 8 || reinterpret_cast<std::uintptr_t>(granted.span.data) % 8 != 0) return {};
  return {.status = Status::kOk, .value = change(granted, request, processors)};
}

std::uint64_t Registry::change(const Grant& grant, const Request& request, Processors& processors) {
  const bool adds = request.verb == Verb::kFetchAdd;
  if (grant.region->atomics_use_card()) {
    return verbs::loop_back({.opcode = adds ? verbs::Opcode::kFetchAdd : verbs::Opcode::kCompareSwap,
                             .remote = grant.region->remote->remote(0, grant.span.data),
                             .operand = request.operand,
                             .expected = request.expected});
  }
  std::uint64_t old = request.expected;
  if (grant.span.device == kHost) {
    const std::atomic_ref word(*reinterpret_cast<std::uint64_t*>(grant.span.data));
    if (adds) return word.fetch_add(request.operand);
    word.compare_exchange_strong(old, request.operand);
    return old;
  }
  const std::lock_guard lock(gpu_atomics_);
  Processor& processor = processors[grant.span.device];
  processor.copy(reinterpret_cast<std::byte*>(&old), grant.span.data, sizeof old);
  processor.wait();
  if (adds || old == request.expected) {
    const std::uint64_t next = request.operand + (adds ? old : 0);
    processor.copy(grant.span.data, reinterpret_cast<const std::byte*>(&next), sizeof next);
    processor.wait();
  }
  return old;
}

}  // namespace viceroy::memory
