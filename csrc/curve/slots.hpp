// The two layouts of a program's working memory: lanes across columns, or lanes across steps.
#pragma once

#include "curve/adder.hpp"
#include "curve/backend.hpp"

namespace pcmm {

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
    for (size_t i = 0; i < steps.size(); ++i) {
      const Step step = steps[i];
      const Step ahead = steps[std::min(i + 2, steps.size() - 1)];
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

// For any other width. Points are stored one by one, and lanes run over the columns of one step and
// then of the next: operands are gathered into vectors, and sums scattered afterwards.
template <class F>
class NarrowSlots final : public Slots {
 public:
  NarrowSlots(size_t count, size_t width, size_t workers) : width_(width), pairs_(count * width) {
    prefer_huge_pages(std::as_writable_bytes(pairs_.all()));
    const size_t most = std::min(pairs_.size() / F::kLanes + 2, F::kBatch);
    for (size_t i = 0; i < workers; ++i) benches_.push_back(std::make_unique<Bench>(most));
  }

  void write(std::span<const uint32_t> slots, const Affine* points) override {
    for (Cursor cursor(slots, width_); cursor.left > 0; points += F::kLanes) {
      const auto point = Point<F>::load(points, cursor.left);
      F::scatter(point.x, point.y, take_pairs(cursor));
    }
  }

  void read(std::span<const uint32_t> slots, Affine* points) const override {
    for (Cursor cursor(slots, width_); cursor.left > 0; points += F::kLanes) {
      const size_t room = cursor.left;
      Point<F> point;
      F::gather(take_pairs(cursor), point.x, point.y);
      point.store(points, room);
    }
  }

  void add_vartime(std::span<const Step> steps, size_t worker) override {
    Bench& bench = *benches_[worker];
    const auto doublings = std::ranges::partition_point(steps, std::not_fn(&Step::doubles));
    Cursor<Step> runs[] = {{{steps.begin(), doublings}, width_},
                           {{doublings, steps.end()}, width_}};
    while (runs[0].left + runs[1].left > 0) {
      // A route is taken a little early, which gives its operands the time to reach the cache.
      size_t routed = 0;
      size_t queued = 0;
      for (Cursor<Step>& run : runs) {
        while (run.left > 0 && routed < bench.routes.size()) {
          take_route(run, bench.routes[routed++]);
          if (routed > kAhead) queue(bench, queued++);
        }
      }
      while (queued < routed) queue(bench, queued++);
      bench.adder.flush([&](size_t i) {
        for (const auto* pair : bench.routes[std::min(i + kAhead, routed - 1)].sum) prefetch(*pair);
        F::scatter(bench.operands[i].a.x, bench.operands[i].a.y, bench.routes[i].sum);
      });
    }
  }

 private:
  using Pairs = std::array<typename F::Pair*, F::kLanes>;

  static constexpr size_t kAhead = 2;  // vectors

  // Runs over each column of each of a list of slots or steps.
  template <class Item>
  struct Cursor {
    Cursor(std::span<const Item> items, size_t width)
        : item(items.data()), width(width), left(items.size() * width) {}

    // Calls `visit(lane, item, column)` for the next vector. Spare lanes repeat the last column,
    // and so write the same value to the same place.
    template <class Visit>
    [[gnu::always_inline]] void take(Visit visit) {
      Cursor at = *this;  // which `visit` cannot change
      for (size_t lane = 0; lane < F::kLanes; ++lane) {
        visit(lane, *at.item, at.column);
        at.left -= at.left > 0 ? 1 : 0;
        if (at.left > 0 && ++at.column == at.width) {
          at.column = 0;
          ++at.item;
        }
      }
      *this = at;
    }

    const Item* item;
    size_t column = 0;
    size_t width;
    size_t left;
  };

  // Where a vector of additions reads and writes. They are all doublings, or none.
  struct Route {
    Pairs a;
    Pairs b;
    Pairs sum;
    typename F::Lane subtract[F::kLanes];
  };

  // The sum replaces a.
  struct Operands {
    Point<F> a;
    Point<F> b;
  };

  struct Bench {
    explicit Bench(size_t most) : adder(most), routes(most), operands(most) {}
    Adder<F> adder;
    Buffer<Route> routes;
    Buffer<Operands> operands;
  };

  Pairs take_pairs(Cursor<uint32_t>& cursor) const {
    Pairs pairs;
    cursor.take([&](size_t lane, uint32_t slot, size_t column) {
      pairs[lane] = &pairs_[slot * width_ + column];
    });
    return pairs;
  }

  void take_route(Cursor<Step>& cursor, Route& route) const {
    cursor.take(
        [&route, pairs = pairs_.data(), width = width_](size_t lane, Step step, size_t column) {
          prefetch(*(route.a[lane] = pairs + column + step.a() * width));
          prefetch(*(route.b[lane] = pairs + column + step.b() * width));
          route.sum[lane] = pairs + column + step.sum() * width;
          route.subtract[lane] = 0 - static_cast<typename F::Lane>(step.subtracts());
        });
  }

  static void queue(Bench& bench, size_t index) {
    const Route& route = bench.routes[index];
    auto& [a, b] = bench.operands[index];
    const bool doubling = route.a[0] == route.b[0];
    F::gather(route.a, a.x, a.y);
    if (!doubling) F::gather(route.b, b.x, b.y);
    bench.adder.template push<Guard::kVartime>(a, a, doubling ? a : b,
                                               from_lanes<F>(route.subtract));
  }

  size_t width_;
  Buffer<typename F::Pair> pairs_;
  std::vector<std::unique_ptr<Bench>> benches_;
};

}  // namespace pcmm
