#include "rank/rank_core.h"

#include <utility>

namespace viceroy::ft {

RankCore::RankCore(ClientOptions seat, std::unique_ptr<memory::Transport> transport, const Buckets& buckets,
                   std::vector<Piece> pieces, bool quarters)
    : platform_(*seat.platform),
      self_(seat.join.replica),
      transport_(std::move(transport)),
      state_(*transport_, std::move(pieces), buckets.device, quarters),
      reducer_(
          *transport_, self_, buckets, [this](const auto& outcome) { on_reducer_done(outcome); }, platform_),
      client_(std::move(seat), *transport_) {}

void RankCore::start(std::optional<std::uint64_t> initial_digest) {
  const auto heartbeat_with_progress = [this] {
    Heartbeat heartbeat = make_heartbeat();
    heartbeat.progress += progress_ + reducer_.progress();
    return heartbeat;
  };
  client_.start(initial_digest, {[this] { react(); }, heartbeat_with_progress});
}

bool RankCore::stop(bool leave) {
  if (const Lock lock = client_.lock(); std::exchange(stopped_, true)) return false;
  client_.close(leave);
  reducer_.close();
  transport_->close();
  return true;
}

Lock RankCore::lock_if_running() {
  Lock lock = client_.lock();
  if (stopped_) throw Excluded("this rank has left the job");
  return lock;
}

void RankCore::report_progress() {
  const Lock lock = client_.lock();
  ++progress_;
}

void RankCore::on_reducer_done(const Reducer::Outcome& outcome) {
  const Lock lock = client_.lock();
  if (!outcome.error.empty()) return client_.exclude("its all-reduce failed: " + outcome.error);
  on_reduced(outcome);
}

}  // namespace viceroy::ft
