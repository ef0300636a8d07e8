// An agent's sessions to other agents: it dials and accepts them, resumes broken links, watches for
// silence, and knows which session leads to which host. Used only by the loop's handlers.
#pragma once

#include <list>
#include <map>
#include <set>

#include "base/recent.h"
#include "host/forwarder.h"

namespace viceroy::host {

class Network {
 public:
  struct Handlers {
    std::function<void(Packet)> on_packet;
    std::function<void(const std::string& host, const Cause&)> on_lost;
  };

  Network(net::Loop& loop, std::string address, Fd listener, const Access& access, Handlers handlers);
  ~Network();

  // A host has as many names as there are ways to dial it.
  bool is_here(const std::string& host) const { return names_.contains(host); }
  Strings reached() const;  // The other hosts that have answered, and have not been lost since.
  void expect(const Attach& attach);
  void send(Packet packet);
  // Runs `task`, and then at once writes what it has sent. Otherwise the loop's thread does that later.
  void batch(const net::Task& task);
  std::size_t backlog(const std::string& host) const;  // Packets that wait to leave.

  // Tells every peer that this host is ending.
  void leave(const Cause& cause);
  bool flushed() const;

 private:
  struct PeerSession;
  struct Hello;
  struct Loss;
  using SessionPtr = std::shared_ptr<PeerSession>;

  SessionPtr add_session(std::uint32_t timeout_ms);
  SessionPtr open(const std::string& host);
  const SessionPtr& route_to(const std::string& host);
  bool leads_back(const std::string& host, const SessionPtr& source) const;
  void send_to_many(const Packet& packet, const SessionPtr& source);
  void add_name(const std::string& name);
  void send_names(const PeerSession& session) const;
  void dial(const SessionPtr& session);
  void accept(const std::shared_ptr<net::Link>& link);
  SessionPtr greet(const std::shared_ptr<net::Link>& link, const Hello& hello);
  net::Link::Handlers handlers_of(const SessionPtr& session);
  void on_frame(const SessionPtr& session, std::string_view frame);
  void on_record(const SessionPtr& session, std::string_view record);
  void learn_route(const std::string& host, const SessionPtr& session);
  void on_host_news(const SessionPtr& session, const Packet& news);
  void on_close(const SessionPtr& session, const std::string& reason);
  void tick(const SessionPtr& session);
  void pump(const SessionPtr& session);
  void flush();
  void remove(const SessionPtr& session);
  void lose(const SessionPtr& session, const Cause& cause);
  void announce(const std::string& host, Loss loss);

  net::Loop& loop_;
  const std::uint64_t id_;
  const std::string address_;
  Handlers handlers_;
  std::set<std::string> names_;
  Attach defaults_;
  std::map<std::string, Attach> expected_;
  std::string gateway_;
  std::list<SessionPtr> sessions_;
  std::map<std::string, SessionPtr> routes_;
  std::vector<SessionPtr> to_flush_;
  bool batching_ = false;
  Recent<std::string, bool> lost_{1 << 12};
  std::vector<std::shared_ptr<net::Link>> leaving_;
  std::optional<net::Listener> listener_;
  Forwarder forwarder_;
};

}  // namespace viceroy::host
