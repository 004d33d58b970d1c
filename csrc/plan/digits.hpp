// Ways to write a weight in the binary digits -1, 0 and 1.
#pragma once

#include <cstdint>

namespace pcmm {

// The weight is plus - minus, and the two share no bit.
struct Digits {
  uint64_t plus;
  uint64_t minus;

  uint64_t nonzero() const { return plus | minus; }
};

// The non-adjacent form, which has the fewest digits that are not zero.
inline Digits non_adjacent(int64_t weight) {
  const auto once = static_cast<uint64_t>(weight >> 1);
  const auto thrice = static_cast<uint64_t>(3 * weight >> 1);
  return {thrice & ~once, once & ~thrice};
}

inline Digits sign_magnitude(int64_t weight) {
  return weight < 0 ? Digits{0, static_cast<uint64_t>(-weight)}
                    : Digits{static_cast<uint64_t>(weight), 0};
}

// Two's complement in the low `bits`, and the non-adjacent form for what is left. Digits of one
// sign in a plane make few distinct patterns, and the rare weights that overflow cost little.
inline Digits twos_complement(int64_t weight, unsigned bits) {
  if (bits == 0) return non_adjacent(weight);
  const uint64_t sign = uint64_t{1} << (bits - 1);
  const Digits high = non_adjacent((weight + static_cast<int64_t>(sign)) >> bits);
  const auto low = static_cast<uint64_t>(weight);
  return {(low & (sign - 1)) | high.plus << bits, (low & sign) | high.minus << bits};
}

}  // namespace pcmm
