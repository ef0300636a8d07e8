#include "host/network.h"

#include <algorithm>
#include <future>
#include <system_error>

#include "base/random.h"
#include "host/reliable_channel.h"
#include "net/socket.h"

namespace viceroy::host {
namespace {

using namespace std::chrono_literals;
using std::chrono::milliseconds;

// The first byte of every frame between agents.
enum class Tag : char { none = 0, hello = 'H', record = 'R', ack = 'A', bye = 'B' };

constexpr std::uint32_t kVersion = 3;
constexpr int kTicksPerTimeout = 12;
constexpr std::size_t kAckBytes = std::size_t{1} << 20;
constexpr auto kGreetingTimeout = 10s;
constexpr auto kRefusalTimeout = 2s;       // Where nobody listens for this long, the agent has died.
constexpr auto kStillLostTimeout = 100ms;  // The same, for a host that has been lost before.

template <class T>
std::string tagged(Tag tag, const T& value) {
  return wire::encode(tag) + wire::encode(value);
}

net::Limits limits_for(const Access& access) {
  net::Limits limits = kLimits;
  limits.open = access.open;
  if (access.credentials) limits.tls = std::make_shared<net::TlsContext>(*access.credentials);
  return limits;
}

bool mentions(const std::string& reason, const char* words) {
  return reason.find(words) != std::string::npos;
}

}  // namespace

// Sent by the dialler, and answered in kind.
struct Network::Hello {
  std::uint32_t version = kVersion;
  std::uint64_t agent = 0;
  std::uint64_t session = 0;
  std::uint64_t attempt = 0;
  bool resuming = false;
  std::uint64_t received = 0;
  std::uint32_t timeout_ms = 0;
  std::string dialled;
  VICEROY_FIELDS(version, agent, session, attempt, resuming, received, timeout_ms, dialled)
};

struct Network::PeerSession {
  std::uint64_t id = random_id();
  std::uint64_t agent = 0;  // The peer, once it has answered.
  std::uint64_t attempt = 0;
  milliseconds timeout{};
  ReliableChannel channel;
  std::shared_ptr<net::Link> link;
  bool live = false;  // Greetings have been exchanged on this link.
  bool removed = false;
  bool local = false;
  std::string dialled_us_as;
  bool flush_due = false;
  std::size_t unacknowledged = 0;
  // Silence is counted in ticks and not read from a clock, so that a pause of this process is not blamed on
  // the peer.
  int silent_ticks = 0;
  int link_ticks = 0;
  std::string trouble = "nothing arrived";

  // For the end that dials.
  std::string address;
  std::string resolved;
  net::Limits limits;
  std::future<Strings> lookup;
  std::optional<net::Clock::time_point> patient_until;
  std::optional<net::Clock::time_point> refused_since;
  milliseconds pause{};

