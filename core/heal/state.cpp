#include "heal/state.h"

#include <cstring>
#include <stdexcept>
#include <utility>

#include "base/pages.h"
#include "protocol/memory_layout.h"

namespace viceroy::ft {

std::vector<memory::Span> tensors_of(const std::vector<Piece>& pieces) {
  std::vector<memory::Span> tensors;
  for (const Piece& piece : pieces) tensors.insert(tensors.end(), piece.tensors.begin(), piece.tensors.end());
  return tensors;
}

std::size_t bytes_of(const std::vector<Piece>& pieces) {
  std::size_t bytes = 0;
  for (const memory::Span& tensor : tensors_of(pieces)) bytes += tensor.size;
  return bytes;
}

bool has_checksums(memory::Span host_tensor, const TensorChecksums& checksums) {
  VICEROY_CHECK(host_tensor.device == memory::kHost);
  std::size_t done = 0;
  for (const auto& [size, sum] : checksums) {
    if (size > host_tensor.size - done || memory::checksum(host_tensor.data + done, size) != sum)
      return false;
    done += size;
  }
  return done == host_tensor.size;
}

State::State(memory::Transport& transport, std::vector<Piece> pieces, int device, bool quarters)
    : transport_(transport),
      device_(device),
      quarters_(quarters),
      // Only the pages that are written take memory.
      snapshot_(transport.allocate_sparse(kSnapshotKey, sizeof(SnapshotHeader) + kMaxSnapshot)) {
  processors_[device].load_kernels();
  replace(std::move(pieces));
}

std::vector<std::shared_ptr<const void>> State::replace(std::vector<Piece> pieces) {
  const auto before = tensors_of(pieces_), after = tensors_of(pieces);
  std::vector<std::shared_ptr<const void>> retracted;
  for (std::size_t index = 0; index < std::max(before.size(), after.size()); ++index) {
    const auto key = static_cast<memory::Key>(kFirstStateKey + index);
    if (index < std::min(before.size(), after.size()) && before[index] == after[index]) continue;
    if (index < before.size()) retracted.push_back(transport_.retract(key));
    if (index < after.size()) transport_.expose(key, after[index]);
  }
  pieces_ = std::move(pieces);
  return retracted;
}

Digests State::digests(void* stream, Checksums* checksums) {
  wait_for(stream);
  std::vector<memory::Span> spans;
  std::vector<std::size_t> places, owners;
  std::size_t count = 0;  // Of the tensors so far.
  const auto add = [&](memory::Span span, std::size_t place, std::size_t owner) {
    if (span.size == 0) return;
    spans.push_back(span);
    places.push_back(place);
    owners.push_back(owner);
  };
  for (std::size_t index = 0; index < pieces_.size(); ++index) {
    const auto& [tensors, kind] = pieces_[index];
    const std::size_t first = std::exchange(count, count + tensors.size());
    if (kind == Piece::Kind::kLocal || tensors.empty()) continue;
    const std::size_t size = tensors[0].size, parts = quarters_ ? kQuarters : 1;
    const auto edge = [&](std::size_t part) { return part == parts ? size : size / 4 * part / parts * 4; };
    for (std::size_t part = 0; part < parts; ++part)
      add(tensors[0].part(edge(part), edge(part + 1) - edge(part)), index * kDigestsPerPiece + part, first);
    for (std::size_t other = 1; other < tensors.size(); ++other)
      add(tensors[other], index * kDigestsPerPiece + kQuarters, first + other);
  }
  const auto sums = processors_.checksums(spans);
  Digests digests(pieces_.size() * kDigestsPerPiece);
  if (checksums) checksums->assign(count, {});
  for (std::size_t index = 0; index < sums.size(); ++index) {
    if (checksums) (*checksums)[owners[index]].emplace_back(spans[index].size, sums[index]);
    const std::uint64_t pair[] = {digests[places[index]], sums[index]};
    digests[places[index]] = memory::checksum(pair, sizeof pair) | 1;
  }
  return digests;
}

TensorChecksums State::checksums_of(memory::Span tensor, const Checksums& known, void* stream) {
  if (tensor.size == 0) return {};
  const auto tensors = tensors_of(pieces_);
  const auto index = static_cast<std::size_t>(std::ranges::find(tensors, tensor) - tensors.begin());
  if (index < known.size() && !known[index].empty()) return known[index];
  wait_for(stream);
  return {{tensor.size, processors_.checksums({&tensor, 1}).front()}};
}

void State::wait_for(void* stream) {
  processors_[device_].after(stream, [] {});
  processors_[device_].drain();
}

void State::offer(std::uint64_t state_version, std::string_view snapshot, void* stream,
                  std::uint64_t digest) {
  if (snapshot.size() > kMaxSnapshot) {
    throw std::length_error("the state besides parameters and optimizer takes " +
                            std::to_string(snapshot.size()) + " bytes; the limit is " +
                            std::to_string(kMaxSnapshot));
  }
  const SnapshotHeader header{snapshot.size(), memory::checksum(snapshot.data(), snapshot.size()), digest};
  transport_.publish(kSnapshotSlot, 1, slot_version(state_version) - 1);
  std::memcpy(snapshot_.data, &header, sizeof header);
  snapshot.copy(reinterpret_cast<char*>(snapshot_.data + sizeof header), snapshot.size());
  // Slot versions only rise, so this does no harm if it comes after the next `withdraw`.
  static_assert(kSnapshotSlot == kStateSlot + 1);
  processors_[device_].after(
      stream, [this, state_version] { transport_.publish(kStateSlot, 2, slot_version(state_version)); });
}

void State::withdraw(std::uint64_t state_version) {
  transport_.publish(kStateSlot, 1, slot_version(state_version) - 1);
}

void State::offer_local(void* stream) {
  processors_[device_].after(stream, [this, version = slot_version(local_updates_)] {
    transport_.publish(kLocalStateSlot, 1, version);
  });
}

void State::withdraw_local() { transport_.publish(kLocalStateSlot, 1, slot_version(++local_updates_) - 1); }

std::string State::snapshot() const {
  SnapshotHeader header{};
  std::memcpy(&header, snapshot_.data, sizeof header);
  return {reinterpret_cast<const char*>(snapshot_.data + sizeof header), header.size};
}

std::unique_ptr<Backup> State::back_up() {
  const std::size_t size = bytes_of(pieces_);
  auto backup = std::make_unique<Backup>(
      Backup{std::unique_ptr<std::byte[]>(new (std::nothrow) std::byte[size]), tensors_of(pieces_)});
  if (!backup->bytes) return nullptr;
  std::byte* place = backup->bytes.get();
  use_huge_pages(place, size);
  populate(place, size);
  for (const memory::Span& tensor : backup->tensors) {
    if (tensor.size > 0) processors_[tensor.device].copy(place, tensor.data, tensor.size);
    place += tensor.size;
  }
  processors_.wait();
  return backup;
}

void State::restore(const Backup& backup, void* stream) {
  wait_for(stream);
  const std::byte* place = backup.bytes.get();
  for (const memory::Span& tensor : backup.tensors) {
    if (tensor.size > 0) processors_[tensor.device].copy(tensor.data, place, tensor.size);
    place += tensor.size;
  }
  processors_.wait();
}

}  // namespace viceroy::ft
