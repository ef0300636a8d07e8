#include "host/strays.h"

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <charconv>
#include <csignal>
#include <filesystem>
#include <limits>
#include <optional>
#include <vector>

namespace viceroy::host {
namespace {

// A proc's mark is this value plus its pid. The value alone marks a job's processes, which outlive whoever
// started them: see src/viceroy/job/processes.py.
constexpr rlim_t kFree = rlim_t{1} << 40;

void set_mark(rlim_t mark) {
  rlimit limit{};
  if (getrlimit(RLIMIT_LOCKS, &limit) != 0) return;
  limit.rlim_cur = std::min(mark, limit.rlim_max);
  setrlimit(RLIMIT_LOCKS, &limit);
}

// The pid in that process's mark. Zero for a job's process, and nothing if it has no mark.
std::optional<pid_t> proc_of(pid_t pid) {
  rlimit limit{};
  if (prlimit(pid, RLIMIT_LOCKS, nullptr, &limit) != 0) return std::nullopt;
  if (limit.rlim_cur < kFree || limit.rlim_cur - kFree > std::numeric_limits<pid_t>::max())
    return std::nullopt;
  return static_cast<pid_t>(limit.rlim_cur - kFree);
}

// Tries waitid on each pid, because not every kernel lists a process's children in /proc. The result stays
// valid, since no other process can get a child's pid until it is reaped.
std::vector<pid_t> children_but(const std::function<bool(pid_t)>& skipped) {
  std::vector<pid_t> found;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    pid_t pid = 0;
    std::from_chars(name.data(), name.data() + name.size(), pid);
    siginfo_t ignored;
    if (pid > 0 && !skipped(pid) && waitid(P_PID, pid, &ignored, WEXITED | WNOHANG | WNOWAIT) == 0)
      found.push_back(pid);
  }
  return found;
}

// False if there was none to kill.
bool kill_children() {
  bool killed = false;
  for (const pid_t child : children_but([](pid_t) { return false; })) {
    if (proc_of(child) != 0 && kill(child, SIGKILL) == 0) killed = true;
  }
  return killed;
}

}  // namespace

void mark_as(pid_t proc) { set_mark(kFree + proc); }

void drop_mark() { set_mark(RLIM_INFINITY); }

void kill_strays(const std::function<bool(pid_t)>& is_live_proc) {
  for (const pid_t child : children_but(is_live_proc)) {
    if (const pid_t proc = proc_of(child).value_or(0); proc != 0 && !is_live_proc(proc)) kill(child, SIGKILL);
  }
}

void end_descendants(std::chrono::milliseconds limit) {
  const auto due = std::chrono::steady_clock::now() + limit;
  while (kill_children() && std::chrono::steady_clock::now() < due) {
    usleep(1000);
    while (waitpid(-1, nullptr, WNOHANG) > 0) {
    }
  }
}

}  // namespace viceroy::host
