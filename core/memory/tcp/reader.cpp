// The reader's side of TCP. All I/O happens inside `advance`, on the caller's thread.
#include <sys/timerfd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <system_error>

#include "memory/tcp/protocol.h"
#include "net/socket.h"
#include "net/tls.h"

namespace viceroy::memory::tcp {
namespace {

using Status = Completion::Status;

constexpr std::size_t kStagingBytes = 4 << 20;
constexpr std::size_t kCopyBytes = 512 << 10;  // Worth a call to the GPU's driver.
constexpr std::size_t kSmallBytes = 16 << 10;  // Writes below this are gathered, to save system calls.

// Silence is counted in ticks and not timed, so that a pause of this process is not blamed on the path.
constexpr std::chrono::nanoseconds kTick = std::chrono::milliseconds(125);

template <class Message>
std::string_view bytes_of(const Message& message) {
  return {reinterpret_cast<const char*>(&message), sizeof message};
}

// A connection to one owner.
struct Peer {
  std::string endpoint;
  std::uint64_t id = 0;
  std::shared_ptr<const net::TlsContext> tls;
  std::unique_ptr<net::Stream> stream;
  bool readable = false;
  bool sendable = false;  // There is more to send, and the socket has not refused it.
  bool awaits_token = false;
  std::size_t operations = 0;
  std::optional<Clock::duration> round_trip;
  Clock::duration timeout{};  // The last operation's.
  Clock::duration silence{};  // Only the time during which it had operations.

  // What is to be sent, in this order.
  std::string outbox;
  Span body;  // A piece of a write. The outbox ends with its request.
  std::string requests;
  std::deque<std::uint64_t> writes;  // Their serials. The first may be partly sent.

  std::uint64_t body_serial = 0;
  Span outward;  // Pinned memory, for a body from a GPU.

  // Receives the bytes that are not known to belong to a piece. It is small, since these bytes are copied
  // twice.
  std::array<char, 1024> inbox;
  std::size_t inbox_size = 0;
  Reply piece;  // The one that is arriving. Its size counts down.
};

struct Pending {
  Operation operation;
  Peer* peer;
  Span rest;                    // Still to be filled, or sent.
  std::size_t replies_due = 0;  // That a write awaits.
};

class StreamRoute final : public TcpRoute {
 public:
  explicit StreamRoute(Options options) : options_(std::move(options)) {}

  void post(Operation operation) override try {
    Peer& peer = connect(operation);
    const Verb verb = operation.verb;
    const Span rest = fetches_bytes(verb) || brings_bytes(verb) ? operation.local : Span{};
    if (++serial_; brings_bytes(verb)) {
      peer.writes.push_back(serial_);
    } else {
      peer.requests += bytes_of(operation.request(serial_));
    }
    peer.sendable = true;
    ++peer.operations;
    peer.timeout = operation.timeout;
    if (peer.timeout > Clock::duration()) start_timer();
    pending_[serial_] = {std::move(operation), &peer, rest};
  } catch (const std::exception& error) {
    done_.push_back(completed(operation, Path::kTcp, Status::kFailed, 0, lost(error)));
  }

  void advance(std::vector<Completion>& done) override {
    const bool ticked = std::exchange(ticked_, false);
    for (auto next = peers_.begin(); next != peers_.end();) {
      auto& [listener, peer] = *next++;
      try {
        const bool heard = peer.readable;
        if (ticked) count_silence(peer);
        if (heard) peer.silence = {};
        receive(peer);
        if (heard || peer.sendable) send(peer);
      } catch (const net::Broken& error) {
        const bool timed_out = peer.silence > peer.timeout;
        if (on_broken) on_broken(listener, lost(error), timed_out);
        for (const auto& [serial, pending] : pending_) {
          if (pending.peer != &peer) continue;
          done_.push_back(completed(pending.operation, Path::kTcp, Status::kFailed, 0, lost(error)));
          done_.back().timed_out = timed_out;
        }
        hang_up(listener);
      }
    }
    if (!done_.empty()) finish_copies();
    std::ranges::move(done_, std::back_inserter(done));
    done_.clear();
  }

