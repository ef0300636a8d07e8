// The owner's side of the TCP transport. One thread serves all readers, a batch for each in turn.
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <deque>
#include <list>

#include "base/random.h"
#include "memory/tcp/protocol.h"
#include "memory/tcp/rdma_control.h"
#include "memory/unguarded.h"
#include "net/loop.h"
#include "net/socket.h"
#include "net/tls.h"

namespace viceroy::memory::tcp {
namespace {

using namespace std::chrono_literals;
using Status = Completion::Status;

constexpr auto kAdmissionTime = 10s;  // Also a token's life.
constexpr std::size_t kBatchReads = 32;
constexpr char kTlsHandshake = 0x16;

// The data of a write or of kAccept, which follows its request on the stream.
struct Inflow {
  Request request;
  Registry::Grant grant;
  std::byte* room = nullptr;  // Null discards them.
  std::size_t left = 0;
};

// What goes to the stream at one time.
struct Batch {
  std::vector<Reply> final_replies;  // Of earlier reads. They are the first part.
  std::deque<Reply> replies;
  std::deque<Location> locations;
  std::vector<iovec> parts{{}};
  std::vector<std::shared_ptr<const Region>> in_use;
  std::vector<std::pair<Request, std::uint64_t>> unconfirmed;  // The reads that end in it, and their values.
  Span staging;                                                // Pinned memory, between a GPU and the socket.
  bool staged = false;                                         // Some parts lie there.

  bool empty() const { return parts.size() == 1 && unconfirmed.empty(); }
  void add(Reply reply) { parts.push_back({&replies.emplace_back(reply), sizeof reply}); }
  void add_piece(std::uint64_t serial, void* bytes, std::size_t size) {
    add({.serial = serial, .size = static_cast<std::uint32_t>(size)});
    parts.push_back({bytes, size});
  }
  void clear() {
    replies.clear();
    locations.clear();
    parts.resize(1);
    in_use.clear();
    unconfirmed.clear();
    staged = false;
  }
};

struct Client {
  Fd socket;  // Until its first byte shows which kind of stream it is.
  std::unique_ptr<net::Stream> stream;
  net::Loop::Watch watch{};
  net::Loop::Timer deadline{};
  bool encrypted = false;
  bool admitted = false;
  bool readable = false;  // It has more to read than one turn allowed.
  std::string inbox;      // Less than one message.
  Inflow inflow;
  std::unique_ptr<RdmaService> cards;
  ConnectionInfo info;

  std::vector<Request> waiting;      // For their versions.
  std::deque<Request> ready;         // The first may be partly sent.
  std::vector<Reply> final_replies;  // For the next batch.

  // While one batch is sent, a GPU copies the bytes of the next.
  std::array<Batch, 2> batches;
  std::size_t sending = 0;
  std::span<iovec> unsent;
  Token token{};
  iovec token_part{&token, sizeof token};
  Span inward;  // Pinned memory, between the socket and a GPU.

  Batch& current() { return batches[sending]; }
  Batch& next() { return batches[1 - sending]; }
  bool has_more() { return !ready.empty() || !next().empty(); }
};

class TcpListener final : public Listener {
 public:
  TcpListener(Registry& registry, Options options, MakeRdmaService make_rdma_service)
      : registry_(registry), options_(std::move(options)), make_rdma_service_(make_rdma_service) {
    const std::string any_port = net::look_up("tcp://" + options_.host + ":0").at(0);
    listener_ = net::listen_socket(any_port);
    address_ = net::with_bound_port(any_port, listener_.get()) + "/" + std::to_string(id_);
    loop_.run([this] {
      listening_ = loop_.watch(listener_.get(), {[this](std::uint32_t) { accept(); }});
      loop_.want(listening_, EPOLLIN);
    });
  }

  ~TcpListener() override { close(); }

  const std::string& address() const override { return address_; }

  void published() override {
    if (has_waiters_ && !review_due_.exchange(true)) loop_.post([this] { review(); });
  }

  void close() override {
    loop_.stop();
    listener_.reset();
    finish_copies();
    clients_.clear();
  }

 private:
  using Clients = std::list<Client>;

