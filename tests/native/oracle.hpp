// Slow, plain arithmetic on P-256 that shares no code with csrc/.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace oracle {

using Number = std::array<uint64_t, 5>;  // least significant first

inline constexpr Number kP = {~0ULL, 0x00000000ffffffff, 0, 0xffffffff00000001};
inline constexpr Number kQ = {0xf3b9cac2fc632551, 0xbce6faada7179e84, 0xffffffffffffffff,
                              0xffffffff00000000};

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

// 1, 2, ... `count` times a point, by tangent and chord.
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

}  // namespace oracle
