// The backend for NEON, which every 64-bit ARM CPU has.
#if defined(__aarch64__)

#include "field/neon.hpp"

#include "curve/lane_backend.hpp"

const pcmm::Backend& pcmm::neon_backend() {
  static constinit const LaneBackend<Neon> backend("neon");
  return backend;
}

#endif
