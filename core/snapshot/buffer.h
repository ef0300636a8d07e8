// Host memory that outlives the process which fills it.
#pragma once

#include <memory>

#include "base/fd.h"
#include "memory/span.h"

namespace viceroy::snapshot {

// It is made of blocks, each of which is allocated, and pinned for a GPU, before its first use. For one
// thread at a time.
class Buffer {
 public:
  virtual ~Buffer() = default;
  // Once it has any, their address never changes.
  virtual memory::Span bytes() const = 0;
  // Grows it to at least that size, and prepares its blocks in the background.
  virtual void reserve(std::size_t size) = 0;
  // The same, but at a pace that training does not notice, until `reserve` is called.
  virtual void reserve_slowly(std::size_t size) { reserve(size); }
  // Whether so little is left to prepare that a copy need not wait for long.
  virtual bool ready() const = 0;
  // Prepares the block that holds the offset, and returns it from there on. A GPU's copy must stay within it.
  virtual memory::Span block_from(std::size_t offset) = 0;
};

// On a memory file, which another process holds too. Throws std::system_error.
std::unique_ptr<Buffer> map_buffer(Fd file, int device);

}  // namespace viceroy::snapshot
