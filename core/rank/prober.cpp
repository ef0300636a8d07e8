#include "rank/prober.h"

#include <cstring>

#include "protocol/memory_layout.h"

namespace viceroy::ft {

Prober::Prober(memory::Transport& transport)
    : transport_(transport), room_(std::min<std::size_t>(transport.best_read_bytes(), 64 << 10)) {
  transport.allocate(kProbeKey, room_.size(), memory::kHost);
  transport.publish(kProbeSlot, 1, slot_version(0));
}

void Prober::start(Probe probe, Duration timeout) {
  reader_ = transport_.reader();
  peers_ = std::move(probe.peers);
  left_ = peers_.size();
  outcome_ = {probe.serial};
  for (std::size_t index = 0; index < peers_.size(); ++index) {
    reader_->post({.id = index,
                   .owner = peers_[index].address,
                   .slot = kProbeSlot,
                   .version = slot_version(0),
                   .key = kProbeKey,
                   .into = {room_.data(), room_.size()},
                   .timeout = timeout});
  }
}

std::optional<Probed> Prober::poll() {
  if (!reader_) return {};
  for (const memory::Completion& completion : reader_->poll({})) {
    --left_;
    if (completion.status != memory::Completion::Status::kFailed) continue;
    const std::size_t known =
        completion.cause.starts_with(memory::kOutOfReach) ? std::strlen(memory::kOutOfReach) : 0;
    outcome_.failures.push_back({peers_[completion.id].replica, completion.cause.substr(known)});
  }
  if (left_ > 0) return {};
  stop();
  return std::move(outcome_);
}

}  // namespace viceroy::ft
