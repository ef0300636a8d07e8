#include "host/agent_monitor.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <filesystem>

#include "host/process.h"
#include "host/strays.h"
#include "net/socket.h"

namespace viceroy::host {
namespace {

using namespace std::chrono_literals;

// An agent that dies this young counts against the restarts, and one that lives longer clears the count.
constexpr auto kShortLife = 2s;
constexpr int kMaxRestarts = 10;
// Peers learn that the old agent has died only from the new one, so the pause before a restart stays short.
constexpr auto kFirstPause = 10ms;
constexpr auto kLongestPause = 1s;

// Whatever the starter had left inheritable would otherwise stay open in the agent and in every proc.
void close_strays() {
  std::vector<int> open;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored))
    open.push_back(std::stoi(entry.path().filename()));
  for (const int fd : open) {
    if (fd > kInheritedFd) close(fd);
  }
}

class AgentMonitor {
 public:
  AgentMonitor(AgentOptions options, Fd listener)
      : options_(std::move(options)), listener_(std::move(listener)) {}

  bool run() {
    for (int restarts = 0;; ++restarts) {
      const auto born = net::Clock::now();
      fork_agent();
      while (agent_ != 0) wait(1h);
      if (WIFEXITED(status_)) break;
      if (net::Clock::now() - born >= kShortLife) restarts = 0;
      if (options_.client || leaving_ || restarts == kMaxRestarts) break;
      std::fprintf(stderr, "viceroy: the host agent at %s %s; starting another\n", options_.address.c_str(),
                   describe_exit(status_).text.c_str());
      const auto due = net::Clock::now() +
                       std::min<net::Clock::duration>(kFirstPause * ((1 << restarts) - 1), kLongestPause);
      while (!leaving_ && net::Clock::now() < due) wait(due - net::Clock::now());
      if (leaving_) break;
    }
    listener_.reset();
    end_descendants(5s);
    return WIFEXITED(status_) && WEXITSTATUS(status_) == 0;
  }

 private:
  void fork_agent() {
    const pid_t monitor = getpid();
    agent_ = fork();
    if (agent_ < 0) throw_errno("cannot start the host agent");
    if (agent_ == 0) {
      options_.starter = monitor;
      _exit(run_agent(std::move(options_), std::move(listener_)) ? 0 : 1);
    }
    if (!options_.client) return;
    // The client sees the agent's death only if no other process holds this socket open.
    close(kInheritedFd);
    listener_.reset();
  }

  void wait(net::Clock::duration limit) {
    const sigset_t signals = agent_signals();
    const timespec timeout{limit / 1s, (limit % 1s).count()};
    const bool orphaned = getppid() != options_.starter && !leaving_;
    const int signal = orphaned ? SIGHUP : sigtimedwait(&signals, nullptr, &timeout);
    if (signal > 0 && signal != SIGCHLD) {
      leaving_ = true;
      if (agent_ != 0) kill(agent_, signal == kDrain || (orphaned && options_.client) ? kDrain : SIGHUP);
      if (agent_ != 0) kill(agent_, SIGCONT);
    }
    reap();
  }

  // A dead agent's procs become this process's children, and so in turn does all that they started.
  void reap() {
    for (;;) {
      siginfo_t child{};
      if (waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) != 0 || child.si_pid == 0) break;
      kill(-child.si_pid, SIGKILL);  // Until it is reaped, no other group can have its number.
      const bool is_agent = child.si_pid == agent_;
      waitpid(child.si_pid, is_agent ? &status_ : nullptr, 0);
      if (is_agent) agent_ = 0;
    }
    kill_strays([this](pid_t pid) { return pid == agent_; });
  }

  AgentOptions options_;
  Fd listener_;
  pid_t agent_ = 0;
  int status_ = 0;
  bool leaving_ = false;
};

}  // namespace

std::pair<pid_t, Fd> start_agent_monitor(Strings command, AgentOptions options, const Fd& listener) {
  options.starter = getpid();
  auto [ours, theirs] = net::socket_pair();
  // The signals are blocked from the start, so that they stay pending. Under nohup, a SIGHUP that came while
  // Python was starting would otherwise be ignored.
  const pid_t pid =
      execute({.command = std::move(command), .env = environment()}, "agent", theirs.get(), agent_signals());
  theirs.reset();
  net::write_frame(ours.get(), wire::encode(options), listener.get());
  return {pid, std::move(ours)};
}

bool run_agent_monitor() {
  close_strays();
  raise_limits();
  fcntl(kInheritedFd, F_SETFD, FD_CLOEXEC);
  std::signal(SIGCHLD, SIG_DFL);  // If the starter ignored it, no exit status could be read.
  const sigset_t signals = agent_signals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);  // A shell script around Python may have cleared the mask.
  // The kernel also sends this when only the thread that started this process ends. So it is a harmless
  // signal, after which `wait` checks whether the parent has changed.
  prctl(PR_SET_PDEATHSIG, SIGCHLD);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  Fd listener;
  const auto options = net::read_frame(kInheritedFd, listener);
  return options && AgentMonitor(wire::decode<AgentOptions>(*options), std::move(listener)).run();
}

}  // namespace viceroy::host
