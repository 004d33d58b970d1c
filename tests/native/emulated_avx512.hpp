// The AVX-512 intrinsics that csrc/ uses, as Intel defines them, so that the backends `ifma` and
// `gls254-avx512` are tested on a CPU that lacks it. It is included before all else in their files.
#pragma once

#include <immintrin.h>

#include <cstdlib>

#include "curve/baseline.hpp"

namespace pcmm::emulated {

union Parts {
  __m512i whole;
  __m256i halves[2];
  __m128i quarters[4];
  uint64_t words[8];
  int8_t bytes[64];
};

inline uint8_t test(Parts a, Parts b) {
  uint8_t mask = 0;
  for (size_t i = 0; i < 8; ++i) mask |= int{(a.words[i] & b.words[i]) != 0} << i;
  return mask;
}

inline uint64_t at_least(Parts a, Parts b) {
  uint64_t mask = 0;
  for (size_t i = 0; i < 64; ++i) mask |= uint64_t{a.bytes[i] >= b.bytes[i]} << i;
  return mask;
}

[[gnu::noinline]] inline __m512i permute(uint64_t mask, Parts indices, Parts table) {
  Parts found;
  for (size_t i = 0; i < 64; ++i) {
    found.bytes[i] = (mask >> i & 1) != 0 ? table.bytes[indices.bytes[i] & 63] : 0;
  }
  return found.whole;
}

inline __m512i load_aligned(const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % 64 != 0) std::abort();
  return *static_cast<const __m512i*>(address);
}

inline __m512i insert(Parts a, __m256i half, size_t index) {
  a.halves[index] = half;
  return a.whole;
}

[[gnu::noinline]] inline __m512i add_product(Parts sum, Parts a, Parts b, int shift) {
  constexpr uint64_t kMask = (uint64_t{1} << 52) - 1;
  for (size_t i = 0; i < 8; ++i) {
    sum.words[i] += uint64_t(Uint128{a.words[i] & kMask} * (b.words[i] & kMask) >> shift) & kMask;
  }
  return sum.whole;
}

template <class Operation>
[[gnu::noinline]] __m512i by_quarters(Parts a, Parts b, Operation operation) {
  for (size_t i = 0; i < 4; ++i) a.quarters[i] = operation(a.quarters[i], b.quarters[i]);
  return a.whole;
}

}  // namespace pcmm::emulated

#undef PCMM_BEGIN_TARGET
#undef PCMM_END_TARGET
#define PCMM_BEGIN_TARGET(features)
#define PCMM_END_TARGET
#define __builtin_cpu_supports(feature) \
  (std::string_view(feature).starts_with("avx512") || __builtin_cpu_supports(feature))

#define PCMM_BY_QUARTERS(a, b, operation) \
  emulated::by_quarters({a}, {b}, [](__m128i left, __m128i right) { return operation; })

#undef _mm512_cmpge_epi8_mask
#undef _mm512_clmulepi64_epi128
#undef _mm512_maskz_inserti64x4
#define _mm512_setzero_si512() (__m512i{})
#define _mm512_load_si512 emulated::load_aligned
#define _mm512_test_epi64_mask(a, b) emulated::test({a}, {b})
#define _mm512_cmpge_epi8_mask(a, b) emulated::at_least({a}, {b})
#define _mm512_maskz_permutexvar_epi8(mask, indices, table) \
  emulated::permute(mask, {indices}, {table})
#define _mm512_madd52lo_epu64(sum, a, b) emulated::add_product({sum}, {a}, {b}, 0)
#define _mm512_madd52hi_epu64(sum, a, b) emulated::add_product({sum}, {a}, {b}, 52)
#define _mm512_clmulepi64_epi128(a, b, lanes) \
  PCMM_BY_QUARTERS(a, b, _mm_clmulepi64_si128(left, right, lanes))
#define _mm512_shuffle_epi8(a, b) PCMM_BY_QUARTERS(a, b, _mm_shuffle_epi8(left, right))
#define _mm512_unpacklo_epi8(a, b) PCMM_BY_QUARTERS(a, b, _mm_unpacklo_epi8(left, right))
#define _mm512_unpackhi_epi8(a, b) PCMM_BY_QUARTERS(a, b, _mm_unpackhi_epi8(left, right))
// The masks of these two are always full.
#define _mm512_maskz_broadcast_i32x4(mask, a) (emulated::Parts{.quarters = {a, a, a, a}}.whole)
#define _mm512_maskz_inserti64x4(mask, a, half, index) emulated::insert({a}, half, index)
#define _mm512_castsi256_si512(half) emulated::insert({__m512i{}}, half, 0)
