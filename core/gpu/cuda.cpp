// Fills the vendor table from the CUDA driver and NVRTC.
#include "gpu/cuda.h"

#include <map>
#include <mutex>

#include "gpu/compiler.h"

namespace viceroy::gpu::cuda {
namespace {

struct {
  VICEROY_CUDA_CALLS(VICEROY_DECLARE_CALL)
  VICEROY_CUDA_OPTIONAL_CALLS(VICEROY_DECLARE_CALL)
} api;

const char* describe(Status status) {
  const char* text = nullptr;
  return api.cuGetErrorString(status, &text) == 0 ? text : "unknown error";
}

int device_at(int ordinal) {
  int device = -1;
  api.cuDeviceGet(&device, ordinal);
  return device;
}

// The primary context is the one torch uses. It is kept until the process ends.
Status use_device(int ordinal) {
  static std::mutex mutex;
  static std::map<int, void*> contexts;
  const std::lock_guard lock(mutex);
  void*& context = contexts[ordinal];
  if (!context) {
    if (const Status status = api.cuDevicePrimaryCtxRetain(&context, device_at(ordinal))) return status;
  }
  return api.cuCtxSetCurrent(context);
}

std::string architecture(int ordinal) {
  int major = 0, minor = 0;
  check(api.cuDeviceGetAttribute(&major, kCapabilityMajor, device_at(ordinal)), "query the device");
  check(api.cuDeviceGetAttribute(&minor, kCapabilityMinor, device_at(ordinal)), "query the device");
  return "sm_" + std::to_string(major) + std::to_string(minor);
}

// Prefers the copy that torch has loaded, then the one that its wheels keep near the CUDA runtime.
CompilerCalls load_compiler() {
  std::vector<std::filesystem::path> folders;
  if (const auto runtime = Library::loaded("libcudart"))
    folders = {runtime->parent_path(), runtime->parent_path() / "../../cuda_nvrtc/lib"};
  folders.insert(folders.end(), {"", "/usr/local/cuda/lib64"});
  const Library library("libnvrtc", {".so.13", ".so.12", ".so"}, folders);
  CompilerCalls calls;
  VICEROY_NVRTC_CALLS(VICEROY_BIND_COMPILER_CALL)
  return calls;
}

std::string compile(const char* source, const std::string& architecture) {
  static const CompilerCalls compiler = load_compiler();
  return compiler.run(source, {"--gpu-architecture=" + architecture, "--fmad=false"});
}

}  // namespace

Vendor load() {
  const Library library("libcuda", {".so.1"});
  VICEROY_CUDA_CALLS(VICEROY_BIND_CALL)
#define VICEROY_FIND(result, name, ...) \
  if (!library.find(#name, api.name)) api.name = [](__VA_ARGS__) { return kNotSupported; };
  VICEROY_CUDA_OPTIONAL_CALLS(VICEROY_FIND)
#undef VICEROY_FIND
  if (const Status status = api.cuInit(0))
    throw std::runtime_error(std::string("cannot start the CUDA driver: ") + describe(status));
  int version = 0;
  api.cuDriverGetVersion(&version);

  return {
      .platform = "cuda",
      .name = "CUDA",
      .library = library.path(),
      .version = std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10),
      .describe = describe,
      .device_count = api.cuDeviceGetCount,
      .device_name = [](char* name, int size,
                        int at) { return api.cuDeviceGetName(name, size, device_at(at)); },
      .device_bus = [](char* bus, int size,
                       int at) { return api.cuDeviceGetPCIBusId(bus, size, device_at(at)); },
      .device_memory = [](std::size_t* bytes,
                          int at) { return api.cuDeviceTotalMem_v2(bytes, device_at(at)); },
      .device_of = [](int* device,
                      void* at) { return api.cuPointerGetAttribute(device, kPointerDevice, at); },
      .use_device = use_device,
      .save_choice = api.cuCtxGetCurrent,
      .restore_choice = api.cuCtxSetCurrent,
      .allocate = api.cuMemAlloc_v2,
      .free = api.cuMemFree_v2,
      .allocate_pinned = api.cuMemHostAlloc,
      .free_pinned = api.cuMemFreeHost,
      .pin = api.cuMemHostRegister_v2,
      .unpin = api.cuMemHostUnregister,
      .allocation_of = api.cuMemGetAddressRange_v2,
      .copy = api.cuMemcpyAsync,
      .fill = api.cuMemsetD8Async,
      .ipc_export = api.cuIpcGetMemHandle,
      .ipc_open = api.cuIpcOpenMemHandle_v2,
      .ipc_close = api.cuIpcCloseMemHandle,
      .segment_at = api.cuMemRetainAllocationHandle,
      .segment_release = api.cuMemRelease,
      .segment_export = api.cuMemExportToShareableHandle,
      .segment_import =
          [](void** segment, int fd) {
            return api.cuMemImportFromShareableHandle(segment, reinterpret_cast<void*>(std::intptr_t{fd}),
                                                      kHandleIsDescriptor);
          },
      .reserve = api.cuMemAddressReserve,
      .unreserve = api.cuMemAddressFree,
      .map = api.cuMemMap,
      .unmap = api.cuMemUnmap,
      .allow = api.cuMemSetAccess,
      .export_dmabuf =
          [](int* fd, std::uint64_t* offset, void* at, std::size_t size) {
            *offset = 0;
            return api.cuMemGetHandleForAddressRange(fd, at, size, kRangeAsDmaBuf, 0);
          },
      .stream_create = api.cuStreamCreateWithPriority,
      .stream_destroy = api.cuStreamDestroy_v2,
      .stream_synchronize = api.cuStreamSynchronize,
      .stream_query = api.cuStreamQuery,
      .stream_wait = api.cuStreamWaitEvent,
      .stream_call = api.cuLaunchHostFunc,
      .event_create = api.cuEventCreate,
      .event_destroy = api.cuEventDestroy_v2,
      .event_record = api.cuEventRecord,
      .architecture = architecture,
      .compile = compile,
      .module_load = api.cuModuleLoadData,
      .module_kernel = api.cuModuleGetFunction,
      .launch = api.cuLaunchKernel,
  };
}

}  // namespace viceroy::gpu::cuda
