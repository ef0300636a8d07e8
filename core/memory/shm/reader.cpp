// The reader's side of the paths within a host. Copies happen inside `advance`, on the caller's thread.
#include <sys/epoll.h>

#include <bit>
#include <deque>
#include <system_error>

#include "memory/shm/peer.h"
#include "net/socket.h"

namespace viceroy::memory::shm {
namespace {

using Kind = Directory::Entry::Kind;
using Status = Completion::Status;

// `advance` returns after this many bytes, so that the caller uses them while they are still in the cache.
constexpr std::size_t kHostBytesPerPass = 256 << 10;
// Writing such a destination through the cache would read each of its lines first, for nothing.
constexpr std::size_t kTooLargeToCache = 32 << 20;
constexpr std::uint64_t kNoOperation = UINT64_MAX;  // As a request's serial.
constexpr const char* kGone = "its owner has gone";

struct Link : Peer {
  using Peer::Peer;
  std::deque<Request> unanswered;
  unsigned free_bounce_buffers = (1U << kBounceBuffers) - 1;
  bool in_pass = false;
};

struct Pending {
  Operation operation;
  Link* link = nullptr;
  Path path = Path::kShared;
  std::size_t asked = 0;  // Bytes that the owner's thread is to help with.
  std::size_t answered = 0;
  std::optional<Status> status;
  std::uint64_t value = 0;
  const char* cause = kRefused;
};

class HostRoute final : public SharedRoute {
 public:
  explicit HostRoute(Options options)
      : options_(std::move(options)),
        sockets_(Fd::checked(::epoll_create1(EPOLL_CLOEXEC), "epoll_create1")),
        notifiers_(Fd::checked(::epoll_create1(EPOLL_CLOEXEC), "epoll_create1")),
        mapped_(std::make_shared<Fd>(make_eventfd())) {}

  bool reaches(const std::string& listener) override { return connect(listener) != nullptr; }

  void post(Operation operation) override {
    Pending& pending = pending_[++serial_];
    pending.link = connect(operation.owner);
    pending.operation = std::move(operation);
    if (!pending.link) lose(pending);
    fresh_ = true;
  }

  void advance(std::vector<Completion>& done) override {
    std::size_t copied = 0;
    for (auto& [serial, pending] : pending_) {
      if (!pending.status && copied < kHostBytesPerPass) copied += advance(serial, pending);
    }
    fresh_ = copied >= kHostBytesPerPass;
    processors_.wait();
    std::atomic_thread_fence(std::memory_order_acquire);  // The versions are read again after the bytes.
    for (auto next = pending_.begin(); next != pending_.end();) {
      if (const auto entry = next++; entry->second.status)
        done.push_back(finish(pending_.extract(entry).mapped()));
    }
    for (Link* link : std::exchange(in_pass_, {})) {
      link->in_pass = false;
      ++link->control_block().passes;
      link->unmap_retired();
    }
  }

  bool watch(std::vector<pollfd>& fds) override {
    fds.push_back({sockets_.get(), POLLIN, 0});
    fds.push_back({pending_.empty() ? -1 : notifiers_.get(), POLLIN, 0});
    fds.push_back({mapped_->get(), POLLIN, 0});
    return fresh_;
  }

  void notice(std::span<const pollfd> fds) override {
    std::array<epoll_event, 64> events{};
    if (fds[1].revents) ::epoll_wait(notifiers_.get(), events.data(), events.size(), 0);
    const int ready = fds[0].revents ? ::epoll_wait(sockets_.get(), events.data(), events.size(), 0) : 0;
    for (int i = 0; i < ready; ++i) {
      Link& link = *static_cast<Link*>(events[i].data.ptr);
      if (!(link.directory() ? receive(link) : greet(link))) drop(link);
    }
    if (eventfd_t ignored = 0; fds[2].revents && ::eventfd_read(mapped_->get(), &ignored) == 0) {
      for (auto& [listener, link] : links_) tend_mappings(link);
    }
  }

  void forget(const Chosen& chosen) override {
    std::erase_if(pending_, [&](const auto& entry) { return chosen(entry.second.operation.id); });
  }

 private:
  static void lose(Pending& pending) {
    pending.link = nullptr;
    pending.status = Status::kFailed;
    pending.cause = kGone;
  }

  static void watch(const Fd& epoll, const Fd& fd, std::uint32_t events, Link* link) {
    epoll_event event{.events = events, .data = {.ptr = link}};
    if (::epoll_ctl(epoll.get(), EPOLL_CTL_ADD, fd.get(), &event) != 0) throw_errno("epoll_ctl");
  }

  Link* connect(const std::string& listener) {
    if (const auto found = links_.find(listener); found != links_.end()) return &found->second;
    Fd socket = make_socket();
    const SocketAddress name(listener);
    if (::connect(socket.get(), name.get(), name.size) != 0) return nullptr;
    const auto pid = own_user(socket);
    if (!pid) return nullptr;
    Link& link = links_.try_emplace(listener, std::move(socket), *pid, mapped_).first->second;
    watch(sockets_, link.socket(), EPOLLIN, &link);
    return &link;
  }

