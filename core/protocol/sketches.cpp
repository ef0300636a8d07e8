#include "protocol/sketches.h"

#include <cmath>
#include <limits>

namespace viceroy::ft {
namespace {

using memory::Sketch;

constexpr double kInfinite = std::numeric_limits<double>::infinity();
constexpr double kNormWeight = 5;
constexpr double kDenormal = 1e-30;  // A device may take numbers far below this for zero.

double squared_distance(const Sketch& one, const Sketch& other) {
  double total = 0;
  for (std::size_t lane = 0; lane < Sketch::kLanes; ++lane)
    total += std::pow(one.lanes[lane] - other.lanes[lane], 2);
  return total;
}

}  // namespace

double norm_of(Sketches gradient) {
  double squares = 0;
  for (const Sketch& part : gradient) squares += part.within_range() ? part.squares : kInfinite;
  return std::sqrt(squares);
}

double distance(Sketches one, Sketches other, bool exact) {
  const double norm = norm_of(one), others = norm_of(other);
  if (std::ranges::equal(one, other, {}, &Sketch::checksum, &Sketch::checksum)) return 0;
  if (std::isinf(norm) && std::isinf(others)) return 0;
  if (exact || std::isinf(norm) || std::isinf(others)) return kInfinite;
  double squares = 0;
  for (std::size_t rank = 0; rank < one.size(); ++rank) squares += squared_distance(one[rank], other[rank]);
  return std::max(std::sqrt(squares), kNormWeight * std::abs(norm - others)) /
         std::max({norm, others, kDenormal});
}

std::uint32_t farthest_rank(Sketches one, Sketches other) {
  const auto apart = [&](std::size_t rank) {
    return std::pair(one[rank].checksum != other[rank].checksum,
                     distance(one.subspan(rank, 1), other.subspan(rank, 1), false));
  };
  std::uint32_t farthest = 0;
  for (std::uint32_t rank = 1; rank < one.size(); ++rank)
    farthest = apart(rank) > apart(farthest) ? rank : farthest;
  return farthest;
}

bool adds_up(Sketches parts, const Sketch& total, double rounding) {
  Sketch expected;
  double norms = 0;
  for (const Sketch& part : parts) {
    expected.add(part);
    norms += std::sqrt(part.squares);
  }
  if (rounding == 0) return expected.checksum == total.checksum;
  if (rounding < 0 || !expected.within_range()) return true;
  const double allowed = 2 * (4 + static_cast<double>(parts.size())) * rounding * norms + kDenormal;
  return std::sqrt(squared_distance(expected, total)) <= allowed;
}

}  // namespace viceroy::ft
