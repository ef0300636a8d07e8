#include <dlfcn.h>
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <iostream>
#include <numeric>

#include "gpu.h"
#include "memory/processor.h"
#include "memory/shm/protocol.h"
#include "net/socket.h"
#include "transports.h"
#include "unreliable.h"

namespace viceroy::memory {
namespace {

using namespace std::chrono_literals;
using Status = Completion::Status;

Completion await(Reader& reader) {
  const auto completions = reader.poll(Clock::now() + 20s);
  EXPECT_EQ(completions.size(), 1U);
  return completions.at(0);
}

void await_all(Reader& reader, std::size_t count) {
  while (count > 0) {
    const auto completions = reader.poll(Clock::now() + 20s);
    ASSERT_FALSE(completions.empty());
    for (const Completion& completion : completions) ASSERT_EQ(completion.status, Status::kOk);
    count -= completions.size();
  }
}

[[noreturn]] void own_a_mebibyte(Way way) {
  try {
    const auto owner = make_transport(way);
    owner->allocate(0, 1 << 20, kHost);
    owner->publish(0, 1, 2);
    std::ignore = ::write(STDIN_FILENO, owner->address().data(), owner->address().size());
    ::sleep(60);
  } catch (const std::exception& error) {
    std::cerr << "the child: " << error.what() << '\n';
  }
  ::_exit(0);
}

// A forked child has no cards, so an owner that needs them starts this program anew.
class AsChild : public testing::Environment {
  void SetUp() override {
    if (const char* way = std::getenv("OWNERS_WAY")) own_a_mebibyte(static_cast<Way>(std::stoi(way)));
  }
};
// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
const auto* const as_child = testing::AddGlobalTestEnvironment(new AsChild);

// An owner in a process of its own, with a mebibyte at key 0 under version 2.
struct Child {
  explicit Child(Way way) {
    auto [in, out] = net::socket_pair();
    pid = ::fork();
    if (pid == 0) {
      ::dup2(out.get(), STDIN_FILENO);
      if (way < Way::kVerbs) own_a_mebibyte(way);
      ::setenv("OWNERS_WAY", std::to_string(static_cast<int>(way)).c_str(), 1);
      ::execl("/proc/self/exe", "core_tests", "--gtest_brief=1", nullptr);
      ::_exit(1);
    }
    out.reset();
    address.resize(::read(in.get(), address.data(), address.size()));
  }
  ~Child() {
    ::kill(pid, SIGKILL);
    ::waitpid(pid, nullptr, 0);
  }

  pid_t pid;
  std::string address = std::string(200, '\0');
};

class Ways : public testing::TestWithParam<Way> {
 protected:
  void SetUp() override {
    if (!is_built(GetParam())) GTEST_SKIP() << "needs TLS or an RDMA card";
  }
};
INSTANTIATE_TEST_SUITE_P(Memory, Ways, testing::ValuesIn(kWays), testing::PrintToStringParamName());

class Reads : public Ways {
 protected:
  void SetUp() override {
    Ways::SetUp();
    if (IsSkipped()) return;
    owner = make_transport(GetParam());
    reader = make_transport(GetParam())->reader();
    std::iota(source.begin(), source.end(), 0);
    owner->expose(1, span_of(source));
    owner->publish(0, 1, 2);
  }
  Read whole() { return {.owner = owner->address(), .version = 2, .key = 1, .into = span_of(copy)}; }
  Completion run(const Read& read) {
    reader->post(read);
    return await(*reader);
  }

