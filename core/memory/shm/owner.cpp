// The owner's side of the paths within a host.
#include <sys/mman.h>

#include <climits>
#include <deque>
#include <list>
#include <thread>

#include "base/random.h"
#include "gpu/device.h"
#include "gpu/segments.h"
#include "memory/shm/protocol.h"
#include "memory/unguarded.h"
#include "net/socket.h"

namespace viceroy::memory::shm {
namespace {

using Kind = Directory::Entry::Kind;
using Status = Completion::Status;

class ShmListener final : public Listener {
 public:
  explicit ShmListener(Registry& registry)
      : registry_(registry),
        address_("viceroy-memory-" + std::to_string(::getpid()) + "-" + std::to_string(random_id())),
        notifier_(make_eventfd()),
        wake_(make_eventfd()) {
    Fd listener = make_socket();
    const SocketAddress name(address_);
    if (::bind(listener.get(), name.get(), name.size) != 0 || ::listen(listener.get(), INT_MAX) != 0) {
      throw_errno("listen for readers");
    }
    service_ = std::thread([this, listener = std::move(listener)] { serve(listener); });
  }

  ~ShmListener() override { close(); }

  const std::string& address() const override { return address_; }

  void entered(Key key, const Region& region) override {
    Directory::Entry& entry = registry_.directory().entries[key];
    Kind kind = region.arena_offset ? Kind::kArena : Kind::kProcess;
    entry.writable = region.writable;
    entry.on_gpu = region.span.device != kHost;
    entry.size = region.span.size;
    entry.address = reinterpret_cast<std::uint64_t>(region.span.data);
    entry.offset = region.arena_offset.value_or(0);
    if (entry.on_gpu) {
      const gpu::Vendor& gpu = gpu::on(region.span.device);
      void* base = nullptr;
      void* segment = nullptr;
      std::size_t size = 0;
      const bool mapped = gpu.segment_at(&segment, region.span.data) == 0 && segment;
      if (mapped) gpu.segment_release(segment);
      const bool whole = !mapped && gpu.allocation_of(&base, &size, region.span.data) == 0 &&
                         region.span.data + region.span.size <= static_cast<std::byte*>(base) + size &&
                         gpu.ipc_export(&entry.handle, base) == 0;
      kind = whole ? Kind::kIpc : Kind::kSegments;
      entry.offset = entry.address - reinterpret_cast<std::uint64_t>(base);
    }
    entry.serial = ++serial_;
    entry.kind = kind;
  }

  void withdrawn(Key key, const std::shared_ptr<const Region>& region) override {
    registry_.directory().entries[key].kind = Kind::kNone;
    registry_.directory().entries[key].serial = 0;
    const std::lock_guard lock(mutex_);
    if (closing_) return;
    withdrawn_.push_back(region);
    ::eventfd_write(wake_.get(), 1);
  }

  // Readers watch this edge-triggered and never drain it, so one write wakes them all.
  void published() override { ::eventfd_write(notifier_.get(), 1); }

  void close() override {
    {
      const std::lock_guard lock(mutex_);
      if (std::exchange(closing_, true)) return;
    }
    ::eventfd_write(wake_.get(), 1);
    service_.join();
    withdrawn_.clear();
  }

 private:
  using Regions = std::vector<std::shared_ptr<const Region>>;

  struct Client {
    Fd socket;
    std::shared_ptr<std::byte> mapping;
    std::deque<std::pair<Reply, Fd>> replies;  // At most a window: no request is taken while any are left.
    std::uint64_t pass = 0;                    // The one that it was in when `held` were withdrawn.
    Regions held;

    ControlBlock& control_block() const { return *reinterpret_cast<ControlBlock*>(mapping.get()); }
  };

  void serve(const Fd& listener) {
    Processors processors;
    std::list<Client> clients;
    // Out of descriptors, the listener stays readable and must not be spun on.
    for (bool exhausted = false;;) {
      std::vector<pollfd> fds{{wake_.get(), POLLIN, 0}, {exhausted ? -1 : listener.get(), POLLIN, 0}};
      int timeout_ms = std::exchange(exhausted, false) ? 10 : -1;
      for (Client& client : clients) {
        fds.push_back(
            {client.socket.get(), static_cast<short>(client.replies.empty() ? POLLIN : POLLOUT), 0});
        if (client.control_block().passes != client.pass) client.held.clear();
        if (!client.held.empty()) timeout_ms = 1;
      }
      ::poll(fds.data(), fds.size(), timeout_ms);
      for (std::size_t index = 2; Client& client : clients) {
        if (fds[index++].revents && !attend(client, processors)) client.socket.reset();
      }
      std::erase_if(clients, [](const Client& client) { return !client.socket; });
      if (fds[0].revents && !take_withdrawn(clients)) return;
      if (fds[1].revents) exhausted = !admit(listener, clients);
    }
  }

