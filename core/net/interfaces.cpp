#include "net/interfaces.h"

#include <arpa/inet.h>
#include <ifaddrs.h>

#include <array>
#include <memory>

#include "base/error.h"

namespace viceroy::net {

std::vector<std::pair<std::string, std::string>> interface_addresses() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) throw_errno("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  std::vector<std::pair<std::string, std::string>> found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* each = first; each; each = each->ifa_next) {
      if (!each->ifa_addr || each->ifa_addr->sa_family != family) continue;
      const void* address = &reinterpret_cast<const sockaddr_in*>(each->ifa_addr)->sin_addr;
      if (family == AF_INET6) {
        const in6_addr* long_one = &reinterpret_cast<const sockaddr_in6*>(each->ifa_addr)->sin6_addr;
        if (IN6_IS_ADDR_LINKLOCAL(long_one)) continue;
        address = long_one;
      }
      std::array<char, INET6_ADDRSTRLEN> text{};
      found.emplace_back(each->ifa_name, ::inet_ntop(family, address, text.data(), text.size()));
    }
  }
  return found;
}

}  // namespace viceroy::net
