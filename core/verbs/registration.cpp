#include "verbs/registration.h"

#include <sys/utsname.h>
#include <unistd.h>

#include <chrono>
#include <fstream>
#include <map>
#include <sstream>
#include <system_error>
#include <thread>

#include "base/fast_paths.h"
#include "base/fd.h"
#include "gpu/device.h"

namespace viceroy::verbs {
namespace {

using namespace std::chrono_literals;

std::uint64_t number(const void* pointer) { return reinterpret_cast<std::uint64_t>(pointer); }

struct Cache {
  std::mutex mutex;
  std::multimap<const void*, std::shared_ptr<Registration>> by_start;
};

Cache& cache() {
  static Cache& only = *new Cache;  // Threads may use it until the process is gone.
  return only;
}

class Loopback {
 public:
  // Null if it does not work.
  static Loopback* get() {
    static Loopback* const only = []() -> Loopback* {
      try {
        return cards().at(0).atomics ? new Loopback : nullptr;
      } catch (const std::exception&) {
        return nullptr;
      }
    }();
    return only;
  }

  std::uint64_t run(Order order) {
    const std::lock_guard lock(mutex_);
    order.local = registration_.local(0, words_.data());
    order.size = sizeof words_[0];
    if (!connection_) {
      Connection made(cards()[0], completions_);
      made.connect_to_itself();
      connection_ = std::move(made);
    }
    connection_->post(order);
    std::vector<WorkDone> done;
    const auto deadline = std::chrono::steady_clock::now() + 10s;
    for (; done.empty() && std::chrono::steady_clock::now() < deadline; std::this_thread::yield())
      completions_.take(done);
    if (!done.empty() && done[0].status == 0) return words_[0];
    connection_.reset();
    completions_.take(done);
    throw std::runtime_error("an RDMA card failed an atomic");
  }

 private:
  Loopback() {
    if (!registration_.reaches(1)) throw std::runtime_error(registration_.refusal());
    const Order add{.opcode = Opcode::kFetchAdd, .remote = registration_.remote(0, &words_[1]), .operand = 1};
    run(add);
    // Some cards count in the other byte order.
    if (run(add) != 1 || words_[1] != 2) throw std::runtime_error("its atomics are not the processor's");
  }

