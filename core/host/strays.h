// What procs start. A process can leave its proc's group and session and drop its environment, and once its
// parent has gone it is a child of the agent like any other. So it bears a mark that says whose it is: the
// soft value of RLIMIT_LOCKS, which fork and exec pass on, and which Linux does not enforce.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>

namespace viceroy::host {

// Marks this process, and all that it starts from now on, as that proc's.
void mark_as(pid_t proc);
// An agent may itself have been started by a proc, whose mark would mean nothing to it.
void drop_mark();

// Kills this process's children that bear the mark of a proc that has ended. Their own children then become
// this process's, so call it again when one has been reaped.
void kill_strays(const std::function<bool(pid_t)>& is_live_proc);
// Kills and reaps all descendants but those that were set free, unless that takes longer than `limit`.
void end_descendants(std::chrono::milliseconds limit);

}  // namespace viceroy::host
