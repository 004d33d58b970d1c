// The backend for x86-64 CPUs with AVX2.
#if defined(__x86_64__)

#include "curve/baseline.hpp"

PCMM_BEGIN_TARGET("avx2")

#include "curve/lane_backend.hpp"
#include "field/avx2.hpp"

template class pcmm::LaneBackend<pcmm::Avx2>;

PCMM_END_TARGET

const pcmm::Backend& pcmm::avx2_backend() {
  static constinit const LaneBackend<Avx2> backend("avx2");
  return backend;
}

#endif
