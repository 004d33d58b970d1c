// Scalars, and their signed digits.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/secret.hpp"
#include "field/words.hpp"

namespace pcmm {

// Any 256-bit unsigned integer, or a small signed one in two's complement. Which it is, and how
// small, is public, and is passed beside it as `bits`: kFullScalar, or else |scalar| < 2^bits.
using Scalar = Words;
inline constexpr size_t kFullScalar = 256;

inline Scalar small_scalar(int64_t value) {
  const auto sign = static_cast<uint64_t>(value >> 63);
  return {static_cast<uint64_t>(value), sign, sign, sign};
}

// A signed digit in [-2^(width-1), 2^(width-1)].
struct Digit {
  uint64_t magnitude;
  uint64_t negative;  // a mask
};

// Booth's recoding, in which a scalar is the sum of its first `digit_count` digits d_i 2^(i width).
constexpr size_t digit_count(size_t bits, size_t width) { return bits / width + 1; }

inline Digit digit_of(const Scalar& scalar, size_t index, size_t width) {
  const uint64_t window =
      index == 0 ? bits_at(scalar, 0, width) << 1 : bits_at(scalar, index * width - 1, width + 1);
  const uint64_t negative = opaque(0 - (window >> width));
  const uint64_t digit = ((window + 1) >> 1) + (negative << width);
  return {(digit ^ negative) - negative, negative};
}

}  // namespace pcmm
