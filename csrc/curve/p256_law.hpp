// The formulas of P-256, over a field F. This is also the model of what a curve's law gives to the
// algorithms of curve/, which know no formula themselves.
#pragma once

#include "curve/baseline.hpp"
#include "field/abreast.hpp"
#include "field/divider.hpp"

namespace pcmm {

template <class F>
struct Point;

template <class F>
class P256Law {
 public:
  using Element = typename F::Element;
  using Loose = typename F::Loose;
  using Vector = typename F::Vector;

  static constexpr const Curve& kCurve = kP256;

  // A coordinate that is zero at infinity alone.
  static const Element& witness(const Point<F>& a) { return a.y; }

  static Element opposite_y(const Point<F>& a) { return F::minus(Element{}, a.y); }

  // The chord from a to b, or to -b in the lanes of `subtract`, rises so far over a.x - b.x.
  [[gnu::always_inline]] static Loose chord_rise(const Point<F>& a, const Point<F>& b,
                                                 Vector subtract) {
    return F::add_or_sub(subtract, a.y, b.y);
  }

  // 3x^2 - 3, over 2y.
  static Loose tangent_rise(const Point<F>& a) {
    const Element third = F::minus(F::sqr(a.x), F::one());
    return F::add(F::add(third, third), third);
  }

  static Loose tangent_run(const Point<F>& a) { return F::add(a.y, a.y); }

  // The x of a sum, given the slope and its square.
  [[gnu::always_inline]] static Element sum_x(const Point<F>& a, const Point<F>& b,
                                              const Element& /*slope*/, const Element& square) {
    return F::minus(square, a.x, b.x);
  }

  // Its y, given that x and the slope times a.x - x.
  [[gnu::always_inline]] static Element sum_y(const Point<F>& a, const Element& /*x*/,
                                              const Element& drop) {
    return F::minus(drop, a.y);
  }

  // A word of the x of a + b, or of a - b, given 1 / (a.x - b.x).
  [[gnu::always_inline]] static std::array<uint64_t, F::kLanes> sum_key(const Point<F>& a,
                                                                        const Point<F>& b,
                                                                        const Element& reciprocal,
                                                                        bool subtract) {
    const Loose rise = subtract ? F::add(a.y, b.y) : F::sub(a.y, b.y);
    return F::low_words(F::minus(F::sqr(F::mul(reciprocal, rise)), a.x, b.x));
  }

  // A scalar is the sum of kParts parts, each of kPartBits and a sign, where part i multiplies
  // `image(i, point)`. Here there is no shortcut, so the one part is the scalar.
  static constexpr size_t kParts = 1;
  static constexpr size_t kPartBits = kFullScalar;
  static std::array<Scalar, kParts> split(const Scalar& scalar) { return {scalar}; }
  static Point<F> image(size_t /*part*/, const Point<F>& a) { return a; }

  // kChains vectors of points that double and add with no inversion. Each is the affine point
  // (x / z^2, w / 2z^3): w is twice Jacobi's Y, which spares a doubling most of its small
  // multiples. At infinity z is zero, and stays so.
  class Projective {
   public:
    static constexpr size_t kChains = 2;
    using Points = std::array<Point<F>, kChains>;

    explicit Projective(const Points& points) {
      for (size_t chain = 0; chain < kChains; ++chain) {
        x_[chain] = points[chain].x;
        w_[chain] = F::reduce(F::add(points[chain].y, points[chain].y));
        z_[chain] = F::one();
      }
    }

    // 4 multiplications and 4 squarings, as the curve has a = -3.
    [[gnu::noinline]] void twice() {
      const Elements zz = A::sqr(z_);
      const Elements ww = A::sqr(w_);
      const Elements third = A::mul(A::reduce(A::sub(x_, zz)), A::add(x_, zz));
      const Elements xww = A::mul(x_, ww);
      z_ = A::mul(z_, w_);
      const Elements rise = A::reduce(A::add(A::add(third, third), third));
      const Elements wwww = A::sqr(ww);
      x_ = A::reduce(A::sub(A::sub(A::sqr(rise), xww), xww));
      const Elements half = A::mul(rise, A::sub(xww, x_));
      w_ = A::reduce(A::sub(A::add(half, half), wwww));
    }

