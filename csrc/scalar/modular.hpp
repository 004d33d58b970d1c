// Arithmetic mod q, the order of a group, in constant time. Scalars in and out are below q.
#pragma once

#include <array>
#include <cstdint>

#include "base/secret.hpp"
#include "scalar/scalar.hpp"

namespace pcmm {

// A scalar times R = 2^320, which is how the second factor of a product is held. A uniform scalar
// is just as uniform when it is read as a Factor, so a random one needs no conversion.
struct Factor {
  Scalar times_r;
};

struct Order {
  Words q;
  size_t bits;  // of q
  Scalar half;
  Factor one;
  uint64_t minus_inverse;  // of q, mod 2^64

  // Of any four words.
  Scalar reduce(Words value) const {
    for (size_t shift = kFullScalar - bits; shift > 0; --shift) {
      Words multiple = {q[0] << shift};
      for (size_t i = 1; i < 4; ++i) multiple[i] = q[i] << shift | q[i - 1] >> (64 - shift);
      value = take_off(multiple, value, 0);
    }
    return take_off(q, value, 0);
  }

  Scalar add(const Scalar& a, const Scalar& b) const {
    Words sum;
    Carry carry = 0;
    for (size_t i = 0; i < 4; ++i) sum[i] = add_carry(a[i], b[i], carry);
    return take_off(q, sum, carry);
  }

  Scalar negate(const Scalar& a) const {
    Words difference;
    Carry borrow = 0;
    for (size_t i = 0; i < 4; ++i) difference[i] = sub_borrow(q[i], a[i], borrow);
    return take_off(q, difference, 0);
  }

  Scalar halve(const Scalar& a) const {
    const uint64_t odd = opaque(0 - (a[0] & 1));
    std::array<uint64_t, 5> even;
    Carry carry = 0;
    for (size_t i = 0; i < 4; ++i) even[i] = add_carry(a[i], q[i] & odd, carry);
    even[4] = carry;
    Scalar halved;
    for (size_t i = 0; i < 4; ++i) halved[i] = even[i] >> 1 | even[i + 1] << 63;
    return halved;
  }

  // From a small scalar, in two's complement.
  Scalar from_small(Scalar sum) const {
    const uint64_t negative = opaque(sum[3]);
    Carry carry = 0;
    for (size_t i = 0; i < 4; ++i) sum[i] = add_carry(sum[i], q[i] & negative, carry);
    return sum;
  }

  Scalar from_integer(int64_t value) const { return from_small(small_scalar(value)); }

  // A sum of fewer than 2^64 products, which `total` reduces all at once.
  class ProductSum {
   public:
    void add(const Scalar& a, const Factor& b) {
      const std::array<uint64_t, 8> product = wide_product(a, b.times_r);
      Carry carry = 0;
#pragma GCC unroll 8
      for (size_t i = 0; i < 8; ++i) words_[i] = add_carry(words_[i], product[i], carry);
      words_[8] += carry;
    }

   private:
    friend Order;
    std::array<uint64_t, 9> words_{};
  };

  // Montgomery's reduction. R has a word more than q, so the sum is below qR, and the quotient
  // below 2q.
  Scalar total(const ProductSum& sum) const {
    std::array<uint64_t, 9> t = sum.words_;
    Carry carry = 0;
#pragma GCC unroll 5
    for (size_t i = 0; i < 5; ++i) {
      t[i + 4] = add_carry(t[i + 4], add_row(&t[i], q, t[i] * minus_inverse), carry);
    }
    return take_off(q, {t[5], t[6], t[7], t[8]}, carry);
  }

  Scalar multiply(const Scalar& a, const Factor& b) const {
    ProductSum sum;
    sum.add(a, b);
    return total(sum);
  }

  static std::array<uint64_t, 8> wide_product(const Words& a, const Words& b) {
    std::array<uint64_t, 8> product{};
    for (size_t i = 0; i < 4; ++i) product[i + 4] = add_row(&product[i], a, b[i]);
    return product;
  }

 private:
  // The five words (top, value) less `multiple`, unless that is negative.
  static Words take_off(const Words& multiple, const Words& value, uint64_t top) {
    Words less;
    Carry borrow = 0;
    for (size_t i = 0; i < 4; ++i) less[i] = sub_borrow(value[i], multiple[i], borrow);
    const uint64_t negative = opaque(sub_borrow(top, 0, borrow));
    for (size_t i = 0; i < 4; ++i) less[i] ^= negative & (less[i] ^ value[i]);
    spread_secret(&less, sizeof less);
    return less;
  }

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
};

}  // namespace pcmm
