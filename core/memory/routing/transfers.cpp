#include "memory/routing/transfers.h"

#include "gpu/device.h"
#include "memory/routing/endpoint.h"

namespace viceroy::memory {
namespace {

using Status = Completion::Status;

constexpr std::size_t kSmallBytes = 256 << 10;  // Copying this much is quicker than waking a thread.
constexpr std::size_t kPiecesPerTransfer = 256;
constexpr std::size_t kMostPieces = 1 << 14;
// Two whole pieces keep a connection busy without holding up other transfers for long.
constexpr std::size_t kWindowPieces = 2;
constexpr std::size_t kGpuAdvantage = 16;  // A GPU's pieces are this much larger, since it copies so fast.

}  // namespace

bool Transfer::wait(Clock::duration timeout) {
  std::unique_lock lock(mutex_);
  if (ended_ || timeout <= Clock::duration{}) return ended_;
  lock.unlock();
  runner_->start_here(*this);
  lock.lock();
  return changed_.wait_for(lock, timeout, [this] { return ended_; });
}

bool Transfer::on_end(std::uint64_t token, std::function<void()> function) {
  const std::lock_guard lock(mutex_);
  if (!ended_) watchers_.emplace_back(token, std::move(function));
  return !ended_;
}

void Transfer::forget(std::uint64_t token) {
  const std::lock_guard lock(mutex_);
  std::erase_if(watchers_, [&](const auto& watcher) { return watcher.first == token; });
}

void Transfer::end() {
  std::unique_lock lock(mutex_);
  ended_ = true;
  const auto watchers = std::exchange(watchers_, {});
  lock.unlock();
  changed_.notify_all();
  for (const auto& [token, function] : watchers) function();
  keep_.reset();
}

Transfers::Transfers(const Options& options, std::size_t piece_bytes)
    : piece_bytes_(piece_bytes),
      router_thread_(with_defaults(options), true,
                     {std::bind_front(&Transfers::turn, this), std::bind_front(&Transfers::fail_all, this)}) {
}

void Transfers::submit(const std::shared_ptr<Transfer>& transfer) {
  if (unfinished_ >= kMost)
    throw std::length_error(std::to_string(kMost) + " transfers are under way already");
  for (const auto& [device, stream] : transfer->streams_) {
    const gpu::KeptChoice kept;
    if (const gpu::Status status = gpu::on(device).stream_query(stream); status != gpu::kNotReady) {
      gpu::check(status, "query a stream");  // A device that has failed would never call back.
      continue;
    }
    ++transfer->busy_streams_;
    gpu::call_in_stream(device, stream, [transfer, wake = router_thread_.waker()] {
      --transfer->busy_streams_;
      wake();
    });
  }
  std::size_t bytes = 0;
  for (const Operation& operation : transfer->operations_) {
    bytes += operation.local.size;
    transfer->uses_gpu_ |= operation.local.device != kHost;
  }
  transfer->runner_ = this;
  transfer->deadline_ = Clock::now() + transfer->patience_;
  ++unfinished_;
  {
    const std::lock_guard lock(mutex_);
    inbox_.push_back(transfer);
  }
  if (bytes <= kSmallBytes && !transfer->uses_gpu_) start_here(*transfer);
  if (unfinished_ > 0) router_thread_.wake();
}

// Starts the transfer on the caller's thread. It does so only if no other transfer is under way, since the
// caller would have to do that one's work too.
void Transfers::start_here(Transfer& transfer) {
  bool started = false;
  router_thread_.try_borrow([&](Router& router) {
    {
      const std::lock_guard lock(mutex_);
      started = active_.empty() && inbox_.size() == 1 && inbox_.front().get() == &transfer;
      if (!started) return;
      active_.swap(inbox_);
    }
    std::optional<gpu::KeptChoice> kept;
    if (transfer.uses_gpu_) kept.emplace();
    advance(router);
  });
  if (started && unfinished_ > 0) router_thread_.wake();
}

Clock::time_point Transfers::turn(Router& router) {
  {
    const std::lock_guard lock(mutex_);
    active_.splice(active_.end(), inbox_);
  }
  return advance(router);
}

Clock::time_point Transfers::advance(Router& router) {
  for (const auto& transfer : active_) start_pieces(router, *transfer);
  const std::vector<Completion> completions = router.advance();
  for (const Completion& completion : completions) take(completion);

  const auto now = Clock::now();
  auto next = Clock::time_point::max();
  std::erase_if(active_, [&](const std::shared_ptr<Transfer>& transfer) {
    Transfer::Outcome& outcome = transfer->outcome_;
    const bool unfinished = transfer->pieces_ > 0 || transfer->next_ < transfer->operations_.size();
    if (unfinished && outcome.status == Status::kOk) {
      next = std::min(next, completions.empty() ? transfer->deadline_ : now);
      if (now < transfer->deadline_) return false;
      outcome = {Status::kFailed, true, 0,
                 transfer->busy_streams_ > 0 ? "the GPU stream has not done its earlier work"
                                             : "its owner does not answer"};
    }
    if (transfer->pieces_ > 0) {
      router.forget([&](std::uint64_t id) { return pieces_.at(id).transfer == transfer.get(); });
      std::erase_if(pieces_, [&](const auto& entry) {
        if (entry.second.transfer == transfer.get() && outcome.timed_out)
          outcome.operation = entry.second.operation;
        return entry.second.transfer == transfer.get();
      });
      next = now;  // Other transfers may have been waiting for room.
    }
    end(*transfer);
    return true;
  });
  return next;
}

void Transfers::start_pieces(Router& router, Transfer& transfer) {
  while (transfer.busy_streams_ == 0 && transfer.next_ < transfer.operations_.size() &&
         transfer.pieces_ < kPiecesPerTransfer && transfer.weight_ < kWindowPieces * piece_bytes_ &&
         pieces_.size() < kMostPieces) {
    const Operation& whole = transfer.operations_[transfer.next_];
    const std::size_t scale = whole.local.device == kHost ? 1 : kGpuAdvantage;
    Operation piece =
        whole.part(transfer.offset_, std::min(piece_bytes_ * scale, whole.local.size - transfer.offset_));
    const std::size_t weight = piece.local.size / scale;
    piece.id = ++serial_;
    pieces_[piece.id] = {&transfer, transfer.next_, weight};
    ++transfer.pieces_;
    transfer.weight_ += weight;
    transfer.offset_ += piece.local.size;
    if (transfer.offset_ == whole.local.size) {
      transfer.offset_ = 0;
      ++transfer.next_;
    }
    router.start(std::move(piece));
  }
}

void Transfers::take(const Completion& completion) {
  const auto [transfer, index, weight] = pieces_.extract(completion.id).mapped();
  --transfer->pieces_;
  transfer->weight_ -= weight;
  transfer->deadline_ = Clock::now() + transfer->patience_;
  Transfer::Outcome& outcome = transfer->outcome_;
  if (outcome.status != Status::kOk) return;
  if (completion.status != Status::kOk) {
    outcome = {completion.status, false, index, completion.cause};
    return;
  }
  outcome.paths |= 1U << static_cast<unsigned>(completion.path);
  if (const Operation& operation = transfer->operations_[index]; is_atomic(operation.verb)) {
    Processor& processor = processors_[operation.local.device];
    processor.copy(operation.local.data, reinterpret_cast<const std::byte*>(&completion.value),
                   sizeof completion.value);
    processor.wait();
  }
}

void Transfers::fail_all(const std::string& error) {
  pieces_.clear();
  {
    const std::lock_guard lock(mutex_);
    active_.splice(active_.end(), inbox_);
  }
  for (const auto& transfer : std::exchange(active_, {})) {
    transfer->outcome_ = {.status = Status::kFailed, .cause = error};
    end(*transfer);
  }
}

void Transfers::end(Transfer& transfer) {
  --unfinished_;
  transfer.end();
}

}  // namespace viceroy::memory