    // Adds affine points that are finite, and neither these nor their opposites.
    [[gnu::noinline]] void add_distinct(const Points& others) {
      Elements other_x;
      Elements other_y;
      for (size_t chain = 0; chain < kChains; ++chain) {
        other_x[chain] = others[chain].x;
        other_y[chain] = others[chain].y;
      }
      const Elements zz = A::sqr(z_);
      const Elements run = A::reduce(A::sub(A::mul(zz, other_x), x_));
      const Elements rise = A::reduce(A::sub(A::mul(A::mul(zz, z_), A::add(other_y, other_y)), w_));
      const Elements two_runs = A::reduce(A::add(run, run));
      const Elements square = A::sqr(two_runs);
      z_ = A::mul(z_, two_runs);
      const Elements cube = A::mul(square, run);
      const Elements scaled = A::mul(square, x_);
      x_ = A::reduce(A::sub(A::sub(A::sqr(rise), cube), A::reduce(A::add(scaled, scaled))));
      const Elements y = A::reduce(A::sub(A::mul(rise, A::sub(scaled, x_)), A::mul(w_, cube)));
      w_ = A::reduce(A::add(y, y));
    }

    // `affine` makes one chain's points of their numerators and of one over their depth.
    Point<F> numerators(size_t chain) const { return {x_[chain], w_[chain]}; }
    Element depth(size_t chain) const { return F::reduce(F::add(z_[chain], z_[chain])); }

    static Point<F> affine(const Point<F>& numerators, const Element& reciprocal) {
      const Element square = F::sqr(F::reduce(F::add(reciprocal, reciprocal)));
      return {F::mul(square, numerators.x), F::mul(F::mul(square, reciprocal), numerators.y)};
    }

   private:
    using A = Abreast<F, kChains>;
    using Elements = typename A::Element;

    Elements x_;
    Elements w_;
    Elements z_;
  };

  // These two are a backend's. A point compresses to its x, and y takes a square root.
  static void compress(std::span<const Affine> points, Words* compressed) {
    for (const Affine& point : points) *compressed++ = point.x;
  }

  static void decompress_vartime(std::span<Affine> points) {
    const Element b = Point<F>::constant(kCurve.b);
    for (size_t begin = 0; begin < points.size(); begin += kRoots * F::kLanes) {
      const auto tile = points.subspan(begin, std::min(kRoots * F::kLanes, points.size() - begin));
      Roots squares;
      for (size_t i = 0; i < kRoots; ++i) {
        std::array<Words, F::kLanes> xs;
        for (size_t lane = 0; lane < F::kLanes; ++lane) {
          xs[lane] = tile[std::min(i * F::kLanes + lane, tile.size() - 1)].x;
        }
        const Element x = F::from_words(xs);
        const Element cube = F::reduce(F::add(F::mul(x, F::sqr(x)), b));
        squares[i] = F::minus(cube, F::reduce(F::add(F::add(x, x), x)));
      }
      const Roots roots = square_roots(squares);
      for (size_t i = 0; i < Point<F>::vectors_for(tile.size()); ++i) {
        const auto exact = F::is_zero(F::minus(F::sqr(roots[i]), squares[i]));
        const auto ys = F::to_words(F::select(exact, roots[i], Element{}));
        for (size_t lane = 0; lane < std::min(F::kLanes, tile.size() - i * F::kLanes); ++lane) {
          Affine& point = tile[i * F::kLanes + lane];
          point = ys[lane] == Words{} ? Affine{} : Affine{point.x, ys[lane]};
        }
      }
    }
  }

 private:
  // Each squaring waits for the one before, so a few roots are taken side by side.
  static constexpr size_t kRoots = 3;
  using Roots = std::array<Element, kRoots>;

  // Raises to (p + 1) / 4 = (((2^32 - 1) 2^32 + 1) 2^96 + 1) 2^94, which gives a root of a square.
  static Roots square_roots(const Roots& squares) {
    Roots powers = squares;
    for (size_t ones = 1; ones < 32; ones *= 2) {
      const Roots factors = powers;
      multiply(square(powers, ones), factors);
    }
    multiply(square(powers, 32), squares);
    multiply(square(powers, 96), squares);
    return square(powers, 94);
  }

  static Roots& square(Roots& powers, size_t times) {
    for (; times > 0; --times) {
#pragma GCC unroll 4
      for (Element& power : powers) F::sqr_into(power, power);
    }
    return powers;
  }

  static void multiply(Roots& powers, const Roots& factors) {
    for (size_t i = 0; i < kRoots; ++i) F::mul_into(powers[i], powers[i], factors[i]);
  }
};

}  // namespace pcmm
