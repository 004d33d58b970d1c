// What the native tests share: seeded numbers, known points, and a loop over the backends.
#pragma once

#include <doctest/doctest.h>

#include <random>
#include <string>

#include "base/job.hpp"
#include "curve/backend.hpp"
#include "oracle.hpp"

namespace pcmm {

inline bool operator==(const Affine& a, const Affine& b) { return a.x == b.x && a.y == b.y; }

inline oracle::Number widened(const Words& w) { return {w[0], w[1], w[2], w[3]}; }
inline Words narrowed(const oracle::Number& n) { return {n[0], n[1], n[2], n[3]}; }

// NOLINTNEXTLINE(cert-msc*): a failure must come again
inline std::mt19937_64 seeded() { return std::mt19937_64(2025); }
inline Words random_words(std::mt19937_64& draw) { return {draw(), draw(), draw(), draw()}; }

inline int64_t random_within(std::mt19937_64& draw, int64_t bound) {
  return static_cast<int64_t>(draw() % (2 * bound + 1)) - bound;
}

inline Scalar beside_order(int64_t offset) {
  const oracle::Number size = {static_cast<uint64_t>(std::abs(offset))};
  const oracle::Number order = widened(kOrder);
  return narrowed(offset < 0 ? oracle::minus(order, size) : oracle::plus(order, size));
}

inline constexpr int64_t kKnown = 24;

// k times the generator, by the oracle, for |k| <= kKnown.
inline Affine known(int64_t k) {
  static const auto points =
      oracle::multiples({widened(kGenerator.x), widened(kGenerator.y)}, kKnown);
  if (k == 0) return {};
  const oracle::Point& point = points.at(std::abs(k) - 1);
  return {narrowed(point.x), narrowed(k < 0 ? oracle::sub({}, point.y) : point.y)};
}

inline Job job_of(size_t threads) { return {threads, nullptr}; }

template <class Test>
void on_every_backend(Test test) {
  for (const Backend* backend : available_backends()) {
    INFO("backend: ", std::string(backend->name()));
    test(*backend);
  }
}

}  // namespace pcmm