  bool watch(std::vector<pollfd>& fds) override {
    bool busy = !done_.empty();
    for (const auto& [listener, peer] : peers_) {
      fds.push_back(
          {peer.stream->fd(), static_cast<short>(POLLIN | (peer.stream->blocked() ? POLLOUT : 0)), 0});
      busy |= peer.readable || peer.sendable;
    }
    if (ticking_) fds.push_back({timer_.get(), POLLIN, 0});
    return busy;
  }

  void notice(std::span<const pollfd> fds) override {
    for (std::size_t index = 0; auto& [listener, peer] : peers_) {
      const short events = fds[index++].revents;
      peer.readable |= (events & ~POLLOUT) != 0;
      peer.sendable |= (events & POLLOUT) != 0;
    }
    if (fds.size() == peers_.size() || !fds.back().revents) return;
    ticking_ = false;  // Setting the timer again clears it.
    ticked_ = true;
  }

  // Connections stay open. A healer cancels at every step, and a new connection would begin in TCP's slow
  // start.
  void forget(const Chosen& chosen) override {
    finish_copies();
    for (auto next = pending_.begin(); next != pending_.end();) {
      const auto entry = next++;
      if (!chosen(entry->second.operation.id)) continue;
      Peer& peer = *entry->second.peer;
      remove(entry);
      if (peer.operations > 0) continue;
      peer.requests = bytes_of(Request{});
      peer.writes.clear();
      peer.sendable = true;
    }
    std::erase_if(done_, [&](const Completion& completion) { return chosen(completion.id); });
  }

  void hang_up(const std::string& listener) override {
    const auto found = peers_.find(listener);
    if (found == peers_.end()) return;
    finish_copies();
    std::erase_if(pending_, [&](const auto& entry) { return entry.second.peer == &found->second; });
    if (found->second.outward.data) spare_outward_.push_back(found->second.outward);
    peers_.erase(found);
  }

 private:
  using Pendings = std::map<std::uint64_t, Pending>;

  static std::string lost(const std::exception& error) { return kOutOfReach + std::string(error.what()); }

  void start_timer() {
    if (ticking_) return;
    if (!timer_) timer_ = Fd::checked(::timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "timerfd_create");
    const itimerspec once{.it_value = {.tv_nsec = kTick.count()}};
    ::timerfd_settime(timer_.get(), 0, &once, nullptr);
    ticking_ = true;
  }

  // An owner whose version is not yet published is silent too. So the reader pings it before it gives up.
  void count_silence(Peer& peer) {
    if (peer.operations == 0 || peer.timeout == Clock::duration()) return;
    start_timer();
    if (peer.readable) return;
    peer.silence += kTick;
    if (peer.silence > peer.timeout) {
      throw net::Broken("no answer for " +
                        std::to_string(std::chrono::ceil<std::chrono::seconds>(peer.timeout).count()) + " s");
    }
    if (peer.silence < peer.timeout / 3) return;
    peer.requests += bytes_of(Request{.verb = Verb::kVersion});
    peer.sendable = true;
  }

  Peer& connect(const Operation& operation) {
    const std::string& listener = operation.owner;
    if (const auto found = peers_.find(listener); found != peers_.end()) return found->second;
    const std::size_t slash = listener.rfind('/');
    Peer peer{.endpoint = listener.substr(0, slash),
              .id = std::stoull(listener.substr(slash + 1)),
              .tls = operation.tls ? operation.tls : options_.tls};
    dial(peer, {});
    return peers_[listener] = std::move(peer);
  }

  void dial(Peer& peer, const Token& token) const try {
    Fd socket = net::connect_socket(peer.endpoint);
    const bool encrypted = peer.tls && token == Token{};
    peer.stream = encrypted ? peer.tls->secure(std::move(socket), false)
                            : std::make_unique<net::Stream>(std::move(socket));
    peer.awaits_token = encrypted && options_.plain;
    peer.outbox = bytes_of(Hello{.wants_token = peer.awaits_token, .owner = peer.id, .token = token});
  } catch (const std::system_error& error) {
    throw net::Broken(error.what());
  }

