// One process's part of the runtime: its mailboxes, ports and pending calls, and its links to other
// procs. Every method may be called from any thread, and only the waits block.
// The methods are in sending.cpp, receiving.cpp, endings.cpp and waiting.cpp.
#pragma once

#include "actor/message.h"
#include "base/recent.h"

namespace viceroy::actor {

// The receiver has left too much unread.
struct QueueFull : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Cast {
  Header header;  // Its rank is that of the first proc.
  Procs procs;
  Payload payload;
  std::size_t queue_limit = SIZE_MAX;
};

struct CallOptions {
  bool settle = false;
  std::optional<net::Clock::duration> timeout;
};

class Node {
 public:
  using Duration = net::Clock::duration;

  // If `expendable`, the process is killed when its agent goes away.
  Node(ProcRef self, Fd agent, bool expendable);
  ~Node();
  const ProcRef& self() const { return self_->ref; }
  // Waits a moment for what was sent to leave.
  void flush(Duration timeout);

  // Sending. These throw QueueFull, and then nothing was sent.
  void send(const Cast& cast);
  std::shared_ptr<Call> call(Cast cast, const CallOptions& options);
  void reply(const Message& request, Kind kind, const Payload& payload);
  // Sends commands[i] to hosts[i].
  std::shared_ptr<Call> command(const host::Strings& hosts, std::vector<host::Command> commands,
                                const CallOptions& options);
  void reply_to_probe(host::ProbeReply probe_reply);
  // False if the call had already ended.
  bool cancel(Call& call, const std::string& reason);
  net::SharedFd pack(std::span<const std::string_view> parts);
  // Waits until `cast` would fit its limit.
  bool wait_for_room(const Cast& cast, Duration timeout);

  // Receiving.
  std::shared_ptr<Queue> open_channel();
  std::shared_ptr<Queue> mailbox(MeshId actor);  // Null if it has ended.
  std::optional<Message> pop(Queue& queue, std::size_t want);
  std::size_t depth(const Queue& queue);
  void push_urgent(Queue& queue, Kind kind, std::string bytes);
  void end_actor(Queue& mailbox, const Cause& cause);
  // Replies from `first` on, or else the reason why there will be no more.
  std::vector<Message> replies(const Call& call, std::size_t first, std::size_t count);

  // False after the timeout, and on a signal. With `read`, the thread reads the sockets itself as it waits.
  bool wait(Waitable& waitable, std::size_t want, Duration timeout, bool read = true);
  void wait_readable(int fd, Duration timeout);
  // False if it is ready now; otherwise the notifier will fire with the token.
  bool watch(Waitable& waitable, Waitable::Waiter waiter);
  void unwatch(Waitable& waitable, std::uint64_t token);

  template <class Function>
  auto supervise(Function function) {
    const std::scoped_lock lock(mutex_);
    return function(supervisor_);
  }

 private:
  using PeerPtr = std::shared_ptr<Peer>;
  struct Credits : Waitable {
    bool ready(std::size_t want) const override { return count >= want; }
    std::size_t count = 0;
  };

  // Handlers of the loop, which take the mutex.
  void on_agent_frame(std::string_view frame);
  void on_frame(const PeerPtr& peer, net::Link& link, std::string_view frame,
                std::optional<std::uint32_t> rank);
  void on_gone(const ProcRef& proc, const Cause& cause, bool undelivered);

  // The rest need the mutex.
  const PeerPtr& peer(const ProcRef& ref);
  void add_link(const PeerPtr& peer, Fd socket);
  const ProcRef* over_limit(const Cast& cast);
  void transmit(std::span<const ProcRef> procs, Header header, const Payload& payload);
  void tell(const PeerPtr& peer, Header header, std::string_view bytes = {});
  void write(const std::shared_ptr<net::Link>& link, net::Link::Frame frame);
  void release_held();
  void keep_pool();
  std::shared_ptr<Call> open_call(MeshId actor, Procs procs, std::uint32_t first_rank,
                                  const CallOptions& options);
  bool cancel_locked(Call& call, const std::string& reason);
  void withdraw(const ProcRef& proc, MeshId actor, PortId port);

  void note_arrival(net::Link& link);
  void on_probe(host::Probe probe);
  void receive(Message message);
  void receive_for_actor(Message message);
  void receive_for_port(Message message);
  void refuse(const Message& message, const Cause& cause);
  void bounce(MeshId sender, MeshId receiver, const PeerPtr& from, std::string cause);
  void taken(const Message& message);
  void end_member(Call& call, std::uint32_t index, const Cause& cause);
  void end_actor_locked(Queue& mailbox, const Cause& cause);
  void announce(const Supervisor::Directives& directives);
  void forget_peer(const ProcRef& proc, const Cause& cause, bool undelivered);

  net::Loop loop_;
  net::SegmentPool pool_;
  std::shared_ptr<net::Link> agent_;
  PeerPtr self_;

  std::mutex mutex_;
  std::optional<Cause> agent_lost_;
  std::unordered_map<ProcId, PeerPtr, host::ProcIdHash> peers_;
  std::unordered_map<MeshId, std::shared_ptr<Queue>> mailboxes_;
  Recent<MeshId, Cause> ended_{1 << 14};
  PortId last_port_;
  std::unordered_map<PortId, Queue*> channels_;
  std::unordered_map<PortId, Call*> calls_;
  Supervisor supervisor_;
  Credits credits_;

  // The direct link that brought the last messages, and how many in a row.
  std::shared_ptr<net::Link> last_link_;
  std::size_t in_a_row_ = 0;
  net::Clock::time_point last_arrival_;

  // Bursts.
  net::Clock::time_point last_send_;
  std::size_t burst_ = 0;
  std::unordered_set<std::shared_ptr<net::Link>> held_;
  bool release_due_ = false;
  net::Loop::Timer pool_expiry_{};
};

}  // namespace viceroy::actor
