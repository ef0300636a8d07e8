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

// A host's place among those that forward one segment to each other.
struct Offer {
  std::uint64_t id = 0;
  std::uint32_t position = 0;
  std::uint32_t children = 0;
  std::uint32_t parent_position = 0;
  std::string parent;  // Where to fetch it. Empty for the first host, which gets it from the sender.
  VICEROY_FIELDS(id, position, children, parent_position, parent)
};

// A segment that is filled from its start. It grows only as bytes arrive, so a peer's claim of a size
// allocates nothing.
struct Arrival {
  Offer offer;
  net::SharedFd memory;
  std::uint64_t size = 0;
  std::uint64_t filled = 0;
  net::Task on_growth;
  bool urgent = false;  // At the sender, a command or a notice waits behind it.

  bool is_whole() const { return filled == size; }
  void append(std::string_view bytes);  // Throws Malformed, or std::system_error if memory runs out.
};

class ReliableChannel {
 public:
  // If the offer names a parent, the packet keeps its place in the queue until the peer has said how much of
  // the segment it has fetched from there. Only the rest is sent. The peer is told if a command or a notice
  // has to wait meanwhile.
  void push(Packet packet, std::optional<Offer> offer = {});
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
  const Arrival* arrival() const { return arrival_.get(); }
  // The segment, once, if the last record offered one. If that has a parent, `ask_for_rest` must follow.
  std::shared_ptr<Arrival> take_offered() { return std::exchange(offered_, {}); }
  void ask_for_rest();

 private:
  struct Waiting {
    Packet packet;
    std::uint64_t after;  // How many express packets came before it.
    std::optional<Offer> offer;
    std::string copy;  // In place of the packet's segment.
  };

  bool may_pass(const Envelope& envelope) const;
  void count(const Envelope& envelope, int change);
  bool is_outbox_ready() const;
  bool must_urge() const;
  std::string cut();
  std::optional<Packet> receive_head(std::string_view record, bool offered);

  std::deque<Packet> express_;
  std::uint64_t express_cut_ = 0;
  std::deque<Waiting> outbox_;  // The first stays until its last piece is cut.
  // How many packets in the outbox go from one proc to another, by a hash of the two. A clash only
  // makes a message wait.
  std::unordered_map<std::size_t, int> flows_;
  int urgent_ = 0;      // How many packets in the outbox are not between procs.
  bool urged_ = false;  // The peer has been told that they wait behind the current offer.
  std::unique_ptr<net::Segment> sending_;
  std::string_view unsent_;
  enum class Stage : std::uint8_t { head, waiting, pieces } stage_ = Stage::head;  // Of the outbox's first.
  bool outbox_turn_ = false;
  std::deque<std::string> unacknowledged_;
  std::size_t unacknowledged_bytes_ = 0;
  std::uint64_t acknowledged_ = 0;
  std::uint64_t written_ = 0;

  std::uint64_t received_ = 0;
  Packet arriving_;
  std::shared_ptr<Arrival> arrival_;
  std::shared_ptr<Arrival> offered_;
  bool fetching_ = false;                 // The arriving segment's bytes come from elsewhere.
  std::optional<std::uint64_t> fetched_;  // How many did, until the peer is told.
};

}  // namespace viceroy::host