  void accept() {
    Fd socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket) {
      // If descriptors have run out, the listener stays readable. Pause it, or the loop would spin.
      loop_.want(listening_, 0);
      loop_.after(10ms, [this] { loop_.want(listening_, EPOLLIN); });
      return;
    }
    if (std::cmp_equal(std::ranges::count(clients_, false, &Client::admitted), kMostPendingConnections)) {
      drop(std::ranges::find(clients_, false, &Client::admitted));
    }
    const auto client = clients_.emplace(clients_.end());
    client->socket = std::move(socket);
    client->deadline = loop_.after(kAdmissionTime, [this, client] { drop(client); });
    client->watch =
        loop_.watch(client->socket.get(), {[this, client](std::uint32_t events) { attend(client, events); }});
    attend(client, EPOLLIN);
  }

  void drop(Clients::iterator client) {
    loop_.cancel(client->deadline);
    loop_.unwatch(client->watch);
    finish_copies();
    for (const Span staging : {client->current().staging, client->next().staging, client->inward}) {
      if (staging.data) spare_staging_.push_back(staging);
    }
    clients_.erase(client);
  }

  // Call it before releasing a client's regions, since a GPU may still be copying from them for the next
  // batch.
  void finish_copies() try {
    processors_.wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a GPU that has failed copies no more.
  }

  void review() {
    review_due_ = false;
    for (auto next = clients_.begin(); next != clients_.end();) {
      const auto client = next++;
      if (std::erase_if(client->waiting, [&](const Request& request) { return promote(*client, request); }) >
          0) {
        attend(client, 0);
      }
    }
    has_waiters_ =
        !std::ranges::all_of(clients_, [](const Client& client) { return client.waiting.empty(); });
  }

  bool promote(Client& client, const Request& request) {
    const Version version = registry_.version(request.slot);
    const bool any_even = request.verb == Verb::kVersion;
    if (version < request.version || (any_even && version % 2 != 0)) return false;
    client.ready.push_back(request);
    if (any_even) client.ready.back().version = version;
    return true;
  }

  void attend(Clients::iterator client, std::uint32_t events) try {
    if (!client->stream && !open(*client)) return loop_.want(client->watch, EPOLLIN);
    if ((events & ~EPOLLOUT) != 0 || client->readable) receive(*client);
    read_unguarded([&] { send(*client); });
    const bool more =
        client->stream->blocked() || !client->unsent.empty() || client->has_more() || client->readable;
    loop_.want(client->watch, EPOLLIN | (more ? +EPOLLOUT : 0U));
  } catch (const std::exception&) {
    // That fails the client's operations. If the GPU has failed, the program will meet that error too.
    drop(client);
  }

  bool open(Client& client) const {
    char first = 0;
    if (::recv(client.socket.get(), &first, 1, MSG_PEEK) < 0 && errno == EAGAIN) return false;
    client.encrypted = options_.tls && first == kTlsHandshake;
    client.stream = client.encrypted ? options_.tls->secure(std::move(client.socket), true)
                                     : std::make_unique<net::Stream>(std::move(client.socket));
    return true;
  }

  void receive(Client& client) {
    std::array<char, 8192> buffer;
    client.readable = true;
    for (std::size_t total = 0; client.readable && total < kBatchBytes;) {
      Inflow& inflow = client.inflow;
      const bool in_place = inflow.left > 0 && inflow.room;
      const iovec room = in_place ? iovec{inflow.room, inflow.left} : iovec{buffer.data(), buffer.size()};
      const std::size_t count = client.stream->receive({&room, 1});
      client.readable = count > 0;
      total += count;
      if (count > 0)
        in_place ? landed(client, count) : parse(client, client.inbox.append(buffer.data(), count));
    }
  }

  void parse(Client& client, std::string_view bytes) {
    if (Hello hello; !client.admitted && take(bytes, hello)) greet(client, hello);
    for (Request request; client.admitted && !bytes.empty();) {
      if (const std::size_t count = std::min(client.inflow.left, bytes.size())) {
        if (client.inflow.room) bytes.copy(reinterpret_cast<char*>(client.inflow.room), count);
        bytes.remove_prefix(count);
        landed(client, count);
      } else if (take(bytes, request)) {
        enter(client, request);
      } else {
        break;
      }
    }
    if (bytes.size() >= sizeof(Request)) throw Malformed("a request without admission");
    client.inbox.erase(0, client.inbox.size() - bytes.size());
  }

