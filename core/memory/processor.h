// Work on local memory, the same on the host and on a GPU.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "memory/sketch.h"
#include "memory/span.h"

namespace viceroy::memory {

enum class Dtype : std::uint8_t { kFloat32, kBfloat16, kInt64, kBlock8 };

// An element of kBlock8, which stands for values[i] * scale. A sum's scale is its largest magnitude over 127,
// and its values are total / scale, to nearest with ties to even. If any total is not finite, the scale is
// NaN and the values are zero.
struct Block8 {
  std::int8_t values[252];
  float scale;
};

constexpr std::size_t size_of(Dtype dtype) {
  constexpr std::size_t kSizes[] = {4, 2, 8, sizeof(Block8)};
  return kSizes[static_cast<std::size_t>(dtype)];
}

// Writes first + parts[0] + parts[1] + ... to `out`. Adds in that order, in fp32, and rounds once.
// Integers wrap around instead.
struct Sum {
  Dtype dtype;
  std::size_t size;  // In bytes, like `stride`.
  const std::byte* first;
  const std::byte* parts;
  std::size_t stride;
  std::size_t count;
  std::byte* out;
  bool bypass_cache = false;  // For the output.
};

// Operations run in order, and are certain to be done only after `wait`. For one thread at a time, except
// that any thread may call `after` and `drain`.
class Processor {
 public:
  virtual ~Processor() = default;

  // Loads them now. Otherwise the first sum or checksum does, and may wait for all that runs on the device.
  virtual void load_kernels() {}
  // Private memory that lives as long as the processor.
  virtual Span scratch(std::size_t size) = 0;
  // The same, but on the host, and pinned if that lets `copy` run in the background.
  virtual Span staging(std::size_t size) { return scratch(size); }
  // One side may be host memory.
  virtual void copy(std::byte* to, const std::byte* from, std::size_t size) = 0;
  virtual void copy_past_cache(std::byte* to, const std::byte* from, std::size_t size) {
    copy(to, from, size);
  }
  virtual void sum(const Sum& sum) = 0;
  virtual void wait() = 0;

  // Waits, too. A checksum depends on the position of every bit, and any change within one word alters it.
  // It guards against faults, not forgery.
  virtual std::vector<std::uint64_t> checksums(std::span<const Span> spans) = 0;
  // Waits, too. The sketch of kBlock8 has only a checksum that means anything.
  virtual Sketch sketch(Dtype dtype, Span span) = 0;

  // Calls `function` once the user's `stream` has done its present work; on the host, at once.
  virtual void after(void* stream, std::function<void()> function) = 0;
  // Waits for those calls.
  virtual void drain() = 0;
};

std::unique_ptr<Processor> make_host_processor();
std::unique_ptr<Processor> make_gpu_processor(int device);
inline std::unique_ptr<Processor> make_processor(int device) {
  auto processor = device == kHost ? make_host_processor() : make_gpu_processor(device);
  processor->load_kernels();
  return processor;
}
const char* kernel_source();

// A processor for each device, made when it is first needed. One that only copies needs no compiler.
class Processors {
 public:
  Processor& operator[](int device);
  void wait();
  // The spans may be on any devices.
  std::vector<std::uint64_t> checksums(std::span<const Span> spans);

 private:
  std::vector<std::unique_ptr<Processor>> processors_;  // The host's comes first.
};

std::uint64_t checksum(const void* data, std::size_t size);
// What those bytes add to the sketch of `whole`, which is on the host.
Sketch sketch_part(Dtype dtype, Span whole, std::size_t offset, std::size_t size);

}  // namespace viceroy::memory
