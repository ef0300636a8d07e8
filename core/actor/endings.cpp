// Who in a node is told, and in what order, when an actor, a proc or a host has ended.
#include "actor/node.h"

namespace viceroy::actor {

void Node::end_actor(Queue& mailbox, const Cause& cause) {
  const std::scoped_lock lock(mutex_);
  end_actor_locked(mailbox, cause);
  release_held();
}

void Node::end_actor_locked(Queue& mailbox, const Cause& cause) {
  const auto found = mailboxes_.find(mailbox.id);
  if (found == mailboxes_.end() || found->second.get() != &mailbox) return;
  const auto removed = mailboxes_.extract(found);
  ended_.put(mailbox.id, cause);
  for (const Message& message : std::exchange(mailbox.messages, {})) taken(message);
  const std::string bytes = wire::encode(cause);
  for (const PeerPtr& caller : std::exchange(mailbox.callers, {})) {
    caller->owed.erase(mailbox.id);
    tell(caller, {.kind = Kind::ended, .actor = mailbox.id}, bytes);
  }
}

void Node::bounce(MeshId sender, MeshId receiver, const PeerPtr& from, std::string cause) {
  const auto found = mailboxes_.find(sender);
  if (found == mailboxes_.end()) return;
  found->second->urgent.push_back({{.kind = Kind::refused, .actor = receiver}, from, std::move(cause)});
  found->second->notify();
}

void Node::end_member(Call& call, std::uint32_t index, const Cause& cause) {
  if (index >= call.answered.size() || call.ready(call.answered.size())) return;
  // A fault ends the call even if that member has replied, since the others may be waiting for it.
  if (call.answered[index] && (call.settle || !cause.fault)) return;
  Message end{.header = {.kind = Kind::ended, .rank = call.first_rank + index}, .bytes = wire::encode(cause)};
  if (call.settle) {
    call.answered[index] = true;
    call.replies.push_back(std::move(end));
  } else {
    call.aborted = std::move(end);
  }
  call.notify();
}

void Node::announce(const Supervisor::Directives& directives) {
  for (const Directive& directive : directives) {
    // The root actor does the restarts, so that they do not wait for an owner that is busy.
    const auto found = mailboxes_.find(directive.restart_after ? 0 : directive.owner);
    if (found == mailboxes_.end()) continue;
    found->second->urgent.push_back({{Kind::directive}, self_, wire::encode(directive)});
    found->second->notify();
  }
}

void Node::on_gone(const ProcRef& proc, const Cause& cause, bool undelivered) {
  // The agent's notice can overtake the proc's last replies, so those are read first. Otherwise a call that
  // was answered would fail.
  std::unique_lock lock(mutex_);
  const auto found = peers_.find(proc.id);
  const auto links = found == peers_.end() ? std::vector<std::shared_ptr<net::Link>>() : found->second->links;
  lock.unlock();
  for (const auto& link : links) link->drain();
  lock.lock();
  forget_peer(proc, cause, undelivered);
}

// Nothing is remembered of a dead proc: the next message asks its agent again, and so reaches a replacement.
void Node::forget_peer(const ProcRef& proc, const Cause& cause, bool undelivered) {
  const bool whole_host = host::is_agent(proc.id);
  const auto lost = [&](const ProcRef& other) {
    return other.id != self().id && (whole_host ? other.host == proc.host : other.id == proc.id);
  };
  announce(supervisor_.proc_ended(proc, cause, net::Clock::now()));
  for (const auto& [port, call] : calls_) {
    for (std::uint32_t i = 0; i < call->procs->size(); ++i) {
      if (lost((*call->procs)[i])) end_member(*call, i, cause);
    }
  }
  const auto drop = [&](const PeerPtr& peer) {
    if (!lost(peer->ref)) return false;
    peer->gone = true;
    for (const auto& link : std::exchange(peer->links, {})) link->close();
    for (const auto& [sender, receiver] : peer->one_way) {
      if (undelivered) bounce(sender, receiver, peer, wire::encode(cause));
    }
    for (const auto& [id, mailbox] : mailboxes_) {
      mailbox->callers.erase(peer);
      if (mailbox->owner != peer) continue;
      mailbox->urgent.push_back({{Kind::orphaned}, peer});
      mailbox->notify();
    }
    return true;
  };
  if (whole_host) {
    std::erase_if(peers_, [&](const auto& entry) { return drop(entry.second); });
  } else if (const auto found = peers_.find(proc.id); found != peers_.end() && drop(found->second)) {
    peers_.erase(found);
  }
  ++credits_.count;
  credits_.notify();
}

}  // namespace viceroy::actor
