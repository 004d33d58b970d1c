// The binary field on AVX2: four lanes, multiplied all at once by VPCLMULQDQ, or two at a time by
// PCLMULQDQ.
#pragma once

#include <immintrin.h>

#include "binary/field.hpp"

namespace pcmm {

template <bool kWhole>
struct Clmul256Isa {
  using Vector [[gnu::vector_size(32)]] = uint64_t;
  using Wide = Carryless<Clmul256Isa>;  // the even lanes' products, and the odd ones'

  static constexpr size_t kBatch = 512;
  static constexpr size_t kRowEntries = 128;
  static constexpr size_t kLookUpBytes = 16;

  static Vector is_zero(Vector a) { return Vector(a == 0); }
  static bool any(Vector mask) { return _mm256_movemask_epi8(__m256i(mask)) != 0; }

  static Vector look_up_bytes(const uint8_t* table, Vector indices) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
    return Vector(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytes), __m256i(indices)));
  }

  [[gnu::always_inline]] static Wide multiply(Vector a, Vector b) {
    return {products<0x00>(__m256i(a), __m256i(b)), products<0x11>(__m256i(a), __m256i(b))};
  }

  // A square has a zero after each bit. Looking nibbles up spares the multiplier.
  [[gnu::always_inline]] static Wide square(Vector a) {
    const auto low = __m256i(look_up_bytes(kNibbleSquares, a & kLowNibbles));
    const auto high = __m256i(look_up_bytes(kNibbleSquares, a >> 4 & kLowNibbles));
    return {Vector(_mm256_unpacklo_epi8(low, high)), Vector(_mm256_unpackhi_epi8(low, high))};
  }

  static Vector low(const Wide& a) {
    return Vector(_mm256_unpacklo_epi64(__m256i(a.first), __m256i(a.second)));
  }

  static Vector high(const Wide& a) {
    return Vector(_mm256_unpackhi_epi64(__m256i(a.first), __m256i(a.second)));
  }

 private:
  template <int lanes>
  [[gnu::always_inline]] static Vector products(__m256i a, __m256i b) {
    if constexpr (kWhole) {
      return Vector(_mm256_clmulepi64_epi128(a, b, lanes));
    } else {
      const __m128i low =
          _mm_clmulepi64_si128(_mm256_castsi256_si128(a), _mm256_castsi256_si128(b), lanes);
      const __m128i high = _mm_clmulepi64_si128(_mm256_extracti128_si256(a, 1),
                                                _mm256_extracti128_si256(b, 1), lanes);
      return Vector(_mm256_set_m128i(high, low));
    }
  }
};

using Clmul256 = Binary254<Clmul256Isa<true>>;
using Clmul128 = Binary254<Clmul256Isa<false>>;

}  // namespace pcmm
