// This machine's network interfaces.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace viceroy::net {

// An interface's name with each of its addresses, those of IPv4 first. IPv6's link-local ones are left out.
std::vector<std::pair<std::string, std::string>> interface_addresses();

// The address for bulk traffic. `routed` is the one from which the job's lighthouse is reached, and `filter`
// is in the language of NCCL_SOCKET_IFNAME: prefixes between commas, after "^" to exclude them, and after "="
// for whole names. The answer is `routed` unless the filter refuses its interface and allows another. A job
// never moves onto loopback or off it.
std::string choose_address(const std::vector<std::pair<std::string, std::string>>& addresses,
                           std::string_view filter, const std::string& routed);

// Of the interface that has this address, or zero if it does not say, as loopback and many virtual ones do
// not.
unsigned link_megabits(const std::string& address);

}  // namespace viceroy::net
