// What we declare of the HIP runtime and hipRTC, for ROCm 6 and 7. tests/headers checks it against AMD's
// headers.
#pragma once

#include "gpu/vendor.h"

#define VICEROY_HIP_CALLS(X)                                                                          \
  X(Status, hipInit, unsigned)                                                                        \
  X(Status, hipRuntimeGetVersion, int*)                                                               \
  X(Status, hipGetLastError, void)                                                                    \
  X(const char*, hipGetErrorString, Status)                                                           \
  X(Status, hipGetDeviceCount, int*)                                                                  \
  X(Status, hipDeviceGetName, char*, int, int)                                                        \
  X(Status, hipDeviceGetPCIBusId, char*, int, int)                                                    \
  X(Status, hipDeviceTotalMem, std::size_t*, int)                                                     \
  X(Status, hipGetDevicePropertiesR0600, hip::Properties*, int)                                       \
  X(Status, hipGetDevice, int*)                                                                       \
  X(Status, hipSetDevice, int)                                                                        \
  X(Status, hipPointerGetAttribute, void*, int, void*)                                                \
  X(Status, hipMalloc, void**, std::size_t)                                                           \
  X(Status, hipFree, void*)                                                                           \
  X(Status, hipHostMalloc, void**, std::size_t, unsigned)                                             \
  X(Status, hipHostFree, void*)                                                                       \
  X(Status, hipHostRegister, void*, std::size_t, unsigned)                                            \
  X(Status, hipHostUnregister, void*)                                                                 \
  X(Status, hipMemGetAddressRange, void**, std::size_t*, void*)                                       \
  X(Status, hipMemcpyAsync, void*, const void*, std::size_t, int, void*)                              \
  X(Status, hipMemsetD8Async, void*, unsigned char, std::size_t, void*)                               \
  X(Status, hipIpcGetMemHandle, IpcHandle*, void*)                                                    \
  X(Status, hipIpcOpenMemHandle, void**, IpcHandle, unsigned)                                         \
  X(Status, hipIpcCloseMemHandle, void*)                                                              \
  X(Status, hipStreamCreateWithPriority, void**, unsigned, int)                                       \
  X(Status, hipStreamDestroy, void*)                                                                  \
  X(Status, hipStreamSynchronize, void*)                                                              \
  X(Status, hipStreamQuery, void*)                                                                    \
  X(Status, hipStreamWaitEvent, void*, void*, unsigned)                                               \
  X(Status, hipLaunchHostFunc, void*, void (*)(void*), void*)                                         \
  X(Status, hipEventCreateWithFlags, void**, unsigned)                                                \
  X(Status, hipEventDestroy, void*)                                                                   \
  X(Status, hipEventRecord, void*, void*)                                                             \
  X(Status, hipModuleLoadData, void**, const void*)                                                   \
  X(Status, hipModuleGetFunction, void**, void*, const char*)                                         \
  X(Status, hipModuleLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    unsigned, void*, void**, void**)

#define VICEROY_HIP_OPTIONAL_CALLS(X)                                                     \
  X(Status, hipMemRetainAllocationHandle, void**, void*)                                  \
  X(Status, hipMemRelease, void*)                                                         \
  X(Status, hipMemExportToShareableHandle, void*, void*, int, std::uint64_t)              \
  X(Status, hipMemImportFromShareableHandle, void**, void*, int)                          \
  X(Status, hipMemAddressReserve, void**, std::size_t, std::size_t, void*, std::uint64_t) \
  X(Status, hipMemAddressFree, void*, std::size_t)                                        \
  X(Status, hipMemMap, void*, std::size_t, std::size_t, void*, std::uint64_t)             \
  X(Status, hipMemUnmap, void*, std::size_t)                                              \
  X(Status, hipMemSetAccess, void*, std::size_t, const AccessRights*, std::size_t)

#define VICEROY_HIP_7_CALLS(X) \
  X(Status, hipMemGetHandleForAddressRange, void*, void*, std::size_t, int, std::uint64_t)

// Before ROCm 7 only the runtime beneath HIP exports a dma-buf.
#define VICEROY_HSA_CALLS(X) \
  X(Status, hsa_amd_portable_export_dmabuf, const void*, std::size_t, int*, std::uint64_t*)

// Members of CompilerCalls.
#define VICEROY_HIPRTC_CALLS(X)        \
  X(create, hiprtcCreateProgram)       \
  X(compile, hiprtcCompileProgram)     \
  X(image_size, hiprtcGetCodeSize)     \
  X(image, hiprtcGetCode)              \
  X(log_size, hiprtcGetProgramLogSize) \
  X(log, hiprtcGetProgramLog)          \
  X(destroy, hiprtcDestroyProgram)

namespace viceroy::gpu::hip {

inline constexpr Status kNoDevice = 100;
inline constexpr int kCopyEitherWay = 4;
inline constexpr int kMajor = 10'000'000;  // In a version number.
inline constexpr int kMinor = 100'000;

struct alignas(8) Properties {
  char before[1160];
  char architecture[256];
  char after[56];
};

Vendor load();
// It needs no device.
std::string compile(const char* source, const std::string& architecture);

}  // namespace viceroy::gpu::hip
