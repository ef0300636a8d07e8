// Moves known bytes over a fast path. It is meant for a throw-away process, since a faulty driver may crash
// or hang in it.
#pragma once

#include <functional>

#include "base/fast_paths.h"

namespace viceroy::memory {

// Returns if the path gave the right bytes, or was refused in a way that the transports handle by themselves.
// Otherwise it throws. It calls `on_ready` before the path's first use, so that the caller can tell a fault
// of the path from one of the set-up, such as a full GPU. It forks, so the process must have one thread and
// must not have used a GPU.
void try_fast_path(FastPath path, int device, const std::function<void()>& on_ready);

}  // namespace viceroy::memory
