#include "net/interfaces.h"

#include <arpa/inet.h>
#include <ifaddrs.h>

#include <array>
#include <fstream>
#include <memory>
#include <sstream>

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

std::string choose_address(const std::vector<std::pair<std::string, std::string>>& addresses,
                           std::string_view filter, const std::string& routed) {
  const bool excludes = filter.starts_with('^');
  filter.remove_prefix(excludes ? 1 : 0);
  const bool whole = filter.starts_with('=');
  filter.remove_prefix(whole ? 1 : 0);
  std::string chosen;
  for (const auto& [name, address] : addresses) {
    bool named = false;
    std::istringstream patterns{std::string(filter)};
    for (std::string pattern; std::getline(patterns, pattern, ',');)
      named |= !pattern.empty() && (whole ? name == pattern : name.starts_with(pattern));
    if (address == routed && (named != excludes || name == "lo")) return routed;
    if (chosen.empty() && named != excludes && name != "lo") chosen = address;
  }
  return chosen.empty() || routed.starts_with("127.") ? routed : chosen;
}

unsigned link_megabits(const std::string& address) {
  for (const auto& [name, own] : interface_addresses()) {
    int megabits = 0;
    // A second address may have a label, as in eth0:1.
    if (own == address &&
        std::ifstream("/sys/class/net/" + name.substr(0, name.find(':')) + "/speed") >> megabits)
      return megabits > 0 ? megabits : 0;
  }
  return 0;
}

}  // namespace viceroy::net
