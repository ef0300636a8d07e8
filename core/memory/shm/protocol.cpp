#include "memory/shm/protocol.h"

#include <algorithm>
#include <cstring>

#include "base/fast_paths.h"
#include "base/site_settings.h"
#include "gpu/device.h"

namespace viceroy::memory::shm {
namespace {

// A one-byte message with room for three descriptors.
struct Envelope {
  char byte = 0;
  iovec part{&byte, 1};
  alignas(cmsghdr) char control[CMSG_SPACE(3 * sizeof(int))]{};
  msghdr message{.msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
};

}  // namespace

SocketAddress::SocketAddress(const std::string& address) {
  const std::size_t length = std::min(address.size(), sizeof name.sun_path - 1);
  name.sun_family = AF_UNIX;
  std::copy_n(address.data(), length, name.sun_path + 1);
  size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
}

std::uint64_t gpu_identity(int device) { return std::hash<std::string>()(gpu::pci_address(device)); }

std::string why_no_gpu_ipc(bool across_gpus) {
  static constexpr SiteSetting kNoPeerAccess{"VICEROY_GPU_P2P_DISABLE", "NCCL_P2P_DISABLE"};
  static const bool no_peer_access = kNoPeerAccess.text() == "1";
  if (across_gpus && no_peer_access) return std::string(kNoPeerAccess.name()) + " is set";
  return why_off(FastPath::kGpuIpc);
}

bool has_hung_up(const Fd& socket, Clock::time_point deadline) {
  pollfd watched{socket.get(), POLLRDHUP, 0};
  while (::poll(&watched, 1, milliseconds_until(deadline)) <= 0) {
    if (Clock::now() >= deadline) return false;
  }
  return true;
}

Fd make_socket() {
  return Fd::checked(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "socket");
}

std::optional<pid_t> own_user(const Fd& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return {};
  return peer.uid == ::geteuid() ? std::optional(peer.pid) : std::nullopt;
}

bool send_greeting(const Fd& socket, const Fd& arena, const Fd& notifier, const Fd& control_block) {
  Envelope envelope;
  const int fds[] = {arena.get(), notifier.get(), control_block.get()};
  cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  header->cmsg_len = CMSG_LEN(sizeof fds);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(header), fds, sizeof fds);
  return ::sendmsg(socket.get(), &envelope.message, MSG_NOSIGNAL) == 1;
}

std::optional<Greeting> receive_greeting(const Fd& socket) {
  Envelope envelope;
  if (::recvmsg(socket.get(), &envelope.message, MSG_CMSG_CLOEXEC) != 1) return {};
  const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  if (!header || header->cmsg_type != SCM_RIGHTS) return {};
  int fds[] = {-1, -1, -1};
  std::memcpy(fds, CMSG_DATA(header), std::min(sizeof fds, header->cmsg_len - CMSG_LEN(0)));
  Greeting greeting{Fd(fds[0]), Fd(fds[1]), Fd(fds[2])};
  if (!greeting.control_block) return {};
  return greeting;
}

}  // namespace viceroy::memory::shm