  std::vector<int> source = std::vector<int>(1'500'001);
  std::vector<int> copy = std::vector<int>(source.size());
  std::unique_ptr<Transport> owner;
  std::unique_ptr<Reader> reader;
};
INSTANTIATE_TEST_SUITE_P(Memory, Reads, testing::ValuesIn(kWays), testing::PrintToStringParamName());

TEST_P(Reads, CopyExposedAndAllocatedMemory) {
  EXPECT_EQ(run(whole()).status, Status::kOk);
  EXPECT_EQ(copy, source);
  std::memcpy(owner->allocate(2, 5000, kHost).data + 4096, "word", 4);
  std::vector<char> word(4);
  EXPECT_EQ(
      run({.owner = owner->address(), .version = 2, .key = 2, .offset = 4096, .into = span_of(word)}).status,
      Status::kOk);
  EXPECT_EQ(std::string(word.data(), 4), "word");
}

TEST_P(Reads, WaitForTheirVersionAndRefuseALaterOne) {
  Read read = whole();
  read.version = 4;
  reader->post(read);
  EXPECT_TRUE(reader->poll(Clock::now() + 5ms).empty());
  owner->publish(0, 1, 4);
  EXPECT_EQ(await(*reader).status, Status::kOk);
  owner->publish(0, 1, 5);
  owner->publish(0, 1, 4);
  EXPECT_EQ(run(read).status, Status::kStale);
  owner->publish(0, 1, 8);
  read.kind = Read::Kind::kVersion;
  EXPECT_EQ(run(read).value, 8U);
}

TEST_P(Reads, OutOfBoundsFailAndWriteNothing) {
  for (const auto& [key, offset] : {std::pair<Key, std::uint64_t>{1, 4}, {1, -4ULL}, {9, 0}, {kKeys, 0}}) {
    Read read = whole();
    read.key = key;
    read.offset = offset;
    EXPECT_EQ(run(read).status, Status::kFailed);
  }
  EXPECT_EQ(copy, std::vector<int>(source.size()));
}

TEST_P(Reads, CanAskForAChecksum) {
  Read read = whole();
  read.kind = Read::Kind::kChecksum;
  EXPECT_EQ(run(read).value, checksum(source.data(), source.size() * 4));
}

TEST_P(Reads, TouchNothingOnceCancelled) {
  Read read = whole();
  read.version = 4;
  reader->post(read);
  reader->cancel();
  owner->publish(0, 1, 4);
  read.kind = Read::Kind::kVersion;
  read.id = 7;
  EXPECT_EQ(run(read).id, 7U);
  EXPECT_EQ(copy.back(), 0);
}

TEST_P(Reads, ThatWaitHoldUpNoOthers) {
  Read later = whole();
  later.slot = 1;
  later.into.size = 4;
  for (later.id = 1; later.id <= 2000; ++later.id) reader->post(later);
  EXPECT_EQ(run(whole()).id, 0U);
  owner->publish(1, 1, 2);
  await_all(*reader, 2000);
}

TEST_P(Reads, OfAnySizeLandInTheirOwnPlaces) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  std::size_t count = 0;
  for (Read read = whole(); read.offset < whole().into.size; read.offset += read.into.size, ++count) {
    const std::size_t size = random() % (1U << random() % 18);
    read.into = whole().into.part(read.offset, std::min(size, whole().into.size - read.offset));
    reader->post(read);
  }
  await_all(*reader, count);
  EXPECT_EQ(copy, source);
}

TEST_P(Reads, FailOnceTheOwnerHasClosed) {
  ASSERT_EQ(run(whole()).status, Status::kOk);
  owner->close();
  owner->publish(0, 1, 2);
  for (int tries = 0; tries < 2; ++tries) EXPECT_NE(run(whole()).status, Status::kOk);
}

TEST_P(Reads, UseNoCpuWhileTheyWait) {
  ASSERT_EQ(run(whole()).status, Status::kOk);
  reader->post({.owner = owner->address(), .version = 4});
  const std::clock_t before = std::clock();
  EXPECT_TRUE(reader->poll(Clock::now() + 100ms).empty());
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 40);
  reader->wake();
  EXPECT_TRUE(reader->poll(Clock::time_point::max()).empty());
}

TEST_P(Reads, ReachAndLeaveAGpu) {
  if (!has_gpu()) GTEST_SKIP() << "needs a GPU";
  const std::size_t size = whole().into.size;
  const Span first = owner->allocate(2, size, 0), second = owner->allocate(3, size, 0);
  for (const auto& [key, into] : {std::pair<Key, Span>{1, first}, {2, second}, {3, span_of(copy)}}) {
    ASSERT_EQ(run({.owner = owner->address(), .version = 2, .key = key, .into = into}).status, Status::kOk);
  }
  EXPECT_EQ(copy, source);
  EXPECT_EQ(
      run({.owner = owner->address(), .version = 2, .kind = Read::Kind::kChecksum, .key = 3, .into = second})
          .value,
      checksum(source.data(), size));
}

void* stand_in_symbol(const char* name) {
  void* symbol = nullptr;
  if (has_gpu()) symbol = ::dlsym(::dlopen(gpu::vendor().library.c_str(), RTLD_NOW | RTLD_NOLOAD), name);
  return symbol;
}

TEST(GpuMemory, StaysAllocatedWhileAPeerMapsItAfterItsOwnerHasClosed) {
  const auto allocations = reinterpret_cast<int (*)()>(stand_in_symbol("fake_hip_allocations"));
  if (!allocations) GTEST_SKIP() << "needs the stand-in for HIP";
  const int before = allocations();
  std::optional<Endpoint> owner(Options{});
  owner->allocate(0, 1 << 20, 0);
  owner->publish(0, 1, 2);
  Fd socket = shm::make_socket();
  const shm::SocketAddress name(owner->address());
  ASSERT_EQ(::connect(socket.get(), name.get(), name.size), 0);
  ::fcntl(socket.get(), F_SETFL, 0);
  ASSERT_TRUE(shm::receive_greeting(socket));
  const Request locate{.serial = 1, .version = 2, .size = 1, .operand = 1, .verb = Verb::kLocate};
  shm::Reply reply;
  ASSERT_GT(::send(socket.get(), &locate, sizeof locate, 0), 0);
  ASSERT_GT(::recv(socket.get(), &reply, sizeof reply, 0), 0);
  ASSERT_TRUE(reply.has_handle);
  owner.reset();
  EXPECT_TRUE(shm::has_hung_up(socket));
  EXPECT_EQ(allocations(), before + 1);
  socket.reset();
  for (const auto deadline = Clock::now() + 20s; allocations() > before; std::this_thread::yield())
    ASSERT_LT(Clock::now(), deadline);
}

