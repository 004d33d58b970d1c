// Multiplying many points by one secret scalar, in signed windows.
//
// The scalar is made odd, and written in odd digits from -31 to 31, so that no term is infinite.
// Every partial sum is then a multiple of 32 below the group's order, and so no term's equal or
// opposite. Only the last digit, and taking off what made the scalar odd, need a complete addition.
#pragma once

#include "curve/adder.hpp"
#include "curve/jacobian.hpp"
#include "field/abreast.hpp"

namespace pcmm {

template <class F>
class VariableBase {
 public:
  explicit VariableBase(std::span<const Affine> points)
      : vectors_(Point<F>::vectors_for(points.size())),
        adder_(vectors_),
        multiples_(kEntries * vectors_),
        sums_(vectors_),
        terms_(vectors_) {
    Point<F>::load_all(points, multiples_.data());
    for (size_t v = 0; v < vectors_; ++v) {
      adder_.template push<Guard::kDistinct>(terms_[v], multiples_[v], multiples_[v]);
    }
    for (size_t i = vectors_; i < multiples_.size(); ++i) {
      if (i % vectors_ == 0) adder_.flush();
      adder_.template push<Guard::kDistinct>(multiples_[i], multiples_[i - vectors_],
                                             terms_[i % vectors_]);
    }
    adder_.flush();
  }

  void multiply(const Scalar& scalar, std::span<Affine> products) {
    const SecretBuffer<Element> depths(vectors_);
    for (size_t first = 0; first < vectors_; first += kChains) climb(scalar, first, depths.data());
    make_affine(depths.all());
    for (size_t v = 0; v < vectors_; ++v) terms_[v] = look_up(scalar, 0, v);
    add_terms();
    const auto even = every_lane<F>(zero_mask(scalar[0] & 1));
    for (size_t v = 0; v < vectors_; ++v) {
      terms_[v] = Point<F>::select(even, multiples_[v].negated_where(even), {});
    }
    add_terms();
    Point<F>::store_all(sums_.data(), products);
  }

 private:
  using Element = typename F::Element;

  static constexpr size_t kChains = 2;
  static constexpr size_t kWidth = 5;
  static constexpr size_t kEntries = size_t{1} << (kWidth - 1);
  static constexpr size_t kTopDigit = (kFullScalar - 1) / kWidth;
  static_assert(kTopDigit * kWidth == kFullScalar - 1, "the top digit must be 1");

  // Reads every multiple, and gives the one for a digit.
  Point<F> look_up(const Scalar& scalar, size_t index, size_t vector) const {
    const uint64_t window = bits_at(scalar, index * kWidth, kWidth + 1);
    const uint64_t negative = zero_mask(window >> kWidth);
    const uint64_t position = (window ^ negative) / 2 % kEntries;
    Point<F> entry{};
    for (size_t d = 0; d < kEntries; ++d) {
      const auto here = every_lane<F>(zero_mask(position ^ d));
      entry = Point<F>::select(here, multiples_[d * vectors_ + vector], entry);
    }
    return entry.negated_where(every_lane<F>(negative));
  }

  // Sums all digits but the last, for a few vectors. Leaves x and w in `sums_`, and z in `depths`.
  void climb(const Scalar& scalar, size_t first, Element* depths) {
    const auto vector = [&](size_t chain) { return std::min(first + chain, vectors_ - 1); };
    Jacobian<Abreast<F, kChains>> sum;
    for (size_t chain = 0; chain < kChains; ++chain) {
      const Point<F>& point = multiples_[vector(chain)];
      sum.x[chain] = point.x;
      sum.w[chain] = F::reduce(F::add(point.y, point.y));
      sum.z[chain] = F::one();
    }
    for (size_t index = kTopDigit - 1;; --index) {
      for (size_t i = 0; i < kWidth; ++i) sum.twice();
      if (index == 0) break;
      std::array<Element, kChains> xs;
      std::array<Element, kChains> ys;
      for (size_t chain = 0; chain < kChains; ++chain) {
        const Point<F> term = look_up(scalar, index, vector(chain));
        xs[chain] = term.x;
        ys[chain] = term.y;
      }
      sum.add_distinct(xs, ys);
    }
    for (size_t chain = 0; chain < kChains; ++chain) {
      sums_[vector(chain)] = {sum.x[chain], sum.w[chain]};
      depths[vector(chain)] = sum.z[chain];
    }
  }

  // The quotient is 1 / 2z, or zero at infinity.
  void make_affine(std::span<const Element> depths) {
    Divider<F> reciprocals(vectors_);
    for (const Element& z : depths) {
      const auto infinite = F::is_zero(z);
      const Element finite_z = F::select(infinite, F::one(), z);
      reciprocals.push(F::select(infinite, Element{}, F::one()), F::add(finite_z, finite_z));
    }
    reciprocals.solve();
    for (size_t v = 0; v < vectors_; ++v) {
      const Element& half = reciprocals.quotient(v);
      const Element square = F::sqr(F::reduce(F::add(half, half)));
      sums_[v] = {F::mul(square, sums_[v].x), F::mul(F::mul(square, half), sums_[v].y)};
    }
  }

  void add_terms() {
    for (size_t v = 0; v < vectors_; ++v) {
      adder_.template push<Guard::kComplete>(sums_[v], sums_[v], terms_[v]);
    }
    adder_.flush();
  }

  size_t vectors_;
  Adder<F> adder_;
  SecretBuffer<Point<F>> multiples_;  // row d holds 2d + 1 times each point
  SecretBuffer<Point<F>> sums_;
  SecretBuffer<Point<F>> terms_;
};

}  // namespace pcmm
