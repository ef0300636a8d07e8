// What the two sides of the verbs paths agree on.
//
// A reader and an owner meet over TCP, which admits the reader, tells each of the other's end, and carries
// what a card cannot do: waiting for a version, a checksum, a withdrawal. Their cards are paired by position,
// and each pair is a rail with one reliable connection. Bytes and versions are then read with no help from
// the owner.
#pragma once

#include "memory/route.h"
#include "memory/tcp/rdma_control.h"
#include "verbs/registration.h"

namespace viceroy::memory::rdma {

using tcp::ConnectionInfo;
using tcp::Location;

// Bounce buffers that cards can reach, and that are pinned for GPUs unless the device is the host.
class CardBounceBuffers {
 public:
  CardBounceBuffers(int device, unsigned rights);
  CardBounceBuffers(const CardBounceBuffers&) = delete;
  std::byte* operator[](std::size_t bounce_buffer) const {
    return memory_.get() + bounce_buffer * kBounceBufferBytes;
  }
  verbs::Registration& registration() { return registration_; }

 private:
  std::shared_ptr<std::byte> memory_;
  verbs::Registration registration_;
};

// The owner's side, for one reader. Both arguments must outlive it.
std::unique_ptr<tcp::RdmaService> make_service(Registry& registry, const Options& options);

class CardRoute : public Route {
 public:
  // Why operations for that listener should take TCP at present; empty if they need not. During an outage,
  // this call also tries the cards again in the background, after pauses that grow.
  virtual std::string outage(const std::string& listener, const Operation& operation) = 0;
};

// `give_up` is handed each operation that verbs cannot carry, and the reason.
std::unique_ptr<CardRoute> make_route(const Options& options,
                                      std::function<void(Operation, const std::string&)> give_up);

}  // namespace viceroy::memory::rdma
