#include "transport.h"

#include <algorithm>
#include <cstring>

#include "memory/processor.h"
#include "protocol/memory_layout.h"

namespace viceroy::simulation {
namespace {

using memory::Completion;
using memory::Read;
using Status = Completion::Status;

// Sizes are scaled down, and the links' speeds with them.
constexpr std::size_t kReadBytes = 256;
constexpr std::size_t kHeaderBytes = 2;
constexpr std::size_t kLargePacket = 200;
constexpr std::size_t kSparseBytes = 1024;

}  // namespace

struct Fabric::Owner {
  Process& process;
  bool closed = false;
  std::map<memory::Key, memory::Span> regions;
  std::map<memory::Slot, memory::Version> versions;
  std::vector<std::weak_ptr<Connection>> connections;

  bool gone() const { return closed || process.dead; }
};

struct Fabric::Connection {
  Process& process;  // The reader's.
  std::shared_ptr<Owner> owner;
  std::function<void(Completion)> complete;
  std::map<std::uint64_t, Read> outstanding;  // By serial.
  std::deque<std::uint64_t> arrived;          // At the owner, and not served yet.
  std::uint64_t serial = 0;
  bool sending = false;
  bool jammed = false;  // Behind a packet that is too large for the path.
  Duration silence{};

  void fail_all(const char* cause, bool timed_out) {
    arrived.clear();
    jammed = false;
    silence = {};
    for (const auto& [number, read] : std::exchange(outstanding, {}))
      complete({.id = read.id, .status = Status::kFailed, .cause = cause, .timed_out = timed_out});
  }
};

class Fabric::Reader final : public memory::Reader {
 public:
  Reader(Fabric& fabric, Process& process) : fabric_(fabric), process_(process) {}
  ~Reader() override { cancel(); }

  void post(Read read) override {
    const std::size_t address = std::stoul(read.owner);
    std::shared_ptr<Connection>& connection = connections_[address];
    if (!connection) {
      connection =
          std::make_shared<Connection>(Connection{process_, fabric_.owners_.at(address), [this](auto done) {
                                                    done_.push_back(std::move(done));
                                                    resume();
                                                  }});
      connection->owner->connections.push_back(connection);
      fabric_.connections_.push_back(connection);
    }
    connection->outstanding.emplace(++connection->serial, std::move(read));
    scheduler_.at(scheduler_.now() + fabric_.network_.delay(), nullptr,
                  [&fabric = fabric_, connection, serial = connection->serial] {
                    auto& arrived = connection->arrived;
                    arrived.insert(std::ranges::upper_bound(arrived, serial), serial);
                    fabric.serve(connection);
                  });
  }

  std::vector<Completion> poll(Time deadline) override {
    while (done_.empty() && !woken_ && scheduler_.now() < deadline) {
      waiting_ = &scheduler_.current();
      scheduler_.wait_until(deadline);
    }
    waiting_ = nullptr;
    woken_ = false;
    return std::exchange(done_, {});
  }

  void cancel() override {
    for (const auto& [address, connection] : connections_) connection->outstanding.clear();
    done_.clear();
  }

  void wake() override {
    woken_ = true;
    resume();
  }

 private:
  void resume() {
    if (waiting_) scheduler_.wake(*std::exchange(waiting_, nullptr));
  }

  Fabric& fabric_;
  Scheduler& scheduler_ = fabric_.network_.scheduler;
  Process& process_;
  std::map<std::size_t, std::shared_ptr<Connection>> connections_;
  std::vector<Completion> done_;
  Scheduler::Fiber* waiting_ = nullptr;
  bool woken_ = false;
};

class Fabric::Transport final : public memory::Transport {
 public:
  Transport(Fabric& fabric, Process& process)
      : fabric_(fabric),
        address_(std::to_string(fabric.owners_.size())),
        owner_(fabric.owners_.emplace_back(std::make_shared<Owner>(Owner{process}))) {}
  ~Transport() override { close(); }

  const std::string& address() const override { return address_; }
  memory::Span allocate(memory::Key key, std::size_t size, int /*device*/) override {
    expose(key, {memory_.emplace_back(size).data(), size});
    return owner_->regions.at(key);
  }
  memory::Span allocate_sparse(memory::Key key, std::size_t /*size*/) override {
    return allocate(key, kSparseBytes, memory::kHost);
  }
  void expose(memory::Key key, memory::Span span) override {
    VICEROY_CHECK(owner_->regions.emplace(key, span).second);
  }
  std::shared_ptr<const void> retract(memory::Key key) override {
    VICEROY_CHECK(owner_->regions.erase(key) == 1);
    return nullptr;
  }
  void publish(memory::Slot first, memory::Slot count, memory::Version version) override {
    for (memory::Slot slot = first; slot < first + count; ++slot)
      owner_->versions[slot] = std::max(owner_->versions[slot], version);
    std::erase_if(owner_->connections, [](const auto& each) { return each.expired(); });
    for (const auto& each : owner_->connections) fabric_.serve(each.lock());
  }
  std::unique_ptr<memory::Reader> reader() override {
    return std::make_unique<Reader>(fabric_, owner_->process);
  }
  std::size_t best_read_bytes() const override { return kReadBytes; }
  void close() override { owner_->closed = true; }

