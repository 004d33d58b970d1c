#include "elgamal/random.hpp"
#include "fixtures.hpp"
#include "scalar/split.hpp"

namespace pcmm {
namespace {

// Those at which a carry or a borrow runs furthest, and a few at random.
std::vector<Scalar> edge_scalars(const EachCurve& on) {
  const oracle::Number q = widened(on.order.q);
  std::vector<Scalar> scalars = {{}, {1}, on.order.half, on.beside_order(-1), on.beside_order(-2)};
  for (const size_t position : std::array<size_t, 5>{64, 128, 192, 224, on.order.bits - 1}) {
    scalars.push_back(narrowed(oracle::bit(position)));
    scalars.push_back(narrowed(oracle::minus(oracle::bit(position), {1})));
  }
  auto draw = seeded();
  for (int i = 0; i < 5; ++i) {
    scalars.push_back(narrowed(oracle::residue(widened(random_words(draw)), q)));
  }
  return scalars;
}

Factor factor_of(const Order& order, const Scalar& scalar) {
  const oracle::Number q = widened(order.q);
  oracle::Number value = widened(scalar);
  for (int i = 0; i < 320; ++i) value = oracle::add(value, value, q);
  return {narrowed(value)};
}

TEST_CASE_FIXTURE(EachCurve, "sums and products mod q are right at the edges of every word") {
  CHECK(factor_of(order, {1}).times_r == order.one.times_r);
  CHECK(order.add(order.half, order.half) == Scalar{1});
  for (const Scalar& b : edge_scalars(*this)) {
    CHECK(widened(order.negate(b)) ==
          oracle::residue(oracle::minus(widened(order.q), widened(b)), widened(order.q)));
    const Factor factor = factor_of(order, b);
    for (const Scalar& a : edge_scalars(*this)) {
      CHECK(widened(order.add(a, b)) == oracle::add(widened(a), widened(b), widened(order.q)));
      CHECK(widened(order.multiply(a, factor)) ==
            oracle::mul(widened(a), widened(b), widened(order.q)));
    }
  }
}

TEST_CASE_FIXTURE(EachCurve, "a long sum of the largest products is reduced once, and rightly") {
  const Scalar largest = beside_order(-1);
  Order::ProductSum sum;
  Scalar expected{};
  for (int terms = 0; terms < 3000; ++terms) {
    REQUIRE(order.total(sum) == expected);
    sum.add(largest, {largest});
    expected = order.add(expected, order.multiply(largest, {largest}));
  }
}

TEST_CASE_FIXTURE(EachCurve, "signed integers, and words past the order, become residues") {
  for (const int64_t value : {int64_t{1}, int64_t{1} << 40, INT64_MAX}) {
    CHECK(order.from_integer(value) == small_scalar(value));
    CHECK(order.from_integer(-value) == beside_order(-value));
    CHECK(order.reduce(beside_order(value)) == small_scalar(value));
  }
  CHECK(order.from_integer(0) == Scalar{});
  CHECK(order.reduce(order.q) == Scalar{});
  auto draw = seeded();
  for (int i = 0; i < 100; ++i) {
    const Words words = i == 0 ? Words{~0ULL, ~0ULL, ~0ULL, ~0ULL} : random_words(draw);
    CHECK(widened(order.reduce(words)) == oracle::residue(widened(words), widened(order.q)));
  }
}

TEST_CASE_FIXTURE(EachCurve, "random scalars are below the order, and fill nearly all of it") {
  std::vector<Scalar> scalars(400);
  fill_random_scalars(order, scalars);
  const oracle::Number q = widened(order.q);
  CHECK(std::ranges::all_of(scalars, [&](const Scalar& k) { return oracle::less(widened(k), q); }));
  const auto upper = [&](const Scalar& k) { return k[3] >= order.half[3]; };
  CHECK(std::abs(std::ranges::count_if(scalars, upper) - 200) < 80);  // eight deviations
}

TEST_CASE("a scalar of GLS254 splits into two halves that stand for it") {
  constexpr Scalar kMu = {0x1b8487fc89a1f614, 0x1eefadf1fae163fc, 0x9f58bdda363fe499,
                          0x17e6d0d00f54bc93};
  const Order& order = kGls254.order;
  const oracle::Number q = widened(order.q);
  auto draw = seeded();
  std::vector<Scalar> scalars = {{}, {1}, order.half, kMu, order.negate({1}), order.negate(kMu)};
  for (int i = 0; i < 1000; ++i) scalars.push_back(order.reduce(random_words(draw)));
  for (const Scalar& k : scalars) {
    const auto [plain, of_mu] = split_scalar(k);
    const oracle::Number product = oracle::mul(widened(order.from_small(of_mu)), widened(kMu), q);
    REQUIRE(oracle::add(widened(order.from_small(plain)), product, q) == widened(k));
  }
}

}  // namespace
}  // namespace pcmm
