#include "memory/processor.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "gpu.h"
#include "memory/arithmetic.h"
#include "protocol/sketches.h"
#include "unreliable.h"

namespace viceroy::memory {
namespace {

VICEROY_ARITHMETIC([[maybe_unused]])

// `all` holds the first term and then each part.
template <class T>
std::vector<T> sum_of(Dtype dtype, std::vector<T> all, std::size_t terms, int device = kHost) {
  const auto processor = make_processor(device);
  std::vector<T> out(all.size() / terms), copy(out.size());
  const std::size_t size = span_of(out).size;
  std::byte* const memory = processor->scratch((terms + 2) * size).data;
  std::byte* const result = memory + terms * size;
  processor->copy(memory, span_of(all).data, terms * size);
  processor->sum({dtype, size, memory, memory + size, size, terms - 1, result});
  processor->copy(span_of(out).data, result, size);
  processor->sum({dtype, size, memory, memory + size, size, terms - 1, result + size, true});
  processor->copy_past_cache(span_of(copy).data, result + size, size);
  processor->wait();
  EXPECT_EQ(std::memcmp(out.data(), copy.data(), size), 0) << "past the cache";
  return out;
}

// Each run of seven has scales of one size, from denormal to overflowing.
std::vector<Block8> random_blocks(std::size_t count, std::size_t terms) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): a failure must repeat.
  std::vector<Block8> blocks(count * terms);
  for (std::size_t index = 0; index < blocks.size(); ++index) {
    for (std::int8_t& value : blocks[index].values) value = static_cast<std::int8_t>(random());
    blocks[index].scale = std::ldexp(std::uniform_real_distribution(0.5F, 1.0F)(random),
                                     static_cast<int>(index % count / 7 % 276) - 150);
  }
  return blocks;
}

TEST(Processor, ChecksumsNoticeEveryBitAndEverySwap) {
  std::vector<unsigned char> bytes(203);
  std::iota(bytes.begin(), bytes.end(), 1);
  const auto sum = [&] { return checksum(bytes.data(), bytes.size()); };
  const std::uint64_t clean = sum();
  for (std::size_t bit = 0; bit < 8 * bytes.size(); ++bit) {
    bytes[bit / 8] ^= 1 << bit % 8;
    EXPECT_NE(sum(), clean);
    bytes[bit / 8] ^= 1 << bit % 8;
  }
  std::swap_ranges(bytes.begin(), bytes.begin() + 4, bytes.begin() + 64);
  EXPECT_NE(sum(), clean);
}

