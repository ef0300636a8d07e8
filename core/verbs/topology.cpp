#include "verbs/topology.h"

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "base/site_settings.h"

namespace viceroy::verbs {
namespace {

std::string attribute(std::string_view tag, const std::string& name) {
  const std::size_t found = tag.find(name + "=\"");
  if (found == std::string_view::npos) return "";
  tag.remove_prefix(found + name.size() + 2);
  std::string value(tag.substr(0, tag.find('"')));
  for (char& letter : value) letter = static_cast<char>(std::tolower(letter));
  return value;
}

std::map<std::string, std::string> read_topology_file() {
  const std::string named = SiteSetting{nullptr, "NCCL_TOPO_FILE"}.text();
  std::ostringstream text;
  text << std::ifstream(named.empty() ? "/var/run/nvidia-topologyd/virtualTopology.xml" : named).rdbuf();
  return places_in_topology(text.str());
}

}  // namespace

std::map<std::string, std::string> places_in_topology(std::string_view xml) {
  std::map<std::string, std::string> places;
  std::vector<std::string> open;  // The place of each element that encloses this point.
  for (std::size_t start = xml.find('<'); start != std::string_view::npos; start = xml.find('<', start + 1)) {
    const std::string_view tag = xml.substr(start + 1, xml.find('>', start) - start - 1);
    if (tag.starts_with("cpu")) {
      open.push_back("numa" + attribute(tag, "numaid") + "/root");
    } else if (tag.starts_with("pci ") && !open.empty()) {
      const std::string address = attribute(tag, "busid");
      open.push_back(places[address] = open.back() + "/" + address);
    } else if (open.empty() || !(tag.starts_with("/cpu") || tag.starts_with("/pci"))) {
      continue;
    }
    if (tag.starts_with('/') || tag.ends_with('/')) open.pop_back();
  }
  return places;
}

// Only the path from the last PCI root on counts. A hypervisor's bus may lie above that, and says nothing
// about distance.
std::string place_in_sysfs(const std::string& folder, int numa_node) {
  const std::size_t root = folder.rfind("/pci");
  return root == std::string::npos ? "" : "numa" + std::to_string(numa_node) + folder.substr(root);
}

std::string place_of(const std::string& pci_address) {
  static const auto& given = *new auto(read_topology_file());  // Threads may use it until the process ends.
  if (const auto found = given.find(pci_address); found != given.end()) return found->second;
  std::error_code missing;
  const auto folder = std::filesystem::canonical("/sys/bus/pci/devices/" + pci_address, missing);
  if (missing || pci_address.empty()) return "";
  int numa_node = -1;
  std::ifstream(folder / "numa_node") >> numa_node;
  return place_in_sysfs(folder, numa_node);
}

std::vector<std::string> places_of_gpus() {
  std::vector<std::string> places;
  for (const char* driver : {"/sys/bus/pci/drivers/amdgpu", "/sys/bus/pci/drivers/nvidia"}) {
    std::error_code missing;
    for (const auto& entry : std::filesystem::directory_iterator(driver, missing)) {
      const std::string name = entry.path().filename();
      if (name.find(':') != std::string::npos) places.push_back(place_of(name));
    }
  }
  return places;
}

std::ptrdiff_t shared_parts(const std::string& place, const std::string& other) {
  return std::count(place.begin(), std::ranges::mismatch(place, other).in1, '/');
}

Distance distance(const std::string& place, const std::string& other) {
  const std::ptrdiff_t shared = shared_parts(place, other);
  return shared >= 3 ? Distance::kSwitch : shared >= 1 ? Distance::kNumaNode : Distance::kHost;
}

}  // namespace viceroy::verbs
