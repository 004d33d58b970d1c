#include "fixtures.hpp"
#include "scalar/modular.hpp"

namespace pcmm {
namespace {

using oracle::kQ;

// Those at which a carry or a borrow runs furthest, and a few at random.
std::vector<Scalar> edge_scalars() {
  std::vector<Scalar> scalars = {{}, {1}, mod_q::kHalf, beside_order(-1), beside_order(-2)};
  for (const size_t position : {64, 128, 192, 224, 255}) {
    scalars.push_back(narrowed(oracle::bit(position)));
    scalars.push_back(narrowed(oracle::minus(oracle::bit(position), {1})));
  }
  auto draw = seeded();
  for (int i = 0; i < 5; ++i) {
    scalars.push_back(narrowed(oracle::residue(widened(random_words(draw)), kQ)));
  }
  return scalars;
}

mod_q::Factor factor_of(const Scalar& scalar) {
  oracle::Number value = widened(scalar);
  for (int i = 0; i < 320; ++i) value = oracle::add(value, value, kQ);
  return {narrowed(value)};
}

TEST_CASE("sums and products mod q are right at the edges of every word") {
  CHECK(factor_of({1}).times_r == mod_q::kOne.times_r);
  CHECK(mod_q::add(mod_q::kHalf, mod_q::kHalf) == Scalar{1});
  for (const Scalar& b : edge_scalars()) {
    CHECK(widened(mod_q::negate(b)) == oracle::residue(oracle::minus(kQ, widened(b)), kQ));
    const mod_q::Factor factor = factor_of(b);
    for (const Scalar& a : edge_scalars()) {
      CHECK(widened(mod_q::add(a, b)) == oracle::add(widened(a), widened(b), kQ));
      CHECK(widened(mod_q::multiply(a, factor)) == oracle::mul(widened(a), widened(b), kQ));
    }
  }
}

TEST_CASE("a long sum of the largest products is reduced once, and rightly") {
  const Scalar largest = beside_order(-1);
  mod_q::ProductSum sum;
  Scalar expected{};
  for (int terms = 0; terms < 3000; ++terms) {
    REQUIRE(sum.total() == expected);
    sum.add(largest, {largest});
    expected = mod_q::add(expected, mod_q::multiply(largest, {largest}));
  }
}

TEST_CASE("signed integers, and words past the order, become residues") {
  for (const int64_t value : {int64_t{1}, int64_t{1} << 40, INT64_MAX}) {
    CHECK(mod_q::from_integer(value) == small_scalar(value));
    CHECK(mod_q::from_integer(-value) == beside_order(-value));
    CHECK(mod_q::reduce(beside_order(value)) == small_scalar(value));
  }
  CHECK(mod_q::from_integer(0) == Scalar{});
  CHECK(mod_q::reduce(kOrder) == Scalar{});
}

}  // namespace
}  // namespace pcmm
