// Bernstein and Yang's division steps ("Fast constant-time gcd computation and modular inversion",
// 2019), started at delta = 1/2, for which 590 steps are known to finish any 256-bit input.
#include "field/inverse.hpp"

#include <array>

#include "base/secret.hpp"
#include "field/portable.hpp"

namespace pcmm {
namespace {

constexpr int kRounds = 10;
constexpr int kBits = 60;  // of a limb, and the steps of a round
constexpr int64_t kLimbMask = (int64_t{1} << kBits) - 1;

// The top limb carries the sign; the others lie in [0, 2^kBits).
using Signed = std::array<int64_t, 5>;

constexpr Signed to_signed(const Words& value) {
  Signed limbs{};
  for (size_t i = 0; i < 5; ++i) limbs[i] = static_cast<int64_t>(bits_at(value, i * kBits, kBits));
  return limbs;
}

constexpr Signed kSignedPrime = to_signed(kPrime);

// The combination `of_f * f + of_g * g`.
struct Row {
  int64_t of_f;
  int64_t of_g;
};

// After k steps, 2^k times the new f and g, in terms of the old.
struct Transition {
  Row f;
  Row g;
};

// The state that steers the steps: the low bits of f and g, and -delta - 1/2.
struct Steering {
  uint64_t f;
  uint64_t g;
  int64_t countdown;
};

// Takes kBits / 2 steps. The entries of a row stay within ±2^30, so a row fits one word.
Transition half_round(Steering& state) {
  auto [f, g, countdown] = state;
  uint64_t f_row = 1;
  uint64_t g_row = uint64_t{1} << 32;
#pragma GCC unroll 6
  for (int step = 0; step < kBits / 2; ++step) {
    const uint64_t positive = opaque(static_cast<uint64_t>(countdown >> 63));
    const uint64_t odd = opaque(0 - (g & 1));
    const uint64_t swap = positive & odd;
    g += ((f ^ positive) - positive) & odd;
    g_row += ((f_row ^ positive) - positive) & odd;
    f += g & swap;
    f_row += g_row & swap;
    countdown = (countdown ^ static_cast<int64_t>(swap)) - 1;
    g >>= 1;
    f_row <<= 1;
  }
  state = {f, g, countdown};
  const auto unpack = [](uint64_t row) {
    const int64_t low = static_cast<int32_t>(row);
    return Row{low, (static_cast<int64_t>(row) - low) >> 32};
  };
  return {unpack(f_row), unpack(g_row)};
}

Transition whole_round(Steering& state) {
  const Transition first = half_round(state);
  const Transition second = half_round(state);
  const auto compose = [&](Row row) {
    return Row{row.of_f * first.f.of_f + row.of_g * first.g.of_f,
               row.of_f * first.f.of_g + row.of_g * first.g.of_g};
  };
  return {compose(second.f), compose(second.g)};
}

// Applies a row and divides by 2^kBits: exactly, or mod p, which may add up to p to the size.
template <bool modular>
Signed apply(Row row, const Signed& f, const Signed& g) {
  Signed result{};
  Int128 sum = Int128{row.of_f} * f[0] + Int128{row.of_g} * g[0];
  const int64_t multiple = modular ? static_cast<int64_t>(sum) & kLimbMask : 0;  // p = -1 here
  sum += Int128{multiple} * kSignedPrime[0];
  for (size_t i = 1; i < 5; ++i) {
    sum = (sum >> kBits) + Int128{row.of_f} * f[i] + Int128{row.of_g} * g[i] +
          Int128{multiple} * kSignedPrime[i];
    result[i - 1] = static_cast<int64_t>(sum) & kLimbMask;
  }
  result[4] = static_cast<int64_t>(sum >> kBits);
  return result;
}

// sign * value mod p, for |value| < 16p.
Words to_residue(const Signed& value, int64_t sign) {
  std::array<uint64_t, 5> limb{};
  Int128 sum = 0;
  for (size_t i = 0; i < 5; ++i) {
    sum = (sum >> kBits) + Int128{sign} * value[i] + Int128{16} * kSignedPrime[i];
    limb[i] = static_cast<uint64_t>(sum) & kLimbMask;
  }
  Words low{};
  for (size_t i = 0; i < 4; ++i) low[i] = limb[i] >> 4 * i | limb[i + 1] << (kBits - 4 * i);
  const Words overflow = {limb[4] >> 16, 0, 0, 0};
  return Portable::add(Portable::mul(Portable::one(), low), Portable::from_words({overflow}));
}

Words inverse(const Words& value) {
  // Throughout, f = d * value and g = e * value mod p. At the end f = ±1.
  Signed f = kSignedPrime;
  Signed g = to_signed(value);
  Signed d = {0};
  Signed e = {1};
  Steering state = {0, 0, -1};
  for (int round = 0; round < kRounds; ++round) {
    state.f = static_cast<uint64_t>(f[0]);
    state.g = static_cast<uint64_t>(g[0]);
    const Transition transition = whole_round(state);
    const Signed next_f = apply<false>(transition.f, f, g);
    const Signed next_d = apply<true>(transition.f, d, e);
    g = apply<false>(transition.g, f, g);
    e = apply<true>(transition.g, d, e);
    f = next_f;
    d = next_d;
  }
  return to_residue(d, (f[4] >> 63) | 1);
}

}  // namespace

// Montgomery's trick. The factors of R that each product drops cancel in the results.
void invert(std::span<Words> values) {
  std::array<Words, 8> products = {values[0]};
  for (size_t i = 1; i < values.size(); ++i) {
    products[i] = Portable::mul(products[i - 1], values[i]);
  }
  Words rest = inverse(products[values.size() - 1]);
  for (size_t i = values.size() - 1; i > 0; --i) {
    const Words value = values[i];
    values[i] = Portable::mul(rest, products[i - 1]);
    rest = Portable::mul(rest, value);
  }
  values[0] = rest;
}

}  // namespace pcmm
