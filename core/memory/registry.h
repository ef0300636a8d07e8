// What an owner keeps, whatever the path: its regions and its versions.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>

#include "base/fd.h"
#include "memory/operation.h"
#include "memory/processor.h"

namespace viceroy::verbs {
class Registration;
}

namespace viceroy::memory {

// The owner's regions and versions. It heads the arena, an anonymous file that readers on the host map.
struct Directory {
  struct Entry {
    enum class Kind : std::uint32_t { kNone, kArena, kProcess, kGpu };
    std::atomic<Kind> kind;             // Written last, so a reader that sees it sees the rest.
    std::atomic<std::uint64_t> serial;  // Keys are used again, and serials are not.
    bool writable;
    std::uint64_t size;
    std::uint64_t address;
    std::uint64_t offset;  // In the arena.
  };

  // A reader fetches this with each process_vm_readv, to detect that the pid has passed to another process.
  std::uint64_t cookie;
  std::uint64_t cookie_address;
  std::atomic<Version> versions[kSlots];
  Entry entries[kKeys];
};

// Each thread that works on a region holds a shared_ptr to it. An export ends when the last of those is gone.
struct Region {
  std::shared_ptr<void> keep_alive;  // Ends an export. It is first, so that it is destroyed last.
  std::shared_ptr<void> allocation;  // Keeps the memory allocated. Null for exposed memory.
  Span span;
  bool writable = false;
  std::optional<std::uint64_t> arena_offset;
  std::shared_ptr<void> cached;                 // With cards: its place in the registration cache,
  std::shared_ptr<verbs::Registration> remote;  // and its registration for peers.

  bool atomics_use_card() const;
};

// Admits the peers of one transport, and serves them on a thread of its own.
class Listener {
 public:
  virtual ~Listener() = default;
  virtual const std::string& address() const = 0;
  virtual void entered(Key /*key*/, const Region& /*region*/) {}
  virtual void withdrawn(Key /*key*/, const std::shared_ptr<const Region>& /*region*/) {}
  virtual void published() = 0;
  // Cuts its peers off, and ends its thread.
  virtual void close() = 0;
};

// An exported region has the slot of its key to itself. That holds `version` while it is exported, one more
// once it is withdrawn, and two more when nobody can touch the memory any longer.
struct Export {
  Key key;
  Version version;
};

// Safe to use from any thread.
class Registry {
 public:
  // `shared` says whether allocations must be in the arena, and `cards` whether peers may use verbs.
  Registry(bool shared, bool cards);
  ~Registry();
  // Before any other use.
  void add_listener(std::unique_ptr<Listener> listener) { listeners_.push_back(std::move(listener)); }
  void close();

  Span allocate(Key key, std::size_t size, int device, bool sparse);
  void expose(Key key, Span span);
  std::shared_ptr<const Region> retract(Key key);
  // Takes any free key, so it does not mix with the three above. `keep` is held until the export has ended,
  // and for GPU memory until no live peer maps it.
  Export export_region(Span span, bool writable, std::shared_ptr<void> keep);
  void withdraw(Export handle);
  std::size_t export_count();
  void publish(Slot first, Slot count, Version version);

  const Fd& arena() const { return arena_; }
  Directory& directory() const { return *directory_; }
  Version version(Slot slot) const { return directory_->versions[slot]; }
  verbs::Registration* registered_versions() const { return registered_versions_.get(); }

  // These check the request, which comes from a peer.
  struct Grant {
    Completion::Status status = Completion::Status::kFailed;
    std::shared_ptr<const Region> region;
    Span span;
    std::uint64_t value = 0;
  };
  Grant grant(const Request& request);
  // An atomic or a withdrawal.
  Grant perform(const Request& request, Processors& processors);

 private:
  std::byte* grow(std::size_t size);
  void enter(Key key, Region region, bool for_cards);
  std::uint64_t change(const Grant& grant, const Request& request, Processors& processors);

  const bool shared_;
  const Fd arena_;
  std::uint64_t arena_size_ = 0;
  std::vector<std::shared_ptr<void>> owned_;
  Directory* const directory_;
  std::unique_ptr<verbs::Registration> registered_versions_;
  std::vector<std::unique_ptr<Listener>> listeners_;
  std::once_flag closed_;
  std::mutex gpu_atomics_;
  std::mutex mutex_;
  std::vector<Key> free_keys_;
  Key next_key_ = 0;
  std::map<Key, std::shared_ptr<const Region>> regions_;
};

// Null on failure.
std::shared_ptr<std::byte> map_file(const Fd& file, std::uint64_t offset, std::size_t size, int protection);
// Readers rely on it never shrinking: to read past the end of a file raises SIGBUS.
Fd make_shared_file();

}  // namespace viceroy::memory
