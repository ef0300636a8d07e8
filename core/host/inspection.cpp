#include "host/inspection.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>

namespace viceroy::host {
namespace {

std::string read_start(const Fd& file, std::size_t most) {
  std::string text(most, '\0');
  text.resize(std::max<ssize_t>(pread(file.get(), text.data(), text.size(), 0), 0));
  return text;
}

}  // namespace

void Inspections::open(const Inspect& command, std::vector<ProbeTarget> targets, Done done) {
  const std::uint64_t id = ++last_;
  Inspection& inspection = open_[id] = {.done = std::move(done)};
  for (ProbeTarget& target : targets) {
    if (target.link && !command.question.empty()) {
      inspection.waiting[target.id] = std::move(target);
    } else {
      inspection.rows.push_back(std::move(target.row));
    }
  }
  if (inspection.waiting.empty()) return close(id);
  ask({id, command.question});
  loop_.after(std::chrono::milliseconds(command.patience_ms), [this, id] { close(id); });
  if (command.signal == 0) return;
  loop_.after(std::chrono::milliseconds(command.patience_ms / 3),
              [this, id, signal = command.signal] { ask({id, {}, signal}); });
}

void Inspections::ask(const Probe& probe) {
  const auto found = open_.find(probe.inspection);
  if (found == open_.end()) return;
  const std::string body = wire::encode(Answer{0, wire::encode(probe)});
  for (const auto& [id, target] : found->second.waiting) {
    // Questions must not pile up for a proc that reads nothing.
    if (target.link->queued() == 0)
      target.link->send({wire::encode(Envelope{.from = agent_, .to = {{id}}}), body});
  }
}

void Inspections::on_reply(const ProcId& from, const ProbeReply& probe_reply) {
  const auto found = open_.find(probe_reply.inspection);
  if (found == open_.end()) return;
  Inspection& inspection = found->second;
  const auto target = inspection.waiting.extract(from);
  if (target.empty()) return;
  inspection.rows.emplace_back(std::move(target.mapped().row)).push_back(probe_reply.text);
  if (inspection.waiting.empty()) close(probe_reply.inspection);
}

void Inspections::on_proc_ended(const ProcId& ended) {
  for (auto next = open_.begin(); next != open_.end();) on_reply(ended, {next++->first, {}});
}

void Inspections::close(std::uint64_t id) {
  const auto closed = open_.extract(id);
  if (closed.empty()) return;
  Inspection& inspection = closed.mapped();
  for (auto& [proc, target] : inspection.waiting) inspection.rows.push_back(std::move(target.row));
  inspection.done(std::move(inspection.rows));
}

std::string process_status(int pid) {
  return read_start(Fd(::open(("/proc/" + std::to_string(pid) + "/stat").c_str(), O_RDONLY | O_CLOEXEC)),
                    1024);
}

// The handler reads the interpreter's frames with no lock, and may crash on one that has just been freed. So
// it runs in a child that shares this process's memory, and a crash ends only that child.
std::string output_of_handler(int signal) {
  const Fd file(memfd_create("viceroy-stacks", MFD_CLOEXEC));
  if (!file) return {};
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  const pid_t child = vfork();  // NOLINT(bugprone-unsafe-functions)
  if (child == 0) {
    dup2(file.get(), STDERR_FILENO);
    for (const int fatal : {SIGSEGV, SIGBUS, SIGABRT}) {
      std::signal(fatal, _exit);
      sigdelset(&all, fatal);
    }
    sigdelset(&all, signal);
    sigprocmask(SIG_SETMASK, &all, nullptr);
    kill(getpid(), signal);
    _exit(0);
  }
  if (child > 0) waitpid(child, nullptr, 0);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return read_start(file, std::size_t{256} << 10);
}

}  // namespace viceroy::host
