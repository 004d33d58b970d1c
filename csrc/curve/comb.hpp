// Multiplying many fixed points by the same secret scalars, with a comb table for each (Lim and
// Lee, 1994). Lanes run over the points.
//
// Read each bit of a 256-bit code c as +1 or -1, so that it stands for 2c + 1 - 2^256. The bits
// kColumns apart make a column, whose sum is one entry, or its opposite, from each of kBlocks small
// tables. Horner's rule then joins the columns: 63 additions and 15 doublings in all.
#pragma once

#include "curve/adder.hpp"
#include "curve/backend.hpp"

namespace pcmm {

template <class F>
class Combs final : public CombTable {
 public:
  explicit Combs(size_t count) : combs_(Point<F>::vectors_for(count)) {
    Scalar power = {1};
    for (size_t bit = 0; bit < kFullScalar; ++bit) {
      all_ones_ = kOrder.add(all_ones_, power);
      power = kOrder.add(power, power);
    }
  }

  void write(size_t first, std::span<const Affine> points) override {
    const std::span<Comb> combs =
        combs_.all().subspan(first / F::kLanes, Point<F>::vectors_for(points.size()));
    const Buffer<Point<F>> teeth(combs.size());
    Point<F>::load_all(points, teeth.data());
    // The generator stands in for infinity, so that no addition meets that.
    const auto stand_in = Point<F>::load(&Law<F>::kCurve.generator, 1);
    for (size_t v = 0; v < combs.size(); ++v) {
      combs[v].infinite = teeth[v].is_infinite();
      teeth[v] = Point<F>::select(combs[v].infinite, stand_in, teeth[v]);
    }
    Adder<F> adder(combs.size() * kEntries / 2);
    for (size_t tooth = 0; tooth < kBlocks * kTeeth; ++tooth) {
      for (size_t i = 0; tooth > 0 && i < kColumns; ++i) double_all(adder, teeth.all());
      add_tooth(adder, combs, tooth, teeth.data());
    }
  }

  void multiply(std::span<const Scalar> scalars, size_t first, size_t count, Affine* products,
                size_t stride) const override {
    // A task is one vector of points and one scalar. Those of a vector lie together.
    const size_t tasks = Point<F>::vectors_for(count) * scalars.size();
    const size_t most = ceil_div(tasks, ceil_div(tasks, kMostTasks));
    const SecretBuffer<Code> codes(scalars.size());
    for (size_t i = 0; i < scalars.size(); ++i) codes[i] = code_of(scalars[i]);
    Tile tile(most);
    for (size_t begin = 0; begin < tasks; begin += most) {
      const size_t size = std::min(most, tasks - begin);
      for (size_t i = 0; i < size; ++i) {
        tile.tasks[i] = {&combs_[first / F::kLanes + (begin + i) / scalars.size()],
                         &codes[(begin + i) % scalars.size()]};
      }
      for (size_t i = 0; i < size; i += kGroup) sum_columns(tile, i, std::min(kGroup, size - i));
      join_columns(tile, size);
      for (size_t i = 0; i < size; ++i) {
        const size_t done = (begin + i) / scalars.size() * F::kLanes;
        const auto product =
            Point<F>::select(tile.tasks[i].comb->infinite, {}, tile.column(i, kColumns - 1));
        product.store(products + (begin + i) % scalars.size() * stride + done, count - done);
      }
    }
  }

 private:
  using Vector = typename F::Vector;

  static constexpr const Order& kOrder = Law<F>::kCurve.order;
  static constexpr size_t kBlocks = 4;
  static constexpr size_t kTeeth = 4;  // of a block
  static constexpr size_t kEntries = size_t{1} << (kTeeth - 1);
  static constexpr size_t kColumns = kFullScalar / (kBlocks * kTeeth);
  static constexpr size_t kGroup = F::kBatch / kColumns;  // the tasks whose columns fill a batch
  static constexpr size_t kMostTasks = 4 * kGroup;        // their columns fit the cache

  // Tooth i is 2^(i kColumns) times the points. Entry e of a block is its lowest tooth, plus each
  // higher one whose bit is set in e, less the others.
  struct Comb {
    Point<F> entries[kBlocks][kEntries];
    Vector infinite;
  };

  struct Pick {
    uint64_t entry;
    uint64_t negative;  // a mask
  };

  struct Code {
    Pick picks[kBlocks][kColumns];
  };

  struct Task {
    const Comb* comb;
    const Code* code;
  };

