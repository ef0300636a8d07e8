#include "net/segment.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <thread>

#include "base/wire.h"

namespace viceroy::net {

struct Mapping {
  Mapping(int fd, std::size_t size, int flags)
      : data(static_cast<char*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, fd, 0))), size(size) {
    if (data == MAP_FAILED) throw_errno("cannot map a message");
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(data, size); }

  char* data;
  std::size_t size;
};

namespace {

// A segment begins with the size of each part. Parts are aligned for tensors.
struct Table {
  std::vector<std::uint64_t> sizes;
  VICEROY_FIELDS(sizes)
};

constexpr std::size_t kPoolSlots = 16;
constexpr std::size_t kKeptMappings = 8;
constexpr std::size_t kPoolBytes = std::size_t{2} << 30;

std::size_t aligned(std::size_t offset) { return (offset + 63) / 64 * 64; }

Fd reopen(int fd) { return Fd(open(("/proc/self/fd/" + std::to_string(fd)).c_str(), O_RDONLY | O_CLOEXEC)); }

struct stat status_of(int fd) {
  struct stat status{};
  if (fstat(fd, &status) != 0 || status.st_size == 0) throw Malformed("a segment is empty");
  return status;
}

// Whether a private mapping still shows the file. A page that was written to is a copy, and would
// hide the next message.
bool is_unwritten(const Mapping& mapping) {
  constexpr std::uint64_t kPresentOrSwapped = std::uint64_t{3} << 62;
  constexpr std::uint64_t kOfFile = std::uint64_t{1} << 61;
  const std::size_t page = sysconf(_SC_PAGESIZE);
  std::vector<std::uint64_t> entries((mapping.size + page - 1) / page);
  const std::size_t bytes = entries.size() * sizeof entries[0];
  const auto offset =
      static_cast<off_t>(reinterpret_cast<std::uintptr_t>(mapping.data) / page * sizeof entries[0]);
  const Fd pagemap(open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC));
  // The first page has been read, so it must show as mapped. If it does not, this kernel's pagemap cannot be
  // trusted.
  return pread(pagemap.get(), entries.data(), bytes, offset) == static_cast<ssize_t>(bytes) &&
         (entries[0] & kOfFile) != 0 && std::ranges::all_of(entries, [](auto entry) {
           return (entry & kPresentOrSwapped) == 0 || (entry & kOfFile) != 0;
         });
}

// One core cannot fill the memory bus.
void copy_in_parallel(std::string_view bytes, char* to) {
  constexpr std::size_t kLeastShare = std::size_t{8} << 20;
  static const std::size_t cores = std::clamp(std::thread::hardware_concurrency(), 1U, 4U);
  const std::size_t share = std::max(kLeastShare, bytes.size() / cores + 1);
  std::vector<std::jthread> helpers;
  for (std::size_t at = share; at < bytes.size(); at += share)
    helpers.emplace_back([=] { bytes.copy(to + at, share, at); });
  bytes.copy(to, share);
}

// A second open file description, with a shared lock. The kernel drops that lock when the last
// descriptor and the last mapping of it have gone, in whatever process and however it ended: so the
// sender learns that a segment is free without one message.
Fd open_locked(const Fd& memory) {
  Fd locked = reopen(memory.get());
  return locked && flock(locked.get(), LOCK_SH | LOCK_NB) == 0 ? std::move(locked) : Fd();
}

bool is_free(const Fd& memory) {
  return flock(memory.get(), LOCK_EX | LOCK_NB) == 0 && flock(memory.get(), LOCK_UN) == 0;
}

// Sandboxes that imitate Linux may not keep the lock for a mapping alone; then nothing is reused.
bool locks_work() {
  const Fd memory = create_memory(1);
  void* mapping = mmap(nullptr, 1, PROT_READ, MAP_PRIVATE, open_locked(memory).get(), 0);
  if (mapping == MAP_FAILED) return false;
  const bool held = !is_free(memory);
  munmap(mapping, 1);
  return held;
}

}  // namespace

Fd create_memory(std::size_t size) {
  Fd fd = Fd::checked(memfd_create("viceroy-message", MFD_CLOEXEC), "memfd_create");
  if (ftruncate(fd.get(), static_cast<off_t>(size)) != 0) throw_errno("no memory for a message");
  return fd;
}

void write_at(int fd, std::string_view bytes, std::size_t offset) {
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(pwrite(fd, &bytes[done], bytes.size() - done, static_cast<off_t>(offset + done)));
    if (count <= 0) throw_errno("no memory for a message");
    done += count;
  }
}

