// The owner's side of the paths within a host.
#include <sys/mman.h>

#include <climits>
#include <deque>
#include <list>
#include <thread>

#include "base/random.h"
#include "gpu/background.h"
#include "gpu/device.h"
#include "gpu/segments.h"
#include "memory/shm/protocol.h"
#include "memory/unguarded.h"
#include "net/socket.h"

namespace viceroy::memory::shm {
namespace {

using namespace std::chrono_literals;
using Kind = Directory::Entry::Kind;
using Status = Completion::Status;

// The caller may free exposed memory after `close`, so that call waits this long for readers to unmap it.
constexpr auto kUnmapTime = 2s;

// GPU memory that a reader maps. Both vendors leave it undefined what happens if that is freed.
struct Mapped {
  std::shared_ptr<const void> hold;
  bool exposed = false;  // If so, `hold` is the region, which only tells the caller not to free it yet.
};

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
    entry.writable = region.writable;
    entry.size = region.span.size;
    entry.address = reinterpret_cast<std::uint64_t>(region.span.data);
    entry.offset = region.arena_offset.value_or(0);
    entry.serial = ++serial_;
    entry.kind = region.span.device != kHost ? Kind::kGpu
                 : region.arena_offset       ? Kind::kArena
                                             : Kind::kProcess;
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
    std::deque<std::pair<Reply, Fd>> replies;  // Bounded, since no request is read while any reply is unsent.
    Regions held;            // Withdrawn while the reader was in a pass, so it may still touch them.
    std::uint64_t pass = 0;  // That pass.
    std::map<std::uint64_t, Mapped> mapped;  // By the reader's id.

    ControlBlock& control_block() const { return *reinterpret_cast<ControlBlock*>(mapping.get()); }
  };

  void serve(const Fd& listener) {
    Processors processors;
    std::list<Client> clients;
    // When descriptors have run out the listener stays readable, so it is left out of the poll for a moment.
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
        if (fds[index++].revents && !attend(client, processors)) disconnect(client, {});
      }
      std::erase_if(clients, [](const Client& client) { return !client.socket; });
      if (fds[0].revents && !take_withdrawn(clients)) break;
      if (fds[1].revents) exhausted = !admit(listener, clients);
    }
    for (const Client& client : clients) ::shutdown(client.socket.get(), SHUT_WR);
    for (const auto deadline = Clock::now() + kUnmapTime; Client& client : clients)
      disconnect(client, deadline);
  }

  // Waits until the reader has unmapped the owner's GPU memory, which it does before it hangs up. A detached
  // thread keeps that memory allocated until then, even after this listener has gone.
  static void disconnect(Client& client, Clock::time_point deadline) {
    Fd socket = std::move(client.socket);
    if (client.mapped.empty()) return;
    ::shutdown(socket.get(), SHUT_WR);
    if (std::ranges::any_of(client.mapped, [](const auto& entry) { return entry.second.exposed; }))
      has_hung_up(socket, deadline);
    std::thread([socket = std::move(socket), mapped = std::move(client.mapped)]() mutable {
      has_hung_up(socket, Clock::time_point::max());
      gpu::BackgroundCalls().post([released = std::move(mapped)] {});
    }).detach();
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
      // Take few staging requests at a time, so that the reader empties some bounce buffers while this thread
      // fills others.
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
      if (request.verb == Verb::kUnmapped) {
        release(client, request.operand);
        client.replies.emplace_back(Reply{request.serial}, Fd());
        continue;
      }
      const bool performed = is_atomic(request.verb) || request.verb == Verb::kWithdraw;
      const auto [status, region, span, value] =
          performed ? registry_.perform(request, processors) : registry_.grant(request);
      auto& [reply, attached] = client.replies.emplace_back(Reply{request.serial, value, 0, status}, Fd());
      if (performed || status != Status::kOk) continue;
      in_use.push_back(region);
      std::byte* bounce_buffer = request.bounce_buffer < kBounceBuffers && span.size <= kBounceBufferBytes
                                     ? client.control_block().bounce_buffers[request.bounce_buffer]
                                     : nullptr;
      if (request.verb == Verb::kChecksum) {
        to_sum.push_back(span);
        summed.push_back(&reply);
      } else if (request.verb == Verb::kStage && bounce_buffer) {
        processors[span.device].copy(bounce_buffer, span.data, span.size);
      } else if (request.verb == Verb::kUnstage && bounce_buffer) {
        processors[span.device].copy(span.data, bounce_buffer, span.size);
      } else if (request.verb == Verb::kLocate && share(request, region->span, reply, attached)) {
        // For an export, hold only its allocation and not the region. Otherwise a frozen reader that maps it
        // would keep the export from ending.
        const bool exposed = !region->allocation && !region->keep_alive;
        client.mapped.try_emplace(request.operand,
                                  exposed ? Mapped{region, true} : Mapped{region->allocation, false});
      } else {
        reply.status = Status::kFailed;
      }
    }
    const auto sums = processors.checksums(to_sum);
    for (std::size_t i = 0; i < sums.size(); ++i) summed[i]->value = sums[i];
    processors.wait();
  }

  // Memory is exported only now, because ROCm may never give back what it has once exported.
  static bool share(const Request& request, Span region, Reply& reply, Fd& attached) {
    if (region.device == kHost || request.size == 0 ||
        !why_no_gpu_ipc(request.expected != gpu_identity(region.device)).empty()) {
      return false;
    }
    if (const auto whole = gpu::export_ipc(region.device, region.data, region.size)) {
      reply.has_handle = true;
      reply.handle = whole->handle;
      reply.lead = whole->offset;
      return true;
    }
    auto segment = gpu::export_segment(region.device, region.data + request.offset);
    if (!segment) return false;
    reply.value = segment->size;
    reply.lead = segment->offset;
    attached = std::move(segment->fd);
    return true;
  }

  // Freeing GPU memory waits for the whole device, so it runs in the background, or it would stall all
  // readers.
  void release(Client& client, std::uint64_t id) {
    if (auto found = client.mapped.extract(id)) freeing_.post([released = std::move(found.mapped())] {});
  }

  Registry& registry_;
  gpu::BackgroundCalls freeing_;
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
