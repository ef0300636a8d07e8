#include "net/socket.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstring>

#include "base/random.h"

namespace viceroy::net {
namespace {

struct Endpoint {
  sockaddr_storage storage{};
  socklen_t size = 0;

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
};

constexpr std::size_t kScheme = std::string_view("tcp://").size();

std::vector<Endpoint> resolve_tcp(const std::string& address) {
  const std::size_t colon = address.rfind(':');
  std::string host = address.substr(kScheme, colon - kScheme);
  const std::string port = address.substr(colon + 1);
  if (colon <= kScheme || port.empty() || port.size() > 5 ||
      port.find_first_not_of("0123456789") != std::string::npos || std::stoi(port) > 65535) {
    throw std::invalid_argument("'" + address + "' is not an address of the form tcp://host:port");
  }
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), port.c_str(), &hints, &found); error != 0) {
    errno = EHOSTUNREACH;
    throw_errno("cannot look up " + host + " (" + gai_strerror(error) + ")");
  }
  std::vector<Endpoint> endpoints;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    std::memcpy(&endpoints.emplace_back(Endpoint{.size = entry->ai_addrlen}).storage, entry->ai_addr,
                entry->ai_addrlen);
  }
  freeaddrinfo(found);
  return endpoints;
}

Endpoint resolve(const std::string& address) {
  if (address.starts_with("tcp://")) return resolve_tcp(address).at(0);
  Endpoint endpoint;
  auto& local = reinterpret_cast<sockaddr_un&>(endpoint.storage);
  if (!address.starts_with("ipc://") || address.size() == kScheme) {
    throw std::invalid_argument("'" + address +
                                "' is not an address of the form tcp://host:port or ipc://path");
  }
  const std::string path = address.substr(kScheme);
  if (path.size() >= sizeof local.sun_path) throw std::invalid_argument("'" + address + "' is too long");
  local.sun_family = AF_UNIX;
  path.copy(local.sun_path, path.size());
  if (path[0] == '@') local.sun_path[0] = '\0';
  endpoint.size = offsetof(sockaddr_un, sun_path) + path.size();
  return endpoint;
}

std::pair<std::string, std::string> host_and_port(const Endpoint& endpoint) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(endpoint.get(), endpoint.size, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), port.data()};
}

Endpoint bound_to(int socket) {
  Endpoint bound{.size = sizeof bound.storage};
  getsockname(socket, reinterpret_cast<sockaddr*>(&bound.storage), &bound.size);
  return bound;
}

Fd open_socket(const Endpoint& endpoint) {
  return Fd::checked(socket(endpoint.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                     "socket");
}

struct alignas(cmsghdr) Control {
  std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

}  // namespace

std::string unique_address() { return "ipc://@viceroy-" + std::to_string(random_id()); }

Fd listen_socket(const std::string& address) {
  const Endpoint endpoint = resolve(address);
  Fd fd = open_socket(endpoint);
  const int yes = 1;
  setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  // The kernel lowers the backlog to its own limit. SOMAXCONN is only 128 before glibc 2.31.
  if (bind(fd.get(), endpoint.get(), endpoint.size) != 0 || listen(fd.get(), INT_MAX) != 0) {
    throw_errno("cannot listen on " + address);
  }
  return fd;
}

Fd connect_socket(const std::string& address) {
  const Endpoint endpoint = resolve(address);
  Fd fd = open_socket(endpoint);
  if (connect(fd.get(), endpoint.get(), endpoint.size) != 0 && errno != EINPROGRESS)
    throw_errno("cannot connect to " + address);
  if (!is_local(fd.get())) {
    send_without_delay(fd.get());
  } else if (!same_user(fd.get())) {
    errno = EACCES;
    throw_errno("another user listens on " + address);
  }
  return fd;
}

std::pair<Fd, Fd> socket_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) throw_errno("socketpair");
  return {Fd(ends[0]), Fd(ends[1])};
}

std::vector<std::string> look_up(const std::string& address) {
  if (!address.starts_with("tcp://")) return {address};
  std::vector<std::string> addresses;
  for (const Endpoint& endpoint : resolve_tcp(address)) {
    const auto [host, port] = host_and_port(endpoint);
    addresses.push_back(std::string("tcp://").append(host).append(":").append(port));
  }
  return addresses;
}

std::string local_host_toward(const std::string& address) {
  if (!address.starts_with("tcp://"))
    throw std::invalid_argument("'" + address + "' is not a tcp:// address");
  for (const Endpoint& endpoint : resolve_tcp(address)) {
    const Fd probe(socket(endpoint.storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (connect(probe.get(), endpoint.get(), endpoint.size) == 0)
      return host_and_port(bound_to(probe.get())).first;
  }
  throw_errno("no route to " + address);
}

std::string with_bound_port(const std::string& address, int socket) {
  if (!address.starts_with("tcp://") || !address.ends_with(":0")) return address;
  return address.substr(0, address.size() - 1) + host_and_port(bound_to(socket)).second;
}

bool is_local(int socket) {
  int family = AF_UNIX;
  socklen_t size = sizeof family;
  getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &family, &size);
  return family == AF_UNIX;
}

void send_without_delay(int socket) {
  const int yes = 1;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
}

bool same_user(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

ssize_t send_bytes(int socket, std::span<const std::string_view> parts, int attached, int flags) {
  std::array<iovec, 4> vectors{};
  VICEROY_CHECK(parts.size() <= vectors.size());
  for (std::size_t i = 0; i < parts.size(); ++i) {
    vectors[i] = {const_cast<char*>(parts[i].data()), parts[i].size()};
  }
  msghdr message{.msg_iov = vectors.data(), .msg_iovlen = parts.size()};
  Control control;
  if (attached >= 0) {
    message.msg_control = &control;
    message.msg_controllen = sizeof control;
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    *header = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(header), &attached, sizeof attached);
  }
  return TEMP_FAILURE_RETRY(sendmsg(socket, &message, flags | MSG_NOSIGNAL));
}

ssize_t receive_bytes(int socket, std::span<char> into, Fd& attached, int flags) {
  iovec vector{into.data(), into.size()};
  Control control;
  // The length leaves out the padding, where the kernel would fit a second descriptor.
  msghdr message{
      .msg_iov = &vector, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = CMSG_LEN(sizeof(int))};
  const ssize_t count = TEMP_FAILURE_RETRY(recvmsg(socket, &message, flags | MSG_CMSG_CLOEXEC));
  if (count <= 0) return count;
  const cmsghdr* header = CMSG_FIRSTHDR(&message);
  if (header != nullptr && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == CMSG_LEN(sizeof(int))) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
    attached.reset(fd);
  }
  if ((message.msg_flags & MSG_CTRUNC) != 0) {
    errno = EMFILE;
    return -1;
  }
  return count;
}

}  // namespace viceroy::net
