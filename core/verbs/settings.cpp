#include "verbs/settings.h"

#include <strings.h>

#include <algorithm>
#include <sstream>
#include <stdexcept>

#include "base/site_settings.h"

namespace viceroy::verbs {
namespace {

constexpr int kAny = 1 << 20;

// NCCL has more levels than we tell apart, and numbers as their old names.
Distance gpu_direct_level() {
  constexpr SiteSetting kLevel{"VICEROY_RDMA_GPU_DIRECT_LEVEL", "NCCL_NET_GDR_LEVEL"};
  const std::string given = kLevel.text();
  const auto is_one_of = [&](std::initializer_list<const char*> names) {
    return std::ranges::any_of(names,
                               [&](const char* name) { return ::strcasecmp(name, given.c_str()) == 0; });
  };
  if (is_one_of({"LOC", "NVL", "XGMI", "NVB", "C2C", "0"})) return Distance::kNone;
  if (is_one_of({"", "PIX", "PXB", "P2C", "PXN", "1", "2"})) return Distance::kSwitch;
  if (is_one_of({"PHB", "3"})) return Distance::kNumaNode;
  if (is_one_of({"SYS"}) || given.find_first_not_of("0123456789") == std::string::npos)
    return Distance::kHost;
  throw std::runtime_error(std::string(kLevel.name()) +
                           " is not a number, or one of LOC, PIX, PXB, PHB and SYS");
}

}  // namespace

// The list has beginnings of names, or whole names after a "=". Either may have a ":PORT". A "^" inverts it.
bool Settings::allows(const std::string& card, int port) const {
  if (cards.empty()) return true;
  const bool excludes = cards.starts_with('^');
  const std::string list = cards.substr(excludes ? 1 : 0);
  const bool whole = list.starts_with('=');
  std::istringstream entries(list.substr(whole ? 1 : 0));
  for (std::string entry; std::getline(entries, entry, ',');) {
    std::istringstream parts(entry);
    std::string name;
    int only = 0;
    std::getline(parts, name, ':') >> only;
    if (name.empty() || (whole ? card != name : !card.starts_with(name))) continue;
    if (only == 0 || only == port || (port == 0 && !excludes)) return !excludes;
  }
  return excludes;
}

Settings read_settings() {
  const auto number = [](const char* ours, const char* nccls, int most) {
    return SiteSetting{ours, nccls}.number(most);
  };
  Settings read;
  if (constexpr SiteSetting kOff{"VICEROY_RDMA_DISABLE", "NCCL_IB_DISABLE"}; kOff.number(kAny) > 0)
    read.disabled_by = kOff.name();
  const std::string whole_names = SiteSetting{"VICEROY_RDMA_CARDS", nullptr}.text();
  read.cards = whole_names.empty() ? SiteSetting{nullptr, "NCCL_IB_HCA"}.text() : "=" + whole_names;
  read.gid_index = number("VICEROY_RDMA_GID", "NCCL_IB_GID_INDEX", 255);
  read.traffic_class = number("VICEROY_RDMA_TC", "NCCL_IB_TC", 255).value_or(0);
  read.service_level = number("VICEROY_RDMA_SL", "NCCL_IB_SL", 15).value_or(0);
  read.partition = number("VICEROY_RDMA_PKEY", "NCCL_IB_PKEY", 0xFFFF).value_or(0);
  // A timeout of zero tells a card to wait for ever, so it becomes the longest finite one. Sites also set
  // values that are too large for these two fields.
  if (const auto exponent = number("VICEROY_RDMA_TIMEOUT", "NCCL_IB_TIMEOUT", kAny))
    read.timeout_exponent = *exponent == 0 ? 31 : std::min(*exponent, 31);
  read.retries = std::min(number("VICEROY_RDMA_RETRIES", "NCCL_IB_RETRY_CNT", kAny).value_or(7), 7);
  read.connect_retries = number(nullptr, "NCCL_IB_MQP_RETRY_CNT", kAny).value_or(read.connect_retries);
  if (const auto pause = number(nullptr, "NCCL_IB_MQP_RETRY_SLEEP_MSEC", kAny))
    read.connect_pause = std::chrono::milliseconds(*pause);
  read.relaxed_ordering = number("VICEROY_RDMA_RELAXED_ORDERING", "NCCL_IB_PCI_RELAXED_ORDERING", kAny) != 0;
  read.gpu_direct_within = gpu_direct_level();
  read.gpu_direct_reads = number(nullptr, "NCCL_NET_GDR_READ", kAny) != 0;
  if (const auto dmabuf = number("VICEROY_RDMA_DMABUF", "NCCL_DMABUF_ENABLE", kAny))
    read.dmabuf = *dmabuf > 0;
  read.force_dmabuf = number(nullptr, "RCCL_FORCE_ENABLE_DMABUF", kAny) > 0;
  if (const auto mebibytes = number("VICEROY_RDMA_MAX_REGION_MB", nullptr, kAny))
    read.largest_region = static_cast<std::size_t>(*mebibytes) << 20;
  return read;
}

const Settings& settings() {
  static const Settings& read = *new Settings(read_settings());  // Threads may use it until the process ends.
  return read;
}

}  // namespace viceroy::verbs
