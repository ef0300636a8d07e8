// From a node's links to its mailboxes, channels and pending calls.
#include <algorithm>
#include <system_error>

#include "actor/node.h"
#include "host/inspection.h"

namespace viceroy::actor {
namespace {

using namespace std::chrono_literals;
using host::Envelope;

constexpr auto kUnknownActorTimeout = 30s;
constexpr std::size_t kMostProbes = 16;
constexpr std::size_t kWorthAFastSlot = 32;  // Messages in a row,
constexpr auto kBusyGap = 500us;             // with no more than this between two.

}  // namespace

void Node::on_agent_frame(std::string_view frame) {
  const auto envelope = wire::get<Envelope>(frame);
  if (envelope.is_notice()) {
    return on_gone(envelope.from, wire::decode<Cause>(frame), envelope.kind == Envelope::Kind::absent);
  }
  if (envelope.to.size() != 1) throw Malformed("an envelope for another proc");
  const std::uint32_t rank = envelope.to[0].rank;
  std::unique_lock lock(mutex_);
  const PeerPtr from = peer(envelope.from);
  if (envelope.kind == Envelope::Kind::connect) return add_link(from, agent_->take_fd());
  if (host::is_agent(envelope.from.id)) {
    auto answer = wire::decode<host::Answer>(frame);
    if (answer.port == 0) return on_probe(wire::decode<host::Probe>(answer.value));
    return receive(
        {{Kind::value, false, rank, kNoSender, kNoSender, answer.port}, from, std::move(answer.value)});
  }
  lock.unlock();
  on_frame(from, *agent_, frame, rank);
}

void Node::on_probe(host::Probe probe) {
  if (probe.signal != 0) {
    return loop_.post(
        [this, probe] { reply_to_probe({probe.inspection, host::output_of_handler(probe.signal)}); });
  }
  Queue& root = *mailboxes_.at(0);
  if (root.urgent.size() >= kMostProbes) return;
  root.urgent.push_back({{.kind = Kind::probe, .port = probe.inspection}, self_, std::move(probe.question)});
  root.notify();
}

void Node::on_frame(const PeerPtr& peer, net::Link& link, std::string_view frame,
                    std::optional<std::uint32_t> rank) {
  Message message{wire::get<Header>(frame), peer, std::string(frame)};
  if (message.header.kind > Kind::credit) throw Malformed("unknown kind of message");
  if (message.header.kind == Kind::ended || message.header.kind == Kind::refused) wire::decode<Cause>(frame);
  if (message.header.kind == Kind::fast_slot) {
    if (!rank) link.use_fast_slot(wire::decode<net::FastSlot::Key>(frame));
    return;
  }
  if (rank) message.header.rank = *rank;
  try {
    if (message.header.bulk) message.segment = pool_.open(link.take_fd().get());
  } catch (const std::system_error& error) {
    throw Malformed(error.what());
  }
  const std::scoped_lock lock(mutex_);
  if (message.segment) keep_pool();
  if (!rank) note_arrival(link);
  receive(std::move(message));
}

void Node::note_arrival(net::Link& link) {
  if (last_link_.get() != &link) {
    last_link_ = link.shared_from_this();
    in_a_row_ = 0;
  }
  if (const auto now = net::Clock::now(); now - std::exchange(last_arrival_, now) > kBusyGap) in_a_row_ = 0;
  if (++in_a_row_ != kWorthAFastSlot) return;
  if (const auto key = link.make_fast_slot())
    link.send({wire::encode(Header{Kind::fast_slot}), wire::encode(*key)});
}

void Node::receive(Message message) {
  const Header& header = message.header;
  if (header.kind <= Kind::cancel) return receive_for_actor(std::move(message));
  if (header.kind <= Kind::error) return receive_for_port(std::move(message));
  if (header.kind == Kind::credit) {
    std::size_t& unread = message.from->unread[header.actor];
    unread -= std::min<std::size_t>(unread, header.port);
    ++credits_.count;
    return credits_.notify();
  }
  const auto cause = wire::decode<Cause>(message.bytes);
  if (header.kind == Kind::refused) {
    const auto call = calls_.find(header.port);
    if (call != calls_.end()) end_member(*call->second, header.rank - call->second->first_rank, cause);
    if (!supervisor_.owns(header.actor)) bounce(header.sender, header.actor, message.from, message.bytes);
    return;
  }
  // The owner's directive is queued before the calls fail, so an owner that sees a call fail already has the
  // report.
  const ProcId& proc = message.from->ref.id;
  message.from->unread.erase(header.actor);
  ++credits_.count;
  credits_.notify();
  announce(supervisor_.actor_ended(header.actor, proc, cause, net::Clock::now()));
  for (const auto& [port, call] : calls_) {
    for (std::uint32_t i = 0; call->actor == header.actor && i < call->procs->size(); ++i) {
      if ((*call->procs)[i].id == proc) end_member(*call, i, cause);
    }
  }
}

void Node::receive_for_actor(Message message) {
  const Header& header = message.header;
  auto found = mailboxes_.find(header.actor);
  if (found == mailboxes_.end()) {
    if (header.kind == Kind::cancel) return;
    const Cause* cause = ended_.find(header.actor);
    if (cause != nullptr && header.kind != Kind::spawn) return refuse(message, *cause);
    // A message from another proc can arrive before the one that spawns the actor, so it gets a mailbox to
    // wait in.
    found = mailboxes_.emplace(header.actor, std::make_shared<Queue>()).first;
    found->second->id = header.actor;
    if (header.kind != Kind::spawn) {
      loop_.after(kUnknownActorTimeout, [this, mailbox = found->second] {
        const std::scoped_lock lock(mutex_);
        if (!mailbox->owner) end_actor_locked(*mailbox, {.text = "the actor was never spawned"});
      });
    }
  }
  Queue* mailbox = found->second.get();
  if (header.kind == Kind::cancel) {
    const auto queued = std::ranges::find_if(mailbox->messages, [&](const Message& other) {
      return other.header.kind == Kind::call && other.header.port == header.port &&
             other.from == message.from;
    });
    if (queued == mailbox->messages.end()) {
      if (header.actor != 0) mailbox->urgent.push_back(std::move(message));
      return mailbox->notify();
    }
    const Message dropped = std::move(*queued);
    mailbox->messages.erase(queued);
    return taken(dropped);
  }
  if (header.kind == Kind::call && mailbox->draining) {
    return refuse(message, {.fault = false, .text = "the actor is stopping"});
  }
  mailbox->callers.insert(message.from);
  if (header.kind == Kind::stop) mailbox->draining = true;
  if (header.kind == Kind::spawn) {
    if (mailbox->owner) return;
    mailbox->owner = message.from;
    mailbox = mailboxes_.at(0).get();
  }
  mailbox->messages.push_back(std::move(message));
  mailbox->notify();
}

void Node::receive_for_port(Message message) {
  if (const auto found = calls_.find(message.header.port); found != calls_.end()) {
    taken(message);
    Call& call = *found->second;
    const std::uint32_t index = message.header.rank - call.first_rank;
    if (call.aborted || index >= call.answered.size() || call.answered[index]) return;
    call.answered[index] = true;
    call.replies.push_back(std::move(message));
    call.notify();
  } else if (const auto channel = channels_.find(message.header.port); channel != channels_.end()) {
    // Agents forward procs' output without flow control, so lines are dropped here to bound the queue.
    if (host::is_agent(message.from->ref.id) && channel->second->messages.size() >= 1 << 14) return;
    channel->second->messages.push_back(std::move(message));
    channel->second->notify();
  } else {
    taken(message);
  }
}

void Node::refuse(const Message& message, const Cause& cause) {
  taken(message);
  Header header = message.header;
  header.kind = Kind::refused;
  tell(message.from, std::move(header), wire::encode(cause));
}

void Node::taken(const Message& message) {
  if (!is_counted(message.header)) return;
  std::size_t size = message.bytes.size() + kMessageOverhead;
  if (message.segment) {
    for (const auto part : message.segment->parts()) size += part.size();
  }
  std::size_t& owed = message.from->owed[message.header.actor];
  owed += size;
  if (owed < kCreditBatch) return;
  tell(message.from, {.kind = Kind::credit, .actor = message.header.actor, .port = std::exchange(owed, 0)});
}

}  // namespace viceroy::actor
