// GLS254 for x86-64 CPUs with AVX-512 and VPCLMULQDQ.
#if defined(__x86_64__)

#include "curve/baseline.hpp"

PCMM_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vbmi,pclmul,vpclmulqdq")

#include "binary/avx512.hpp"
#include "curve/lane_backend.hpp"

template class pcmm::LaneBackend<pcmm::Clmul512>;

PCMM_END_TARGET

const pcmm::Backend& pcmm::gls254_avx512_backend() {
  static constinit const LaneBackend<Clmul512> backend("gls254-avx512");
  return backend;
}

#endif
