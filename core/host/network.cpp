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
enum class Tag : char { none = 0, hello = 'H', record = 'R', ack = 'A', bye = 'B', fetch = 'F', names = 'N' };

constexpr std::uint32_t kVersion = 4;
constexpr int kTicksPerTimeout = 12;
constexpr std::size_t kAckBytes = std::size_t{1} << 20;
constexpr auto kGreetingTimeout = 10s;
constexpr auto kRefusalTimeout = 2s;       // Where nobody listens for this long, the agent has died.
constexpr auto kStillLostTimeout = 100ms;  // The same, for a host that has been lost before.
constexpr auto kReportLife = 2s;     // How long another host's report of a loss may precede the link's end.
constexpr auto kRedialTimeout = 1s;  // How long a new link may then take to prove the report wrong.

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

// Zero if the segment cannot be read. The channel meets the same error when it sends it, and reports it then.
std::uint64_t size_of(const Fd& segment) try {
  return net::Segment(segment.get()).bytes().size();
} catch (const std::exception&) {
  return 0;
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

// The news that a host is lost. A host's name does not say whose link failed, since the host may be reached
// through another, or may have restarted.
struct Network::Loss {
  Cause cause;
  std::uint64_t agent = 0;  // The peer of the session that was lost, if it ever answered.
  VICEROY_FIELDS(cause, agent)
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
  Strings names;  // The peer's own, as opposed to those of hosts that are reached through it.
  bool flush_due = false;
  std::size_t unacknowledged = 0;
  // Silence is counted in ticks and not read from a clock, so that a pause of this process is not blamed on
  // the peer.
  int silent_ticks = 0;
  int link_ticks = 0;
  std::string trouble = "nothing arrived";
  // Another host has reported the peer lost, while this link still seemed to work.
  std::optional<Cause> report;
  net::Clock::time_point report_expiry;

  // For the end that dials.
  std::string address;
  std::string resolved;
  net::Limits limits;
  std::future<Strings> lookup;
  std::optional<net::Clock::time_point> patient_until;
  std::optional<net::Clock::time_point> refused_since;
  milliseconds pause{};

  // Which of these hosts, all reached by this session, is the peer itself. Empty if none is. Until the peer
  // has answered, the first is taken for it, as is right if each host has its own tunnel.
  std::string peer_among(const Strings& hosts) const {
    const auto found = std::ranges::find_if(hosts, [&](const std::string& host) {
      return host == address || std::ranges::find(names, host) != names.end();
    });
    if (found != hosts.end()) return *found;
    return agent == 0 ? hosts.front() : "";
  }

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
      defaults_{.access = access},
      forwarder_(loop, limits_for(access), wire::encode(Tag::fetch)) {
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

const Network::SessionPtr& Network::route_to(const std::string& host) {
  if (const auto route = routes_.find(host); route != routes_.end()) return route->second;
  const auto settings = expected_.find(host);
  const bool relayed = settings != expected_.end() && !settings->second.via.empty();
  const std::string& via = relayed ? settings->second.via : gateway_.empty() ? host : gateway_;
  if (!routes_.contains(via)) routes_[via] = open(via);
  return routes_.try_emplace(host, routes_.at(via)).first->second;
}

void Network::send(Packet packet) {
  const Envelope& envelope = packet.envelope;
  if (!listener_) return;
  if (!envelope.hosts.empty()) return send_to_many(packet, nullptr);
  if (envelope.is_notice() && !routes_.contains(envelope.host)) return;
  const SessionPtr& session = route_to(envelope.host);
  session->channel.push(std::move(packet));
  pump(session);
}

// Each session carries one packet, for all the hosts that are reached through it. So every packet has its
// place in its session's order, wherever the bytes of its segment come from.
void Network::send_to_many(const Packet& packet, const SessionPtr& source) {
  const Envelope& all = packet.envelope;
  if (!packet.attached || all.kind != Envelope::Kind::bulk || all.hosts.size() != all.to.size())
    throw Malformed("an envelope that cannot go to several hosts");
  std::vector<std::pair<SessionPtr, Packet>> parts;
  std::map<SessionPtr, std::size_t> part_of;
  for (std::size_t i = 0; i < all.to.size(); ++i) {
    const std::string& host = all.hosts[i];
    const auto with = [&](const std::string& to, std::vector<Target> targets) {
      return Packet{{all.kind, all.from, to, std::move(targets)}, packet.body, packet.attached};
    };
    if (is_here(host)) {
      handlers_.on_packet(with(host, {all.to[i]}));
    } else if (!leads_back(host, source)) {
      const auto [part, fresh] = part_of.try_emplace(route_to(host), parts.size());
      if (fresh) parts.emplace_back(part->first, with({}, {}));
      Envelope& envelope = parts[part->second].second.envelope;
      envelope.to.push_back(all.to[i]);
      envelope.hosts.push_back(host);
    }
  }
  // Hosts that others cannot dial, and those whose link is down, take no part in the forwarding. A parent
  // goes by its host's name, since the session's address may be this machine's end of a tunnel.
  // Only the session's peer gets the offer, so a host behind it must not be named in its place.
  const auto name = [](const auto& part) { return part.first->peer_among(part.second.envelope.hosts); };
  const auto others = std::ranges::stable_partition(parts, [&](const auto& part) {
    return name(part).starts_with("tcp://") && (part.first->live || part.first->agent == 0);
  });
  Strings names;
  std::transform(parts.begin(), others.begin(), std::back_inserter(names), name);
  const std::vector<Offer> offers = plan_forwarding(names, names.size() > 1 ? size_of(*packet.attached) : 0);
  for (std::size_t i = 0; auto& [session, part] : parts) {
    session->channel.push(std::move(part), i < offers.size() ? std::optional(offers[i++]) : std::nullopt);
    pump(session);
  }
}

// Records are written once the loop has read all that is ready, so many procs' replies leave together.
void Network::pump(const SessionPtr& session) {
  if (!session->live || std::exchange(session->flush_due, true)) return;
  to_flush_.push_back(session);
  if (!batching_ && to_flush_.size() == 1) loop_.post([this] { flush(); });
}

void Network::batch(const net::Task& task) {
  batching_ = true;
  task();
  batching_ = false;
  flush();
}

void Network::flush() {
  const std::string tag = wire::encode(Tag::record);
  for (const SessionPtr& session : std::exchange(to_flush_, {})) {
    session->flush_due = false;
    if (!session->live) continue;
    try {
      while (const auto record = session->channel.next()) session->link->send({tag, *record, nullptr, true});
      session->link->flush();
    } catch (const std::exception& error) {
      lose(session, {.text = std::string("a message could not be sent to its host: ") + error.what()});
    }
  }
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

void Network::add_name(const std::string& name) {
  if (!names_.insert(name).second) return;
  for (const SessionPtr& session : sessions_) {
    if (session->live) send_names(*session);
  }
}

void Network::send_names(const PeerSession& session) const {
  session.link->send(tagged(Tag::names, Strings(names_.begin(), names_.end())));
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
  session->link->start(handlers_of(session));
}

// The first frame says whether the link is a session's, or that of a host which fetches a message.
void Network::accept(const std::shared_ptr<net::Link>& link) {
  const auto deadline = loop_.after(kGreetingTimeout, [link] { link->close(); });
  const auto on_first = [this, link, deadline](std::string_view frame) -> net::Link::Handlers {
    const auto tag = wire::get<Tag>(frame);
    if (tag != Tag::hello && tag != Tag::fetch) throw Malformed("expected a greeting");
    loop_.cancel(deadline);
    if (tag == Tag::fetch) return forwarder_.serve(link, frame);
    if (frame.starts_with(wire::encode(kVersion)))
      return handlers_of(greet(link, wire::decode<Hello>(frame)));
    link->send(tagged(Tag::bye, Cause{.text = "its host runs another version of Viceroy"}));
    link->close();
    return {};
  };
  const auto later = std::make_shared<net::Link::Handlers>();
  link->start({[=](std::string_view frame) {
                 later->on_frame ? later->on_frame(frame) : void(*later = on_first(frame));
               },
               [=, this](const std::string& reason) {
                 later->on_close ? later->on_close(reason) : loop_.cancel(deadline);
               }});
}

net::Link::Handlers Network::handlers_of(const SessionPtr& session) {
  if (!session) return {};
  return {[this, session](std::string_view frame) { on_frame(session, frame); },
          [this, session](const std::string& reason) { on_close(session, reason); }};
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
    add_name(hello.dialled);
    defaults_.timeout_ms = hello.timeout_ms;
  }
  session->channel.resume(hello.received);
  if (session->link) session->link->close();
  session->link = link;
  session->attempt = hello.attempt;
  session->live = true;
  session->report.reset();
  session->silent_ticks = session->link_ticks = 0;
  link->send(tagged(Tag::hello, Hello{.agent = id_, .received = session->channel.received()}));
  send_names(*session);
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
  if (session->live && tag == Tag::names) {
    session->names = wire::decode<Strings>(frame);
    return;
  }
  if (session->live || tag != Tag::hello) throw Malformed("a frame out of turn");
  const auto hello = wire::decode<Hello>(frame);
  if (hello.agent == id_) {
    add_name(session->address);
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
  session->report.reset();
  send_names(*session);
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
  if (const auto offered = session->channel.take_offered()) {
    forwarder_.begin(offered, [this, session] {
      session->channel.ask_for_rest();
      pump(session);
    });
  }
  if (session->channel.backlog() > 0) pump(session);  // The record may have answered an offer.
  if (!packet) return;
  const Envelope& envelope = packet->envelope;
  if (envelope.to.empty()) return on_host_news(session, *packet);
  // Replies return over the session that brought the request, so other hosts need not be able to dial a
  // client.
  if (!is_here(envelope.from.host)) learn_route(envelope.from.host, session);
  if (!envelope.hosts.empty()) return send_to_many(*packet, session);
  if (!leads_back(envelope.host, session)) handlers_.on_packet(std::move(*packet));
}

// Passing a packet on to such a host would return it to the peer that it came from, for ever.
bool Network::leads_back(const std::string& host, const SessionPtr& source) const {
  const auto onward = routes_.find(host);
  return !is_here(host) && onward != routes_.end() && onward->second == source;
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
  const auto loss = wire::decode<Loss>(news.body);
  const SessionPtr ours = route->second;
  if (ours == session) {
    routes_.erase(route);
    return announce(host, loss);
  }
  if (loss.agent == 0 || loss.agent != ours->agent) return;
  // If our link to that agent is down too, give it up now. Otherwise messages for its restarted agent would
  // go into the dead session.
  if (!ours->live) return lose(ours, loss.cause);
  // A dying agent's sockets close one after another, so the news can come just before our own link ends.
  ours->report = loss.cause;
  ours->report_expiry = net::Clock::now() + kReportLife;
}

void Network::on_close(const SessionPtr& session, const std::string& reason) {
  if (session->link) std::exchange(session->link, nullptr)->close();
  const bool was_live = std::exchange(session->live, false);
  if (was_live && session->report && net::Clock::now() < session->report_expiry) {
    if (session->address.empty() || session->local) return lose(session, *session->report);
    // The host that reported the loss may only have been cut off from the peer, so this end dials again
    // first.
    loop_.after(kRedialTimeout, [this, session] {
      if (session->report && !session->live) lose(session, *session->report);
    });
  }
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
  if (const Arrival* arrival = session->channel.arrival()) forwarder_.abandon(*arrival);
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
  for (const std::string& host : hosts) announce(host, {cause, session->agent});
}

void Network::announce(const std::string& host, Loss loss) {
  lost_.put(host, true);
  if (loss.cause.host.empty()) loss.cause.host = host;
  for (const SessionPtr& session : sessions_) {
    session->channel.push({{Envelope::Kind::gone, agent_of(host)}, wire::encode(loss)});
    pump(session);
  }
  handlers_.on_lost(host, loss.cause);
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
