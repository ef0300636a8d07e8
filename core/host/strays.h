// Finds and kills the descendants of procs that have ended. A descendant can leave its proc's group and
// session and drop its environment, and once orphaned it is just another child of the agent. So each carries
// a mark that names its proc: the soft RLIMIT_LOCKS, which fork and exec pass on, and Linux does not enforce.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>

namespace viceroy::host {

// Marks this process, and all that it starts from now on, as that proc's.
void mark_as(pid_t proc);
// For an agent that a proc has started, which would otherwise pass that proc's mark on to its children.
void drop_mark();

// Kills this process's children that bear the mark of a proc that has ended. Their own children then become
// this process's, so call it again when one has been reaped.
void kill_strays(const std::function<bool(pid_t)>& is_live_proc);
// Kills and reaps all descendants except a job's processes, unless that takes longer than `limit`.
void end_descendants(std::chrono::milliseconds limit);

}  // namespace viceroy::host
