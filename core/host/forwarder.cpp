#include "host/forwarder.h"

#include <algorithm>
#include <future>
#include <system_error>
#include <thread>

#include "base/random.h"
#include "net/socket.h"

namespace viceroy::host {
namespace {

using namespace std::chrono_literals;

// Each hop costs a connection and a TLS handshake, which take as long as sending about this much.
constexpr std::uint64_t kLeastSize = std::uint64_t{1} << 20;
constexpr std::uint64_t kLeastSaving = std::uint64_t{16} << 20;

constexpr std::uint64_t kPiece = std::uint64_t{64} << 10;
constexpr std::uint64_t kWindow = std::uint64_t{8} << 20;
constexpr std::uint64_t kAckBytes = std::uint64_t{1} << 20;

// Silence is counted in ticks, so that a pause of this process is not blamed on a peer.
constexpr auto kTick = 250ms;
constexpr int kParentTicks = 8;
constexpr int kChildTicks = 40;
// How long a fetch may bring no bytes, whatever the parent says. Otherwise each host of a chain that is cut
// off from the sender would add its own wait. It leaves the first of them time to turn to the sender.
constexpr int kStalledTicks = 3 * kParentTicks;
// What a fetch must bring in every kParentTicks while a command or a notice waits behind it. A faster one
// goes on, since a copy for each host from the sender would make that wait longer.
constexpr std::uint64_t kLeastUrgentBytes = std::uint64_t{64} << 20;

// A parent that sent nothing at all is avoided for the longest time. One that was late may only be busy, so
// its time starts short and doubles. Without that time, each message of a backlog would wait for it again.
constexpr auto kShortestAvoidance = 2s;
constexpr auto kLongestAvoidance = 60s;

// Whole messages that are kept for children which have yet to ask.
constexpr std::size_t kMostKept = 64;
constexpr std::uint64_t kMostKeptBytes = std::uint64_t{2} << 30;

}  // namespace

// In a chain each host sends one copy, but the last host waits for every hop. So if there are many hosts for
// the size, they form a binary tree.
std::vector<Offer> plan_forwarding(const Strings& hosts, std::uint64_t size) {
  if (hosts.empty() || size < kLeastSize || size * (hosts.size() - 1) < kLeastSaving) return {};
  const std::uint32_t fanout = hosts.size() * kLeastSize <= size ? 1 : 2;
  std::vector<Offer> offers(hosts.size(), {.id = random_id()});
  for (std::uint32_t position = 1; position < offers.size(); ++position) {
    Offer& offer = offers[position];
    offer.position = position;
    offer.parent_position = (position - 1) / fanout;
    offer.parent = hosts[offer.parent_position];
    ++offers[offer.parent_position].children;
  }
  return offers;
}

// A child's first frame, which the parent repeats once it knows of the message. Before that, an empty frame
// says "not yet". After it, the parent's frames are the message's bytes, and the child's are the count that
// it has received.
//
// An address may lead the child to another agent than it did the sender, as the end of a tunnel does, or even
// to itself. Only the agent at that position serves the request, so no hosts can wait for each other.
struct Forwarder::Request {
  std::uint64_t id = 0;
  std::uint32_t position = 0;
  VICEROY_FIELDS(id, position)
};

struct Forwarder::Message {
  std::shared_ptr<Arrival> arrival;
  std::uint32_t unserved = 0;  // Children that have yet to come and go.
  int idle_ticks = 0;          // Since its source was last heard from.

  // While it is fetched.
  net::Task on_fetched;
  std::future<Strings> lookup;
  Strings addresses;  // The parent's that are yet to be tried.
  std::shared_ptr<net::Link> link;
  bool heard = false;  // The parent has sent something, if only "not yet".
  bool answered = false;
  std::uint64_t acknowledged = 0;
  int stalled_ticks = 0;            // Since bytes last came.
  int urgent_ticks = 0;             // Since its pace was last checked.
  std::uint64_t filled_before = 0;  // At that check.

  // Counts a tick of the fetch, and says whether the rest had better come from the sender.
  bool tick_fetch() {
    if (idle_ticks > kParentTicks || ++stalled_ticks > kStalledTicks) return true;
    if (arrival->urgent && ++urgent_ticks <= kParentTicks) return false;
    urgent_ticks = 0;
    const std::uint64_t gained = arrival->filled - std::exchange(filled_before, arrival->filled);
    return arrival->urgent && gained < kLeastUrgentBytes;
  }
  std::string request() const {
    return wire::encode(Request{arrival->offer.id, arrival->offer.parent_position});
  }
  void acknowledge() { link->send(wire::encode(acknowledged = arrival->filled)); }
};

struct Forwarder::Child {
  std::shared_ptr<net::Link> link;
  Request request;
  bool answered = false;
  std::uint64_t sent = 0;
  std::uint64_t acknowledged = 0;
  int silent_ticks = 0;

