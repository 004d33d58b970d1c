#include "elgamal/commitment.hpp"

#include <algorithm>
#include <mutex>
#include <vector>

#include "elgamal/random.hpp"
#include "scalar/modular.hpp"

namespace pcmm {
namespace {

// Straus's method: each point's digits pick from its own multiples, and all share the doublings.
constexpr size_t kWidth = 5;
constexpr size_t kEntries = size_t{1} << (kWidth - 1);
constexpr size_t kWindows = digit_count(kFullScalar, kWidth);

// Row i has i + 1 times each point.
std::vector<Affine> multiples_of(const Backend& backend, std::span<const Affine> points) {
  std::vector<Affine> multiples(points.begin(), points.end());
  std::vector<Affine> row = multiples;
  for (size_t i = 1; i < kEntries; ++i) {
    backend.add(row, points.data());
    multiples.insert(multiples.end(), row.begin(), row.end());
  }
  return multiples;
}

// Reads every multiple. A zero digit matches none, and so gives infinity.
Affine look_up(const Affine* multiples, size_t stride, Digit digit) {
  Affine term{};
  for (size_t i = 0; i < kEntries; ++i) {
    term = select(zero_mask(digit.magnitude ^ (i + 1)), multiples[i * stride], term);
  }
  return select(digit.negative, negated(term), term);
}

// Leaves in the first kWindows terms, for each window, the sum of every point times its digit.
void sum_windows(const Backend& backend, std::span<const Affine> points, const Scalar* scalars,
                 std::span<Affine> terms) {
  const std::vector<Affine> multiples = multiples_of(backend, points);
  for (size_t k = 0; k < terms.size(); ++k) {
    const size_t i = k / kWindows;
    terms[k] = look_up(&multiples[i], points.size(), digit_of(scalars[i], k % kWindows, kWidth));
  }
  for (size_t left = points.size(); left > 1; left -= left / 2) {
    backend.add(terms.first(left / 2 * kWindows), &terms[(left - left / 2) * kWindows]);
  }
}

uint64_t sums_to_infinity(const Job& job, const Backend& backend, std::span<const Affine> points,
                          const Scalar* scalars) {
  const SecretBuffer<Affine> windows(kWindows);
  std::ranges::fill(windows.all(), Affine{});
  std::mutex mutex;
  for_each_tile(job, points.size(), {32, 128}, [&](size_t begin, size_t size, Worker&) {
    const SecretBuffer<Affine> terms(size * kWindows);
    sum_windows(backend, points.subspan(begin, size), scalars + begin, terms.all());
    const std::lock_guard lock(mutex);
    backend.add(windows.all(), terms.data());
  });
  // One point has no use for vectors.
  const Backend& single = portable_backend();
  const std::span<Affine> sum = windows.all().last(1);
  for (size_t window = kWindows - 1; window-- > 0;) {
    for (size_t i = 0; i < kWidth; ++i) single.add(sum, sum.data());
    single.add(sum, &windows[window]);
  }
  return Portable::is_zero(sum[0].y);
}

}  // namespace

// The taps' equations are added up, each times a fresh secret factor.
uint64_t matches(const Job& job, const Backend& backend, std::span<const Scalar> r,
                 const ScalarMatrix& d, const Affine* bases, const Affine* commitments) {
  const size_t taps = d.columns;
  const SecretBuffer<Scalar> factors(taps);
  fill_random_scalars(factors.all());
  std::vector<Affine> points(bases, bases + d.rows);
  points.insert(points.end(), commitments, commitments + r.size() * taps);
  const SecretBuffer<Scalar> scalars(points.size());
  for (size_t output = 0; output < d.rows; ++output) {
    mod_q::ProductSum sum;
    for (size_t tap = 0; tap < taps; ++tap) sum.add(d.row(output)[tap], {factors[tap]});
    scalars[output] = mod_q::negate(sum.total());
  }
  for (size_t i = 0; i < r.size() * taps; ++i) {
    scalars[d.rows + i] = mod_q::multiply(r[i / taps], {factors[i % taps]});
  }
  const uint64_t matched = sums_to_infinity(job, backend, points, scalars.data());
  wipe_stack();
  return matched;
}

}  // namespace pcmm
