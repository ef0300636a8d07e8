#include "net/link.h"

#include <gtest/gtest.h>

#include <future>
#include <thread>

#include "net/socket.h"

namespace viceroy::net {
namespace {

using namespace std::chrono_literals;

// Collects what a link delivers; `closed` is ready once it has all.
struct Sink {
  std::vector<std::string> frames;
  std::promise<std::string> closed;

  Link::Handlers handlers() {
    return {[this](std::string_view frame) { frames.emplace_back(frame); },
            [this](const std::string& reason) { closed.set_value(reason); }};
  }
  std::string reason() { return closed.get_future().get(); }
};

TEST(Link, CloseDeliversAllThatWasSentInOrder) {
  Sink sink;
  Loop loop;
  const Listener listener(loop, unique_address(), [&](const auto& link) { link->start(sink.handlers()); });
  const auto link = Link::connect(loop, listener.address());
  const std::vector<std::string> frames{"", "a", std::string(5 << 20, 'x'), "b"};
  for (const auto& frame : frames) EXPECT_TRUE(link->send(frame));
  link->close();
  EXPECT_FALSE(link->send("late"));
  EXPECT_EQ(sink.reason(), "closed by the peer");
  EXPECT_TRUE(sink.frames == frames);
}

TEST(FastSlot, TakesOneSmallFrameAndOnlyBehindAllThatWasRead) {
  FastSlot inlet = FastSlot::create();
  FastSlot outlet = FastSlot::attach(inlet.key());
  ASSERT_TRUE(inlet && outlet);
  EXPECT_FALSE(FastSlot::attach({inlet.key().id, inlet.key().token + 1}));
  const std::string large(5000, 'x');
  const std::string_view parts[] = {"a", "b", large};
  const auto small = std::span(parts).first(2);
  EXPECT_FALSE(outlet.pass(7, small));
  inlet.open(7);
  EXPECT_FALSE(outlet.pass(8, small));
  EXPECT_FALSE(outlet.pass(7, parts));
  EXPECT_TRUE(outlet.pass(7, small));
  EXPECT_FALSE(outlet.pass(7, small));
  EXPECT_EQ(inlet.close(), "ab");
  EXPECT_EQ(inlet.close(), "");
}

TEST(Link, FramesKeepTheirOrderAcrossTheFastSlotAndTheSocket) {
  Sink sink;
  Loop loop;
  auto [ours, theirs] = socket_pair();
  const auto sender = Link::adopt(loop, std::move(ours));
  const auto receiver = Link::adopt(loop, std::move(theirs));
  loop.run([&] { sender->use_fast_slot(receiver->make_fast_slot().value_or(FastSlot::Key{})); });
  receiver->start(sink.handlers());
  ASSERT_TRUE(loop.borrow());
  receiver->poll_fast_slot(true);
  sender->send("0");
  receiver->poll_fast_slot(false);
  EXPECT_EQ(sink.frames.size(), 1) << "with nobody reading the socket";
  loop.give_back();

  std::vector<std::string> frames{"0"};
  const std::jthread spinner([&](const std::stop_token& stop) {
    for (unsigned turn = 1; !stop.stop_requested(); ++turn) receiver->poll_fast_slot(turn % 50 != 0);
  });
  for (int i = 1; i < 3000; ++i) {
    sender->send(frames.emplace_back(std::to_string(i) + std::string(i % 37 == 0 ? 5000 : 0, 'x')));
    if (i % 3 == 0) loop.run([&] { receiver->drain(); });
  }
  sender->close();
  EXPECT_EQ(sink.reason(), "closed by the peer");
  EXPECT_TRUE(sink.frames == frames);
}

TEST(Link, NamesAnAddressWhereNobodyListens) {
  Sink sink;
  Loop loop;
  const std::string address = unique_address();
  Link::connect(loop, address)->start(sink.handlers());
  EXPECT_NE(sink.reason().find(address), std::string::npos);
  EXPECT_THROW(Link::connect(loop, "carrier-pigeon"), std::invalid_argument);
}

TEST(Link, AnOversizedFrameClosesIt) {
  Sink sink;
  Loop loop;
  auto [ours, theirs] = socket_pair();
  Link::adopt(loop, std::move(ours), {.max_frame = 4})->start(sink.handlers());
  write_frame(theirs.get(), "fits");
  write_frame(theirs.get(), "too long");
  EXPECT_EQ(sink.reason(), "malformed frame: a frame of 8 bytes is over the limit of 4");
  EXPECT_EQ(sink.frames, std::vector<std::string>{"fits"});
}

TEST(Link, CutsOffAPeerThatDoesNotRead) {
  Sink sink;
  Loop loop;
  auto [ours, theirs] = socket_pair();
  const auto link = Link::adopt(loop, std::move(ours), {.max_queued = 1 << 20});
  link->start(sink.handlers());
  while (link->send(std::string(1000, 'x'))) {
  }
  EXPECT_NE(sink.reason().find("unread"), std::string::npos);
}

TEST(Link, OutlivesItsLoop) {
  auto [ours, theirs] = socket_pair();
  std::shared_ptr<Link> link;
  {
    Loop loop;
    link = Link::adopt(loop, std::move(ours));
  }
  EXPECT_FALSE(link->send("x"));
  link->close();
  Fd attached;
  EXPECT_FALSE(read_frame(theirs.get(), attached));
}

TEST(Loop, ACancelledTimerNeverRuns) {
  std::promise<void> done;
  bool ran = false;
  Loop loop;
  loop.run([&] {
    loop.cancel(loop.after(0ms, [&] { ran = true; }));
    loop.after(1ms, [&] { done.set_value(); });
  });
  done.get_future().get();
  EXPECT_FALSE(ran);
}

}  // namespace
}  // namespace viceroy::net
