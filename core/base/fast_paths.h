// The optional paths that depend on a driver. A process turns off those that failed their trial on its host.
#pragma once

#include <cstdint>
#include <string>

namespace viceroy {

enum class FastPath : std::uint8_t { kGpuIpc, kGpuDirect, kVerbs };

// For the whole process. Call it before the path's first use: what is already open stays in use.
void turn_off(FastPath path, std::string reason);
// Empty while the path is on.
std::string why_off(FastPath path);

}  // namespace viceroy
