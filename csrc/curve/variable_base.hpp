// Multiplying many points by one secret scalar, in signed windows.
#pragma once

#include "curve/adder.hpp"

namespace pcmm {

template <class F>
void multiply_points(std::span<Affine> points, const Scalar& scalar) {
  constexpr size_t kWidth = 4;
  constexpr size_t kEntries = size_t{1} << (kWidth - 1);
  const size_t vectors = Point<F>::vectors_for(points.size());
  Adder<F> adder(vectors);

  // Row d holds d + 1 times each point.
  const Buffer<Point<F>> multiples(kEntries * vectors);
  Point<F>::load_all(points, multiples.data());
  for (size_t i = vectors; i < multiples.size(); ++i) {
    const size_t v = i % vectors;
    adder.template push<Guard::kDistinct>(multiples[i], multiples[i - vectors], multiples[v]);
    if (v == vectors - 1) adder.flush();
  }
  const auto look_up = [&](size_t index, const Buffer<Point<F>>& found) {
    const Digit digit = digit_of(scalar, index, kWidth);
    for (size_t v = 0; v < vectors; ++v) {
      Point<F> entry{};
      for (size_t d = 0; d < kEntries; ++d) {
        const auto here = every_lane<F>(zero_mask(digit.magnitude ^ (d + 1)));
        entry = Point<F>::select(here, multiples[d * vectors + v], entry);
      }
      found[v] = entry.negated_where(every_lane<F>(digit.negative));
    }
  };

  const SecretBuffer<Point<F>> sums(vectors);
  const SecretBuffer<Point<F>> terms(vectors);
  const auto add_to_sums = [&]<Guard guard>(const Buffer<Point<F>>& addends) {
    for (size_t v = 0; v < vectors; ++v) adder.template push<guard>(sums[v], sums[v], addends[v]);
    adder.flush();
  };
  size_t index = digit_count(kFullScalar, kWidth) - 1;
  look_up(index, sums);
  while (index-- > 0) {
    for (size_t i = 0; i < kWidth; ++i) add_to_sums.template operator()<Guard::kDistinct>(sums);
    look_up(index, terms);
    // A multiple of 16 is no digit but 0, and only the last sum can reach the group's order.
    if (index > 0) {
      add_to_sums.template operator()<Guard::kDistinct>(terms);
    } else {
      add_to_sums.template operator()<Guard::kComplete>(terms);
    }
  }
  Point<F>::store_all(sums.data(), points);
}

}  // namespace pcmm