// Checkpoints and GPUs hold the same checksums, so no faster loop may change one.
TEST(Processor, ChecksumsAreTheSumOfTheirTermsAtAnySizeAndAlignment) {
  std::vector<unsigned char> bytes(70'000);
  for (std::size_t index = 0; index < bytes.size(); ++index) bytes[index] = index * index >> 3;
  for (const std::size_t size : {0, 3, 252, 255, 256, 260, 511, 512, 1027, 65'536, 69'999}) {
    for (const std::size_t start : {0, 1}) {
      std::uint64_t expected = 0;
      for (std::size_t at = 0; at < size; at += 4) {
        unsigned word = 0;
        std::memcpy(&word, &bytes[start + at], std::min<std::size_t>(4, size - at));
        expected += checksum_term(word, at / 4);
      }
      EXPECT_EQ(checksum(&bytes[start], size), expected) << size;
    }
  }
}

TEST(Processor, Bfloat16IsAddedInFloat32AndRoundedOnceToEven) {
  // 256 + 1 + 1 would stay 256 if rounded at each step. 257 and 259 are ties. The last is NaN + 1 + 1.
  std::vector<std::uint16_t> first{0x4380, 0x4380, 0x4381, 0xFFFF}, out(4);
  std::vector<std::uint16_t> parts{0x3F80, 0x3F80, 0x3F80, 0x3F80, 0x3F80, 0, 0, 0x3F80};
  make_host_processor()->sum(
      {Dtype::kBfloat16, 8, span_of(first).data, span_of(parts).data, 8, 2, span_of(out).data});
  EXPECT_EQ(out, (std::vector<std::uint16_t>{0x4381, 0x4380, 0x4382, 0x7FC0}));
}

TEST(Processor, IntegersAreExactAndWrapAround) {
  std::vector<std::int64_t> all(3 * 11, (1LL << 60) + 1), expected(11, 3 * all[0]);
  all[10] = INT64_MAX, all[21] = 5, all[32] = -4, expected[10] = INT64_MIN;
  EXPECT_EQ(sum_of(Dtype::kInt64, all, 3), expected);
}

TEST(Processor, BlocksAreRoundedOnceToEven) {
  // The totals are 254, 1, 3 and -5, and the other elements are all zero and infinite.
  const auto sums = sum_of<Block8>(
      Dtype::kBlock8,
      {{{127, 0, 1, -2}, 2}, {{4}, 1}, {{1, 1}, 3e38F}, {{0, 1, 1, -1}, 1}, {{-2}, 2}, {{1}, 3e38F}}, 2);
  EXPECT_EQ(sums[0].scale, 2);
  EXPECT_EQ(std::vector<int>(sums[0].values, sums[0].values + 5), (std::vector{127, 0, 2, -2, 0}));
  EXPECT_EQ(sums[1].scale, 0);
  EXPECT_TRUE(std::isnan(sums[2].scale));
  for (const int index : {1, 2}) EXPECT_EQ(std::ranges::count(sums[index].values, 0), 252);
}

TEST(Processor, BlocksFollowTheirDefinitionAtEveryScale) {
  constexpr std::size_t kCount = 1933;
  const auto all = random_blocks(kCount, 3);
  const auto sums = sum_of(Dtype::kBlock8, all, 3);
  for (std::size_t index = 0; index < kCount; ++index) {
    float total[252] = {}, largest = 0;
    bool finite = true;
    for (std::size_t i = 0; i < 252; ++i) {
      for (std::size_t at = index; at < all.size(); at += kCount) {
        const volatile float product = static_cast<float>(all[at].values[i]) * all[at].scale;
        total[i] += product;
      }
      largest = std::max(largest, std::abs(total[i]));
      finite &= std::isfinite(total[i]);
    }
    const float scale = finite ? largest / 127 : NAN;
    ASSERT_EQ(std::bit_cast<unsigned>(sums[index].scale), std::bit_cast<unsigned>(scale)) << index;
    for (std::size_t i = 0; i < 252; ++i) {
      ASSERT_EQ(sums[index].values[i],
                scale > 0 ? std::clamp(std::rint(total[i] / scale), -127.0F, 127.0F) : 0);
    }
  }
}

TEST(Processor, SketchesAddUpAndShowAnyOneChange) {
  const auto host = make_host_processor();
  std::vector<float> one(1003), other(1003), total(1003);
  for (std::size_t i = 0; i < one.size(); ++i) {
    one[i] = std::sin(static_cast<float>(i)), other[i] = std::cos(static_cast<float>(3 * i));
    total[i] = one[i] + other[i];
  }
  const auto sketch = [&](std::vector<float>& values) {
    return host->sketch(Dtype::kFloat32, span_of(values));
  };
  const std::array parts{sketch(one), sketch(other)};
  EXPECT_NEAR(parts[0].squares, 501.5, 1);
  EXPECT_TRUE(ft::adds_up(parts, sketch(total), 0x1p-24));
  for (const std::size_t index : {0, 500, 1002}) {
    auto wrong = total;
    wrong[index] += 0.01F;
    EXPECT_FALSE(ft::adds_up(parts, sketch(wrong), 0x1p-24));
    wrong[index] = NAN;
    EXPECT_FALSE(sketch(wrong).within_range());
    EXPECT_FALSE(ft::adds_up(parts, sketch(wrong), 0x1p-24));
  }
}

TEST(Gpu, ChecksumsOfManySpansAreTheHosts) {
  if (!has_gpu()) GTEST_SKIP() << "needs a GPU";
  std::vector<unsigned char> bytes(700'000);
  for (std::size_t index = 0; index < bytes.size(); ++index) bytes[index] = index * index >> 3;
  const auto gpu = make_gpu_processor(0);
  const Span copy = gpu->scratch(bytes.size());
  gpu->copy(copy.data, span_of(bytes).data, copy.size);
  std::vector<Span> spans;
  std::vector<std::uint64_t> expected;
  const auto add = [&](std::size_t start, std::size_t size) {
    spans.push_back(copy.part(start, size));
    expected.push_back(checksum(&bytes[start], size));
  };
  for (std::size_t index = 0; index < 1010; ++index) add(index, index % 9 * (index % 256 < 200 ? 37 : 0));
  for (const std::size_t start : {0, 1, 4}) {
    for (const std::size_t size : {0, 131'071, 131'072, 131'073, 262'144, 699'990}) add(start, size);
  }
  EXPECT_EQ(gpu->checksums(spans), expected);
  EXPECT_EQ(gpu->checksums(std::span(spans).first(1)), std::vector<std::uint64_t>{0});
}

TEST(Gpu, SketchesAreTheHosts) {
  if (!has_gpu()) GTEST_SKIP() << "needs a GPU";
  const auto host = make_host_processor(), gpu = make_gpu_processor(0);
  std::vector<std::uint16_t> values(40'008);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = 0x3F00 + i * 37 % 256 + (i % 3 == 0) * 0x8000;
  const Span copy = gpu->scratch(span_of(values).size);
  gpu->copy(copy.data, span_of(values).data, copy.size);
  for (const Dtype dtype : {Dtype::kFloat32, Dtype::kBfloat16, Dtype::kInt64}) {
    for (const std::size_t size : {copy.size, copy.size - 8}) {
      const Sketch ours = gpu->sketch(dtype, copy.part(0, size)),
                   expected = host->sketch(dtype, span_of(values).part(0, size));
      EXPECT_EQ(ours.checksum, expected.checksum);
      EXPECT_EQ(ours.largest, expected.largest);
      EXPECT_NEAR(ours.squares / expected.squares, 1, 1e-9);
      for (std::size_t lane = 0; lane < Sketch::kLanes; ++lane)
        EXPECT_NEAR(ours.lanes[lane], expected.lanes[lane], 1e-9);
    }
  }
}

TEST(Gpu, SumsHaveTheHostsBits) {
  if (!has_gpu()) GTEST_SKIP() << "needs a GPU";
  auto blocks = random_blocks(40'001, 4);
  // Any bits will do for the others. A float32 sum is left out, as a NaN's bits are the hardware's choice.
  for (const Dtype dtype : {Dtype::kBfloat16, Dtype::kInt64, Dtype::kBlock8}) {
    for (const std::size_t terms : {1, 4}) {
      auto host = sum_of(dtype, blocks, terms), device = sum_of(dtype, blocks, terms, 0);
      EXPECT_EQ(std::memcmp(host.data(), device.data(), span_of(host).size), 0) << static_cast<int>(dtype);
    }
  }
}

}  // namespace
}  // namespace viceroy::memory
