#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "gpu/device.h"
#include "memory/arithmetic.h"
#include "memory/processor.h"

#define VICEROY_QUOTE(...) #__VA_ARGS__
#define VICEROY_EXPAND_AND_QUOTE(...) VICEROY_QUOTE(__VA_ARGS__)

namespace viceroy::memory {
namespace {

// A state has hundreds of tensors, and a launch for each would leave the memory idle for half of the time. So
// one launch has many spans, cut into numbered tiles, each of which is the work of one block. `first` has the
// number of each span's first tile, and then their total. A kernel's arguments may take 4 KiB.
#define VICEROY_TILES                                           \
  constexpr unsigned kTiledSpans = 128, kTileBytes = 128 << 10; \
  struct Tiles {                                                \
    const void* data[kTiledSpans];                              \
    unsigned long long sizes[kTiledSpans];                      \
    unsigned long long first[kTiledSpans + 1];                  \
  };
VICEROY_TILES

// In the language that CUDA and HIP share.
constexpr const char* kSource =
    VICEROY_EXPAND_AND_QUOTE(VICEROY_ARITHMETIC(__device__ inline) VICEROY_TILES) R"(
typedef unsigned long long u64;
#define EACH(i, count) \
  for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += (u64)gridDim.x * blockDim.x)

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(unsigned short value) { return __uint_as_float((unsigned)value << 16); }
__device__ inline u64 widen(u64 value) { return value; }
__device__ inline void narrow(u64 value, u64& out) { out = value; }
__device__ inline void narrow(float value, float& out) { out = value; }
__device__ inline void narrow(float value, unsigned short& out) { out = round_to_bfloat16(__float_as_uint(value)); }

template <class T, unsigned N>
struct alignas(N * sizeof(T)) Pack {
  T at[N];
};

template <class T, unsigned N>
__device__ inline void sum_packs(u64 size, const T* first, const T* parts, u64 stride, u64 count, T* out) {
  typedef Pack<T, N> P;
  EACH(i, size / sizeof(P)) {
    P pack = ((const P*)first)[i];
    decltype(widen(T())) total[N];
    for (unsigned k = 0; k < N; ++k) total[k] = widen(pack.at[k]);
    for (u64 part = 0; part < count; ++part) {
      pack = ((const P*)parts)[part * (stride / sizeof(P)) + i];
      for (unsigned k = 0; k < N; ++k) total[k] += widen(pack.at[k]);
    }
    for (unsigned k = 0; k < N; ++k) narrow(total[k], pack.at[k]);
    ((P*)out)[i] = pack;
  }
}

// Narrower loads than 16 bytes leave half of the memory's bandwidth unused.
#define SUM(name, T) \
  extern "C" __global__ void name(u64 size, const T* first, const T* parts, u64 stride, u64 count, T* out) { \
    if ((size | (u64)first | (u64)parts | stride | (u64)out) % 16 == 0) \
      sum_packs<T, 16 / sizeof(T)>(size, first, parts, stride, count, out); \
    else \
      sum_packs<T, 1>(size, first, parts, stride, count, out); \
  }
SUM(sum_float32, float)
SUM(sum_bfloat16, unsigned short)
SUM(sum_int64, u64)

// A thread for each word, so 64 for each element. The last of them holds the scale.
extern "C" __global__ void sum_block8(u64 size, const unsigned* first, const unsigned* parts, u64 stride,
                                      u64 count, unsigned* out) {
  __shared__ unsigned largest_of[4];  // As bits, in whose order NaN is above everything.
  unsigned& largest = largest_of[threadIdx.x / 64];
  const bool holds_scale = threadIdx.x % 64 == 63;
  EACH(i, (size / 4 + 255) / 256 * 256) {  // Every thread must reach the barriers.
    float total[4] = {};
    for (u64 index = 0; index <= count && i < size / 4 && !holds_scale; ++index) {
      const unsigned* part = index == 0 ? first : parts + (index - 1) * (stride / 4);
      const unsigned word = part[i];
      const float scale = __uint_as_float(part[i | 63]);
      for (int k = 0; k < 4; ++k) total[k] += (float)(signed char)(word >> 8 * k) * scale;
    }
    unsigned own = 0;
    for (int k = 0; k < 4; ++k) own = max(own, __float_as_uint(total[k]) & 0x7FFFFFFFu);
    if (holds_scale) largest = 0;
    __syncthreads();
    atomicMax(&largest, own);
    __syncthreads();
    const unsigned scale = largest < 0x7F800000u ? __float_as_uint(__uint_as_float(largest) / 127.0f) : 0x7FC00000u;
    __syncthreads();
    unsigned word = 0;
    for (int k = 0; k < 4; ++k) word |= (unsigned)(unsigned char)quantise(total[k], __uint_as_float(scale)) << 8 * k;
    if (i < size / 4) out[i] = holds_scale ? scale : word;
  }
}

// This thread's share of the terms of the bytes from `start`, which is a multiple of 16, up to `end`.
__device__ inline u64 checksum_terms(const unsigned char* data, u64 start, u64 end) {
  u64 total = 0;
  const unsigned packs = (u64)data % 16 == 0 ? (unsigned)(end - start) / 16 : 0;
#pragma unroll 4
  for (unsigned i = threadIdx.x; i < packs; i += 256) {
    const Pack<unsigned, 4> pack = ((const Pack<unsigned, 4>*)(data + start))[i];
    for (unsigned k = 0; k < 4; ++k) total += checksum_term(pack.at[k], (unsigned)(start / 4) + 4 * i + k);
  }
  for (u64 at = start + 16 * packs + 4 * threadIdx.x; at < end; at += 4 * 256) {
    unsigned word = 0;
    if ((u64)data % 4 == 0 && at + 4 <= end) {
      word = *(const unsigned*)(data + at);
    } else {
      for (u64 byte = 0; byte < 4 && at + byte < end; ++byte) word |= (unsigned)data[at + byte] << 8 * byte;
    }
    total += checksum_term(word, (unsigned)(at / 4));
  }
  return total;
}

extern "C" __global__ void checksum(Tiles tiles, u64* out) {
  __shared__ u64 totals[256];
  for (u64 tile = blockIdx.x; tile < tiles.first[kTiledSpans]; tile += gridDim.x) {
    unsigned span = 0;
    for (unsigned half = kTiledSpans / 2; half > 0; half /= 2) span += tiles.first[span + half] <= tile ? half : 0;
    const u64 start = (tile - tiles.first[span]) * kTileBytes, size = tiles.sizes[span];
    totals[threadIdx.x] = checksum_terms((const unsigned char*)tiles.data[span], start,
                                         size - start < kTileBytes ? size : start + kTileBytes);
    for (unsigned half = 128; half > 0; half /= 2) {
      __syncthreads();
      if (threadIdx.x < half) totals[threadIdx.x] += totals[threadIdx.x + half];
    }
    if (threadIdx.x == 0) atomicAdd(out + span, totals[0]);
    __syncthreads();
  }
}

struct Sketch {
  double lanes[16];
  double squares;
  u64 checksum;
  u64 largest;
};

__device__ inline void take(float given, unsigned index, double& lane, Sketch& own) {
  const unsigned bits = __float_as_uint(given);
  const double value = __uint_as_float(bits ^ (factor_at(index) & 0x80000000u));
  lane += value;
  own.squares += value * value;
  own.checksum += checksum_term(bits, index);
  own.largest = max((unsigned)own.largest, bits & 0x7FFFFFFFu);
}
__device__ inline void take(u64 given, unsigned index, double&, Sketch& own) {
  const double value = (double)(long long)(given & ~(u64)1);
  own.squares += value * value;
  own.checksum += given * factor_at(index);
}

// The threads stride by a multiple of 16 elements, so each keeps to N lanes. Each block writes its own part.
template <class T, unsigned N>
__device__ inline void sketch_packs(const T* data, u64 size, Sketch* out) {
  __shared__ double lanes[256 * N], squares[256];
  __shared__ u64 checksums[256], largest[256];
  double own_lanes[N] = {};
  Sketch own = {};
#pragma unroll 4
  EACH(i, size / (N * sizeof(T))) {
    const Pack<T, N> pack = ((const Pack<T, N>*)data)[i];
    for (unsigned k = 0; k < N; ++k) take(widen(pack.at[k]), (unsigned)(N * i + k), own_lanes[k], own);
  }
  const unsigned thread = threadIdx.x;
  for (unsigned k = 0; k < N; ++k) lanes[N * thread + k] = own_lanes[k];
  squares[thread] = own.squares, checksums[thread] = own.checksum, largest[thread] = own.largest;
  __syncthreads();
  if (thread < 16) {
    double total = 0;
    for (unsigned at = thread; at < 256 * N; at += 16) total += lanes[at];
    out[blockIdx.x].lanes[thread] = total;
  }
  if (thread != 255) return;
  for (unsigned other = 0; other < 255; ++other) {
    own.squares += squares[other], own.checksum += checksums[other];
    own.largest = max((unsigned)own.largest, (unsigned)largest[other]);
  }
  Sketch& part = out[blockIdx.x];
  part.squares = own.squares, part.checksum = own.checksum, part.largest = own.largest;
}

#define SKETCH(name, T) \
  extern "C" __global__ void name(const T* data, u64 size, Sketch* out) { \
    if ((size | (u64)data) % 16 == 0) \
      sketch_packs<T, 16 / sizeof(T)>(data, size, out); \
    else \
      sketch_packs<T, 1>(data, size, out); \
  }
SKETCH(sketch_float32, float)
SKETCH(sketch_bfloat16, unsigned short)
SKETCH(sketch_int64, u64)
)";
constexpr unsigned kThreads = 256;  // The kernels above rely on it.
constexpr std::size_t kMostBlocks = 2048;
constexpr std::size_t kChecksumsAtOnce = std::size_t{8} * kTiledSpans;

