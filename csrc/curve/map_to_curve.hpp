// The second half of hashing to P-256 (RFC 9380): from a pair of field elements to a point.
#pragma once

#include <span>

#include "base/job.hpp"
#include "curve/backend.hpp"

namespace pcmm {

// points[i] is the sum of the images of u[2i] and u[2i + 1], each below p, under the simplified
// SWU map of section 6.6.2.
void map_to_curve_vartime(const Job& job, const Backend& backend, const Words* u,
                          std::span<Affine> points);

}  // namespace pcmm
