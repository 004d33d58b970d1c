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

std::vector<Affine> times_generator(const Integers& values) {
  static const auto table = portable_backend().base_table(kGenerator);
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
  const std::vector<Affine> source = times_generator(inputs);
  const std::vector<Affine> expected = times_generator(product);
  on_every_backend([&](const Backend& backend) {
    std::vector<Affine> target(expected.size(), kGenerator);
    execute_vartime(job_of(threads), backend, program,
                    {source, offsets(inner, columns), offsets(columns, 1)},
                    {target, offsets(rows, columns), offsets(columns, 1)});
    CHECK(target == expected);
  });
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
  check_product({32, 64, 26, 127, 1 << 20}, "auto", 2);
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
