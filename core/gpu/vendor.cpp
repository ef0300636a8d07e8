#include "gpu/vendor.h"

#include <cstdlib>

#include "base/library.h"
#include "gpu/cuda.h"
#include "gpu/hip.h"

namespace viceroy::gpu {
namespace {

Vendor load() {
  const std::string name = platform();
  if (name == "rocm") return hip::load();
  if (name == "cuda") return cuda::load();
  const char* chosen = std::getenv("GPU_PLATFORM");
  throw std::runtime_error(chosen && *chosen ? "GPU_PLATFORM is none" : "this machine has no GPU driver");
}

}  // namespace

std::string platform() {
  if (const char* chosen = std::getenv("GPU_PLATFORM"); chosen && *chosen) {
    const std::string name = chosen;
    if (name == "rocm" || name == "cuda" || name == "none") return name;
    throw std::invalid_argument("GPU_PLATFORM must be rocm, cuda or none, not '" + name + "'");
  }
  if (Library::loaded("libamdhip64")) return "rocm";
  if (Library::loaded("libcudart") || Library::loaded("libcuda")) return "cuda";
  // NVIDIA's files come first, because a CPU with integrated graphics has AMD's driver too. /dev/dxg is the
  // GPU under WSL.
  std::error_code ignored;
  if (std::filesystem::exists("/dev/nvidiactl", ignored) || std::filesystem::exists("/dev/dxg", ignored))
    return "cuda";
  return std::filesystem::exists("/dev/kfd", ignored) ? "rocm" : "none";
}

const Vendor& vendor() {
  static const Vendor& loaded = *new Vendor(load());  // Threads may use it until the process is gone.
  return loaded;
}

void check(Status status, const char* what) {
  if (status == 0) return;
  throw std::runtime_error(std::string(vendor().name) + " could not " + what + ": " +
                           vendor().describe(status));
}

}  // namespace viceroy::gpu
