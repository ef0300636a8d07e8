// Passes a large message from host to host, so that its sender's agent sends it only once.
//
// The sender's agent offers the message to each host over their own session, and names another host as its
// parent. This class fetches the bytes from that parent, and serves them to this host's children as they
// arrive. Whatever the parent does not deliver comes from the sender, so a failure here only costs time.
// These links are therefore no sessions, and their loss says nothing about a host.
//
// Used only by the loop's handlers.
#pragma once

#include <list>

#include "base/recent.h"
#include "host/reliable_channel.h"

namespace viceroy::host {

// An offer for each of these hosts, or none if they had better all get a copy from the sender.
std::vector<Offer> plan_forwarding(const Strings& hosts, std::uint64_t size);

class Forwarder {
 public:
  // Each link to a parent has these limits, and its first frame starts with `tag`.
  Forwarder(net::Loop& loop, net::Limits limits, std::string tag);

  // If the offer names a parent, `on_fetched` is called once, when no more will come from there.
  void begin(const std::shared_ptr<Arrival>& arrival, net::Task on_fetched);
  // Its sender has gone. `on_fetched` is not called.
  void abandon(const Arrival& arrival);
  // Takes a child's link and the rest of its first frame. Returns the handlers for what follows.
  net::Link::Handlers serve(const std::shared_ptr<net::Link>& link, std::string_view request);

 private:
  struct Request;
  struct Message;
  struct Child;
  struct Avoidance {
    net::Clock::time_point until;
    net::Clock::duration length{};
  };
  using MessagePtr = std::shared_ptr<Message>;
  using ChildPtr = std::shared_ptr<Child>;

  void look_up(const MessagePtr& message);
  void dial(const MessagePtr& message);
  void on_parent_frame(const MessagePtr& message, std::string_view frame);
  void end_fetch(const MessagePtr& message);
  void time_out(const MessagePtr& message);
  MessagePtr wanted_by(const Child& child) const;
  bool is_wanted(const MessagePtr& message) const;
  void feed(const Message& message);
  void drop(const ChildPtr& child);
  void forget(const MessagePtr& message);
  void trim();
  void keep_ticking();
  void tick();

  net::Loop& loop_;
  const net::Limits limits_;
  const std::string tag_;
  std::list<MessagePtr> messages_;  // The oldest first.
  std::list<ChildPtr> children_;
  Recent<std::uint64_t, bool> forgotten_{1 << 10};
  Recent<std::string, Avoidance> avoided_{1 << 10};  // By parent.
  bool ticking_ = false;
};

}  // namespace viceroy::host
