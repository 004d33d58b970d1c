// The instructions of the IFMA field as Intel defines them, so that it is tested on any machine.
#pragma once

#include "field/radix52.hpp"

namespace pcmm {

struct EmulatedIfma {
  using Lane = uint64_t;
  using Vector [[gnu::vector_size(16)]] = uint64_t;
  using Quad [[gnu::vector_size(32)]] = uint64_t;

  static constexpr size_t kLookUpBytes = 16;

  static bool any(Vector mask) { return (mask[0] | mask[1]) != 0; }
  static Vector add_low(Vector sum, Vector a, Vector b) { return sum + part(a, b, 0); }
  static Vector add_high(Vector sum, Vector a, Vector b) { return sum + part(a, b, 52); }

  static Vector look_up_bytes(const uint8_t* table, Vector indices) {
    auto bytes = std::bit_cast<std::array<uint8_t, sizeof indices>>(indices);
    for (uint8_t& byte : bytes) byte = byte < 128 ? table[byte % 16] : 0;
    return std::bit_cast<Vector>(bytes);
  }

  static Vector part(Vector a, Vector b, int shift) {
    constexpr Lane kMask = (Lane{1} << 52) - 1;
    const auto lane = [&](int i) { return Lane(Uint128{a[i] & kMask} * (b[i] & kMask) >> shift); };
    return Vector{lane(0), lane(1)} & kMask;
  }
};

}  // namespace pcmm