// One stream for each processor that a trainer can have: the state's, the healer's, the reducer's two, those
// of two listeners' threads, and those of two routes in each of three readers.
constexpr std::size_t kTrainerStreams = 12;

// GPU memory in which checksums and sketches are added up. It is allocated, and spare streams are reserved,
// when a device's kernels are first loaded. So a thread that later heals or serves a healer needs no new
// memory on a full GPU.
struct Totals {
  gpu::Resource memory;
  std::mutex mutex;
};

Totals& totals_on(int device) {
  static std::mutex mutex;
  static auto* const all = new std::map<int, Totals>;  // Never freed: the driver may be gone at exit.
  const std::lock_guard lock(mutex);
  Totals& totals = (*all)[device];
  if (!totals.memory) {
    gpu::reserve_streams(device, kTrainerStreams);
    totals.memory = gpu::allocate(device, std::max(8 * kChecksumsAtOnce, kMostBlocks * sizeof(Sketch)));
  }
  return totals;
}

// Of the first spans, as many as fit.
Tiles tiles_of(std::span<const Span> spans) {
  Tiles tiles{};
  for (std::size_t index = 0; index < kTiledSpans; ++index) {
    const Span span = index < spans.size() ? spans[index] : Span{};
    tiles.data[index] = span.data;
    tiles.sizes[index] = span.size;
    tiles.first[index + 1] = tiles.first[index] + (span.size + kTileBytes - 1) / kTileBytes;
  }
  return tiles;
}