  bool wants(const Offer& offer) const {
    return request.id == offer.id && request.position == offer.position;
  }
};

Forwarder::Forwarder(net::Loop& loop, net::Limits limits, std::string tag)
    : loop_(loop), limits_(std::move(limits)), tag_(std::move(tag)) {}

void Forwarder::begin(const std::shared_ptr<Arrival>& arrival, net::Task on_fetched) {
  const MessagePtr message = messages_.emplace_back(std::make_shared<Message>());
  message->arrival = arrival;
  message->unserved = arrival->offer.children;
  arrival->on_growth = [this, weak = std::weak_ptr(message)] {
    const MessagePtr grown = weak.lock();
    if (!grown) return;
    grown->idle_ticks = grown->stalled_ticks = 0;
    feed(*grown);
    if (grown->arrival->is_whole()) loop_.post([this] { trim(); });
  };
  keep_ticking();
  feed(*message);
  const std::string& parent = arrival->offer.parent;
  if (parent.empty()) return;
  message->on_fetched = std::move(on_fetched);
  if (const auto* avoided = avoided_.find(parent); avoided != nullptr && net::Clock::now() < avoided->until)
    return std::exchange(message->on_fetched, {})();
  // The thread is detached, since a name server can take longer than this fetch may.
  std::packaged_task<Strings()> task([parent] { return net::look_up(parent); });
  message->lookup = task.get_future();
  try {
    std::thread(std::move(task)).detach();
  } catch (const std::system_error&) {
    return end_fetch(message);
  }
  look_up(message);
}

void Forwarder::look_up(const MessagePtr& message) {
  if (!message->on_fetched) return;
  if (message->lookup.wait_for(1ms) != std::future_status::ready) {
    loop_.after(10ms, [this, message] { look_up(message); });
    return;
  }
  try {
    message->addresses = message->lookup.get();
  } catch (const std::exception&) {
    return end_fetch(message);
  }
  dial(message);
}

void Forwarder::dial(const MessagePtr& message) {
  if (message->answered || message->addresses.empty()) return end_fetch(message);
  try {
    message->link = net::Link::connect(loop_, message->addresses.front(), limits_);
  } catch (const std::exception&) {
    return end_fetch(message);
  }
  message->addresses.erase(message->addresses.begin());
  message->link->send({tag_, message->request()});
  message->link->start({[this, message](std::string_view frame) { on_parent_frame(message, frame); },
                        [this, message](const std::string&) { dial(message); }});
}

void Forwarder::on_parent_frame(const MessagePtr& message, std::string_view frame) {
  Arrival& arrival = *message->arrival;
  if (!message->answered) {
    if (!frame.empty() && frame != message->request()) throw Malformed("an answer to another request");
    message->heard = true;
    message->answered = !frame.empty();
    return;
  }
  message->idle_ticks = 0;
  if (frame.empty()) return;
  try {
    arrival.append(frame);
  } catch (const std::system_error&) {
    return end_fetch(message);  // If memory is still short when the sender's pieces come, that is reported.
  }
  if (arrival.is_whole()) return end_fetch(message);
  if (arrival.filled - message->acknowledged >= kAckBytes) message->acknowledge();
}

void Forwarder::end_fetch(const MessagePtr& message) {
  const std::string& parent = message->arrival->offer.parent;
  if (!message->heard) avoided_.put(parent, {net::Clock::now() + kLongestAvoidance, kLongestAvoidance});
  if (message->arrival->is_whole()) avoided_.put(parent, {});
  if (message->link) std::exchange(message->link, nullptr)->close();
  message->idle_ticks = 0;
  std::exchange(message->on_fetched, {})();
}

void Forwarder::time_out(const MessagePtr& message) {
  const std::string& parent = message->arrival->offer.parent;
  const Avoidance* last = avoided_.find(parent);
  const auto length = std::clamp<net::Clock::duration>(last == nullptr ? 0s : 2 * last->length,
                                                       kShortestAvoidance, kLongestAvoidance);
  avoided_.put(parent, {net::Clock::now() + length, length});
  end_fetch(message);
}

void Forwarder::abandon(const Arrival& arrival) {
  const auto found =
      std::ranges::find(messages_, &arrival, [](const auto& each) { return each->arrival.get(); });
  if (found != messages_.end()) forget(MessagePtr(*found));
}

net::Link::Handlers Forwarder::serve(const std::shared_ptr<net::Link>& link, std::string_view request) {
  const auto child = std::make_shared<Child>(Child{link, wire::decode<Request>(request)});
  if (forgotten_.find(child->request.id) != nullptr) {
    link->send(request);
    link->close();
    return {};
  }
  // The child's offer may have come before this host's own, so it waits even for a message that is unknown.
  children_.push_back(child);
  keep_ticking();
  if (const MessagePtr message = wanted_by(*child)) {
    feed(*message);
  } else {
    link->send("");
  }
  const auto on_frame = [this, child](std::string_view frame) {
    const auto count = wire::decode<std::uint64_t>(frame);
    if (count > child->sent) throw Malformed("an acknowledgement of bytes never sent");
    child->acknowledged = count;
    child->silent_ticks = 0;
    if (const MessagePtr message = wanted_by(*child)) feed(*message);
  };
  return {on_frame, [this, child](const std::string&) { drop(child); }};
}

Forwarder::MessagePtr Forwarder::wanted_by(const Child& child) const {
  const auto found = std::ranges::find_if(
      messages_, [&](const auto& message) { return child.wants(message->arrival->offer); });
  return found == messages_.end() ? nullptr : *found;
}

bool Forwarder::is_wanted(const MessagePtr& message) const {
  return std::ranges::any_of(children_,
                             [&](const auto& child) { return child->wants(message->arrival->offer); });
}

void Forwarder::feed(const Message& message) {
  const Arrival& arrival = *message.arrival;
  std::array<char, kPiece> piece;
  for (const ChildPtr& child : children_) {
    if (!child->wants(arrival.offer)) continue;
    if (!std::exchange(child->answered, true)) child->link->send(wire::encode(child->request));
    while (child->sent < arrival.filled && child->sent - child->acknowledged < kWindow) {
      const ssize_t count =
          pread(arrival.memory->get(), piece.data(), std::min(kPiece, arrival.filled - child->sent),
                static_cast<off_t>(child->sent));
      if (count <= 0) {
        child->link->close();
        break;
      }
      child->link->send(std::string_view(piece.data(), count));
      child->sent += count;
    }
  }
}

void Forwarder::drop(const ChildPtr& child) {
  child->link->close();
  children_.remove(child);
  if (const MessagePtr message = wanted_by(*child); message && message->unserved > 0) --message->unserved;
  trim();
}

void Forwarder::forget(const MessagePtr& message) {
  const Offer& offer = message->arrival->offer;
  message->on_fetched = {};
  if (message->link) std::exchange(message->link, nullptr)->close();
  std::erase_if(children_, [&](const ChildPtr& child) {
    if (child->wants(offer)) child->link->close();
    return child->wants(offer);
  });
  forgotten_.put(offer.id, true);
  messages_.remove(message);
}

// A message that is still arriving is never forgotten here. Each session has at most one of those.
void Forwarder::trim() {
  std::size_t kept = 0;
  std::uint64_t bytes = 0;
  for (const MessagePtr& message : std::vector(messages_.rbegin(), messages_.rend())) {
    if (!message->arrival->is_whole() || message->on_fetched || is_wanted(message)) continue;
    if (message->unserved == 0 || message->idle_ticks > kChildTicks || kept == kMostKept ||
        bytes + message->arrival->size > kMostKeptBytes) {
      forget(message);
    } else {
      ++kept;
      bytes += message->arrival->size;
    }
  }
}

void Forwarder::keep_ticking() {
  if (!std::exchange(ticking_, true)) loop_.after(kTick, [this] { tick(); });
}

void Forwarder::tick() {
  ticking_ = false;
  for (const MessagePtr& message : std::list(messages_)) {
    ++message->idle_ticks;
    if (message->on_fetched && message->tick_fetch()) time_out(message);
    if (message->link && message->answered) message->acknowledge();
  }
  for (const ChildPtr& child : std::list(children_)) {
    // An empty frame asks the child to keep waiting. So when a host fails, only its own children turn to the
    // sender, and theirs stay with them. If the sender is silent too, this host may be the one that is cut
    // off.
    const MessagePtr message = wanted_by(*child);
    if (message && message->idle_ticks <= kParentTicks) child->link->send("");
    if (++child->silent_ticks > kChildTicks) drop(child);
  }
  trim();
  if (!messages_.empty() || !children_.empty()) keep_ticking();
}

}  // namespace viceroy::host
