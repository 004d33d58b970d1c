// The one place that chooses among the backends.
#include <algorithm>
#include <chrono>
#include <limits>

#include "curve/backend.hpp"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace pcmm {
namespace {

std::vector<const Backend*> p256_backends() {
  std::vector<const Backend*> backends;
#if defined(__x86_64__)
  // These also check that the operating system saves the wide registers.
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512ifma") && __builtin_cpu_supports("avx512vbmi")) {
    backends.push_back(&ifma_backend());
  }
  if (__builtin_cpu_supports("avx2")) backends.push_back(&avx2_backend());
#endif
  backends.push_back(&portable_backend());
#if defined(__aarch64__)
  // Some ARM cores have a slow 64-bit multiplier and some a fast one, so a short trial decides.
  constexpr size_t kTrialRounds = 200;
  const bool neon_wins = seconds_per_multiplication(neon_backend(), kTrialRounds) <
                         seconds_per_multiplication(portable_backend(), kTrialRounds);
  backends.insert(neon_wins ? backends.begin() : backends.end(), &neon_backend());
#endif
#if defined(PCMM_MIRACL)
  backends.push_back(&miracl_backend());  // not constant-time, so never first
#endif
  return backends;
}

#if defined(__aarch64__)
// A Raspberry Pi 5 has it, and a Pi 4 does not. Every ARM CPU of Apple's has.
bool has_pmull() {
#if defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_PMULL) != 0;
#elif defined(__APPLE__)
  return true;
#else
  return false;
#endif
}
#endif

std::vector<const Backend*> gls254_backends() {
  std::vector<const Backend*> backends;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("pclmul") && __builtin_cpu_supports("avx2")) {
    if (__builtin_cpu_supports("vpclmulqdq")) {
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vbmi")) {
        backends.push_back(&gls254_avx512_backend());
      }
      backends.push_back(&gls254_avx2_backend());
    }
    backends.push_back(&gls254_pclmul_backend());
  }
#elif defined(__aarch64__)
  if (has_pmull()) backends.push_back(&gls254_pmull_backend());
#endif
  backends.push_back(&gls254_portable_backend());
  return backends;
}

}  // namespace

std::vector<const Backend*> available_backends(const Curve& curve) {
  return &curve == &kP256 ? p256_backends() : gls254_backends();
}

double seconds_per_multiplication(const Backend& backend, size_t rounds) {
  using Clock = std::chrono::steady_clock;
  double least = std::numeric_limits<double>::infinity();
  for (int trial = 0; trial < 7; ++trial) {
    const Clock::time_point start = Clock::now();
    backend.exercise(rounds);
    least = std::min(least, std::chrono::duration<double>(Clock::now() - start).count());
  }
  return least / static_cast<double>(rounds * backend.lanes());
}

}  // namespace pcmm
