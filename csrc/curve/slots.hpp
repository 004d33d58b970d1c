// The two layouts of a program's working memory: lanes across columns, or lanes across steps.
#pragma once

#include "curve/adder.hpp"
#include "curve/backend.hpp"

namespace pcmm {

// Operands are fetched this many additions early, which covers a read from main memory.
inline constexpr size_t kPointsAhead = 48;

// For a wide batch. A slot is whole vectors, so a step reads and writes them where they lie.
template <class F>
class WideSlots final : public Slots {
 public:
  WideSlots(size_t count, size_t width, size_t workers)
      : width_(width), vectors_(width / F::kLanes), points_(count * vectors_) {
    prefer_huge_pages(std::as_writable_bytes(points_.all()));
    for (size_t i = 0; i < workers; ++i)
      adders_.push_back(std::make_unique<Adder<F>>(points_.size()));
  }

  void write(std::span<const uint32_t> slots, const Affine* points) override {
    for (size_t i = 0; i < slots.size(); ++i) {
      Point<F>::load_all({points + i * width_, width_}, at(slots[i]));
    }
  }

  void read(std::span<const uint32_t> slots, Affine* points) const override {
    for (size_t i = 0; i < slots.size(); ++i) {
      Point<F>::store_all(at(slots[i]), {points + i * width_, width_});
    }
  }

  void add_vartime(std::span<const Step> steps, size_t worker) override {
    Adder<F>& adder = *adders_[worker];
    const size_t lead = ceil_div(kPointsAhead, width_);
    for (size_t i = 0; i < steps.size(); ++i) {
      const Step step = steps[i];
      const Step ahead = steps[std::min(i + lead, steps.size() - 1)];
      const auto subtract = every_lane<F>(0 - static_cast<uint64_t>(step.subtracts()));
      for (size_t v = 0; v < vectors_; ++v) {
        prefetch(at(ahead.a())[v]);
        prefetch(at(ahead.b())[v]);
        adder.template push<Guard::kVartime>(at(step.sum())[v], at(step.a())[v], at(step.b())[v],
                                             subtract);
      }
    }
    adder.flush();
  }

 private:
  Point<F>* at(uint32_t slot) const { return &points_[slot * vectors_]; }

  size_t width_;
  size_t vectors_;
  Buffer<Point<F>> points_;
  std::vector<std::unique_ptr<Adder<F>>> adders_;
};

// For any other width. Points are stored one by one, and lanes run over steps: operands are
// gathered into vectors, and sums scattered afterwards.
template <class F>
class NarrowSlots final : public Slots {
 public:
  NarrowSlots(size_t count, size_t width, size_t workers)
      : count_(count), width_(width), pairs_(count * width) {
    prefer_huge_pages(std::as_writable_bytes(pairs_.all()));
    const size_t most = std::min(Point<F>::vectors_for(pairs_.size()), F::kBatch);
    for (size_t i = 0; i < workers; ++i) benches_.push_back(std::make_unique<Bench>(most));
  }

  void write(std::span<const uint32_t> slots, const Affine* points) override {
    const size_t count = slots.size() * width_;
    for (size_t first = 0; first < count; first += F::kLanes) {
      const auto point = Point<F>::load(points + first, count - first);
      F::scatter(point.x, point.y, pairs_of(slots, first).data());
    }
  }

  void read(std::span<const uint32_t> slots, Affine* points) const override {
    const size_t count = slots.size() * width_;
    for (size_t first = 0; first < count; first += F::kLanes) {
      Point<F> point;
      F::gather(pairs_of(slots, first).data(), point.x, point.y);
      point.store(points + first, count - first);
    }
  }

  void add_vartime(std::span<const Step> steps, size_t worker) override {
    Bench& bench = *benches_[worker];
    const size_t most = bench.operands.size() * F::kLanes / width_;
    for (size_t begin = 0; begin < steps.size(); begin += most) {
      const auto some = steps.subspan(begin, std::min(most, steps.size() - begin));
      const size_t vectors = route(bench, some);
      for (size_t v = 0; v < vectors; ++v) {
        // The steps that run next lie after these, even if they are of the next level.
        prefetch_past(&some.back(), v * F::kLanes);
        prefetch_all(bench.a, std::min(v + kAhead, vectors - 1));
        prefetch_all(bench.b, std::min(v + kAhead, vectors - 1));
        queue(bench, v);
      }
      bench.adder.flush([&](size_t v) {
        prefetch_all(bench.sum, v - std::min(v, kAhead));
        F::scatter(bench.operands[v].a.x, bench.operands[v].a.y, &bench.sum[v * F::kLanes]);
      });
    }
  }

