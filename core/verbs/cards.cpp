#include "verbs/cards.h"

#include <pthread.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <map>
#include <mutex>

#include "base/error.h"
#include "gpu/device.h"
#include "verbs/queues.h"
#include "verbs/settings.h"

namespace viceroy::verbs {
namespace {

constexpr const char* kClass = "/sys/class/infiniband/";

std::string resolved(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::canonical(path, ignored);
}

std::ptrdiff_t shared_bridges(const std::string& place, const std::string& other) {
  return std::count(place.begin(), std::ranges::mismatch(place, other).in1, '/');
}

// From sysfs, so that no GPU's runtime is started for it.
std::vector<std::string> places_of_gpus() {
  std::vector<std::string> places;
  for (const char* driver : {"/sys/bus/pci/drivers/amdgpu", "/sys/bus/pci/drivers/nvidia"}) {
    std::error_code missing;
    for (const auto& entry : std::filesystem::directory_iterator(driver, missing)) {
      if (entry.path().filename().string().find(':') != std::string::npos)
        places.push_back(resolved(entry.path()));
    }
  }
  return places;
}

void choose_gid(Card& card, int count) {
  std::vector<GidEntry> table(card.ethernet ? count : 0);
  for (int index = 0; auto& [gid, type] : table) {
    api().ibv_query_gid(card.context, card.port, index, &gid);
    std::ifstream file(kClass + card.name + "/ports/" + std::to_string(card.port) + "/gid_attrs/types/" +
                       std::to_string(index++));
    std::getline(file, type);
  }
  std::optional<int> index = card.ethernet ? best_gid(table) : 0;
  if (const auto chosen = number_in("VICEROY_RDMA_GID", "NCCL_IB_GID_INDEX", 255)) index = chosen;
  if (!index) throw std::runtime_error("it has no GID; give its network interface an IP address");
  card.gid_index = *index;
  if (api().ibv_query_gid(card.context, card.port, *index, &card.gid) != 0 || card.gid.raw == Gid{}.raw)
    throw std::runtime_error("it has no GID " + std::to_string(*index));
}

void open_port(Card& card) {
  PortAttributes port{};
  check(api().ibv_query_port(card.context, card.port, &port), "cannot query it");
  if (port.state != kPortActive) throw std::runtime_error("its link is down");
  if (port.max_msg_sz < kMostBytes)
    throw std::runtime_error("its messages hold only " + std::to_string(port.max_msg_sz) + " bytes");
  card.ethernet = port.link_layer == kLinkEthernet;
  card.routed = card.ethernet || (port.flags & kPortNeedsRouteHeader) != 0;
  card.lid = port.lid;
  card.mtu = port.active_mtu;
  std::ifstream(kClass + card.name + "/ports/" + std::to_string(card.port) + "/rate") >> card.rate;
  card.traffic_class = number_in("VICEROY_RDMA_TC", "NCCL_IB_TC", 255).value_or(0);
  card.service_level = number_in("VICEROY_RDMA_SL", "NCCL_IB_SL", 15).value_or(0);
  card.partition = number_in("VICEROY_RDMA_PKEY", "NCCL_IB_PKEY", 0xFFFF).value_or(0);
  choose_gid(card, port.gid_tbl_len);
  // Some cards are listed and then refuse reliable connections.
  const Completions completions(card);
  Connection connection(card, completions);
  connection.connect(connection.address());
}

void open_device(void* device, const std::string& name, Inventory& found) {
  Card card{
      .name = name, .place = resolved(kClass + name + "/device"), .context = api().ibv_open_device(device)};
  if (!card.context) throw_errno("cannot open it");
  DeviceAttributes limits{};
  check(api().ibv_query_device(card.context, &limits), "cannot query it");
  card.domain = api().ibv_alloc_pd(card.context);
  if (!card.domain) throw_errno("cannot make a protection domain");
  card.reads_out = static_cast<std::uint8_t>(std::clamp(limits.max_qp_init_rd_atom, 1, 16));
  card.reads_in = static_cast<std::uint8_t>(std::clamp(limits.max_qp_rd_atom, 1, 16));
  card.atomics = limits.atomic_cap != 0;
  while (card.port++ < limits.phys_port_cnt) {
    if (!is_wanted(name, card.port)) continue;
    try {
      open_port(card);
      found.cards.push_back(card);
    } catch (const std::runtime_error& error) {
      found.problems.push_back(name + " port " + std::to_string(card.port) + ": " + error.what());
    }
  }
}

Inventory take_inventory() {
  Inventory found;
  std::error_code missing;
  found.listed = !std::filesystem::is_empty(kClass, missing) && !missing;
  std::map<std::string, void*> devices;  // By name, so that like machines number their cards alike.
  try {
    int count = 0;
    void** list = api().ibv_get_device_list(&count);
    if (!list) throw_errno("libibverbs cannot list the cards");
    for (int index = 0; index < count; ++index) devices[api().ibv_get_device_name(list[index])] = list[index];
    for (const auto& [name, device] : devices) {
      try {
        if (is_wanted(name, 0)) open_device(device, name, found);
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
  choose_cards(found, places_of_gpus(), cards_are_named());
  return found;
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
      found.left_out.push_back(card.name + " port " + std::to_string(card.port) + ": " + reason);
      return true;
    });
  };
  if (cards.empty()) return;
  // The other kind leads to storage or to the outside, or manages the switches between GPUs.
  double ethernet_lead = 0;
  for (const Card& card : cards) ethernet_lead += card.ethernet ? card.rate : -card.rate;
  const bool ethernet = ethernet_lead > 0 || std::ranges::all_of(cards, &Card::ethernet);
  leave_out("it is on the smaller of two networks",
            [&](const Card& card) { return card.ethernet != ethernet; });
  const double fastest = std::ranges::max(cards, {}, &Card::rate).rate;
  leave_out("it is much slower than the others",
            [&](const Card& card) { return !named && fastest > 0 && card.rate <= fastest / 2; });
  const auto merit = [&](const Card& card) {
    std::ptrdiff_t most = 0;
    for (const std::string& gpu : gpus) most = std::max(most, shared_bridges(gpu, card.place));
    return most;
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
    // A card keeps to the pages of the process that opened it, and a child's queues would share them.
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
    const auto shared = shared_bridges(place, places[index]);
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
  return known[{among, device}] =
             nearest(among, resolved("/sys/bus/pci/devices/" + gpu::pci_address(device)), places);
}

}  // namespace viceroy::verbs
