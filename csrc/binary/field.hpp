// GF(2^254), the field of GLS254, over any carry-less multiplier. It has the interface that
// field/portable.hpp describes. A vector holds the same 64-bit limb of every lane.
//
// The subfield is GF(2)[z] / (z^127 + z^63 + 1), and the field adds u, with u^2 = u + 1. Products
// are reduced modulo z times that polynomial, which is z^128 + z^64 + z and falls on the limbs'
// edges. So any 128 bits are an element of the subfield, and each element has two forms. The one
// with its top bit clear is canonical.
#pragma once

#include <utility>

#include "base/secret.hpp"
#include "field/words.hpp"

namespace pcmm {

inline constexpr uint64_t kLowNibbles = 0x0f0f0f0f0f0f0f0f;
inline constexpr uint8_t kNibbleSquares[16] = {0x00, 0x01, 0x04, 0x05, 0x10, 0x11, 0x14, 0x15,
                                               0x40, 0x41, 0x44, 0x45, 0x50, 0x51, 0x54, 0x55};

// The 128-bit products of a vector's lanes, in whatever order the multiplier leaves them.
template <class Isa>
struct Carryless {
  typename Isa::Vector first;
  typename Isa::Vector second;

  [[gnu::always_inline]] Carryless operator^(const Carryless& other) const {
    return {first ^ other.first, second ^ other.second};
  }
};

// Isa gives Vector, `is_zero` and `any`; `multiply` and `square`, which give a Carryless; and `low`
// and `high`, which take its halves in the order of the lanes.
template <class Isa>
struct Binary127 {
  using Vector = typename Isa::Vector;

  struct Element {
    Vector low;
    Vector high;

    [[gnu::always_inline]] Element operator^(const Element& other) const {
      return {low ^ other.low, high ^ other.high};
    }
  };
  using Loose = Element;

  // Karatsuba's three products. Sums of these need only one reduction.
  struct Product {
    Carryless<Isa> low;
    Carryless<Isa> both;
    Carryless<Isa> high;

    [[gnu::always_inline]] Product operator^(const Product& other) const {
      return {low ^ other.low, both ^ other.both, high ^ other.high};
    }
  };

  static Element one() { return {Vector{} + 1, Vector{}}; }

  [[gnu::always_inline]] static Element canonical(const Element& a) {
    const Vector top = a.high & kTopBit;
    return {a.low ^ top ^ top >> 63, a.high ^ top};
  }

  [[gnu::always_inline]] static Product product(const Element& a, const Element& b) {
    return {Isa::multiply(a.low, b.low), Isa::multiply(a.low ^ a.high, b.low ^ b.high),
            Isa::multiply(a.high, b.high)};
  }

  // With t0 to t3 for the limbs of the whole product, `third` is t2 + t3. The product has 255 bits,
  // so nothing is shifted out of t3. Most of Karatsuba's corrections cancel on the way.
  [[gnu::always_inline]] static Element reduced(const Product& t) {
    const Vector bottom = Isa::low(t.low);
    const Vector both_high = Isa::high(t.both);
    const Vector third = Isa::high(t.low) ^ Isa::low(t.high) ^ both_high;
    return {bottom ^ third << 1,
            bottom ^ Isa::low(t.both) ^ both_high ^ Isa::high(t.high) << 1 ^ third >> 63};
  }

  [[gnu::always_inline]] static Element mul(const Element& a, const Element& b) {
    return reduced(product(a, b));
  }

  [[gnu::always_inline]] static void mul_into(Element& result, const Element& a, const Element& b) {
    result = mul(a, b);
  }

  // A square has no odd bits, so none crosses from one limb to the next.
  [[gnu::always_inline]] static Element sqr(const Element& a) {
    const Carryless<Isa> low = Isa::square(a.low);
    const Carryless<Isa> high = Isa::square(a.high);
    const Vector top = Isa::high(high);
    const Vector third = Isa::low(high) ^ top;
    return {Isa::low(low) ^ third << 1, Isa::high(low) ^ top << 1 ^ third};
  }

  // Raises to 2^127 - 2, as Itoh and Tsujii do. Each power on the way has an exponent of all ones.
  [[gnu::noinline]] static Element inverse(const Element& a) {
    Element power = a;
    for (size_t ones = 1;; ones = 2 * ones + 1) {
      Element shifted = power;
      for (size_t i = 0; i < ones; ++i) shifted = sqr(shifted);
      power = sqr(mul(shifted, power));
      if (ones == 63) return power;
      power = mul(power, a);
    }
  }

