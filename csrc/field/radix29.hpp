// Montgomery multiplication on nine 29-bit limbs, for vector units that multiply 32 by 32 bits.
#pragma once

#include "field/limbs.hpp"

namespace pcmm {

// A product has twice the bits of a lane, so each half of the lanes is multiplied in turn. Isa adds
// to what Limbs needs: Half, and `half<h>`, which reads one of a limb; Wide and `product`; `low`
// and `shifted_low`, the low bits of a Wide; and `combine`, which makes a Vector of two Wides' low
// words.
template <class Isa>
struct Radix29 : Limbs<Isa, 29> {
  using Base = Limbs<Isa, 29>;
  using Base::kLanes, Base::kLimbs, Base::kMask;
  using typename Base::Element, typename Base::Loose, typename Base::Vector;

  static constexpr size_t kBatch = 2048 / kLanes;

  static Element from_words(const std::array<Words, kLanes>& values) {
    return mul(Base::split(values), Base::broadcast(power_of_two(2 * 29 * kLimbs)));
  }

  static std::array<Words, kLanes> to_words(const Loose& a) {
    return Base::merge(mul(Base::broadcast({1}), a));
  }

  // A column is below 9 * 5 * 2^58 before the reduction adds 2^59, so it fits 64 bits.
  [[gnu::noinline]] static void mul_into(Element& product, const Element& a, const Loose& b) {
    Base::check(a);
    Base::check(b);
    multiply<false>(product, a, b);
  }

  [[gnu::noinline]] static void sqr_into(Element& square, const Element& a) {
    Base::check(a);
    multiply<true>(square, a, a);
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

 private:
  using Half = typename Isa::Half;
  using Wide = typename Isa::Wide;

  static constexpr auto kPrimeLimb7 = static_cast<uint32_t>(bits_at(kPrime, 7 * 29, 29));
  static constexpr auto kPrimeLimb8 = static_cast<uint32_t>(bits_at(kPrime, 8 * 29, 29));

  // Writes nothing until it has read all.
  template <bool square>
  [[gnu::always_inline]] static void multiply(Element& result, const Element& a, const Loose& b) {
    Wide first[kLimbs];
    half_product<0, square>(a, b, [&](size_t i, Wide limb) { first[i] = limb; });
    half_product<1, square>(
        a, b, [&](size_t i, Wide limb) { result.limb[i] = Isa::combine(first[i], limb) & kMask; });
  }

  // Row by row, so that the nine open columns stay in registers. As p = -1 mod 2^29, the multiple q
  // of p that clears a column is its own low bits, and p + 1 has only four limbs that are not zero.
  // `take` gets each limb of the result, with stray bits above the 29th.
  template <int half, bool square, class Take>
  [[gnu::always_inline]] static void half_product(const Element& a, const Loose& b, Take take) {
    Wide column[2 * kLimbs] = {};
    const auto accumulate = [&](size_t k, Wide term) { column[k] = Isa::pinned(column[k] + term); };
#pragma GCC unroll 9
    for (size_t i = 0; i < kLimbs; ++i) {
      Isa::reload();
      auto x = Isa::template half<half>(a.limb, i);
      if constexpr (square) {
        accumulate(2 * i, Isa::product(x, x));
        x += x;
      }
#pragma GCC unroll 9
      for (size_t j = square ? i + 1 : 0; j < kLimbs; ++j) {
        accumulate(i + j, Isa::product(x, Isa::template half<half>(b.limb, j)));
      }
      const Half q = Isa::template low<29>(column[i]);
      const auto times = [&](uint32_t factor) { return Isa::product(q, Half{} + factor); };
      accumulate(i + 1, column[i] >> 29);
      accumulate(i + 3, Isa::template shifted_low<29, 96 % 29>(column[i]));
      // A product is short of multipliers, and a square of shifters.
      accumulate(i + 6, square ? times(1 << 192 % 29)
                               : Isa::template shifted_low<29, 192 % 29>(column[i]));
      accumulate(i + 7, times(kPrimeLimb7));
      accumulate(i + 8, times(kPrimeLimb8));
    }
#pragma GCC unroll 9
    for (size_t i = 0; i < kLimbs; ++i) {
      if (i + 1 < kLimbs) accumulate(kLimbs + i + 1, column[kLimbs + i] >> 29);
      take(i, column[kLimbs + i]);
    }
  }
};

}  // namespace pcmm
