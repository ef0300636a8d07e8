#include "memory/shm/peer.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/uio.h>

namespace viceroy::memory::shm {

using Kind = Directory::Entry::Kind;

namespace {

// A forked child inherits the descriptor, so closing it would not tell the owner that this reader has gone.
// Hence the shutdown.
std::shared_ptr<const Fd> shut_down_at_end(Fd socket) {
  return {new Fd(std::move(socket)), [creator = ::getpid()](const Fd* owned) {
            if (::getpid() == creator) ::shutdown(owned->get(), SHUT_RDWR);
            delete owned;
          }};
}

}  // namespace

Peer::Peer(Fd socket, pid_t pid, std::shared_ptr<const Fd> wake)
    : socket_(shut_down_at_end(std::move(socket))),
      wake_(std::move(wake)),
      pid_(pid),
      refusal_(pid == 0 ? EPERM : 0) {}

bool Peer::greet() {
  auto greeting = receive_greeting(*socket_);
  if (!greeting) return false;
  files_ = std::move(*greeting);
  control_block_ =
      map_file(std::exchange(files_.control_block, {}), 0, sizeof(ControlBlock), PROT_READ | PROT_WRITE);
  if (control_block_) directory_ = map_arena(0, sizeof(Directory));
  return directory_ != nullptr;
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
  if (kind == Kind::kNone || kind == Kind::kProcess || (kind == Kind::kGpu && device == kHost))
    return nullptr;
  View& view = views_[{key, device}];
  if (view.serial == serial) return &view;
  retire(view);
  view = {.serial = serial, .device = device, .size = entry.size};
  if (kind == Kind::kArena) {
    view.arena = map_arena(entry.offset, entry.size);
    view.data = view.arena.get();
  } else if (pid_ == ::getpid()) {  // A driver refuses to open this process's own handles.
    view.data = reinterpret_cast<std::byte*>(entry.address);
  } else if (why_no_gpu_ipc(false).empty()) {
    if (!mapper_) mapper_ = std::make_unique<GpuMapper>(socket_, wake_);
    view.state = View::State::kMustAsk;
    view.id = ++last_id_;
    by_id_[view.id] = &view;
  }
  return &view;
}

void Peer::on_located(std::uint64_t id, const Reply& reply, Fd segment) {
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) return;
  View& view = *found->second;
  view.state = View::State::kMustAsk;
  if (reply.status == Completion::Status::kStale) return;  // A later operation may ask under a later version.
  if (reply.has_handle) {
    view.state = View::State::kMapping;
    return mapper_->open(id, view.device, reply.handle, reply.lead);
  }
  if (!segment || reply.lead >= reply.value || (view.gathered > 0 && reply.lead != 0))
    return settle_unmapped(view);
  if (view.gathered == 0) view.lead = reply.lead;
  view.gathered += reply.value - reply.lead;
  mapper_->add_segment(id, view.device, std::move(segment), reply.value);
  if (view.gathered < view.size) return;
  view.state = View::State::kMapping;
  mapper_->map_segments(id, view.lead);
}

void Peer::collect_mappings() {
  using Outcome = GpuMapper::Result::Kind;
  if (!mapper_) return;
  for (const auto& [id, outcome, data] : mapper_->take_results()) {
    if (outcome == Outcome::kUnmapped) unmapped_.push_back(id);
    const auto found = by_id_.find(id);
    if (found == by_id_.end()) continue;
    View& view = *found->second;
    if (outcome == Outcome::kMapped) {
      view.state = View::State::kSettled;
      view.data = data;
    } else if (outcome == Outcome::kTimedOut && !std::exchange(view.retried, true)) {
      // Ask again. A frozen owner answers only once it can serve the open.
      view.state = View::State::kMustAsk;
    } else {
      settle_unmapped(view);
    }
  }
}

void Peer::retire(View& view) {
  if (view.id == 0) return;
  by_id_.erase(view.id);
  retired_.push_back(std::exchange(view.id, 0));
}

void Peer::settle_unmapped(View& view) {
  retire(view);
  view.state = View::State::kSettled;
}

void Peer::retire_withdrawn() {
  for (auto next = views_.begin(); next != views_.end();) {
    const auto entry = next++;
    if (directory()->entries[entry->first.first].serial == entry->second.serial) continue;
    retire(entry->second);
    views_.erase(entry);
  }
}

void Peer::unmap_retired() {
  for (const std::uint64_t id : std::exchange(retired_, {})) mapper_->unmap(id);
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
