// Carries packets between two agents, each once, over any number of links in turn. It cuts them into
// numbered records and keeps each until it is acknowledged. It touches no socket.
//
// Packets keep their order, except that a small message between two procs passes large ones between others.
#pragma once

#include <deque>
#include <unordered_map>

#include "host/protocol.h"
#include "net/segment.h"

namespace viceroy::host {

class ReliableChannel {
 public:
  void push(Packet packet);
  // The next record to write, unless too many are unacknowledged. It lasts until the next call.
  std::optional<std::string_view> next();
  // The peer has this many records. These throw Malformed if it cannot have.
  void acknowledge(std::uint64_t count);
  void resume(std::uint64_t count);  // On a new link: the rest are written again.
  std::size_t backlog() const { return express_.size() + outbox_.size(); }
  std::deque<Packet> take_unsent();

  // Gives a packet with its last record. Throws Malformed, or std::system_error if memory runs out.
  std::optional<Packet> receive(std::string_view record);
  std::uint64_t received() const { return received_; }

 private:
  struct Waiting {
    Packet packet;
    std::uint64_t after;  // How many express packets came before it.
    std::string copy;     // In place of the packet's segment.
  };

  bool may_pass(const Envelope& envelope) const;
  void count(const Envelope& envelope, int change);
  std::string cut();

  std::deque<Packet> express_;
  std::uint64_t express_cut_ = 0;
  std::deque<Waiting> outbox_;  // The first stays until its last piece is cut.
  // How many packets in the outbox go from one proc to another, by a hash of the two. A clash only
  // makes a message wait.
  std::unordered_map<std::size_t, int> flows_;
  std::unique_ptr<net::Segment> sending_;
  std::string_view unsent_;
  bool outbox_turn_ = false;
  std::deque<std::string> unacknowledged_;
  std::size_t unacknowledged_bytes_ = 0;
  std::uint64_t acknowledged_ = 0;
  std::uint64_t written_ = 0;

  std::uint64_t received_ = 0;
  Packet arriving_;
  std::uint64_t arriving_left_ = 0;
  std::uint64_t arriving_offset_ = 0;
};

}  // namespace viceroy::host
