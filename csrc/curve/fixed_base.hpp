// Multiplying one point by many secret scalars, with a table and no doublings.
//
// Read each bit of an n-bit code c as +1 or -1. Any run of bits is then an odd digit, never zero,
// and the digits add up to 2c + 1 - 2^n. The table is of half the base, so the code k + 2^(n-1)
// gives k + 1/2 times the base.
#pragma once

#include "curve/adder.hpp"
#include "curve/backend.hpp"
#include "curve/hidden_rows.hpp"

namespace pcmm {

// Row i of the table holds the odd multiples of 2^(i kWidth) times half the base. A product is the
// sum of one entry, or its opposite, from each row.
template <class F>
class FixedBase final : public BaseTable {
 public:
  FixedBase(const Backend& backend, const Affine& base) : table_(kRows) {
    const SecretBuffer<Affine> powers(kRows * kWidth);
    powers[0] = base;
    backend.multiply(powers.all().first(1), kOrder.half);
    fill_with_doubles(powers.all());
    minus_half_[0] = Law<F>::kCurve.negated(powers[0]);

    // Each round doubles the rows' length. Entry d of all rows lies together.
    const SecretBuffer<Affine> entries(kEntries * kRows);
    for (size_t row = 0; row < kRows; ++row) entries[row] = powers[row * kWidth];
    for (size_t round = 1, done = kRows; round < kWidth; ++round, done *= 2) {
      for (size_t i = 0; i < done; ++i) entries[done + i] = powers[i % kRows * kWidth + round];
      backend.add(entries.all().subspan(done, done), entries.data());
    }
    const SecretBuffer<Affine> lanes(F::kLanes);
    for (size_t row = 0; row < kRows; ++row) {
      for (size_t first = 0; first < kEntries; first += F::kLanes) {
        for (size_t i = 0; i < F::kLanes; ++i) lanes[i] = entries[(first + i) * kRows + row];
        table_.write(row, first, Point<F>::load(lanes.data(), F::kLanes));
      }
    }
  }

  const Curve& curve() const override { return Law<F>::kCurve; }

  void multiply(std::span<const Scalar> scalars, size_t bits, Affine* products) const override {
    compute(scalars, bits, false, products);
  }

  void multiply_plus_half(std::span<const Scalar> scalars, size_t bits,
                          Affine* products) const override {
    compute(scalars, bits, true, products);
  }

 private:
  using Lane = typename F::Lane;
  using Vector = typename F::Vector;

  static constexpr const Order& kOrder = Law<F>::kCurve.order;
  static constexpr size_t kEntries = HiddenRows<F>::kEntries;
  static constexpr size_t kBlock = HiddenRows<F>::kBlock;
  static constexpr size_t kWidth = std::bit_width(kEntries);
  static constexpr size_t kRows = ceil_div(kOrder.bits, kWidth);

  // The codes of a vector of scalars, cut into pieces of a lane each.
  struct Codes {
    static constexpr size_t kPieceBits = 8 * sizeof(Lane);
    static constexpr size_t kPieces = kFullScalar / kPieceBits;

    Vector bits(size_t position, size_t count) const {
      const size_t shift = position % kPieceBits;
      const Vector low = from_lanes<F>(pieces[position / kPieceBits]);
      const Vector high = from_lanes<F>(pieces[std::min(position / kPieceBits + 1, kPieces - 1)]);
      return (low >> shift | high << 1 << (kPieceBits - 1 - shift)) & ((Lane{1} << count) - 1);
    }

    Lane pieces[kPieces][F::kLanes];
  };

  // The working memory for a tile of scalars. A short tile runs several chains of additions side by
  // side, each over its own rows, so that it too fills a batch.
  struct Tile {
    Tile(size_t count, size_t length)
        : length(length),
          rows(ceil_div(length, kWidth)),
          vectors(Point<F>::vectors_for(count)),
          stride(ceil_div(vectors, kBlock) * kBlock),
          chains(std::clamp<size_t>(F::kBatch / vectors, 1, rows - 1)),
          codes(stride),
          sums(chains * stride),
          terms(chains * stride),
          adder(chains * vectors) {}

    size_t length;  // of a code, in bits
    size_t rows;
    size_t vectors;
    size_t stride;  // from chain to chain
    size_t chains;
    SecretBuffer<Codes> codes;
    SecretBuffer<Point<F>> sums;
    SecretBuffer<Point<F>> terms;
    Adder<F> adder;
  };

  // Makes each point after the first twice the one before.
  static void fill_with_doubles(std::span<Affine> points) {
    using Projective = typename Law<F>::Projective;
    typename Projective::Points first;
    first.fill(Point<F>::load(points.data(), 1));
    Projective power(first);
    const SecretBuffer<Point<F>> numerators(points.size());
    Divider<F> reciprocals(points.size());
    for (Point<F>& next : numerators.all()) {
      next = power.numerators(0);
      reciprocals.push(power.depth(0));
      power.twice();
    }
    reciprocals.solve();
    for (size_t i = 1; i < points.size(); ++i) {
      Projective::affine(numerators[i], reciprocals.quotient(i)).store(&points[i], 1);
    }
  }

