// A vector of affine points over a field F, one point in each lane.
#pragma once

#include "curve/baseline.hpp"
#include "curve/gls254_law.hpp"
#include "curve/p256_law.hpp"

namespace pcmm {

// The formulas of the curve that lies over F.
template <class F>
using Law = std::conditional_t<Extension<F>, Gls254Law<F>, P256Law<F>>;

template <class F>
struct Point {
  using Element = typename F::Element;
  using Vector = typename F::Vector;

  Element x;
  Element y;  // zero at infinity, as x is

  // A coordinate, or a coefficient of the curve, in every lane.
  static Element constant(const Words& value) {
    std::array<Words, F::kLanes> values;
    values.fill(value);
    return F::from_words(values);
  }

  // Takes the first kLanes points. If there are fewer, the last one fills the spare lanes.
  static Point load(const Affine* points, size_t available) {
    std::array<const Affine*, F::kLanes> from;
    for (size_t lane = 0; lane < F::kLanes; ++lane) {
      from[lane] = &points[std::min(lane, available - 1)];
    }
    if constexpr (Extension<F>) {  // whose limbs are plain words
      Point point;
      F::gather(from.data(), point.x, point.y);
      return point;
    } else {
      std::array<Words, F::kLanes> xs;
      std::array<Words, F::kLanes> ys;
      for (size_t lane = 0; lane < F::kLanes; ++lane) {
        xs[lane] = from[lane]->x;
        ys[lane] = from[lane]->y;
      }
      return {F::from_words(xs), F::from_words(ys)};
    }
  }

  void store(Affine* points, size_t room) const {
    if constexpr (Extension<F>) {
      Affine spare;
      std::array<Affine*, F::kLanes> to;
      for (size_t lane = 0; lane < F::kLanes; ++lane)
        to[lane] = lane < room ? &points[lane] : &spare;
      F::scatter(F::canonical(x), F::canonical(y), to.data());
    } else {
      const auto xs = F::to_words(x);
      const auto ys = F::to_words(y);
      for (size_t lane = 0; lane < std::min(F::kLanes, room); ++lane) {
        points[lane] = {xs[lane], ys[lane]};
      }
    }
  }

  static size_t vectors_for(size_t points) { return ceil_div(points, F::kLanes); }

  static void load_all(std::span<const Affine> points, Point* vectors) {
    for (size_t i = 0; i < points.size(); i += F::kLanes) {
      *vectors++ = load(&points[i], points.size() - i);
    }
  }

  static void store_all(const Point* vectors, std::span<Affine> points) {
    for (size_t i = 0; i < points.size(); i += F::kLanes) {
      (vectors++)->store(&points[i], points.size() - i);
    }
  }

  static Point select(Vector mask, const Point& yes, const Point& no) {
    return {F::select(mask, yes.x, no.x), F::select(mask, yes.y, no.y)};
  }

  Vector is_infinite() const { return F::is_zero(Law<F>::witness(*this)); }
  // Set in every lane that is infinite, and rarely in another.
  Vector may_be_infinite() const { return F::may_be_zero(Law<F>::witness(*this)); }

  Point negated_where(Vector mask) const {
    return {x, F::select(mask, Law<F>::opposite_y(*this), y)};
  }
};

// The vector with `value` in every lane.
template <class F>
typename F::Vector every_lane(uint64_t value) {
  return typename F::Vector{} + static_cast<typename F::Lane>(value);
}

// The vector of the first kLanes values.
template <class F>
typename F::Vector from_lanes(const typename F::Lane* values) {
  typename F::Vector vector;
  std::memcpy(&vector, values, sizeof vector);
  return vector;
}

}  // namespace pcmm
