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
    return combine(half_product<0, false>(a, b), half_product<1, false>(a, b));
  }

  [[gnu::noinline]] static Element sqr(const Element& a) {
    Base::check(a);
    const Loose twice = Base::add(a, a);
    return combine(half_product<0, true>(a, twice), half_product<1, true>(a, twice));
  }

 private:
  using Half = typename Isa::Half;
  using Wide = typename Isa::Wide;

  struct Halves {
    Half limb[kLimbs];
  };

  // Column by column. As p = -1 mod 2^29, the multiple q of p that clears a column is its own low
  // bits, and p + 1 has only four limbs that are not zero. For a square, b is 2a.
  template <int half, bool square>
  [[gnu::always_inline]] static Halves half_product(const Element& a, const Loose& b) {
    Halves x;
    Halves y;
    for (size_t i = 0; i < kLimbs; ++i) {
      x.limb[i] = Isa::template half<half>(a.limb[i]);
      y.limb[i] = Isa::template half<half>(b.limb[i]);
    }
    Halves q;
    Halves result;
    Wide column{};
#pragma GCC unroll 17
    for (size_t k = 0; k < 2 * kLimbs - 1; ++k) {
      Wide sum{};
      const auto accumulate = [&](Half u, Half v) { sum = Isa::pinned(sum + Isa::product(u, v)); };
#pragma GCC unroll 9
      for (size_t i = 0; i < kLimbs; ++i) {
        const size_t j = k - i;
        if (j >= kLimbs || (square && i > j)) continue;
        accumulate(x.limb[i], square && i == j ? x.limb[j] : y.limb[j]);
      }
#pragma GCC unroll 9
      for (size_t i = 3; i < kLimbs; ++i) {
        const auto factor = static_cast<uint32_t>(bits_at(kPrimePlusOne, 29 * i, 29));
        if (factor != 0 && k - i < kLimbs) accumulate(q.limb[k - i], Half{} + factor);
      }
      column += sum;
      if (k < kLimbs) {
        q.limb[k] = Isa::narrow(column) & kMask;
      } else {
        result.limb[k - kLimbs] = Isa::narrow(column);
      }
      column >>= 29;
    }
    result.limb[kLimbs - 1] = Isa::narrow(column);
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
