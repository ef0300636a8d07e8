// What a reader holds of an owner on its host, and how it reaches that owner's memory by itself.
#pragma once

#include <deque>

#include "memory/shm/gpu_mapper.h"
#include "memory/shm/protocol.h"

namespace viceroy::memory::shm {

// A region, as one of the reader's devices sees it.
struct View {
  // GPU memory is asked for, once for each of its segments, and is then mapped in the background.
  enum class State : std::uint8_t { kMustAsk, kAsked, kMapping, kSettled };

  std::uint64_t serial = 0;  // The region's.
  int device = kHost;
  State state = State::kSettled;
  std::byte* data = nullptr;  // Null in a settled view if the region cannot be mapped.
  std::shared_ptr<std::byte> arena;

  std::uint64_t id = 0;        // The owner keeps GPU memory allocated under this id. Zero for other memory.
  std::uint64_t size = 0;      // The region's.
  std::uint64_t gathered = 0;  // How many of its bytes lie in the segments that have arrived.
  std::uint64_t lead = 0;      // Where it starts in the first of them.
  bool retried = false;
};

class Peer {
 public:
  // The eventfd `wake` is signalled when `collect_mappings` has work.
  Peer(Fd socket, pid_t pid, std::shared_ptr<const Fd> wake);

  const Fd& socket() const { return *socket_; }
  const Fd& notifier() const { return files_.notifier; }
  bool greet();
  bool has_ended() const { return has_hung_up(*socket_); }
  // Null until it is greeted.
  const Directory* directory() const { return reinterpret_cast<const Directory*>(directory_.get()); }
  ControlBlock& control_block() const { return *reinterpret_cast<ControlBlock*>(control_block_.get()); }

  // Null for memory that is never mapped.
  View* view(Key key, int device);
  // Takes the owner's reply to kLocate for the view with that id.
  void on_located(std::uint64_t id, const Reply& reply, Fd segment);
  void collect_mappings();
  void retire_withdrawn();
  // Starts to unmap the views that were retired or replaced. No copy may be running.
  void unmap_retired();
  // The ids of finished unmappings. The caller tells the owner of each, and then removes it.
  std::deque<std::uint64_t>& unmapped() { return unmapped_; }

  // Copies to or from the owner's ordinary memory. Returns the errno, or zero.
  int cross(std::uint64_t address, Span local, bool write);

 private:
  std::shared_ptr<std::byte> map_arena(std::uint64_t offset, std::size_t size) const;
  void retire(View& view);
  void settle_unmapped(View& view);

  const std::shared_ptr<const Fd> socket_;
  const std::shared_ptr<const Fd> wake_;
  const pid_t pid_;  // Zero if it is in a namespace that this process cannot see into.
  int refusal_;
  Greeting files_;
  std::shared_ptr<std::byte> directory_;
  std::shared_ptr<std::byte> control_block_;
  std::map<std::pair<Key, int>, View> views_;
  std::map<std::uint64_t, View*> by_id_;
  std::uint64_t last_id_ = 0;
  std::vector<std::uint64_t> retired_;
  std::deque<std::uint64_t> unmapped_;
  std::unique_ptr<GpuMapper> mapper_;  // From the first view of GPU memory on.
};

}  // namespace viceroy::memory::shm
