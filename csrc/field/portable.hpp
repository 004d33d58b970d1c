// Arithmetic mod p on one element at a time: four 64-bit words in Montgomery form, R = 2^256.
//
// This is also the model of the interface that every field gives to curve/:
//   Element   kLanes field elements, reduced enough to be any operand
//   Loose     a sum or difference of up to three Elements; `reduce` makes it an Element
//   Vector    one small integer per lane; a mask has all bits of a lane set, or none
// Only `_vartime` functions branch on the data. Here an Element is always below p, so Loose is the
// same type.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/secret.hpp"
#include "field/words.hpp"

namespace pcmm {

struct Portable {
  static constexpr size_t kLanes = 1;
  // Additions that share an inversion: as many as stay in the second-level cache.
  static constexpr size_t kBatch = 1024;
  // The points in a row of a fixed base's table, all of which a lookup reads.
  static constexpr size_t kRowEntries = 32;

  using Element = Words;
  using Loose = Words;
  using Lane = uint64_t;
  using Vector = uint64_t;

  static Element one() { return power_of_two(256); }
  static Element from_words(const std::array<Words, 1>& value) {
    return mul(value[0], power_of_two(512));
  }
  static std::array<Words, 1> to_words(const Element& a) { return {mul(a, {1, 0, 0, 0})}; }

  static Vector equal(Vector a, Lane b) { return zero_mask(a ^ b); }
  static Vector is_zero(const Element& a) { return zero_mask(a[0] | a[1] | a[2] | a[3]); }
  // Set in every lane that is zero, and rarely in another.
  static Vector may_be_zero(const Loose& a) { return zero_mask(a[0]); }
  static bool any_vartime(Vector mask) { return mask != 0; }

  static Element select(Vector mask, const Element& yes, const Element& no) {
    Element chosen;
    for (size_t i = 0; i < 4; ++i) chosen[i] = no[i] ^ (mask & (yes[i] ^ no[i]));
    return chosen;
  }

  // The lowest word of each lane, below p but still in Montgomery form.
  static std::array<uint64_t, 1> low_words(const Element& a) { return {a[0]}; }

  static Element reduce(const Loose& a) { return a; }

  [[gnu::always_inline]] static Loose add(const Loose& a, const Element& b) {
    Carry carry = 0;
    const uint64_t s0 = add_carry(a[0], b[0], carry);
    const uint64_t s1 = add_carry(a[1], b[1], carry);
    const uint64_t s2 = add_carry(a[2], b[2], carry);
    const uint64_t s3 = add_carry(a[3], b[3], carry);
    return subtract_from(s0, s1, s2, s3, carry, kPrime);
  }

  [[gnu::always_inline]] static Loose sub(const Loose& a, const Element& b) {
    return subtract_from(a[0], a[1], a[2], a[3], 0, b);
  }

  // a + b in the lanes of `plus`, and a - b in the others.
  [[gnu::always_inline]] static Loose add_or_sub(Vector plus, const Element& a, const Element& b) {
    return select(plus, add(a, b), sub(a, b));
  }

  // a less one or two Elements: what `sub` and `reduce` give, in fewer steps.
  template <class... Terms>
  [[gnu::always_inline]] static Element minus(Element a, const Terms&... terms) {
    ((a = sub(a, terms)), ...);
    return a;
  }

  static Element mul(const Element& a, const Loose& b) {
    Element product;
    mul_into(product, a, b);
    return product;
  }

  static Element sqr(const Element& a) {
    Element square;
    sqr_into(square, a);
    return square;
  }

  // These two spare a copy of the result, which may replace an operand. Here one operand of a
  // product may be any four words.
  [[gnu::noinline]] static void mul_into(Element& product, const Element& a, const Loose& b) {
    Product t{};
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; ++i) add_row<4>(&t[i], a.data(), b[i]);
    product = montgomery(t);
  }

  [[gnu::noinline]] static void sqr_into(Element& square, const Element& a) {
    Product t{};
    add_row<3>(&t[1], &a[1], a[0]);
    add_row<2>(&t[3], &a[2], a[1]);
    add_row<1>(&t[5], &a[3], a[2]);
    Product squares;
    for (size_t i = 0; i < 4; ++i) squares[2 * i] = multiply(a[i], a[i], squares[2 * i + 1]);
    Carry carry = 0;
#pragma GCC unroll 8
    for (size_t i = 1; i < 8; ++i) t[i] = add_carry(t[i], t[i], carry);
    carry = 0;
#pragma GCC unroll 8
    for (size_t i = 0; i < 8; ++i) t[i] = add_carry(t[i], squares[i], carry);
    square = montgomery(t);
  }

 private:
  using Product = std::array<uint64_t, 8>;

  static uint64_t multiply(uint64_t a, uint64_t b, uint64_t& high) {
    const Uint128 product = Uint128{a} * b;
    high = static_cast<uint64_t>(product >> 64);
    return static_cast<uint64_t>(product);
  }

  // t[0..count] = t[0..count) + a[0..count) * b
  template <size_t count>
  [[gnu::always_inline]] static void add_row(uint64_t* t, const uint64_t* a, uint64_t b) {
    uint64_t low[count];
    uint64_t high[count];
    for (size_t i = 0; i < count; ++i) low[i] = multiply(a[i], b, high[i]);
    Carry carry = 0;
    for (size_t i = 1; i < count; ++i) low[i] = add_carry(low[i], high[i - 1], carry);
    const uint64_t top = add_carry(high[count - 1], 0, carry);
    carry = 0;
    for (size_t i = 0; i < count; ++i) t[i] = add_carry(t[i], low[i], carry);
    t[count] = add_carry(top, 0, carry);
  }

  // t / R mod p, for t < pR. As p = -1 mod 2^64, the multiple of p that clears the lowest word is
  // that word itself, and (p + 1) / 2^64 is 2^32 + kPrime[3] * 2^128.
  [[gnu::always_inline]] static Element montgomery(const Product& t) {
    Words low = {t[0], t[1], t[2], t[3]};
#pragma GCC unroll 4
    for (size_t round = 0; round < 4; ++round) {
      const uint64_t q = low[0];
      uint64_t high = 0;
      const uint64_t middle = multiply(q, kPrime[3], high);
      const uint64_t up = q << 32;
      const uint64_t down = q >> 32;
      Carry carry = 0;
      low[0] = add_carry(low[1], up, carry);
      low[1] = add_carry(low[2], down, carry);
      low[2] = add_carry(low[3], middle, carry);
      low[3] = add_carry(high, 0, carry);
    }
    return add(low, {t[4], t[5], t[6], t[7]});
  }

  // (top, a3, a2, a1, a0) - b, plus p if that is negative.
  [[gnu::always_inline]] static Element subtract_from(uint64_t a0, uint64_t a1, uint64_t a2,
                                                      uint64_t a3, uint64_t top, const Words& b) {
    Carry carry = 0;
    a0 = sub_borrow(a0, b[0], carry);
    a1 = sub_borrow(a1, b[1], carry);
    a2 = sub_borrow(a2, b[2], carry);
    a3 = sub_borrow(a3, b[3], carry);
    const uint64_t negative = opaque(sub_borrow(top, 0, carry));
    const uint64_t p1 = opaque(negative & kPrime[1]);
    const uint64_t p3 = opaque(negative & kPrime[3]);
    carry = 0;
    a0 = add_carry(a0, negative, carry);
    a1 = add_carry(a1, p1, carry);
    a2 = add_carry(a2, 0, carry);
    a3 = add_carry(a3, p3, carry);
    return {a0, a1, a2, a3};
  }
};

}  // namespace pcmm
