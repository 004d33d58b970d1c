// 256-bit integers as four words, and the prime of P-256.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

static_assert(std::endian::native == std::endian::little && sizeof(void*) == 8,
              "pcmm_torch needs a 64-bit little-endian system");

namespace pcmm {

using Words = std::array<uint64_t, 4>;  // least significant first
__extension__ using Uint128 = unsigned __int128;
__extension__ using Int128 = __int128;

// p = 2^256 - 2^224 + 2^192 + 2^96 - 1
inline constexpr Words kPrime = {~0ULL, 0xffffffff, 0, 0xffffffff00000001};
inline constexpr Words kPrimePlusOne = {0, kPrime[1] + 1, 0, kPrime[3]};

// MemorySanitizer misreads the carry intrinsics, so its build takes the plain form.
#if defined(__x86_64__) && !defined(PCMM_SECRETS_MSAN)
using Carry = unsigned char;

inline uint64_t add_carry(uint64_t a, uint64_t b, Carry& carry) {
  unsigned long long sum = 0;
  carry = _addcarry_u64(carry, a, b, &sum);
  return sum;
}

inline uint64_t sub_borrow(uint64_t a, uint64_t b, Carry& borrow) {
  unsigned long long difference = 0;
  borrow = _subborrow_u64(borrow, a, b, &difference);
  return difference;
}
#else
using Carry = uint64_t;

inline uint64_t add_carry(uint64_t a, uint64_t b, Carry& carry) {
  const Uint128 sum = Uint128{a} + b + carry;
  carry = static_cast<uint64_t>(sum >> 64);
  return static_cast<uint64_t>(sum);
}

inline uint64_t sub_borrow(uint64_t a, uint64_t b, Carry& borrow) {
  const Uint128 difference = Uint128{a} - b - borrow;
  borrow = static_cast<uint64_t>(difference >> 127);
  return static_cast<uint64_t>(difference);
}
#endif

// In constant time.
inline bool is_less(const Words& a, const Words& b) {
  Carry borrow = 0;
  for (size_t i = 0; i < 4; ++i) sub_borrow(a[i], b[i], borrow);
  return borrow != 0;
}

// The `count` bits of `value` from `position` up, for count < 64. Bits past the top are zero.
constexpr uint64_t bits_at(const Words& value, size_t position, size_t count) {
  const size_t word = position / 64;
  const size_t shift = position % 64;
  uint64_t bits = word < 4 ? value[word] >> shift : 0;
  if (word < 3 && shift != 0) bits |= value[word + 1] << (64 - shift);
  return bits & ((uint64_t{1} << count) - 1);
}

// 2^exponent mod p, from which each field derives its Montgomery constants.
consteval Words power_of_two(size_t exponent) {
  Words value = {1, 0, 0, 0};
  for (; exponent > 0; --exponent) {
    Words twice{};
    Words less_prime{};
    Int128 carry = 0;
    for (size_t i = 0; i < 4; ++i) {
      twice[i] = value[i] << 1 | (i > 0 ? value[i - 1] >> 63 : 0);
      carry += Int128{twice[i]} - kPrime[i];
      less_prime[i] = static_cast<uint64_t>(carry);
      carry >>= 64;
    }
    value = carry + (value[3] >> 63) < 0 ? twice : less_prime;
  }
  return value;
}

inline Words with_bytes_reversed(const Words& value) {
  Words reversed;
  for (size_t i = 0; i < 4; ++i) reversed[i] = __builtin_bswap64(value[3 - i]);
  return reversed;
}

inline Words from_big_endian(const uint8_t* bytes) {
  Words reversed;
  std::memcpy(reversed.data(), bytes, sizeof reversed);
  return with_bytes_reversed(reversed);
}

inline void to_big_endian(const Words& value, uint8_t* bytes) {
  std::memcpy(bytes, with_bytes_reversed(value).data(), sizeof value);
}

}  // namespace pcmm
