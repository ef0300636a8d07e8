#include "verbs/queues.h"

#include <fcntl.h>

#include <algorithm>

#include "base/random.h"

namespace viceroy::verbs {
namespace {

// A packet is tried eight times, 4 us * 2^16 apart. So a lost peer is noticed in a few seconds.
constexpr std::uint8_t kTimeoutExponent = 16;
constexpr std::uint8_t kRetries = 7;

template <class T>
std::shared_ptr<T> own(T* made, int (*destroy)(T*), const char* what) {
  if (!made) throw_errno(what);
  return {made, destroy};
}

}  // namespace

Completions::Completions(const Card& card)
    : channel_(own(api().ibv_create_comp_channel(card.context), api().ibv_destroy_comp_channel,
                   "cannot create a completion channel")),
      // With room for what a destroyed connection leaves behind.
      queue_(own(api().ibv_create_cq(card.context, 4 * kDepth, nullptr, channel_.get(), 0),
                 api().ibv_destroy_cq, "cannot create a completion queue")) {
  ::fcntl(fd(), F_SETFL, O_NONBLOCK);
}

void Completions::take(std::vector<WorkDone>& done) {
  std::array<WorkDone, 32> some;
  while (const int count = channel_->context->ops.poll_cq(queue_.get(), some.size(), some.data())) {
    if (count < 0) throw std::runtime_error("an RDMA card's completion queue has failed");
    done.insert(done.end(), some.begin(), some.begin() + count);
  }
}

void Completions::arm() {
  check(channel_->context->ops.req_notify_cq(queue_.get(), 0), "cannot watch a completion queue");
}

void Completions::acknowledge() {
  Cq* queue = nullptr;
  void* unused = nullptr;
  while (api().ibv_get_cq_event(channel_.get(), &queue, &unused) == 0) api().ibv_ack_cq_events(queue, 1);
}

Connection::Connection(const Card& card, const Completions& completions)
    : card_(&card), first_packet_(random_id() & 0xFFFFFF) {
  QpPlan plan{.send_cq = completions.queue_.get(),
              .recv_cq = completions.queue_.get(),
              .cap = {kDepth, 1, 1, 1, 0},
              .qp_type = kReliableConnection,
              .sq_sig_all = 1};
  pair_ = own(api().ibv_create_qp(card.domain, &plan), api().ibv_destroy_qp, "cannot create a queue pair");
  // Each registration narrows this to what its owner allows.
  change({.qp_state = State::kInit,
          .qp_access_flags = kRemoteRead | kRemoteWrite | (card.atomics ? kRemoteAtomic : 0),
          .pkey_index = card.partition,
          .port_num = card.port},
         kToInit);
}

Address Connection::address() const {
  return {card_->gid,     pair_->qp_num, first_packet_, card_->lid, static_cast<std::uint8_t>(card_->mtu),
          card_->reads_in};
}

void Connection::connect(const Address& other) {
  const Destination destination{
      .grh = {other.gid, 0, static_cast<std::uint8_t>(card_->gid_index), 64, card_->traffic_class},
      .dlid = other.lid,
      .sl = card_->service_level,
      .is_global = card_->routed,
      .port_num = card_->port};
  change({.qp_state = State::kReceiving,
          .path_mtu = std::min<int>(card_->mtu, other.mtu),
          .rq_psn = other.first_packet,
          .dest_qp_num = other.number,
          .ah_attr = destination,
          .max_dest_rd_atomic = card_->reads_in,
          .min_rnr_timer = 12},
         kToReceiving);
  change({.qp_state = State::kSending,
          .sq_psn = first_packet_,
          .max_rd_atomic = std::min(card_->reads_out, other.reads_in),
          .timeout = kTimeoutExponent,
          .retry_cnt = kRetries,
          .rnr_retry = kRetries},
         kToSending);
}

void Connection::change(QpAttributes attributes, int which) {
  check(api().ibv_modify_qp(pair_.get(), &attributes, which), "cannot connect a queue pair");
}

void Connection::post(const Order& order) {
  Piece piece{order.local.address, static_cast<std::uint32_t>(order.size), order.local.key};
  Work work{.wr_id = order.id, .sg_list = &piece, .num_sge = 1, .opcode = order.opcode};
  if (order.opcode == Opcode::kFetchAdd) {
    work.wr.atomic = {order.remote.address, order.operand, 0, order.remote.key};
  } else if (order.opcode == Opcode::kCompareSwap) {
    work.wr.atomic = {order.remote.address, order.expected, order.operand, order.remote.key};
  } else {
    work.wr.rdma = {order.remote.address, order.remote.key};
  }
  Work* refused = nullptr;
  check(pair_->context->ops.post_send(pair_.get(), &work, &refused), "cannot post work");
}

}  // namespace viceroy::verbs
