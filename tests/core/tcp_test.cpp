// What only the TCP transport has: admission, and peers that break the protocol.
#include <gtest/gtest.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include "memory/tcp/protocol.h"
#include "net/socket.h"
#include "transports.h"
#include "unreliable.h"

namespace viceroy::memory::tcp {
namespace {

using namespace std::chrono_literals;
using Status = Completion::Status;

std::string endpoint_of(const std::string& address) { return address.substr(0, address.rfind('/')); }

// One end of a connection, driven by hand.
class Wire {
 public:
  explicit Wire(Fd socket, const net::TlsContext* tls = nullptr)
      : stream_(tls ? tls->secure(std::move(socket), false)
                    : std::make_unique<net::Stream>(std::move(socket))) {}

  template <class... Messages>
  void say(const Messages&... messages) {
    (outbox_.append(reinterpret_cast<const char*>(&messages), sizeof messages), ...);
    flush();
  }

  // Nothing if the other end hangs up first.
  template <class Message>
  std::optional<Message> hear() try {
    Message message;
    iovec all{&message, sizeof message};
    for (std::span<iovec> rest(&all, 1); !rest.empty();) {
      const std::size_t count = stream_->receive(rest);
      net::advance(rest, count);
      if (count > 0) continue;
      flush();
      pollfd socket{stream_->fd(), static_cast<short>(POLLIN | (stream_->blocked() ? POLLOUT : 0)), 0};
      // Sooner than the owner gives up on a pending connection, which would pass for a refusal.
      if (::poll(&socket, 1, 8000) != 1) throw std::logic_error("neither an answer nor a refusal");
    }
    return message;
  } catch (const net::Broken&) {
    return {};
  }

  bool is_served() {
    say(Request{.serial = 1, .verb = Verb::kVersion});
    return hear<Reply>().has_value();
  }

 private:
  void flush() try {
    const iovec all{outbox_.data(), outbox_.size()};
    outbox_.erase(0, stream_->send({&all, 1}, false));
  } catch (const net::Broken&) {
    outbox_.clear();
  }

  std::unique_ptr<net::Stream> stream_;
  std::string outbox_;
};

class Tcp : public testing::Test {
 protected:
  void SetUp() override {
    if (!our_job()) GTEST_SKIP() << "built without TLS";
  }
  void start(Way way) {
    owner = make_transport(way);
    owner->expose(0, span_of(source));
    owner->publish(0, 1, 2);
    address = owner->address();
    id = std::stoull(address.substr(address.rfind('/') + 1));
  }
  Wire dial(const net::TlsContext* tls = nullptr) const {
    return Wire(net::connect_socket(endpoint_of(address)), tls);
  }
  bool admits(const Hello& hello) const {
    Wire wire = dial();
    wire.say(hello);
    return wire.is_served();
  }
  Status read(Reader& reader) {
    std::vector<char> copy(100);
    reader.post({.owner = address, .version = 2, .into = span_of(copy)});
    const Status status = reader.poll(Clock::now() + 20s).at(0).status;
    EXPECT_EQ(copy, std::vector<char>(100, status == Status::kOk ? 'x' : 0));
    return status;
  }
  Status read(Way way) { return read(*make_transport(way)->reader()); }