  // Returns how many host bytes it copied.
  std::size_t advance(std::uint64_t serial, Pending& pending) {
    const Operation& operation = pending.operation;
    Link& link = *pending.link;
    if (!link.directory()) return 0;
    if (!std::exchange(link.in_pass, true)) {
      in_pass_.push_back(&link);
      ++link.control_block().passes;
    }
    const Version version = link.directory()->versions[operation.slot];
    if (version < operation.version) return 0;
    const Directory::Entry& entry = link.directory()->entries[operation.key];
    const std::size_t size = operation.local.size;
    if (operation.verb == Verb::kVersion) {
      if (version % 2 == 0) pending.status = Status::kOk, pending.value = version;
    } else if (operation.verb == Verb::kWithdraw || is_atomic(operation.verb)) {
      if (pending.asked == 0 && ask(link, operation.request(serial))) pending.asked = 1;
    } else if (version > operation.version) {
      // The version has moved on. But a write that was sent whole may have landed before that, so the owner's
      // reply decides.
      if (operation.verb != Verb::kWrite || pending.asked < size) pending.status = Status::kStale;
    } else if (entry.kind == Kind::kNone || !operation.fits(entry.size) ||
               (operation.verb == Verb::kWrite && !entry.writable)) {
      pending.status = Status::kFailed;
    } else if (size == 0) {
      pending.status = Status::kOk;
    } else if (operation.verb == Verb::kChecksum) {
      if (pending.asked == 0 && ask(link, operation.request(serial))) pending.asked = size;
    } else if (pending.path == Path::kSharedStaged || !copy(serial, pending, entry)) {
      stage(serial, pending);
    } else if (pending.status && operation.local.device == kHost) {
      return size;
    }
    return 0;
  }

  // Copies the bytes, or starts to map them. False if they must be staged instead.
  bool copy(std::uint64_t serial, Pending& pending, const Directory::Entry& entry) {
    const Operation& operation = pending.operation;
    const Span local = operation.local;
    const bool write = operation.verb == Verb::kWrite;
    Link& link = *pending.link;
    const Kind kind = entry.kind;
    if (!options_.direct && kind != Kind::kArena) return false;
    if (kind == Kind::kProcess) {
      if (local.device != kHost) return false;
      const int error = link.cross(entry.address + operation.offset, local, write);
      if (error == EFAULT) pending.cause = "the memory at one end is not mapped, or is read-only";
      if (error == 0 || error == EFAULT) pending.status = error == 0 ? Status::kOk : Status::kFailed;
      if (error == ESRCH && link.has_ended()) lose(pending);
      if (pending.status || error == ESRCH) return pending.status.has_value();
      options_.on_fallback(PathFallback::kProcess, "the kernel will not copy straight between processes (" +
                                                       std::generic_category().message(error) +
                                                       "), so memory is copied twice");
      return false;
    }
    View* view = link.view(operation.key, local.device);
    if (!view) return false;
    if (view->state == View::State::kMustAsk) {
      Request locate = operation.request(serial);
      locate.verb = Verb::kLocate;
      locate.offset = view->gathered;
      locate.size = 1;
      locate.operand = view->id;
      locate.expected = gpu_identity(local.device);
      if (ask(link, locate)) view->state = View::State::kAsked;
    }
    if (view->state != View::State::kSettled) return true;
    if (!view->data) {
      if (entry.kind == Kind::kGpu && !link.has_ended()) report_no_gpu_ipc();
      return false;
    }
    std::byte* remote = view->data + operation.offset;
    Processor& processor = processors_[local.device];
    if (operation.bypass_cache) {
      processor.copy_past_cache(local.data, remote, local.size);
    } else {
      processor.copy(write ? remote : local.data, write ? local.data : remote, local.size);
    }
    if (kind == Kind::kGpu) pending.path = Path::kGpuIpc;
    pending.status = Status::kOk;
    return true;
  }

  void report_no_gpu_ipc() const {
    const std::string reason = why_no_gpu_ipc(true);
    options_.on_fallback(
        PathFallback::kGpu,
        reason.empty() ? "the driver will not share a peer's GPU memory, so it is copied through the host"
                       : "a peer's GPU memory is copied through the host, since " + reason);
  }

  // No copy may be running.
  static void tend_mappings(Link& link) {
    link.collect_mappings();
    link.unmap_retired();
    std::deque<std::uint64_t>& ids = link.unmapped();
    while (!ids.empty() &&
           ask(link, {.serial = kNoOperation, .operand = ids.front(), .verb = Verb::kUnmapped}))
      ids.pop_front();
  }

