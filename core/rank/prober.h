// Tests the paths to a rank's peers, with a read that is larger than any packet.
#pragma once

#include "memory/transport.h"
#include "protocol/events.h"

namespace viceroy::ft {

class Prober {
 public:
  // Also lets the peers probe this rank.
  explicit Prober(memory::Transport& transport);

  // It replaces any earlier one, and makes connections of its own.
  void start(Probe probe, Duration timeout);
  bool busy() const { return reader_ != nullptr; }
  // Never waits. Yields the outcome once.
  std::optional<Probed> poll();
  void stop() { reader_.reset(); }

 private:
  memory::Transport& transport_;
  std::vector<std::byte> room_;  // All reads share it, since nobody looks at their bytes.
  std::vector<Peer> peers_;
  std::size_t left_ = 0;
  Probed outcome_;
  std::unique_ptr<memory::Reader> reader_;
};

}  // namespace viceroy::ft