  // The stream would be corrupt if a piece were cut short. So the rest of one that has begun is copied, since
  // the caller may now free its memory.
  void remove(Pendings::iterator entry) {
    Peer& peer = *entry->second.peer;
    if (peer.body_serial == entry->first && peer.body.size > 0)
      peer.outbox.append(reinterpret_cast<const char*>(peer.body.data), std::exchange(peer.body.size, 0));
    --peer.operations;
    pending_.erase(entry);
  }

  void send(Peer& peer) {
    if (peer.body.size == 0 && !peer.awaits_token) {
      peer.outbox += std::exchange(peer.requests, {});
      while (!peer.writes.empty() && peer.body.size == 0 && peer.outbox.size() < kSmallBytes)
        start_piece(peer);
    }
    const iovec parts[] = {{peer.outbox.data(), peer.outbox.size()}, {peer.body.data, peer.body.size}};
    const std::size_t count = peer.stream->send(parts, false);
    const std::size_t of_body = count - std::min(count, peer.outbox.size());
    peer.outbox.erase(0, count);
    peer.body = peer.body.part(of_body, peer.body.size - of_body);
    peer.sendable = peer.outbox.empty() && peer.body.size == 0 && !peer.awaits_token &&
                    !(peer.requests.empty() && peer.writes.empty());
    if (peer.outbox.size() + peer.requests.size() > kBatchBytes + kMostRequests * sizeof(Request))
      throw net::Broken("it takes no requests");
  }

  void start_piece(Peer& peer) {
    const std::uint64_t serial = peer.writes.front();
    const auto found = pending_.find(serial);
    if (found == pending_.end()) return peer.writes.pop_front();
    auto& [operation, ignored, rest, replies_due] = found->second;
    Span piece = rest.part(0, std::min(rest.size, kBatchBytes));
    peer.outbox += bytes_of(operation.part(operation.local.size - rest.size, piece.size).request(serial));
    rest = rest.part(piece.size, rest.size - piece.size);
    ++replies_due;
    if (rest.size == 0) peer.writes.pop_front();
    if (piece.device != kHost) {  // The kernel sends the last piece meanwhile.
      Processor& processor = processors_[piece.device];
      if (!peer.outward.data) {
        if (spare_outward_.empty()) spare_outward_.push_back(processor.staging(kBatchBytes));
        peer.outward = spare_outward_.back();
        spare_outward_.pop_back();
      }
      processor.copy(peer.outward.data, piece.data, piece.size);
      processor.wait();
      piece = peer.outward.part(0, piece.size);
    }
    if (piece.size < kSmallBytes) {
      peer.outbox.append(reinterpret_cast<const char*>(piece.data), piece.size);
    } else {
      peer.body = piece;
      peer.body_serial = serial;
    }
  }

  void receive(Peer& peer) {
    for (std::size_t total = 0; peer.readable && total < kBatchBytes;) {
      const Span room = room_for(peer, peer.piece.size);
      // The inbox is offered too only if `room` takes the whole rest of the piece. Otherwise part of the
      // piece would land in it.
      const iovec parts[] = {{room.data, room.size},
                             {peer.inbox.data() + peer.inbox_size,
                              room.size == peer.piece.size ? peer.inbox.size() - peer.inbox_size : 0}};
      const std::size_t count = peer.stream->receive(parts);
      peer.readable = count > 0;
      total += count;
      const std::size_t direct = std::min(count, room.size);
      arrived(peer, room.part(0, direct));
      std::string_view bytes(peer.inbox.data(), peer.inbox_size + count - direct);
      while (parse(peer, bytes)) {
      }
      peer.inbox_size = bytes.size();
      std::memmove(peer.inbox.data(), bytes.data(), bytes.size());
    }
  }

