// Points as bytes. On P-256 these are the 33 of SEC 1's compressed form, and on GLS254 the 32 of
// Pornin's encoding. Infinity is all zeros on both.
#pragma once

#include <span>
#include <stdexcept>
#include <vector>

#include "base/job.hpp"
#include "curve/backend.hpp"

namespace pcmm {

size_t encoded_size(const Curve& curve);

struct BadPoint : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

void encode(const Job& job, const Backend& backend, std::span<const Affine> points, uint8_t* bytes);

// Throws BadPoint unless every point is in the group and encoded as `encode` would.
void decode_vartime(const Job& job, const Backend& backend, const uint8_t* bytes,
                    std::span<Affine> points);

inline constexpr size_t kCandidateSize = 32;

// The finite points that some random strings name, in their order. On P-256 a string is a
// big-endian x, and names the point with that x and an even y, if there is one. On GLS254 it is an
// encoding, once its two unused bits are cleared.
std::vector<Affine> sift_vartime(const Job& job, const Backend& backend,
                                 std::span<const uint8_t> candidates);

}  // namespace pcmm
