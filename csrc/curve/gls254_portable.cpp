// GLS254 for any 64-bit CPU.
#include "binary/portable.hpp"
#include "curve/lane_backend.hpp"

const pcmm::Backend& pcmm::gls254_portable_backend() {
  static constinit const LaneBackend<NoClmul> backend("gls254-portable");
  return backend;
}
