// The two curves, and their points in the form that every backend takes and gives.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "field/portable.hpp"
#include "field/words.hpp"
#include "scalar/modular.hpp"

namespace pcmm {

// Plain, canonical coordinates. Infinity is (0, 0), which lies on neither curve.
struct Affine {
  Words x;
  Words y;
};

inline bool is_infinite_vartime(const Affine& point) {
  uint64_t bits = 0;
  for (size_t i = 0; i < 4; ++i) bits |= point.x[i] | point.y[i];
  return bits == 0;
}

// `mask` has all bits set, or none.
inline Affine select(uint64_t mask, const Affine& yes, const Affine& no) {
  return {Portable::select(mask, yes.x, no.x), Portable::select(mask, yes.y, no.y)};
}

// A group of prime order. Each exists once, so its address tells it from the other.
struct Curve {
  std::string_view name;
  Order order;
  Affine generator;
  Words b;  // of its equation
  Affine (*negated)(const Affine&);
};

// y^2 = x^3 - 3x + b (FIPS 186-4, D.1.2.3).
inline constexpr Curve kP256 = {
    .name = "p256",
    .order =
        {
            .q = {0xf3b9cac2fc632551, 0xbce6faada7179e84, 0xffffffffffffffff, 0xffffffff00000000},
            .bits = 256,
            .half = {0x79dce5617e3192a9, 0xde737d56d38bcf42, 0x7fffffffffffffff,
                     0x7fffffff80000000},
            .one = {{0xf756a571fc632551, 0x22159165b6faae70, 0x431905529c0166cd,
                     0xfffffffe00000001}},
            .minus_inverse = 0xccd1c8aaee00bc4f,
        },
    .generator = {{0xf4a13945d898c296, 0x77037d812deb33a0, 0xf8bce6e563a440f2, 0x6b17d1f2e12c4247},
                  {0xcbb6406837bf51f5, 0x2bce33576b315ece, 0x8ee7eb4a7c0f9e16, 0x4fe342e2fe1a7f9b}},
    .b = {0x3bce3c3e27d2604b, 0x651d06b0cc53b0f6, 0xb3ebbd55769886bc, 0x5ac635d8aa3a93e7},
    .negated = [](const Affine& point) { return Affine{point.x, Portable::sub({}, point.y)}; },
};

// y^2 + xy = x^3 + ux^2 + b^2, with b = z^54 + 1. This is the curve of ePrint 2022/748 with each
// coordinate raised to the fourth power, which spares the encoding its roots. It has 2q points, and
// the group is those whose x has the trace 1. The generator is that of Pornin's crrl.
inline constexpr Curve kGls254 = {
    .name = "gls254",
    .order =
        {
            .q = {0x3cbde37cf43a8cf5, 0x3f1a47dedc1a1dad, 0, 0x2000000000000000},
            .bits = 254,
            .half = {0x9e5ef1be7a1d467b, 0x1f8d23ef6e0d0ed6, 0, 0x1000000000000000},
            .one = {{0x3cbde37cf43a8cf5, 0x592b2bf73a45b605, 0x072dc1091f2f1296,
                     0x1ffffffffffffffe}},
            .minus_inverse = 0xf1b8c3bd80af40a3,
        },
    .generator = {{0x53909c66809172c7, 0x4c4cbcc74121e19d, 0xc9df7c6767df9633, 0x0cde662ee7e9967a},
                  {0xcbaa7dc42c110229, 0x52c9a7b4ec0fb293, 0xe1d6850528e06109, 0x41cea970d737052c}},
    .b = {0x0040000000000001},
    .negated =
        [](const Affine& point) {
          Affine opposite = point;
          for (size_t i = 0; i < 4; ++i) opposite.y[i] ^= point.x[i];
          return opposite;
        },
};

inline constexpr std::array kCurves = {&kP256, &kGls254};

}  // namespace pcmm