class GpuProcessor final : public Processor {
 public:
  explicit GpuProcessor(int device) : device_(device), stream_(gpu::make_stream(device)), fence_(device) {}

  // After an error, copies may still be running into memory that is about to be freed.
  ~GpuProcessor() override {  // NOLINT(bugprone-exception-escape): the vendor is loaded by now.
    if (busy_ && gpu::vendor().use_device(device_) == 0) gpu::vendor().stream_synchronize(stream_.get());
  }

  void load_kernels() override {
    if (checksum_) return;
    sums_ = {gpu::kernel(device_, kSource, "sum_float32"), gpu::kernel(device_, kSource, "sum_bfloat16"),
             gpu::kernel(device_, kSource, "sum_int64"), gpu::kernel(device_, kSource, "sum_block8")};
    void* const of_words = gpu::kernel(device_, kSource, "sketch_float32");
    sketches_ = {of_words, gpu::kernel(device_, kSource, "sketch_bfloat16"),
                 gpu::kernel(device_, kSource, "sketch_int64"), of_words};
    checksum_ = gpu::kernel(device_, kSource, "checksum");
    totals_ = &totals_on(device_);
  }

  Span scratch(std::size_t size) override {
    return {static_cast<std::byte*>(scratch_.emplace_back(gpu::allocate(device_, size)).get()), size,
            device_};
  }

