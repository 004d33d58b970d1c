// The formulas of GLS254, over a binary field F. curve/p256_law.hpp describes the interface.
#pragma once

#include "curve/baseline.hpp"
#include "field/divider.hpp"

namespace pcmm {

template <class F>
struct Point;

template <class F>
class Gls254Law {
 public:
  using Element = typename F::Element;
  using Vector = typename F::Vector;

  static constexpr const Curve& kCurve = kGls254;

  // The one point with x = 0 has order 2, and is outside the group.
  static const Element& witness(const Point<F>& a) { return a.x; }

  static Element opposite_y(const Point<F>& a) { return a.x ^ a.y; }

  [[gnu::always_inline]] static Element chord_rise(const Point<F>& a, const Point<F>& b,
                                                   Vector subtract) {
    return a.y ^ b.y ^ F::masked(subtract, b.x);
  }

  // x^2 + y, over x.
  static Element tangent_rise(const Point<F>& a) { return F::sqr(a.x) ^ a.y; }
  static Element tangent_run(const Point<F>& a) { return a.x; }

  [[gnu::always_inline]] static Element sum_x(const Point<F>& a, const Point<F>& b,
                                              const Element& slope, const Element& square) {
    return square ^ slope ^ a.x ^ b.x ^ F::u();
  }

  [[gnu::always_inline]] static Element sum_y(const Point<F>& a, const Element& x,
                                              const Element& drop) {
    return drop ^ x ^ a.y;
  }

  // The key is the top limb of x. That is part of its multiple of u, which takes only the slope's.
  // The endomorphism keeps it, so a point shares its key with mu times itself. Such a hit is as one
  // by chance: a logarithm is confirmed on the whole point.
  [[gnu::always_inline]] static std::array<uint64_t, F::kLanes> sum_key(const Point<F>& a,
                                                                        const Point<F>& b,
                                                                        const Element& reciprocal,
                                                                        bool subtract) {
    using S = typename F::Subfield;
    const Element rise = subtract ? a.y ^ b.y ^ b.x : a.y ^ b.y;
    const auto slope = S::reduced(S::product(rise.plain(), reciprocal.of_u()) ^
                                  S::product(rise.of_u(), reciprocal.plain() ^ reciprocal.of_u()));
    const Vector top = S::canonical(S::sqr(slope) ^ slope ^ a.x.of_u() ^ b.x.of_u()).high;
    return std::bit_cast<std::array<uint64_t, F::kLanes>>(top);
  }

  // The endomorphism of Galbraith, Lin and Scott multiplies by mu, which halves the doublings.
  static constexpr size_t kParts = 2;
  static constexpr size_t kPartBits = 127;

  static std::array<Scalar, kParts> split(const Scalar& scalar) {
    return split_scalar(kCurve.order.reduce(scalar));
  }

  static Point<F> image(size_t part, const Point<F>& a) {
    if (part == 0) return a;
    const Element x = F::conjugate(a.x);
    return {x, F::conjugate(a.y) ^ F::times_u(x)};
  }

  // The affine point (x / z, y / z^2), as Lopez and Dahab have it. A product here is several in the
  // subfield, which fill each other's waits, so one chain is enough.
  class Projective {
   public:
    static constexpr size_t kChains = 1;
    using Points = std::array<Point<F>, kChains>;

    explicit Projective(const Points& points) : x_(points[0].x), y_(points[0].y), z_(F::one()) {}

    // Lange's formula, of 4 multiplications and 4 squarings.
    [[gnu::noinline]] void twice() {
      const Element run = F::mul(x_, z_);
      const Element xx = F::sqr(x_);
      const Element rise = xx ^ y_;
      const Element both = F::mul(run, rise);
      z_ = F::sqr(run);
      const Element drop = F::mul(F::sqr(xx), z_);
      x_ = F::sqr(rise) ^ both ^ F::times_u(z_);
      y_ = F::mul(z_ ^ both, x_) ^ drop;
    }