  void compute(std::span<const Scalar> scalars, size_t bits, bool plus_half,
               Affine* products) const {
    const bool full = bits == kFullScalar;
    const size_t length = full ? kOrder.bits : std::max(bits, kWidth) + 1;
    Scalar offset{};
    offset[(length - 1) / 64] = uint64_t{1} << (length - 1) % 64;
    if (full && !plus_half) offset = kOrder.add(offset, kOrder.negate(kOrder.half));

    constexpr size_t kMost = F::kBatch * F::kLanes;
    for (size_t begin = 0; begin < scalars.size(); begin += kMost) {
      const size_t count = std::min(kMost, scalars.size() - begin);
      Tile tile(count, length);
      for (size_t i = 0; i < tile.stride * F::kLanes; ++i) {
        const Scalar& scalar = scalars[begin + std::min(i, count - 1)];
        const Words code =
            full ? kOrder.add(kOrder.reduce(scalar), offset) : Words{scalar[0] + offset[0]};
        const auto pieces = std::bit_cast<std::array<Lane, Codes::kPieces>>(code);
        for (size_t j = 0; j < Codes::kPieces; ++j) {
          tile.codes[i / F::kLanes].pieces[j][i % F::kLanes] = pieces[j];
        }
      }
      sum_rows(tile);
      if (!full && !plus_half) take_off_half(tile);
      Point<F>::store_all(tile.sums.data(), {products + begin, count});
    }
  }

  // Fills `entries` with what the digits of one row pick, and calls `use(v, negative)` on each.
  template <class Use>
  void look_up(const Tile& tile, size_t row, Point<F>* entries, Use use) const {
    const size_t width = std::min(kWidth, tile.length - row * kWidth);
    const Lane reach = Lane{1} << (width - 1);
    for (size_t first = 0; first < tile.vectors; first += kBlock) {
      Vector negative[kBlock];
      Vector indices[kBlock];
      for (size_t i = 0; i < kBlock; ++i) {
        const Vector window = tile.codes[first + i].bits(row * kWidth, width);
        negative[i] = F::equal(window & reach, 0);
        indices[i] = (window ^ negative[i]) & (reach - 1);
      }
      table_.look_up(row, reach, indices, entries + first);
      for (size_t i = 0; i < std::min(kBlock, tile.vectors - first); ++i)
        use(first + i, negative[i]);
    }
  }

  template <Guard guard>
  void add_row(Tile& tile, size_t row, size_t chain) const {
    Point<F>* sums = &tile.sums[chain * tile.stride];
    Point<F>* terms = &tile.terms[chain * tile.stride];
    look_up(tile, row, terms, [&](size_t v, Vector negative) {
      tile.adder.template push<guard>(sums[v], sums[v], terms[v], negative);
    });
  }

  // Leaves the products in the first chain. As an integer, a sum over some rows is an odd multiple
  // of its lowest row's weight, and below 2q. So it is no multiple of q unless it has row 0, and
  // then only for a full scalar: no other addition can meet equal, opposite or infinite points.
  void sum_rows(Tile& tile) const {
    for (size_t row = 1; row <= tile.chains; ++row) {
      Point<F>* sums = &tile.sums[(row - 1) * tile.stride];
      look_up(tile, row, sums,
              [&](size_t v, Vector negative) { sums[v] = sums[v].negated_where(negative); });
    }
    for (size_t row = tile.chains + 1; row < tile.rows; ++row) {
      add_row<Guard::kNone>(tile, row, (row - 1) % tile.chains);
      if (row % tile.chains == 0 || row + 1 == tile.rows) tile.adder.flush();
    }
    for (size_t left = tile.chains; left > 1; left -= left / 2) {
      for (size_t chain = 0; chain < left / 2; ++chain) {
        Point<F>* sums = &tile.sums[chain * tile.stride];
        const Point<F>* upper = sums + (left - left / 2) * tile.stride;
        for (size_t v = 0; v < tile.vectors; ++v) {
          tile.adder.template push<Guard::kNone>(sums[v], sums[v], upper[v]);
        }
      }
      tile.adder.flush();
    }
    if (tile.length == kOrder.bits) {
      add_row<Guard::kComplete>(tile, 0, 0);
    } else {
      add_row<Guard::kNone>(tile, 0, 0);
    }
    tile.adder.flush();
  }

  void take_off_half(Tile& tile) const {
    tile.terms[0] = Point<F>::load(minus_half_.data(), 1);
    for (size_t v = 0; v < tile.vectors; ++v) {
      tile.adder.template push<Guard::kComplete>(tile.sums[v], tile.sums[v], tile.terms[0]);
    }
    tile.adder.flush();
  }

  HiddenRows<F> table_;
  SecretBuffer<Affine> minus_half_{1};
};

}  // namespace pcmm
