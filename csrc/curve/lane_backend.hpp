// The backend over a field F, and so for the curve that lies over it: every operation on points,
// written once.
#pragma once

#include "curve/adder.hpp"
#include "curve/baseline.hpp"
#include "curve/comb.hpp"
#include "curve/fixed_base.hpp"
#include "curve/slots.hpp"
#include "curve/variable_base.hpp"

namespace pcmm {

template <class F>
class LaneBackend final : public Backend {
 public:
  explicit constexpr LaneBackend(std::string_view name) : name_(name) {}

  std::string_view name() const override { return name_; }
  const Curve& curve() const override { return Law<F>::kCurve; }
  size_t lanes() const override { return F::kLanes; }
  size_t batch() const override { return F::kBatch * F::kLanes; }

  void add(std::span<Affine> sums, const Affine* addends) const override {
    const size_t vectors = Point<F>::vectors_for(sums.size());
    const SecretBuffer<Point<F>> a(vectors);
    const SecretBuffer<Point<F>> b(vectors);
    Point<F>::load_all(sums, a.data());
    Point<F>::load_all({addends, sums.size()}, b.data());
    Adder<F> adder(vectors);
    for (size_t v = 0; v < vectors; ++v) adder.template push<Guard::kComplete>(a[v], a[v], b[v]);
    adder.flush();
    Point<F>::store_all(a.data(), sums);
  }

  void multiply(std::span<Affine> points, const Scalar& scalar) const override {
    VariableBase<F>(points).multiply(scalar, points);
  }

  std::unique_ptr<BaseTable> base_table(const Affine& base) const override {
    return std::make_unique<FixedBase<F>>(*this, base);
  }

  std::unique_ptr<CombTable> comb_table(size_t count) const override {
    return std::make_unique<Combs<F>>(count);
  }

  std::unique_ptr<Slots> slots(size_t count, size_t width, size_t workers) const override {
    if constexpr (F::kLanes > 1) {
      if (width % F::kLanes != 0) return std::make_unique<NarrowSlots<F>>(count, width, workers);
    }
    return std::make_unique<WideSlots<F>>(count, width, workers);
  }

  void compress(std::span<const Affine> points, Words* compressed) const override {
    Law<F>::compress(points, compressed);
  }

  void decompress_vartime(std::span<Affine> points) const override {
    Law<F>::decompress_vartime(points);
  }

  // A sum and a difference have the same denominator, and neither needs its y.
  void sum_keys(std::span<const Affine> a, std::span<const Affine> b,
                uint64_t* keys) const override {
    const size_t vectors = Point<F>::vectors_for(a.size());
    const SecretBuffer<Point<F>> left(vectors);
    const SecretBuffer<Point<F>> right(b.size());
    Point<F>::load_all(a, left.data());
    for (size_t j = 0; j < b.size(); ++j) right[j] = Point<F>::load(&b[j], 1);
    const size_t pairs = vectors * b.size();
    Divider<F> reciprocals(std::min(pairs, F::kBatch));
    for (size_t begin = 0; begin < pairs; begin += F::kBatch) {
      const size_t end = std::min(begin + F::kBatch, pairs);
      for (size_t k = begin; k < end; ++k) {
        reciprocals.push(F::sub(left[k % vectors].x, right[k / vectors].x));
      }
      reciprocals.solve();
      for (size_t k = begin; k < end; ++k) {
        const size_t first = k % vectors * F::kLanes;
        write_keys(left[k % vectors], right[k / vectors], reciprocals.quotient(k - begin),
                   std::min(F::kLanes, a.size() - first),
                   keys + 2 * (k / vectors * a.size() + first));
      }
    }
  }

  uint64_t exercise(size_t rounds) const override {
    const auto point = Point<F>::load(&curve().generator, 1);
    Element products[4] = {point.x, point.y, F::sqr(point.x), F::sqr(point.y)};
    for (size_t round = 0; round < rounds; round += 4) {
      for (Element& product : products) product = F::mul(product, point.y);
    }
    uint64_t digest = 0;
    for (const Element& product : products) digest ^= F::to_words(product)[0][0];
    return digest;
  }

 private:
  using Element = typename F::Element;

  static void write_keys(const Point<F>& a, const Point<F>& b, const Element& reciprocal,
                         size_t lanes, uint64_t* keys) {
    for (size_t s = 0; s < 2; ++s) {
      const auto words = Law<F>::sum_key(a, b, reciprocal, s == 1);
      for (size_t lane = 0; lane < lanes; ++lane) keys[2 * lane + s] = words[lane];
    }
  }

  std::string_view name_;
};

}  // namespace pcmm