  struct Tile {
    explicit Tile(size_t size)
        : tasks(size),
          columns(size * kColumns),
          terms(std::min(size, kGroup) * kColumns),
          adder(size * kColumns) {}

    Point<F>& column(size_t task, size_t index) const { return columns[task * kColumns + index]; }

    Buffer<Task> tasks;
    SecretBuffer<Point<F>> columns;
    SecretBuffer<Point<F>> terms;
    Adder<F> adder;
  };

  static void double_all(Adder<F>& adder, std::span<Point<F>> points) {
    for (Point<F>& point : points) adder.template push<Guard::kNone>(point, point, point);
    adder.flush();
  }

  static void add_tooth(Adder<F>& adder, std::span<Comb> combs, size_t tooth,
                        const Point<F>* teeth) {
    const size_t block = tooth / kTeeth;
    if (tooth % kTeeth == 0) {
      for (size_t v = 0; v < combs.size(); ++v) combs[v].entries[block][0] = teeth[v];
      return;
    }
    const size_t done = size_t{1} << (tooth % kTeeth - 1);
    for (const bool subtract : {false, true}) {
      for (size_t v = 0; v < combs.size(); ++v) {
        Point<F>* entries = combs[v].entries[block];
        for (size_t e = 0; e < done; ++e) {
          adder.template push<Guard::kNone>(entries[subtract ? e : e + done], entries[e], teeth[v],
                                            subtract ? ~Vector{} : Vector{});
        }
      }
      adder.flush();
    }
  }

  Code code_of(const Scalar& scalar) const {
    const Scalar bits = kOrder.halve(kOrder.add(kOrder.reduce(scalar), all_ones_));
    Code code;
    for (size_t block = 0; block < kBlocks; ++block) {
      for (size_t column = 0; column < kColumns; ++column) {
        uint64_t window = 0;
        for (size_t tooth = 0; tooth < kTeeth; ++tooth) {
          window |= bits_at(bits, (block * kTeeth + tooth) * kColumns + column, 1) << tooth;
        }
        const uint64_t negative = zero_mask(window & 1);
        code.picks[block][column] = {(window ^ negative) / 2 % kEntries, negative};
      }
    }
    return code;
  }

  // Reads every entry.
  static Point<F> look_up(const Point<F>* entries, uint64_t index) {
    Point<F> found = entries[0];
    for (size_t e = 1; e < kEntries; ++e) {
      found = Point<F>::select(every_lane<F>(zero_mask(index ^ e)), entries[e], found);
    }
    return found;
  }

  // As integers, a sum over some blocks is odd, the next term is even, and both are far below q.
  static void sum_columns(Tile& tile, size_t first, size_t count) {
    for (size_t block = 0; block < kBlocks; ++block) {
      for (size_t i = 0; i < count * kColumns; ++i) {
        const Task& task = tile.tasks[first + i / kColumns];
        const Pick pick = task.code->picks[block][i % kColumns];
        const Vector negative = every_lane<F>(pick.negative);
        Point<F>& sum = tile.columns[first * kColumns + i];
        tile.terms[i] = look_up(task.comb->entries[block], pick.entry);
        if (block == 0) {
          sum = tile.terms[i].negated_where(negative);
        } else {
          tile.adder.template push<Guard::kNone>(sum, sum, tile.terms[i], negative);
        }
      }
      tile.adder.flush();
    }
  }

  // Leaves each product in its top column. As an integer, the sum down to column j is odd and below
  // 2^(256 - j). Only where that passes q can an addition meet equal or opposite points.
  static void join_columns(Tile& tile, size_t count) {
    for (size_t column = kColumns - 1; column-- > 0;) {
      if (kFullScalar - column < kOrder.bits) {
        join_column<Guard::kNone>(tile, count, column);
      } else {
        join_column<Guard::kComplete>(tile, count, column);
      }
    }
  }

  template <Guard guard>
  static void join_column(Tile& tile, size_t count, size_t column) {
    for (const size_t term : {kColumns - 1, column}) {  // the first is a doubling
      for (size_t i = 0; i < count; ++i) {
        Point<F>& sum = tile.column(i, kColumns - 1);
        tile.adder.template push<guard>(sum, sum, tile.column(i, term));
      }
      tile.adder.flush();
    }
  }

  Scalar all_ones_{};  // 2^256 - 1, mod q
  Buffer<Comb> combs_;
};

}  // namespace pcmm