 private:
  static constexpr uint64_t kTopBit = uint64_t{1} << 63;
};

// Isa adds kBatch and kRowEntries, as field/portable.hpp has them, and with several lanes
// `look_up_bytes` and its kLookUpBytes, as field/limbs.hpp does.
template <class Isa>
struct Binary254 {
  using Subfield = Binary127<Isa>;
  using Half = typename Subfield::Element;
  using Lane = uint64_t;
  using Vector = typename Isa::Vector;

  static constexpr size_t kLanes = sizeof(Vector) / 8;
  static constexpr size_t kLimbs = 4;
  static constexpr Lane kMask = ~Lane{0};
  static constexpr size_t kBatch = Isa::kBatch;
  static constexpr size_t kRowEntries = Isa::kRowEntries;

  // Two limbs of the subfield, and then two more, which are the multiple of u. Vectors fill whole
  // cache lines.
  struct alignas(kLanes > 1 ? 64 : 8) Element {
    Vector limb[kLimbs];

    [[gnu::always_inline]] Half plain() const { return {limb[0], limb[1]}; }
    [[gnu::always_inline]] Half of_u() const { return {limb[2], limb[3]}; }

    [[gnu::always_inline]] Element operator^(const Element& other) const {
      return join(plain() ^ other.plain(), of_u() ^ other.of_u());
    }
  };
  using Loose = Element;  // sums have no carries

  // One lane of two elements, which is how a point is stored on its own: in one cache line.
  struct alignas(64) Pair {
    Lane limb[2 * kLimbs];
  };

  [[gnu::always_inline]] static Element join(const Half& plain, const Half& of_u) {
    return {{plain.low, plain.high, of_u.low, of_u.high}};
  }

  static Element one() { return join(Subfield::one(), Half{}); }
  static Element u() { return join(Half{}, Subfield::one()); }

  [[gnu::always_inline]] static Element canonical(const Element& a) {
    return join(Subfield::canonical(a.plain()), Subfield::canonical(a.of_u()));
  }

  static Element from_words(const std::array<Words, kLanes>& values) {
    Lane limbs[kLimbs][kLanes];
    for (size_t lane = 0; lane < kLanes; ++lane) {
      for (size_t i = 0; i < kLimbs; ++i) limbs[i][lane] = values[lane][i];
    }
    Element a;
    std::memcpy(&a, limbs, sizeof a);
    return a;
  }

  static std::array<Words, kLanes> to_words(const Element& a) {
    const Element reduced = canonical(a);
    Lane limbs[kLimbs][kLanes];
    std::memcpy(limbs, &reduced, sizeof limbs);
    std::array<Words, kLanes> values;
    for (size_t lane = 0; lane < kLanes; ++lane) {
      for (size_t i = 0; i < kLimbs; ++i) values[lane][i] = limbs[i][lane];
    }
    return values;
  }

  static Vector equal(Vector a, Lane b) { return Isa::is_zero(a ^ b); }
  static bool any_vartime(Vector mask) { return Isa::any(mask); }

  static Vector is_zero(const Element& a) {
    const Element reduced = canonical(a);
    return Isa::is_zero(reduced.limb[0] | reduced.limb[1] | reduced.limb[2] | reduced.limb[3]);
  }

  // Only u has the trace 1, among the elements z^i and u z^i.
  static Vector lacks_trace(const Element& a) {
    return Isa::is_zero(Subfield::canonical(a.of_u()).low & 1);
  }

  // The two forms of zero differ in no other bit of this limb than its top one.
  static Vector may_be_zero(const Element& a) { return Isa::is_zero(a.limb[1] << 1); }

  [[gnu::always_inline]] static Element masked(Vector mask, const Element& a) {
    return {{a.limb[0] & mask, a.limb[1] & mask, a.limb[2] & mask, a.limb[3] & mask}};
  }

  static Element select(Vector mask, const Element& yes, const Element& no) {
    return no ^ masked(mask, yes ^ no);
  }

  static constexpr size_t look_up_size() { return Isa::kLookUpBytes; }
  static Vector look_up_bytes(const uint8_t* table, Vector indices) {
    return Isa::look_up_bytes(table, indices);
  }

