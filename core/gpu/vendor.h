// The one table through which the core reaches a GPU. Only the files that fill it name a vendor.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

namespace viceroy::gpu {

using Status = int;  // Zero is success.

// CUDA and HIP agree on these layouts and values.
struct IpcHandle {
  std::array<char, 64> bytes;
};
inline constexpr Status kNotReady = 600;
inline constexpr Status kNotSupported = 801;
inline constexpr unsigned kStreamNonBlocking = 1;
inline constexpr int kPriorityHigh = -1;  // Both clamp a stream's priority to the range that they have.
inline constexpr int kPriorityLow = 1;
inline constexpr unsigned kEventNoTiming = 2;
inline constexpr unsigned kPinnedPortable = 1;
inline constexpr unsigned kIpcLazyPeerAccess = 1;
inline constexpr int kHandleIsDescriptor = 1;
inline constexpr int kRangeAsDmaBuf = 1;
inline constexpr int kPointerDevice = 9;
struct AccessRights {
  int location_type = 1;  // A device.
  int device = 0;
  int flags = 3;  // Read and write.
};

// Streams, events, modules, kernels and segments are opaque pointers. Calls act on the thread's current
// device. Any of the calls for segments and dma-buf may be missing from a runtime, and then fails.
struct Vendor {
  const char* platform;  // As GPU_PLATFORM spells it.
  const char* name;
  std::string library;  // The file that was loaded.
  std::string version;
  const char* (*describe)(Status);

  Status (*device_count)(int* count);
  Status (*device_name)(char* name, int size, int device);
  Status (*device_bus)(char* pci_address, int size, int device);
  Status (*device_memory)(std::size_t* bytes, int device);
  Status (*device_of)(int* device, void* pointer);
  Status (*use_device)(int device);
  // The thread's choice of device, which torch shares.
  Status (*save_choice)(void** choice);
  Status (*restore_choice)(void* choice);

  Status (*allocate)(void** pointer, std::size_t size);
  Status (*free)(void* pointer);
  Status (*allocate_pinned)(void** pointer, std::size_t size, unsigned flags);
  Status (*free_pinned)(void* pointer);
  Status (*pin)(void* pointer, std::size_t size, unsigned flags);
  Status (*unpin)(void* pointer);
  Status (*allocation_of)(void** base, std::size_t* size, void* pointer);
  Status (*copy)(void* to, const void* from, std::size_t size, void* stream);
  Status (*fill)(void* to, unsigned char value, std::size_t size, void* stream);

  Status (*ipc_export)(IpcHandle* handle, void* base);
  Status (*ipc_open)(void** base, IpcHandle handle, unsigned flags);
  Status (*ipc_close)(void* base);

  // Virtual memory: physical segments, mapped into reserved addresses.
  Status (*segment_at)(void** segment, void* pointer);
  Status (*segment_release)(void* segment);
  Status (*segment_export)(void* fd, void* segment, int type, std::uint64_t flags);
  Status (*segment_import)(void** segment, int fd);
  Status (*reserve)(void** base, std::size_t size, std::size_t alignment, void* hint, std::uint64_t flags);
  Status (*unreserve)(void* base, std::size_t size);
  Status (*map)(void* at, std::size_t size, std::size_t offset, void* segment, std::uint64_t flags);
  Status (*unmap)(void* at, std::size_t size);
  Status (*allow)(void* at, std::size_t size, const AccessRights* rights, std::size_t count);
  // Of whole pages. They start at `offset` in the file.
  Status (*export_dmabuf)(int* fd, std::uint64_t* offset, void* at, std::size_t size);

  Status (*stream_create)(void** stream, unsigned flags, int priority);
  Status (*stream_destroy)(void* stream);
  Status (*stream_synchronize)(void* stream);
  Status (*stream_query)(void* stream);  // Success if it is idle, and kNotReady if it is busy.
  Status (*stream_wait)(void* stream, void* event, unsigned flags);
  Status (*stream_call)(void* stream, void (*function)(void*), void* argument);
  Status (*event_create)(void** event, unsigned flags);
  Status (*event_destroy)(void* event);
  Status (*event_record)(void* event, void* stream);

  // Names the device's instruction set. `compile` turns source into an image for it, or throws. It
  // rounds each operation as IEEE 754 says, and fuses none.
  std::string (*architecture)(int device);
  std::string (*compile)(const char* source, const std::string& architecture);
  Status (*module_load)(void** module, const void* image);
  Status (*module_kernel)(void** kernel, void* module, const char* name);
  Status (*launch)(void* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** arguments,
                   void** extra);
};

// "cuda", "rocm" or "none": GPU_PLATFORM, else the runtime that is loaded already, else the kernel's driver.
// It opens no device. Throws std::invalid_argument for a bad GPU_PLATFORM.
std::string platform();

// Loads that platform's runtime at the first call. Throws, saying why, if there is none or it has no device.
const Vendor& vendor();

// Throws unless `status` is success.
void check(Status status, const char* what);

}  // namespace viceroy::gpu
