#include "quorum/state.h"

#include <cstring>
#include <stdexcept>

#include "base/pages.h"
#include "quorum/registry.h"

namespace viceroy::quorum {

std::size_t bytes_of(const std::vector<Piece>& pieces) {
  std::size_t bytes = 0;
  for (const Piece& piece : pieces) {
    for (const memory::Span& tensor : piece.tensors) bytes += tensor.size;
  }
  return bytes;
}

State::State(memory::Transport& transport, std::vector<Piece> pieces, int device)
    : transport_(transport),
      pieces_(std::move(pieces)),
      device_(device),
      // Only the pages that are written take memory.
      snapshot_(transport.allocate_sparse(kSnapshotKey, sizeof(SnapshotHeader) + kMaxSnapshot)) {
  processors_[device].load_kernels();
  memory::Key key = kFirstStateKey;
  for (const Piece& piece : pieces_) {
    for (const memory::Span& tensor : piece.tensors) transport.expose(key++, tensor);
  }
}

std::uint64_t State::digest(void* stream) {
  wait_for(stream);
  std::vector<memory::Span> tensors;
  for (const Piece& piece : pieces_) {
    if (piece.kind != Piece::Kind::kLocal)
      tensors.insert(tensors.end(), piece.tensors.begin(), piece.tensors.end());
  }
  const auto sums = processors_.checksums(tensors);
  return memory::checksum(sums.data(), sums.size() * sizeof sums[0]);
}

void State::wait_for(void* stream) {
  processors_[device_].after(stream, [] {});
  processors_[device_].drain();
}

void State::offer(std::uint64_t version, std::string_view snapshot, void* stream) {
  if (snapshot.size() > kMaxSnapshot) {
    throw std::length_error("the state besides parameters and optimizer takes " +
                            std::to_string(snapshot.size()) + " bytes; the limit is " +
                            std::to_string(kMaxSnapshot));
  }
  const SnapshotHeader header{snapshot.size(), memory::checksum(snapshot.data(), snapshot.size())};
  transport_.publish(kSnapshotSlot, 1, stamp_of(version) - 1);
  std::memcpy(snapshot_.data, &header, sizeof header);
  snapshot.copy(reinterpret_cast<char*>(snapshot_.data + sizeof header), snapshot.size());
  // Stamps only rise, so this does no harm if it comes after the next `withdraw`.
  static_assert(kSnapshotSlot == kStateSlot + 1);
  processors_[device_].after(stream,
                             [this, version] { transport_.publish(kStateSlot, 2, stamp_of(version)); });
}

void State::withdraw(std::uint64_t version) { transport_.publish(kStateSlot, 1, stamp_of(version) - 1); }

void State::offer_local(void* stream) {
  processors_[device_].after(
      stream, [this, stamp = stamp_of(local_updates_)] { transport_.publish(kLocalStateSlot, 1, stamp); });
}

void State::withdraw_local() { transport_.publish(kLocalStateSlot, 1, stamp_of(++local_updates_) - 1); }

std::string State::snapshot() const {
  SnapshotHeader header{};
  std::memcpy(&header, snapshot_.data, sizeof header);
  return {reinterpret_cast<const char*>(snapshot_.data + sizeof header), header.size};
}

std::unique_ptr<Backup> State::back_up() {
  const std::size_t size = bytes_of(pieces_);
  auto backup =
      std::make_unique<Backup>(Backup{std::unique_ptr<std::byte[]>(new (std::nothrow) std::byte[size])});
  if (!backup->bytes) return nullptr;
  std::byte* place = backup->bytes.get();
  use_huge_pages(place, size);
  populate(place, size);
  for (const Piece& piece : pieces_) {
    for (const memory::Span& tensor : piece.tensors) {
      if (tensor.size > 0) processors_[tensor.device].copy(place, tensor.data, tensor.size);
      place += tensor.size;
    }
  }
  processors_.wait();
  return backup;
}

void State::restore(const Backup& backup, void* stream) {
  wait_for(stream);
  const std::byte* place = backup.bytes.get();
  for (const Piece& piece : pieces_) {
    for (const memory::Span& tensor : piece.tensors) {
      if (tensor.size > 0) processors_[tensor.device].copy(tensor.data, place, tensor.size);
      place += tensor.size;
    }
  }
  processors_.wait();
}

}  // namespace viceroy::quorum
