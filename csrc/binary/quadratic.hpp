// Solving f^2 + f = e in GF(2^254), which is what a square root is to a prime field.
#pragma once

#include <span>

#include "field/words.hpp"

namespace pcmm {

// Replaces each canonical e by one of its two f. If the trace of e is 1 there is none, and the
// result means nothing.
void solve_quadratics_vartime(std::span<Words> values);

}  // namespace pcmm
