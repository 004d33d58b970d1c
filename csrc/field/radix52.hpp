// Montgomery multiplication on five 52-bit limbs, for a vector unit that multiplies 52 by 52 bits.
#pragma once

#include "field/limbs.hpp"

namespace pcmm {

// Isa adds to what Limbs needs: `add_low(sum, a, b)` and `add_high(sum, a, b)`, which add one half
// of the 104-bit product of the low 52 bits of a and b.
template <class Isa>
struct Radix52 : Limbs<Isa, 52> {
  using Base = Limbs<Isa, 52>;
  using Base::kLanes, Base::kLimbs;
  using typename Base::Element, typename Base::Loose, typename Base::Vector;

  static constexpr size_t kBatch = 256;

  static Element from_words(const std::array<Words, kLanes>& values) {
    return mul(Base::split(values), Base::broadcast(power_of_two(2 * 52 * kLimbs)));
  }

  static std::array<Words, kLanes> to_words(const Loose& a) {
    return Base::merge(mul(Base::broadcast({1}), a));
  }

  // The multiplier ignores the spare bits, so a Loose operand is carried first.
  template <class Value>
  [[gnu::always_inline]] static Element mul(const Element& a, const Value& value) {
    Base::check(a);
    Base::check(value);
    const Loose b = std::is_same_v<Value, Element> ? Loose{value} : Base::carry(value);
    Product t{};
#pragma GCC unroll 5
    for (size_t i = 0; i < kLimbs; ++i) {
#pragma GCC unroll 5
      for (size_t j = 0; j < kLimbs; ++j) t.add(i + j, a.limb[i], b.limb[j]);
    }
    return montgomery(t);
  }

  [[gnu::always_inline]] static Element sqr(const Element& a) {
    Base::check(a);
    Product t{};
#pragma GCC unroll 5
    for (size_t i = 0; i < kLimbs; ++i) {
#pragma GCC unroll 5
      for (size_t j = 0; j < i; ++j) t.add(i + j, a.limb[i], a.limb[j]);
    }
#pragma GCC unroll 10
    for (Vector& column : t.column) column += column;
#pragma GCC unroll 5
    for (size_t i = 0; i < kLimbs; ++i) t.add(2 * i, a.limb[i], a.limb[i]);
    return montgomery(t);
  }

  template <class Value>
  [[gnu::always_inline]] static void mul_into(Element& product, const Element& a, const Value& b) {
    product = mul(a, b);
  }

  [[gnu::always_inline]] static void sqr_into(Element& square, const Element& a) {
    square = sqr(a);
  }

 private:
  struct Product {
    Vector column[2 * kLimbs];

    [[gnu::always_inline]] void add(size_t k, Vector a, Vector b) {
      column[k] = Isa::add_low(column[k], a, b);
      column[k + 1] = Isa::add_high(column[k + 1], a, b);
    }
  };

  // As p = -1 mod 2^52, the multiple q of p that clears a column is its own low bits, and p + 1 has
  // only three limbs that are not zero. With a < 2p, b < 8p and R > 16p, the result is below 2p.
  [[gnu::always_inline]] static Element montgomery(Product& t) {
#pragma GCC unroll 5
    for (size_t i = 0; i < kLimbs; ++i) {
      const Vector q = t.column[i];
      t.column[i + 1] += q >> 52;
#pragma GCC unroll 5
      for (size_t j = 1; j < kLimbs; ++j) {
        const uint64_t factor = bits_at(kPrimePlusOne, 52 * j, 52);
        if (factor != 0) t.add(i + j, q, Vector{} + factor);
      }
    }
    Loose high;
    for (size_t i = 0; i < kLimbs; ++i) high.limb[i] = t.column[kLimbs + i];
    return {Base::carry(high)};
  }
};

}  // namespace pcmm
