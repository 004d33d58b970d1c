// The binary field on AVX-512 with VPCLMULQDQ: eight lanes.
#pragma once

#include <immintrin.h>

#include "binary/field.hpp"

namespace pcmm {

struct Clmul512Isa {
  using Vector [[gnu::vector_size(64)]] = uint64_t;
  using Wide = Carryless<Clmul512Isa>;  // the even lanes' products, and the odd ones'

  static constexpr size_t kBatch = 128;
  static constexpr size_t kRowEntries = 256;
  static constexpr size_t kLookUpBytes = 64;

  static Vector is_zero(Vector a) { return Vector(a == 0); }
  static bool any(Vector mask) { return _mm512_test_epi64_mask(__m512i(mask), __m512i(mask)) != 0; }

  static Vector look_up_bytes(const uint8_t* table, Vector indices) {
    const __mmask64 wanted = _mm512_cmpge_epi8_mask(__m512i(indices), _mm512_setzero_si512());
    return Vector(
        _mm512_maskz_permutexvar_epi8(wanted, __m512i(indices), _mm512_load_si512(table)));
  }

  [[gnu::always_inline]] static Wide multiply(Vector a, Vector b) {
    return {Vector(_mm512_clmulepi64_epi128(__m512i(a), __m512i(b), 0x00)),
            Vector(_mm512_clmulepi64_epi128(__m512i(a), __m512i(b), 0x11))};
  }

  // A square has a zero after each bit. Looking nibbles up spares the multiplier.
  [[gnu::always_inline]] static Wide square(Vector a) {
    const __m128i table = _mm_loadu_si128(reinterpret_cast<const __m128i*>(kNibbleSquares));
    const __m512i squares = _mm512_maskz_broadcast_i32x4(0xffff, table);
    const __m512i low = _mm512_shuffle_epi8(squares, __m512i(a & kLowNibbles));
    const __m512i high = _mm512_shuffle_epi8(squares, __m512i(a >> 4 & kLowNibbles));
    return {Vector(_mm512_unpacklo_epi8(low, high)), Vector(_mm512_unpackhi_epi8(low, high))};
  }

  static Vector low(const Wide& a) {
    return __builtin_shufflevector(a.first, a.second, 0, 8, 2, 10, 4, 12, 6, 14);
  }
  static Vector high(const Wide& a) {
    return __builtin_shufflevector(a.first, a.second, 1, 9, 3, 11, 5, 13, 7, 15);
  }
};

using Clmul512 = Binary254<Clmul512Isa>;

}  // namespace pcmm
