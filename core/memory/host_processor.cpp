// Plain loops that the compiler vectorises, once for each instruction set; the loader picks among them.
#include <algorithm>
#include <bit>
#include <cstring>

#include "memory/arithmetic.h"
#include "memory/processor.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

// The thread sanitizer has not started yet when the loader makes that choice, so its builds have one version.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__) && !defined(__clang__)
#define VICEROY_VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define VICEROY_VECTORISED
#endif

namespace viceroy::memory {
namespace {

// How far ahead the loops prefetch. The hardware's own prefetcher stops at each page boundary.
constexpr std::size_t kAhead = 2048;

VICEROY_ARITHMETIC([[gnu::always_inline]] inline)

[[gnu::always_inline]] inline float widen(float value) { return value; }
[[gnu::always_inline]] inline float widen(std::uint16_t value) {
  return __builtin_bit_cast(float, static_cast<std::uint32_t>(value) << 16);
}
[[gnu::always_inline]] inline void narrow(float value, float& out) { out = value; }
[[gnu::always_inline]] inline void narrow(float value, std::uint16_t& out) {
  out = round_to_bfloat16(__builtin_bit_cast(std::uint32_t, value));
}

// A block stays in registers from its first load to its stores.
template <std::size_t kBlock, class T>
[[gnu::always_inline]] inline std::size_t sum_blocks(const Sum sum, std::size_t offset) {
  for (; offset + kBlock * sizeof(T) <= sum.size; offset += kBlock * sizeof(T)) {
    float total[kBlock];
    const T* first = reinterpret_cast<const T*>(sum.first + offset);
    __builtin_prefetch(sum.first + offset + kAhead);
    __builtin_prefetch(sum.out + offset + kAhead, 1);
    for (std::size_t i = 0; i < kBlock; ++i) total[i] = widen(first[i]);
    for (std::size_t index = 0; index < sum.count; ++index) {
      const T* part = reinterpret_cast<const T*>(sum.parts + index * sum.stride + offset);
      for (std::size_t i = 0; i < kBlock; ++i) total[i] += widen(part[i]);
    }
    T rounded[kBlock];
    for (std::size_t i = 0; i < kBlock; ++i) narrow(total[i], rounded[i]);
    __builtin_memcpy(sum.out + offset, rounded, sizeof rounded);
  }
  return offset;
}

template <class T>
[[gnu::always_inline]] inline void sum_as(const Sum& sum) {
  sum_blocks<1, T>(sum, sum_blocks<64 / sizeof(T), T>(sum, 0));
}

VICEROY_VECTORISED void sum_float32(const Sum& sum) { sum_as<float>(sum); }
VICEROY_VECTORISED void sum_bfloat16(const Sum& sum) { sum_as<std::uint16_t>(sum); }

template <std::size_t kBlock>
[[gnu::always_inline]] inline std::size_t sum_integers(const Sum sum, std::size_t offset) {
  for (std::uint64_t total[kBlock]; offset + sizeof total <= sum.size; offset += sizeof total) {
    __builtin_prefetch(sum.first + offset + kAhead);
    __builtin_prefetch(sum.out + offset + kAhead, 1);
    const auto* first = reinterpret_cast<const std::uint64_t*>(sum.first + offset);
    for (std::size_t i = 0; i < kBlock; ++i) total[i] = first[i];
    for (std::size_t index = 0; index < sum.count; ++index) {
      const auto* part = reinterpret_cast<const std::uint64_t*>(sum.parts + index * sum.stride + offset);
      for (std::size_t i = 0; i < kBlock; ++i) total[i] += part[i];
    }
    __builtin_memcpy(sum.out + offset, total, sizeof total);
  }
  return offset;
}

VICEROY_VECTORISED void sum_int64(const Sum& sum) { sum_integers<1>(sum, sum_integers<8>(sum, 0)); }

// The scale's four bytes go through the loops as if they were values, so that there are only whole vectors.
VICEROY_VECTORISED void sum_block8(const Sum& sum) {
  constexpr unsigned kLanes = sizeof(Block8);
  constexpr unsigned kValues = sizeof(Block8::values);
  for (std::size_t offset = 0; offset < sum.size; offset += kLanes) {
    float total[kLanes] = {};
    float scale = 0;
    for (std::size_t index = 0; index <= sum.count; ++index) {
      const std::byte* part = (index == 0 ? sum.first : sum.parts + (index - 1) * sum.stride) + offset;
      __builtin_memcpy(&scale, part + kValues, sizeof scale);
      for (unsigned i = 0; i < kLanes; ++i)
        total[i] += static_cast<float>(static_cast<std::int8_t>(part[i])) * scale;
    }
    for (unsigned i = kValues; i < kLanes; ++i) total[i] = 0;
    std::uint32_t largest = 0;  // Compared as bits, so that NaN is larger than any number.
    for (const float value : total) {
      const std::uint32_t magnitude = __builtin_bit_cast(std::uint32_t, value) & 0x7FFFFFFFU;
      largest = magnitude > largest ? magnitude : largest;
    }
    scale = largest < 0x7F800000U ? __builtin_bit_cast(float, largest) / 127.0F : __builtin_nanf("");
    std::int8_t block[kLanes];
    for (unsigned i = 0; i < kLanes; ++i) block[i] = quantise(total[i], scale);
    __builtin_memcpy(block + kValues, &scale, sizeof scale);
    __builtin_memcpy(sum.out + offset, block, kLanes);
  }
}

VICEROY_VECTORISED std::uint64_t checksum_words(const std::byte* data, std::size_t first, std::size_t end) {
  std::uint64_t total = 0;
  auto index = static_cast<unsigned>(first);
  for (std::size_t i = first; i < end; ++i, ++index) {
    unsigned word = 0;
    __builtin_memcpy(&word, data + 4 * i, 4);
    total += checksum_term(word, index);
  }
  return total;
}

// Each lane of the sketch is one lane of the SIMD vectors. `start` is the index of the first value in the
// whole gradient.
template <class T>
[[gnu::always_inline]] inline Sketch sketch_as(const T* values, std::size_t count, unsigned start) {
  constexpr unsigned kLanes = Sketch::kLanes;
  double lanes[kLanes] = {}, squares[kLanes] = {};
  std::uint64_t checksums[kLanes] = {};
  unsigned largest[kLanes] = {};
  const auto take = [&](const T* some, unsigned first, unsigned width) __attribute__((always_inline)) {
    for (unsigned lane = 0; lane < width; ++lane) {
      const unsigned factor = factor_at(first + lane);
      if constexpr (sizeof(T) == 8) {
        // Only AVX-512 converts 64-bit integers to doubles, so the two halves are converted separately.
        const double value = static_cast<std::int32_t>(some[lane] >> 32) * 0x1p32 +
                             static_cast<std::int32_t>((some[lane] >> 1) & 0x7FFFFFFFU) * 2.0;
        squares[lane] += value * value;
        checksums[lane] += some[lane] * factor;
      } else {
        const auto bits = __builtin_bit_cast(unsigned, widen(some[lane]));
        const double value = __builtin_bit_cast(float, bits ^ (factor & 0x80000000U));
        lanes[lane] += value;
        squares[lane] += value * value;
        checksums[lane] += checksum_term(bits, first + lane);
        largest[lane] = largest[lane] > (bits & 0x7FFFFFFFU) ? largest[lane] : bits & 0x7FFFFFFFU;
      }
    }
  };
  std::size_t done = 0;
  for (; done + kLanes <= count; done += kLanes) {
    __builtin_prefetch(reinterpret_cast<const std::byte*>(values + done) + kAhead);
    take(values + done, start + static_cast<unsigned>(done), kLanes);
  }
  take(values + done, start + static_cast<unsigned>(done), static_cast<unsigned>(count - done));
  Sketch whole;
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    whole.add({.squares = squares[lane], .checksum = checksums[lane], .largest = largest[lane]});
    whole.lanes[(start + lane) % kLanes] = lanes[lane];
  }
  return whole;
}

VICEROY_VECTORISED Sketch sketch_of(Dtype dtype, Span part, std::size_t offset) {
  const auto as = [&]<class T>(T /*element*/) __attribute__((always_inline)) {
    return sketch_as(reinterpret_cast<const T*>(part.data), part.size / sizeof(T),
                     static_cast<unsigned>(offset / sizeof(T)));
  };
  return dtype == Dtype::kBfloat16 ? as(std::uint16_t())
         : dtype == Dtype::kInt64  ? as(std::uint64_t())
                                   : as(0.0F);
}

#ifdef __x86_64__
// A step reads the state twice for its checksums, and the gradient twice for its sketches. The compiler's
// versions of those loops shuffle each product into its lane, and take twice as long as reading the memory.
// NOLINTBEGIN(portability-simd-intrinsics)
using Words [[gnu::vector_size(32)]] = unsigned;

[[gnu::target("avx2"), gnu::always_inline]] inline Words factors_of(Words salt) {
  return ((salt ^ (salt >> 15)) * VICEROY_FACTOR) | 1U;
}

// The checksum's terms for eight words, added up in pairs.
[[gnu::target("avx2"), gnu::always_inline]] inline __m256i checksum_terms(Words bits, Words salt) {
  const auto salted = reinterpret_cast<__m256i>(bits ^ salt);
  const auto factors = reinterpret_cast<__m256i>(factors_of(salt));
  return _mm256_add_epi64(_mm256_mul_epu32(salted, factors),
                          _mm256_mul_epu32(_mm256_srli_epi64(salted, 32), _mm256_srli_epi64(factors, 32)));
}

// A core gets more from memory by reading several places at once.
constexpr std::size_t kStreams = 4;
constexpr std::size_t kLineWords = 16;

// Of kStreams parts that follow each other, each of that many cache lines.
[[gnu::target("avx2")]] std::uint64_t checksum_lines(const std::byte* data, std::size_t lines) {
  const std::size_t length = lines * kLineWords;
  Words salts[kStreams] = {};
  for (std::size_t stream = 0; stream < kStreams; ++stream) {
    for (unsigned lane = 0; lane < 8; ++lane)
      salts[stream][lane] = salt_at(static_cast<unsigned>(stream * length) + lane);
  }
  __m256i total{};
  for (std::size_t word = 0; word < length; word += kLineWords) {
#pragma GCC unroll 4
    for (std::size_t stream = 0; stream < kStreams; ++stream) {
      const std::byte* line = data + 4 * (stream * length + word);
      __builtin_prefetch(line + kAhead / 2);
#pragma GCC unroll 2
      for (std::size_t half = 0; half < 2; ++half, salts[stream] += salt_at(7)) {
        Words bits;
        __builtin_memcpy(&bits, line + half * sizeof bits, sizeof bits);
        total = _mm256_add_epi64(total, checksum_terms(bits, salts[stream]));
      }
    }
  }
  std::uint64_t sum = 0;
  for (unsigned lane = 0; lane < 4; ++lane) sum += static_cast<std::uint64_t>(total[lane]);
  return sum;
}

// Of whole rows of 16 floats.
[[gnu::target("avx2,fma")]] Sketch sketch_rows(const float* values, std::size_t rows, unsigned start) {
  Words salt{}, largest{};
  for (unsigned lane = 0; lane < 8; ++lane) salt[lane] = salt_at(start + lane);
  __m256d lanes[4] = {}, squares[2] = {};
  __m256i checksums{};
  for (const float* const end = values + rows * Sketch::kLanes; values < end; values += Sketch::kLanes) {
    __builtin_prefetch(values + kAhead / 4);
#pragma GCC unroll 2
    for (std::size_t half = 0; half < 2; ++half, salt += salt_at(7)) {
      Words bits;
      __builtin_memcpy(&bits, values + 8 * half, sizeof bits);
      checksums = _mm256_add_epi64(checksums, checksum_terms(bits, salt));
      const Words magnitude = bits & 0x7FFFFFFFU;
      largest = largest > magnitude ? largest : magnitude;
      const auto flipped = reinterpret_cast<__m256>(bits ^ (factors_of(salt) & 0x80000000U));
      const __m256d low = _mm256_cvtps_pd(_mm256_castps256_ps128(flipped));
      const __m256d high = _mm256_cvtps_pd(_mm256_extractf128_ps(flipped, 1));
      lanes[2 * half] += low;
      lanes[2 * half + 1] += high;
      squares[half] += _mm256_fmadd_pd(low, low, high * high);
    }
  }
  Sketch whole;
  for (unsigned lane = 0; lane < Sketch::kLanes; ++lane)
    whole.lanes[(start + lane) % Sketch::kLanes] = lanes[lane / 4][lane % 4];
  for (unsigned lane = 0; lane < 4; ++lane) {
    whole.add({.squares = squares[0][lane] + squares[1][lane],
               .checksum = static_cast<std::uint64_t>(checksums[lane]),
               .largest = std::max(largest[lane], largest[lane + 4])});
  }
  return whole;
}
// NOLINTEND(portability-simd-intrinsics)
#endif

class HostProcessor final : public Processor {
 public:
  Span scratch(std::size_t size) override {
    return {scratch_.emplace_back(std::make_unique_for_overwrite<std::byte[]>(size)).get(), size};
  }
  void copy(std::byte* to, const std::byte* from, std::size_t size) override { std::memcpy(to, from, size); }
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
  // An ordinary store first reads its cache line from memory, which is a third of a copy's traffic. Streaming
  // stores avoid that.
  void copy_past_cache(std::byte* to, const std::byte* from, std::size_t size) override {
    std::size_t done = std::min(size, -reinterpret_cast<std::uintptr_t>(to) % 64);
    std::memcpy(to, from, done);
    for (; done + 64 <= size; done += 64) {
      __builtin_prefetch(from + done + kAhead);
      for (std::size_t at = done; at < done + 64; at += 16)  // NOLINTNEXTLINE(portability-simd-intrinsics)
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
    }
    std::memcpy(to + done, from + done, size - done);
    _mm_sfence();
  }
#endif
  void sum(const Sum& sum) override {
    if (sum.bypass_cache) return sum_past_cache(sum);
    switch (sum.dtype) {
      case Dtype::kFloat32:
        return sum_float32(sum);
      case Dtype::kBfloat16:
        return sum_bfloat16(sum);
      case Dtype::kInt64:
        return sum_int64(sum);
      case Dtype::kBlock8:
        return sum_block8(sum);
    }
  }
  void wait() override {}
  std::vector<std::uint64_t> checksums(std::span<const Span> spans) override {
    std::vector<std::uint64_t> sums;
    for (const Span& span : spans) sums.push_back(checksum(span.data, span.size));
    return sums;
  }
  Sketch sketch(Dtype dtype, Span span) override { return sketch_part(dtype, span, 0, span.size); }
  void after(void* /*stream*/, std::function<void()> function) override { function(); }
  void drain() override {}

