// GLS254 for x86-64 CPUs with AVX2 and VPCLMULQDQ.
#if defined(__x86_64__)

#include "curve/baseline.hpp"

PCMM_BEGIN_TARGET("avx2,pclmul,vpclmulqdq")

#include "binary/avx2.hpp"
#include "curve/lane_backend.hpp"

template class pcmm::LaneBackend<pcmm::Clmul256>;

PCMM_END_TARGET

const pcmm::Backend& pcmm::gls254_avx2_backend() {
  static constinit const LaneBackend<Clmul256> backend("gls254-avx2");
  return backend;
}

#endif
