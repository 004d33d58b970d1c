// The 52-bit field on AVX-512 IFMA: eight lanes.
#pragma once

#include <immintrin.h>

#include "field/radix52.hpp"

namespace pcmm {

struct IfmaIsa {
  using Lane = uint64_t;
  using Vector [[gnu::vector_size(64)]] = uint64_t;
  using Quad [[gnu::vector_size(32)]] = uint64_t;

  static constexpr size_t kLookUpBytes = 64;

  static bool any(Vector mask) { return _mm512_test_epi64_mask(__m512i(mask), __m512i(mask)) != 0; }

  static Vector look_up_bytes(const uint8_t* table, Vector indices) {
    const __mmask64 wanted = _mm512_cmpge_epi8_mask(__m512i(indices), _mm512_setzero_si512());
    return Vector(
        _mm512_maskz_permutexvar_epi8(wanted, __m512i(indices), _mm512_load_si512(table)));
  }

  // This takes the zeroing form, for GCC 12 warns of the other's undefined operand.
  static Vector join(Quad low, Quad high) {
    return Vector(
        _mm512_maskz_inserti64x4(0xff, _mm512_castsi256_si512(__m256i(low)), __m256i(high), 1));
  }

  static void part(Vector a, Quad& low, Quad& high) {
    low = __builtin_shufflevector(a, a, 0, 1, 2, 3);
    high = __builtin_shufflevector(a, a, 4, 5, 6, 7);
  }

  static Vector add_low(Vector sum, Vector a, Vector b) {
    return Vector(_mm512_madd52lo_epu64(__m512i(sum), __m512i(a), __m512i(b)));
  }

  static Vector add_high(Vector sum, Vector a, Vector b) {
    return Vector(_mm512_madd52hi_epu64(__m512i(sum), __m512i(a), __m512i(b)));
  }
};

using Ifma = Radix52<IfmaIsa>;

}  // namespace pcmm