 private:
  using Lane = typename F::Lane;
  using Pair = typename F::Pair;
  using Pairs = std::array<Pair*, F::kLanes>;

  static constexpr size_t kAhead = kPointsAhead / F::kLanes;

  // The sum replaces a.
  struct Operands {
    Point<F> a;
    Point<F> b;
  };

  // A batch of additions: where each lane of each reads and writes, and what it has read.
  struct Bench {
    explicit Bench(size_t most)
        : adder(most),
          operands(most),
          a(most * F::kLanes),
          b(a.size()),
          sum(a.size()),
          subtract(a.size()) {}

    Adder<F> adder;
    Buffer<Operands> operands;
    Buffer<Pair*> a;
    Buffer<Pair*> b;
    Buffer<Pair*> sum;
    Buffer<Lane> subtract;
  };

  // A vector of the listed slots' columns. Here and below, spare lanes repeat the last one, and so
  // write the same value to the same place.
  Pairs pairs_of(std::span<const uint32_t> slots, size_t first) const {
    Pairs pairs;
    for (size_t lane = 0; lane < F::kLanes; ++lane) {
      const size_t index = std::min(first + lane, slots.size() * width_ - 1);
      pairs[lane] = &pairs_[index % width_ * count_ + slots[index / width_]];
    }
    return pairs;
  }

  // Lays the steps out over the lanes, a column at a time, and returns how many vectors they fill.
  size_t route(Bench& bench, std::span<const Step> steps) const {
    size_t lane = 0;
    for (size_t column = 0; column < width_; ++column, lane += steps.size()) {
      route_column(steps, &pairs_[column * count_], &bench.a[lane], &bench.b[lane],
                   &bench.sum[lane], &bench.subtract[lane]);
    }
    for (; lane % F::kLanes != 0; ++lane) {
      bench.a[lane] = bench.a[lane - 1];
      bench.b[lane] = bench.b[lane - 1];
      bench.sum[lane] = bench.sum[lane - 1];
      bench.subtract[lane] = bench.subtract[lane - 1];
    }
    return lane / F::kLanes;
  }

  // Compilers run this loop in vectors, as long as they can see that the arrays are apart.
  [[gnu::noinline]] static void route_column(std::span<const Step> steps, Pair* pairs,
                                             Pair** __restrict a, Pair** __restrict b,
                                             Pair** __restrict sum, Lane* __restrict subtract) {
    for (size_t i = 0; i < steps.size(); ++i) {
      a[i] = pairs + steps[i].a();
      b[i] = pairs + steps[i].b();
      sum[i] = pairs + steps[i].sum();
      subtract[i] = 0 - static_cast<Lane>(steps[i].subtracts());
    }
  }

  [[gnu::always_inline]] static void prefetch_all(const Buffer<Pair*>& route, size_t vector) {
#pragma GCC unroll 8
    for (size_t lane = 0; lane < F::kLanes; ++lane) prefetch(*route[vector * F::kLanes + lane]);
  }

  // A vector in which only some lanes double is left to the adder's guard.
  [[gnu::always_inline]] static void queue(Bench& bench, size_t vector) {
    const size_t first = vector * F::kLanes;
    auto& [a, b] = bench.operands[vector];
    const bool doubling = bench.a[first] == bench.b[first] &&
                          std::equal(&bench.a[first], &bench.a[first] + F::kLanes, &bench.b[first]);
    F::gather(&bench.a[first], a.x, a.y);
    if (doubling) {
      bench.adder.template push<Guard::kVartime>(a, a, a);
    } else {
      F::gather(&bench.b[first], b.x, b.y);
      bench.adder.template push<Guard::kVartime>(a, a, b, from_lanes<F>(&bench.subtract[first]));
    }
  }

  size_t count_;
  size_t width_;
  Buffer<Pair> pairs_;  // a column's slots lie together
  std::vector<std::unique_ptr<Bench>> benches_;
};

}  // namespace pcmm