  void greet(Client& client, const Hello& hello) {
    const bool proven = !options_.tls || client.encrypted || redeem(hello.token);
    if (hello.magic != Hello{}.magic || hello.owner != id_ || !proven || client.token != Token{}) {
      throw Malformed("not a reader of this owner's");
    }
    if (hello.wants_token) {
      client.unsent = {&client.token_part, 1};
      if (options_.plain && client.encrypted) {
        client.token = {random_id(), random_id()};
        tokens_.emplace_back(client.token, Clock::now() + kAdmissionTime);
        if (tokens_.size() > kMostPendingConnections) tokens_.pop_front();
        return;
      }
    }
    client.admitted = true;
    loop_.cancel(client.deadline);
  }

  bool redeem(const Token& shown) {
    return std::erase_if(tokens_, [&, now = Clock::now()](const auto& issued) {
             const auto& [token, expiry] = issued;
             return ((token[0] ^ shown[0]) | (token[1] ^ shown[1])) == 0 && now < expiry;
           }) > 0;
  }

  void enter(Client& client, const Request& request) {
    const Verb verb = request.verb;
    const bool for_cards = verb >= Verb::kLocate;
    if (verb > Verb::kUnstage || (for_cards && verb != Verb::kOffer && !client.cards) ||
        client.waiting.size() + client.ready.size() + client.final_replies.size() >= kMostRequests) {
      throw Malformed("a request out of bounds");
    }
    if (request.serial == 0 ? verb == Verb::kVersion : verb == Verb::kOffer) {
      client.ready.push_back(request);
    } else if (request.serial == 0) {
      client.waiting.clear();
      client.ready.clear();
    } else if (brings_bytes(verb)) {
      expect(client, request);
    } else if (verb > Verb::kVersion && verb != Verb::kLocate) {
      const auto outcome =
          for_cards ? client.cards->stage(request, processors_) : registry_.perform(request, processors_);
      client.final_replies.push_back({request.serial, outcome.value, 0, outcome.status});
    } else {
      has_waiters_ = true;  // Set before the check below, or a version published in between would be missed.
      if (!promote(client, request)) client.waiting.push_back(request);
    }
  }

  void expect(Client& client, const Request& request) {
    if (request.size > kBatchBytes ||
        (request.verb == Verb::kAccept && request.size != sizeof(ConnectionInfo)))
      throw Malformed("a piece of the wrong size");
    Inflow& inflow = client.inflow = {.request = request, .left = request.size};
    if (request.verb == Verb::kAccept) {
      inflow.room = reinterpret_cast<std::byte*>(&client.info);
      return;
    }
    inflow.grant = registry_.grant(request);
    const Span& span = inflow.grant.span;
    inflow.room = span.device == kHost ? span.data : staging(client.inward, span.device);
    landed(client, 0);
  }

  void landed(Client& client, std::size_t count) {
    if (client.inflow.room) client.inflow.room += count;
    client.inflow.left -= count;
    if (client.inflow.left > 0) return;
    auto [request, grant, room, left] = std::exchange(client.inflow, {});
    if (request.verb == Verb::kAccept) {
      grant.status = client.cards->accept(client.info) ? Status::kOk : Status::kFailed;
    } else if (grant.span.device != kHost) {  // The kernel takes in the next piece meanwhile.
      processors_[grant.span.device].copy(grant.span.data, client.inward.data, grant.span.size);
      processors_.wait();
    }
    client.final_replies.push_back({.serial = request.serial, .status = grant.status});
  }

  // The final statuses of a batch's reads are sent at the head of the next batch, or alone if there is no
  // next one.
  void send(Client& client) {
    do {
      if (client.unsent.empty()) start_batch(client);
      net::advance(client.unsent, client.stream->send(client.unsent, !client.current().unconfirmed.empty()));
    } while (client.unsent.empty() && !client.has_more() &&
             !(client.current().unconfirmed.empty() && client.final_replies.empty()));
    if (client.unsent.empty()) client.current().in_use.clear();
  }

