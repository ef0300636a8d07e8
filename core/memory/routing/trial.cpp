#include "memory/routing/trial.h"

#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <cstring>
#include <thread>

#include "gpu/device.h"
#include "memory/routing/endpoint.h"
#include "net/socket.h"
#include "verbs/cards.h"

namespace viceroy::memory {
namespace {

using namespace std::chrono_literals;
using Status = Completion::Status;

constexpr std::size_t kBytes = 2 << 20;
constexpr Key kOnHost = 0, kOnGpu = 1;
constexpr Version kVersion = 2;

std::vector<std::uint32_t> pattern() {
  std::vector<std::uint32_t> words(kBytes / 4);
  for (std::uint32_t index = 0; std::uint32_t& word : words) word = ++index * 0x9E3779B1U;
  return words;
}

void copy(int device, void* to, const void* from) {
  Processors processors;
  processors[device].copy(static_cast<std::byte*>(to), static_cast<const std::byte*>(from), kBytes);
  processors.wait();
}

void clear(Span span) { copy(span.device, span.data, std::vector<std::byte>(kBytes).data()); }

Completion read(Reader& reader, const std::string& owner, Key key, Span into) {
  reader.post({.owner = owner, .version = kVersion, .key = key, .into = into});
  for (;;) {  // The process that started the trial bounds its time.
    if (const auto done = reader.poll(Clock::time_point::max()); !done.empty()) return done[0];
  }
}

void require_pattern(const Completion& completion, Span span) {
  if (completion.status != Status::kOk) throw std::runtime_error("a read failed: " + completion.cause);
  std::vector<std::uint32_t> arrived(kBytes / 4);
  copy(span.device, arrived.data(), span.data);
  if (arrived != pattern()) throw std::runtime_error("a read gave wrong bytes");
}

Options only(const char* transport, const char* host) {
  return Options{.host = host, .streams = 1, .on_fallback = [](PathFallback, const std::string&) {}}.force(
      transport);
}

// Serves the pattern until the reader hangs up, and frees it once the reader has unmapped it.
[[noreturn]] void export_pattern(int device, const Fd& reader) try {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  gpu::Resource memory = gpu::allocate(device, kBytes);
  copy(device, memory.get(), pattern().data());
  Endpoint owner(only("shared", ""));
  owner.expose(kOnGpu, {static_cast<std::byte*>(memory.get()), kBytes, device});
  owner.publish(0, 1, kVersion);
  char unused = 0;
  std::ignore = ::write(reader.get(), owner.address().data(), owner.address().size());
  std::ignore = ::read(reader.get(), &unused, 1);
  for (const auto region = owner.retract(kOnGpu); region.use_count() > 1;) std::this_thread::sleep_for(1ms);
  memory.reset();
  ::_exit(0);
} catch (const std::exception&) {
  ::_exit(1);
}

void try_gpu_ipc(int device, const std::function<void()>& on_ready) {
  auto [to_owner, to_reader] = net::socket_pair();
  const pid_t owner = ::fork();
  if (owner < 0) throw_errno("fork");
  if (owner == 0) {
    to_owner.reset();
    export_pattern(device, to_reader);
  }
  to_reader.reset();
  Endpoint endpoint(only("shared", ""));
  std::vector targets{endpoint.allocate(0, kBytes, device)};
  clear(targets[0]);
  int count = 0;
  gpu::check(gpu::vendor().device_count(&count), "count its devices");
  try {
    if (count > 1) clear(targets.emplace_back(endpoint.allocate(1, kBytes, (device + 1) % count)));
  } catch (const std::runtime_error&) {
    targets.resize(1);  // The next GPU is full, or another process has it to itself.
  }
  std::string address(256, '\0');
  address.resize(std::max<ssize_t>(::read(to_owner.get(), address.data(), address.size()), 0));
  if (address.empty()) throw std::runtime_error("a second process could not use the GPU");

  on_ready();
  const auto reader = endpoint.reader();
  std::vector<Completion> reads;
  reads.reserve(targets.size());
  for (const Span& target : targets) reads.push_back(read(*reader, address, kOnGpu, target));
  to_owner.reset();
  int status = 0;
  while (::waitpid(owner, &status, WNOHANG) == 0) reader->poll(Clock::now() + 1ms);
  if (WIFSIGNALED(status))
    throw std::runtime_error(std::string("its exporter crashed (") + ::strsignal(WTERMSIG(status)) + ")");
  for (std::size_t index = 0; index < targets.size(); ++index) require_pattern(reads[index], targets[index]);
}

// Each card reads from itself, on the host and then on the GPU.
void try_cards(int device, const std::function<void()>& on_ready) {
  if (device == kHost) on_ready();
  if (!verbs::inventory().has_active_card()) return;
  Endpoint endpoint(only("verbs", "127.0.0.1"));
  const auto reader = endpoint.reader();
  const auto prepare = [&](Key key, int where) {
    copy(where, endpoint.allocate(key, kBytes, where).data, pattern().data());
    const Span target = endpoint.allocate(key + 2, kBytes, where);
    clear(target);
    return target;
  };
  const Span on_host = prepare(kOnHost, kHost);
  endpoint.publish(0, 1, kVersion);
  const Completion by_host = read(*reader, endpoint.address(), kOnHost, on_host);
  // Not every card can reach itself, and a failed connection already falls back to TCP.
  if (by_host.status != Status::kOk) return;
  require_pattern(by_host, on_host);
  if (device == kHost) return;
  const Span on_gpu = prepare(kOnGpu, device);
  on_ready();
  require_pattern(read(*reader, endpoint.address(), kOnGpu, on_gpu), on_gpu);
}

}  // namespace

void try_fast_path(FastPath path, int device, const std::function<void()>& on_ready) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core{};
  ::setrlimit(RLIMIT_CORE, &no_core);
  if (path == FastPath::kGpuIpc) return try_gpu_ipc(device, on_ready);
  try_cards(path == FastPath::kVerbs ? kHost : device, on_ready);
}

}  // namespace viceroy::memory
