#include "verbs/cards.h"

#include <pthread.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <map>
#include <mutex>

#include "base/error.h"
#include "base/fast_paths.h"
#include "gpu/device.h"
#include "verbs/queues.h"
#include "verbs/settings.h"

namespace viceroy::verbs {
namespace {

constexpr const char* kClass = "/sys/class/infiniband/";

std::string line_in(const std::string& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

std::string port_folder(const Card& card) {
  return kClass + card.name + "/ports/" + std::to_string(card.port);
}
std::string label(const Card& card) { return card.name + " port " + std::to_string(card.port) + ": "; }

// All zero if the port has none at that index.
Gid gid_at(const Card& card, int index) {
  Gid gid{};
  return api().ibv_query_gid(card.context, card.port, index, &gid) == 0 ? gid : Gid{};
}

int choose_gid(const Card& card, int count) {
  if (settings().gid_index || !card.ethernet) return settings().gid_index.value_or(0);
  const auto type_at = [&](int index) {
    return line_in(port_folder(card) + "/gid_attrs/types/" + std::to_string(index));
  };
  // The table is slow to read, and seldom changes.
  if (const Link& known = card.link; known.gid.raw != Gid{}.raw &&
                                     gid_at(card, known.gid_index).raw == known.gid.raw &&
                                     type_at(known.gid_index) == "RoCE v2") {
    return known.gid_index;
  }
  std::vector<GidEntry> table(count);
  for (int index = 0; index < count; ++index) {
    table[index].gid = gid_at(card, index);
    if (table[index].gid.raw != Gid{}.raw) table[index].type = type_at(index);
  }
  if (const auto index = best_gid(table)) return *index;
  throw std::runtime_error("it has no GID; give its network interface an IP address");
}

// Throws if the port can never be used.
void open_port(Card card, Inventory& found) {
  PortAttributes port{};
  check(api().ibv_query_port(card.context, card.port, &port), "cannot query it");
  if (port.max_msg_sz < kMostBytes)
    throw std::runtime_error("its messages hold only " + std::to_string(port.max_msg_sz) + " bytes");
  card.ethernet = port.link_layer == kLinkEthernet;
  std::ifstream(port_folder(card) + "/rate") >> card.rate;
  const auto succeeds = [&](const auto& attempt) {
    try {
      attempt();
      return true;
    } catch (const std::runtime_error& error) {
      found.problems.push_back(label(card) + error.what());
      return false;
    }
  };
  card.active = succeeds([&] { card.link = current_link(card); });
  if (card.active) {
    // Some cards are listed and then refuse reliable connections.
    const Completions completions(card);
    Connection connection(card, completions);
    card.active = succeeds([&] { connection.connect_to_itself(); });
  }
  found.cards.push_back(card);
}

void open_device(void* device, const std::string& name, Inventory& found) {
  std::error_code missing;
  const std::string folder = kClass + name;
  Card card{.name = name,
            .model = line_in(folder + "/device/device") + " " + line_in(folder + "/board_id"),
            .place = place_of(std::filesystem::canonical(folder + "/device", missing).filename()),
            .context = api().ibv_open_device(device)};
  if (!card.context) throw_errno("cannot open it");
  DeviceAttributes limits{};
  check(api().ibv_query_device(card.context, &limits), "cannot query it");
  card.domain = api().ibv_alloc_pd(card.context);
  if (!card.domain) throw_errno("cannot make a protection domain");
  card.reads_out = static_cast<std::uint8_t>(std::clamp(limits.max_qp_init_rd_atom, 1, 16));
  card.reads_in = static_cast<std::uint8_t>(std::clamp(limits.max_qp_rd_atom, 1, 16));
  card.atomics = limits.atomic_cap != 0;
  card.largest_region =
      std::min(limits.max_mr_size > 0 ? limits.max_mr_size : SIZE_MAX, settings().largest_region);
  while (card.port++ < limits.phys_port_cnt) {
    try {
      if (settings().allows(name, card.port)) open_port(card, found);
    } catch (const std::runtime_error& error) {
      found.problems.push_back(label(card) + error.what());
    }
  }
}

Inventory take_inventory() {
  Inventory found;
  std::error_code missing;
  found.listed = !std::filesystem::is_empty(kClass, missing) && !missing;
  // Sorted by name, so that identical machines number their cards alike.
  std::map<std::string, void*> devices;
  try {
    if (const std::string reason = why_off(FastPath::kVerbs); !reason.empty())
      throw std::runtime_error(reason);
    if (!settings().disabled_by.empty()) throw std::runtime_error(settings().disabled_by + " is set");
    int count = 0;
    void** list = api().ibv_get_device_list(&count);
    if (!list) throw_errno("libibverbs cannot list the cards");
    for (int index = 0; index < count; ++index) devices[api().ibv_get_device_name(list[index])] = list[index];
    for (const auto& [name, device] : devices) {
      try {
        if (settings().allows(name, 0)) open_device(device, name, found);
      } catch (const std::runtime_error& error) {
        found.problems.push_back(name + ": " + error.what());
      }
    }
    api().ibv_free_device_list(list);
  } catch (const std::runtime_error& error) {
    if (found.listed) found.problems.emplace_back(error.what());
  }
  found.listed |= !devices.empty();
  if (found.listed && found.cards.empty() && found.problems.empty()) {
    found.problems.emplace_back(
        devices.empty() ? "libibverbs has no driver for the cards, or cannot reach /dev/infiniband"
                        : "VICEROY_RDMA_CARDS or NCCL_IB_HCA names none of the cards");
  }
  if (!found.cards.empty()) choose_cards(found, places_of_gpus(), !settings().cards.empty());
  return found;
}

// The ports of one card differ at most in their PCI function.
bool on_one_board(const Card& one, const Card& other) {
  const auto slot = [](const Card& card) { return card.place.substr(0, card.place.rfind('.')); };
  return one.name == other.name || (!one.place.empty() && slot(one) == slot(other));
}

Api load() {
  const Library library("libibverbs", {".so.1"});
  Api api;
  VICEROY_VERBS_CALLS(VICEROY_BIND_CALL)
  VICEROY_VERBS_OPTIONAL_CALLS(VICEROY_FIND_CALL)
  return api;
}

}  // namespace

const Api& api() {
  static const Api loaded = load();
  return loaded;
}

Link current_link(const Card& card) {
  PortAttributes port{};
  check(api().ibv_query_port(card.context, card.port, &port), "cannot query it");
  if (port.state != kPortActive) throw std::runtime_error("its link is down");
  Link link{.routed = card.ethernet || (port.flags & kPortNeedsRouteHeader) != 0,
            .lid = port.lid,
            .gid_index = choose_gid(card, port.gid_tbl_len),
            .mtu = port.active_mtu};
  link.gid = gid_at(card, link.gid_index);
  if (link.gid.raw == Gid{}.raw) throw std::runtime_error("it has no GID " + std::to_string(link.gid_index));
  return link;
}

bool Inventory::has_active_card() const { return std::ranges::any_of(cards, &Card::active); }

std::string Inventory::summary() const {
  std::string text;
  for (const std::string& problem : problems) text.append(text.empty() ? "" : "; ").append(problem);
  return listed ? text : "this machine has no RDMA card";
}

void choose_cards(Inventory& found, std::span<const std::string> gpus, bool named) {
  std::vector<Card>& cards = found.cards;
  const auto leave_out = [&](const char* reason, const auto& applies) {
    std::erase_if(cards, [&](const Card& card) {
      if (!applies(card)) return false;
      found.left_out.push_back(label(card) + reason);
      return true;
    });
  };
  if (cards.empty()) return;
  // A port whose link is down reports a made-up rate. So that this host chooses as its healthy peers do, the
  // port is given the rate of the working cards of its model.
  std::vector<Card> active;
  std::ranges::copy_if(cards, std::back_inserter(active), &Card::active);
  for (Card& card : cards) {
    if (card.active || active.empty()) continue;
    card.rate = 0;
    for (const Card& other : active)
      card.rate = std::max(card.rate, other.model == card.model ? other.rate : 0);
  }
  // Keep only Ethernet or only InfiniBand, whichever is faster in total. The other kind usually leads to
  // storage or to the outside, or manages the switches between GPUs.
  double ethernet_lead = 0;
  for (const Card& card : active.empty() ? cards : active)
    ethernet_lead += card.ethernet ? card.rate : -card.rate;
  const bool ethernet =
      ethernet_lead > 0 || std::ranges::all_of(active.empty() ? cards : active, &Card::ethernet);
  leave_out("it is on the smaller of two networks",
            [&](const Card& card) { return card.ethernet != ethernet; });
  const double fastest = std::ranges::max(cards, {}, &Card::rate).rate;
  leave_out("it is much slower than the others",
            [&](const Card& card) { return !named && fastest > 0 && card.rate <= fastest / 2; });
  const auto merit = [&](const Card& card) {
    std::ptrdiff_t most = 0;
    for (const std::string& gpu : gpus) most = std::max(most, shared_parts(gpu, card.place));
    // A dead port beside a working one was probably never cabled.
    const bool spare =
        std::ranges::any_of(active, [&](const Card& other) { return on_one_board(card, other); });
    return std::pair(most, card.active ? 2 : spare ? 0 : 1);
  };
  while (cards.size() > kMostCards) {
    const Card last = *std::ranges::min_element(cards.rbegin(), cards.rend(), {}, merit);
    leave_out("eight others are at least as near to a GPU",
              [&](const Card& card) { return card.name == last.name && card.port == last.port; });
  }
}

const Inventory& inventory() {
  // Threads may use it until the process is gone.
  static const Inventory* taken = [] {
    const auto* made = new Inventory(take_inventory());
    if (made->cards.empty()) return made;
    // A card goes on using the parent's pages after a fork, so a child that used the same queues would
    // corrupt them.
    static const auto* const inherited = new Inventory{
        .listed = true, .problems = {"this process was forked from one that had opened the cards"}};
    ::pthread_atfork(nullptr, nullptr, [] { taken = inherited; });
    return made;
  }();
  return *taken;
}

std::optional<int> best_gid(std::span<const GidEntry> table) {
  const auto merit = [](const GidEntry& entry) {
    const auto& raw = entry.gid.raw;
    const auto zero = [&](int from, int to) {
      return std::all_of(raw.begin() + from, raw.begin() + to, [](std::uint8_t byte) { return byte == 0; });
    };
    if (zero(8, 16)) return 0;
    const bool ipv4 = zero(0, 10) && raw[10] == 0xFF && raw[11] == 0xFF;
    const bool link_local = ipv4 ? raw[12] == 169 && raw[13] == 254 : raw[0] == 0xFE && raw[1] == 0x80;
    return (entry.type == "RoCE v2" ? 4 : 0) + (link_local ? 1 : ipv4 ? 3 : 2);
  };
  const auto best = std::ranges::max_element(table, {}, merit);
  if (best == table.end() || merit(*best) == 0) return {};
  return static_cast<int>(best - table.begin());
}

CardSet nearest(CardSet among, const std::string& place, std::span<const std::string> places) {
  CardSet chosen = 0;
  std::ptrdiff_t most = -1;
  for (std::size_t index = 0; index < places.size(); ++index) {
    if ((among >> index & 1) == 0) continue;
    const auto shared = shared_parts(place, places[index]);
    if (shared > most) chosen = 0;
    if (shared >= most) chosen |= 1U << index;
    most = std::max(most, shared);
  }
  return chosen;
}

CardSet nearest(CardSet among, int device) {
  if (device < 0 || std::has_single_bit(among)) return among;
  static std::mutex mutex;
  static std::map<std::pair<CardSet, int>, CardSet> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find({among, device}); found != known.end()) return found->second;
  std::vector<std::string> places;
  for (const Card& card : cards()) places.push_back(card.place);
  return known[{among, device}] = nearest(among, place_of(gpu::pci_address(device)), places);
}

}  // namespace viceroy::verbs