 private:
  void sum_past_cache(const Sum& whole) {
    alignas(64) std::byte total[32 * sizeof(Block8)];
    for (std::size_t at = 0; at < whole.size; at += sizeof total) {
      const std::size_t size = std::min(sizeof total, whole.size - at);
      sum({whole.dtype, size, whole.first + at, whole.parts + at, whole.stride, whole.count, total});
      copy_past_cache(whole.out + at, total, size);
    }
  }

  std::vector<std::unique_ptr<std::byte[]>> scratch_;
};

}  // namespace

std::uint64_t checksum(const void* data, std::size_t size) {
  const auto* bytes = static_cast<const std::byte*>(data);
  const std::size_t words = size / 4;
  std::uint64_t total = 0;
  std::size_t done = 0;
#ifdef __x86_64__
  if (const std::size_t lines = words / (kStreams * kLineWords);
      lines > 0 && __builtin_cpu_supports("avx2")) {
    total = checksum_lines(bytes, lines);
    done = lines * kStreams * kLineWords;
  }
#endif
  total += checksum_words(bytes, done, words);
  if (size % 4 == 0) return total;
  unsigned tail = 0;
  std::memcpy(&tail, bytes + 4 * words, size % 4);
  return total + checksum_term(tail, static_cast<unsigned>(words));
}

Sketch sketch_part(Dtype dtype, Span whole, std::size_t offset, std::size_t size) {
  Sketch sketch;
#ifdef __x86_64__
  if (dtype == Dtype::kFloat32 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const std::size_t rows = size / (4 * Sketch::kLanes);
    sketch = sketch_rows(reinterpret_cast<const float*>(whole.data + offset), rows,
                         static_cast<unsigned>(offset / 4));
    offset += rows * 4 * Sketch::kLanes;
    size -= rows * 4 * Sketch::kLanes;
  }
#endif
  sketch.add(sketch_of(dtype, whole.part(offset, size), offset));
  return sketch;
}

std::unique_ptr<Processor> make_host_processor() { return std::make_unique<HostProcessor>(); }

}  // namespace viceroy::memory
