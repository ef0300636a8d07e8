#include "memory/rdma/rails.h"

namespace viceroy::memory::rdma {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kShortestPoll = 100us;
constexpr Clock::duration kLongestPoll = 200ms;
constexpr auto kWaitForAllRails = 100ms;
constexpr auto kWaitForAnyRail = 5s;

Span span_of(ConnectionInfo& info) { return {reinterpret_cast<std::byte*>(&info), sizeof info}; }

}  // namespace

verbs::Completions& CardQueues::open(std::size_t card) {
  if (!registration_.reaches(1U << card)) throw std::runtime_error(registration_.refusal());
  return queues_.try_emplace(card, verbs::cards()[card]).first->second;
}

std::map<int, int> pair_cards(CardSet theirs, std::size_t their_count, CardSet ours, std::size_t our_count) {
  std::map<int, int> pairs;
  if ((theirs & ours) != 0) {
    for (int position = 0; std::cmp_less(position, std::min(their_count, our_count)); ++position)
      pairs[position] = position;
  } else {
    while (theirs != 0 && ours != 0) pairs.emplace(take_bit(theirs), take_bit(ours));
  }
  return pairs;
}

std::optional<Operation> Rails::next_request(Clock::time_point now) {
  if (asking_ || request_ == Request::kNone || now < ask_at_) return {};
  asking_ = true;
  if (request_ == Request::kAccept) return Operation{.verb = Verb::kAccept, .local = span_of(ours_)};
  return Operation{.verb = Verb::kOffer, .local = span_of(arriving_)};
}

void Rails::on_answer(Clock::time_point now) {
  asking_ = false;
  if (request_ == Request::kAccept) {
    request_ = Request::kPoll;
    return;
  }
  theirs_ = arriving_;
  theirs_.trouble.back() = '\0';
  theirs_.rails &= (1U << verbs::kMostCards) - 1;
  if (request_ == Request::kList) {
    if (paired_ == 0) pair();
    create_connections();
    request_ = created_ != 0 ? Request::kAccept : Request::kNone;
    poll_pause_ = kShortestPoll;
    overdue_at_ = now + kWaitForAnyRail;
    retry_at_ = now + backoff_.next();
    return;
  }
  follow_connections();
  if (connecting_ == 0) request_ = Request::kNone;
  ask_at_ = now + std::exchange(poll_pause_, std::min(2 * poll_pause_, kLongestPoll));
}

void Rails::pair() {
  failure_ = std::string("a peer's cards failed: ") + theirs_.trouble.data();
  CardSet active = 0;
  for (std::size_t index = 0; index < verbs::cards().size(); ++index) {
    try {
      verbs::current_link(verbs::cards()[index]);
      active |= 1U << index;
    } catch (const std::runtime_error& error) {
      if (theirs_.rails != 0) failure_ = verbs::cards()[index].name + ": " + error.what();
    }
  }
  for (const auto& [rail, card] :
       pair_cards(theirs_.rails, theirs_.positions, active, verbs::cards().size())) {
    rails_[rail].card = card;
    paired_ |= 1U << rail;
  }
}

void Rails::create_connections() {
  for (CardSet missing = paired_ & theirs_.rails & ~working_; missing != 0;) {
    const int rail = take_bit(missing);
    try {
      auto& [card, connection] = rails_[rail];
      ours_.ends[rail] = connection.emplace(verbs::cards()[card], queues_.open(card)).address();
      created_ |= 1U << rail;
    } catch (const std::runtime_error& error) {
      fail(rail, error.what());
    }
  }
  ours_.rails = created_;
}

void Rails::follow_connections() {
  for (CardSet some = created_ | connecting_; some != 0;) {
    const int rail = take_bit(some);
    const CardSet bit = 1U << rail;
    try {
      verbs::Connection& connection = rails_[rail].connection.value();
      if (((theirs_.connecting | theirs_.connected) & bit) == 0)
        throw std::runtime_error(std::string("a peer could not connect to it: ") + theirs_.trouble.data());
      if ((created_ & bit) != 0) connection.start_connecting(theirs_.ends[rail]);
      created_ &= ~bit;
      connecting_ |= bit;
      if (!connection.is_connected() || (theirs_.connected & bit) == 0) continue;
      connecting_ &= ~bit;
      probing_ |= bit;
      connected_ |= bit;
    } catch (const std::runtime_error& error) {
      fail(rail, error.what());
    }
  }
}

void Rails::on_probe_passed(int rail, Clock::time_point now) {
  probing_ &= ~(1U << rail);
  working_ |= 1U << rail;
  ready_at_ = std::min(ready_at_, now + kWaitForAllRails);
}

void Rails::fail(int rail, const std::string& reason) {
  for (CardSet* set : {&created_, &connecting_, &probing_, &connected_}) *set &= ~(1U << rail);
  rails_[rail].connection.reset();
  failure_ = verbs::cards()[card(rail)].name + ": " + reason;
}

void Rails::retry(Clock::time_point now) {
  if (!in_round() && working_ != paired_ && now >= retry_at_) request_ = Request::kList;
}

Clock::time_point Rails::next_change(Clock::time_point now) const {
  auto next = Clock::time_point::max();
  if (!in_round()) return next;
  if (!asking_ && request_ != Request::kNone) next = ask_at_;
  const auto deadline = working_ != 0 ? ready_at_ : overdue_at_;
  return deadline > now ? std::min(next, deadline) : next;
}

CardSet Rails::cards(CardSet rails) const {
  CardSet local = 0;
  while (rails != 0) local |= 1U << card(take_bit(rails));
  return local;
}

CardSet Rails::nearest(CardSet rails, int device) const {
  const CardSet near = verbs::nearest(cards(rails), device);
  CardSet chosen = 0;
  while (rails != 0) {
    if (const int rail = take_bit(rails); (near >> card(rail) & 1) != 0) chosen |= 1U << rail;
  }
  return chosen;
}

verbs::Place Rails::remote_version(int rail, Slot slot) const {
  return {theirs_.versions + sizeof(Version) * slot, theirs_.version_keys[rail]};
}

}  // namespace viceroy::memory::rdma
