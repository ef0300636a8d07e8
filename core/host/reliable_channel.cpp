#include "host/reliable_channel.h"

#include <algorithm>

namespace viceroy::host {

namespace {

// A packet's first record has its envelope, the size of its segment and its body. The segment follows in
// pieces. Each piece shows the peer that this host is alive, so a slow transfer is never taken for silence.
// An `offer` is a head that starts with an Offer, and `fetched` is the answer to one that names a parent.
// Until that answer comes, `urge` says that a command or a notice waits for it.
enum class Record : char { head, piece, offer, fetched, urge };
constexpr std::size_t kPiece = std::size_t{64} << 10;
constexpr std::size_t kWindow = std::size_t{8} << 20;
// Each queued segment holds a descriptor. In a long queue the smaller ones are copied and closed, or the
// agent could run out of descriptors.
constexpr std::size_t kLongQueue = 64;
constexpr std::size_t kLargestCopy = std::size_t{8} << 20;

// Stands for any proc in a flow. No message may overtake its sender's commands or death notice, or any news
// of a host.
constexpr ProcId kAnyone{0, kAgentRank};

bool is_between_procs(const Envelope& envelope) {
  return !envelope.is_notice() && !is_agent(envelope.from.id) && !envelope.to.empty() &&
         !is_agent(envelope.to[0].id);
}

std::size_t flow(const ProcId& from, const ProcId& to) {
  return ProcIdHash()(from) * 1'000'003 + ProcIdHash()(to);
}

std::string head(const Packet& packet, std::uint64_t segment_size, const std::optional<Offer>& offer = {}) {
  std::string record = wire::encode(offer ? Record::offer : Record::head);
  if (offer) wire::put(record, *offer);
  wire::put(record, packet.envelope);
  wire::put(record, segment_size);
  return record += packet.body;
}

}  // namespace

void Arrival::append(std::string_view bytes) {
  if (bytes.size() > size - filled) throw Malformed("a segment is longer than it claims");
  if (bytes.empty()) return;
  net::write_at(memory->get(), bytes, filled);
  filled += bytes.size();
  if (on_growth) on_growth();
}

bool ReliableChannel::may_pass(const Envelope& envelope) const {
  const auto busy = [&](const Target& target) { return flows_.contains(flow(envelope.from.id, target.id)); };
  return is_between_procs(envelope) && !flows_.contains(flow(kAnyone, kAnyone)) && !busy({kAnyone}) &&
         std::ranges::none_of(envelope.to, busy);
}

void ReliableChannel::count(const Envelope& envelope, int change) {
  const auto add = [&](const ProcId& from, const ProcId& to) {
    int& waiting = flows_[flow(from, to)];
    waiting += change;
    if (waiting == 0) flows_.erase(flow(from, to));
  };
  if (!is_between_procs(envelope)) {
    urgent_ += change;
    return add(envelope.to.empty() ? kAnyone : envelope.from.id, kAnyone);
  }
  for (const Target& target : envelope.to) add(envelope.from.id, target.id);
}

void ReliableChannel::push(Packet packet, std::optional<Offer> offer) {
  if (!packet.attached && may_pass(packet.envelope)) return express_.push_back(std::move(packet));
  count(packet.envelope, 1);
  Waiting& waiting =
      outbox_.emplace_back(Waiting{std::move(packet), express_cut_ + express_.size(), std::move(offer)});
  if (!waiting.packet.attached || outbox_.size() <= kLongQueue) return;
  try {
    const net::Segment segment(waiting.packet.attached->get());
    if (segment.bytes().size() > kLargestCopy) return;
    waiting.copy = segment.bytes();
    waiting.packet.attached.reset();
  } catch (const std::exception&) {
    return;  // `cut` meets the same error when it reaches this packet, and reports it then.
  }
}

std::deque<Packet> ReliableChannel::take_unsent() {
  for (Waiting& waiting : std::exchange(outbox_, {})) {
    if (!waiting.copy.empty()) {
      waiting.packet.attached = std::make_shared<Fd>(net::create_memory(0));
      net::write_at(waiting.packet.attached->get(), waiting.copy, 0);
    }
    express_.push_back(std::move(waiting.packet));
  }
  flows_.clear();
  urgent_ = 0;
  return std::exchange(express_, {});
}

// A packet in the outbox never overtakes an older express packet.
bool ReliableChannel::is_outbox_ready() const {
  return !outbox_.empty() && stage_ != Stage::waiting && express_cut_ >= outbox_.front().after;
}

bool ReliableChannel::must_urge() const { return stage_ == Stage::waiting && urgent_ > 0 && !urged_; }

std::string ReliableChannel::cut() {
  if (fetched_) return wire::encode(Record::fetched) + wire::encode(*std::exchange(fetched_, {}));
  if (must_urge()) {
    urged_ = true;
    return wire::encode(Record::urge);
  }
  outbox_turn_ = is_outbox_ready() && (express_.empty() || !outbox_turn_);  // The two queues take turns.
  if (!outbox_turn_) {
    std::string record = head(express_.front(), 0);
    express_.pop_front();
    ++express_cut_;
    return record;
  }
  const Packet& packet = outbox_.front().packet;
  std::string record;
  if (stage_ == Stage::pieces) {
    // If the peer has fetched all, the one piece is empty.
    record = wire::encode(Record::piece).append(wire::take(unsent_, std::min(kPiece, unsent_.size())));
  } else {
    if (packet.attached) sending_ = std::make_unique<net::Segment>(packet.attached->get());
    unsent_ = sending_ ? sending_->bytes() : outbox_.front().copy;
    const std::optional<Offer>& offer = outbox_.front().offer;
    record = head(packet, unsent_.size(), offer);
    stage_ = offer && !offer->parent.empty() ? Stage::waiting : Stage::pieces;
  }
  if (!unsent_.empty()) return record;
  stage_ = Stage::head;
  sending_.reset();
  count(packet.envelope, -1);
  outbox_.pop_front();
  return record;
}

std::optional<std::string_view> ReliableChannel::next() {
  if (written_ == acknowledged_ + unacknowledged_.size()) {
    const bool any = fetched_ || must_urge() || !express_.empty() || is_outbox_ready();
    if (!any || unacknowledged_bytes_ >= kWindow) return std::nullopt;
    unacknowledged_bytes_ += unacknowledged_.emplace_back(cut()).size();
  }
  return unacknowledged_[written_++ - acknowledged_];
}

void ReliableChannel::acknowledge(std::uint64_t count) {
  if (count < acknowledged_ || count > written_) throw Malformed("an acknowledgement of records never sent");
  for (; acknowledged_ < count; ++acknowledged_) {
    unacknowledged_bytes_ -= unacknowledged_.front().size();
    unacknowledged_.pop_front();
  }
}

void ReliableChannel::resume(std::uint64_t count) {
  written_ = acknowledged_ + unacknowledged_.size();
  acknowledge(count);
  written_ = count;
}

std::optional<Packet> ReliableChannel::receive(std::string_view record) {
  ++received_;
  const auto type = wire::get<Record>(record);
  if (type == Record::head || type == Record::offer) return receive_head(record, type == Record::offer);
  if (type == Record::fetched) {
    const auto fetched = wire::decode<std::uint64_t>(record);
    if (stage_ != Stage::waiting || fetched > unsent_.size()) throw Malformed("an answer to no offer");
    unsent_.remove_prefix(fetched);
    stage_ = Stage::pieces;
    urged_ = false;
    return std::nullopt;
  }
  if (type == Record::urge && arrival_) {
    arrival_->urgent = true;
    return std::nullopt;
  }
  if (type != Record::piece || !arrival_ || fetching_) throw Malformed("a record out of turn");
  arrival_->append(record);
  if (!arrival_->is_whole()) return std::nullopt;
  arrival_.reset();
  return std::exchange(arriving_, {});
}

std::optional<Packet> ReliableChannel::receive_head(std::string_view record, bool offered) {
  Offer offer = offered ? wire::get<Offer>(record) : Offer();
  Packet packet{wire::get<Envelope>(record)};
  const auto size = wire::get<std::uint64_t>(record);
  packet.body = record;
  const Envelope::Kind kind = packet.envelope.kind;
  if (kind > Envelope::Kind::absent || kind == Envelope::Kind::connect ||
      (kind == Envelope::Kind::bulk) != (size > 0) || (offered && size == 0)) {
    throw Malformed("an envelope that cannot cross between hosts");
  }
  if (size == 0) return packet;
  if (arrival_) throw Malformed("a segment is shorter than it claims");
  packet.attached = std::make_shared<Fd>(net::create_memory(0));
  fetching_ = !offer.parent.empty();
  arrival_ = std::make_shared<Arrival>(Arrival{std::move(offer), packet.attached, size});
  if (offered) offered_ = arrival_;
  arriving_ = std::move(packet);
  return std::nullopt;
}

void ReliableChannel::ask_for_rest() {
  fetching_ = false;
  fetched_ = arrival_->filled;
}

}  // namespace viceroy::host
