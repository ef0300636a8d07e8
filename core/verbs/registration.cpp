#include "verbs/registration.h"

#include <unistd.h>

#include <chrono>
#include <map>
#include <system_error>
#include <thread>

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
      connection_.emplace(cards()[0], completions_);
      connection_->connect(connection_->address());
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

}  // namespace

Registration::~Registration() {  // NOLINT(bugprone-exception-escape): the library is loaded if there are any.
  for (Mr* region : regions_) {
    if (region) api().ibv_dereg_mr(region);
  }
}

bool Registration::reaches(CardSet wanted) {
  const std::lock_guard lock(mutex_);
  for (std::size_t card = 0; wanted >> card != 0; ++card) {
    if ((wanted >> card & 1) == 0) continue;
    if ((asked_ >> card & 1) == 0) regions_.at(card) = register_with(cards().at(card));
    asked_ |= 1U << card;
    if (!regions_[card]) return false;
  }
  return true;
}

Mr* Registration::register_with(const Card& card) {
  const auto rights = static_cast<int>(kLocalWrite | (card.atomics ? rights_ : rights_ & ~kRemoteAtomic));
  if (device_ >= 0 && api().ibv_reg_dmabuf_mr) {
    const auto page = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
    const std::size_t lead = number(data_) % page;
    int fd = -1;
    std::uint64_t offset = 0;
    if (gpu::on(device_).export_dmabuf(&fd, &offset, data_ - lead, (lead + size_ + page - 1) / page * page) ==
        0) {
      const Fd file(fd);
      if (Mr* region =
              api().ibv_reg_dmabuf_mr(card.domain, offset + lead, size_, number(data_), fd, rights)) {
        kind_ = Kind::kDmaBuf;
        return region;
      }
    }
  }
  if (device_ >= 0) gpu::on(device_);
  Mr* region = api().ibv_reg_mr(card.domain, data_, size_, rights);
  // The pages may be read-only.
  if (!region && errno == EFAULT && device_ < 0 && rights_ == kRemoteRead)
    region = api().ibv_reg_mr(card.domain, data_, size_, kRemoteRead);
  if (region) {
    kind_ = device_ >= 0 ? Kind::kPeerMemory : Kind::kHost;
  } else if (const int error = errno; device_ >= 0) {
    refusal_ = card.name + " takes GPU memory neither as a dma-buf nor as peer memory";
  } else {
    refusal_ = card.name + " would not register " + std::to_string(size_) +
               " bytes: " + std::generic_category().message(error) +
               (error == ENOMEM ? " (see `ulimit -l`)" : "");
  }
  return region;
}

Place Registration::local(std::size_t card, const void* at) const {
  return {number(at), regions_[card]->lkey};
}
Place Registration::remote(std::size_t card, const void* at) const {
  return {number(at), regions_[card]->rkey};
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
