// Checking a layer's set-up against the commitments to its weights, K[c, t] = sum of W[o, c, t]
// g_o.
#pragma once

#include <span>

#include "elgamal/compact.hpp"

namespace pcmm {

// A mask of whether, for every tap t, the sum of d[o, t] g_o is the sum of r_c K[c, t]. The points
// may be any on the curve. A wrong d passes with a chance of 1 / q.
uint64_t matches(const Job& job, const Backend& backend, std::span<const Scalar> r,
                 const ScalarMatrix& d, const Affine* bases, const Affine* commitments);

}  // namespace pcmm
