#if defined(__x86_64__)

#include "probe.hpp"

PCMM_BEGIN_TARGET("avx2")
#include "field/avx2.hpp"
#include "run_probe.hpp"
template void pcmm::run_probe<pcmm::Avx2>(std::span<const Operands>, Outcome*);
PCMM_END_TARGET

const pcmm::Probe pcmm::kAvx2Probe = {"avx2", 29, 261, false, run_probe<Avx2>};

#endif
