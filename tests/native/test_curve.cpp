#include "curve/encoding.hpp"
#include "curve/fixed_base.hpp"
#include "emulated_ifma.hpp"
#include "fixtures.hpp"

namespace pcmm {
namespace {

Affine times(const Backend& backend, Affine point, const Scalar& scalar) {
  backend.multiply({&point, 1}, scalar);
  return point;
}

TEST_CASE_FIXTURE(EachCurve,
                  "equal, opposite and infinite points add correctly in one batch with the rest") {
  std::vector<Affine> left;
  std::vector<Affine> right;
  std::vector<Affine> expected;
  for (int64_t a = -kKnown / 2; a <= kKnown / 2; ++a) {
    for (int64_t b = -kKnown / 2; b <= kKnown / 2; ++b) {
      left.push_back(known(a));
      right.push_back(known(b));
      expected.push_back(known(a + b));
    }
  }
  on_every_backend([&](const Backend& backend) {
    std::vector<Affine> sums = left;
    backend.add(sums, right.data());
    CHECK(sums == expected);
  });
}

TEST_CASE_FIXTURE(EachCurve, "scalars next to zero and to the order give the known multiples") {
  on_every_backend([&](const Backend& backend) {
    const auto table = backend.base_table(curve.generator);
    for (int64_t k = -kKnown; k <= kKnown; ++k) {
      CAPTURE(k);
      const Scalar scalars[] = {beside_order(k), small_scalar(std::abs(k))};
      Affine products[2];
      table->multiply(scalars, kFullScalar, products);
      CHECK(products[0] == known(k));
      CHECK(products[1] == known(std::abs(k)));
      table->multiply(std::array<Scalar, 1>{small_scalar(k)}, 5, products);
      CHECK(products[0] == known(k));
      CHECK(times(backend, curve.generator, scalars[0]) == known(k));
      CHECK(times(backend, curve.generator, scalars[1]) == known(std::abs(k)));
    }
  });
}

TEST_CASE_FIXTURE(
    EachCurve,
    "both kinds of multiplication agree, across backends, wherever a last step can collide") {
  auto draw = seeded();
  std::vector<Scalar> scalars = {{~0ULL, ~0ULL, ~0ULL, ~0ULL}, {0, 0, 0, 1ULL << 63}};
  for (int64_t k = kKnown + 1; k <= 64; ++k)
    scalars.insert(scalars.end(), {beside_order(k), beside_order(-k)});
  for (int i = 0; i < 8; ++i) scalars.push_back(random_words(draw));
  std::vector<Affine> expected(scalars.size());
  portable.base_table(known(3))->multiply(scalars, kFullScalar, expected.data());
  on_every_backend([&](const Backend& backend) {
    std::vector<Affine> products(scalars.size());
    backend.base_table(known(3))->multiply(scalars, kFullScalar, products.data());
    CHECK(products == expected);
    for (size_t i = 0; i < scalars.size(); ++i)
      CHECK(times(backend, known(3), scalars[i]) == expected[i]);
  });
}

TEST_CASE_FIXTURE(EachCurve,
                  "a comb agrees with a table of one point, also next to zero and to the order") {
  auto draw = seeded();
  // On GLS254, this one alone makes the last addition a doubling.
  constexpr Scalar kDoubles = {0x3cbbe37ef4388cf7, 0x3f1c47dcdc1c1dab, 0xfffdfffdfffdfffe,
                               0x1ffdfffdfffdfffd};
  std::vector<Scalar> scalars = {{~0ULL, ~0ULL, ~0ULL, ~0ULL}, random_words(draw), kDoubles};
  for (int64_t k = -kKnown; k <= kKnown; ++k) scalars.push_back(beside_order(k));
  std::vector<Affine> expected(scalars.size());
  portable.base_table(known(3))->multiply(scalars, kFullScalar, expected.data());
  on_every_backend([&](const Backend& backend) {
    const auto comb = backend.comb_table(1);
    comb->write(0, std::array{known(3)});
    std::vector<Affine> products(scalars.size());
    comb->multiply(scalars, 0, 1, products.data(), 1);
    CHECK(products == expected);
  });
}

// Checks a table of the generator against additions alone.
void check_small_products(const EachCurve& on, const BaseTable& table) {
  const Backend& backend = on.fastest;
  // Every entry of the first row, and more than one tile.
  constexpr int64_t kReach = 1040;
  std::vector<Scalar> scalars;
  for (int64_t k = -kReach; k < kReach; ++k) scalars.push_back(small_scalar(k));
  std::vector<Affine> whole(scalars.size());
  std::vector<Affine> halves(scalars.size());
  table.multiply(scalars, 11, whole.data());
  table.multiply_plus_half(scalars, 11, halves.data());
  CHECK(whole[kReach] == Affine{});
  std::vector<Affine> next = whole;
  backend.add(next, std::vector(next.size(), on.curve.generator).data());
  CHECK(std::equal(whole.begin() + 1, whole.end(), next.begin()));
  backend.add(halves, halves.data());
  backend.add(next, whole.data());
  CHECK(halves == next);

  // Among these are all the full scalars whose last addition is a doubling.
  std::vector<Scalar> around_order;
  for (int64_t k = -512; k < 512; ++k) around_order.push_back(on.beside_order(k));
  table.multiply(around_order, kFullScalar, next.data());
  CHECK(std::equal(next.begin(), next.begin() + 1024, whole.begin() + kReach - 512));

  // The ends of each range, which is to say each width of the top row.
  for (size_t bits = 0; bits <= 43; ++bits) {
    CAPTURE(bits);
    const int64_t end = int64_t{1} << bits;
    const Scalar small[] = {small_scalar(-end), small_scalar(end - 1)};
    const Scalar full[] = {on.beside_order(-end), small_scalar(end - 1)};
    std::array<Affine, 2> products;
    std::array<Affine, 2> expected;
    table.multiply_plus_half(small, bits, products.data());
    table.multiply_plus_half(full, kFullScalar, expected.data());
    CHECK(products == expected);
  }
}

TEST_CASE_FIXTURE(EachCurve,
                  "small scalars, with a half and without, give the points that additions reach") {
  on_every_backend([&](const Backend& backend) {
    check_small_products(*this, *backend.base_table(curve.generator));
  });
}

TEST_CASE_FIXTURE(EachCurve, "a table's products do not depend on how many are asked for at once") {
  auto draw = seeded();
  std::vector<Scalar> scalars(200);
  for (Scalar& scalar : scalars) scalar = random_words(draw);
  std::vector<Affine> expected(scalars.size());
  portable.base_table(curve.generator)->multiply(scalars, kFullScalar, expected.data());
  const auto check = [&](const BaseTable& table) {
    for (const size_t count : {1, 33, 90, 200}) {
      std::vector<Affine> products(count);
      table.multiply(std::span(scalars).first(count), kFullScalar, products.data());
      CHECK(std::equal(products.begin(), products.end(), expected.begin()));
    }
  };
  on_every_backend([&](const Backend& backend) { check(*backend.base_table(curve.generator)); });
  if (&curve == &kP256) check(FixedBase<Radix52<EmulatedIfma>>(fastest, curve.generator));
}

TEST_CASE("an element's low word is the same with p added") {
  using F = Radix52<EmulatedIfma>;
  auto draw = seeded();
  for (const Words& value : {Words{}, Words{~0ULL}, narrowed(oracle::minus(oracle::kP, {1})),
                             narrowed(oracle::residue(widened(random_words(draw))))}) {
    const oracle::Number beyond = oracle::plus(widened(value), oracle::kP);
    F::Element element;
    for (size_t i = 0; i < F::kLimbs; ++i) {
      element.limb[i] =
          F::Vector{bits_at(value, 52 * i, 52), bits_at(narrowed(beyond), 52 * i, 52)};
    }
    element.limb[F::kTop][1] += beyond[4] << 256 % 52;
    CHECK(F::low_words(element) == std::array{value[0], value[0]});
  }
}

TEST_CASE_FIXTURE(EachCurve,
                  "infinity among the points of a multiplication stays so, and spoils no other") {
  on_every_backend([&](const Backend& backend) {
    for (const size_t count : {1, 9, 17, 41}) {
      std::vector<Affine> points(count);
      for (size_t i = 0; i < count; ++i) points[i] = known(static_cast<int64_t>(i % 5));
      backend.multiply(points, beside_order(-3));
      for (size_t i = 0; i < count; ++i)
        CHECK(points[i] == known(-3 * static_cast<int64_t>(i % 5)));
    }
  });
}

TEST_CASE_FIXTURE(EachCurve, "points survive encoding, over several batches and two threads") {
  std::vector<Affine> points(2100);
  for (int64_t k = 0; k < std::ssize(points); ++k) points[k] = known(k % (2 * kKnown) - kKnown);
  on_every_backend([&](const Backend& backend) {
    const auto some = std::span(points).first(&curve == &kP256 ? 300 : points.size());
    std::vector<uint8_t> bytes(some.size() * encoded_size(curve));
    encode(job_of(2), backend, some, bytes.data());
    std::vector<Affine> decoded(some.size());
    decode_vartime(job_of(2), backend, bytes.data(), decoded);
    CHECK(std::ranges::equal(decoded, some));
  });
}

TEST_CASE("bytes that are no point of P-256 are refused") {
  std::vector<Affine> points(300, kP256.generator);
  std::vector<uint8_t> bytes(points.size() * encoded_size(kP256));
  encode({}, portable_backend(), points, bytes.data());
  uint8_t* last = &bytes[299 * encoded_size(kP256)];
  // No point has x = 1. One has x = 0, which p must not stand for.
  const std::pair<uint8_t, Words> faults[] = {
      {2, {1}}, {2, kPrime}, {4, kP256.generator.x}, {0, kP256.generator.x}};
  on_every_backend(kP256, [&](const Backend& backend) {
    for (const auto& [prefix, x] : faults) {
      *last = prefix;
      to_big_endian(x, last + 1);
      CHECK_THROWS_AS(decode_vartime(job_of(2), backend, bytes.data(), points), BadPoint);
    }
  });
}

}  // namespace
}  // namespace pcmm