  void stage(std::uint64_t serial, Pending& pending) {
    const Operation& operation = pending.operation;
    Link& link = *pending.link;
    pending.path = Path::kSharedStaged;
    while (pending.asked < operation.local.size && link.free_bounce_buffers != 0) {
      Request request = operation.request(serial);
      request.offset += pending.asked;
      request.size = std::min(kBounceBufferBytes, operation.local.size - pending.asked);
      request.verb = operation.verb == Verb::kWrite ? Verb::kUnstage : Verb::kStage;
      request.bounce_buffer = std::countr_zero(link.free_bounce_buffers);
      if (request.verb == Verb::kUnstage) {
        Processor& processor = processors_[operation.local.device];
        processor.copy(link.control_block().bounce_buffers[request.bounce_buffer],
                       operation.local.data + pending.asked, request.size);
        processor.wait();
      }
      if (!ask(link, request)) return;
      link.free_bounce_buffers &= ~(1U << request.bounce_buffer);
      pending.asked += request.size;
    }
  }

  // False if the request could not be sent. A reply or the socket's end is then on its way, and either wakes
  // the caller to try again.
  static bool ask(Link& link, const Request& request) {
    if (link.unanswered.size() >= kRequestWindow ||
        ::send(link.socket().get(), &request, sizeof request, MSG_NOSIGNAL) < 0) {
      return false;
    }
    link.unanswered.push_back(request);
    return true;
  }

  static Completion finish(Pending& pending) {
    const Operation& operation = pending.operation;
    const bool reads = operation.verb == Verb::kCopy || operation.verb == Verb::kChecksum;
    // A dead owner's GPU memory stays mapped and its versions stay as they were. So without this check, a
    // write to a dead owner's buffer would seem to succeed.
    if (pending.link && pending.path == Path::kGpuIpc &&
        pending.link->directory()->entries[operation.key].writable && pending.link->has_ended()) {
      lose(pending);
    }
    if (pending.link && (reads || pending.status == Status::kFailed) &&
        pending.link->directory()->versions[operation.slot] != operation.version) {
      pending.status = Status::kStale;
    }
    return completed(operation, pending.path, *pending.status, pending.value, pending.cause);
  }

  bool greet(Link& link) {
    if (!link.greet()) return false;
    watch(notifiers_, link.notifier(), EPOLLIN | EPOLLET, &link);
    return true;
  }

  bool receive(Link& link) {
    for (;;) {
      Reply reply;
      Fd attached;
      const ssize_t size = net::receive_bytes(link.socket().get(),
                                              {reinterpret_cast<char*>(&reply), sizeof reply}, attached, 0);
      if (size < 0 && errno == EAGAIN) break;
      if (size != sizeof reply) return false;
      if (reply.serial == 0) {
        link.retire_withdrawn();
        continue;
      }
      if (link.unanswered.empty() || link.unanswered.front().serial != reply.serial) return false;
      const Request request = link.unanswered.front();
      link.unanswered.pop_front();
      if (request.verb == Verb::kLocate) {
        link.on_located(request.operand, reply, std::move(attached));
      } else {
        take_answer(link, request, reply);
      }
    }
    tend_mappings(link);
    return true;
  }

  void take_answer(Link& link, const Request& request, const Reply& reply) {
    const bool staged = request.verb == Verb::kStage || request.verb == Verb::kUnstage;
    if (staged) link.free_bounce_buffers |= 1U << request.bounce_buffer;
    const auto found = pending_.find(request.serial);
    if (found == pending_.end() || found->second.status) return;
    Pending& pending = found->second;
    const Span local = pending.operation.local;
    if (request.verb == Verb::kStage && reply.status == Status::kOk) {
      Processor& processor = processors_[local.device];
      const std::byte* staged_bytes = link.control_block().bounce_buffers[request.bounce_buffer];
      if (local.size >= kTooLargeToCache) {
        processor.copy_past_cache(local.data + pending.answered, staged_bytes, request.size);
      } else {
        processor.copy(local.data + pending.answered, staged_bytes, request.size);
      }
      processor.wait();
    }
    pending.answered += request.size;
    pending.value = reply.value;
    if (!staged || reply.status != Status::kOk || pending.answered == local.size)
      pending.status = reply.status;
  }

  // Destroying the link unmaps the owner's memory, which a mapping would keep allocated.
  void drop(Link& link) {
    for (auto& [serial, pending] : pending_) {
      if (pending.link == &link) lose(pending);
    }
    // Closing a descriptor does not take it out of an epoll set while another process has the same file.
    ::epoll_ctl(notifiers_.get(), EPOLL_CTL_DEL, link.notifier().get(), nullptr);
    ::epoll_ctl(sockets_.get(), EPOLL_CTL_DEL, link.socket().get(), nullptr);
    std::erase_if(links_, [&](const auto& entry) { return &entry.second == &link; });
  }

  const Options options_;
  const Fd sockets_;
  const Fd notifiers_;
  const std::shared_ptr<const Fd> mapped_;  // The links' mappers signal it.
  std::map<std::string, Link> links_;
  // Declared after the links, so that its copies end before their memory is unmapped.
  Processors processors_;
  std::vector<Link*> in_pass_;
  std::map<std::uint64_t, Pending> pending_;  // In the order of posting.
  std::uint64_t serial_ = 0;
  bool fresh_ = false;  // Some operations have not been advanced yet.
};

}  // namespace

std::unique_ptr<SharedRoute> make_route(const Options& options) {
  return std::make_unique<HostRoute>(options);
}

}  // namespace viceroy::memory::shm
