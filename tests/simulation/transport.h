// One-sided memory over the simulated network. It behaves as the TCP transport does: a connection's reads are
// served in order by the owner's process, and one that stays silent for a read's timeout is given up.
#pragma once

#include "memory/transport.h"
#include "network.h"

namespace viceroy::simulation {

class Fabric {
 public:
  explicit Fabric(Network& network) : network_(network) {}

  std::unique_ptr<memory::Transport> make_transport(Process& process);
  // Notices deaths, cuts and mended paths.
  void tick(Duration passed);

  std::function<bool()> fails = [] { return false; };    // Asked for each read.
  std::function<bool()> damages = [] { return false; };  // And for each read of a rank's state.
  std::map<memory::Key, std::uint64_t> bytes_copied, bytes_compared;

 private:
  struct Owner;
  struct Connection;
  class Reader;
  class Transport;

  void serve(const std::shared_ptr<Connection>& connection);
  bool passes(const Connection& connection) const;

  Network& network_;
  std::vector<std::shared_ptr<Owner>> owners_;  // An address is an index.
  std::vector<std::weak_ptr<Connection>> connections_;
};

}  // namespace viceroy::simulation
