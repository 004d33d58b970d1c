// All of a vector field but its multiplication: elements as limbs with spare bits, each limb a
// vector that holds the same limb of every lane. field/portable.hpp describes the interface.
//
// With B = 2^kBits, and R = B^kLimbs the Montgomery factor:
//   Element   every limb below B, and the value below 2p
//   Loose     every limb below 5B, and the value below 8p
// A build with PCMM_CHECK_RANGES asserts both.
#pragma once

#include <algorithm>

#include "base/secret.hpp"
#include "field/words.hpp"

namespace pcmm {

// Isa gives Lane, Vector, Quad (a vector of four Lanes), `any`, `look_up_bytes`, kLookUpBytes and,
// with eight lanes, `join`, which makes a Vector of two Quads, and `part`, which undoes that.
template <class Isa, size_t kBits>
struct Limbs {
  using Lane = typename Isa::Lane;
  using Vector = typename Isa::Vector;

  static constexpr size_t kLanes = sizeof(Vector) / sizeof(Lane);
  static constexpr size_t kLimbs = 256 / kBits + 1;
  static constexpr size_t kTop = kLimbs - 1;
  static constexpr Lane kMask = (Lane{1} << kBits) - 1;
  static constexpr size_t kRowEntries = 256;

  struct alignas(sizeof(Vector)) Loose {
    Vector limb[kLimbs];
  };
  struct Element : Loose {};

  // One lane of two elements, with their limbs in turn: how a point is stored on its own.
  static constexpr size_t kQuads = (kLimbs + 1) / 2;
  struct Pair {
    typename Isa::Quad quad[kQuads];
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

  static bool any_vartime(Vector mask) { return Isa::any(mask); }

  // The lowest limb of k * p is -k.
  static Vector may_be_zero(const Loose& a) {
    check(a);
    return equal((a.limb[0] + 7) & (kMask - 7), 0);
  }

  template <class Value>
  static Value select(Vector mask, const Value& yes, const Value& no) {
    Value chosen;
    for (size_t i = 0; i < kLimbs; ++i) {
      chosen.limb[i] = (yes.limb[i] & mask) | (no.limb[i] & ~mask);
    }
    return chosen;
  }

  // Each byte of `indices` picks one of this many bytes, or zero if it is 128 or more. None is
  // between.
  static constexpr size_t look_up_size() { return Isa::kLookUpBytes; }
  static Vector look_up_bytes(const uint8_t* table, Vector indices) {
    return Isa::look_up_bytes(table, indices);
  }

