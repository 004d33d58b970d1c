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

// For two columns of points. Several steps are gathered into one vector, and scattered afterwards.
template <class F>
class NarrowSlots final : public Slots {
 public:
  NarrowSlots(size_t count, size_t workers) : pairs_(count) {
    const size_t most = std::min(count / kSteps + 2, F::kBatch);
    for (size_t i = 0; i < workers; ++i) benches_.push_back(std::make_unique<Bench>(most));
  }

  void write(std::span<const uint32_t> slots, const Affine* points) override {
    for (size_t i = 0; i < slots.size(); i += kSteps) {
      const size_t count = std::min(kSteps, slots.size() - i);
      Affine lanes[F::kLanes];
      for (size_t lane = 0; lane < F::kLanes; ++lane) {
        lanes[lane] = points[2 * (i + std::min(lane / 2, count - 1)) + lane % 2];
      }
      const auto point = Point<F>::load(lanes, F::kLanes);
      F::scatter(point.x, point.y, pairs_at(slots.subspan(i, count), std::identity{}).data());
    }
  }

  void read(std::span<const uint32_t> slots, Affine* points) const override {
    for (size_t i = 0; i < slots.size(); i += kSteps) {
      const size_t count = std::min(kSteps, slots.size() - i);
      Point<F> point;
      F::gather(pairs_at(slots.subspan(i, count), std::identity{}).data(), point.x, point.y);
      point.store(points + 2 * i, 2 * count);
    }
  }

  void add_vartime(std::span<const Step> steps, size_t worker) override {
    Bench& bench = *benches_[worker];
    while (!steps.empty()) {
      size_t filled = 0;
      for (; filled < bench.bundles.size() && !steps.empty(); ++filled) {
        steps = steps.subspan(queue(steps, bench.bundles[filled], bench.adder));
      }
      bench.adder.flush();
      for (const Bundle& bundle : bench.bundles.all().first(filled)) {
        F::scatter(bundle.a.x, bundle.a.y, bundle.sums.data());
      }
    }
  }

 private:
  static constexpr size_t kSteps = F::kLanes / 2;
  using Pairs = std::array<typename F::Pair*, kSteps>;

  // The operands of up to kSteps steps, all doublings or none. The sum replaces a.
  struct Bundle {
    Point<F> a;
    Point<F> b;
    Pairs sums;
  };

  struct Bench {
    explicit Bench(size_t most) : adder(most), bundles(most) {}
    Adder<F> adder;
    Buffer<Bundle> bundles;
  };

  // Spare lanes repeat the last item, and so write the same value to the same slot.
  template <class Item, class SlotOf>
  Pairs pairs_at(std::span<const Item> items, SlotOf slot_of) const {
    Pairs pairs;
    for (size_t i = 0; i < kSteps; ++i) {
      pairs[i] = &pairs_[std::invoke(slot_of, items[std::min(i, items.size() - 1)])];
    }
    return pairs;
  }

  // Bundles the first few steps, and returns how many.
  size_t queue(std::span<const Step> steps, Bundle& bundle, Adder<F>& adder) const {
    const bool doubling = steps[0].doubles();
    size_t count = 1;
    while (count < std::min(kSteps, steps.size()) && steps[count].doubles() == doubling) ++count;
    for (size_t i = 2 * kSteps; i < std::min(3 * kSteps, steps.size()); ++i) {
      prefetch(pairs_[steps[i].a()]);
      prefetch(pairs_[steps[i].b()]);
    }
    steps = steps.first(count);
    typename F::Lane subtract[F::kLanes];
    for (size_t lane = 0; lane < F::kLanes; ++lane) {
      subtract[lane] =
          0 - static_cast<typename F::Lane>(steps[std::min(lane / 2, count - 1)].subtracts());
    }
    bundle.sums = pairs_at(steps, [](Step step) { return step.sum(); });
    F::gather(pairs_at(steps, [](Step step) { return step.a(); }).data(), bundle.a.x, bundle.a.y);
    if (!doubling) {
      F::gather(pairs_at(steps, [](Step step) { return step.b(); }).data(), bundle.b.x, bundle.b.y);
    }
    adder.template push<Guard::kVartime>(bundle.a, bundle.a, doubling ? bundle.a : bundle.b,
                                         from_lanes<F>(subtract));
    return count;
  }

  Buffer<typename F::Pair> pairs_;
  std::vector<std::unique_ptr<Bench>> benches_;
};

}  // namespace pcmm
