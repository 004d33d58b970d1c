// Multiplying many points by one secret scalar, in signed windows.
//
// The curve splits the scalar into parts. Each is made odd, and written in odd digits from -31 to
// 31, so that no term is infinite. When a digit is added, its part's sum so far is an odd multiple
// of 32, and until the last digits the parts' sums are too small to stand for a multiple of the
// group's order. So no term meets its equal or opposite. Only the last digits, and taking off what
// made the parts odd, need a complete addition.
#pragma once

#include "curve/adder.hpp"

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
    const SecretBuffer<Parts> parts(1);
    parts[0] = L::split(scalar);
    const SecretBuffer<Element> depths(vectors_);
    for (size_t v = 0; v < vectors_; v += kChains) climb(parts[0], v, depths.data());
    make_affine(depths.all());
    for (size_t part = 0; part < L::kParts; ++part) {
      for (size_t v = 0; v < vectors_; ++v) terms_[v] = look_up(parts[0], part, 0, v);
      add_terms();
      const auto even = every_lane<F>(zero_mask(parts[0][part][0] & 1));
      for (size_t v = 0; v < vectors_; ++v) {
        terms_[v] = Point<F>::select(even, L::image(part, multiples_[v]).negated_where(even), {});
      }
      add_terms();
    }
    Point<F>::store_all(sums_.data(), products);
  }

 private:
  using L = Law<F>;
  using Element = typename F::Element;
  using Projective = typename L::Projective;
  using Parts = std::array<Scalar, L::kParts>;

  static constexpr size_t kChains = Projective::kChains;
  static constexpr size_t kWidth = 5;
  static constexpr size_t kEntries = size_t{1} << (kWidth - 1);
  static constexpr size_t kTopDigit = (L::kPartBits - 1) / kWidth;

  // Reads every multiple, and gives the one for a digit. The bit above a digit says that it is
  // positive, but above the top one lies the part's sign.
  Point<F> look_up(const Parts& parts, size_t part, size_t index, size_t vector) const {
    const uint64_t window = bits_at(parts[part], index * kWidth, kWidth + 1);
    const uint64_t negative = zero_mask(window >> kWidth ^ (index == kTopDigit ? 1 : 0));
    const uint64_t position = (window ^ negative) / 2 % kEntries;
    Point<F> entry{};
    for (size_t d = 0; d < kEntries; ++d) {
      const auto here = every_lane<F>(zero_mask(position ^ d));
      entry = Point<F>::select(here, multiples_[d * vectors_ + vector], entry);
    }
    return L::image(part, entry).negated_where(every_lane<F>(negative));
  }

  // Sums all digits but the last, for a few vectors. Leaves the numerators in `sums_`.
  void climb(const Parts& parts, size_t first, Element* depths) {
    const auto vector = [&](size_t chain) { return std::min(first + chain, vectors_ - 1); };
    const auto terms = [&](size_t part, size_t index) {
      typename Projective::Points points;
      for (size_t chain = 0; chain < kChains; ++chain) {
        points[chain] = look_up(parts, part, index, vector(chain));
      }
      return points;
    };
    Projective sum(terms(0, kTopDigit));
    for (size_t index = kTopDigit; index > 0; --index) {
      for (size_t part = index == kTopDigit ? 1 : 0; part < L::kParts; ++part) {
        sum.add_distinct(terms(part, index));
      }
      for (size_t i = 0; i < kWidth; ++i) sum.twice();
    }
    for (size_t chain = 0; chain < kChains; ++chain) {
      sums_[vector(chain)] = sum.numerators(chain);
      depths[vector(chain)] = sum.depth(chain);
    }
  }

  // At infinity the depth is zero, and so is what stands for its reciprocal.
  void make_affine(std::span<const Element> depths) {
    Divider<F> reciprocals(vectors_);
    for (const Element& depth : depths) {
      const auto infinite = F::is_zero(depth);
      reciprocals.push(F::select(infinite, Element{}, F::one()),
                       F::select(infinite, F::one(), depth));
    }
    reciprocals.solve();
    for (size_t v = 0; v < vectors_; ++v) {
      sums_[v] = Projective::affine(sums_[v], reciprocals.quotient(v));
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
