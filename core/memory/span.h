#pragma once

#include <cstddef>

namespace viceroy::memory {

inline constexpr int kHost = -1;

// Bytes of this process, on the host or on the GPU with the given ordinal.
struct Span {
  std::byte* data = nullptr;
  std::size_t size = 0;
  int device = kHost;

  Span part(std::size_t offset, std::size_t length) const { return {data + offset, length, device}; }
  bool operator==(const Span&) const = default;
};

}  // namespace viceroy::memory
