#include "gpu/cuda.h"

#include <cuda.h>
#include <nvrtc.h>

#include "gpu/compiler.h"
#include "same.h"

using namespace viceroy::gpu;

VICEROY_CUDA_CALLS(SAME_CALL)
VICEROY_CUDA_OPTIONAL_CALLS(SAME_CALL)
VICEROY_NVRTC_CALLS(SAME_COMPILER_CALL)

// Where the header renames a call, we must ask the driver for the new name.
#define QUOTED(name) #name
#define NOT_RENAMED(result, name, ...) static_assert(std::string_view(#name) == QUOTED(name));
VICEROY_CUDA_CALLS(NOT_RENAMED)
VICEROY_CUDA_OPTIONAL_CALLS(NOT_RENAMED)

SAME_VALUE(kStreamNonBlocking, CU_STREAM_NON_BLOCKING)
SAME_VALUE(kEventNoTiming, CU_EVENT_DISABLE_TIMING)
SAME_VALUE(kPinnedPortable, CU_MEMHOSTALLOC_PORTABLE)
SAME_VALUE(kPinnedPortable, CU_MEMHOSTREGISTER_PORTABLE)
SAME_VALUE(kIpcLazyPeerAccess, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
SAME_VALUE(kHandleIsDescriptor, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
SAME_VALUE(kRangeAsDmaBuf, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD)
SAME_VALUE(kPointerDevice, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
SAME_VALUE(AccessRights{}.location_type, CU_MEM_LOCATION_TYPE_DEVICE)
SAME_VALUE(AccessRights{}.flags, CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
SAME_VALUE(kNotReady, CUDA_ERROR_NOT_READY)
SAME_VALUE(kNotSupported, CUDA_ERROR_NOT_SUPPORTED)
SAME_VALUE(cuda::kCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
SAME_VALUE(cuda::kCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)

SAME_SIZE(IpcHandle, CUipcMemHandle)
SAME_SIZE(AccessRights, CUmemAccessDesc)
SAME_PLACE(AccessRights, location_type, CUmemAccessDesc, location.type)
SAME_PLACE(AccessRights, device, CUmemAccessDesc, location.id)
SAME_PLACE(AccessRights, flags, CUmemAccessDesc, flags)
