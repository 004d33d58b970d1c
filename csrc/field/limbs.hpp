// All of a vector field but its multiplication: elements as limbs with spare bits, each limb a
// vector that holds the same limb of every lane. field/portable.hpp describes the interface.
//
// With B = 2^kBits, and R = B^kLimbs the Montgomery factor:
//   Element   every limb below B, and the value below 2p
//   Loose     every limb below 5B, and the value below 8p
// A build with PCMM_CHECK_RANGES asserts both.
#pragma once

#include "base/secret.hpp"
#include "field/words.hpp"

namespace pcmm {

// Isa gives Lane, Vector, Quad (a vector of four Lanes), `any`, `permute` and, with eight lanes,
// `join`, which makes a Vector of two Quads.
template <class Isa, size_t kBits>
struct Limbs {
  using Lane = typename Isa::Lane;
  using Vector = typename Isa::Vector;

  static constexpr size_t kLanes = sizeof(Vector) / sizeof(Lane);
  static constexpr size_t kLimbs = 256 / kBits + 1;
  static constexpr size_t kTop = kLimbs - 1;
  static constexpr Lane kMask = (Lane{1} << kBits) - 1;

  struct alignas(sizeof(Vector)) Loose {
    Vector limb[kLimbs];
  };
  struct Element : Loose {};

  // Two lanes of two elements, limb by limb: how a slot of a one-column product is stored.
  struct Pair {
    typename Isa::Quad quad[kLimbs];
  };

  static Element one() { return broadcast(power_of_two(kBits * kLimbs)); }

  static Vector equal(Vector a, Lane b) { return static_cast<Vector>(a == b); }

  static Vector is_zero(const Element& a) {
    check(a);
    Vector from_zero{};
    Vector from_prime{};
    for (size_t i = 0; i < kLimbs; ++i) {
      from_zero |= a.limb[i];
      from_prime |= a.limb[i] ^ kOnePrime[i];
    }
    return equal(from_zero, 0) | equal(from_prime, 0);
  }

  // The lowest limb of k * p is -k.
  static bool may_be_zero_vartime(const Loose& a) {
    check(a);
    return Isa::any(equal((a.limb[0] + 7) & (kMask - 7), 0));
  }

  template <class Value>
  static Value select(Vector mask, const Value& yes, const Value& no) {
    Value chosen;
    for (size_t i = 0; i < kLimbs; ++i) {
      chosen.limb[i] = (yes.limb[i] & mask) | (no.limb[i] & ~mask);
    }
    return chosen;
  }

  static Element permute(const Element& a, Vector index) {
    Element moved;
    for (size_t i = 0; i < kLimbs; ++i) moved.limb[i] = Isa::permute(a.limb[i], index);
    return moved;
  }

  static Loose add(const Loose& a, const Element& b) {
    check(b);
    Loose sum;
    for (size_t i = 0; i < kLimbs; ++i) sum.limb[i] = a.limb[i] + b.limb[i];
    return sum;
  }

  static Loose sub(const Loose& a, const Element& b) {
    check(b);
    Loose difference;
    for (size_t i = 0; i < kLimbs; ++i) {
      difference.limb[i] = a.limb[i] + (kThreePrimes[i] + borrowed(i, 0)) - b.limb[i];
    }
    return difference;
  }

  // Takes off p times the bits above 2^256, and carries.
  [[gnu::always_inline]] static Element reduce(const Loose& a) {
    check(a);
    constexpr size_t kTopBits = 256 - kTop * kBits;
    Loose t = a;
    const Vector excess = t.limb[kTop] >> kTopBits;
    t.limb[kTop] &= (Lane{1} << kTopBits) - 1;
    for (size_t i = 96 / kBits; i < kLimbs; ++i) t.limb[i] += borrowed(i, 96 / kBits);
    t.limb[0] += excess;
    t.limb[96 / kBits] -= excess << 96 % kBits;
    t.limb[192 / kBits] -= excess << 192 % kBits;
    t.limb[224 / kBits] += excess << 224 % kBits;
    return {carry(t)};
  }

  // Fills lanes 2i and 2i + 1 of x and y from pairs[i].
  static void gather(const Pair* const* pairs, Element& x, Element& y) {
#pragma GCC unroll 9
    for (size_t i = 0; i < kLimbs; ++i) {
      if constexpr (kLanes == 4) {
        transpose(pairs[0]->quad[i], pairs[1]->quad[i], x.limb[i], y.limb[i]);
      } else {
        transpose(Isa::join(pairs[0]->quad[i], pairs[2]->quad[i]),
                  Isa::join(pairs[1]->quad[i], pairs[3]->quad[i]), x.limb[i], y.limb[i]);
      }
    }
  }

  static void scatter(const Element& x, const Element& y, Pair* const* pairs) {
    Vector even;
    Vector odd;
#pragma GCC unroll 9
    for (size_t i = 0; i < kLimbs; ++i) {
      transpose(x.limb[i], y.limb[i], even, odd);
      pairs[0]->quad[i] = __builtin_shufflevector(even, even, 0, 1, 2, 3);
      pairs[1]->quad[i] = __builtin_shufflevector(odd, odd, 0, 1, 2, 3);
      if constexpr (kLanes == 8) {
        pairs[2]->quad[i] = __builtin_shufflevector(even, even, 4, 5, 6, 7);
        pairs[3]->quad[i] = __builtin_shufflevector(odd, odd, 4, 5, 6, 7);
      }
    }
  }

