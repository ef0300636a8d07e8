#include "gpu/device.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>
#include <vector>

namespace viceroy::gpu {
namespace {

// The deleter may run on one of the program's threads, so it puts that thread's device back.
Resource own(int device, void* handle, Status (*release)(void*)) {
  return {handle, [device, release](void* owned) {
            const KeptChoice kept;
            if (vendor().use_device(device) == 0) release(owned);
          }};
}

// The reducer has two, and the state, the descriptions and an exported state have one each.
constexpr std::size_t kTrainerFences = 5;

struct SpareStreams {
  std::mutex mutex;
  std::map<std::pair<int, int>, std::vector<void*>> idle;  // By device and priority.

  std::vector<void*>& at_least(std::size_t count, int device, int priority) {
    std::vector<void*>& streams = idle[{device, priority}];
    for (void* stream = nullptr; streams.size() < count; streams.push_back(stream))
      check(on(device).stream_create(&stream, kStreamNonBlocking, priority), "create a stream");
    return streams;
  }
};

SpareStreams& spare_streams() {
  static auto* const spare = new SpareStreams;  // Never freed: the driver may be gone at exit.
  return *spare;
}

// A stream that still has work would hold up its next user, so only an idle one is kept.
void release_stream(int device, int priority, void* stream) {
  const KeptChoice kept;
  if (vendor().use_device(device) != 0) return;
  if (vendor().stream_query(stream) != 0) {
    vendor().stream_destroy(stream);
    return;
  }
  SpareStreams& spare = spare_streams();
  const std::lock_guard lock(spare.mutex);
  spare.idle[{device, priority}].push_back(stream);
}

Resource take_stream(int device, int priority) {
  SpareStreams& spare = spare_streams();
  const std::lock_guard lock(spare.mutex);
  std::vector<void*>& idle = spare.at_least(1, device, priority);
  void* stream = idle.back();
  idle.pop_back();
  return {stream, [device, priority](void* used) { release_stream(device, priority, used); }};
}

std::filesystem::path cache_folder() {
  if (const char* cache = std::getenv("XDG_CACHE_HOME"); cache && *cache) return cache;
  if (const char* home = std::getenv("HOME"); home && *home) return std::filesystem::path(home) / ".cache";
  return {};
}

std::string fingerprint(std::string_view text) { return std::to_string(std::hash<std::string_view>()(text)); }

// A cached file is the image's fingerprint, a newline and the image: the driver trusts what it is given.
void* load_module(int device, const char* source) {
  const Vendor& gpu = on(device);
  const std::string architecture = gpu.architecture(device);
  const auto folder = cache_folder();
  const auto path = folder / "viceroy/kernels" / (architecture + "-" + fingerprint(source));
  void* module = nullptr;
  if (std::ifstream file(path, std::ios::binary); file && !folder.empty()) {
    std::string expected;
    std::ostringstream rest;
    std::getline(file, expected);
    rest << file.rdbuf();
    const std::string image = rest.str();
    if (fingerprint(image) == expected && gpu.module_load(&module, image.data()) == 0) return module;
  }
  const std::string image = gpu.compile(source, architecture);
  check(gpu.module_load(&module, image.data()), "load kernels");
  if (!folder.empty()) {
    std::error_code ignored;  // Without a cache the next process compiles again.
    const std::string draft = path.string() + "." + std::to_string(::getpid());
    std::filesystem::create_directories(path.parent_path(), ignored);
    std::ofstream(draft, std::ios::binary) << fingerprint(image) << '\n' << image;
    std::filesystem::rename(draft, path, ignored);
  }
  return module;
}

}  // namespace

const Vendor& on(int device) {
  check(vendor().use_device(device), "select the device");
  return vendor();
}

std::string pci_address(int device) {
  std::array<char, 32> text{};
  check(vendor().device_bus(text.data(), text.size() - 1, device), "query the device");
  std::string address = text.data();
  for (char& letter : address) letter = static_cast<char>(std::tolower(letter));
  return address;
}

Resource allocate(int device, std::size_t size) {
  void* pointer = nullptr;
  // For no bytes, CUDA fails and HIP gives null.
  check(on(device).allocate(&pointer, std::max<std::size_t>(size, 1)), "allocate memory");
  return own(device, pointer, vendor().free);
}

Resource allocate_pinned(int device, std::size_t size) {
  void* pointer = nullptr;
  check(on(device).allocate_pinned(&pointer, size, kPinnedPortable), "allocate pinned memory");
  return own(device, pointer, vendor().free_pinned);
}

Resource pin(int device, void* start, std::size_t size) {
  const KeptChoice kept;
  if (vendor().use_device(device) != 0 || vendor().pin(start, size, kPinnedPortable) != 0) return nullptr;
  return own(device, start, vendor().unpin);
}

Resource make_stream(int device) { return take_stream(device, kPriorityHigh); }

void reserve_streams(int device, std::size_t count) {
  SpareStreams& spare = spare_streams();
  const std::lock_guard lock(spare.mutex);
  spare.at_least(count, device, kPriorityHigh);
  spare.at_least(kTrainerFences, device, kPriorityLow);
}

std::optional<IpcExport> export_ipc(int device, void* data, std::size_t size) {
  const Vendor& gpu = on(device);
  if (void* segment = nullptr; gpu.segment_at(&segment, data) == 0 && segment) {
    gpu.segment_release(segment);
    return {};
  }
  void* base = nullptr;
  std::size_t allocated = 0;
  if (gpu.allocation_of(&base, &allocated, data) != 0) return {};
  IpcExport found{.offset = static_cast<std::size_t>(static_cast<char*>(data) - static_cast<char*>(base))};
  if (found.offset + size > allocated || gpu.ipc_export(&found.handle, base) != 0) return {};
  return found;
}

Resource open_ipc(int device, const IpcHandle& handle) {
  void* base = nullptr;
  if (on(device).ipc_open(&base, handle, kIpcLazyPeerAccess) != 0) return nullptr;
  return own(device, base, vendor().ipc_close);
}

void* kernel(int device, const char* source, const char* name) {
  static std::mutex mutex;
  static std::map<std::pair<int, const char*>, void*> modules;
  const std::lock_guard lock(mutex);
  void*& module = modules[{device, source}];
  if (!module) module = load_module(device, source);
  void* found = nullptr;
  check(on(device).module_kernel(&found, module, name), "find a kernel");
  return found;
}

void call_in_stream(int device, void* stream, std::function<void()> function) {
  using Function = std::function<void()>;
  auto pending = std::make_unique<Function>(std::move(function));
  const auto call = [](void* argument) { (*std::unique_ptr<Function>(static_cast<Function*>(argument)))(); };
  check(on(device).stream_call(stream, call, pending.get()), "queue a callback");
  std::ignore = pending.release();
}

void Fence::after(void* stream, std::function<void()> function) {
  const Vendor& gpu = on(device_);
  const std::lock_guard lock(mutex_);
  // A waiting stream blocks its hardware queue on HIP. At low priority it shares one with neither our copies
  // nor the program's kernels.
  if (!side_stream_) side_stream_ = take_stream(device_, kPriorityLow);
  void* event = nullptr;
  check(gpu.event_create(&event, kEventNoTiming), "create an event");
  const Resource owner = own(device_, event, gpu.event_destroy);
  check(gpu.event_record(event, stream), "record an event");
  check(gpu.stream_wait(side_stream_.get(), event, 0), "wait for an event");
  call_in_stream(device_, side_stream_.get(), std::move(function));
}

void Fence::drain() noexcept {  // NOLINT(bugprone-exception-escape): the vendor is loaded by now.
  std::unique_lock lock(mutex_);
  void* const stream = side_stream_.get();
  lock.unlock();
  if (stream && vendor().use_device(device_) == 0) vendor().stream_synchronize(stream);
}

}  // namespace viceroy::gpu