// A read that has begun, and is larger than all the buffers on its way.
class LongRead : public Ways {
 protected:
  void SetUp() override {
    Ways::SetUp();
    if (IsSkipped()) return;
    owner->expose(0, span_of(source));
    owner->publish(0, 1, 2);
    reader->post({.owner = owner->address(), .version = 2, .into = span_of(copy)});
    while (copy.front() != 'x') ASSERT_TRUE(reader->poll({}).empty());
  }
  Status read_a_byte(Reader& by) {
    std::vector<char> byte(1);
    by.post({.id = 7, .owner = owner->address(), .version = 2, .into = span_of(byte)});
    const Completion completion = await(by);
    EXPECT_TRUE(completion.id == 7 && byte[0] == 'x');
    return completion.status;
  }

  std::vector<char> source = std::vector<char>(48 << 20, 'x');
  std::vector<char> copy = std::vector<char>(source.size(), '?');
  std::unique_ptr<Transport> owner = make_transport(GetParam());
  std::unique_ptr<Reader> reader = owner->reader();
};
INSTANTIATE_TEST_SUITE_P(Memory, LongRead, testing::ValuesIn(kWays + 1, kWays + 5),
                         testing::PrintToStringParamName());

TEST_P(LongRead, DoesNotCountIfItsOwnerMovedOnMeanwhile) {
  owner->publish(0, 1, 3);
  EXPECT_EQ(await(*reader).status, Status::kStale);
}

TEST_P(LongRead, StopsWritingWhenCancelled) {
  reader->cancel();
  std::memset(copy.data(), '?', copy.size());
  EXPECT_EQ(read_a_byte(*reader), Status::kOk);
  EXPECT_EQ(std::memcmp(copy.data(), copy.data() + 1, copy.size() - 1), 0);
}

TEST_P(LongRead, ThatStallsHoldsUpNobodyAndCanGoOn) {
  EXPECT_EQ(read_a_byte(*owner->reader()), Status::kOk);
  EXPECT_EQ(await(*reader).status, Status::kOk);
  EXPECT_TRUE(copy == source);
}

TEST_P(LongRead, ThatStallsDoesNotKeepItsOwnerFromClosing) {
  owner->close();
  EXPECT_NE(await(*reader).status, Status::kOk);
}

TEST_P(Ways, AFrozenOwnerHoldsUpOnlyItsOwnReads) {
  const Child frozen(GetParam()), healthy(GetParam());
  ::kill(frozen.pid, SIGSTOP);
  ::waitpid(frozen.pid, nullptr, WUNTRACED);
  const auto reader = make_transport(GetParam())->reader();
  std::vector<char> copy(1 << 20);
  for (const std::uint64_t id : {1, 2}) {
    reader->cancel();
    reader->post({.id = id, .owner = frozen.address, .version = 2, .into = span_of(copy)});
    reader->post({.owner = healthy.address, .version = 2, .into = span_of(copy)});
    EXPECT_EQ(await(*reader).id, 0U);
  }
  ::kill(frozen.pid, SIGCONT);
  const Completion completion = await(*reader);
  EXPECT_EQ(completion.id, 2U);
  EXPECT_EQ(completion.status, Status::kOk);
}

int arenas_mapped() {
  std::ifstream maps("/proc/self/maps");
  int count = 0;
  for (std::string line; std::getline(maps, line);) count += line.find("memfd:viceroy") != std::string::npos;
  return count;
}

TEST_P(Ways, AnOwnersDeathFailsWaitingReadsAndUnmapsItsMemory) {
  std::optional<Child> child(GetParam());
  const std::string address = child->address;
  const auto reader = make_transport(GetParam())->reader();
  const int before = arenas_mapped();
  std::vector<char> copy(1 << 20);
  reader->post({.owner = address, .version = 2, .into = span_of(copy)});
  EXPECT_EQ(await(*reader).status, Status::kOk);
  EXPECT_EQ(arenas_mapped() > before, GetParam() < Way::kTcpOpen);
  reader->post({.owner = address, .version = 4, .into = span_of(copy)});
  child.reset();
  EXPECT_EQ(await(*reader).status, Status::kFailed);
  EXPECT_EQ(arenas_mapped(), before);
}

}  // namespace
}  // namespace viceroy::memory
