// Slow, plain arithmetic on both curves, which shares no code with csrc/.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace oracle {

using Number = std::array<uint64_t, 5>;  // least significant first

inline constexpr Number kP = {~0ULL, 0x00000000ffffffff, 0, 0xffffffff00000001};

inline bool less(const Number& a, const Number& b) {
  return std::lexicographical_compare(a.rbegin(), a.rend(), b.rbegin(), b.rend());
}

// Modulo 2^320.
inline Number plus(Number a, const Number& b) {
  uint64_t carry = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    const bool first = __builtin_add_overflow(a[i], carry, &a[i]);
    carry = __builtin_add_overflow(a[i], b[i], &a[i]) || first ? 1 : 0;
  }
  return a;
}

inline Number minus(const Number& a, Number b) {
  for (uint64_t& word : b) word = ~word;
  return plus(plus(a, b), {1});
}

inline Number bit(size_t position) {
  Number a{};
  a[position / 64] = uint64_t{1} << position % 64;
  return a;
}

inline bool has_bit(const Number& a, size_t position) {
  return (a[position / 64] >> position % 64 & 1) != 0;
}

inline Number residue(Number a, const Number& modulus = kP) {
  while (!less(a, modulus)) a = minus(a, modulus);
  return a;
}

// The rest take and give residues.
inline Number add(const Number& a, const Number& b, const Number& modulus = kP) {
  return residue(plus(a, b), modulus);
}
inline Number sub(const Number& a, const Number& b) { return add(a, minus(kP, b)); }

inline Number mul(const Number& a, const Number& b, const Number& modulus = kP) {
  Number product{};
  for (size_t i = 256; i-- > 0;) {
    product = add(product, product, modulus);
    if (has_bit(b, i)) product = add(product, a, modulus);
  }
  return product;
}

// By Fermat's little theorem.
inline Number inverse(const Number& a) {
  Number power = {1};
  for (size_t i = 256; i-- > 0;) {
    power = mul(power, power);
    if (has_bit(minus(kP, {2}), i)) power = mul(power, a);
  }
  return power;
}

struct Point {
  Number x;
  Number y;
};

// 1, 2, ... `count` times a point of P-256, by tangent and chord.
inline std::vector<Point> multiples(const Point& base, size_t count) {
  std::vector<Point> points = {base};
  while (points.size() < count) {
    const Point last = points.back();
    const Number slope =
        points.size() == 1
            ? mul(mul({3}, sub(mul(base.x, base.x), {1})), inverse(add(base.y, base.y)))
            : mul(sub(last.y, base.y), inverse(sub(last.x, base.x)));
    const Number x = sub(sub(mul(slope, slope), last.x), base.x);
    points.push_back({x, sub(mul(slope, sub(base.x, x)), base.y)});
  }
  return points;
}

// GF(2^254), a bit at a time. An element is a + bu, with a in its first two words and b in the next
// two.
namespace binary {

__extension__ using Half = unsigned __int128;

inline constexpr Half kModulus = Half{1} << 127 | Half{1} << 63 | 1;
inline constexpr Number kU = {0, 0, 1};

inline Half residue(Half a) { return a >> 127 != 0 ? a ^ kModulus : a; }
inline Half half(const Number& a, size_t i) { return residue(Half{a[2 * i + 1]} << 64 | a[2 * i]); }

inline Number whole(Half a, Half b) {
  return {uint64_t(a), uint64_t(a >> 64), uint64_t(b), uint64_t(b >> 64)};
}

inline Half mul(Half a, Half b) {
  Half product = 0;
  for (size_t i = 127; i-- > 0;) product = residue(product << 1) ^ ((b >> i & 1) != 0 ? a : 0);
  return product;
}

template <class... Numbers>
Number add(const Numbers&... terms) {
  return whole((half(terms, 0) ^ ...), (half(terms, 1) ^ ...));
}

// As u^2 = u + 1.
inline Number mul(const Number& a, const Number& b) {
  const Half top = mul(half(a, 1), half(b, 1));
  return whole(mul(half(a, 0), half(b, 0)) ^ top,
               mul(half(a, 0), half(b, 1)) ^ mul(half(a, 1), half(b, 0)) ^ top);
}

// The power 2^254 - 2.
inline Number inverse(Number a) {
  Number power = {1};
  for (size_t i = 1; i < 254; ++i) {
    a = mul(a, a);
    power = mul(power, a);
  }
  return power;
}

// The sum of a^(2^i), which is 0 or 1.
inline bool trace(Number a) {
  Number sum{};
  for (size_t i = 0; i < 254; ++i, a = mul(a, a)) sum = add(sum, a);
  return sum != Number{};
}

// y^2 + xy = x^3 + ux^2 + z^108 + 1
inline bool on_curve(const Point& point) {
  const auto& [x, y] = point;
  return mul(y, add(x, y)) == add(mul(mul(x, x), add(x, kU)), bit(108), bit(0));
}

inline std::vector<Point> multiples(const Point& base, size_t count) {
  std::vector<Point> points = {base};
  while (points.size() < count) {
    const Point last = points.back();
    const Number slope = points.size() == 1
                             ? add(base.x, mul(base.y, inverse(base.x)))
                             : mul(add(last.y, base.y), inverse(add(last.x, base.x)));
    const Number x = add(mul(slope, slope), slope, last.x, base.x, kU);
    points.push_back({x, add(mul(slope, add(base.x, x)), x, base.y)});
  }
  return points;
}

}  // namespace binary
}  // namespace oracle
