#include "memory/shm/peer.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>

namespace viceroy::memory::shm {

using Kind = Directory::Entry::Kind;

bool Peer::greet() {
  auto greeting = receive_greeting(socket_);
  if (!greeting) return false;
  files_ = std::move(*greeting);
  control_block_ =
      map_file(std::exchange(files_.control_block, {}), 0, sizeof(ControlBlock), PROT_READ | PROT_WRITE);
  if (control_block_) directory_ = map_arena(0, sizeof(Directory));
  return directory_ != nullptr;
}

bool Peer::has_ended() const {
  pollfd socket{socket_.get(), POLLRDHUP, 0};
  return ::poll(&socket, 1, 0) > 0;
}

std::shared_ptr<std::byte> Peer::map_arena(std::uint64_t offset, std::size_t size) const {
  struct stat status{};
  if (::fstat(files_.arena.get(), &status) != 0) return nullptr;
  const auto end = static_cast<std::uint64_t>(status.st_size);
  return offset <= end && size <= end - offset ? map_file(files_.arena, offset, size, PROT_READ) : nullptr;
}

View* Peer::view(Key key, int device) {
  const Directory::Entry& entry = directory()->entries[key];
  const std::uint64_t serial = entry.serial;
  const Kind kind = entry.kind;
  if (kind == Kind::kNone || kind == Kind::kProcess || (entry.on_gpu && device == kHost)) return nullptr;
  View& view = views_[{key, device}];
  if (view.serial == serial) return &view;
  view = {serial};
  if (kind == Kind::kArena) {
    view.mapping = map_arena(entry.offset, entry.size);
    view.data = static_cast<std::byte*>(view.mapping.get());
  } else if (pid_ == ::getpid()) {  // A driver opens no handle of this process's own.
    view.data = reinterpret_cast<std::byte*>(entry.address);
  } else if (kind == Kind::kSegments) {
    view.segments = std::make_shared<gpu::Segments>(device);
  } else {
    std::weak_ptr<void>& opened = opened_[{entry.handle.bytes, device}];
    view.mapping = opened.lock();
    if (!view.mapping) opened = view.mapping = gpu::open_ipc(device, entry.handle);
    if (view.mapping) view.data = static_cast<std::byte*>(view.mapping.get()) + entry.offset;
  }
  return &view;
}

void Peer::add_segment(Key key, int device, std::uint64_t serial, const Reply& reply, const Fd& segment) {
  const auto found = views_.find({key, device});
  if (found == views_.end() || found->second.serial != serial || !found->second.segments) return;
  View& view = found->second;
  view.asking = false;
  if (reply.status == Completion::Status::kStale) return;  // A later operation may ask under a later version.
  if (view.segments->size() == 0) view.lead = reply.lead;
  const bool fits = reply.lead < reply.value && (view.segments->size() == 0 || reply.lead == 0);
  if (segment && fits && view.segments->add(segment, reply.value)) {
    if (view.covered() < directory()->entries[key].size) return;
    if (std::byte* base = view.segments->map()) {
      view.mapping = view.segments;
      view.data = base + view.lead;
    }
  }
  view.segments.reset();
}

void Peer::unmap_withdrawn() {
  std::erase_if(views_, [this](const auto& view) {
    return directory()->entries[view.first.first].serial != view.second.serial;
  });
  std::erase_if(opened_, [](const auto& entry) { return entry.second.expired(); });
}

int Peer::cross(std::uint64_t address, Span local, bool write) {
  constexpr std::size_t kMostPerCall = 1 << 30;
  for (std::size_t done = 0; done < local.size && refusal_ == 0; done += kMostPerCall) {
    const std::size_t size = std::min(kMostPerCall, local.size - done);
    std::uint64_t cookie = 0;
    const iovec here[] = {{&cookie, sizeof cookie}, {local.data + done, size}};
    const iovec there[] = {{reinterpret_cast<void*>(directory()->cookie_address), sizeof cookie},
                           {reinterpret_cast<void*>(address + done), size}};
    ssize_t count = ::process_vm_readv(pid_, here, write ? 1 : 2, there, write ? 1 : 2, 0);
    if (count < 0 || cookie != directory()->cookie)
      return refusal_ = count < 0 && errno != EFAULT ? errno : ESRCH;
    if (write) {
      const ssize_t written = ::process_vm_writev(pid_, here + 1, 1, there + 1, 1, 0);
      if (written < 0) return errno;
      count += written;
    }
    if (std::cmp_not_equal(count, sizeof cookie + size)) return EFAULT;
  }
  return refusal_;
}

}  // namespace viceroy::memory::shm
