// The fields that every CPU of an architecture runs.
#include "field/radix52.hpp"
#include "run_probe.hpp"

#if defined(__aarch64__)
#include "field/neon.hpp"
#endif

namespace pcmm {
namespace {

// IFMA's two instructions as Intel defines them, so that its field is tested on any machine.
struct EmulatedIfma {
  using Lane = uint64_t;
  using Vector [[gnu::vector_size(16)]] = uint64_t;
  using Quad [[gnu::vector_size(32)]] = uint64_t;

  static bool any(Vector mask) { return (mask[0] | mask[1]) != 0; }
  static Vector add_low(Vector sum, Vector a, Vector b) { return sum + part(a, b, 0); }
  static Vector add_high(Vector sum, Vector a, Vector b) { return sum + part(a, b, 52); }

  static Vector part(Vector a, Vector b, int shift) {
    constexpr Lane kMask = (Lane{1} << 52) - 1;
    const auto lane = [&](int i) { return Lane(Uint128{a[i] & kMask} * (b[i] & kMask) >> shift); };
    return Vector{lane(0), lane(1)} & kMask;
  }
};

}  // namespace

const Probe kPortableProbe = {"portable", 64, 256, true, run_probe<Portable>};
const Probe kEmulatedIfmaProbe = {"emulated ifma", 52, 260, false,
                                  run_probe<Radix52<EmulatedIfma>>};
#if defined(__aarch64__)
const Probe kNeonProbe = {"neon", 29, 261, false, run_probe<Neon>};
#endif

}  // namespace pcmm
