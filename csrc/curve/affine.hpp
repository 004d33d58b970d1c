// Points and scalars of P-256 in the form that every backend takes and gives.
#pragma once

#include <cstddef>
#include <cstdint>

#include "field/portable.hpp"
#include "field/words.hpp"

namespace pcmm {

// Plain coordinates below p. Infinity is (0, 0): no point of the curve has y = 0.
struct Affine {
  Words x;
  Words y;
};

// The curve is y^2 = x^3 - 3x + b (FIPS 186-4, D.1.2.3).
inline constexpr Words kCurveB = {0x3bce3c3e27d2604b, 0x651d06b0cc53b0f6, 0xb3ebbd55769886bc,
                                  0x5ac635d8aa3a93e7};
inline constexpr Words kOrder = {0xf3b9cac2fc632551, 0xbce6faada7179e84, 0xffffffffffffffff,
                                 0xffffffff00000000};
inline constexpr Affine kGenerator = {
    {0xf4a13945d898c296, 0x77037d812deb33a0, 0xf8bce6e563a440f2, 0x6b17d1f2e12c4247},
    {0xcbb6406837bf51f5, 0x2bce33576b315ece, 0x8ee7eb4a7c0f9e16, 0x4fe342e2fe1a7f9b}};

inline Affine negated(const Affine& point) { return {point.x, Portable::sub({}, point.y)}; }

// `mask` has all bits set, or none.
inline Affine select(uint64_t mask, const Affine& yes, const Affine& no) {
  return {Portable::select(mask, yes.x, no.x), Portable::select(mask, yes.y, no.y)};
}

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
