#include "actor/node.h"

#include <csignal>
#include <thread>

#include "base/random.h"
#include "host/process.h"

namespace viceroy::actor {

using namespace std::chrono_literals;

// Ports start at a random number, so that a late reply to this rank's previous process matches no call of
// this one.
Node::Node(ProcRef self, Fd agent, bool expendable)
    : agent_(net::Link::adopt(loop_, std::move(agent), host::kLimits)),
      self_(std::make_shared<Peer>(Peer{.ref = std::move(self)})),
      last_port_(random_id() >> 1) {
  host::raise_limits();
  peers_[self_->ref.id] = self_;
  (mailboxes_[0] = std::make_shared<Queue>())->owner = self_;
  agent_->send("");
  const auto on_close = [this, expendable](const std::string& reason) {
    if (expendable) kill(getpid(), SIGKILL);
    const Cause cause{.text = "the host agent was lost: " + reason, .host = host::hostname()};
    std::unique_lock lock(mutex_);
    agent_lost_ = cause;
    std::unordered_set<std::string> hosts;
    for (const auto& [id, peer] : peers_) hosts.insert(peer->ref.host);
    lock.unlock();
    for (const std::string& host : hosts) on_gone(host::agent_of(host), cause, false);
  };
  agent_->start({[this](std::string_view frame) { on_agent_frame(frame); }, on_close});
}

Node::~Node() { loop_.stop(); }

void Node::flush(Duration timeout) {
  for (const auto deadline = net::Clock::now() + timeout; net::Clock::now() < deadline;) {
    std::unique_lock lock(mutex_);
    release_held();
    std::size_t queued = agent_->queued();
    for (const auto& [id, peer] : peers_) queued += peer->links.empty() ? 0 : peer->links[0]->queued();
    if (queued == 0) return;
    lock.unlock();
    std::this_thread::sleep_for(1ms);
  }
}

const Node::PeerPtr& Node::peer(const ProcRef& ref) {
  PeerPtr& peer = peers_[ref.id];
  if (peer) return peer;
  peer = std::make_shared<Peer>(Peer{.ref = ref});
  if (agent_lost_) loop_.post([this, ref, cause = *agent_lost_] { on_gone(ref, cause, true); });
  return peer;
}

// A broken link does not count as the peer's end, since the agent will report that, with its cause. The timer
// is for the case that both ends live on, as after a malformed frame.
void Node::add_link(const PeerPtr& peer, Fd socket) {
  net::Link* link = peer->links.emplace_back(net::Link::adopt(loop_, std::move(socket), host::kLimits)).get();
  const auto on_close = [this, weak = std::weak_ptr(peer)](const std::string& reason) {
    loop_.after(reason.starts_with("malformed") ? 0s : 60s, [this, weak, reason] {
      const PeerPtr peer = weak.lock();
      if (peer && !peer->gone) on_gone(peer->ref, {.text = "the link to its proc broke: " + reason}, false);
    });
  };
  link->start({[this, peer, link](std::string_view frame) { on_frame(peer, *link, frame, {}); }, on_close});
}

}  // namespace viceroy::actor