  // Taking off p, where that leaves no borrow, adds one to the lowest word.
  static std::array<uint64_t, kLanes> low_words(const Element& a) {
    check(a);
    Vector borrow{};
    for (size_t i = 0; i < kLimbs; ++i)
      borrow = (a.limb[i] - kOnePrime[i] - borrow) >> (kLaneBits - 1);
    std::array<uint64_t, kLanes> words;
    for (size_t lane = 0; lane < kLanes; ++lane) {
      uint64_t word = 1 - borrow[lane];
      for (size_t i = 0; i * kBits < 64; ++i) word += uint64_t{a.limb[i][lane]} << i * kBits;
      words[lane] = word;
    }
    return words;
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

  // a + b in the lanes of `plus`, and a - b in the others.
  static Loose add_or_sub(Vector plus, const Element& a, const Element& b) {
    check(b);
    Loose result;
    for (size_t i = 0; i < kLimbs; ++i) {
      result.limb[i] = a.limb[i] + (kThreePrimes[i] + borrowed(i, 0)) + (plus - (b.limb[i] ^ plus));
    }
    return result;
  }

  // Takes off p times the bits above 2^256, and carries.
  [[gnu::always_inline]] static Element reduce(const Loose& a) {
    check(a);
    Loose t = a;
    for (size_t i = 96 / kBits; i < kLimbs; ++i) t.limb[i] += borrowed(i, 96 / kBits);
    return {carry(less_primes(t, a.limb[kTop] >> kTopBits))};
  }

  // Limbs go negative on the way, so nothing is added first. The multiple of p that is taken off
  // is rounded so as to leave about p / 2 to 3p / 2.
  template <class... Terms>
  [[gnu::always_inline]] static Element minus(const Element& a, const Terms&... terms) {
    static_assert(sizeof...(terms) <= 2 && (std::is_same_v<Terms, Element> && ...));
    (check(a), ..., check(terms));
    Loose t;
    for (size_t i = 0; i < kLimbs; ++i) t.limb[i] = (a.limb[i] - ... - terms.limb[i]);
    const Signed excess = Signed(t.limb[kTop] - (Lane{1} << (kTopBits - 1))) >> kTopBits;
    return {carry<Signed>(less_primes(t, Vector(excess)))};
  }

  // Fills lane i of x and y from pairs[i].
  static void gather(Pair* const* pairs, Element& x, Element& y) {
#pragma GCC unroll 5
    for (size_t q = 0; q < kQuads; ++q) {
      Vector rows[4];
#pragma GCC unroll 4
      for (size_t i = 0; i < 4; ++i) {
        if constexpr (kLanes == 4) {
          rows[i] = pairs[i]->quad[q];
        } else {
          rows[i] = Isa::join(pairs[i]->quad[q], pairs[i + 4]->quad[q]);
        }
      }
      transpose(rows);
      x.limb[2 * q] = rows[0];
      y.limb[2 * q] = rows[1];
      if (2 * q == kTop) break;
      x.limb[2 * q + 1] = rows[2];
      y.limb[2 * q + 1] = rows[3];
    }
  }

  static void scatter(const Element& x, const Element& y, Pair* const* pairs) {
#pragma GCC unroll 5
    for (size_t q = 0; q < kQuads; ++q) {
      const size_t next = std::min(2 * q + 1, kTop);
      Vector rows[4] = {x.limb[2 * q], y.limb[2 * q], x.limb[next], y.limb[next]};
      transpose(rows);
#pragma GCC unroll 4
      for (size_t i = 0; i < 4; ++i) {
        if constexpr (kLanes == 4) {
          pairs[i]->quad[q] = rows[i];
        } else {
          Isa::part(rows[i], pairs[i]->quad[q], pairs[i + 4]->quad[q]);
        }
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
  template <class Limb = Vector>
  [[gnu::always_inline]] static Loose carry(Loose t) {
    for (size_t i = 0; i < kTop; ++i) {
      t.limb[i + 1] += Vector(Limb(t.limb[i]) >> kBits);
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
  using Signed = decltype(Vector{} < Vector{});

  static constexpr size_t kTopBits = 256 - kTop * kBits;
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

  [[gnu::always_inline]] static Loose less_primes(Loose t, Vector count) {
    t.limb[0] += count;
    t.limb[96 / kBits] -= count << 96 % kBits;
    t.limb[192 / kBits] -= count << 192 % kBits;
    t.limb[224 / kBits] += count << 224 % kBits;
    t.limb[kTop] -= count << kTopBits;
    return t;
  }

  // The lanes i, j, k and l of a and b side by side, numbered 0 to 7, within each group of four.
  template <int i, int j, int k, int l>
  static Vector pick(Vector a, Vector b) {
    if constexpr (kLanes == 4) {
      return __builtin_shufflevector(a, b, i, j, k, l);
    } else {
      constexpr auto at = [](int lane) { return lane + (lane & 4); };
      return __builtin_shufflevector(a, b, at(i), at(j), at(k), at(l), at(i) + 4, at(j) + 4,
                                     at(k) + 4, at(l) + 4);
    }
  }

  // Transposes each group of four lanes.
  [[gnu::always_inline]] static void transpose(Vector (&rows)[4]) {
    const Vector low[2] = {pick<0, 4, 1, 5>(rows[0], rows[1]), pick<0, 4, 1, 5>(rows[2], rows[3])};
    const Vector high[2] = {pick<2, 6, 3, 7>(rows[0], rows[1]), pick<2, 6, 3, 7>(rows[2], rows[3])};
    rows[0] = pick<0, 1, 4, 5>(low[0], low[1]);
    rows[1] = pick<2, 3, 6, 7>(low[0], low[1]);
    rows[2] = pick<0, 1, 4, 5>(high[0], high[1]);
    rows[3] = pick<2, 3, 6, 7>(high[0], high[1]);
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
