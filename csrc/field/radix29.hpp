// Montgomery multiplication on nine 29-bit limbs, for vector units that multiply 32 by 32 bits.
#pragma once

#include "field/limbs.hpp"

namespace pcmm {

// A product has twice the bits of a lane, so each half of the lanes is multiplied in turn. Isa adds
// to what Limbs needs: Half and `half<h>`, its operands; Wide and `product`; `narrow`, the low 32
// bits of a Wide as a Half; and `combine`, which makes a Vector from those of both halves.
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
  [[gnu::noinline]] static Element mul(const Element& a, const Loose& b) {
    Base::check(a);
    Base::check(b);
    const Halves first = half_product<0, false>(a, b);
    return combine(first, half_product<1, false>(a, b));
  }

  [[gnu::noinline]] static Element sqr(const Element& a) {
    Base::check(a);
    const Loose twice = Base::add(a, a);
    const Halves first = half_product<0, true>(a, twice);
    return combine(first, half_product<1, true>(a, twice));
  }

 private:
  using Half = typename Isa::Half;
  using Wide = typename Isa::Wide;

  static constexpr auto kPrimeLimb7 = static_cast<uint32_t>(bits_at(kPrime, 7 * 29, 29));
  static constexpr auto kPrimeLimb8 = static_cast<uint32_t>(bits_at(kPrime, 8 * 29, 29));

  struct Halves {
    Half limb[kLimbs];
  };

  // Row by row, so that the nine open columns stay in registers. As p = -1 mod 2^29, the multiple q
  // of p that clears a column is its own low bits, and p + 1 has only four limbs that are not zero.
  // For a square, b is 2a.
  template <int half, bool square>
  [[gnu::always_inline]] static Halves half_product(const Element& a, const Loose& b) {
    Halves row;
    for (size_t j = 0; j < kLimbs; ++j) row.limb[j] = Isa::template half<half>(b.limb[j]);
    Wide column[2 * kLimbs] = {};
    const auto accumulate = [&](size_t k, Wide term) { column[k] = Isa::pinned(column[k] + term); };
#pragma GCC unroll 9
    for (size_t i = 0; i < kLimbs; ++i) {
      const Half* factors = Isa::reloaded(row.limb);
      const Half x = Isa::template half<half>(Isa::reloaded(a.limb)[i]);
#pragma GCC unroll 9
      for (size_t j = square ? i : 0; j < kLimbs; ++j) {
        accumulate(i + j, Isa::product(x, square && i == j ? x : factors[j]));
      }
      const Wide q = column[i] & uint64_t{kMask};
      accumulate(i + 1, column[i] >> 29);
      accumulate(i + 3, q << 96 % 29);
      accumulate(i + 6, q << 192 % 29);
      accumulate(i + 7, Isa::product(Isa::narrow(q), Half{} + kPrimeLimb7));
      accumulate(i + 8, Isa::product(Isa::narrow(q), Half{} + kPrimeLimb8));
    }
    Halves result;
#pragma GCC unroll 9
    for (size_t i = 0; i < kLimbs; ++i) {
      result.limb[i] = Isa::narrow(column[kLimbs + i]);
      if (i + 1 < kLimbs) accumulate(kLimbs + i + 1, column[kLimbs + i] >> 29);
    }
    return result;
  }

  [[gnu::always_inline]] static Element combine(const Halves& first, const Halves& second) {
    Element a;
    for (size_t i = 0; i < kLimbs; ++i) {
      a.limb[i] = Isa::combine(first.limb[i], second.limb[i]) & kMask;
    }
    return a;
  }
};

}  // namespace pcmm
