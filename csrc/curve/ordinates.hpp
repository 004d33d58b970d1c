// Finding a point's y from its x, which takes a square root.
#pragma once

#include "curve/point.hpp"

namespace pcmm {

template <class F>
class Ordinates {
 public:
  // Gives each x one of its two y, or y = 0 if no point has that x.
  static void solve(std::span<Affine> points) {
    const Element b = Point<F>::load(std::array{Affine{kCurveB, {}}}.data(), 1).x;
    for (size_t begin = 0; begin < points.size(); begin += kChains * F::kLanes) {
      const auto tile = points.subspan(begin, std::min(kChains * F::kLanes, points.size() - begin));
      Chains squares;
      for (size_t i = 0; i < kChains; ++i) {
        std::array<Words, F::kLanes> xs;
        for (size_t lane = 0; lane < F::kLanes; ++lane) {
          xs[lane] = tile[std::min(i * F::kLanes + lane, tile.size() - 1)].x;
        }
        const Element x = F::from_words(xs);
        const Element cube = F::reduce(F::add(F::mul(x, F::sqr(x)), b));
        squares[i] = F::minus(cube, F::reduce(F::add(F::add(x, x), x)));
      }
      const Chains roots = square_roots(squares);
      for (size_t i = 0; i < Point<F>::vectors_for(tile.size()); ++i) {
        const auto exact = F::is_zero(F::minus(F::sqr(roots[i]), squares[i]));
        const auto ys = F::to_words(F::select(exact, roots[i], Element{}));
        for (size_t lane = 0; lane < std::min(F::kLanes, tile.size() - i * F::kLanes); ++lane) {
          tile[i * F::kLanes + lane].y = ys[lane];
        }
      }
    }
  }

 private:
  using Element = typename F::Element;

  // Each squaring waits for the one before, so a few roots are taken side by side.
  static constexpr size_t kChains = 3;
  using Chains = std::array<Element, kChains>;

  // Raises to (p + 1) / 4 = (((2^32 - 1) 2^32 + 1) 2^96 + 1) 2^94, which gives a root of a square.
  static Chains square_roots(const Chains& squares) {
    Chains powers = squares;
    for (size_t ones = 1; ones < 32; ones *= 2) {
      const Chains factors = powers;
      multiply(square(powers, ones), factors);
    }
    multiply(square(powers, 32), squares);
    multiply(square(powers, 96), squares);
    return square(powers, 94);
  }

  static Chains& square(Chains& powers, size_t times) {
    for (; times > 0; --times) {
#pragma GCC unroll 4
      for (Element& power : powers) F::sqr_into(power, power);
    }
    return powers;
  }

  static void multiply(Chains& powers, const Chains& factors) {
    for (size_t i = 0; i < kChains; ++i) F::mul_into(powers[i], powers[i], factors[i]);
  }
};

}  // namespace pcmm
