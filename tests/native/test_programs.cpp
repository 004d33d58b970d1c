#include <stdexcept>

#include "exec/execute.hpp"
#include "fixtures.hpp"
#include "plan/compile.hpp"

namespace pcmm {
namespace {

using Integers = std::vector<int64_t>;

Integers random_integers(std::mt19937_64& draw, size_t count, int64_t bound) {
  Integers values(count);
  for (int64_t& value : values) value = random_within(draw, bound);
  return values;
}

Integers offsets(size_t count, size_t stride) {
  Integers values(count);
  for (size_t i = 0; i < count; ++i) values[i] = static_cast<int64_t>(i * stride);
  return values;
}

std::vector<Affine> times_generator(const Curve& curve, const Integers& values) {
  static const auto on_p256 = portable_backend().base_table(kP256.generator);
  static const auto on_gls254 = available_backends(kGls254)[0]->base_table(kGls254.generator);
  const auto& table = &curve == &kP256 ? on_p256 : on_gls254;
  std::vector<Scalar> scalars(values.size());
  std::ranges::transform(values, scalars.begin(), small_scalar);
  std::vector<Affine> points(values.size());
  table->multiply(scalars, 62, points.data());
  return points;
}

struct Case {
  size_t rows, inner, columns;
  int64_t largest_weight;
  int64_t largest_input;  // a small one gives many equal, opposite and infinite points
};

void check_product(const Case& sizes, std::string_view method, size_t threads) {
  const size_t rows = sizes.rows;
  const size_t inner = sizes.inner;
  const size_t columns = sizes.columns;
  INFO(rows, " x ", inner, " x ", columns, " by ", std::string(method));
  auto draw = seeded();
  const Integers weights = random_integers(draw, rows * inner, sizes.largest_weight);
  const Integers inputs = random_integers(draw, inner * columns, sizes.largest_input);
  Integers product(rows * columns);
  for (size_t i = 0; i < product.size(); ++i) {
    for (size_t k = 0; k < inner; ++k) {
      product[i] += weights[i / columns * inner + k] * inputs[k * columns + i % columns];
    }
  }
  const Program program = compile(DenseMatrix(rows, inner, weights.data()), method).program;
  for (const Curve* curve : kCurves) {
    const std::vector<Affine> source = times_generator(*curve, inputs);
    const std::vector<Affine> expected = times_generator(*curve, product);
    on_every_backend(*curve, [&](const Backend& backend) {
      std::vector<Affine> target(expected.size(), curve->generator);
      execute_vartime(job_of(threads), backend, program,
                      {source, offsets(inner, columns), offsets(columns, 1)},
                      {target, offsets(rows, columns), offsets(columns, 1)});
      CHECK(target == expected);
    });
  }
}

TEST_CASE("every planner's program gives the integer product, at every width of tile") {
  const Case cases[] = {{1, 1, 1, 127, 1 << 20},    {3, 4, 2, 0, 9},
                        {9, 13, 2, 127, 1},         {17, 20, 11, 7, 1},
                        {5, 6, 19, kMaxWeight, 99}, {40, 9, 6, 32767, 1 << 20}};
  for (const Case& sizes : cases) {
    for (const char* method : {"auto", "bitplane", "cussen", "schoolbook"})
      check_product(sizes, method, 1);
  }
}

TEST_CASE("any count of columns short of a vector, or past one, gives the integer product") {
  for (size_t columns = 1; columns <= 9; ++columns) {
    check_product({7, 10, columns, 127, columns % 2 == 0 ? 1 : 1 << 20}, "auto", 1);
  }
}

TEST_CASE("threads give the same product whether they take a tile each or share one") {
  check_product({96, 128, 1, 127, 1 << 20}, "auto", 2);
  check_product({96, 128, 2, 127, 1}, "auto", 3);
  check_product({40, 100, 9, 127, 1}, "auto", 2);
  check_product({32, 64, 26, 127, 1 << 20}, "auto", 2);
}

// Whether the program multiplies by the weights, going by one random column of residues.
bool multiplies_by(const Program& program, const Integers& weights) {
  constexpr uint64_t kModulus = uint64_t{1} << 62;
  auto draw = seeded();
  std::vector<uint64_t> column(program.columns());
  for (uint64_t& value : column) value = draw() % kModulus;
  std::vector<uint64_t> product(program.rows());
  for (size_t i = 0; i < weights.size(); ++i) {
    uint64_t& sum = product[i / column.size()];
    sum = (sum + static_cast<uint64_t>(weights[i]) * column[i % column.size()]) % kModulus;
  }
  return execute_modulo(program, column, kModulus) == product;
}

Program bitplane(const Matrix& matrix) { return compile(matrix, "bitplane").program; }

TEST_CASE("a wide matrix gives its product, dense or sparse, in one block of columns or several") {
  for (const Case sizes :
       {Case{40, 70, 0, 127, 0}, {70, 300, 0, 1, 0}, {36, 1100, 0, kMaxWeight, 0}}) {
    auto draw = seeded();
    Integers weights = random_integers(draw, sizes.rows * sizes.inner, sizes.largest_weight);
    std::fill_n(weights.begin(), sizes.inner, 0);
    std::copy_n(&weights[sizes.inner], sizes.inner, &weights[2 * sizes.inner]);
    Integers starts = {0};
    Integers indices;
    Integers values;
    for (size_t column = 0; column < sizes.inner; ++column) {
      for (size_t row = 0; row < sizes.rows; ++row) {
        int64_t& weight = weights[row * sizes.inner + column];
        if (column % 9 == 4) weight = 0;
        if (weight == 0) continue;
        indices.push_back(static_cast<int64_t>(row));
        values.push_back(weight);
      }
      starts.push_back(std::ssize(indices));
    }
    CHECK(multiplies_by(bitplane(DenseMatrix(sizes.rows, sizes.inner, weights.data())), weights));
    CHECK(multiplies_by(bitplane(SparseMatrix(sizes.rows, starts, indices, values)), weights));
  }
  check_product({36, 60, 3, 127, 1}, "auto", 1);
}

TEST_CASE("a wide matrix costs what its transpose does, and one addition for each extra column") {
  auto draw = seeded();
  const Integers weights = random_integers(draw, size_t{48} * 400, 127);
  const DenseMatrix wide(48, 400, weights.data());
  CHECK(bitplane(wide).additions() == bitplane(*wide.transposed()).additions() + 400 - 48);
}

TEST_CASE("a wide matrix of equal weights is summed in trees, not chains") {
  const Integers weights(size_t{40} * 1000, 77);
  const Program program = bitplane(DenseMatrix(40, 1000, weights.data()));
  CHECK(multiplies_by(program, weights));
  CHECK(program.depth() < 60);
}

TEST_CASE("a malformed program is refused") {
  const auto load = [](uint64_t slot, uint64_t input) {
    return Transfer::of(slot, input, false).step;
  };
  const auto make = [](LevelSize size, std::vector<Step> words) {
    return Program(1, 2, {size}, std::move(words));
  };
  const Step sum = Step::of(2, 0, 1, false);
  const Step store = load(2, 0);
  CHECK(make({2, 1, 0, 1}, {load(0, 0), load(1, 1), sum, store}).additions() == 1);
  using std::invalid_argument;
  CHECK_THROWS_AS(make({2, 1, 0, 1}, {load(0, 0), load(1, 2), sum, store}), invalid_argument);
  CHECK_THROWS_AS(make({2, 1, 0, 1}, {load(0, 0), load(1, 1), sum, load(2, 1)}), invalid_argument);
  CHECK_THROWS_AS(make({1, 1, 0, 1}, {load(0, 0), sum, store}), invalid_argument);
  CHECK_THROWS_AS(make({2, 0, 1, 1}, {load(0, 0), load(1, 1), sum, store}), invalid_argument);
  CHECK_THROWS_AS(make({2, 1, 0, 2}, {load(0, 0), load(1, 1), sum, store}), invalid_argument);
  CHECK_THROWS_AS(make({2, 1, 0, 2}, {load(0, 0), load(1, 1), sum, store, store}),
                  invalid_argument);
  CHECK_THROWS_AS(
      make({2, 2, 0, 1}, {load(0, 0), load(1, 1), sum, Step::of(3, 2, 1, false), store}),
      invalid_argument);
}

TEST_CASE("a failure on one thread stops those that wait for it, and reaches the caller") {
  for (const size_t failing : {0, 2}) {
    const auto body = [&](Worker& worker) {
      worker.share([&](size_t part) {
        if (part == failing) throw std::overflow_error("planted");
      });
    };
    CHECK_THROWS_AS(run_workers(job_of(3), 3, 0, body), std::overflow_error);
  }
}

}  // namespace
}  // namespace pcmm
