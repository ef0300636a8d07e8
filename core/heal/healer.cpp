#include "heal/healer.h"

#include <algorithm>
#include <bit>

#include "base/pages.h"
#include "protocol/memory_layout.h"

namespace viceroy::ft {
namespace {

using namespace std::chrono_literals;
using Status = memory::Completion::Status;
using ReadKind = memory::Read::Kind;

constexpr std::size_t kChunksInFlight = 32;  // Of the largest size, from each donor.
// A copy between GPUs takes less time than the wait for it, which on a shared card is a time slice.
constexpr std::size_t kNearFactor = 8;
constexpr std::size_t kReadsInFlight = 1024;
constexpr int kMostMismatches = 8;
constexpr auto kRetryAfter = 10ms;
// A limited rate makes up for a pause of this long, such as an update.
constexpr auto kBurst = 250ms;
// How long to wait for more donors after the first, so that it does not get all the work.
constexpr auto kGatherDonors = 15ms;

std::size_t largest_chunk(int device) { return device == memory::kHost ? 1 << 20 : 16 << 20; }

void prefer_huge_pages(const Piece& piece) {
  for (const memory::Span& tensor : piece.tensors) {
    if (tensor.device == memory::kHost) use_huge_pages(tensor.data, tensor.size);
  }
}

}  // namespace

Healer::Healer(Platform& platform, memory::Transport& transport, ReplicaId self,
               const std::vector<Piece>& pieces, Start start, std::uint64_t state_version, double rate)
    : platform_(platform),
      self_(self),
      rate_(rate),
      best_read_bytes_(transport.best_read_bytes()),
      total_bytes_(bytes_of(pieces)),
      reader_(transport.reader()) {
  memory::Key key = kFirstStateKey;
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    cut(pieces, index, key);
    key += static_cast<memory::Key>(pieces[index].tensors.size());
    if (start < Start::kWhole) prefer_huge_pages(pieces[index]);
  }
  for (Slice& slice : slices_) {
    const bool frozen = slice.kind == Piece::Kind::kFrozen;
    if (start >= (frozen ? Start::kFrozenPieces : Start::kAnyPiece))
      set_stage(slice, start == Start::kWhole ? Stage::kVerified : Stage::kSuspect);
    const bool first = &slice == slices_.data() || (&slice - 1)->piece != slice.piece;
    slice.sample = first && slice.stage == Stage::kSuspect && !slice.local();
  }
  if (start == Start::kWhole) snapshot_version_ = state_version;
}

void Healer::replace(const std::vector<Piece>& before, const std::vector<Piece>& pieces, bool blank) {
  pause();
  prefaulter_.reset();
  total_bytes_ = bytes_of(pieces);
  const bool whole = verified_ == slices_.size();
  std::vector<Slice> old = std::exchange(slices_, {});
  auto next = old.begin();
  memory::Key key = kFirstStateKey, old_key = kFirstStateKey;
  for (std::size_t index = 0; index < pieces.size(); ++index) {
    const auto end = std::find_if(next, old.end(), [&](const Slice& slice) { return slice.piece != index; });
    const std::span slices(std::exchange(next, end), end);
    const bool same = pieces[index].tensors == before[index].tensors;
    // Tensors that the caller's own update has made are as current as the rest of their piece.
    Stage stage = blank ? Stage::kMissing : whole ? Stage::kVerified : Stage::kCopied;
    for (Slice& slice : slices) {
      // Local pieces are read whatever the state's version. If the keys have shifted, the donor may have done
      // so first, and these slices may hold another tensor's bytes.
      if (slice.local() && !local_donor_.empty() && (blank || key != old_key))
        set_stage(slice, Stage::kMissing);
      stage = std::min(stage, slice.stage);
      if (!same) {
        set_stage(slice, Stage::kMissing);
        continue;
      }
      slice.kind = pieces[index].kind;
      for (Chunk& chunk : slice.chunks) chunk.key += key - old_key;
      slices_.push_back(std::move(slice));
    }
    const std::size_t first = slices_.size();
    if (!same) cut(pieces, index, key);
    if (!same && blank) prefer_huge_pages(pieces[index]);
    for (Slice& slice : std::span(slices_).subspan(first)) set_stage(slice, stage);
    key += static_cast<memory::Key>(pieces[index].tensors.size());
    old_key += static_cast<memory::Key>(before[index].tensors.size());
  }
}

