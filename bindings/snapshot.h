// What the bindings of Member and of snapshots share.
#pragma once

#include "seat.h"
#include "snapshot/part.h"

namespace viceroy::bindings {

// A rank's tensors for one snapshot. It keeps them alive.
struct SnapshotTensors {
  std::vector<Tensor> owners;
  std::vector<snapshot::Tensor> all;

  // A small tensor is not worth a message at a restore, and a GPU's collectives take no host memory.
  void add(const Tensor& tensor, bool shared, int device) {
    constexpr std::size_t kLeastShared = 64 << 10;
    const memory::Span span = span_of(owners.emplace_back(tensor));
    all.push_back({.span = span, .shared = shared && span.size >= kLeastShared && span.device == device});
  }
};

}  // namespace viceroy::bindings
