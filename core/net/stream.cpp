#include "net/stream.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "net/socket.h"

namespace viceroy::net {
namespace {

msghdr message_of(std::span<const iovec> parts) {
  return {.msg_iov = const_cast<iovec*>(parts.data()), .msg_iovlen = parts.size()};
}

std::size_t count_of(ssize_t result) {
  if (result < 0 && errno != EAGAIN) throw Broken(std::generic_category().message(errno));
  return result < 0 ? 0 : result;
}

}  // namespace

Stream::Stream(Fd socket) : socket_(std::move(socket)) {
  const auto set = [this](int level, int option, int value) {
    setsockopt(fd(), level, option, &value, sizeof value);
  };
  send_without_delay(fd());
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, 30'000);
}

std::size_t Stream::send(std::span<const iovec> parts, bool more) {
  std::size_t size = 0;
  for (const iovec& part : parts) size += part.iov_len;
  const msghdr message = message_of(parts);
  const std::size_t count =
      size == 0 ? 0 : count_of(sendmsg(fd(), &message, MSG_NOSIGNAL | (more ? MSG_MORE : 0)));
  blocked_ = count < size;
  return count;
}

std::size_t Stream::receive(std::span<const iovec> parts) {
  msghdr message = message_of(parts);
  const ssize_t result = recvmsg(fd(), &message, 0);
  if (result == 0) throw Broken("closed by the peer");
  return count_of(result);
}

std::chrono::microseconds Stream::round_trip() const {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(fd(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return std::chrono::microseconds(std::min(info.tcpi_min_rtt, info.tcpi_rtt));
}

void advance(std::span<iovec>& parts, std::size_t count) {
  for (; !parts.empty() && count >= parts[0].iov_len; parts = parts.subspan(1)) count -= parts[0].iov_len;
  if (count > 0) parts[0] = {static_cast<char*>(parts[0].iov_base) + count, parts[0].iov_len - count};
}

}  // namespace viceroy::net
