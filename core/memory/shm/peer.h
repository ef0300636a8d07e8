// What a reader holds of an owner on its host, and how it reaches that owner's memory by itself.
#pragma once

#include "gpu/device.h"
#include "gpu/segments.h"
#include "memory/shm/protocol.h"

namespace viceroy::memory::shm {

// A region, as one device sees it.
struct View {
  std::uint64_t serial = 0;
  std::shared_ptr<void> mapping;
  std::byte* data = nullptr;  // Null if it cannot be mapped, or is not yet.
  // While its segments are being gathered:
  std::shared_ptr<gpu::Segments> segments;
  std::uint64_t lead = 0;
  bool asking = false;

  std::uint64_t covered() const { return segments->size() - lead; }
};

class Peer {
 public:
  Peer(Fd socket, pid_t pid) : socket_(std::move(socket)), pid_(pid), refusal_(pid == 0 ? EPERM : 0) {}

  const Fd& socket() const { return socket_; }
  const Fd& notifier() const { return files_.notifier; }
  bool greet();
  bool has_ended() const;
  // Null until it is greeted.
  const Directory* directory() const { return reinterpret_cast<const Directory*>(directory_.get()); }
  ControlBlock& control_block() const { return *reinterpret_cast<ControlBlock*>(control_block_.get()); }

  // Null for memory that is never mapped.
  View* view(Key key, int device);
  void add_segment(Key key, int device, std::uint64_t serial, const Reply& reply, const Fd& segment);
  // A mapping keeps memory allocated. No copy may be running.
  void unmap_withdrawn();

  // Copies to or from its ordinary memory. Gives the errno, or zero.
  int cross(std::uint64_t address, Span local, bool write);

 private:
  std::shared_ptr<std::byte> map_arena(std::uint64_t offset, std::size_t size) const;

  Fd socket_;
  pid_t pid_;  // Zero if it is in a namespace that this process cannot see into.
  int refusal_;
  Greeting files_;
  std::shared_ptr<std::byte> directory_;
  std::shared_ptr<std::byte> control_block_;
  std::map<std::pair<Key, int>, View> views_;
  std::map<std::pair<std::array<char, 64>, int>, std::weak_ptr<void>> opened_;
};

}  // namespace viceroy::memory::shm
