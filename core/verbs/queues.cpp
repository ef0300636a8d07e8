#include "verbs/queues.h"

#include <fcntl.h>

#include <algorithm>
#include <thread>

#include "base/error.h"
#include "base/random.h"
#include "verbs/settings.h"

namespace viceroy::verbs {
namespace {

// The library refuses to destroy a parent that is still in use, so the result keeps its parent alive.
template <class T>
std::shared_ptr<T> own(T* made, int (*destroy)(T*), const char* what,
                       std::shared_ptr<void> parent = nullptr) {
  if (!made) throw_errno(what);
  return {made, [destroy, parent = std::move(parent)](T* owned) mutable {
            destroy(owned);
            parent.reset();
          }};
}

int change(Qp* pair, QpAttributes attributes, int which) {
  return std::abs(api().ibv_modify_qp(pair, &attributes, which));
}

// It stops early if the connection has been destroyed.
void connect(const std::weak_ptr<Qp>& weak, const std::array<QpAttributes, 2>& transitions, int retries) {
  for (int retry = 1;; std::this_thread::sleep_for(retry++ * settings().connect_pause)) {
    const std::shared_ptr<Qp> pair = weak.lock();
    if (!pair) return;
    const int error = change(pair.get(), transitions[0], kToReceiving);
    if (error == ETIMEDOUT && retry <= retries) continue;
    return check(error != 0 ? error : change(pair.get(), transitions[1], kToSending),
                 "cannot connect a queue pair");
  }
}

}  // namespace

Completions::Completions(const Card& card)
    : channel_(own(api().ibv_create_comp_channel(card.context), api().ibv_destroy_comp_channel,
                   "cannot create a completion channel")),
      // With room for what a destroyed connection leaves behind.
      queue_(own(api().ibv_create_cq(card.context, 4 * kDepth, nullptr, channel_.get(), 0),
                 api().ibv_destroy_cq, "cannot create a completion queue", channel_)) {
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
    : card_(&card), link_(current_link(card)), first_packet_(random_id() & 0xFFFFFF) {
  QpPlan plan{.send_cq = completions.queue_.get(),
              .recv_cq = completions.queue_.get(),
              .cap = {kDepth, 1, 1, 1, 0},
              .qp_type = kReliableConnection,
              .sq_sig_all = 1};
  pair_ = own(api().ibv_create_qp(card.domain, &plan), api().ibv_destroy_qp, "cannot create a queue pair",
              completions.queue_);
  // The connection allows all access. Each registration restricts that for its own memory.
  const QpAttributes initial{
      .qp_state = State::kInit,
      .qp_access_flags = kRemoteRead | kRemoteWrite | (card.atomics ? kRemoteAtomic : 0),
      .pkey_index = settings().partition,
      .port_num = card.port};
  check(change(pair_.get(), initial, kToInit), "cannot set up a queue pair");
}

Address Connection::address() const {
  return {link_.gid,      pair_->qp_num, first_packet_, link_.lid, static_cast<std::uint8_t>(link_.mtu),
          card_->reads_in};
}

std::array<QpAttributes, 2> Connection::transitions(const Address& other) const {
  const Destination destination{
      .grh = {other.gid, 0, static_cast<std::uint8_t>(link_.gid_index), 64, settings().traffic_class},
      .dlid = other.lid,
      .sl = settings().service_level,
      .is_global = link_.routed,
      .port_num = card_->port};
  return {{{.qp_state = State::kReceiving,
            .path_mtu = std::min<int>(link_.mtu, other.mtu),
            .rq_psn = other.first_packet,
            .dest_qp_num = other.number,
            .ah_attr = destination,
            .max_dest_rd_atomic = card_->reads_in,
            .min_rnr_timer = 12},
           {.qp_state = State::kSending,
            .sq_psn = first_packet_,
            .max_rd_atomic = std::min(card_->reads_out, other.reads_in),
            .timeout = settings().timeout_exponent,
            .retry_cnt = settings().retries,
            .rnr_retry = 7}}};
}

void Connection::start_connecting(const Address& other) {
  std::packaged_task<void()> task([pair = std::weak_ptr(pair_), steps = transitions(other)] {
    connect(pair, steps, settings().connect_retries);
  });
  connected_ = task.get_future();
  std::thread(std::move(task)).detach();
}

bool Connection::is_connected() const {
  if (connected_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return false;
  connected_.get();
  return true;
}

void Connection::connect_to_itself() { connect(pair_, transitions(address()), 0); }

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
