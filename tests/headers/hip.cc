#include "gpu/hip.h"

#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>
#include <hsa/hsa_ext_amd.h>

#include "gpu/compiler.h"
#include "same.h"

using namespace viceroy::gpu;

VICEROY_HIP_CALLS(SAME_CALL)
VICEROY_HIP_OPTIONAL_CALLS(SAME_CALL)
VICEROY_HSA_CALLS(SAME_CALL)
VICEROY_HIPRTC_CALLS(SAME_COMPILER_CALL)
#if HIP_VERSION_MAJOR >= 7
VICEROY_HIP_7_CALLS(SAME_CALL)
SAME_VALUE(kRangeAsDmaBuf, hipMemRangeHandleTypeDmaBufFd)
#endif

// Where the header renames a call, we must ask the runtime for the new name.
#define QUOTED(name) #name
#define NOT_RENAMED(result, name, ...) static_assert(std::string_view(#name) == QUOTED(name));
VICEROY_HIP_CALLS(NOT_RENAMED)
VICEROY_HIP_OPTIONAL_CALLS(NOT_RENAMED)

SAME_VALUE(kStreamNonBlocking, hipStreamNonBlocking)
SAME_VALUE(kEventNoTiming, hipEventDisableTiming)
SAME_VALUE(kPinnedPortable, hipHostMallocPortable)
SAME_VALUE(kPinnedPortable, hipHostRegisterPortable)
SAME_VALUE(kIpcLazyPeerAccess, hipIpcMemLazyEnablePeerAccess)
SAME_VALUE(kHandleIsDescriptor, hipMemHandleTypePosixFileDescriptor)
SAME_VALUE(kPointerDevice, HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
SAME_VALUE(AccessRights{}.location_type, hipMemLocationTypeDevice)
SAME_VALUE(AccessRights{}.flags, hipMemAccessFlagsProtReadWrite)
SAME_VALUE(hip::kNoDevice, hipErrorNoDevice)
SAME_VALUE(kNotReady, hipErrorNotReady)
SAME_VALUE(kNotSupported, hipErrorNotSupported)
SAME_VALUE(hip::kCopyEitherWay, hipMemcpyDefault)
SAME_VALUE(HIP_VERSION / hip::kMajor, HIP_VERSION_MAJOR)
SAME_VALUE(HIP_VERSION % hip::kMajor / hip::kMinor, HIP_VERSION_MINOR)

SAME_SIZE(IpcHandle, hipIpcMemHandle_t)
SAME_SIZE(AccessRights, hipMemAccessDesc)
SAME_PLACE(AccessRights, location_type, hipMemAccessDesc, location.type)
SAME_PLACE(AccessRights, device, hipMemAccessDesc, location.id)
SAME_PLACE(AccessRights, flags, hipMemAccessDesc, flags)
SAME_SIZE(hip::Properties, hipDeviceProp_tR0600)
SAME_PLACE(hip::Properties, architecture, hipDeviceProp_tR0600, gcnArchName)