  Span staging(std::size_t size) override {
    return {static_cast<std::byte*>(scratch_.emplace_back(gpu::allocate_pinned(device_, size)).get()), size};
  }

  void copy(std::byte* to, const std::byte* from, std::size_t size) override {
    gpu::check(gpu::on(device_).copy(to, from, size, stream_.get()), "copy memory");
    busy_ = true;
  }

  void sum(const Sum& sum) override {
    load_kernels();
    launch(sums_.at(static_cast<std::size_t>(sum.dtype)), blocks_for(sum.size), sum.size, sum.first,
           sum.parts, sum.stride, sum.count, sum.out);
  }

  void wait() override {
    if (std::exchange(busy_, false)) {
      gpu::check(gpu::on(device_).stream_synchronize(stream_.get()), "finish its work");
    }
  }

  // Each wait costs a whole time slice when processes share the GPU, so this waits once for all the spans.
  std::vector<std::uint64_t> checksums(std::span<const Span> spans) override {
    load_kernels();
    const std::lock_guard lock(totals_->mutex);
    auto* const totals = static_cast<std::byte*>(totals_->memory.get());
    std::vector<std::uint64_t> sums(spans.size());
    for (std::size_t start = 0; start < spans.size(); start += kChecksumsAtOnce) {
      const std::size_t count = std::min(kChecksumsAtOnce, spans.size() - start);
      gpu::check(gpu::on(device_).fill(totals, 0, 8 * count, stream_.get()), "clear memory");
      for (std::size_t done = 0; done < count; done += kTiledSpans) {
        const Tiles tiles = tiles_of(spans.subspan(start + done));
        launch(checksum_, std::max<unsigned>(tiles.first[kTiledSpans], 1), tiles, totals + 8 * done);
      }
      copy(reinterpret_cast<std::byte*>(&sums[start]), totals, 8 * count);
    }
    wait();
    return sums;
  }

  Sketch sketch(Dtype dtype, Span span) override {
    load_kernels();
    const std::lock_guard lock(totals_->mutex);
    auto* const totals = static_cast<std::byte*>(totals_->memory.get());
    std::vector<Sketch> parts(blocks_for(span.size));
    launch(sketches_.at(static_cast<std::size_t>(dtype)), parts.size(), span.data, span.size, totals);
    copy(reinterpret_cast<std::byte*>(parts.data()), totals, parts.size() * sizeof(Sketch));
    wait();
    Sketch whole;
    for (const Sketch& part : parts) whole.add(part);
    return whole;
  }

  void after(void* stream, std::function<void()> function) override {
    fence_.after(stream, std::move(function));
  }
  void drain() override { fence_.drain(); }

 private:
  static unsigned blocks_for(std::size_t bytes) {
    return static_cast<unsigned>(std::clamp<std::size_t>(bytes / (16 * kThreads), 1, kMostBlocks));
  }

  template <class... Arguments>
  void launch(void* kernel, unsigned blocks, Arguments... arguments) {
    void* pointers[] = {static_cast<void*>(&arguments)...};
    gpu::check(
        gpu::on(device_).launch(kernel, blocks, 1, 1, kThreads, 1, 1, 0, stream_.get(), pointers, nullptr),
        "launch a kernel");
    busy_ = true;
  }

  int device_;
  gpu::Resource stream_;
  gpu::Fence fence_;
  std::array<void*, 4> sums_{}, sketches_{};  // By Dtype.
  void* checksum_ = nullptr;
  std::vector<gpu::Resource> scratch_;
  Totals* totals_ = nullptr;
  bool busy_ = false;
};

}  // namespace

const char* kernel_source() { return kSource; }

std::unique_ptr<Processor> make_gpu_processor(int device) { return std::make_unique<GpuProcessor>(device); }

}  // namespace viceroy::memory
