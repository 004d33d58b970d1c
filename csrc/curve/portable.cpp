// The backend for any 64-bit CPU.
#include "field/portable.hpp"

#include "curve/lane_backend.hpp"

const pcmm::Backend& pcmm::portable_backend() {
  static constinit const LaneBackend<Portable> backend("portable");
  return backend;
}