// Tensors with as many elements as the largest are cut alike. The rest, such as a count of steps, bear on
// every element, so they go with the first slice.
void Healer::cut(const std::vector<Piece>& pieces, std::size_t index, memory::Key key) {
  const Piece& piece = pieces[index];
  if (piece.tensors.empty()) return;
  const memory::Span largest = std::ranges::max(piece.tensors, {}, &memory::Span::size);
  window_bytes_ = std::max(window_bytes_, kChunksInFlight * largest_chunk(largest.device));
  // A slice is lost if a commit comes while it is being read, so it is kept small beside the whole state.
  const std::size_t wanted =
      std::bit_ceil(std::max(total_bytes_ / 256, std::min<std::size_t>(best_read_bytes_, 64 << 10)));
  const std::size_t chunk_bytes = std::min(wanted, largest_chunk(largest.device));
  const std::size_t length = largest.size;
  const std::size_t first = slices_.size();
  slices_.resize(first + (length + chunk_bytes - 1) / chunk_bytes, {piece.kind, index});
  for (const memory::Span& tensor : piece.tensors) {
    const std::size_t ratio = tensor.size > 0 && length % tensor.size == 0 ? length / tensor.size : 0;
    const bool alike = std::has_single_bit(ratio) && ratio <= sizeof(double);
    const std::size_t most = alike ? chunk_bytes / ratio : chunk_bytes;
    for (std::size_t offset = 0; offset < tensor.size; offset += most) {
      Slice& slice = slices_[first + (alike ? offset / most : 0)];
      slice.chunks.push_back({key, offset, tensor.part(offset, std::min(most, tensor.size - offset))});
      slice.bytes += slice.chunks.back().span.size;
      largest_slice_ = std::max(largest_slice_, slice.bytes);
    }
    ++key;
  }
}

void Healer::set_stage(Slice& slice, Stage stage) {
  verified_ -= slice.stage == Stage::kVerified;
  verified_ += stage == Stage::kVerified;
  if (slice.stage >= Stage::kCopied) bytes_held_ -= slice.bytes;
  if (stage >= Stage::kCopied) bytes_held_ += slice.bytes;
  if (stage < Stage::kCopied) time_gained_ -= std::exchange(slice.took, {});
  slice.stage = stage;
  slice.sample &= stage == Stage::kSuspect;
}

bool Healer::has_copied(std::uint64_t state_version) const {
  const auto is_unchecked = [](const Slice& slice) {
    return slice.local() && slice.stage != Stage::kVerified;
  };
  return bytes_held_ == total_bytes_ && has_snapshot(state_version) &&
         std::ranges::none_of(slices_, is_unchecked);
}

void Healer::take_as_checked() {
  pause();
  for (Slice& slice : slices_) set_stage(slice, Stage::kVerified);
}

void Healer::updated_in_part() {
  for (Slice& slice : slices_) {
    if (!slice.local()) set_stage(slice, std::min(slice.stage, Stage::kCopied));
  }
}

void Healer::missed_update() {
  for (Slice& slice : slices_) {
    const bool trained = slice.kind == Piece::Kind::kTrained;
    if (!slice.local()) set_stage(slice, std::min(slice.stage, trained ? Stage::kSuspect : Stage::kCopied));
  }
}

void Healer::doubt() {
  pause();
  aimed_at_.reset();
  snapshot_version_.reset();
  for (Slice& slice : slices_) set_stage(slice, std::min(slice.stage, Stage::kSuspect));
}

void Healer::pause() {
  reader_->cancel();
  pending_reads_.clear();
  queue_.clear();
  for (Donor& donor : donors_) donor.reads = donor.bytes = 0;
  local_version_ = 0;
  awaiting_ = false;
  gaining_since_.reset();
}

