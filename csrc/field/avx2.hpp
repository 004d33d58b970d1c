// The 29-bit field on AVX2: eight lanes, multiplied as the even ones and then the odd ones.
#pragma once

#include <immintrin.h>

#include "field/radix29.hpp"

namespace pcmm {

struct Avx2Isa {
  using Lane = uint32_t;
  using Vector [[gnu::vector_size(32)]] = uint32_t;
  using Quad [[gnu::vector_size(16)]] = uint32_t;
  using Wide [[gnu::vector_size(32)]] = uint64_t;
  using Half = Vector;  // in the even lanes; the multiplier ignores the odd ones

  static constexpr size_t kLookUpBytes = 16;

  static bool any(Vector mask) { return _mm256_movemask_epi8(__m256i(mask)) != 0; }

  static Vector look_up_bytes(const uint8_t* table, Vector indices) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
    return Vector(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytes), __m256i(indices)));
  }

  static Vector join(Quad low, Quad high) {
    return Vector(_mm256_inserti128_si256(_mm256_castsi128_si256(__m128i(low)), __m128i(high), 1));
  }

  static void part(Vector a, Quad& low, Quad& high) {
    low = Quad(_mm256_castsi256_si128(__m256i(a)));
    high = Quad(_mm256_extracti128_si256(__m256i(a), 1));
  }

  // A load that starts one lane late brings the odd lanes down, with no shuffle.
  template <int odd, size_t kLimbs>
  static Half half(const Vector (&limbs)[kLimbs], size_t i) {
    if (odd == 0) return limbs[i];
    if (i + 1 == kLimbs) return Half(_mm256_shuffle_epi32(__m256i(limbs[i]), 0xf5));
    const char* late = reinterpret_cast<const char*>(limbs) + i * sizeof(Vector) + sizeof(Lane);
    return Half(_mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(late)));
  }

  static Wide product(Half a, Half b) { return Wide(_mm256_mul_epu32(__m256i(a), __m256i(b))); }

  template <int bits>
  static Half low(Wide a) {
    return Half(a & ((uint64_t{1} << bits) - 1));
  }

  template <int bits, int shift>
  static Wide shifted_low(Wide a) {
    return Wide(low<bits>(a)) << shift;
  }

  static Vector combine(Wide even, Wide odd) {
    return Vector(
        _mm256_blend_epi32(__m256i(even), _mm256_shuffle_epi32(__m256i(odd), 0xa0), 0xaa));
  }

  // Keeps a sum where it is written. Left free, compilers take all products first and spill them.
  static Wide pinned(Wide a) {
    __asm__ volatile("" : : "x"(a));
    return a;
  }

  // Has limbs read from memory again, rather than held in registers that the columns need.
  static void reload() { __asm__ volatile("" : : : "memory"); }
};

using Avx2 = Radix29<Avx2Isa>;

}  // namespace pcmm
