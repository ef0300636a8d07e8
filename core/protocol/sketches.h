// Comparisons of gradients by their sketches. A replica's gradient has one sketch for each rank.
#pragma once

#include <span>

#include "memory/sketch.h"

namespace viceroy::ft {

using Sketches = std::span<const memory::Sketch>;

// Infinite if the gradient is not within range.
double norm_of(Sketches gradient);
// About the norm of their difference over the larger norm. Rounding hardly changes a norm, so a difference
// between the norms counts five times. With `exact` it is zero or infinite.
double distance(Sketches one, Sketches other, bool exact);
std::uint32_t farthest_rank(Sketches one, Sketches other);
// `rounding` is the relative error of one addition: zero for integers, and negative if it has no bound.
bool adds_up(Sketches parts, const memory::Sketch& total, double rounding);

}  // namespace viceroy::ft
