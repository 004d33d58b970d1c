// Secret randomness, straight from the operating system: no state is kept for a fork to copy.
#pragma once

#include <cstddef>
#include <span>

#include "scalar/modular.hpp"

namespace pcmm {

void fill_random(std::span<std::byte> bytes);

// Uniform below the order, or for GLS254 within 2^-127 of that.
void fill_random_scalars(const Order& order, std::span<Scalar> scalars);

}  // namespace pcmm
