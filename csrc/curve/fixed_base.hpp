// Multiplying one point by many secret scalars, with a table and no doublings.
#pragma once

#include "curve/adder.hpp"
#include "curve/backend.hpp"

namespace pcmm {

// Row i of the table holds d * 2^(7i) * base for d = 1 to 64, across the lanes of its vectors. A
// product is the sum of one entry from each row.
template <class F>
class FixedBase final : public BaseTable {
 public:
  FixedBase(const Backend& backend, const Affine& base) : table_(kRows * kRowVectors) {
    const SecretBuffer<Affine> powers(kRows);
    powers[0] = base;
    for (size_t row = 1; row < kRows; ++row) {
      powers[row] = powers[row - 1];
      for (size_t i = 0; i < kWidth; ++i) backend.add({&powers[row], 1}, &powers[row]);
    }
    const SecretBuffer<Affine> multiples(kRows);
    std::ranges::fill(multiples.all(), Affine{});
    const SecretBuffer<Affine> entries(kRows * kEntries);
    for (size_t d = 0; d < kEntries; ++d) {
      backend.add(multiples.all(), powers.data());
      for (size_t row = 0; row < kRows; ++row) entries[row * kEntries + d] = multiples[row];
    }
    Point<F>::load_all(entries.all(), table_.data());
  }

  void multiply(std::span<const Scalar> scalars, size_t bits, Affine* products) const override {
    const size_t rows = digit_count(bits, kWidth);
    const size_t stride = std::min(Point<F>::vectors_for(scalars.size()), 4 * F::kBatch / rows);
    const SecretBuffer<Point<F>> terms(rows * stride);
    Adder<F> adder(terms.size());
    for (size_t begin = 0; begin < scalars.size(); begin += stride * F::kLanes) {
      const auto tile =
          scalars.subspan(begin, std::min(stride * F::kLanes, scalars.size() - begin));
      const size_t vectors = Point<F>::vectors_for(tile.size());
      for (size_t row = 0; row < rows; ++row) {
        for (size_t v = 0; v < vectors; ++v) {
          terms[row * vectors + v] = look_up(row, tile.subspan(v * F::kLanes));
        }
      }
      sum_rows(adder, terms.data(), rows, vectors);
      Point<F>::store_all(terms.data(), {products + begin, tile.size()});
    }
  }

 private:
  static constexpr size_t kWidth = 7;
  static constexpr size_t kEntries = size_t{1} << (kWidth - 1);
  static constexpr size_t kRows = digit_count(kFullScalar, kWidth);
  static constexpr size_t kRowVectors = kEntries / F::kLanes;

  // Reads the whole row. A zero digit matches no entry, and so gives infinity.
  Point<F> look_up(size_t row, std::span<const Scalar> scalars) const {
    using Lane = typename F::Lane;
    Lane positions[F::kLanes];
    Lane signs[F::kLanes];
    for (size_t lane = 0; lane < F::kLanes; ++lane) {
      const Digit digit = digit_of(scalars[std::min(lane, scalars.size() - 1)], row, kWidth);
      positions[lane] = static_cast<Lane>(digit.magnitude - 1);
      signs[lane] = static_cast<Lane>(digit.negative);
    }
    const auto position = from_lanes<F>(positions);
    const Point<F>* entries = &table_[row * kRowVectors];
    const auto scan = [&](typename F::Element Point<F>::* coordinate) {
      typename F::Element found{};
      for (Lane v = 0; v < kRowVectors; ++v) {
        const auto here = F::equal(position / F::kLanes, v);
        found = F::select(here, F::permute(entries[v].*coordinate, position), found);
      }
      return found;
    };
    return Point<F>{scan(&Point<F>::x), scan(&Point<F>::y)}.negated_where(from_lanes<F>(signs));
  }

  // Adds all rows into the first, as a tree. As integers, sums over different rows are equal or
  // opposite only if both are zero, for no digit is a non-zero multiple of 2^7. They stay below the
  // group's order until the top row of a full scalar joins, so that alone needs the complete guard.
  static void sum_rows(Adder<F>& adder, Point<F>* terms, size_t rows, size_t vectors) {
    for (size_t left = std::min(rows, kRows - 1); left > 1; left -= left / 2) {
      const Point<F>* upper = terms + (left - left / 2) * vectors;
      for (size_t i = 0; i < left / 2 * vectors; ++i) {
        adder.template push<Guard::kDistinct>(terms[i], terms[i], upper[i]);
      }
      adder.flush();
    }
    if (rows < kRows) return;
    const Point<F>* top = terms + (kRows - 1) * vectors;
    for (size_t i = 0; i < vectors; ++i) {
      adder.template push<Guard::kComplete>(terms[i], terms[i], top[i]);
    }
    adder.flush();
  }

  SecretBuffer<Point<F>> table_;
};

}  // namespace pcmm
