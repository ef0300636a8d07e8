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

// How a port is addressed. It may change whenever its link comes up.
struct Link {
  bool routed = false;  // Packets are addressed by GID.
  std::uint16_t lid = 0;
  int gid_index = 0;
  Gid gid{};
  int mtu = 0;
};

// One port. It stays open for ever.
struct Card {
  std::string name;
  std::string model;
  std::string place;  // See topology.h.
  Context* context = nullptr;
  void* domain = nullptr;
  std::uint8_t port = 0;
  bool ethernet = false;
  std::uint8_t reads_out = 0;  // How many reads may be under way on one connection.
  std::uint8_t reads_in = 0;
  bool atomics = false;
  std::size_t largest_region = SIZE_MAX;
  double rate = 0;  // Gbit/s.
  // These two are as of the inventory.
  bool active = true;  // It made a connection to itself.
  Link link;
};

// As it is now. Throws std::runtime_error if the link is down or has no address.
Link current_link(const Card& card);

struct Inventory {
  // Hosts pair their cards by position. So a port whose link is down is here too, or the later ones would
  // move up and be paired with cards on other rails. It is used once its link is up.
  std::vector<Card> cards;
  bool listed = false;  // Whether the machine has any, usable or not.
  std::vector<std::string> problems;
  std::vector<std::string> left_out;  // Cards that could work, each with the reason.

  bool has_active_card() const;
  std::string summary() const;
};

// Keeps at most kMostCards, in order. `gpus` are places (see topology.h). `named` keeps slow cards too.
void choose_cards(Inventory& found, std::span<const std::string> gpus, bool named);

// Opens the cards at the first call. A child that is forked afterwards has none.
const Inventory& inventory();
inline const std::vector<Card>& cards() { return inventory().cards; }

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
