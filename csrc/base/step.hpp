// One step of an addition program: the planners write these, and the backends run them.
#pragma once

#include <cstdint>

namespace pcmm {

// slot[sum] = slot[a] ± slot[b], in one word. `a == b` marks a doubling, which never subtracts.
struct Step {
  static constexpr unsigned kSlotBits = 21;
  static constexpr uint32_t kSlots = 1U << kSlotBits;

  uint64_t word;

  static constexpr Step of(uint64_t sum, uint64_t a, uint64_t b, bool subtract) {
    return {sum | a << kSlotBits | b << 2 * kSlotBits | static_cast<uint64_t>(subtract) << 63};
  }

  constexpr uint32_t sum() const { return word % kSlots; }
  constexpr uint32_t a() const { return (word >> kSlotBits) % kSlots; }
  constexpr uint32_t b() const { return (word >> 2 * kSlotBits) % kSlots; }
  constexpr bool subtracts() const { return (word >> 63) != 0; }
  constexpr bool doubles() const { return a() == b(); }
};

}  // namespace pcmm
