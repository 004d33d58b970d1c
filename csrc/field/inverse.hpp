// Inversion mod p, in constant time.
#pragma once

#include <span>

#include "field/words.hpp"

namespace pcmm {

// Replaces up to 8 plain integers below p by their inverses. One zero makes them all zero.
void invert(std::span<Words> values);

}  // namespace pcmm
