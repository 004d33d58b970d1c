// The binary field on ARM's PMULL: two lanes.
#pragma once

#include <arm_neon.h>

#include "binary/field.hpp"

namespace pcmm {

struct PmullIsa {
  using Vector = uint64x2_t;
  using Wide = Carryless<PmullIsa>;  // each lane's product

  static constexpr size_t kBatch = 512;
  static constexpr size_t kRowEntries = 128;
  static constexpr size_t kLookUpBytes = 64;

  static Vector is_zero(Vector a) { return vceqzq_u64(a); }
  static bool any(Vector mask) { return vmaxvq_u32(vreinterpretq_u32_u64(mask)) != 0; }

  static Vector look_up_bytes(const uint8_t* table, Vector indices) {
    return vreinterpretq_u64_u8(vqtbl4q_u8(vld1q_u8_x4(table), vreinterpretq_u8_u64(indices)));
  }

  [[gnu::always_inline]] static Wide multiply(Vector a, Vector b) {
    const poly64x2_t left = vreinterpretq_p64_u64(a);
    const poly64x2_t right = vreinterpretq_p64_u64(b);
    return {vreinterpretq_u64_p128(vmull_p64(vgetq_lane_p64(left, 0), vgetq_lane_p64(right, 0))),
            vreinterpretq_u64_p128(vmull_high_p64(left, right))};
  }

  [[gnu::always_inline]] static Wide square(Vector a) { return multiply(a, a); }

  static Vector low(const Wide& a) { return vzip1q_u64(a.first, a.second); }
  static Vector high(const Wide& a) { return vzip2q_u64(a.first, a.second); }
};

using Pmull = Binary254<PmullIsa>;

}  // namespace pcmm
