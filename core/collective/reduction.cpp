// What both kinds of all-reduce share: the choice between them, and the reads from peers.
#include "collective/reduction.h"

#include <algorithm>
#include <utility>

namespace viceroy::ft {
namespace {

using Status = memory::Completion::Status;

constexpr int kTries = 3;

}  // namespace

Reducer::Reduction::Reduction(Reducer& reducer, const Plan& plan, const std::optional<Prefix>& prefix)
    : reducer_(reducer),
      plan_(plan),
      prefix_(prefix),
      peers_(plan.view->peers),
      dtype_(prefix ? prefix->dtype : reducer.buckets_.dtype),
      self_(std::ranges::find(peers_, reducer.self_, &Peer::replica) - peers_.begin()),
      chunks_(reducer.chunks_of(plan, prefix)) {
  for (std::size_t chunk = 0; chunk < chunks_.size(); ++chunk) {
    if (chunk == 0 || chunks_[chunk].bucket != chunks_[chunk - 1].bucket) bucket_starts_.push_back(chunk);
  }
  bucket_starts_.push_back(chunks_.size());
  if (!prefix && !reducer.buckets_.solo && !follows()) gradient_ = reducer.gradient_in(reducer.result_, plan);
}

std::optional<Reducer::Outcome> Reducer::Reduction::run() {
  const bool done = reduce();
  reducer_.reader_->cancel();
  if (!done) return failure_;
  if (gradient_.data && !sketch_) sketch_ = reducer_.processor_->sketch(dtype_, gradient_);
  if (route_.backend) route_.paths = reducer_.route().paths;
  if (!follows() && peers_.size() > 1) reducer_.route_ = route_;
  return Outcome{.attempt = plan_.attempt, .sketch = sketch_};
}

bool Reducer::Reduction::reduce() {
  if (reducer_.buckets_.solo) {
    VICEROY_CHECK(peers_.size() == 1 && self_ == 0);
    const auto released = [&](const Chunk& chunk) -> bool { return reducer_.released_[chunk.bucket]; };
    return wait_until([&] { return std::ranges::all_of(chunks_, released); });
  }
  CollectiveBackend* const backend = reducer_.buckets_.backend.get();
  if (backend) backend->enter_epoch(plan_.view->epoch);
  if (follows() || peers_.size() == 1) return reduce_chunks();
  announce();
  if (!backend || dtype_ == memory::Dtype::kBlock8) return reduce_chunks();
  if (!wait_until([&] { return pending_reads_.empty(); })) return false;
  std::vector<BackendStatus> statuses;
  statuses.reserve(announcements_.size());
  for (const Announcement& each : announcements_) statuses.push_back(each.backend);
  route_.backend = backend->agree(statuses, self_, plan_.view->epoch, plan_.attempt);
  return route_.backend ? reduce_through_backend() : reduce_chunks();
}

// A member with no backend announces that too, since the others would otherwise wait for its answer.
void Reducer::Reduction::announce() {
  const auto& backend = reducer_.buckets_.backend;
  announcements_.resize(peers_.size());
  Announcement& own = announcements_[self_];
  if (prefix_) prefix_->call.copy(own.call.data(), own.call.size() - 1);
  if (backend) own.backend = backend->status(prefix_ ? 0 : plan_.round);
  reducer_.announce(plan_.attempt, own);
  if (!prefix_ && !backend) return;
  const std::size_t index = announcement_index(plan_.attempt);
  for (std::size_t peer = 0; peer < peers_.size(); ++peer) {
    if (peer == self_) continue;
    post(PendingRead::Kind::kAnnouncement, peer,
         {.slot = static_cast<memory::Slot>(kFirstAnnouncementSlot + index),
          .key = kAnnouncementsKey,
          .offset = index * sizeof(Announcement),
          .into = {reinterpret_cast<std::byte*>(&announcements_[peer]), sizeof(Announcement)}});
  }
}

bool Reducer::Reduction::replaced() const {
  return !reducer_.plan_ || reducer_.plan_->attempt != plan_.attempt;
}

// Tells readers of the last result that it is about to be overwritten.
void Reducer::Reduction::take_result() {
  if (std::exchange(result_taken_, true)) return;
  const memory::Version changing = slot_version(plan_.attempt) - 1;
  reducer_.transport_.publish(kFirstResultSlot, reducer_.result_slots_, changing);
  // A round that reduces another fragment does not overwrite the committed one, so followers may go on
  // reading that.
  const bool elsewhere = reducer_.buckets_.fragments.size() > 1 && !plan_.final && !follows() &&
                         plan_.round == reducer_.committed_round_ + 1;
  if (!prefix_ && !elsewhere) reducer_.transport_.publish(kCommittedSlot, 1, changing);
  reducer_.result_epoch_ = plan_.view->epoch;
}

void Reducer::Reduction::post(PendingRead::Kind kind, std::size_t peer, memory::Read read,
                              std::size_t index) {
  read.id = ++serial_;
  read.owner = peers_[peer].address;
  read.version = slot_version(plan_.attempt);
  read.timeout = plan_.timeout;
  read.generation = plan_.view->epoch;
  pending_reads_.emplace(read.id, PendingRead{kind, read, peer, index});
  unposted_.push_back(std::move(read));
}

void Reducer::Reduction::post_to_others(PendingRead::Kind kind, const memory::Read& read, std::size_t index) {
  for (std::size_t peer = 0; peer < peers_.size(); ++peer) {
    if (peer != self_) post(kind, peer, read, index);
  }
}

// Posting a read may block, so `post` only queues it. This sends them, without the reducer's lock.
void Reducer::Reduction::exchange(bool wait) {
  for (memory::Read& read : std::exchange(unposted_, {})) reducer_.reader_->post(std::move(read));
  if (!wait) return;
  for (const memory::Completion& completion : reducer_.reader_->poll(deadline_)) complete(completion);
}

bool Reducer::Reduction::wait_until(const std::function<bool()>& done) {
  while (!failure_) {
    if (const std::lock_guard lock(reducer_.mutex_); replaced() || done()) return !replaced();
    exchange(true);
  }
  return false;
}

void Reducer::Reduction::complete(const memory::Completion& completion) {
  using Kind = PendingRead::Kind;
  PendingRead& pending = pending_reads_.at(completion.id);
  const ReplicaId peer = peers_[pending.peer].replica;
  // Only a timeout shows a broken path. A peer that has finished may close its transport.
  if (pending.kind == Kind::kWatch && !completion.timed_out) return;
  if (completion.status == Status::kFailed && !completion.timed_out && pending.tries++ < kTries)
    return unposted_.push_back(pending.read);
  const bool moved_on = pending.kind == Kind::kRelease && completion.value != pending.read.version;
  if (completion.status != Status::kOk || moved_on) {
    const Status status = completion.status == Status::kOk ? Status::kStale : completion.status;
    if (!failure_) failure_ = Outcome{plan_.attempt, status, peer};
    return;
  }
  if (pending.kind == Kind::kPart || pending.kind == Kind::kChunk)
    route_.paths |= 1U << static_cast<unsigned>(completion.path);
  reducer_.round_trip_ = std::max(reducer_.round_trip_, completion.round_trip);

  if (pending.kind == Kind::kAnnouncement) {
    auto& theirs = announcements_[pending.peer].call;
    theirs.back() = '\0';
    // This replaces any other failure, since it is the one that the user can act on.
    if (theirs != announcements_[self_].call)
      failure_ = {
          .attempt = plan_.attempt, .status = Status::kStale, .peer = peer, .peers_call = theirs.data()};
  } else if (pending.kind == Kind::kFirstChunk) {
    take_result();
  } else if (pending.kind == Kind::kChunk) {
    --gathering_;
    chunk_done(pending.index);
  } else if (pending.kind == Kind::kRelease) {
    --missing_releases_[pending.index];
  } else if (pending.kind == Kind::kPart && --scratch_slots_[pending.index].missing == 0) {
    full_.push_back(pending.index);
  }
  ++reducer_.progress_;
  pending_reads_.erase(completion.id);
}

}  // namespace viceroy::ft
