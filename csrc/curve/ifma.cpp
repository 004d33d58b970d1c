// The backend for x86-64 CPUs with AVX-512 IFMA.
#if defined(__x86_64__)

#include "curve/baseline.hpp"

PCMM_BEGIN_TARGET("avx512f,avx512bw,avx512ifma,avx512vbmi")

#include "curve/lane_backend.hpp"
#include "field/ifma.hpp"

template class pcmm::LaneBackend<pcmm::Ifma>;

PCMM_END_TARGET

const pcmm::Backend& pcmm::ifma_backend() {
  static constinit const LaneBackend<Ifma> backend("ifma");
  return backend;
}

#endif
