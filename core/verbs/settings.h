// What a site has set for its RDMA cards. NCCL's variables, which RCCL reads too, are the defaults of ours.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "verbs/topology.h"

namespace viceroy::verbs {

struct Settings {
  std::string disabled_by;  // The variable that turns verbs off, if one does.
  std::string cards;        // A list in NCCL's form. Empty if the site names none.
  std::optional<int> gid_index;
  std::uint8_t traffic_class = 0;
  std::uint8_t service_level = 0;
  std::uint16_t partition = 0;  // The index of its key.
  // A card sends a packet again after 4 us * 2^timeout_exponent, so by default it gives up after 2 s. NCCL
  // waits 16 times as long, because a failure ends its job. Here it only costs a new connection.
  std::uint8_t timeout_exponent = 16;
  std::uint8_t retries = 7;
  int connect_retries = 34;                      // When the neighbour's address cannot be looked up in time.
  std::chrono::milliseconds connect_pause{100};  // It grows by this much with each.
  bool relaxed_ordering = true;
  Distance gpu_direct_within = Distance::kSwitch;
  bool gpu_direct_reads = true;  // Whether a card may read GPU memory, and not only write it.
  std::optional<bool> dmabuf;
  bool force_dmabuf = false;
  std::size_t largest_region = SIZE_MAX;

  // With port 0, whether any of that card's ports may be used.
  bool allows(const std::string& card, int port) const;
};

// Throws std::runtime_error, naming the variable, if one has a bad value.
Settings read_settings();
// As they were at the first call that succeeded.
const Settings& settings();

}  // namespace viceroy::verbs
