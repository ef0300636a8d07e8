// What the two sides of the paths within a host agree on.
//
// A reader connects to the owner's socket and is sent the arena, a notifier and a control block of its own.
// It keeps the socket to learn of the owner's end, and to ask for what it cannot do by itself. Nothing has a
// name in the file system, so nothing can be left behind.
//
// The owner exports GPU memory when a reader asks with kLocate, whose operand is an id of the reader's choice
// and whose `expected` is the `gpu_identity` of the reader's device. The owner keeps that memory allocated
// until the reader sends kUnmapped with the same id, or closes the socket.
#pragma once

#include <sys/socket.h>
#include <sys/un.h>

#include "gpu/vendor.h"
#include "memory/registry.h"
#include "memory/route.h"

namespace viceroy::memory::shm {

struct ControlBlock {
  // Odd while the reader may be touching regions whose versions it has seen. An export ends only when each
  // reader that was in such a pass has left it, or has gone.
  std::atomic<std::uint64_t> passes;
  alignas(4096) std::byte bounce_buffers[kBounceBuffers][kBounceBufferBytes];
};

inline constexpr std::size_t kRequestWindow = 64;

// Replies come in the order of their requests. The reply to kLocate brings an IPC handle of the region's
// allocation, or else, as an attached descriptor, the segment at the request's offset.
struct Reply {
  std::uint64_t serial = 0;  // Zero is news that GPU memory was withdrawn, and should be unmapped.
  std::uint64_t value = 0;   // For a segment, its size.
  std::uint64_t lead = 0;    // How much of the allocation or segment lies before the request's offset.
  Completion::Status status{};
  bool has_handle = false;
  std::array<std::uint8_t, 6> unused{};
  gpu::IpcHandle handle{};
};

struct SocketAddress {
  explicit SocketAddress(const std::string& address);
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&name); }
  sockaddr_un name{};
  socklen_t size;
};

struct Greeting {
  Fd arena;
  Fd notifier;
  Fd control_block;
};

// The same in all processes, whichever number each gives that GPU.
std::uint64_t gpu_identity(int device);
// Why this process shares no GPU memory, or with `across_gpus` none between two GPUs. Empty if it does.
std::string why_no_gpu_ipc(bool across_gpus);

Fd make_socket();
// Waits until the deadline for the peer to hang up.
bool has_hung_up(const Fd& socket, Clock::time_point deadline = {});
// The peer's pid, if it is this user's process.
std::optional<pid_t> own_user(const Fd& socket);
bool send_greeting(const Fd& socket, const Fd& arena, const Fd& notifier, const Fd& control_block);
std::optional<Greeting> receive_greeting(const Fd& socket);

class SharedRoute : public Route {
 public:
  // Whether that owner is on this host, and alive.
  virtual bool reaches(const std::string& listener) = 0;
};

std::unique_ptr<Listener> make_listener(Registry& registry);
std::unique_ptr<SharedRoute> make_route(const Options& options);

}  // namespace viceroy::memory::shm
