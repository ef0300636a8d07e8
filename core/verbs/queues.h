// Reliable connections, and the queues in which their work ends. Calls throw std::system_error.
#pragma once

#include <future>
#include <memory>

#include "verbs/cards.h"

namespace viceroy::verbs {

inline constexpr std::uint32_t kDepth = 128;        // The most work that may be under way in one Completions.
inline constexpr std::size_t kMostBytes = 1 << 20;  // In one Order.

class Completions {
 public:
  explicit Completions(const Card& card);

  void take(std::vector<WorkDone>& done);
  // Makes `fd` readable when the next work ends. What has ended already must still be taken.
  void arm();
  int fd() const { return channel_->fd; }
  void acknowledge();

 private:
  friend class Connection;
  std::shared_ptr<Channel> channel_;
  std::shared_ptr<Cq> queue_;
};

// What the other end of a connection must know.
struct Address {
  Gid gid{};
  std::uint32_t number = 0;
  std::uint32_t first_packet = 0;
  std::uint16_t lid = 0;
  std::uint8_t mtu = 0;
  std::uint8_t reads_in = 0;
  std::uint32_t unused = 0;
};

struct Place {
  std::uint64_t address = 0;
  std::uint32_t key = 0;
};

struct Order {
  std::uint64_t id = 0;
  Opcode opcode = Opcode::kRead;
  Place local;
  Place remote;
  std::size_t size = 0;
  std::uint64_t operand = 0;  // What an atomic adds, or swaps in.
  std::uint64_t expected = 0;
};

// Once it is destroyed, none of its work touches memory.
class Connection {
 public:
  // Throws std::runtime_error if the card's link is down.
  Connection(const Card& card, const Completions& completions);

  Address address() const;
  // It connects on a thread of its own, because on RoCE the kernel first looks the neighbour up. That can
  // time out after a second, and is then repeated.
  void start_connecting(const Address& other);
  // Throws if connecting has failed.
  bool is_connected() const;
  void connect_to_itself();
  void post(const Order& order);

 private:
  std::array<QpAttributes, 2> transitions(const Address& other) const;

  const Card* card_;
  Link link_;
  std::uint32_t first_packet_;
  std::shared_ptr<Qp> pair_;
  std::shared_future<void> connected_;
};

}  // namespace viceroy::verbs
