// The 29-bit field on NEON: four lanes, multiplied as the low two and then the high two.
#pragma once

#include <arm_neon.h>

#include "field/radix29.hpp"

namespace pcmm {

struct NeonIsa {
  using Lane = uint32_t;
  using Vector = uint32x4_t;
  using Quad = uint32x4_t;
  using Wide = uint64x2_t;
  using Half = uint32x2_t;

  static constexpr size_t kLookUpBytes = 16;

  static bool any(Vector mask) { return vmaxvq_u32(mask) != 0; }

  static Vector look_up_bytes(const uint8_t* table, Vector indices) {
    return vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_u32(indices)));
  }

  // The upper lanes have a multiplication of their own, so they are left where they are.
  template <int high>
  static auto half(const Vector* limbs, size_t i) {
    if constexpr (high != 0) {
      return limbs[i];
    } else {
      return vget_low_u32(limbs[i]);
    }
  }

  static Wide product(Half a, Half b) { return vmull_u32(a, b); }
  static Wide product(Vector a, Vector b) { return vmull_high_u32(a, b); }

  // The low `bits` of a, as an operand of `product`, and shifted up. One instruction shifts down
  // and adds, so they go to the top first.
  template <int bits>
  static Half low(Wide a) {
    return vmovn_u64(a) & ((1U << bits) - 1);
  }

  template <int bits, int shift>
  static Wide shifted_low(Wide a) {
    return vshlq_n_u64(a, 64 - bits) >> (64 - bits - shift);
  }

  static Vector combine(Wide low, Wide high) {
    return vuzp1q_u32(vreinterpretq_u32_u64(low), vreinterpretq_u32_u64(high));
  }

  // Keeps a sum where it is written. Left free, compilers take all products first and spill them.
  static Wide pinned(Wide a) {
    __asm__ volatile("" : : "w"(a));
    return a;
  }

  // With 32 registers, the limbs can stay in them.
  static void reload() {}
};

using Neon = Radix29<NeonIsa>;

}  // namespace pcmm
