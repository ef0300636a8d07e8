// What we declare of the CUDA driver and NVRTC. tests/headers checks it against NVIDIA's headers.
#pragma once

#include "gpu/vendor.h"

#define VICEROY_CUDA_CALLS(X)                                                                            \
  X(Status, cuInit, unsigned)                                                                            \
  X(Status, cuDriverGetVersion, int*)                                                                    \
  X(Status, cuGetErrorString, Status, const char**)                                                      \
  X(Status, cuDeviceGetCount, int*)                                                                      \
  X(Status, cuDeviceGet, int*, int)                                                                      \
  X(Status, cuDeviceGetName, char*, int, int)                                                            \
  X(Status, cuDeviceGetPCIBusId, char*, int, int)                                                        \
  X(Status, cuDeviceTotalMem_v2, std::size_t*, int)                                                      \
  X(Status, cuDeviceGetAttribute, int*, int, int)                                                        \
  X(Status, cuDevicePrimaryCtxRetain, void**, int)                                                       \
  X(Status, cuCtxGetCurrent, void**)                                                                     \
  X(Status, cuCtxSetCurrent, void*)                                                                      \
  X(Status, cuPointerGetAttribute, void*, int, void*)                                                    \
  X(Status, cuMemAlloc_v2, void**, std::size_t)                                                          \
  X(Status, cuMemFree_v2, void*)                                                                         \
  X(Status, cuMemHostAlloc, void**, std::size_t, unsigned)                                               \
  X(Status, cuMemFreeHost, void*)                                                                        \
  X(Status, cuMemHostRegister_v2, void*, std::size_t, unsigned)                                          \
  X(Status, cuMemHostUnregister, void*)                                                                  \
  X(Status, cuMemGetAddressRange_v2, void**, std::size_t*, void*)                                        \
  X(Status, cuMemcpyAsync, void*, const void*, std::size_t, void*)                                       \
  X(Status, cuMemsetD8Async, void*, unsigned char, std::size_t, void*)                                   \
  X(Status, cuIpcGetMemHandle, IpcHandle*, void*)                                                        \
  X(Status, cuIpcOpenMemHandle_v2, void**, IpcHandle, unsigned)                                          \
  X(Status, cuIpcCloseMemHandle, void*)                                                                  \
  X(Status, cuStreamCreateWithPriority, void**, unsigned, int)                                           \
  X(Status, cuStreamDestroy_v2, void*)                                                                   \
  X(Status, cuStreamSynchronize, void*)                                                                  \
  X(Status, cuStreamQuery, void*)                                                                        \
  X(Status, cuStreamWaitEvent, void*, void*, unsigned)                                                   \
  X(Status, cuLaunchHostFunc, void*, void (*)(void*), void*)                                             \
  X(Status, cuEventCreate, void**, unsigned)                                                             \
  X(Status, cuEventDestroy_v2, void*)                                                                    \
  X(Status, cuEventRecord, void*, void*)                                                                 \
  X(Status, cuModuleLoadData, void**, const void*)                                                       \
  X(Status, cuModuleGetFunction, void**, void*, const char*)                                             \
  X(Status, cuLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    void*, void**, void**)

#define VICEROY_CUDA_OPTIONAL_CALLS(X)                                                   \
  X(Status, cuMemRetainAllocationHandle, void**, void*)                                  \
  X(Status, cuMemRelease, void*)                                                         \
  X(Status, cuMemExportToShareableHandle, void*, void*, int, std::uint64_t)              \
  X(Status, cuMemImportFromShareableHandle, void**, void*, int)                          \
  X(Status, cuMemAddressReserve, void**, std::size_t, std::size_t, void*, std::uint64_t) \
  X(Status, cuMemAddressFree, void*, std::size_t)                                        \
  X(Status, cuMemMap, void*, std::size_t, std::size_t, void*, std::uint64_t)             \
  X(Status, cuMemUnmap, void*, std::size_t)                                              \
  X(Status, cuMemSetAccess, void*, std::size_t, const AccessRights*, std::size_t)        \
  X(Status, cuMemGetHandleForAddressRange, void*, void*, std::size_t, int, std::uint64_t)

// Members of CompilerCalls.
#define VICEROY_NVRTC_CALLS(X)        \
  X(create, nvrtcCreateProgram)       \
  X(compile, nvrtcCompileProgram)     \
  X(image_size, nvrtcGetCUBINSize)    \
  X(image, nvrtcGetCUBIN)             \
  X(log_size, nvrtcGetProgramLogSize) \
  X(log, nvrtcGetProgramLog)          \
  X(destroy, nvrtcDestroyProgram)

namespace viceroy::gpu::cuda {

inline constexpr int kCapabilityMajor = 75;
inline constexpr int kCapabilityMinor = 76;

Vendor load();

}  // namespace viceroy::gpu::cuda
