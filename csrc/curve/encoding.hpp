// Points as 33 bytes: the compressed form of SEC 1, or all zeros for infinity.
#pragma once

#include <span>
#include <stdexcept>
#include <vector>

#include "base/job.hpp"
#include "curve/backend.hpp"

namespace pcmm {

inline constexpr size_t kEncodedSize = 33;

struct BadPoint : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

void encode(std::span<const Affine> points, uint8_t* bytes);

// Throws BadPoint unless every point is on the curve and encoded as `encode` would.
void decode_vartime(const Job& job, const Backend& backend, const uint8_t* bytes,
                    std::span<Affine> points);

inline constexpr size_t kCandidateSize = 32;

// The points that some random strings name, in their order. A string is a big-endian x, and names
// the point with that x and an even y, if there is one.
std::vector<Affine> sift_vartime(const Job& job, const Backend& backend,
                                 std::span<const uint8_t> candidates);

}  // namespace pcmm
