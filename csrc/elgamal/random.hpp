// Secret randomness, straight from the operating system: no state is kept for a fork to copy.
#pragma once

#include <cstddef>
#include <span>

#include "curve/affine.hpp"

namespace pcmm {

void fill_random(std::span<std::byte> bytes);

// Uniform below the order of the group.
void fill_random_scalars(std::span<Scalar> scalars);

}  // namespace pcmm
