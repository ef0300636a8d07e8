// Owners for what the vendor table hands out. Each call selects its device for the calling thread.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "gpu/vendor.h"

namespace viceroy::gpu {

// Selects the device for this thread.
const Vendor& on(int device);

// Puts the thread's device back as it was. For threads that torch uses too.
class KeptChoice {
 public:
  KeptChoice() : vendor_(vendor()), saved_(vendor_.save_choice(&choice_) == 0) {}
  KeptChoice(const KeptChoice&) = delete;
  ~KeptChoice() {
    if (saved_) vendor_.restore_choice(choice_);
  }

 private:
  const Vendor& vendor_;
  void* choice_ = nullptr;
  bool saved_;
};

// As sysfs spells it: 0000:3b:00.0.
std::string pci_address(int device);

using Resource = std::shared_ptr<void>;

Resource allocate(int device, std::size_t size);
// Host memory that any device can copy to and from by itself.
Resource allocate_pinned(int device, std::size_t size);
// The same for memory that the process has already. Null if the driver refuses, and copies are then slower.
Resource pin(int device, void* start, std::size_t size);
// HIP runs all streams of one priority on four hardware queues, in each of which work waits its turn. These
// streams have high priority, so that a copy does not wait behind the program's kernels or a stuck
// collective.
Resource make_stream(int device);
// A new stream takes device memory. After this, `count` more streams and a trainer's fences need none.
void reserve_streams(int device, std::size_t count);

struct IpcExport {
  IpcHandle handle{};
  std::size_t offset = 0;  // Of the bytes that were asked about, in their allocation.
};
// Nothing if the bytes are not within one ordinary allocation, or if the driver refuses.
std::optional<IpcExport> export_ipc(int device, void* data, std::size_t size);
// Maps another process's allocation. Null if the driver refuses. This call and the result's destruction may
// both block for long: see background.h.
Resource open_ipc(int device, const IpcHandle& handle);

// Returns the kernel `name` of `source`, a string that lives for ever. Images are cached on disk, so that
// a restarted process need not load the compiler.
void* kernel(int device, const char* source, const char* name);

// Runs `function` on a thread of the driver's when `stream` gets there. It must not use the GPU.
void call_in_stream(int device, void* stream, std::function<void()> function);

// Calls functions once a stream has done its present work, without holding that stream up.
class Fence {
 public:
  explicit Fence(int device) : device_(device) {}
  ~Fence() { drain(); }

  // `function` runs on a thread of the driver's, and must not use the GPU.
  void after(void* stream, std::function<void()> function);
  // Returns when every function has run, or never will because the device has failed.
  void drain() noexcept;

 private:
  int device_;
  std::mutex mutex_;
  Resource side_stream_;  // From the first `after` on. Most processors never wait for a stream.
};

}  // namespace viceroy::gpu
