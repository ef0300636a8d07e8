#include <gtest/gtest.h>

#include <future>
#include <numeric>
#include <random>
#include <thread>

#include "actor/node.h"
#include "host/network.h"
#include "host/reliable_channel.h"
#include "net/socket.h"

namespace viceroy::host {
namespace {

using namespace std::chrono_literals;

net::SharedFd segment_of(net::SegmentPool& pool, std::string_view bytes) { return pool.pack({&bytes, 1}); }

std::string contents(const net::SharedFd& fd) {
  const net::Segment segment(fd->get());
  return {segment.parts().at(0).data(), segment.parts().at(0).size()};
}

TEST(ReliableChannel, DeliversEachPacketOnceAndInOrderWhereverLinksBreak) {
  net::SegmentPool pool;
  const std::string large(200'000, 'x');
  for (unsigned seed = 0; seed < 30; ++seed) {
    std::mt19937 random(seed);
    ReliableChannel sender;
    ReliableChannel receiver;
    for (int i = 0; i < 50; ++i) {
      sender.push(i % 10 == 0 ? Packet{{Envelope::Kind::bulk}, std::to_string(i), segment_of(pool, large)}
                              : Packet{{}, std::to_string(i)});
    }
    std::deque<std::string> link;
    for (int expected = 0; expected < 50;) {
      const auto choice = random() % 10;
      if (choice == 0) {
        link.clear();
        sender.resume(receiver.received());
      } else if (choice == 1) {
        sender.acknowledge(receiver.received());
      } else if (choice < 6 || link.empty()) {
        if (const auto record = sender.next()) link.emplace_back(*record);
      } else {
        if (const auto packet = receiver.receive(link.front())) {
          ASSERT_EQ(packet->body, std::to_string(expected)) << "seed " << seed;
          ASSERT_TRUE(expected++ % 10 != 0 || contents(packet->attached) == large) << "seed " << seed;
        }
        link.pop_front();
      }
    }
    EXPECT_THROW(sender.acknowledge(receiver.received() + 1), Malformed);
  }
}

TEST(ReliableChannel, SendsOnlyWhatThePeerHasNotFetchedAndKeepsTheOrderWhereverLinksBreak) {
  net::SegmentPool pool;
  for (unsigned seed = 0; seed < 30; ++seed) {
    std::mt19937 random(seed);
    std::string large(200'000, '\0');
    std::iota(large.begin(), large.end(), static_cast<char>(seed));
    const net::SharedFd segment = segment_of(pool, large);
    const std::string bytes(net::Segment(segment->get()).bytes());
    std::array<ReliableChannel, 2> ends;  // The sender and the receiver.
    std::array<std::deque<std::string>, 2> links;
    for (int i = 0; i < 12; i += 2) {
      ends[0].push({{Envelope::Kind::bulk, {}, "", {{}}}, std::to_string(i), segment},
                   Offer{.parent = "parent"});
      ends[0].push({{.to = {{}}}, std::to_string(i + 1)});
    }
    std::shared_ptr<Arrival> fetching;
    std::size_t missing = 0;
    std::size_t crossed = 0;
    for (int expected = 0; expected < 12;) {
      const auto choice = random() % 10;
      const auto side = random() % 2;
      if (choice == 0) {
        links = {};
        for (const int end : {0, 1}) ends.at(end).resume(ends.at(1 - end).received());
      } else if (choice == 1 && fetching) {
        const std::size_t count =
            std::array<std::size_t, 3>{0, random() % bytes.size(), bytes.size()}.at(seed % 3);
        std::exchange(fetching, {})->append(bytes.substr(0, count));
        missing += bytes.size() - count;
        ends[1].ask_for_rest();
      } else if (choice < 6 || links.at(side).empty()) {
        if (const auto record = ends.at(side).next()) links.at(side).emplace_back(*record);
      } else {
        crossed += links.at(side).front().size();
        if (const auto packet = ends.at(1 - side).receive(links.at(side).front())) {
          ASSERT_EQ(packet->body, std::to_string(expected)) << "seed " << seed;
          ASSERT_TRUE(expected++ % 2 != 0 || contents(packet->attached) == large) << "seed " << seed;
        }
        links.at(side).pop_front();
        if (const auto offered = ends[1].take_offered()) fetching = offered;
      }
    }
    EXPECT_LT(crossed, missing + 2000) << "seed " << seed;
  }
}

TEST(Forwarding, EveryHostButTheFirstHasAnEarlierParentWhichExpectsIt) {
  for (const std::size_t count : {2, 16, 1000}) {
    Strings hosts;
    for (std::size_t i = 0; i < count; ++i) hosts.push_back(std::to_string(i));
    EXPECT_TRUE(plan_forwarding(hosts, 200'000).empty());
    std::vector<Offer> offers = plan_forwarding(hosts, 64 << 20);
    ASSERT_EQ(offers.size(), count);
    EXPECT_EQ(offers[0].parent, "");
    EXPECT_EQ(offers[0].children, count == 1000 ? 2 : 1);
    for (std::size_t i = 1; i < count; ++i) {
      ASSERT_LT(offers[i].parent_position, offers[i].position);
      EXPECT_EQ(offers[i].parent, hosts[offers[i].parent_position]);
      --offers[offers[i].parent_position].children;
    }
    for (const Offer& offer : offers) EXPECT_EQ(offer.children, 0);
  }
}

TEST(ReliableChannel, ASmallMessagePassesALargeOneOnlyIfNothingOrdersThem) {
  net::SegmentPool pool;
  ReliableChannel sender;
  ReliableChannel receiver;
  const auto push = [&](std::uint32_t from, std::uint32_t to, const std::string& body, bool large = false) {
    sender.push({{large ? Envelope::Kind::bulk : Envelope::Kind::message, {"", {1, from}}, "", {{{2, to}}}},
                 body,
                 large ? segment_of(pool, std::string(1'000'000, 'x')) : nullptr});
  };
  push(0, 0, "large", true);
  EXPECT_FALSE(receiver.receive(sender.next().value_or("")));
  push(0, 0, "same-pair");
  push(1, 0, "other-sender");
  push(0, 1, "other-receiver");
  push(1, kAgentRank, "command");
  push(1, 1, "after-command");
  std::string order;
  while (const auto record = sender.next()) {
    if (const auto packet = receiver.receive(*record)) order += packet->body + " ";
  }
  EXPECT_EQ(order, "other-sender other-receiver large same-pair command after-command ");
}

TEST(ReliableChannel, SaysOfEachOfferWhetherACommandWaitsBehindIt) {
  net::SegmentPool pool;
  ReliableChannel sender;
  ReliableChannel receiver;
  std::string order;
  const auto exchange = [&] {
    while (const auto record = receiver.next()) sender.receive(*record);
    while (const auto record = sender.next()) {
      if (const auto packet = receiver.receive(*record)) order += packet->body + " ";
    }
  };
  const Packet large{
      {Envelope::Kind::bulk, {}, "", {{}}}, "large", segment_of(pool, std::string(200'000, 'x'))};
  for (int round = 0; round < 2; ++round) {
    order.clear();
    sender.push(large, Offer{.parent = "parent"});
    sender.push({{.to = {{}}}, "small"});
    exchange();
    const auto offered = receiver.take_offered();
    EXPECT_FALSE(offered->urgent);
    sender.push({{.to = {{{2, kAgentRank}}}}, "command"});
    exchange();
    EXPECT_TRUE(offered->urgent);
    receiver.ask_for_rest();
    exchange();
    EXPECT_EQ(order, "large small command ");
  }
}

TEST(ReliableChannel, AStreamOfSmallMessagesDoesNotStarveACommand) {
  ReliableChannel sender;
  ReliableChannel receiver;
  const Packet small{{.to = {{}}}, "small"};
  sender.push(small);
  sender.push({{.from = {"", {1, 0}}, .to = {{{2, kAgentRank}}}}, "command"});
  for (const char* expected : {"small", "command", "small"}) {
    sender.push(small);
    EXPECT_EQ(receiver.receive(sender.next().value_or("")).value_or(Packet()).body, expected);
  }
}

TEST(Network, CarriesAPacketOverTlsAndHearsOfThePeerLeaving) {
  const Access access{net::make_credentials()};
  std::promise<Packet> arrived;
  std::promise<std::string> lost;
  net::Loop loop;
  Fd listener = net::listen_socket("tcp://127.0.0.1:0");
  const std::string address = net::with_bound_port("tcp://127.0.0.1:0", listener.get());
  const std::string local = net::unique_address();
  Network worker(loop, address, std::move(listener), access,
                 {[&](Packet packet) { arrived.set_value(std::move(packet)); }});
  Network client(
      loop, local, net::listen_socket(local), {},
      {.on_lost = [&](const std::string& host, const Cause& cause) { lost.set_value(host + cause.text); }});
  loop.run([&] {
    client.expect({address, access});
    client.send({{.from = {local}, .host = address, .to = {{}}}, "hello"});
  });
  EXPECT_EQ(arrived.get_future().get().body, "hello");
  loop.run([&] { worker.leave({.text = " has left"}); });
  EXPECT_EQ(lost.get_future().get(), address + " has left");
  loop.stop();
}

const net::Limits kOpen{.open = true};
constexpr const char* kAnyPort = "tcp://127.0.0.1:0";

// An agent's network, which passes on the packets for other hosts and notes the rest.
struct Host {
  explicit Host(net::Loop& loop, Fd listener = net::listen_socket(kAnyPort))
      : address(net::with_bound_port(kAnyPort, listener.get())),
        network(loop, address, std::move(listener), {.open = true},
                {[this](Packet packet) {
                   if (!network.is_here(packet.envelope.host)) return network.send(std::move(packet));
                   ++arrived;
                 },
                 [this](const std::string& host, const Cause& cause) { lost[host] = cause.text; }}) {}

  std::string address;
  int arrived = 0;
  std::map<std::string, std::string> lost;
  Network network;
};

// Passes frames between those who dial it and one host.
struct Tunnel {
  Tunnel(net::Loop& loop, const std::string& target)
      : listener(
            loop, kAnyPort,
            [this, &loop, target](const std::shared_ptr<net::Link>& link) {
              near = link;
              far = net::Link::connect(loop, target, kOpen);
              copy(near, far);
              copy(far, near);
            },
            kOpen) {}

  void copy(const std::shared_ptr<net::Link>& from, const std::shared_ptr<net::Link>& to) {
    from->start({[this, to](std::string_view frame) {
                   bytes += frame.size();
                   to->send(frame);
                 },
                 [to](const std::string&) { to->close(); }});
  }

  std::shared_ptr<net::Link> near, far;  // The latest.
  std::size_t bytes = 0;
  net::Listener listener;
};

struct HostsTest : testing::Test {
  ~HostsTest() override { loop.stop(); }

  bool eventually(const std::function<bool()>& condition) {
    bool met = false;
    for (const auto end = net::Clock::now() + 20s; !met && net::Clock::now() < end;) {
      std::this_thread::sleep_for(5ms);
      loop.run([&] { met = condition(); });
    }
    return met;
  }

  // From now on `from` reaches `to` through the tunnel.
  Tunnel& tunnel(Host& from, const Host& to) {
    Tunnel& made = tunnels.emplace_back(loop, to.address);
    loop.run([&] { from.network.expect({.address = to.address, .via = made.listener.address()}); });
    return made;
  }

  void cut(const Tunnel& tunnel) {
    loop.run([&] {
      tunnel.near->close();
      tunnel.far->close();
    });
  }

  // Sends a packet that comes from `origin`, or else from the sender itself, and waits for it.
  bool delivers(Host& from, const Host& to, const Host* origin = nullptr) {
    int before = 0;
    loop.run([&] {
      before = to.arrived;
      from.network.send(
          {{.from = {(origin != nullptr ? *origin : from).address}, .host = to.address, .to = {{}}}});
    });
    return eventually([&] { return to.arrived > before; });
  }

  // The witness gives a healthy host up, and `subject` hears of that.
  void report(const Host& host) {
    const Tunnel& path = tunnel(witness, host);
    ASSERT_TRUE(delivers(witness, host) && delivers(witness, subject));
    loop.run([&] { path.near->send("?"); });
    ASSERT_TRUE(eventually([&] { return witness.lost.contains(host.address); }));
    ASSERT_TRUE(delivers(witness, subject));
  }

  net::Loop loop;
  Host subject{loop}, peer{loop}, other{loop}, witness{loop};
  std::list<Tunnel> tunnels;
  Forwarder forwarder{loop, kOpen, ""};
};

TEST_F(HostsTest, AHostIsGivenUpAtOnceIfTheNewsOfItsLossComesJustBeforeItsLinkEnds) {
  const Tunnel& path = tunnel(peer, subject);
  ASSERT_TRUE(delivers(peer, subject));
  report(peer);
  cut(path);
  ASSERT_TRUE(eventually([&] { return subject.lost.contains(peer.address); }));
  loop.run([&] { EXPECT_EQ(subject.lost.at(peer.address), witness.lost.at(peer.address)); });
}

TEST_F(HostsTest, AReportAboutAHostDoesNotCondemnThePeerThroughWhichItIsReached) {
  const Tunnel& path = tunnel(peer, subject);
  ASSERT_TRUE(delivers(peer, subject) && delivers(peer, subject, &other));
  report(other);
  cut(path);
  EXPECT_TRUE(delivers(peer, subject));
  loop.run([&] { EXPECT_TRUE(subject.lost.empty()); });
}

TEST_F(HostsTest, AReportedHostIsKeptIfItAnswersANewLink) {
  const Tunnel& path = tunnel(subject, peer);
  ASSERT_TRUE(delivers(subject, peer));
  report(peer);
  cut(path);
  EXPECT_TRUE(delivers(subject, peer));
  loop.run([&] { EXPECT_TRUE(subject.lost.empty()); });
}

TEST_F(HostsTest, AReportedHostIsGivenUpIfItAnswersNoNewLink) {
  const Tunnel& path = tunnel(subject, peer);
  ASSERT_TRUE(delivers(subject, peer));
  report(peer);
  loop.run([&] {
    path.near->close();
    path.far->close();
    tunnels.pop_front();
  });
  ASSERT_TRUE(eventually([&] { return subject.lost.contains(peer.address); }));
  loop.run([&] { EXPECT_EQ(subject.lost.at(peer.address), witness.lost.at(peer.address)); });
}

TEST_F(HostsTest, AnOfferNamesTheFarEndOfATunnelAndNoHostBehindIt) {
  const Tunnel& shared = tunnel(subject, peer);
  const Tunnel& last = tunnel(subject, witness);
  loop.run([&] { subject.network.expect({.address = other.address, .via = shared.listener.address()}); });
  ASSERT_TRUE(delivers(subject, peer) && delivers(subject, other) && delivers(subject, witness));
  ASSERT_TRUE(delivers(peer, subject) && delivers(witness, subject));  // Their names have come too.
  net::SegmentPool pool;
  const net::SharedFd segment = segment_of(pool, std::string(16 << 20, 'x'));
  loop.run([&] {
    const Strings hosts{other.address, peer.address, witness.address};
    subject.network.send({{Envelope::Kind::bulk, {subject.address}, "", {{}, {}, {}}, hosts}, "", segment});
  });
  ASSERT_TRUE(eventually([&] { return other.arrived == 2 && peer.arrived == 2 && witness.arrived == 2; }));
  loop.run([&] { EXPECT_LT(last.bytes, 1 << 20); });
}

TEST_F(HostsTest, AFetchEndsIfItsParentOnlyEverAsksItToWait) {
  const auto on_accept = [](const std::shared_ptr<net::Link>& link) {
    // It repeats the request, and then answers each acknowledgement with a keep-alive.
    link->start({[link, answered = false](std::string_view frame) mutable {
                   link->send(std::exchange(answered, true) ? "" : frame);
                 },
                 [](const std::string&) {}});
  };
  const net::Listener parent(loop, kAnyPort, on_accept, kOpen);
  bool ended = false;
  loop.run([&] {
    forwarder.begin(std::make_shared<Arrival>(Arrival{{.id = 1, .parent = parent.address()}, nullptr, 1}),
                    [&] { ended = true; });
  });
  EXPECT_TRUE(eventually([&] { return ended; }));
}

// Two nodes, with the test as their agent.
struct NodeTest : testing::Test {
  NodeTest() {
    for (std::uint32_t rank = 0; rank < 2; ++rank) {
      auto [ours, theirs] = net::socket_pair();
      links.at(rank) = net::Link::adopt(loop, std::move(ours));
      nodes.at(rank).emplace(ProcRef{"here", {1, rank}}, std::move(theirs), false);
    }
    for (std::uint32_t rank = 0; rank < 2; ++rank) {
      links.at(rank)->start({[this, rank](std::string_view frame) {
        if (frame.empty()) return;
        auto envelope = wire::decode<Envelope>(frame);
        envelope.from = nodes.at(rank)->self();
        links.at(1 - rank)->send(
            {wire::encode(envelope), {}, std::make_shared<Fd>(links.at(rank)->take_fd())});
      }});
    }
  }
  ~NodeTest() override { loop.stop(); }

  std::shared_ptr<actor::Call> call(std::string_view bytes) {
    const auto to = std::make_shared<std::vector<ProcRef>>(1, nodes[1]->self());
    return nodes[0]->call({{actor::Kind::call}, to, {bytes, nullptr, bytes.size()}}, {});
  }

  void echo(int count) {
    const auto mailbox = nodes[1]->mailbox(0);
    while (count > 0) {
      nodes[1]->wait(*mailbox, actor::Queue::kAny, 10s);
      if (const auto message = nodes[1]->pop(*mailbox, actor::Queue::kAny)) {
        nodes[1]->reply(*message, actor::Kind::value, {message->bytes});
        --count;
      }
    }
    nodes[1]->flush(10s);
  }

  actor::Message outcome(actor::Call& call) {
    EXPECT_TRUE(nodes[0]->wait(call, 1, 10s));
    return nodes[0]->replies(call, 0, 1).at(0);
  }

  net::Loop loop;
  std::array<std::shared_ptr<net::Link>, 2> links;
  std::array<std::optional<actor::Node>, 2> nodes;
};

TEST_F(NodeTest, ThreadsThatShareTheSocketsEachGetTheirOwnReplies) {
  const auto work = [this](int thread) {
    for (int round = 0; round < 20; ++round) {
      std::vector<std::shared_ptr<actor::Call>> calls(round % 2 == 0 ? 1 : 49);
      for (std::size_t i = 0; i < calls.size(); ++i) calls[i] = call(std::to_string(100 * i + thread));
      for (std::size_t i = 0; i < calls.size(); ++i)
        EXPECT_EQ(outcome(*calls[i]).bytes, std::to_string(100 * i + thread));
    }
  };
  const std::array threads{std::async(std::launch::async, work, 1), std::async(std::launch::async, work, 2),
                           std::async(std::launch::async, work, 3)};
  echo(3 * 500);
}

TEST_F(NodeTest, NewsOfADeathEndsOnlyTheCallsThatHadNoReply) {
  const auto answered = call("first");
  const auto unanswered = call("second");
  echo(1);
  links[0]->send(wire::encode(Envelope{Envelope::Kind::gone, nodes[1]->self()}) +
                 wire::encode(Cause{.text = "killed"}));
  EXPECT_EQ(wire::decode<Cause>(outcome(*unanswered).bytes).text, "killed");
  EXPECT_EQ(outcome(*answered).bytes, "first");
}

}  // namespace
}  // namespace viceroy::host