  std::mutex mutex_;
  std::array<std::uint64_t, 2> words_{};
  Registration registration_{words_.data(), sizeof words_, -1, kRemoteWrite | kRemoteAtomic};
  Completions completions_{cards()[0]};
  std::optional<Connection> connection_;
};

std::string kernel_configuration() {
  utsname system{};
  ::uname(&system);
  const std::string release = system.release;
  std::ostringstream text;
  for (const std::string& path : {"/boot/config-" + release, "/lib/modules/" + release + "/config",
                                  "/lib/modules/" + release + "/build/.config"}) {
    if (const std::ifstream file(path); file && text.view().empty()) text << file.rdbuf();
  }
  return text.str();
}

const std::vector<Registration::Kind>& kinds_for_this_host() {
  static const auto& kinds = *new auto(gpu_memory_kinds(std::string_view(gpu::vendor().platform) == "rocm",
                                                        settings(), has_peer_dmabuf(kernel_configuration())));
  return kinds;
}

}  // namespace

std::optional<bool> has_peer_dmabuf(std::string_view kernel_configuration) {
  if (kernel_configuration.empty()) return {};
  return kernel_configuration.find("CONFIG_PCI_P2PDMA=y") != std::string_view::npos &&
         kernel_configuration.find("CONFIG_DMABUF_MOVE_NOTIFY=y") != std::string_view::npos;
}

// NCCL takes a dma-buf unless it is told not to, and RCCL only if it is told to.
std::vector<Registration::Kind> gpu_memory_kinds(bool amd, const Settings& site,
                                                 std::optional<bool> peer_dmabuf) {
  using enum Registration::Kind;
  if (amd && site.force_dmabuf) return {kDmaBuf, kPeerMemory};
  if (site.dmabuf == false || (amd && peer_dmabuf == false)) return {kPeerMemory};
  if (!amd || site.dmabuf == true) return {kDmaBuf, kPeerMemory};
  if (peer_dmabuf == true) return {kPeerMemory, kDmaBuf};
  return {kPeerMemory};
}

// The stride is two kMostBytes under the limit: one for the overlap, and one for the rounding to whole pages.
Pieces::Pieces(std::size_t size, std::size_t limit) : size(size), stride(std::max<std::size_t>(size, 1)) {
  limit = std::max(limit, 4 * kMostBytes);
  if (size > limit - kMostBytes) stride = (limit / kMostBytes - 2) * kMostBytes;
}

Registration::Registration(void* data, std::size_t size, int device, unsigned rights, Ordering ordering)
    : data_(static_cast<std::byte*>(data)),
      size_(size),
      device_(device),
      rights_(rights),
      ordering_((rights & (kRemoteWrite | kRemoteAtomic)) != 0 ? Ordering::kStrict : ordering),
      pieces_(size, SIZE_MAX) {}

Registration::~Registration() {  // NOLINT(bugprone-exception-escape): the library is loaded if there are any.
  for (const std::vector<Mr*>& regions : regions_) {
    for (Mr* region : regions) api().ibv_dereg_mr(region);
  }
}

bool Registration::reaches(CardSet wanted) {
  const std::lock_guard lock(mutex_);
  if (asked_ == 0 && !cards().empty())
    pieces_ = Pieces(size_, std::ranges::min_element(cards(), {}, &Card::largest_region)->largest_region);
  for (std::size_t card = 0; wanted >> card != 0; ++card) {
    if ((wanted >> card & 1) == 0) continue;
    if ((asked_ >> card & 1) == 0) regions_.at(card) = register_with(cards().at(card));
    asked_ |= 1U << card;
    if (regions_[card].empty()) return false;
  }
  return true;
}

// Empty if the card may be asked to register this GPU memory.
std::string Registration::gpu_refusal(const Card& card) const {
  if (std::string reason = why_off(FastPath::kGpuDirect); !reason.empty()) return reason;
  if (rights_ != 0 && !settings().gpu_direct_reads)
    return "NCCL_NET_GDR_READ keeps cards from reading GPU memory";
  // Through the processor's PCI root, traffic between two devices is often slower than two copies.
  if (distance(card.place, place_of(gpu::pci_address(device_))) <= settings().gpu_direct_within) return "";
  return card.name + " is farther from GPU " + std::to_string(device_) +
         "'s memory than NCCL_NET_GDR_LEVEL allows";
}

std::vector<Mr*> Registration::register_with(const Card& card) {
  if (std::string reason = device_ >= 0 ? gpu_refusal(card) : ""; !reason.empty()) {
    refusal_ = std::move(reason);
    return {};
  }
  int error = 0;
  for (const Kind kind : device_ >= 0 ? kinds_for_this_host() : std::vector{Kind::kHost}) {
    std::vector<Mr*> regions;
    for (std::size_t piece = 0; piece < pieces_.count(); ++piece) {
      Mr* region = register_piece(card, kind, data_ + piece * pieces_.stride, pieces_.length(piece));
      if (!region) break;
      regions.push_back(region);
    }
    error = errno;
    if (regions.size() == pieces_.count()) {
      kind_ = kind;
      return regions;
    }
    for (Mr* region : regions) api().ibv_dereg_mr(region);
  }
  if (device_ < 0) {
    refusal_ = card.name + " would not register " + std::to_string(size_) +
               " bytes: " + std::generic_category().message(error) +
               (error == ENOMEM ? " (see `ulimit -l`)" : "");
  } else if (kinds_for_this_host().size() > 1) {
    refusal_ = card.name + " takes GPU memory neither as a dma-buf nor as peer memory";
  } else {
    refusal_ = card.name + " does not take GPU memory as peer memory, and dma-buf is not enabled";
  }
  return {};
}

// Null, with errno set, if the card refuses.
Mr* Registration::register_piece(const Card& card, Kind kind, std::byte* start, std::size_t length) const {
  unsigned access = kLocalWrite | (card.atomics ? rights_ : rights_ & ~kRemoteAtomic);
  // The flag needs ibv_reg_mr_iova2, which ignores it on a kernel that does not know it.
  if (ordering_ == Ordering::kRelaxed && settings().relaxed_ordering && api().ibv_reg_mr_iova2)
    access |= kRelaxedOrdering;
  if (kind == Kind::kDmaBuf) {
    const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
    const std::size_t lead = number(start) % page, whole_pages = (lead + length + page - 1) / page * page;
    int fd = -1;
    std::uint64_t offset = 0;
    if (!api().ibv_reg_dmabuf_mr ||
        gpu::on(device_).export_dmabuf(&fd, &offset, start - lead, whole_pages) != 0)
      return nullptr;
    const Fd file(fd);
    return api().ibv_reg_dmabuf_mr(card.domain, offset + lead, length, number(start), fd,
                                   static_cast<int>(access));
  }
  if (kind == Kind::kPeerMemory) gpu::on(device_);
  const auto with = [&](unsigned flags) {
    return (flags & kRelaxedOrdering) != 0
               ? api().ibv_reg_mr_iova2(card.domain, start, length, number(start), flags)
               : api().ibv_reg_mr(card.domain, start, length, static_cast<int>(flags));
  };
  Mr* region = with(access);
  const bool may_be_read_only = !region && errno == EFAULT && kind == Kind::kHost && rights_ == kRemoteRead;
  return may_be_read_only ? with(access & ~kLocalWrite) : region;
}

const Mr& Registration::region_at(std::size_t card, const void* at) const {
  return *regions_[card][(number(at) - number(data_)) / pieces_.stride];
}

Place Registration::local(std::size_t card, const void* at) const {
  return {number(at), region_at(card, at).lkey};
}
Place Registration::remote(std::size_t card, const void* at) const {
  return {number(at), region_at(card, at).rkey};
}

bool Registration::contains(const void* data, std::size_t size) const {
  return number(data) >= number(data_) && number(data) + size <= number(data_) + size_;
}

Registration::Kind Registration::kind() {
  const std::lock_guard lock(mutex_);
  return kind_;
}

std::string Registration::refusal() {
  const std::lock_guard lock(mutex_);
  return refusal_;
}

std::shared_ptr<void> keep_registered(void* data, std::size_t size, int device) {
  const std::lock_guard lock(cache().mutex);
  const auto entry = cache().by_start.emplace(data, std::make_shared<Registration>(data, size, device, 0));
  return {data, [entry](void* /*data*/) {
            std::unique_lock forgetting(cache().mutex);
            const auto removed = cache().by_start.extract(entry);
            forgetting.unlock();
          }};
}

std::shared_ptr<Registration> find_cached(const void* data, std::size_t size) {
  const std::lock_guard lock(cache().mutex);
  auto entry = cache().by_start.upper_bound(data);
  // Spans may nest. A miss costs only time, so the search is short.
  for (int looked = 0; looked < 8 && entry != cache().by_start.begin(); ++looked) {
    if ((--entry)->second->contains(data, size)) return entry->second;
  }
  return nullptr;
}

bool can_loop_back() { return Loopback::get() != nullptr; }

std::uint64_t loop_back(Order atomic) { return Loopback::get()->run(atomic); }

}  // namespace viceroy::verbs
