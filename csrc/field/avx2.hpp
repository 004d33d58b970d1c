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

  static bool any(Vector mask) { return _mm256_movemask_epi8(__m256i(mask)) != 0; }

  static Vector permute(Vector a, Vector index) {
    return Vector(_mm256_permutevar8x32_epi32(__m256i(a), __m256i(index)));
  }

  static Vector join(Quad low, Quad high) {
    return Vector(_mm256_set_m128i(__m128i(high), __m128i(low)));
  }

  template <int odd>
  static Half half(Vector a) {
    return Half(Wide(a) >> 32 * odd);
  }

  static Wide product(Half a, Half b) { return Wide(_mm256_mul_epu32(__m256i(a), __m256i(b))); }
  static Half narrow(Wide a) { return Half(a); }

  static Vector combine(Half even, Half odd) {
    return Vector(_mm256_blend_epi32(__m256i(even), __m256i(Wide(odd) << 32), 0xaa));
  }

  // Keeps a sum where it is written. Left free, compilers take all products first and spill them.
  static Wide pinned(Wide a) {
    __asm__ volatile("" : "+x"(a));
    return a;
  }

  // Has limbs read from memory again, rather than held in registers that the columns need.
  static const Vector* reloaded(const Vector* limbs) {
    __asm__ volatile("" : "+r"(limbs));
    return limbs;
  }
};

using Avx2 = Radix29<Avx2Isa>;

}  // namespace pcmm