 private:
  Fabric& fabric_;
  const std::string address_;
  const std::shared_ptr<Owner> owner_;
  std::list<std::vector<std::byte>> memory_;
};

std::unique_ptr<memory::Transport> Fabric::make_transport(Process& process) {
  return std::make_unique<Transport>(*this, process);
}

bool Fabric::passes(const Connection& connection) const {
  const Process& owner = connection.owner->process;
  const Cut cut = network_.cut(connection.process.host, owner.host);
  return cut != Cut::kDrop && !(cut == Cut::kLargePackets && connection.jammed) &&
         (owner.dead || owner.paused_until <= network_.scheduler.now());
}

// Starts to send the first read whose version has come, unless one is being sent.
void Fabric::serve(const std::shared_ptr<Connection>& connection) {
  Connection& self = *connection;
  Owner& owner = *self.owner;
  Scheduler& scheduler = network_.scheduler;
  std::erase_if(self.arrived, [&](std::uint64_t serial) { return !self.outstanding.contains(serial); });
  if (self.sending || self.arrived.empty() || !passes(self)) return;
  const Cut cut = network_.cut(self.process.host, owner.process.host);
  if (owner.gone() || cut == Cut::kReset) return self.fail_all("connection reset", false);
  const auto next = std::ranges::find_if(self.arrived, [&](std::uint64_t serial) {
    const Read& read = self.outstanding.at(serial);
    const memory::Version version = owner.versions[read.slot];
    return version >= read.version && (read.kind != Read::Kind::kVersion || version % 2 == 0);
  });
  if (next == self.arrived.end()) return;
  const std::uint64_t serial = *next;
  const Read& read = self.outstanding.at(serial);
  self.jammed = cut == Cut::kLargePackets && read.kind == Read::Kind::kCopy && read.into.size > kLargePacket;
  if (self.jammed) return;
  self.arrived.erase(next);

  Completion done{.id = read.id, .value = owner.versions[read.slot], .path = memory::Path::kTcp};
  const memory::Version version = read.kind == Read::Kind::kVersion ? done.value : read.version;
  std::string bytes;
  if (done.value != version) {
    done.status = Status::kStale;
  } else if (read.kind != Read::Kind::kVersion) {
    const memory::Span region = owner.regions.at(read.key);
    VICEROY_CHECK(read.offset + read.into.size <= region.size);
    done.value = memory::checksum(region.data + read.offset, read.into.size);
    if (read.kind == Read::Kind::kCopy)
      bytes.assign(reinterpret_cast<const char*>(region.data + read.offset), read.into.size);
    (read.kind == Read::Kind::kCopy ? bytes_copied : bytes_compared)[read.key] += read.into.size;
    if (!bytes.empty() && read.key >= ft::kFirstStateKey && damages()) bytes[0] ^= 1;
  }
  if (fails()) done = {.id = read.id, .status = Status::kFailed, .cause = "bad luck"};
  self.sending = true;
  const Time sent = network_.transmit(owner.process.host, self.process.host, kHeaderBytes + bytes.size());
  scheduler.at(sent, nullptr, [=, this, slot = read.slot, bytes = std::move(bytes)]() mutable {
    connection->sending = false;
    if (connection->owner->gone()) done.status = Status::kFailed;
    if (done.status == Status::kOk && connection->owner->versions[slot] != version)
      done.status = Status::kStale;
    network_.scheduler.at(sent + network_.delay(), &connection->process, [connection, serial, done, bytes] {
      const auto entry = connection->outstanding.extract(serial);
      if (!entry) return;
      const Read& read = entry.mapped();
      if (!bytes.empty()) {
        std::memset(read.into.data, 0xAB, bytes.size());
        if (done.status == Status::kOk) std::memcpy(read.into.data, bytes.data(), bytes.size());
      }
      connection->complete(done);
    });
    serve(connection);
  });
}

void Fabric::tick(Duration passed) {
  std::erase_if(connections_, [](const auto& each) { return each.expired(); });
  for (const auto& each : connections_) {
    const auto connection = each.lock();
    if (connection->outstanding.empty() || connection->process.paused_until > network_.scheduler.now())
      continue;
    serve(connection);
    // The answer to a ping is a large packet.
    connection->jammed =
        network_.cut(connection->process.host, connection->owner->process.host) == Cut::kLargePackets;
    connection->silence = passes(*connection) ? Duration() : connection->silence + passed;
    const auto too_long = [&](const auto& entry) {
      return entry.second.timeout > Duration() && connection->silence > entry.second.timeout;
    };
    if (std::ranges::any_of(connection->outstanding, too_long)) connection->fail_all("no answer", true);
  }
}

}  // namespace viceroy::simulation
