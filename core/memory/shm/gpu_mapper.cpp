#include "memory/shm/gpu_mapper.h"

#include "gpu/device.h"
#include "gpu/segments.h"
#include "memory/shm/protocol.h"

namespace viceroy::memory::shm {
namespace {

using namespace std::chrono_literals;
using Kind = GpuMapper::Result::Kind;

// An open that fails only after this long has waited for its exporter, who may have been frozen.
constexpr auto kLongOpen = 5s;

}  // namespace

struct GpuMapper::State {
  const std::shared_ptr<const Fd> socket;  // First, so that it closes after the mappings below have ended.
  const std::shared_ptr<const Fd> wake;
  std::atomic<bool> abandoned = false;
  std::mutex mutex;
  std::vector<Result> results;

  // For the background thread alone. Regions in one allocation share its mapping.
  std::map<std::uint64_t, gpu::Resource> allocations;
  std::map<std::pair<std::array<char, 64>, int>, std::weak_ptr<void>> by_handle;
  std::map<std::uint64_t, std::unique_ptr<gpu::Segments>> segments;  // Null once the driver has refused one.

  void report(Result result) {
    const std::lock_guard lock(mutex);
    results.push_back(result);
    ::eventfd_write(wake->get(), 1);
  }

  // A device that has failed counts as a refusal here. The staged copy then reports its error.
  Result open(std::uint64_t id, int device, const gpu::IpcHandle& handle, std::uint64_t offset) try {
    if (abandoned || has_hung_up(*socket)) return {id, Kind::kRefused};
    const auto start = Clock::now();
    gpu::Resource base = by_handle[{handle.bytes, device}].lock();
    if (!base) by_handle[{handle.bytes, device}] = base = gpu::open_ipc(device, handle);
    if (!base) return {id, Clock::now() - start < kLongOpen ? Kind::kRefused : Kind::kTimedOut};
    allocations[id] = base;
    return {id, Kind::kMapped, static_cast<std::byte*>(base.get()) + offset};
  } catch (const std::runtime_error&) {
    return {id, Kind::kRefused};
  }

  void add_segment(std::uint64_t id, int device, const Fd& segment, std::size_t size) try {
    const auto [entry, first] = segments.try_emplace(id);
    if (first) entry->second = std::make_unique<gpu::Segments>(device);
    if (entry->second && (abandoned || !entry->second->add(segment, size))) entry->second.reset();
  } catch (const std::runtime_error&) {
    segments[id].reset();
  }

  Result map_segments(std::uint64_t id, std::uint64_t offset) try {
    std::unique_ptr<gpu::Segments> gathered = std::move(segments[id]);
    std::byte* base = gathered ? gathered->map() : nullptr;
    if (!base) return {id, Kind::kRefused};
    segments[id] = std::move(gathered);
    return {id, Kind::kMapped, base + offset};
  } catch (const std::runtime_error&) {
    return {id, Kind::kRefused};
  }

  Result unmap(std::uint64_t id) {
    allocations.erase(id);
    segments.erase(id);
    std::erase_if(by_handle, [](const auto& entry) { return entry.second.expired(); });
    return {id, Kind::kUnmapped};
  }
};

GpuMapper::GpuMapper(std::shared_ptr<const Fd> socket, std::shared_ptr<const Fd> wake)
    : state_(new State{std::move(socket), std::move(wake)}) {}

GpuMapper::~GpuMapper() {  // NOLINT(bugprone-exception-escape): only if no thread can be started.
  state_->abandoned = true;
  calls_.post([last_reference = std::move(state_)] {});
}

void GpuMapper::open(std::uint64_t id, int device, const gpu::IpcHandle& handle, std::uint64_t offset) {
  calls_.post([=, state = state_] { state->report(state->open(id, device, handle, offset)); });
}

void GpuMapper::add_segment(std::uint64_t id, int device, Fd segment, std::size_t size) {
  calls_.post([=, state = state_, segment = std::make_shared<Fd>(std::move(segment))] {
    state->add_segment(id, device, *segment, size);
  });
}

void GpuMapper::map_segments(std::uint64_t id, std::uint64_t offset) {
  calls_.post([=, state = state_] { state->report(state->map_segments(id, offset)); });
}

void GpuMapper::unmap(std::uint64_t id) {
  calls_.post([=, state = state_] { state->report(state->unmap(id)); });
}

std::vector<GpuMapper::Result> GpuMapper::take_results() {
  const std::lock_guard lock(state_->mutex);
  return std::exchange(state_->results, {});
}

}  // namespace viceroy::memory::shm