  std::string peer() const {
    if (address.empty()) return "its host";
    return "host " + address + (resolved.empty() || resolved == address ? "" : " (" + resolved + ")");
  }
};

Network::Network(net::Loop& loop, std::string address, Fd listener, const Access& access, Handlers handlers)
    : loop_(loop),
      id_(random_id()),
      address_(std::move(address)),
      handlers_(std::move(handlers)),
      names_{address_},
      defaults_{.access = access} {
  listener_.emplace(
      loop, std::move(listener), address_, [this](const auto& link) { accept(link); }, limits_for(access));
}

Network::~Network() = default;

void Network::expect(const Attach& attach) {
  expected_[attach.address] = attach;
  if (attach.gateway) gateway_ = attach.address;
  // A client has no credentials of its own. For a host that it has not attached itself, it uses those of the
  // latest Attach.
  if (address_.starts_with("ipc://")) defaults_.access = attach.access;
}

Strings Network::reached() const {
  Strings hosts;
  for (const auto& [host, session] : routes_) {
    if (session->agent != 0) hosts.push_back(host);
  }
  return hosts;
}

std::size_t Network::backlog(const std::string& host) const {
  const auto route = routes_.find(host);
  return route == routes_.end() ? 0 : route->second->channel.backlog();
}

void Network::send(Packet packet) {
  const std::string host = packet.envelope.host;
  auto route = routes_.find(host);
  if (route == routes_.end()) {
    if (packet.envelope.is_notice() || !listener_) return;
    const auto settings = expected_.find(host);
    const bool relayed = settings != expected_.end() && !settings->second.via.empty();
    const std::string& via = relayed ? settings->second.via : gateway_.empty() ? host : gateway_;
    if (!routes_.contains(via)) routes_[via] = open(via);
    route = routes_.try_emplace(host, routes_.at(via)).first;
  }
  route->second->channel.push(std::move(packet));
  pump(route->second);
}

// Records are written once the loop has read all that is ready, so many procs' replies leave together.
void Network::pump(const SessionPtr& session) {
  if (!session->live || std::exchange(session->flush_due, true)) return;
  loop_.post([this, session] {
    session->flush_due = false;
    if (!session->live) return;
    try {
      const std::string tag = wire::encode(Tag::record);
      while (const auto record = session->channel.next()) session->link->send({tag, *record, nullptr, true});
      session->link->flush();
    } catch (const std::exception& error) {
      lose(session, {.text = std::string("a message could not be sent to its host: ") + error.what()});
    }
  });
}

Network::SessionPtr Network::add_session(std::uint32_t timeout_ms) {
  const SessionPtr& session = sessions_.emplace_back(std::make_shared<PeerSession>());
  session->timeout = milliseconds(std::max<std::uint32_t>(timeout_ms, 120));
  loop_.after(session->timeout / kTicksPerTimeout, [this, session] { tick(session); });
  return session;
}

Network::SessionPtr Network::open(const std::string& host) {
  const auto known = expected_.find(host);
  Attach& settings = known != expected_.end() ? known->second : defaults_;
  SessionPtr session = add_session(settings.timeout_ms);
  session->address = host;
  session->limits = limits_for(settings.access);
  // A newly attached worker may not be listening yet, so its first session waits for it. Later sessions do
  // not.
  if (settings.patience_ms > 0)
    session->patient_until = net::Clock::now() + milliseconds(std::exchange(settings.patience_ms, 0));
  session->local = host.starts_with("ipc://");
  loop_.post([this, session] { dial(session); });
  return session;
}

void Network::dial(const SessionPtr& session) {
  if (session->removed) return;
  // The lookup runs on another thread. A name server can take seconds, and the loop must keep sending
  // heartbeats.
  if (!session->lookup.valid())
    session->lookup = std::async(std::launch::async, net::look_up, session->address);
  if (session->lookup.wait_for(1ms) != std::future_status::ready) {
    loop_.after(10ms, [this, session] { dial(session); });
    return;
  }
  try {
    const Strings found = session->lookup.get();
    session->resolved = found.at(session->attempt++ % found.size());
    session->link = net::Link::connect(loop_, session->resolved, session->limits);
  } catch (const std::invalid_argument& error) {
    return lose(session, {.text = error.what()});
  } catch (const std::system_error& error) {
    return on_close(session, error.what());
  }
  session->link_ticks = 0;
  session->link->send(tagged(
      Tag::hello,
      Hello{kVersion, id_, session->id, session->attempt, session->agent != 0, session->channel.received(),
            static_cast<std::uint32_t>(session->timeout.count()), session->address}));
  session->link->start({[this, session](std::string_view frame) { on_frame(session, frame); },
                        [this, session](const std::string& reason) { on_close(session, reason); }});
}

void Network::accept(const std::shared_ptr<net::Link>& link) {
  const auto session = std::make_shared<SessionPtr>();
  const auto deadline = loop_.after(kGreetingTimeout, [link] { link->close(); });
  const auto on_first = [this, link, deadline](std::string_view frame) {
    if (wire::get<Tag>(frame) != Tag::hello) throw Malformed("expected a greeting");
    loop_.cancel(deadline);
    if (frame.starts_with(wire::encode(kVersion))) return greet(link, wire::decode<Hello>(frame));
    link->send(tagged(Tag::bye, Cause{.text = "its host runs another version of Viceroy"}));
    link->close();
    return SessionPtr();
  };
  link->start({[=, this](std::string_view frame) {
                 *session ? on_frame(*session, frame) : void(*session = on_first(frame));
               },
               [=, this](const std::string& reason) {
                 *session ? on_close(*session, reason) : loop_.cancel(deadline);
               }});
}

Network::SessionPtr Network::greet(const std::shared_ptr<net::Link>& link, const Hello& hello) {
  const auto found =
      std::ranges::find(sessions_, hello.session, [](const SessionPtr& session) { return session->id; });
  SessionPtr session = found == sessions_.end() ? nullptr : *found;
  const bool itself = hello.agent == id_;
  const bool forgotten = !session && hello.resuming;
  if (itself) link->send(tagged(Tag::hello, hello));
  if (forgotten)
    link->send(tagged(Tag::bye, Cause{.text = "its host has restarted, or has given this one up"}));
  // A greeting from a link that the dialler has since abandoned must not displace the newer one.
  if (itself || forgotten || (session && hello.attempt <= session->attempt)) {
    link->close();
    return nullptr;
  }
  if (!session) {
    // If that agent dials again by the same name, it has given up the old session and all that it carried.
    for (const SessionPtr& old : std::list(sessions_)) {
      if (old->agent == hello.agent && old->dialled_us_as == hello.dialled)
        lose(old, {.text = "its host gave this one up"});
    }
    session = add_session(hello.timeout_ms);
    session->id = hello.session;
    session->agent = hello.agent;
    session->dialled_us_as = hello.dialled;
    session->local = address_.starts_with("ipc://");
    names_.insert(hello.dialled);
    defaults_.timeout_ms = hello.timeout_ms;
  }
  session->channel.resume(hello.received);
  if (session->link) session->link->close();
  session->link = link;
  session->attempt = hello.attempt;
  session->live = true;
  session->silent_ticks = session->link_ticks = 0;
  link->send(tagged(Tag::hello, Hello{.agent = id_, .received = session->channel.received()}));
  pump(session);
  return session;
}

void Network::on_frame(const SessionPtr& session, std::string_view frame) {
  session->silent_ticks = session->link_ticks = 0;
  const auto tag = wire::get<Tag>(frame);
  if (tag == Tag::bye) return lose(session, wire::decode<Cause>(frame));
  if (session->live && tag == Tag::record) return on_record(session, frame);
  if (session->live && tag == Tag::ack) {
    session->channel.acknowledge(wire::decode<std::uint64_t>(frame));
    return pump(session);
  }
  if (session->live || tag != Tag::hello) throw Malformed("a frame out of turn");
  const auto hello = wire::decode<Hello>(frame);
  if (hello.agent == id_) {
    names_.insert(session->address);
    remove(session);
    std::erase_if(routes_, [&](const auto& route) { return route.second == session; });
    for (Packet& packet : session->channel.take_unsent()) handlers_.on_packet(std::move(packet));
    return;
  }
  session->channel.resume(hello.received);
  for (const auto& [host, way] : routes_) {
    if (session->agent != 0 || way == session || !host.starts_with("ipc://")) continue;
    way->channel.push({{.from = agent_of(session->address)}});
    pump(way);
  }
  session->agent = hello.agent;
  session->live = true;
  session->trouble = "nothing arrived";
  session->patient_until = {};
  session->refused_since.reset();
  session->pause = {};
  pump(session);
}

void Network::on_record(const SessionPtr& session, std::string_view record) {
  std::optional<Packet> packet;
  try {
    packet = session->channel.receive(record);
  } catch (const std::system_error& error) {
    throw Malformed(error.what());
  }
  session->unacknowledged += record.size();
  if (session->unacknowledged >= kAckBytes) {
    session->unacknowledged = 0;
    session->link->send(tagged(Tag::ack, session->channel.received()));
  }
  if (!packet) return;
  const Envelope& envelope = packet->envelope;
  if (envelope.to.empty()) return on_host_news(session, *packet);
  // Replies return over the session that brought the request, so other hosts need not be able to dial a
  // client.
  if (!is_here(envelope.from.host)) learn_route(envelope.from.host, session);
  const auto onward = routes_.find(envelope.host);
  if (!is_here(envelope.host) && onward != routes_.end() && onward->second == session)
    return;  // Forwarding it would send it back to the same peer, for ever.
  handlers_.on_packet(std::move(*packet));
}

void Network::learn_route(const std::string& host, const SessionPtr& session) {
  const SessionPtr known = routes_.try_emplace(host, session).first->second;
  // This agent may have been dialling a client's ipc:// address, which cannot work from another machine. The
  // packets that are queued for it move to the session over which the client was heard.
  if (known->agent != 0 || !known->local || known->address != host || host == gateway_) return;
  remove(known);
  routes_[host] = session;
  for (Packet& packet : known->channel.take_unsent()) session->channel.push(std::move(packet));
  pump(session);
}

// A peer has lost a host, or has reached one.
void Network::on_host_news(const SessionPtr& session, const Packet& news) {
  const std::string& host = news.envelope.from.host;
  const auto route = routes_.find(host);
  if (!news.envelope.is_notice()) {
    // That host may have restarted. Its agent cannot dial a client, so the client sends it a command, from
    // which it learns the route.
    if (route != routes_.end() || !expected_.contains(host) || is_here(host)) return;
    return send({{.from = agent_of(address_), .host = host, .to = {{agent_of(host).id}}},
                 wire::encode(Command{.what = Describe{}})});
  }
  if (route == routes_.end()) return;
  const auto cause = wire::decode<Cause>(news.body);
  const SessionPtr ours = route->second;
  if (ours == session) {
    routes_.erase(route);
    announce(host, cause);
  } else if (ours->agent != 0 && !ours->live) {
    // Our link to that host is down too, so give it up now. Otherwise messages for its restarted agent would
    // go into the dead session.
    lose(ours, cause);
  }
}

void Network::on_close(const SessionPtr& session, const std::string& reason) {
  if (session->link) std::exchange(session->link, nullptr)->close();
  const bool was_live = std::exchange(session->live, false);
  session->trouble = reason;
  const std::string host = session->peer();
  // A TLS server answers plain frames with an alert, which the decoder sees as an incomplete frame.
  if (session->agent == 0 && !session->limits.tls && mentions(reason, "middle of a frame")) {
    return lose(session, {.text = host + " refused the link; it may need credentials"});
  }
  // Dialling again would not help. A local link breaks only when its peer ends, and a bad frame would be sent
  // again.
  if (reason.starts_with("malformed") || (was_live && session->local)) {
    return lose(session, {.text = "the link to " + host + " ended: " + reason});
  }
  if (session->address.empty()) return;  // The peer dialled this session, so it will dial again.
  const auto now = net::Clock::now();
  if (!mentions(reason, "refused") && !mentions(reason, "No such file")) {
    session->refused_since.reset();
  } else if (!session->refused_since) {
    session->refused_since = now;
  } else if (!session->patient_until &&
             now - *session->refused_since >= (session->agent == 0 && lost_.find(session->address) != nullptr
                                                   ? kStillLostTimeout
                                                   : kRefusalTimeout)) {
    return lose(session, {.text = "nobody listens at " + host + ": " + reason});
  }
  loop_.after(session->pause, [this, session] { dial(session); });
  session->pause = std::clamp<milliseconds>(2 * session->pause, 5ms, 250ms);
}

void Network::tick(const SessionPtr& session) {
  if (session->removed) return;
  if (session->patient_until ? net::Clock::now() >= *session->patient_until
                             : ++session->silent_ticks > kTicksPerTimeout) {
    return lose(session,
                {.text = session->peer() + (session->agent == 0 ? " did not answer: " : " fell silent: ") +
                         session->trouble});
  }
  if (session->live) session->link->send(tagged(Tag::ack, session->channel.received()));
  // A link can go silent while its host lives, so a new link is tried before the host is declared lost.
  if (session->link && !session->local && !session->address.empty() &&
      ++session->link_ticks > kTicksPerTimeout / 2) {
    on_close(session, "nothing arrived");
  }
  loop_.after(session->timeout / kTicksPerTimeout, [this, session] { tick(session); });
}

void Network::remove(const SessionPtr& session) {
  session->removed = true;
  session->live = false;
  if (session->link) std::exchange(session->link, nullptr)->close();
  sessions_.remove(session);
}

// Two agents that dialled each other have two sessions, and both are removed.
void Network::lose(const SessionPtr& session, const Cause& cause) {
  if (session->removed) return;
  for (const SessionPtr& other : std::list(sessions_)) {
    if (other != session && (other->agent == 0 || other->agent != session->agent)) continue;
    if (other->live) other->link->send(tagged(Tag::bye, Cause{.text = "its host gave this one up"}));
    remove(other);
  }
  Strings hosts;
  std::erase_if(routes_, [&](const auto& route) {
    if (route.second->removed) hosts.push_back(route.first);
    return route.second->removed;
  });
  for (const std::string& host : hosts) announce(host, cause);
}

void Network::announce(const std::string& host, const Cause& cause) {
  lost_.put(host, true);
  Cause placed = cause;
  if (placed.host.empty()) placed.host = host;
  for (const SessionPtr& session : sessions_) {
    session->channel.push({{Envelope::Kind::gone, agent_of(host)}, wire::encode(placed)});
    pump(session);
  }
  handlers_.on_lost(host, placed);
}

void Network::leave(const Cause& cause) {
  listener_.reset();
  routes_.clear();
  for (const SessionPtr& session : std::list(sessions_)) {
    if (session->live) {
      session->link->send(tagged(Tag::bye, cause));
      leaving_.push_back(session->link);
    }
    remove(session);
  }
}

bool Network::flushed() const {
  return std::ranges::all_of(leaving_, [](const auto& link) { return link->queued() == 0; });
}

}  // namespace viceroy::host
