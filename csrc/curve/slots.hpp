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
    const size_t most = std::min(pairs_.size() / F::kLanes + 2, F::kBatch);
    for (size_t i = 0; i < workers; ++i) benches_.push_back(std::make_unique<Bench>(most));
  }

  void write(std::span<const uint32_t> slots, const Affine* points) override {
    for_each_vector(slots, [&](const Lanes& lanes, size_t first) {
      const auto point = Point<F>::load(points + first, slots.size() * width_ - first);
      F::scatter(point.x, point.y, pairs_at(lanes, slots, std::identity{}));
    });
  }

  void read(std::span<const uint32_t> slots, Affine* points) const override {
    for_each_vector(slots, [&](const Lanes& lanes, size_t first) {
      Point<F> point;
      F::gather(pairs_at(lanes, slots, std::identity{}), point.x, point.y);
      point.store(points + first, slots.size() * width_ - first);
    });
  }

  void add_vartime(std::span<const Step> steps, size_t worker) override {
    Bench& bench = *benches_[worker];
    const size_t additions = std::ranges::partition_point(steps, adds) - steps.begin();
    queue(steps.first(additions), bench);
    queue(steps.subspan(additions), bench);
    flush(bench);
  }

 private:
  using Pairs = std::array<typename F::Pair*, F::kLanes>;

  // A column of one of a list of slots or steps.
  struct Place {
    size_t item;
    size_t column;
  };
  using Lanes = std::array<Place, F::kLanes>;

  // The operands of a vector of additions. The sum replaces a.
  struct Bundle {
    Point<F> a;
    Point<F> b;
    Pairs sums;
  };

  struct Bench {
    explicit Bench(size_t most) : adder(most), bundles(most) {}
    Adder<F> adder;
    Buffer<Bundle> bundles;
    size_t filled = 0;
  };

  static bool adds(Step step) { return !step.doubles(); }

  // Calls `visit` with each vector's places, and the number of the first. Spare lanes repeat the
  // last place, and so write the same value to it.
  template <class Item, class Visit>
  void for_each_vector(std::span<const Item> items, Visit visit) const {
    const size_t count = items.size() * width_;
    Place place{};
    for (size_t first = 0; first < count; first += F::kLanes) {
      Lanes lanes;
      for (size_t lane = 0; lane < F::kLanes; ++lane) {
        lanes[lane] = place;
        if (first + lane + 1 < count && ++place.column == width_) place = {place.item + 1, 0};
      }
      visit(lanes, first);
    }
  }

  template <class Item, class SlotOf>
  Pairs pairs_at(const Lanes& lanes, std::span<const Item> items, SlotOf slot_of) const {
    Pairs pairs;
    for (size_t lane = 0; lane < F::kLanes; ++lane) {
      pairs[lane] = &pairs_[slot_of(items[lanes[lane].item]) * width_ + lanes[lane].column];
    }
    return pairs;
  }

  // The steps are all doublings, or none.
  void queue(std::span<const Step> steps, Bench& bench) const {
    for_each_vector(steps, [&](const Lanes& lanes, size_t /*first*/) {
      if (bench.filled == bench.bundles.size()) flush(bench);
      Bundle& bundle = bench.bundles[bench.filled++];
      typename F::Lane subtract[F::kLanes];
      for (size_t lane = 0; lane < F::kLanes; ++lane) {
        const auto [item, column] = lanes[lane];
        subtract[lane] = 0 - static_cast<typename F::Lane>(steps[item].subtracts());
        const Step ahead = steps[std::min(item + F::kLanes, steps.size() - 1)];
        prefetch(pairs_[ahead.a() * width_ + column]);
        prefetch(pairs_[ahead.b() * width_ + column]);
      }
      bundle.sums = pairs_at(lanes, steps, [](Step step) { return step.sum(); });
      F::gather(pairs_at(lanes, steps, [](Step step) { return step.a(); }), bundle.a.x, bundle.a.y);
      Point<F>& b = adds(steps[0]) ? bundle.b : bundle.a;
      if (adds(steps[0])) {
        F::gather(pairs_at(lanes, steps, [](Step step) { return step.b(); }), b.x, b.y);
      }
      bench.adder.template push<Guard::kVartime>(bundle.a, bundle.a, b, from_lanes<F>(subtract));
    });
  }

  static void flush(Bench& bench) {
    bench.adder.flush();
    for (const Bundle& bundle : bench.bundles.all().first(bench.filled)) {
      F::scatter(bundle.a.x, bundle.a.y, bundle.sums);
    }
    bench.filled = 0;
  }

  size_t width_;
  Buffer<typename F::Pair> pairs_;
  std::vector<std::unique_ptr<Bench>> benches_;
};

}  // namespace pcmm