    // Al-Daoud's, of 8 and 5.
    [[gnu::noinline]] void add_distinct(const Points& others) {
      const Point<F>& other = others[0];
      const Element gap = F::mul(other.x, z_) ^ x_;
      const Element rise = F::mul(other.y, F::sqr(z_)) ^ y_;
      const Element run = F::mul(z_, gap);
      z_ = F::sqr(run);
      x_ = F::sqr(rise) ^ F::mul(run, rise ^ F::sqr(gap) ^ F::times_u(run));
      y_ = F::mul(F::mul(other.x, z_) ^ x_, F::mul(rise, run) ^ z_) ^
           F::mul(other.x ^ other.y, F::sqr(z_));
    }

    Point<F> numerators(size_t /*chain*/) const { return {x_, y_}; }
    Element depth(size_t /*chain*/) const { return z_; }

    static Point<F> affine(const Point<F>& numerators, const Element& reciprocal) {
      return {F::mul(numerators.x, reciprocal), F::mul(numerators.y, F::sqr(reciprocal))};
    }

   private:
    Element x_;
    Element y_;
    Element z_;
  };

  // The encoding of Pornin (ePrint 2022/1325): w = (y + b) / x + 1, which is the slope from the
  // point of order 2 to this one's opposite. Infinity has w = 0, and no other point does.
  static void compress(std::span<const Affine> points, Words* compressed) {
    const Element b = Point<F>::constant(kCurve.b);
    const auto push = [&](Divider<F>& slopes, size_t first) {
      const auto a = Point<F>::load(&points[first], points.size() - first);
      const Vector infinite = F::is_zero(a.x);
      slopes.push(F::masked(~infinite, a.x ^ a.y ^ b), F::select(infinite, F::one(), a.x));
    };
    divide_all(points.size(), push, [&](size_t first, const Element& w) {
      std::copy_n(F::to_words(w).begin(), std::min(F::kLanes, points.size() - first),
                  compressed + first);
    });
  }

  // That line meets the curve where x^2 + dx + b = 0, with d = w^2 + w + u, which is never zero. So
  // x = df, where f^2 + f = b / d^2. The two roots differ by d, whose trace is 1, so exactly one is
  // in the group: no w gives a point outside it, and no two give the same.
  static void decompress_vartime(std::span<Affine> points) {
    const Element b = Point<F>::constant(kCurve.b);
    const auto slope = [&](size_t first) {
      return Point<F>::load(&points[first], points.size() - first).x;
    };
    const auto middle = [](const Element& w) { return F::sqr(w) ^ w ^ F::u(); };
    const auto push = [&](Divider<F>& quotients, size_t first) {
      quotients.push(F::sqr(middle(slope(first))));
    };
    divide_all(points.size(), push, [&](size_t first, const Element& reciprocal) {
      const Element e = F::scaled(reciprocal, b.plain());
      std::array<Words, F::kLanes> roots = F::to_words(e);
      solve_quadratics_vartime(roots);
      const Element w = slope(first);
      const Element d = middle(w);
      const Element either = F::mul(d, F::from_words(roots));
      const Element x = either ^ F::masked(F::lacks_trace(either), d);
      const Point<F> point = {x, F::mul(w, x) ^ x ^ b};
      Point<F>::select(F::lacks_trace(e), point, {}).store(&points[first], points.size() - first);
    });
  }

 private:
  // Calls `push(divider, first)` for each vector of `count` points, and later `use(first,
  // quotient)`.
  template <class Push, class Use>
  static void divide_all(size_t count, Push push, Use use) {
    constexpr size_t kMost = F::kBatch * F::kLanes;
    Divider<F> divider(Point<F>::vectors_for(std::min(count, kMost)));
    for (size_t begin = 0; begin < count; begin += kMost) {
      const size_t end = std::min(begin + kMost, count);
      for (size_t first = begin; first < end; first += F::kLanes) push(divider, first);
      divider.solve();
      for (size_t first = begin; first < end; first += F::kLanes) {
        use(first, divider.quotient((first - begin) / F::kLanes));
      }
    }
  }
};

}  // namespace pcmm