void Healer::report(Heartbeat& heartbeat) const {
  heartbeat.progress += reads_done_;
  heartbeat.healed_bytes = bytes_held_;
  heartbeat.state_bytes = total_bytes_;
}

Duration Healer::time_at_rate(std::size_t bytes) const {
  const std::chrono::duration<double> time(rate_ > 0 ? static_cast<double>(bytes) / rate_ : 0);
  return std::chrono::duration_cast<Duration>(std::min<std::chrono::duration<double>>(time, 24h));
}

Duration Healer::longest_pause() const { return time_at_rate(largest_slice_); }

void Healer::aim(const Source& source) {
  const std::pair target(source.state_version, source.view.epoch);
  if (std::exchange(aimed_at_, target) == target) return;
  pause();
  timeout_ = source.timeout;
  first_offer_.reset();
  donors_.clear();
  const auto& peers = source.view.peers;
  const bool shun = source.shun_newcomers && !std::ranges::all_of(peers, &Peer::newcomer);
  for (const Peer& peer : peers) {
    if (peer.replica != self_ && !(shun && peer.newcomer)) donors_.push_back({peer});
  }
  const auto unfinished = [](const Slice& slice) { return slice.local() && slice.stage != Stage::kVerified; };
  const auto is_local_donor = [&](const Donor& donor) { return donor.peer.address == local_donor_; };
  if (local_donor_.empty() || std::ranges::any_of(donors_, is_local_donor) ||
      std::ranges::none_of(slices_, unfinished))
    return;
  local_donor_.clear();
  for (Slice& slice : slices_) {
    if (slice.local()) set_stage(slice, Stage::kMissing);
  }
}

// Queues first the samples, then what all replicas share, then the local pieces, and at last the check of all
// that was copied.
void Healer::fill_queue() {
  const auto take = [this](const auto& wanted) {
    for (Slice& slice : slices_) {
      if (wanted(slice)) queue_.push_back(&slice);
    }
    return !queue_.empty();
  };
  if (take([](const Slice& slice) { return slice.sample; })) return;
  if (take([](const Slice& slice) { return !slice.local() && slice.stage < Stage::kCopied; }))
    return prefault();
  if (take([](const Slice& slice) { return slice.local() && slice.stage != Stage::kVerified; })) return;
  take([](const Slice& slice) { return slice.stage == Stage::kCopied; });
}

void Healer::prefault() {
  if (prefaulter_ || rate_ > 0) return;
  std::vector<memory::Span> spans;
  std::size_t bytes = 0;
  for (const Slice* slice : queue_) {
    for (const Chunk& chunk : slice->chunks) {
      if (slice->needs_copy() && chunk.span.device == memory::kHost)
        bytes += spans.emplace_back(chunk.span).size;
    }
  }
  if (bytes >= Prefaulter::kLeastBytes) prefaulter_.emplace(platform_, std::move(spans));
}

void Healer::post(const PendingRead& pending) {
  Donor& donor = *pending.donor;
  memory::Read read{.id = ++serial_,
                    .owner = donor.peer.address,
                    .slot = kSnapshotSlot,
                    .version = slot_version(aimed_at_->first),
                    .key = kSnapshotKey,
                    .timeout = timeout_,
                    .generation = aimed_at_->first};
  if (pending.kind == PendingRead::Kind::kHeader) {
    read.into = {reinterpret_cast<std::byte*>(&donor.header), sizeof donor.header};
  } else if (pending.kind == PendingRead::Kind::kSnapshot) {
    snapshot_.resize(std::min(donor.header.size, kMaxSnapshot));
    read.offset = sizeof donor.header;
    read.into = {reinterpret_cast<std::byte*>(snapshot_.data()), snapshot_.size()};
  } else if (pending.kind == PendingRead::Kind::kVersion) {
    read.kind = ReadKind::kVersion;
    read.slot = kLocalStateSlot;
    read.version = slot_version(0);
  } else {
    read.kind = pending.kind == PendingRead::Kind::kCopy ? ReadKind::kCopy : ReadKind::kChecksum;
    read.slot = pending.slice->local() ? kLocalStateSlot : kStateSlot;
    if (pending.slice->local()) read.version = local_version_;
    read.key = pending.chunk->key;
    read.offset = pending.chunk->offset;
    read.into = pending.chunk->span;
    ++pending.slice->reads_left;
  }
  if (pending.kind == PendingRead::Kind::kCopy) {
    if (read.into.device == memory::kHost) populate(read.into.data, read.into.size);
    donor.bytes += read.into.size;
  }
  ++donor.reads;
  pending_reads_.emplace(read.id, pending);
  reader_->post(std::move(read));
}

