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

inline constexpr int64_t kKnown = 24;

inline Job job_of(size_t threads) { return {threads, nullptr}; }

template <class Test>
void on_every_backend(const Curve& curve, Test test) {
  for (const Backend* backend : available_backends(curve)) {
    INFO("backend: ", std::string(backend->name()));
    test(*backend);
  }
}

inline const Curve& each_curve() {
  const Curve* curve = &kP256;
  SUBCASE("p256") { curve = &kP256; }
  SUBCASE("gls254") { curve = &kGls254; }
  return *curve;
}

// A test with this fixture runs once on each curve.
struct EachCurve {
  Scalar beside_order(int64_t offset) const {
    const oracle::Number size = {static_cast<uint64_t>(std::abs(offset))};
    const oracle::Number q = widened(order.q);
    return narrowed(offset < 0 ? oracle::minus(q, size) : oracle::plus(q, size));
  }

  // k times the generator, by the oracle, for |k| <= kKnown.
  Affine known(int64_t k) const {
    const auto widen = [](const Affine& a) { return oracle::Point{widened(a.x), widened(a.y)}; };
    static const auto on_p256 = oracle::multiples(widen(kP256.generator), kKnown);
    static const auto on_gls254 = oracle::binary::multiples(widen(kGls254.generator), kKnown);
    if (k == 0) return {};
    const auto& [x, y] = (&curve == &kP256 ? on_p256 : on_gls254).at(std::abs(k) - 1);
    if (k > 0) return {narrowed(x), narrowed(y)};
    return {narrowed(x),
            narrowed(&curve == &kP256 ? oracle::sub({}, y) : oracle::binary::add(x, y))};
  }

  template <class Test>
  void on_every_backend(Test test) const {
    pcmm::on_every_backend(curve, test);
  }

  const Curve& curve = each_curve();
  const Order& order = curve.order;
  const Backend& fastest = *available_backends(curve).front();
  const Backend& portable = &curve == &kP256 ? portable_backend() : gls254_portable_backend();
};

}  // namespace pcmm
