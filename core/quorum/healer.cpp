#include "quorum/healer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <stdexcept>

#include "quorum/registry.h"

namespace viceroy::quorum {
namespace {

using namespace std::chrono_literals;
using Clock = memory::Clock;
using Status = memory::Completion::Status;
using ReadKind = memory::Read::Kind;

constexpr std::size_t kReadsPerDonor = 32;
// A copy between GPUs takes less time than the wait for it, which on a shared card is a time slice.
constexpr std::size_t kReadsPerNearDonor = 256;
constexpr std::size_t kHugePage = 2 << 20;
constexpr int kMostMismatches = 8;
constexpr auto kRetryAfter = 10ms;
constexpr auto kBurst = 20ms;  // Of a limited rate.
// How long to wait for more donors after the first, so that it does not get all the work.
constexpr auto kGatherDonors = 15ms;

std::size_t chunk_bytes(int device) { return device == memory::kHost ? 1 << 20 : 16 << 20; }

constexpr int kPopulate = 23;  // MADV_POPULATE_WRITE, which older kernels refuse and older headers lack.

// A new process's tensors have no pages yet, and faulting them in one by one costs three times the copy.
void advise(const memory::Span& span, int advice) {
  static const auto page = static_cast<std::size_t>(::getpagesize());
  void* start = span.data;
  std::size_t size = span.size;
  if (span.device == memory::kHost && std::align(page, page, start, size))
    ::madvise(start, size / page * page, advice);
}

}  // namespace

Healer::Healer(memory::Transport& transport, const std::vector<Piece>& pieces,
               std::optional<std::uint64_t> held, double rate)
    : rate_(rate), snapshot_round_(held), reader_(transport.reader()) {
  memory::Key key = kFirstStateKey;
  for (const Piece& piece : pieces) {
    Part part{.local = piece.local, .stage = held ? Stage::kVerified : Stage::kMissing};
    for (const memory::Span& tensor : piece.tensors) {
      if (!held && tensor.size >= kHugePage) advise(tensor, MADV_HUGEPAGE);
      const std::size_t most = chunk_bytes(tensor.device);
      for (std::size_t offset = 0; offset < tensor.size; offset += most) {
        part.chunks.push_back({key, offset, tensor.part(offset, std::min(most, tensor.size - offset))});
      }
      ++key;
    }
    if (!part.chunks.empty()) parts_.push_back(std::move(part));
  }
  if (!held) unverified_ = parts_.size();
}

void Healer::pause() {
  reader_->cancel();
  flights_.clear();
  aimed_ = false;
}

void Healer::fall_back_to(Stage stage) {
  pause();
  for (Part& part : parts_) {
    part.stage = std::min(part.stage, stage);
    part.mismatches = 0;
  }
  unverified_ = parts_.size();
  chunks_held_ = 0;
  snapshot_round_.reset();
}

void Healer::aim(std::uint64_t round, const View& view, ReplicaId self) {
  pause();
  aimed_ = true;
  round_ = round;
  epoch_ = view.epoch;
  local_stamp_ = 0;
  awaiting_ = false;
  first_offer_.reset();
  donors_.clear();
  for (const Peer& peer : view.peers) {
    if (peer.replica != self) donors_.push_back({peer});
  }
  const auto unfinished_local = [](const Part& part) { return part.local && part.stage != Stage::kVerified; };
  local_phase_ = std::ranges::any_of(parts_, unfinished_local);
  const bool donor_gone =
      local_phase_ && std::ranges::find(view.peers, local_donor_, &Peer::address) == view.peers.end();
  if (donor_gone) local_donor_.clear();
  tasks_.clear();
  for (Part& part : parts_) {
    if (part.local && donor_gone && part.stage == Stage::kVerified) {
      ++unverified_;
      chunks_held_ -= part.chunks.size();
      part.stage = Stage::kMissing;
    }
    // Nobody replays the updates to local pieces, so a copy can be checked only against the same stamp.
    if (unfinished_local(part)) part.stage = Stage::kMissing;
    if (part.local == local_phase_ && part.stage != Stage::kVerified) enqueue(part);
  }
}

// Checks go first: they are cheap, and turn what was copied into progress.
void Healer::enqueue(Part& part) {
  part.left = part.chunks.size();
  part.differs = false;
  for (const Chunk& chunk : part.chunks) {
    if (part.stage == Stage::kMissing) {
      tasks_.push_back({Task::Kind::kCopy, &part, &chunk});
    } else {
      tasks_.push_front({Task::Kind::kVerify, &part, &chunk});
    }
  }
}

void Healer::post(Donor& donor, Task task) {
  memory::Read read{.id = ++serial_,
                    .owner = donor.peer.address,
                    .slot = kSnapshotSlot,
                    .stamp = stamp_of(round_),
                    .key = kSnapshotKey};
  if (task.kind == Task::Kind::kGreet) {
    read.into = {reinterpret_cast<std::byte*>(&donor.header), sizeof donor.header};
  } else if (task.kind == Task::Kind::kSnapshot) {
    snapshot_.resize(std::min(donor.header.size, kMaxSnapshot));
    read.offset = sizeof donor.header;
    read.into = {reinterpret_cast<std::byte*>(snapshot_.data()), snapshot_.size()};
  } else if (task.kind == Task::Kind::kStamp) {
    read.kind = ReadKind::kStamp;
    read.slot = kLocalStateSlot;
    read.stamp = stamp_of(0);
  } else {
    read.kind = task.kind == Task::Kind::kCopy ? ReadKind::kCopy : ReadKind::kChecksum;
    read.slot = local_phase_ ? kLocalStateSlot : kStateSlot;
    if (local_phase_) read.stamp = local_stamp_;
    read.key = task.chunk->key;
    read.offset = task.chunk->offset;
    read.into = task.chunk->span;
    if (task.kind == Task::Kind::kCopy) advise(read.into, kPopulate);
  }
  ++donor.in_flight;
  flights_.emplace(read.id, Flight{task, &donor});
  reader_->post(std::move(read));
}

Healer::Donor* Healer::least_busy() {
  Donor* best = nullptr;
  for (std::size_t turn = 0; turn < donors_.size(); ++turn) {
    Donor& donor = donors_[(serial_ + turn) % donors_.size()];
    const bool allowed = !local_phase_ || local_donor_.empty() || donor.peer.address == local_donor_;
    if (donor.offers && allowed && (!best || donor.in_flight < best->in_flight)) best = &donor;
  }
  return best;
}

void Healer::post_reads(Clock::time_point now) {
  for (Donor& donor : donors_) {
    if (!donor.offers && donor.in_flight == 0 && now >= donor.next_greeting)
      post(donor, {Task::Kind::kGreet});
  }
  Donor* donor = least_busy();
  if (!donor || awaiting_) return;
  // The snapshot comes first. It holds the learning rate, without which no update can be replayed.
  if (snapshot_round_ != round_ || (local_phase_ && !local_stamp_)) {
    if (local_phase_) local_donor_ = donor->peer.address;
    awaiting_ = true;
    return post(*donor, {snapshot_round_ != round_ ? Task::Kind::kSnapshot : Task::Kind::kStamp});
  }
  if (!local_phase_ && now < *first_offer_ + kGatherDonors && !std::ranges::all_of(donors_, &Donor::offers))
    return;
  for (; !tasks_.empty(); donor = least_busy(), tasks_.pop_front()) {
    if (donor->in_flight >= (donor->near ? kReadsPerNearDonor : kReadsPerDonor)) return;
    if (const Task& task = tasks_.front(); rate_ > 0 && task.kind == Task::Kind::kCopy) {
      if (now < next_copy_) return;
      const std::chrono::duration<double> cost(static_cast<double>(task.chunk->span.size) / rate_);
      next_copy_ = std::max(next_copy_, now - kBurst) + std::chrono::duration_cast<Clock::duration>(cost);
    }
    post(*donor, tasks_.front());
  }
}

std::optional<std::string> Healer::advance(std::uint64_t round, const View& view, ReplicaId self,
                                           Clock::time_point deadline) {
  if (!aimed_ || round != round_ || view.epoch != epoch_) aim(round, view, self);
  const auto now = Clock::now();
  post_reads(now);
  if (first_offer_ && now < *first_offer_ + kGatherDonors)
    deadline = std::min(deadline, *first_offer_ + kGatherDonors);
  if (now < next_copy_) deadline = std::min(deadline, next_copy_);
  for (const Donor& donor : donors_) {
    if (!donor.offers && donor.in_flight == 0) deadline = std::min(deadline, donor.next_greeting);
  }

  const bool had_snapshot = snapshot_round_ == round;
  std::vector<memory::Span> to_check;
  std::vector<std::pair<Part*, std::uint64_t>> expected;
  bool usable = true;
  for (const memory::Completion& completion : reader_->poll(deadline)) {
    const Flight flight = flights_.extract(completion.id).mapped();
    usable &= complete(flight, completion);
    if (completion.status == Status::kOk && flight.task.kind == Task::Kind::kVerify) {
      to_check.push_back(flight.task.chunk->span);
      expected.emplace_back(flight.task.part, completion.value);
    }
  }
  const auto sums = processors_.checksums(to_check);
  for (std::size_t index = 0; index < sums.size(); ++index) {
    const auto [part, sum] = expected[index];
    part->differs |= sum != sums[index];
    finish_chunk(*part);
  }
  if (!usable ||
      (local_phase_ && local_stamp_ && tasks_.empty() &&
       std::ranges::none_of(parts_, [](const Part& part) { return part.local && part.left > 0; }))) {
    pause();
  }
  if (!had_snapshot && snapshot_round_ == round) return std::move(snapshot_);
  return {};
}

bool Healer::complete(const Flight& flight, const memory::Completion& completion) {
  const auto& [task, donor] = flight;
  --donor->in_flight;
  bool ok = completion.status == Status::kOk;
  if (task.kind == Task::Kind::kSnapshot || task.kind == Task::Kind::kStamp) awaiting_ = false;
  if (ok && task.kind == Task::Kind::kSnapshot) {
    ok = memory::checksum(snapshot_.data(), snapshot_.size()) == donor->header.checksum;
  }
  if (!ok) {
    const bool stale = completion.status == Status::kStale;
    if (task.part) tasks_.push_front(task);
    donor->offers = false;
    // A donor that is past this round stays so. The commit that it applied is on its way here.
    donor->next_greeting = stale ? Clock::time_point::max() : Clock::now() + kRetryAfter;
    return !(stale && local_phase_ && task.part);
  }
  switch (task.kind) {
    case Task::Kind::kGreet:
      donor->offers = true;
      if (!first_offer_) first_offer_ = Clock::now();
      break;
    case Task::Kind::kSnapshot:
      snapshot_round_ = round_;
      bytes_ += snapshot_.size();
      donors_used_.insert(donor->peer.replica);
      break;
    case Task::Kind::kStamp:
      local_stamp_ = completion.value;
      break;
    case Task::Kind::kCopy:
      donor->near = completion.path == memory::Path::kGpuIpc;
      bytes_ += task.chunk->span.size;
      donors_used_.insert(donor->peer.replica);
      finish_chunk(*task.part);
      break;
    case Task::Kind::kVerify:
      break;
  }
  return true;
}

void Healer::finish_chunk(Part& part) {
  if (--part.left > 0) return;
  if (part.stage == Stage::kCopied && !part.differs) {
    part.stage = Stage::kVerified;
    --unverified_;
    chunks_held_ += part.chunks.size();
    progress_ = std::max(progress_.load(), chunks_held_);
    return;
  }
  if (part.differs && ++part.mismatches > kMostMismatches) {
    throw std::runtime_error("healing failed: a copied tensor never matched the donors' digests");
  }
  part.stage = part.differs ? Stage::kMissing : Stage::kCopied;
  enqueue(part);
}

}  // namespace viceroy::quorum