Healer::Donor* Healer::least_busy() {
  const bool local = !queue_.empty() && queue_.front()->local();
  Donor* best = nullptr;
  for (std::size_t turn = 0; turn < donors_.size(); ++turn) {
    Donor& donor = donors_[(serial_ + turn) % donors_.size()];
    const bool allowed = !local || local_donor_.empty() || donor.peer.address == local_donor_;
    if (donor.offers && allowed && (!best || donor.reads < best->reads)) best = &donor;
  }
  return best;
}

// This and the next return when to call them again, if nothing happens before.
Time Healer::post_header_reads(Time now) {
  Time next = Time::max();
  for (Donor& donor : donors_) {
    if (donor.offers || donor.reads > 0) continue;
    if (now >= donor.next_header_read) {
      post({PendingRead::Kind::kHeader, &donor});
    } else {
      next = std::min(next, donor.next_header_read);
    }
  }
  return next;
}

Time Healer::post_slices(Time now) {
  if (queue_.empty() &&
      std::ranges::none_of(pending_reads_, [](const auto& entry) { return entry.second.slice; }))
    fill_queue();
  for (Donor* donor = nullptr; !queue_.empty() && !awaiting_ && (donor = least_busy()); queue_.pop_front()) {
    Slice& slice = *queue_.front();
    if (slice.local() && !local_version_) {
      local_donor_ = donor->peer.address;
      awaiting_ = true;
      post({PendingRead::Kind::kVersion, donor});
      break;
    }
    if (const Time all = *first_offer_ + kGatherDonors;
        now < all && !std::ranges::all_of(donors_, &Donor::offers))
      return all;
    if (donor->reads >= kReadsInFlight || donor->bytes >= window_bytes_ * (donor->near ? kNearFactor : 1))
      break;
    if (slice.needs_copy()) {
      if (now < next_copy_.value_or(now)) return *next_copy_;
      next_copy_ = std::max(next_copy_.value_or(now), now - kBurst) + time_at_rate(slice.bytes);
    }
    if (!gaining_since_) gaining_since_ = now;
    slice.reads_left = 0;
    slice.failed = false;
    for (Chunk& chunk : slice.chunks) {
      if (slice.needs_copy()) post({PendingRead::Kind::kCopy, donor, &slice, &chunk});
      if (slice.needs_check()) post({PendingRead::Kind::kChecksum, donor, &slice, &chunk});
    }
  }
  return Time::max();
}

std::optional<std::string> Healer::read_snapshot(const Source& source, Time deadline) {
  aim(source);
  const bool had_it = has_snapshot(source.state_version);
  deadline = std::min(deadline, post_header_reads(platform_.now()));
  if (Donor* donor = least_busy(); donor && !had_it && !std::exchange(awaiting_, true))
    post({PendingRead::Kind::kSnapshot, donor});
  poll(deadline);
  if (had_it || !has_snapshot(source.state_version)) return {};
  return std::move(snapshot_);
}

void Healer::read_state(const Source& source, Time deadline) {
  // The snapshot says which tensors the state has. Without it, slices could be read under the wrong keys.
  VICEROY_CHECK(has_snapshot(source.state_version));
  aim(source);
  const Time now = platform_.now();
  poll(std::min({deadline, post_header_reads(now), post_slices(now)}));
}

