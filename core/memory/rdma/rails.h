// A reader's connections to one owner. Each rail connects, fails and is tried again apart from the others.
//
// In one round the reader fetches the owner's ConnectionInfo, to learn which of its cards have a link. It
// sends its own ends of the missing rails with kAccept. Both sides then connect on background threads, and
// the reader fetches the info again until the owner has. A rail works once a probe has crossed it.
#pragma once

#include <bit>

#include "memory/rdma/rdma.h"

namespace viceroy::memory::rdma {

using verbs::CardSet;

inline int take_bit(unsigned& bits) {
  const int bit = std::countr_zero(bits);
  bits &= bits - 1;
  return bit;
}

// The pause before a failed rail or owner is tried again.
class Backoff {
 public:
  Clock::duration next() {
    return pause_ =
               std::clamp<Clock::duration>(2 * pause_, std::chrono::seconds(1), std::chrono::seconds(64));
  }

 private:
  Clock::duration pause_{};
};

// What all of a route's connections share: a completion queue for each card, and memory for small results.
class CardQueues {
 public:
  // Longer than any packet, so that a path which drops only large packets fails its probe.
  static constexpr std::size_t kProbeBytes = 8 << 10;

  // Throws std::runtime_error.
  verbs::Completions& open(std::size_t card);
  std::map<std::size_t, verbs::Completions>& opened() { return queues_; }

  // These are for a card that has been opened.
  std::uint64_t word(int index) const { return landing_.words[index]; }
  verbs::Place word_place(std::size_t card, int index) const {
    return registration_.local(card, &landing_.words[index]);
  }
  verbs::Place probe_place(std::size_t card) const {
    return registration_.local(card, landing_.probe.data());
  }

 private:
  struct {
    std::array<std::uint64_t, verbs::kDepth> words;  // For versions, and the old values of atomics.
    std::array<std::byte, kProbeBytes> probe;
  } landing_{};
  verbs::Registration registration_{&landing_, sizeof landing_, kHost, 0, verbs::Ordering::kStrict};
  std::map<std::size_t, verbs::Completions> queues_;
};

// For each of the owner's positions, the local card that it is paired with. Equal positions are paired, since
// on many fabrics only those reach each other. If no such pair has both links up, the active cards are paired
// in order.
std::map<int, int> pair_cards(CardSet theirs, std::size_t their_count, CardSet ours, std::size_t our_count);

// A rail's number is the position of the owner's card.
class Rails {
 public:
  explicit Rails(CardQueues& queues) : queues_(queues) {}
  Rails(const Rails&) = delete;

  // The request that the owner must be sent now, if any. Its local memory lies in this object.
  std::optional<Operation> next_request(Clock::time_point now);
  void on_answer(Clock::time_point now);
  // The rails that need a probe. Each is returned once.
  CardSet take_connected() { return std::exchange(connected_, 0); }
  void on_probe_passed(int rail, Clock::time_point now);
  // For a rail that does not work yet. Its connection is destroyed.
  void fail(int rail, const std::string& reason);
  // Starts a round for the missing rails, if their pause is over.
  void retry(Clock::time_point now);
  // The earliest time at which `next_request`, `ready` or `overdue` may change without any new event.
  Clock::time_point next_change(Clock::time_point now) const;

  // Whether transfers may start. They wait briefly for all rails, so that a GPU gets its nearest card.
  bool ready(Clock::time_point now) const { return working_ != 0 && (now >= ready_at_ || !in_round()); }
  // No rail works, and none is being tried.
  bool exhausted() const { return working_ == 0 && !in_round(); }
  // The owner answers, but no rail has come up for seconds.
  bool overdue(Clock::time_point now) const { return working_ == 0 && !asking_ && now >= overdue_at_; }
  const std::string& failure() const { return failure_; }

  CardSet working() const { return working_; }
  std::size_t card(int rail) const { return rails_[rail].card; }
  CardSet cards(CardSet rails) const;
  // Those of `rails` whose local cards are nearest to the device.
  CardSet nearest(CardSet rails, int device) const;
  verbs::Place remote_version(int rail, Slot slot) const;
  void post(int rail, const verbs::Order& order) { rails_[rail].connection.value().post(order); }
  // After this, none of their work touches memory.
  void close() { rails_ = {}; }

 private:
  enum class Request : std::uint8_t { kNone, kList, kAccept, kPoll };
  struct Rail {
    std::size_t card = 0;
    std::optional<verbs::Connection> connection;
  };

  bool in_round() const { return request_ != Request::kNone || probing_ != 0; }
  void pair();
  void create_connections();
  void follow_connections();

  CardQueues& queues_;
  std::array<Rail, verbs::kMostCards> rails_;
  // A paired rail that is being tried passes through the next four sets in order.
  CardSet paired_ = 0;
  CardSet created_ = 0;
  CardSet connecting_ = 0;
  CardSet probing_ = 0;
  CardSet working_ = 0;
  CardSet connected_ = 0;  // Those of `probing_` whose probe is yet to be sent.
  std::string failure_;

  Request request_ = Request::kList;
  bool asking_ = false;
  ConnectionInfo theirs_;
  ConnectionInfo arriving_;
  ConnectionInfo ours_;
  Clock::duration poll_pause_{};
  Clock::time_point ask_at_;
  Clock::time_point ready_at_ = Clock::time_point::max();
  Clock::time_point overdue_at_ = Clock::time_point::max();
  Clock::time_point retry_at_;
  Backoff backoff_;
};

}  // namespace viceroy::memory::rdma
