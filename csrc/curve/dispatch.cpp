// The one place that chooses among the backends.
#include <algorithm>
#include <chrono>
#include <limits>

#include "curve/backend.hpp"

namespace pcmm {

std::vector<const Backend*> available_backends() {
  std::vector<const Backend*> backends;
#if defined(__x86_64__)
  // These also check that the operating system saves the wide registers.
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512ifma")) {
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