  void start_batch(Client& client) {
    // The versions are checked after the send, or an overwrite during it would be missed.
    std::atomic_thread_fence(std::memory_order_acquire);
    for (const auto& [request, value] : client.current().unconfirmed) {
      const bool held = registry_.version(request.slot) == request.version;
      client.final_replies.push_back({request.serial, value, 0, held ? Status::kOk : Status::kStale});
    }
    client.current().clear();
    client.sending = 1 - client.sending;
    Batch& batch = client.current();
    if (batch.empty()) fill(client, batch);
    batch.final_replies = std::exchange(client.final_replies, {});
    batch.parts[0] = {batch.final_replies.data(), batch.final_replies.size() * sizeof(Reply)};
    client.unsent = batch.parts;
    if (!batch.staged) return;
    processors_.wait();
    fill(client, client.next());
  }

  void fill(Client& client, Batch& batch) {
    std::vector<Span> to_sum;
    std::vector<Request> summed;
    for (std::size_t reads = 0, bytes = 0;
         reads < kBatchReads && bytes < kBatchBytes && !client.ready.empty(); ++reads) {
      Request& request = client.ready.front();
      if (request.serial == 0) {
        static std::array<std::byte, kPingBytes> padding;
        batch.add_piece(0, padding.data(), padding.size());
      } else if (request.verb == Verb::kVersion) {
        batch.add({request.serial, request.version});
      } else if (request.verb == Verb::kOffer || request.verb == Verb::kLocate) {
        add_for_cards(client, batch, request);
      } else if (const auto [status, region, span, value] = registry_.grant(request); status != Status::kOk) {
        batch.add({.serial = request.serial, .status = status});
      } else if (request.verb == Verb::kChecksum) {
        batch.in_use.push_back(region);
        to_sum.push_back(span);
        summed.push_back(request);
      } else {
        batch.in_use.push_back(region);
        const std::size_t size = std::min(span.size, kBatchBytes - bytes);
        if (size > 0) batch.add_piece(request.serial, on_host(batch, span.part(0, size), bytes), size);
        bytes += size;
        request.offset += size;
        request.size -= size;
        if (request.size > 0) break;
        batch.unconfirmed.emplace_back(request, 0);
      }
      client.ready.pop_front();
    }
    const auto sums = processors_.checksums(to_sum);
    for (std::size_t i = 0; i < sums.size(); ++i) batch.unconfirmed.emplace_back(summed[i], sums[i]);
  }

  void add_for_cards(Client& client, Batch& batch, Request request) {
    Status status = Status::kOk;
    if (request.verb == Verb::kOffer) {
      if (!client.cards) client.cards = make_rdma_service_(registry_, options_);
      client.info = client.cards->offer();
      batch.add_piece(request.serial, &client.info, sizeof client.info);
    } else {
      request.size = 0;
      const Registry::Grant grant = registry_.grant(request);
      status = grant.status;
      if (status == Status::kOk) {
        batch.locations.push_back(client.cards->locate(*grant.region, request));
        batch.add_piece(request.serial, &batch.locations.back(), sizeof(Location));
      }
    }
    batch.add({.serial = request.serial, .status = status});
  }

  std::byte* on_host(Batch& batch, Span piece, std::size_t place) {
    if (piece.device == kHost) return piece.data;
    batch.staged = true;
    std::byte* staged = staging(batch.staging, piece.device) + place;
    processors_[piece.device].copy(staged, piece.data, piece.size);
    return staged;
  }

  std::byte* staging(Span& held, int device) {
    if (held.data) return held.data;
    if (spare_staging_.empty()) spare_staging_.push_back(processors_[device].staging(kBatchBytes));
    held = spare_staging_.back();
    spare_staging_.pop_back();
    return held.data;
  }

  Registry& registry_;
  const Options options_;
  const MakeRdmaService make_rdma_service_;
  const std::uint64_t id_ = random_id();
  std::string address_;
  std::atomic<bool> has_waiters_ = false;
  std::atomic<bool> review_due_ = false;

  // For the loop's thread alone.
  Fd listener_;
  net::Loop::Watch listening_{};
  Clients clients_;  // The oldest first.
  std::deque<std::pair<Token, Clock::time_point>> tokens_;
  Processors processors_;
  std::vector<Span> spare_staging_;  // Pooled, since freeing it would wait for the whole device.
  net::Loop loop_;
};

}  // namespace

std::unique_ptr<Listener> make_listener(Registry& registry, const Options& options,
                                        MakeRdmaService make_rdma_service) {
  return std::make_unique<TcpListener>(registry, options, make_rdma_service);
}

}  // namespace viceroy::memory::tcp
