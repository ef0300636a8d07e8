// Fills the vendor table from the HIP runtime and hipRTC.
#include "gpu/hip.h"

#include <cstdlib>
#include <cstring>

#include "gpu/compiler.h"

namespace viceroy::gpu::hip {
namespace {

struct Api {
  VICEROY_HIP_CALLS(VICEROY_DECLARE_CALL)
  VICEROY_HIP_OPTIONAL_CALLS(VICEROY_DECLARE_CALL)
  VICEROY_HIP_7_CALLS(VICEROY_DECLARE_CALL)
  VICEROY_HSA_CALLS(VICEROY_DECLARE_CALL)
  int version = 0;
} api;

// HIP keeps a thread's error until it is fetched, and torch would blame its next kernel for ours.
template <auto kCall, class... Arguments>
Status call(Arguments... arguments) {
  if (!(api.*kCall)) return kNotSupported;
  const Status status = (api.*kCall)(arguments...);
  if (status != 0) api.hipGetLastError();
  return status;
}

// Beside the runtime that torch has loaded, then wherever ROCm is installed.
std::vector<std::filesystem::path> folders() {
  std::vector<std::filesystem::path> found;
  if (const auto runtime = Library::loaded("libamdhip64")) found.push_back(runtime->parent_path());
  found.emplace_back();
  const char* root = std::getenv("ROCM_PATH");
  found.push_back(std::filesystem::path(root && *root ? root : "/opt/rocm") / "lib");
  return found;
}

std::string architecture(int device) {
  Properties properties{};
  check(call<&Api::hipGetDevicePropertiesR0600>(&properties, device), "query the device");
  return {properties.architecture, ::strnlen(properties.architecture, sizeof properties.architecture)};
}

Status save_choice(void** choice) {
  int device = 0;
  const Status status = call<&Api::hipGetDevice>(&device);
  *choice = reinterpret_cast<void*>(std::intptr_t{device});
  return status;
}

Status restore_choice(void* choice) {
  return call<&Api::hipSetDevice>(static_cast<int>(reinterpret_cast<std::intptr_t>(choice)));
}

// From ROCm 6.4 to 7.2 this call follows a null pointer for ordinary memory, and takes no reference for a
// segment. Which release of 7 first has both repairs is not known.
Status segment_at(void** segment, void* pointer) {
  if (api.version < 8 * kMajor) return kNotSupported;
  return call<&Api::hipMemRetainAllocationHandle>(segment, pointer);
}

// It takes the descriptor's value in place of an address.
Status segment_import(void** segment, int fd) {
  void* handle = reinterpret_cast<void*>(std::intptr_t{fd});
  return call<&Api::hipMemImportFromShareableHandle>(segment, handle, kHandleIsDescriptor);
}

// HSA's call comes first, since it says where in the file the range starts.
Status export_dmabuf(int* fd, std::uint64_t* offset, void* at, std::size_t size) {
  if (api.hsa_amd_portable_export_dmabuf)
    return api.hsa_amd_portable_export_dmabuf(at, size, fd, offset) == 0 ? 0 : kNotSupported;
  // From a whole allocation, the offset is the same whether the file holds the range or all around it.
  void* base = nullptr;
  if (const Status status = call<&Api::hipMemGetAddressRange>(&base, &size, at)) return status;
  *offset = static_cast<char*>(at) - static_cast<char*>(base);
  return call<&Api::hipMemGetHandleForAddressRange>(fd, base, size, kRangeAsDmaBuf, std::uint64_t{0});
}

CompilerCalls load_compiler() {
  const Library library("libhiprtc", {".so.7", ".so.6", ".so"}, folders());
  CompilerCalls calls;
  VICEROY_HIPRTC_CALLS(VICEROY_BIND_COMPILER_CALL)
  return calls;
}

}  // namespace

std::string compile(const char* source, const std::string& architecture) {
  static const CompilerCalls compiler = load_compiler();
  return compiler.run(source, {"--offload-arch=" + architecture, "-O3", "-ffp-contract=off"});
}

Vendor load() {
  const Library library("libamdhip64", {".so.7", ".so.6", ".so"}, folders());
  VICEROY_HIP_CALLS(VICEROY_BIND_CALL)
  VICEROY_HIP_OPTIONAL_CALLS(VICEROY_FIND_CALL)
  VICEROY_HIP_7_CALLS(VICEROY_FIND_CALL)
  if (Library::loaded("libhsa-runtime64"))
    Library("libhsa-runtime64", {})
        .find("hsa_amd_portable_export_dmabuf", api.hsa_amd_portable_export_dmabuf);
  // With no device, releases differ in what `hipInit` answers. They agree on the count's answer.
  const Status started = call<&Api::hipInit>(0U);
  int count = 0;
  const Status counted = call<&Api::hipGetDeviceCount>(&count);
  if (counted == kNoDevice || (counted == 0 && count == 0))
    throw std::runtime_error("HIP finds no device (" + library.path().string() + ")");
  if (const Status status = started != 0 ? started : counted)
    throw std::runtime_error(std::string("cannot start HIP: ") + api.hipGetErrorString(status));
  call<&Api::hipRuntimeGetVersion>(&api.version);

  return {
      .platform = "rocm",
      .name = "HIP",
      .library = library.path(),
      .version = std::to_string(api.version / kMajor) + "." + std::to_string(api.version % kMajor / kMinor),
      .describe = api.hipGetErrorString,
      .device_count = call<&Api::hipGetDeviceCount>,
      .device_name = call<&Api::hipDeviceGetName>,
      .device_bus = call<&Api::hipDeviceGetPCIBusId>,
      .device_memory = call<&Api::hipDeviceTotalMem>,
      .device_of = [](int* device,
                      void* at) { return call<&Api::hipPointerGetAttribute>(device, kPointerDevice, at); },
      .use_device = call<&Api::hipSetDevice>,
      .save_choice = save_choice,
      .restore_choice = restore_choice,
      .allocate = call<&Api::hipMalloc>,
      .free = call<&Api::hipFree>,
      .allocate_pinned = call<&Api::hipHostMalloc>,
      .free_pinned = call<&Api::hipHostFree>,
      .pin = call<&Api::hipHostRegister>,
      .unpin = call<&Api::hipHostUnregister>,
      .allocation_of = call<&Api::hipMemGetAddressRange>,
      .copy = [](void* to, const void* from, std::size_t size,
                 void* stream) { return call<&Api::hipMemcpyAsync>(to, from, size, kCopyEitherWay, stream); },
      .fill = call<&Api::hipMemsetD8Async>,
      .ipc_export = call<&Api::hipIpcGetMemHandle>,
      .ipc_open = call<&Api::hipIpcOpenMemHandle>,
      .ipc_close = call<&Api::hipIpcCloseMemHandle>,
      .segment_at = segment_at,
      .segment_release = call<&Api::hipMemRelease>,
      .segment_export = call<&Api::hipMemExportToShareableHandle>,
      .segment_import = segment_import,
      .reserve = call<&Api::hipMemAddressReserve>,
      .unreserve = call<&Api::hipMemAddressFree>,
      .map = call<&Api::hipMemMap>,
      .unmap = call<&Api::hipMemUnmap>,
      .allow = call<&Api::hipMemSetAccess>,
      .export_dmabuf = export_dmabuf,
      .stream_create = call<&Api::hipStreamCreateWithPriority>,
      .stream_destroy = call<&Api::hipStreamDestroy>,
      .stream_synchronize = call<&Api::hipStreamSynchronize>,
      .stream_query = call<&Api::hipStreamQuery>,
      .stream_wait = call<&Api::hipStreamWaitEvent>,
      .stream_call = call<&Api::hipLaunchHostFunc>,
      .event_create = call<&Api::hipEventCreateWithFlags>,
      .event_destroy = call<&Api::hipEventDestroy>,
      .event_record = call<&Api::hipEventRecord>,
      .architecture = architecture,
      .compile = compile,
      .module_load = call<&Api::hipModuleLoadData>,
      .module_kernel = call<&Api::hipModuleGetFunction>,
      .launch = call<&Api::hipModuleLaunchKernel>,
  };
}

}  // namespace viceroy::gpu::hip
