#include <gtest/gtest.h>

#include <future>
#include <random>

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