  // False if it needs more bytes.
  bool parse(Peer& peer, std::string_view& bytes) {
    if (peer.awaits_token) {
      Token token{};
      if (!take(bytes, token)) return false;
      if (token != Token{}) dial(peer, token);
      peer.awaits_token = false;
    } else if (peer.piece.size > 0) {
      if (bytes.empty()) return false;
      const Span room = room_for(peer, std::min<std::size_t>(peer.piece.size, bytes.size()));
      bytes.remove_prefix(bytes.copy(reinterpret_cast<char*>(room.data), room.size));
      arrived(peer, room);
    } else {
      if (!take(bytes, peer.piece)) return false;
      const Reply& reply = peer.piece;
      const auto found = pending_.find(reply.serial);
      if (found == pending_.end()) return true;  // It was cancelled.
      Pending& pending = found->second;
      const bool writes = brings_bytes(pending.operation.verb);
      const bool fits = writes
                            ? reply.size == 0 && pending.replies_due-- > 0
                            : reply.size <= pending.rest.size &&
                                  (reply.size > 0 || reply.status != Status::kOk || pending.rest.size == 0);
      if (pending.peer != &peer || reply.status > Status::kFailed || !fits)
        throw net::Broken("a reply that does not fit its request");
      if (reply.size > 0 ||
          (reply.status == Status::kOk && (pending.replies_due > 0 || pending.rest.size > 0)))
        return true;
      done_.push_back(completed(pending.operation, Path::kTcp, reply.status, reply.value));
      if (!peer.round_trip) peer.round_trip = peer.stream->round_trip();
      done_.back().round_trip = *peer.round_trip;
      remove(found);
    }
    return true;
  }

  // Host memory for up to `size` more bytes of the peer's piece.
  Span room_for(const Peer& peer, std::size_t size) {
    if (size == 0) return {};
    const auto found = pending_.find(peer.piece.serial);
    if (found == pending_.end()) return {discarded_.data(), std::min(size, discarded_.size())};
    const Span& rest = found->second.rest;
    if (rest.device == kHost) return rest.part(0, size);
    if (!staging_.data) staging_ = processors_[rest.device].staging(kStagingBytes);
    if (staged_ == staging_.size) finish_copies();
    return staging_.part(staged_, std::min(size, staging_.size - staged_));
  }

  // Notes that these bytes of a piece have arrived. If they are for a GPU, it copies them while the next are
  // received.
  void arrived(Peer& peer, Span bytes) {
    peer.piece.size -= bytes.size;
    const auto found = bytes.size > 0 ? pending_.find(peer.piece.serial) : pending_.end();
    if (found == pending_.end()) return;
    Span& rest = found->second.rest;
    if (rest.device != kHost) {
      if (uncopied_.data + uncopied_.size != rest.data || uncopied_.device != rest.device) start_copy();
      if (uncopied_.size == 0) uncopied_ = rest.part(0, 0);
      uncopied_.size += bytes.size;
      staged_ += bytes.size;
      if (uncopied_.size >= kCopyBytes) start_copy();
    }
    rest = rest.part(bytes.size, rest.size - bytes.size);
  }

  void start_copy() {
    const Span to = std::exchange(uncopied_, {});
    if (to.size > 0) processors_[to.device].copy(to.data, staging_.data + staged_ - to.size, to.size);
  }

  void finish_copies() {
    start_copy();
    processors_.wait();
    staged_ = 0;
  }

  const Options options_;
  std::map<std::string, Peer> peers_;
  Pendings pending_;
  std::uint64_t serial_ = 0;
  std::vector<Completion> done_;
  Fd timer_;
  bool ticking_ = false;
  bool ticked_ = false;
  Processors processors_;
  std::vector<Span> spare_outward_;
  Span staging_;
  std::size_t staged_ = 0;
  Span uncopied_;  // Where the last of the staged bytes belong, if their copy has not started.
  std::array<std::byte, 64 << 10> discarded_;
};

}  // namespace

std::unique_ptr<TcpRoute> make_route(const Options& options) {
  return std::make_unique<StreamRoute>(options);
}

}  // namespace viceroy::memory::tcp