  std::vector<char> source = std::vector<char>(1 << 20, 'x');
  std::unique_ptr<Transport> owner;
  std::string address;
  std::uint64_t id = 0;
};

TEST_F(Tcp, OnlyTheJobsOwnCredentialsAreAdmitted) {
  for (const Way way : {Way::kTcpTls, Way::kTcpPlain}) {
    start(way);
    for (const bool plain : {false, true}) {
      EXPECT_EQ(
          read(*make_transport(Options{.host = "127.0.0.1", .tls = new_job(), .plain = plain}.force("tcp"))
                    ->reader()),
          Status::kFailed);
    }
    EXPECT_EQ(read(Way::kTcpOpen), Status::kFailed);
    EXPECT_EQ(read(Way::kTcpTls), Status::kOk);
    EXPECT_EQ(read(Way::kTcpPlain), Status::kOk);
  }
  start(Way::kTcpOpen);
  EXPECT_EQ(read(Way::kTcpPlain), Status::kFailed);
}

TEST_F(Tcp, ATokenAdmitsOnceAndIsGivenOnlyOverTls) {
  start(Way::kTcpPlain);
  Wire secure = dial(our_job().get());
  secure.say(Hello{.wants_token = 1, .owner = id});
  const Token token = secure.hear<Token>().value();
  EXPECT_FALSE(admits({.owner = id, .token = {token[0], token[1] ^ 1}}));
  EXPECT_TRUE(admits({.owner = id, .token = token}));
  EXPECT_FALSE(admits({.owner = id, .token = token}));
  Wire open = dial();
  open.say(Hello{.wants_token = 1, .owner = id});
  EXPECT_FALSE(open.hear<Token>());

  start(Way::kTcpTls);
  secure = dial(our_job().get());
  secure.say(Hello{.wants_token = 1, .owner = id});
  EXPECT_EQ(secure.hear<Token>(), Token{});
}

TEST_F(Tcp, AnAddressNamesOneOwnerAndNotItsPort) {
  start(Way::kTcpOpen);
  const std::string endpoint = endpoint_of(address);
  for (const std::string& other :
       {endpoint + "/" + std::to_string(id ^ 1), endpoint, endpoint + "/", std::string()}) {
    address = other;
    EXPECT_EQ(read(Way::kTcpOpen), Status::kFailed) << other;
  }
}

TEST_F(Tcp, SilentConnectionsMakeRoomForReaders) {
  start(Way::kTcpPlain);
  const auto admitted = owner->reader();
  ASSERT_EQ(read(*admitted), Status::kOk);
  std::vector<Wire> pending;
  while (pending.size() <= kMostPendingConnections) pending.push_back(dial());
  EXPECT_FALSE(pending.front().hear<char>());
  EXPECT_EQ(read(*admitted), Status::kOk);
  EXPECT_EQ(read(Way::kTcpPlain), Status::kOk);
}

TEST_F(Tcp, TheVersionIsCheckedAfterTheLastByteHasLeft) {
  start(Way::kTcpOpen);
  // Small segments and a small window keep both kernels from taking a whole piece at once.
  Fd socket(::socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0));
  const int small = 1024;
  ::setsockopt(socket.get(), IPPROTO_TCP, TCP_MAXSEG, &small, sizeof small);
  const int window = 16 << 10;
  ::setsockopt(socket.get(), SOL_SOCKET, SO_RCVBUF, &window, sizeof window);
  const sockaddr_in to{
      AF_INET, htons(std::stoi(address.substr(address.rfind(':') + 1))), {htonl(INADDR_LOOPBACK)}};
  std::ignore = ::connect(socket.get(), reinterpret_cast<const sockaddr*>(&to), sizeof to);
  Wire wire(std::move(socket));
  wire.say(Hello{.owner = id}, Request{.serial = 1, .version = 2, .size = source.size()});
  ASSERT_EQ(wire.hear<Reply>().value().size, source.size());
  owner->publish(0, 1, 3);
  using Page = std::array<char, 4096>;
  for (std::size_t heard = 0; heard < source.size(); heard += sizeof(Page)) ASSERT_TRUE(wire.hear<Page>());
  EXPECT_EQ(wire.hear<Reply>().value().status, Status::kStale);
}

TEST_F(Tcp, ABadRequestEndsItsConnection) {
  start(Way::kTcpOpen);
  EXPECT_TRUE(admits({.owner = id}));
  EXPECT_FALSE(admits({.magic = {}, .owner = id}));
  for (const Request request :
       {Request{.serial = 1, .verb = Verb{99}}, Request{.serial = 1, .verb = Verb::kStage},
        Request{.serial = 1, .size = kBatchBytes + 1, .verb = Verb::kWrite},
        Request{.serial = 1, .size = 1, .verb = Verb::kAccept}}) {
    Wire wire = dial();
    wire.say(Hello{.owner = id}, request);
    EXPECT_FALSE(wire.hear<Reply>());
  }
  Wire greedy = dial();
  greedy.say(Hello{.owner = id});
  for (std::size_t count = 0; count < kMostRequests; ++count) greedy.say(Request{.serial = 1, .version = 4});
  EXPECT_FALSE(greedy.is_served());
}

TEST_F(Tcp, ABadReplyFailsItsReadAndTheNextReadDialsAgain) {
  const Fd listener = net::listen_socket("tcp://127.0.0.1:0");
  address = net::with_bound_port("tcp://127.0.0.1:0", listener.get()) + "/1";
  const auto reader = make_transport(Way::kTcpOpen)->reader();
  // Too many bytes, success with none, and an unknown final status.
  for (Reply reply : {Reply{.size = 9}, Reply{}, Reply{.status = Status{3}}}) {
    std::vector<char> copy(16);
    reader->post({.owner = address, .into = span_of(copy).part(0, 8)});
    pollfd incoming{listener.get(), POLLIN, 0};
    ASSERT_EQ(::poll(&incoming, 1, 20'000), 1);
    Wire wire(Fd(::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK)));
    ASSERT_TRUE(reader->poll({}).empty());
    ASSERT_TRUE(wire.hear<Hello>());
    reply.serial = wire.hear<Request>().value().serial;
    wire.say(reply, "overflow!");
    EXPECT_EQ(reader->poll(Clock::now() + 20s).at(0).status, Status::kFailed);
    EXPECT_EQ(copy, std::vector<char>(16));
  }
}

TEST_F(Tcp, AReadGivesUpOnASilentPathAndNotOnALateVersion) {
  const Fd deaf = net::listen_socket("tcp://127.0.0.1:0");
  const auto late = make_transport(Way::kTcpOpen);
  const auto reader = late->reader();
  Read read{
      .owner = late->address(), .slot = 5, .version = 2, .kind = Read::Kind::kVersion, .timeout = 900ms};
  reader->post(read);
  read.id = 1;
  read.owner = net::with_bound_port("tcp://127.0.0.1:0", deaf.get()) + "/1";
  // The second begins when the first has timed out, so the late one has waited twice as long.
  for (int turn = 0; turn < 2; ++turn) {
    reader->post(read);
    const std::vector<Completion> done = reader->poll(Clock::now() + 20s);
    ASSERT_EQ(done.size(), 1U);
    EXPECT_TRUE(done[0].id == 1 && done[0].status == Status::kFailed && done[0].timed_out);
  }
  late->publish(5, 1, 2);
  EXPECT_EQ(reader->poll(Clock::now() + 20s).at(0).status, Status::kOk);
}

TEST(Socket, KnowsItsOwnAddressTowardAnother) {
  EXPECT_EQ(net::local_host_toward("tcp://127.0.0.1:1"), "127.0.0.1");
  EXPECT_THROW(net::local_host_toward("ipc://@name"), std::invalid_argument);
}

}  // namespace
}  // namespace viceroy::memory::tcp
