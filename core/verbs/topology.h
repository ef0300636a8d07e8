// Where cards and GPUs lie on the PCI bus.
//
// A place is a path: the NUMA node, the PCI root, each bridge, and the device. It is empty if it is unknown.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace viceroy::verbs {

// The smallest part of the host that holds two devices. As a limit, kNone admits no pair.
enum class Distance : std::uint8_t { kNone, kSwitch, kNumaNode, kHost };

// A virtual machine's bus is often flat, so a site's NCCL_TOPO_FILE takes precedence over sysfs.
std::string place_of(const std::string& pci_address);
// Reads sysfs, so that no GPU's runtime is started for it.
std::vector<std::string> places_of_gpus();

std::string place_in_sysfs(const std::string& folder, int numa_node);
// By PCI address, from the text of NCCL's topology file.
std::map<std::string, std::string> places_in_topology(std::string_view xml);

// How many leading parts two places share. More is nearer.
std::ptrdiff_t shared_parts(const std::string& place, const std::string& other);
Distance distance(const std::string& place, const std::string& other);

}  // namespace viceroy::verbs
