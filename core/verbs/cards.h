// This machine's RDMA cards.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "verbs/api.h"

namespace viceroy::verbs {

inline constexpr std::size_t kMostCards = 8;
using CardSet = std::uint32_t;  // A bit for each index in `cards()`.

// One active port. It stays open for ever.
struct Card {
  std::string name;
  std::string place;  // Its folder under /sys/devices, which shows the way to it through PCI bridges.
  Context* context = nullptr;
  void* domain = nullptr;
  std::uint8_t port = 0;
  bool ethernet = false;
  bool routed = false;  // Packets are addressed by GID.
  std::uint16_t lid = 0;
  int gid_index = 0;
  Gid gid{};
  int mtu = 0;
  std::uint8_t reads_out = 0;  // How many reads may be under way on one connection.
  std::uint8_t reads_in = 0;
  bool atomics = false;
};

struct Survey {
  std::vector<Card> cards;  // Those that have made a connection.
  bool listed = false;      // Whether the machine has any, usable or not.
  std::vector<std::string> problems;

  std::string summary() const;
};

// Opens the cards at the first call. VICEROY_RDMA_CARDS lists the names of those to use, and
// VICEROY_RDMA_GID overrides the choice of GID. A child that is forked afterwards has none.
const Survey& survey();
inline const std::vector<Card>& cards() { return survey().cards; }

// Those of `among` that share the most bridges with the GPU; for the host, all.
CardSet nearest(CardSet among, int device);
CardSet nearest(CardSet among, const std::string& place, std::span<const std::string> places);

struct GidEntry {
  Gid gid;
  std::string type;  // As sysfs has it.
};
// For Ethernet: RoCE v2 over IPv4, else over routable IPv6, else whatever the port has.
std::optional<int> best_gid(std::span<const GidEntry> table);

}  // namespace viceroy::verbs