void Healer::poll(Time deadline) {
  std::vector<Slice*> ended;
  bool usable = true;
  for (const memory::Completion& completion : reader_->poll(deadline)) {
    const PendingRead pending = pending_reads_.extract(completion.id).mapped();
    usable &= complete(pending, completion);
    if (pending.slice && --pending.slice->reads_left == 0) ended.push_back(pending.slice);
  }
  settle(ended);
  if (usable) return;
  ++interruptions_;
  pause();
}

bool Healer::complete(const PendingRead& pending, const memory::Completion& completion) {
  Donor& donor = *pending.donor;
  --donor.reads;
  if (pending.kind == PendingRead::Kind::kCopy) donor.bytes -= pending.chunk->span.size;
  if (pending.kind == PendingRead::Kind::kSnapshot || pending.kind == PendingRead::Kind::kVersion)
    awaiting_ = false;
  const bool ok = completion.status == Status::kOk &&
                  (pending.kind != PendingRead::Kind::kSnapshot ||
                   memory::checksum(snapshot_.data(), snapshot_.size()) == donor.header.checksum);
  if (!ok) {
    const bool stale = completion.status == Status::kStale;
    if (pending.slice) pending.slice->failed = true;
    if (stale && pending.slice && pending.slice->local()) return false;
    if (completion.status == Status::kFailed) unreachable_.insert(donor.peer.replica);
    donor.offers = false;
    // A donor that has gone past this version never offers it again. The healer is about to hear of that
    // commit.
    donor.next_header_read = stale ? Time::max() : platform_.now() + kRetryAfter;
    return true;
  }
  switch (pending.kind) {
    case PendingRead::Kind::kHeader:
      donor.offers = true;
      if (!first_offer_) first_offer_ = platform_.now();
      return true;
    case PendingRead::Kind::kVersion:
      local_version_ = completion.value;
      return true;
    case PendingRead::Kind::kChecksum:
      pending.chunk->expected = completion.value;
      break;
    case PendingRead::Kind::kSnapshot:
      snapshot_version_ = aimed_at_->first;
      donors_digest_ = donor.header.digest;
      bytes_read_ += snapshot_.size();
      donors_used_.insert(donor.peer.replica);
      break;
    case PendingRead::Kind::kCopy:
      donor.near |= completion.path == memory::Path::kGpuIpc;
      bytes_read_ += pending.chunk->span.size;
      donors_used_.insert(donor.peer.replica);
      break;
  }
  ++reads_done_;
  return true;
}

// All the reads of these slices have ended.
void Healer::settle(const std::vector<Slice*>& slices) {
  std::vector<memory::Span> spans;
  for (const Slice* slice : slices) {
    for (const Chunk& chunk : slice->chunks) {
      if (!slice->failed && slice->needs_check()) spans.push_back(chunk.span);
    }
  }
  const auto sums = processors_.checksums(spans);
  auto sum = sums.begin();
  for (Slice* slice : slices) {
    if (slice->failed) {
      queue_.push_front(slice);
      continue;
    }
    bool differs = false;
    for (const Chunk& chunk : slice->chunks) differs |= slice->needs_check() && chunk.expected != *sum++;
    if (slice->needs_copy()) slice->copied_at = aimed_at_->first;
    const Time now = platform_.now();
    const Duration took = now - *std::exchange(gaining_since_, now);
    if (differs) {
      if (slice->copied_at == aimed_at_->first && ++slice->mismatches > kMostMismatches) {
        mismatch_ = true;
        slice->mismatches = 0;
      }
      if (slice->sample) {
        for (Slice& other : std::ranges::equal_range(slices_, slice->piece, {}, &Slice::piece))
          set_stage(other, Stage::kMissing);
        continue;
      }
      set_stage(*slice, Stage::kMissing);
      queue_.push_back(slice);
      continue;
    }
    if (slice->stage < Stage::kCopied) {
      slice->took = std::max(took, time_at_rate(slice->needs_copy() ? slice->bytes : 0));
      time_gained_ += slice->took;
    }
    if (slice->needs_check()) slice->mismatches = 0;
    set_stage(*slice, slice->needs_check() ? Stage::kVerified : Stage::kCopied);
  }
}

}  // namespace viceroy::ft
