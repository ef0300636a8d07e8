// A node's casts, calls, commands and replies.
#include <numeric>

#include "actor/node.h"
#include "net/socket.h"

namespace viceroy::actor {
namespace {

using namespace std::chrono_literals;
using host::Envelope;

// Sends that follow one another this closely, with no wait between, share system calls.
constexpr auto kBurstGap = 50us;
constexpr std::size_t kBurstStart = 8;
constexpr auto kLongestHold = 500us;

}  // namespace

void Node::write(const std::shared_ptr<net::Link>& link, net::Link::Frame frame) {
  frame.hold = burst_ >= kBurstStart && !frame.attached;
  link->send(frame);
  if (!frame.hold) return;
  held_.insert(link);
  if (std::exchange(release_due_, true)) return;
  loop_.after(kLongestHold, [this] {
    const std::scoped_lock lock(mutex_);
    release_due_ = false;
    const std::size_t burst = burst_;
    release_held();
    burst_ = burst;
  });
}

void Node::release_held() {
  burst_ = 0;
  if (held_.empty()) return;
  for (const auto& link : held_) link->flush();
  held_.clear();
}

// A proc is always reached by the same route, which keeps messages in order: directly on this host, and
// otherwise through the agents, with one envelope for all of a host's procs. A segment has one envelope for
// all hosts, so that the agent can have them forward it to each other.
void Node::transmit(std::span<const ProcRef> procs, Header header, const Payload& payload) {
  const auto now = net::Clock::now();
  burst_ = now - std::exchange(last_send_, now) < kBurstGap ? burst_ + 1 : 0;
  header.bulk = payload.bulk != nullptr;
  const bool counted = is_counted(header);
  const bool one_way = counted && header.sender != kNoSender && !supervisor_.owns(header.actor);
  Envelope envelope{.kind = header.bulk ? Envelope::Kind::bulk : Envelope::Kind::message};
  for (std::size_t i = 0; i < procs.size(); ++i, ++header.rank) {
    const PeerPtr& to = peer(procs[i]);
    if (counted) to->unread[header.actor] += payload.size + kMessageOverhead;
    if (one_way) to->one_way[header.sender] = header.actor;
    if (to == self_) {
      receive({header, self_, std::string(payload.bytes),
               header.bulk ? std::make_shared<net::Segment>(payload.bulk->get()) : nullptr});
    } else if (to->ref.host == self().host) {
      if (to->links.empty()) {
        // The agent hands the other end over once the proc exists. Until then the socket holds what is sent.
        auto [ours, theirs] = net::socket_pair();
        const Envelope request{Envelope::Kind::connect, {}, self().host, {{to->ref.id}}};
        agent_->send({wire::encode(request), {}, std::make_shared<Fd>(std::move(theirs))});
        add_link(to, std::move(ours));
      }
      write(to->links[0], {wire::encode(header), payload.bytes, payload.bulk});
    } else {
      envelope.to.push_back({to->ref.id, header.rank});
      if (header.bulk) {
        envelope.hosts.push_back(procs[i].host);
        continue;
      }
      if (i + 1 < procs.size() && procs[i + 1].host == procs[i].host) continue;
      envelope.host = procs[i].host;
      write(agent_, {wire::encode(envelope) + wire::encode(header), payload.bytes, payload.bulk});
      envelope.to.clear();
    }
  }
  if (!envelope.hosts.empty())
    write(agent_, {wire::encode(envelope) + wire::encode(header), payload.bytes, payload.bulk});
}

void Node::tell(const PeerPtr& peer, Header header, std::string_view bytes) {
  if (!peer->gone) transmit({&peer->ref, 1}, std::move(header), {bytes, nullptr, bytes.size()});
}

const ProcRef* Node::over_limit(const Cast& cast) {
  if (!is_counted(cast.header)) return nullptr;
  for (const ProcRef& proc : *cast.procs) {
    // The receiver credits only whole batches, so it may have taken up to one batch without saying so.
    const std::size_t unread = peer(proc)->unread[cast.header.actor];
    if (unread >= kCreditBatch && unread >= cast.queue_limit) return &proc;
  }
  return nullptr;
}

void Node::send(const Cast& cast) {
  const std::scoped_lock lock(mutex_);
  if (const ProcRef* full = over_limit(cast)) {
    throw QueueFull("the receiver in proc " + std::to_string(full->id.rank) + " has not yet read " +
                    std::to_string(peer(*full)->unread[cast.header.actor]) +
                    " bytes from this process, and the limit is " + std::to_string(cast.queue_limit));
  }
  // The ranks are revived under the same lock as the spawn is sent. Otherwise a call could come between the
  // two, or a failure be missed.
  if (cast.header.kind == Kind::spawn) {
    Ranks ranks(cast.procs->size());
    std::iota(ranks.begin(), ranks.end(), cast.header.rank);
    supervisor_.revive(cast.header.actor, ranks);
  }
  transmit(*cast.procs, cast.header, cast.payload);
}

std::shared_ptr<Call> Node::open_call(MeshId actor, Procs procs, std::uint32_t first_rank,
                                      const CallOptions& options) {
  const std::shared_ptr<Call> call(new Call, [this](Call* dropped) {
    if (dropped->born != generation()) return;
    std::unique_lock lock(mutex_);
    calls_.erase(dropped->port);
    lock.unlock();
    const bool over = dropped->replies.size() == dropped->answered.size();
    if (over && dropped->deadline != net::Loop::Timer::none) loop_.cancel(dropped->deadline);
    delete dropped;
  });
  call->actor = actor;
  call->answered.resize(procs->size());
  call->procs = std::move(procs);
  call->first_rank = first_rank;
  call->settle = options.settle;
  const std::scoped_lock lock(mutex_);
  call->port = ++last_port_;
  calls_[call->port] = call.get();
  if (!options.timeout) return call;
  call->deadline = loop_.after(*options.timeout, [this, actor, port = call->port, procs = call->procs] {
    const std::scoped_lock lock(mutex_);
    if (calls_.contains(port)) return void(cancel_locked(*calls_.at(port), "deadline"));
    for (const ProcRef& proc : *procs) withdraw(proc, actor, port);  // Nobody holds the future any more.
  });
  return call;
}

std::shared_ptr<Call> Node::call(Cast cast, const CallOptions& options) {
  auto call = open_call(cast.header.actor, cast.procs, cast.header.rank, options);
  cast.header.port = call->port;
  cast.header.sender = kNoSender;
  send(cast);
  return call;
}

std::shared_ptr<Call> Node::command(const host::Strings& hosts, std::vector<host::Command> commands,
                                    const CallOptions& options) {
  auto agents = std::make_shared<std::vector<ProcRef>>();
  for (const std::string& host : hosts) agents->push_back(host::agent_of(host));
  auto call = open_call(0, agents, 0, options);
  const std::scoped_lock lock(mutex_);
  for (std::uint32_t i = 0; i < hosts.size(); ++i) {
    commands.at(i).port = call->port;
    const Envelope envelope{.host = hosts[i], .to = {{peer((*agents)[i])->ref.id, i}}};
    agent_->send({wire::encode(envelope), wire::encode(commands[i])});
  }
  return call;
}

void Node::reply_to_probe(host::ProbeReply probe_reply) {
  const Envelope envelope{.host = self().host, .to = {{host::agent_of(self().host).id}}};
  agent_->send({wire::encode(envelope), wire::encode(host::Command{.what = std::move(probe_reply)})});
}

void Node::reply(const Message& request, Kind kind, const Payload& payload) {
  const std::scoped_lock lock(mutex_);
  if (request.from->gone) return;
  const Header& asked = request.header;
  transmit({&request.from->ref, 1}, {kind, false, asked.rank, kNoSender, kNoSender, asked.port}, payload);
}

bool Node::cancel(Call& call, const std::string& reason) {
  const std::scoped_lock lock(mutex_);
  return cancel_locked(call, reason);
}

bool Node::cancel_locked(Call& call, const std::string& reason) {
  if (call.ready(call.answered.size())) return false;
  if (!call.settle) call.aborted = Message{.header = {Kind::cancel}, .bytes = reason};
  for (std::uint32_t i = 0; i < call.answered.size(); ++i) {
    if (call.answered[i]) continue;
    call.answered[i] = true;
    if (call.settle)
      call.replies.push_back({{.kind = Kind::cancel, .rank = call.first_rank + i}, nullptr, reason});
    withdraw((*call.procs)[i], call.actor, call.port);
  }
  release_held();
  call.notify();
  return true;
}

void Node::withdraw(const ProcRef& proc, MeshId actor, PortId port) {
  const auto found = peers_.find(proc.id);
  if (found == peers_.end() || host::is_agent(proc.id)) return;
  tell(found->second, {.kind = Kind::cancel, .actor = actor, .port = port});
}

net::SharedFd Node::pack(std::span<const std::string_view> parts) {
  net::SharedFd segment = pool_.pack(parts);
  const std::scoped_lock lock(mutex_);
  keep_pool();
  return segment;
}

void Node::keep_pool() {
  loop_.cancel(pool_expiry_);
  pool_expiry_ = loop_.after(5s, [this] { pool_.clear(); });
}

}  // namespace viceroy::actor