Segment::Segment(int fd) : Segment(std::make_shared<Mapping>(fd, status_of(fd).st_size, MAP_PRIVATE)) {}

Segment::Segment(std::shared_ptr<const Mapping> mapping) : mapping_(std::move(mapping)) {
  const std::string_view all(mapping_->data, mapping_->size);
  std::string_view rest = all;
  const auto table = wire::get<Table>(rest);
  for (const std::uint64_t size : table.sizes) {
    const std::size_t offset = all.size() - rest.size();
    wire::take(rest, aligned(offset) - offset);
    parts_.emplace_back(mapping_->data + aligned(offset), wire::take(rest, size).size());
  }
  bytes_ = all.substr(0, all.size() - rest.size());
}

struct SegmentPool::Slot {
  Fd memory;
  std::size_t size = 0;
  std::optional<Mapping> mapping;  // Made at the first reuse: pwrite fills fresh pages faster.
};

std::shared_ptr<Segment> SegmentPool::open(int fd) {
  const struct stat status = status_of(fd);
  const auto size = static_cast<std::size_t>(status.st_size);
  const std::scoped_lock lock(mutex_);
  const auto seen = std::ranges::find(seen_, status.st_ino, &Seen::inode);
  if (seen == seen_.end()) {
    if (seen_.size() == kKeptMappings) seen_.erase(seen_.begin());
    seen_.push_back({status.st_ino});
    return std::make_shared<Segment>(fd);
  }
  if (seen->mapping.use_count() != 1 || seen->mapping->size != size || !is_unwritten(*seen->mapping)) {
    const Fd unlocked = reopen(fd);
    if (!unlocked) return std::make_shared<Segment>(fd);
    seen->mapping = std::make_shared<Mapping>(unlocked.get(), size, MAP_PRIVATE);
  }
  // The kept mapping holds no lock. So one page of the locked descriptor is mapped while this message is in
  // use, or the sender would reuse the segment.
  struct InUse {
    InUse(int fd, std::shared_ptr<const Mapping> kept) : locked(fd, 1, MAP_PRIVATE), kept(std::move(kept)) {}
    Mapping locked;
    std::shared_ptr<const Mapping> kept;
  };
  const auto in_use = std::make_shared<InUse>(fd, seen->mapping);
  return std::make_shared<Segment>(std::shared_ptr<const Mapping>(in_use, in_use->kept.get()));
}

std::shared_ptr<SegmentPool::Slot> SegmentPool::take_free(std::size_t size) {
  const std::scoped_lock lock(mutex_);
  for (auto slot = slots_.begin(); slot != slots_.end(); ++slot) {
    if ((*slot)->size < size || (*slot)->size > 2 * size || !is_free((*slot)->memory)) continue;
    auto taken = std::move(*slot);
    slots_.erase(slot);
    return taken;
  }
  return nullptr;
}

SharedFd SegmentPool::pack(std::span<const std::string_view> parts) {
  Table table;
  for (const std::string_view part : parts) table.sizes.push_back(part.size());
  std::size_t size = wire::encode(table).size();
  for (const std::string_view part : parts) size = aligned(size) + part.size();

  auto slot = take_free(size);
  if (!slot) {
    slot = std::make_shared<Slot>();
    slot->memory = create_memory(size);
    slot->size = size;
  } else if (!slot->mapping) {
    slot->mapping.emplace(slot->memory.get(), slot->size, MAP_SHARED | MAP_POPULATE);
  }
  std::size_t offset = 0;
  const auto append = [&](std::string_view bytes) {
    slot->mapping ? copy_in_parallel(bytes, slot->mapping->data + offset)
                  : write_at(slot->memory.get(), bytes, offset);
    offset = aligned(offset + bytes.size());
  };
  append(wire::encode(table));
  for (const std::string_view part : parts) append(part);

  static const bool reusable = locks_work();
  Fd locked = reusable && slot->size <= kPoolBytes ? open_locked(slot->memory) : Fd();
  if (!locked) return std::make_shared<Fd>(std::move(slot->memory));
  const std::scoped_lock lock(mutex_);
  slots_.push_back(std::move(slot));
  std::size_t total = 0;
  for (const auto& kept : slots_) total += kept->size;
  while (slots_.size() > kPoolSlots || total > kPoolBytes) {
    total -= slots_.front()->size;
    slots_.erase(slots_.begin());
  }
  return std::make_shared<Fd>(std::move(locked));
}

void SegmentPool::clear() {
  const std::scoped_lock lock(mutex_);
  slots_.clear();
  seen_.clear();
}

}  // namespace viceroy::net
