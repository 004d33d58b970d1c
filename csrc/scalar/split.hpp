// Splitting a scalar of GLS254 in two of half its length, in constant time.
#pragma once

#include <array>

#include "scalar/modular.hpp"

namespace pcmm {

// k0 and k1, in two's complement and within ±2^127, such that k = k0 + k1 mu mod q. The scalar must
// be below q. Here q = s^2 + t^2, and mu = s / t is a square root of -1.
//
// (s, -t) and (t, s) both stand for zero, and whole multiples of them are taken off (k, 0). Those
// are ks / q and kt / q, to within one: q is so near 2^253 that a shift does for the division. As
// s + t = 2^127 - 1, the bound has nothing to spare for a coarser rounding.
inline std::array<Scalar, 2> split_scalar(const Scalar& k) {
  constexpr Words kS = {0x639973cf3fa56696, 0x3fffffffffffffff};
  constexpr Words kT = {0x9c668c30c05a9969, 0x4000000000000000};
  const auto narrow = [](const Words& value) { return Uint128{value[1]} << 64 | value[0]; };
  const auto quotient = [&](const Words& factor) {
    const std::array<uint64_t, 8> product = Order::wide_product(k, factor);
    return narrow({product[4], product[5]}) << 3 | product[3] >> 61;
  };
  const auto widen = [](Uint128 value) {
    spread_secret(&value, sizeof value);
    const Scalar high = small_scalar(static_cast<int64_t>(value >> 64));
    return Scalar{static_cast<uint64_t>(value), high[0], high[1], high[2]};
  };
  const Uint128 of_s = quotient(kS);
  const Uint128 of_t = quotient(kT);
  return {widen(narrow(k) - of_s * narrow(kS) - of_t * narrow(kT)),
          widen(of_s * narrow(kT) - of_t * narrow(kS))};
}

}  // namespace pcmm
