#if defined(__x86_64__)

#include "probe.hpp"

PCMM_BEGIN_TARGET("avx512f,avx512bw,avx512ifma,avx512vbmi")
#include "field/ifma.hpp"
#include "run_probe.hpp"
template void pcmm::run_probe<pcmm::Ifma>(std::span<const Operands>, Outcome*);
PCMM_END_TARGET

const pcmm::Probe pcmm::kIfmaProbe = {"ifma", 52, 260, false, run_probe<Ifma>};

#endif
