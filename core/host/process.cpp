#include "host/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <array>
#include <csignal>

#include "host/strays.h"
#include "net/frame.h"

namespace viceroy::host {
namespace {

std::vector<char*> pointers(Strings& strings) {
  std::vector<char*> result;
  result.reserve(strings.size() + 1);
  for (std::string& text : strings) result.push_back(text.data());
  result.push_back(nullptr);
  return result;
}

// Forks a process whose parent is the agent, which is a subreaper: so the agent reads every exit
// status itself, a pid cannot be reused while it still names a proc, and the server's death harms
// nobody. The process in between is made by vfork, which copies no page tables, and lives only to
// call fork and leave. Returns what fork would.
[[gnu::noinline]] pid_t fork_for_agent() {
  volatile pid_t forked = -1;
  const pid_t between = vfork();  // NOLINT(bugprone-unsafe-functions)
  if (between == 0) {
    const pid_t pid = fork();
    if (pid == 0) return 0;
    forked = pid;
    _exit(0);
  }
  if (between > 0) TEMP_FAILURE_RETRY(waitpid(between, nullptr, 0));
  return forked;
}

}  // namespace

pid_t execute(const Launch& launch, const std::string& role, int socket, const sigset_t& blocked) {
  Strings arguments = launch.command;
  arguments.push_back(role);
  Strings env = launch.env.value_or(Strings());
  const std::string& program = launch.program.empty() ? arguments[0] : launch.program;

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, socket, kInheritedFd);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSID);
  pid_t pid = 0;
  const int error = posix_spawnp(&pid, program.c_str(), &actions, &attributes, pointers(arguments).data(),
                                 pointers(env).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  errno = error;
  if (error != 0) throw_errno("cannot run " + program);
  return pid;
}

Cause describe_exit(int status) {
  if (WIFEXITED(status)) {
    return {.text = "ended with exit code " + std::to_string(WEXITSTATUS(status)),
            .exit_code = WEXITSTATUS(status)};
  }
  const int signal = WTERMSIG(status);
  static constexpr std::array names{"",    "HUP",  "INT",  "QUIT", "ILL",  "TRAP", "ABRT", "BUS",
                                    "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE", "ALRM", "TERM"};
  std::string text = "was killed by signal " + std::to_string(signal);
  if (signal <= SIGTERM) text += std::string(" (SIG") + names.at(signal) + ")";
  return {.text = text, .signal = signal};
}

Strings environment() {
  Strings variables;
  for (char** variable = environ; *variable != nullptr; ++variable) variables.emplace_back(*variable);
  return variables;
}

std::string hostname() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

void raise_limits() {
  rlimit limit{};
  // RDMA cards pin what they register, and SLURM gives a job the soft limit of the shell that submitted it.
  if (getrlimit(RLIMIT_MEMLOCK, &limit) == 0) {
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_MEMLOCK, &limit);
  }
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, 1 << 16));
  setrlimit(RLIMIT_NOFILE, &limit);
}

bool serve_forks(const Strings& read, const ForkHooks& hooks) {
  net::write_frame(kInheritedFd, wire::encode(std::optional(read)));
  for (Fd socket; net::read_frame(kInheritedFd, socket) && hooks.is_current(); socket.reset()) {
    hooks.before();
    const pid_t pid = fork_for_agent();
    if (pid == 0) {
      dup3(socket.get(), kInheritedFd, O_CLOEXEC);
      setpgid(0, 0);
      hooks.in_child();
      return true;
    }
    net::write_frame(kInheritedFd, wire::encode<std::int32_t>(pid));
    hooks.in_parent();
  }
  return false;
}

void decline_forks() { net::write_frame(kInheritedFd, wire::encode(std::optional<Strings>())); }

std::optional<Assignment> await_assignment() {
  Fd attached;
  const auto frame = net::read_frame(kInheritedFd, attached);
  if (!frame) return std::nullopt;
  // Until the Assignment came, the parent could still be the intermediate process, whose exit would kill this
  // one. If the agent has died already, the next read from its socket shows that.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  fcntl(kInheritedFd, F_SETFD, FD_CLOEXEC);
  std::string_view rest = *frame;
  auto assignment = wire::get<Assignment>(rest);
  if (!rest.empty()) mark_as(wire::decode<std::int32_t>(rest));  // A fork server belongs to no proc.
  for (int stream = STDOUT_FILENO; stream <= assignment.streams; ++stream) {
    if (!net::read_frame(kInheritedFd, attached)) return std::nullopt;
    if (stream <= STDERR_FILENO) dup2(attached.get(), stream);
    if (stream > STDERR_FILENO) assignment.crash_fd = fcntl(attached.get(), F_DUPFD_CLOEXEC, kInheritedFd);
  }
  return assignment;
}

}  // namespace viceroy::host
