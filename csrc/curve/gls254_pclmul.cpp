// GLS254 for x86-64 CPUs with AVX2 and PCLMULQDQ, but no VPCLMULQDQ.
#if defined(__x86_64__)

#include "curve/baseline.hpp"

PCMM_BEGIN_TARGET("avx2,pclmul")

#include "binary/avx2.hpp"
#include "curve/lane_backend.hpp"

template class pcmm::LaneBackend<pcmm::Clmul128>;

PCMM_END_TARGET

const pcmm::Backend& pcmm::gls254_pclmul_backend() {
  static constinit const LaneBackend<Clmul128> backend("gls254-pclmul");
  return backend;
}

#endif
