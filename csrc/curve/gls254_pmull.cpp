// GLS254 for 64-bit ARM CPUs with PMULL.
#if defined(__aarch64__)

#include "curve/baseline.hpp"

PCMM_BEGIN_TARGET(PCMM_PMULL_FEATURES)

#include "binary/pmull.hpp"
#include "curve/lane_backend.hpp"

template class pcmm::LaneBackend<pcmm::Pmull>;

PCMM_END_TARGET

const pcmm::Backend& pcmm::gls254_pmull_backend() {
  static constinit const LaneBackend<Pmull> backend("gls254-pmull");
  return backend;
}

#endif