  [[gnu::always_inline]] static Element sub(const Element& a, const Element& b) { return a ^ b; }
  [[gnu::always_inline]] static Element reduce(const Element& a) { return a; }

  [[gnu::always_inline]] static Element mul(const Element& a, const Element& b) {
    const auto plain = Subfield::product(a.plain(), b.plain());
    const Half first = Subfield::reduced(plain ^ Subfield::product(a.of_u(), b.of_u()));
    const auto both = Subfield::product(a.plain() ^ a.of_u(), b.plain() ^ b.of_u());
    return join(first, Subfield::reduced(plain ^ both));
  }

  [[gnu::always_inline]] static Element sqr(const Element& a) {
    const Half of_u = Subfield::sqr(a.of_u());
    return join(Subfield::sqr(a.plain()) ^ of_u, of_u);
  }

  [[gnu::always_inline]] static Element scaled(const Element& a, const Half& factor) {
    return join(Subfield::mul(a.plain(), factor), Subfield::mul(a.of_u(), factor));
  }

  [[gnu::always_inline]] static Element times_u(const Element& a) {
    return join(a.of_u(), a.plain() ^ a.of_u());
  }

  // The image under u -> u + 1, which is the power 2^127.
  [[gnu::always_inline]] static Element conjugate(const Element& a) {
    return join(a.plain() ^ a.of_u(), a.of_u());
  }

  // An element times its conjugate, which lies in the subfield.
  [[gnu::always_inline]] static Half norm(const Element& a) {
    return Subfield::mul(a.plain(), a.of_u()) ^ Subfield::sqr(a.plain() ^ a.of_u());
  }

  // Fills lane i of x and y from pairs[i], which is a Pair or has its layout.
  template <class Stored>
  [[gnu::always_inline]] static void gather(Stored* const* pairs, Element& x, Element& y) {
    static_assert(sizeof(Stored) == sizeof(Pair));
#pragma GCC unroll 8
    for (size_t first = 0; first < 2 * kLimbs; first += kLanes) {
      Vector rows[kLanes];
#pragma GCC unroll 8
      for (size_t i = 0; i < kLanes; ++i) {
        std::memcpy(&rows[i], reinterpret_cast<const Lane*>(pairs[i]) + first, sizeof(Vector));
      }
      transpose(rows);
#pragma GCC unroll 8
      for (size_t i = first; i < first + kLanes; ++i) {
        (i < kLimbs ? x : y).limb[i % kLimbs] = rows[i - first];
      }
    }
  }

  template <class Stored>
  [[gnu::always_inline]] static void scatter(const Element& x, const Element& y,
                                             Stored* const* pairs) {
    static_assert(sizeof(Stored) == sizeof(Pair));
#pragma GCC unroll 8
    for (size_t first = 0; first < 2 * kLimbs; first += kLanes) {
      Vector rows[kLanes];
#pragma GCC unroll 8
      for (size_t i = first; i < first + kLanes; ++i) {
        rows[i - first] = (i < kLimbs ? x : y).limb[i % kLimbs];
      }
      transpose(rows);
#pragma GCC unroll 8
      for (size_t i = 0; i < kLanes; ++i) {
        std::memcpy(reinterpret_cast<Lane*>(pairs[i]) + first, &rows[i], sizeof(Vector));
      }
    }
  }

 private:
  // Swaps each odd run of `step` lanes in a with the even run before it in b.
  template <size_t step, size_t... lane>
  [[gnu::always_inline]] static void swap_runs(Vector& a, Vector& b, std::index_sequence<lane...>) {
    const Vector even =
        __builtin_shufflevector(a, b, ((lane & step) == 0 ? lane : kLanes + lane - step)...);
    b = __builtin_shufflevector(a, b, ((lane & step) == 0 ? lane + step : kLanes + lane)...);
    a = even;
  }

  template <size_t step = kLanes / 2>
  [[gnu::always_inline]] static void transpose([[maybe_unused]] Vector (&rows)[kLanes]) {
    if constexpr (step > 0) {
#pragma GCC unroll 8
      for (size_t i = 0; i < kLanes; ++i) {
        if ((i & step) != 0) continue;
        swap_runs<step>(rows[i], rows[i + step], std::make_index_sequence<kLanes>());
      }
      transpose<step / 2>(rows);
    }
  }
};

}  // namespace pcmm
