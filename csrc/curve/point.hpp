// A vector of affine points over a field F, one point in each lane.
#pragma once

#include "curve/baseline.hpp"

namespace pcmm {

template <class F>
struct Point {
  using Element = typename F::Element;
  using Vector = typename F::Vector;

  Element x;
  Element y;  // zero at infinity, as x is

  // Takes the first kLanes points. If there are fewer, the last one fills the spare lanes.
  static Point load(const Affine* points, size_t available) {
    std::array<Words, F::kLanes> xs;
    std::array<Words, F::kLanes> ys;
    for (size_t lane = 0; lane < F::kLanes; ++lane) {
      const Affine& point = points[std::min(lane, available - 1)];
      xs[lane] = point.x;
      ys[lane] = point.y;
    }
    return {F::from_words(xs), F::from_words(ys)};
  }

  void store(Affine* points, size_t room) const {
    const auto xs = F::to_words(x);
    const auto ys = F::to_words(y);
    for (size_t lane = 0; lane < std::min(F::kLanes, room); ++lane) {
      points[lane] = {xs[lane], ys[lane]};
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

  Point negated_where(Vector mask) const { return {x, F::select(mask, F::minus(Element{}, y), y)}; }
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