  bool admit(const Fd& listener, std::list<Client>& clients) try {
    const Fd control_block = make_shared_file();
    Fd socket =
        Fd::checked(::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC), "accept");
    if (!own_user(socket) || ::ftruncate(control_block.get(), sizeof(ControlBlock)) != 0) return true;
    auto mapping = map_file(control_block, 0, sizeof(ControlBlock), PROT_READ | PROT_WRITE);
    if (mapping && send_greeting(socket, registry_.arena(), notifier_, control_block))
      clients.push_back({std::move(socket), std::move(mapping)});
    return true;
  } catch (const std::system_error&) {
    return false;
  }

  // False when closing.
  bool take_withdrawn(std::list<Client>& clients) {
    eventfd_t ignored = 0;
    ::eventfd_read(wake_.get(), &ignored);
    std::unique_lock lock(mutex_);
    const Regions regions = std::exchange(withdrawn_, {});
    const bool closing = closing_;
    lock.unlock();
    const bool on_gpu =
        std::ranges::any_of(regions, [](const auto& region) { return region->span.device != kHost; });
    for (Client& client : clients) {
      const std::uint64_t pass = client.control_block().passes;
      if (std::exchange(client.pass, pass) != pass) client.held.clear();
      if (pass % 2 != 0) client.held.insert(client.held.end(), regions.begin(), regions.end());
      if (on_gpu && (client.replies.empty() || client.replies.back().first.serial != 0))
        client.replies.emplace_back();
    }
    return !closing;
  }

  // False ends the connection, which fails the client's operations.
  bool attend(Client& client, Processors& processors) try {
    if (client.replies.empty()) {
      std::vector<Request> requests;
      // Few at a time, so that the reader empties some bounce buffers while others are filled.
      for (std::size_t bounce_buffers = 0;
           requests.size() < kRequestWindow && bounce_buffers < kBounceBuffers / 4;) {
        Request request;
        const ssize_t size = ::recv(client.socket.get(), &request, sizeof request, 0);
        if (size < 0 && errno == EAGAIN) break;
        if (size != sizeof request) return false;
        bounce_buffers += request.verb == Verb::kStage || request.verb == Verb::kUnstage;
        requests.push_back(request);
      }
      read_unguarded([&] { answer(requests, client, processors); });
    }
    for (; !client.replies.empty(); client.replies.pop_front()) {
      const auto& [reply, attached] = client.replies.front();
      const std::string_view bytes(reinterpret_cast<const char*>(&reply), sizeof reply);
      if (net::send_bytes(client.socket.get(), {&bytes, 1}, attached.get(), 0) < 0) return errno == EAGAIN;
    }
    return true;
  } catch (const std::exception&) {
    return false;  // The GPU has failed; the program's own threads will meet the same error.
  }

  void answer(const std::vector<Request>& requests, Client& client, Processors& processors) {
    Regions in_use;
    std::vector<Span> to_sum;
    std::vector<Reply*> summed;
    for (const Request& request : requests) {
      const bool performed = is_atomic(request.verb) || request.verb == Verb::kWithdraw;
      const auto [status, region, span, value] =
          performed ? registry_.perform(request, processors) : registry_.grant(request);
      auto& [reply, attached] = client.replies.emplace_back(Reply{request.serial, value, 0, status}, Fd());
      if (performed || status != Status::kOk) continue;
      in_use.push_back(region);
      std::byte* bounce_buffer = request.bounce_buffer < kBounceBuffers && span.size <= kBounceBufferBytes
                                     ? client.control_block().bounce_buffers[request.bounce_buffer]
                                     : nullptr;
      const bool locates = request.verb == Verb::kLocate && span.device != kHost && span.size > 0;
      if (request.verb == Verb::kChecksum) {
        to_sum.push_back(span);
        summed.push_back(&reply);
      } else if (request.verb == Verb::kStage && bounce_buffer) {
        processors[span.device].copy(bounce_buffer, span.data, span.size);
      } else if (request.verb == Verb::kUnstage && bounce_buffer) {
        processors[span.device].copy(span.data, bounce_buffer, span.size);
      } else if (auto segment = locates ? gpu::export_segment(span.device, span.data) : std::nullopt) {
        reply.value = segment->size;
        reply.lead = segment->offset;
        attached = std::move(segment->fd);
      } else {
        reply.status = Status::kFailed;
      }
    }
    const auto sums = processors.checksums(to_sum);
    for (std::size_t i = 0; i < sums.size(); ++i) summed[i]->value = sums[i];
    processors.wait();
  }

  Registry& registry_;
  const std::string address_;
  const Fd notifier_;
  const Fd wake_;
  std::atomic<std::uint64_t> serial_ = 0;
  std::mutex mutex_;
  Regions withdrawn_;
  bool closing_ = false;
  std::thread service_;
};

}  // namespace

std::unique_ptr<Listener> make_listener(Registry& registry) {
  return std::make_unique<ShmListener>(registry);
}

}  // namespace viceroy::memory::shm
