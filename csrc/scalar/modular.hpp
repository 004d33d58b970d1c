// Arithmetic mod q, the order of the group, in constant time. Scalars in and out are below q.
#pragma once

#include <array>
#include <cstdint>

#include "base/secret.hpp"
#include "curve/affine.hpp"

namespace pcmm::mod_q {

inline constexpr Scalar kHalf = {0x79dce5617e3192a9, 0xde737d56d38bcf42, 0x7fffffffffffffff,
                                 0x7fffffff80000000};

// The five words (top, value) less q, unless that is negative. They must be below 2q.
inline Scalar reduce(const Words& value, uint64_t top = 0) {
  Scalar less;
  Carry borrow = 0;
  for (size_t i = 0; i < 4; ++i) less[i] = sub_borrow(value[i], kOrder[i], borrow);
  const uint64_t negative = opaque(sub_borrow(top, 0, borrow));
  for (size_t i = 0; i < 4; ++i) less[i] ^= negative & (less[i] ^ value[i]);
  spread_secret(&less, sizeof less);
  return less;
}

inline Scalar add(const Scalar& a, const Scalar& b) {
  Words sum;
  Carry carry = 0;
  for (size_t i = 0; i < 4; ++i) sum[i] = add_carry(a[i], b[i], carry);
  return reduce(sum, carry);
}

inline Scalar negate(const Scalar& a) {
  Words difference;
  Carry borrow = 0;
  for (size_t i = 0; i < 4; ++i) difference[i] = sub_borrow(kOrder[i], a[i], borrow);
  return reduce(difference);
}

inline Scalar halve(const Scalar& a) {
  const uint64_t odd = opaque(0 - (a[0] & 1));
  std::array<uint64_t, 5> even;
  Carry carry = 0;
  for (size_t i = 0; i < 4; ++i) even[i] = add_carry(a[i], kOrder[i] & odd, carry);
  even[4] = carry;
  Scalar half;
  for (size_t i = 0; i < 4; ++i) half[i] = even[i] >> 1 | even[i + 1] << 63;
  return half;
}

// From a small scalar, in two's complement.
inline Scalar from_small(Scalar sum) {
  const uint64_t negative = opaque(sum[3]);
  Carry carry = 0;
  for (size_t i = 0; i < 4; ++i) sum[i] = add_carry(sum[i], kOrder[i] & negative, carry);
  return sum;
}

inline Scalar from_integer(int64_t value) { return from_small(small_scalar(value)); }

// A scalar times R = 2^320, which is how the second factor of a product is held. A uniform scalar
// is just as uniform when it is read as a Factor, so a random one needs no conversion.
struct Factor {
  Scalar times_r;
};

inline constexpr Factor kOne = {
    {0xf756a571fc632551, 0x22159165b6faae70, 0x431905529c0166cd, 0xfffffffe00000001}};

// A sum of fewer than 2^64 products, with one Montgomery reduction for them all.
class ProductSum {
 public:
  void add(const Scalar& a, const Factor& b) {
    std::array<uint64_t, 8> product{};
    for (size_t i = 0; i < 4; ++i) product[i + 4] = add_row(&product[i], a, b.times_r[i]);
    Carry carry = 0;
#pragma GCC unroll 8
    for (size_t i = 0; i < 8; ++i) words_[i] = add_carry(words_[i], product[i], carry);
    words_[8] += carry;
  }

  // R has a word more than q, so the sum is below qR, and the quotient below 2q.
  Scalar total() const {
    std::array<uint64_t, 9> t = words_;
    Carry carry = 0;
#pragma GCC unroll 5
    for (size_t i = 0; i < 5; ++i) {
      t[i + 4] = add_carry(t[i + 4], add_row(&t[i], kOrder, t[i] * kMinusInverse), carry);
    }
    return reduce({t[5], t[6], t[7], t[8]}, carry);
  }

 private:
  static constexpr uint64_t kMinusInverse = 0xccd1c8aaee00bc4f;
  static_assert(kMinusInverse * kOrder[0] + 1 == 0);

  // Adds a * b to four words, and returns the fifth.
  static uint64_t add_row(uint64_t* t, const Words& a, uint64_t b) {
    uint64_t high = 0;
    for (size_t i = 0; i < 4; ++i) {
      const Uint128 sum = Uint128{a[i]} * b + t[i] + high;
      t[i] = static_cast<uint64_t>(sum);
      high = static_cast<uint64_t>(sum >> 64);
    }
    return high;
  }

  std::array<uint64_t, 9> words_{};
};

inline Scalar multiply(const Scalar& a, const Factor& b) {
  ProductSum sum;
  sum.add(a, b);
  return sum.total();
}

}  // namespace pcmm::mod_q
