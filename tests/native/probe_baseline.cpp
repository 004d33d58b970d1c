// The fields that every CPU of an architecture runs.
#include "emulated_ifma.hpp"
#include "run_probe.hpp"

#if defined(__aarch64__)
#include "field/neon.hpp"
#endif

namespace pcmm {

const Probe kPortableProbe = {"portable", 64, 256, true, run_probe<Portable>};
const Probe kEmulatedIfmaProbe = {"emulated ifma", 52, 260, false,
                                  run_probe<Radix52<EmulatedIfma>>};
#if defined(__aarch64__)
const Probe kNeonProbe = {"neon", 29, 261, false, run_probe<Neon>};
#endif

}  // namespace pcmm
