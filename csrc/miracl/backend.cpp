// MIRACL Core as a backend: the oracle for the others, and the paper's baseline. Its points stay
// projective through a program. It is not constant-time.
#include "curve/backend.hpp"

#include "base/buffer.hpp"
#include "scalar/modular.hpp"

namespace pcmm {
namespace miracl {

struct Point {
  uint64_t opaque[18];
};

struct Element {
  uint64_t opaque[6];
};

// Defined in src/lib.rs.
extern "C" {
void pcmm_miracl_load(Point* point, const Affine* affine);
void pcmm_miracl_store(const Point* points, size_t count, Element* scratch, Affine* affine);
void pcmm_miracl_add(Point* sum, const Point* a, const Point* b, bool subtract);
void pcmm_miracl_multiply(Point* point, const Scalar* scalar, size_t bits, bool negate);
void pcmm_miracl_solve_for_y(Affine* affine);
uint64_t pcmm_miracl_exercise(size_t rounds);
}

namespace {

Point load(const Affine& affine) {
  Point point;
  pcmm_miracl_load(&point, &affine);
  return point;
}

Point sum_of(const Point& a, const Point& b, bool subtract) {
  Point sum;
  pcmm_miracl_add(&sum, &a, &b, subtract);
  return sum;
}

Point product_of(Point point, Scalar scalar, size_t bits) {
  const bool negative = bits < kFullScalar && scalar[3] >> 63 != 0;
  if (negative) {
    Carry borrow = 0;
    for (uint64_t& word : scalar) word = sub_borrow(0, word, borrow);
  }
  pcmm_miracl_multiply(&point, &scalar, bits, negative);
  return point;
}

// affine[i] = make(i)
template <class Make>
void store(std::span<Affine> affine, Make make) {
  const SecretBuffer<Point> points(affine.size());
  const SecretBuffer<Element> scratch(affine.size());
  for (size_t i = 0; i < affine.size(); ++i) points[i] = make(i);
  pcmm_miracl_store(points.data(), points.size(), scratch.data(), affine.data());
}

class MiraclBase final : public BaseTable {
 public:
  explicit MiraclBase(const Affine& base)
      : base_(load(base)), half_(product_of(base_, kP256.order.half, kFullScalar)) {}
  ~MiraclBase() override {
    wipe(&base_, sizeof base_);
    wipe(&half_, sizeof half_);
  }

  const Curve& curve() const override { return kP256; }

  void multiply(std::span<const Scalar> scalars, size_t bits, Affine* products) const override {
    store({products, scalars.size()},
          [&](size_t i) { return product_of(base_, scalars[i], bits); });
  }

  void multiply_plus_half(std::span<const Scalar> scalars, size_t bits,
                          Affine* products) const override {
    store({products, scalars.size()},
          [&](size_t i) { return sum_of(product_of(base_, scalars[i], bits), half_, false); });
  }

 private:
  Point base_;
  Point half_;
};

class MiraclPoints final : public CombTable {
 public:
  explicit MiraclPoints(size_t count) : points_(count) {}

  void write(size_t first, std::span<const Affine> points) override {
    for (size_t j = 0; j < points.size(); ++j) points_[first + j] = load(points[j]);
  }

  void multiply(std::span<const Scalar> scalars, size_t first, size_t count, Affine* products,
                size_t stride) const override {
    for (size_t i = 0; i < scalars.size(); ++i) {
      store({products + i * stride, count},
            [&](size_t j) { return product_of(points_[first + j], scalars[i], kFullScalar); });
    }
  }

 private:
  Buffer<Point> points_;
};

class MiraclSlots final : public Slots {
 public:
  MiraclSlots(size_t count, size_t width) : width_(width), points_(count * width) {}

  void write(std::span<const uint32_t> slots, const Affine* points) override {
    for (size_t i = 0; i < slots.size() * width_; ++i) {
      at(slots[i / width_])[i % width_] = load(points[i]);
    }
  }

  void read(std::span<const uint32_t> slots, Affine* points) const override {
    store({points, slots.size() * width_},
          [&](size_t i) { return at(slots[i / width_])[i % width_]; });
  }

  void add_vartime(std::span<const Step> steps, size_t /*worker*/) override {
    for (const Step step : steps) {
      for (size_t i = 0; i < width_; ++i) {
        pcmm_miracl_add(at(step.sum()) + i, at(step.a()) + i, at(step.b()) + i, step.subtracts());
      }
    }
  }

 private:
  Point* at(uint32_t slot) const { return &points_[slot * width_]; }

  size_t width_;
  Buffer<Point> points_;
};

class MiraclBackend final : public Backend {
 public:
  std::string_view name() const override { return "miracl"; }
  const Curve& curve() const override { return kP256; }
  size_t lanes() const override { return 1; }
  size_t batch() const override { return 1; }

  void add(std::span<Affine> sums, const Affine* addends) const override {
    store(sums, [&](size_t i) { return sum_of(load(sums[i]), load(addends[i]), false); });
  }

  void multiply(std::span<Affine> points, const Scalar& scalar) const override {
    store(points, [&](size_t i) { return product_of(load(points[i]), scalar, kFullScalar); });
  }

  std::unique_ptr<BaseTable> base_table(const Affine& base) const override {
    return std::make_unique<MiraclBase>(base);
  }

  std::unique_ptr<CombTable> comb_table(size_t count) const override {
    return std::make_unique<MiraclPoints>(count);
  }

  std::unique_ptr<Slots> slots(size_t count, size_t width, size_t /*workers*/) const override {
    return std::make_unique<MiraclSlots>(count, width);
  }

  void compress(std::span<const Affine> points, Words* compressed) const override {
    for (const Affine& point : points) *compressed++ = point.x;
  }

  void decompress_vartime(std::span<Affine> points) const override {
    for (Affine& point : points) {
      pcmm_miracl_solve_for_y(&point);
      if (point.y == Words{}) point = {};
    }
  }

  void sum_keys(std::span<const Affine> a, std::span<const Affine> b,
                uint64_t* keys) const override {
    const SecretBuffer<Point> left(a.size());
    const SecretBuffer<Affine> sums(2 * a.size());
    for (size_t i = 0; i < a.size(); ++i) left[i] = load(a[i]);
    for (const Affine& affine : b) {
      const Point right = load(affine);
      store(sums.all(), [&](size_t k) { return sum_of(left[k / 2], right, k % 2 != 0); });
      for (const Affine& sum : sums.all()) *keys++ = sum.x[0];
    }
  }

  uint64_t exercise(size_t rounds) const override { return pcmm_miracl_exercise(rounds); }
};

}  // namespace
}  // namespace miracl

const Backend& miracl_backend() {
  static constinit const miracl::MiraclBackend backend;
  return backend;
}

}  // namespace pcmm