 protected:
  static Element broadcast(const Words& value) {
    Element a;
#pragma GCC unroll 9
    for (size_t i = 0; i < kLimbs; ++i) {
      a.limb[i] = Vector{} + static_cast<Lane>(bits_at(value, i * kBits, kBits));
    }
    return a;
  }

  // Leaves every limb but the top one below B.
  [[gnu::always_inline]] static Loose carry(Loose t) {
    for (size_t i = 0; i < kTop; ++i) {
      t.limb[i + 1] += t.limb[i] >> kBits;
      t.limb[i] &= kMask;
    }
    spread_secret(&t, sizeof t);
    return t;
  }

  // Cuts integers below p into limbs. It does not put them in Montgomery form.
  static Element split(const std::array<Words, kLanes>& values) {
    const auto parts = std::bit_cast<std::array<Lane, kLanes * kParts>>(values);
    Vector part[kParts + 1] = {};
    for (size_t j = 0; j < kParts; ++j) {
      Vector column{};
      for (size_t lane = 0; lane < kLanes; ++lane) column[lane] = parts[lane * kParts + j];
      part[j] = column;
    }
    Element a;
#pragma GCC unroll 9
    for (size_t i = 0; i < kLimbs; ++i) {
      const size_t j = i * kBits / kLaneBits;
      const size_t shift = i * kBits % kLaneBits;
      a.limb[i] = (part[j] >> shift | part[j + 1] << 1 << (kLaneBits - 1 - shift)) & kMask;
    }
    return a;
  }

  // The inverse of `split`, for values up to p, which becomes 0.
  static std::array<Words, kLanes> merge(const Element& a) {
    const Vector nonzero = ~is_zero(a);
    Vector part[kParts + 1] = {};
#pragma GCC unroll 9
    for (size_t i = 0; i < kLimbs; ++i) {
      const size_t j = i * kBits / kLaneBits;
      const size_t shift = i * kBits % kLaneBits;
      const Vector limb = a.limb[i] & nonzero;
      part[j] |= limb << shift;
      part[j + 1] |= limb >> 1 >> (kLaneBits - 1 - shift);
    }
    std::array<Words, kLanes> values;
    for (size_t lane = 0; lane < kLanes; ++lane) {
      std::array<Lane, kParts> parts;
      for (size_t j = 0; j < kParts; ++j) parts[j] = part[j][lane];
      values[lane] = std::bit_cast<Words>(parts);
    }
    return values;
  }

  static void check(const Element& a) { check_below(a, 1, 2); }
  static void check(const Loose& a) { check_below(a, 5, 8); }

 private:
  static constexpr size_t kLaneBits = 8 * sizeof(Lane);
  static constexpr size_t kParts = 256 / kLaneBits;

  static consteval std::array<Lane, kLimbs> prime_times(uint64_t factor) {
    std::array<Lane, kLimbs> limbs{};
    uint64_t sum = 0;
    for (size_t i = 0; i < kLimbs; ++i) {
      sum = (sum >> kBits) + factor * bits_at(kPrime, i * kBits, kBits);
      limbs[i] = static_cast<Lane>(sum & kMask);
    }
    return limbs;
  }

  static constexpr auto kOnePrime = prime_times(1);
  static constexpr auto kThreePrimes = prime_times(3);

  // Limb i of a zero in which each limb from `first` up has borrowed from the next. Adding it
  // keeps those limbs from going negative in a subtraction.
  static constexpr Lane borrowed(size_t i, size_t first) {
    return (i < kTop ? kMask + 1 : 0) - (i > first ? 1 : 0);
  }

  // Transposes pairs of lanes within each group of four.
  static void transpose(Vector a, Vector b, Vector& first, Vector& second) {
    if constexpr (kLanes == 4) {
      first = __builtin_shufflevector(a, b, 0, 1, 4, 5);
      second = __builtin_shufflevector(a, b, 2, 3, 6, 7);
    } else {
      first = __builtin_shufflevector(a, b, 0, 1, 8, 9, 4, 5, 12, 13);
      second = __builtin_shufflevector(a, b, 2, 3, 10, 11, 6, 7, 14, 15);
    }
  }

  static void check_below([[maybe_unused]] const Loose& a, [[maybe_unused]] Lane limbs,
                          [[maybe_unused]] Lane primes) {
#if defined(PCMM_CHECK_RANGES)
    const Loose carried = carry(a);
    for (size_t lane = 0; lane < kLanes; ++lane) {
      Int128 surplus = 0;
      for (size_t i = 0; i < kLimbs; ++i) {
        if (i < kTop && a.limb[i][lane] >> kBits >= limbs) __builtin_trap();
        surplus = (surplus >> kBits) + carried.limb[i][lane] - Int128{primes} * kOnePrime[i];
      }
      if (surplus >= 0) __builtin_trap();
    }
#endif
  }
};

}  // namespace pcmm
