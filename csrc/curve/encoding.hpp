// Points as 33 bytes: the compressed form of SEC 1, or all zeros for infinity.
#pragma once

#include <span>
#include <stdexcept>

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

}  // namespace pcmm
