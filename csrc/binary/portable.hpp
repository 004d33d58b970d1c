// The binary field on a CPU with no carry-less multiplier: one lane, in constant time.
#pragma once

#include "binary/field.hpp"

namespace pcmm {

struct NoClmulIsa {
  using Vector = uint64_t;
  using Wide = Carryless<NoClmulIsa>;  // the low word, and the high one

  static constexpr size_t kBatch = 1024;
  static constexpr size_t kRowEntries = 64;

  static Vector is_zero(Vector a) { return zero_mask(a); }
  static bool any(Vector mask) { return mask != 0; }

  // Integers with three zeros between their bits multiply as polynomials do, as long as no column
  // sums to 16. So a's top four bits are left out, and multiplied on their own.
  [[gnu::noinline]] static Wide multiply(Vector a, Vector b) {
    constexpr uint64_t kEveryFourth = 0x1111111111111111;
    constexpr uint64_t kTopFour = uint64_t{15} << 60;
    Uint128 product = 0;
#pragma GCC unroll 4
    for (size_t k = 0; k < 4; ++k) {
      Uint128 columns = 0;
#pragma GCC unroll 4
      for (size_t i = 0; i < 4; ++i) {
        columns ^= Uint128{a & ~kTopFour & kEveryFourth << i} * (b & kEveryFourth << (k - i) % 4);
      }
      product ^= columns & (Uint128{kEveryFourth} << 64 | kEveryFourth) << k;
      product ^= Uint128{a & kTopFour} * (b & kEveryFourth << k);
    }
    spread_secret(&product, sizeof product);
    return {static_cast<uint64_t>(product), static_cast<uint64_t>(product >> 64)};
  }

  static Wide square(Vector a) { return {spread(a & 0xffffffff), spread(a >> 32)}; }

  static Vector low(const Wide& a) { return a.first; }
  static Vector high(const Wide& a) { return a.second; }

 private:
  // Puts a zero after each of 32 bits.
  static uint64_t spread(uint64_t a) {
    a = (a | a << 16) & 0x0000ffff0000ffff;
    a = (a | a << 8) & 0x00ff00ff00ff00ff;
    a = (a | a << 4) & 0x0f0f0f0f0f0f0f0f;
    a = (a | a << 2) & 0x3333333333333333;
    return (a | a << 1) & 0x5555555555555555;
  }
};

using NoClmul = Binary254<NoClmulIsa>;

}  // namespace pcmm
