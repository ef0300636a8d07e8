#include "verbs/cards.h"

#include <pthread.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>

#include "base/error.h"
#include "gpu/device.h"
#include "verbs/queues.h"

namespace viceroy::verbs {
namespace {

constexpr const char* kClass = "/sys/class/infiniband/";

std::string resolved(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::canonical(path, ignored);
}

bool is_wanted(const std::string& name) {
  const char* wanted = std::getenv("VICEROY_RDMA_CARDS");
  return !wanted || !*wanted || ("," + std::string(wanted) + ",").find("," + name + ",") != std::string::npos;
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
  if (const char* chosen = std::getenv("VICEROY_RDMA_GID"); chosen && *chosen) {
    std::istringstream text(chosen);
    if (!(text >> index.emplace()) || !text.eof())
      throw std::runtime_error("VICEROY_RDMA_GID is not a number");
  }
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
  choose_gid(card, port.gid_tbl_len);
  // Some cards are listed and then refuse reliable connections.
  const Completions completions(card);
  Connection connection(card, completions);
  connection.connect(connection.address());
}

void open_device(void* device, const std::string& name, Survey& found) {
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
    try {
      open_port(card);
      found.cards.push_back(card);
    } catch (const std::runtime_error& error) {
      found.problems.push_back(name + " port " + std::to_string(card.port) + ": " + error.what());
    }
  }
}

Survey take_survey() {
  Survey found;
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
        if (is_wanted(name)) open_device(device, name, found);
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
                        : "VICEROY_RDMA_CARDS names none of the cards");
  }
  // Where there is InfiniBand, Ethernet cards lead to storage or to the outside.
  if (!std::ranges::all_of(found.cards, &Card::ethernet))
    std::erase_if(found.cards, [](const Card& card) { return card.ethernet; });
  found.cards.resize(std::min(found.cards.size(), kMostCards));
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

std::string Survey::summary() const {
  std::string text;
  for (const std::string& problem : problems) text.append(text.empty() ? "" : "; ").append(problem);
  return listed ? text : "this machine has no RDMA card";
}

const Survey& survey() {
  // Threads may use it until the process is gone.
  static const Survey* taken = [] {
    const auto* made = new Survey(take_survey());
    if (made->cards.empty()) return made;
    // A card keeps to the pages of the process that opened it, and a child's queues would share them.
    static const auto* const inherited = new Survey{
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
    const auto shared = std::count(place.begin(), std::ranges::mismatch(place, places[index]).in1, '/');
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
