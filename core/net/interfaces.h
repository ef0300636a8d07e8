// This machine's network interfaces.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace viceroy::net {

// An interface's name with each of its addresses, those of IPv4 first. IPv6's link-local ones are left out.
std::vector<std::pair<std::string, std::string>> interface_addresses();

}  // namespace viceroy::net
