#include "curve/encoding.hpp"
#include "fixtures.hpp"

namespace pcmm {
namespace {

Scalar beside_order(int64_t offset) {
  const oracle::Number size = {static_cast<uint64_t>(std::abs(offset))};
  const oracle::Number order = widened(kOrder);
  return narrowed(offset < 0 ? oracle::minus(order, size) : oracle::plus(order, size));
}

Affine times(const Backend& backend, Affine point, const Scalar& scalar) {
  backend.multiply({&point, 1}, scalar);
  return point;
}

TEST_CASE("equal, opposite and infinite points add correctly in one batch with the rest") {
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

TEST_CASE("scalars next to zero and to the order give the known multiples") {
  on_every_backend([](const Backend& backend) {
    const auto table = backend.base_table(kGenerator);
    for (int64_t k = -kKnown; k <= kKnown; ++k) {
      CAPTURE(k);
      const Scalar scalars[] = {beside_order(k), small_scalar(std::abs(k))};
      Affine products[2];
      table->multiply(scalars, kFullScalar, products);
      CHECK(products[0] == known(k));
      CHECK(products[1] == known(std::abs(k)));
      table->multiply(std::array<Scalar, 1>{small_scalar(k)}, 5, products);
      CHECK(products[0] == known(k));
      CHECK(times(backend, kGenerator, scalars[0]) == known(k));
      CHECK(times(backend, kGenerator, scalars[1]) == known(std::abs(k)));
    }
  });
}

TEST_CASE("both kinds of multiplication agree, across backends, wherever a last step can collide") {
  auto draw = seeded();
  std::vector<Scalar> scalars = {{~0ULL, ~0ULL, ~0ULL, ~0ULL}, {0, 0, 0, 1ULL << 63}};
  for (int64_t k = kKnown + 1; k <= 64; ++k)
    scalars.insert(scalars.end(), {beside_order(k), beside_order(-k)});
  for (int i = 0; i < 8; ++i) scalars.push_back(random_words(draw));
  std::vector<Affine> expected(scalars.size());
  portable_backend().base_table(known(3))->multiply(scalars, kFullScalar, expected.data());
  on_every_backend([&](const Backend& backend) {
    std::vector<Affine> products(scalars.size());
    backend.base_table(known(3))->multiply(scalars, kFullScalar, products.data());
    CHECK(products == expected);
    for (size_t i = 0; i < scalars.size(); ++i)
      CHECK(times(backend, known(3), scalars[i]) == expected[i]);
  });
}

TEST_CASE("infinity among the points of a multiplication stays so, and spoils no other") {
  on_every_backend([](const Backend& backend) {
    for (const size_t count : {1, 9, 17, 41}) {
      std::vector<Affine> points(count);
      for (size_t i = 0; i < count; ++i) points[i] = known(static_cast<int64_t>(i % 5));
      backend.multiply(points, beside_order(-3));
      for (size_t i = 0; i < count; ++i)
        CHECK(points[i] == known(-3 * static_cast<int64_t>(i % 5)));
    }
  });
}

TEST_CASE("points survive encoding, and bytes that are no point are refused") {
  std::vector<Affine> points(300);
  for (int64_t k = 0; k < 300; ++k) points[k] = known(k % (2 * kKnown) - kKnown);
  std::vector<uint8_t> bytes(points.size() * kEncodedSize);
  encode(points, bytes.data());
  on_every_backend([&](const Backend& backend) {
    std::vector<Affine> decoded(points.size());
    decode_vartime(job_of(2), backend, bytes.data(), decoded);
    CHECK(decoded == points);
    // No point has x = 1. One has x = 0, which p must not stand for.
    const std::pair<uint8_t, Words> faults[] = {
        {2, {1}}, {2, kPrime}, {4, kGenerator.x}, {0, kGenerator.x}};
    for (const auto& [prefix, x] : faults) {
      std::vector<uint8_t> damaged = bytes;
      damaged[299 * kEncodedSize] = prefix;
      to_big_endian(x, &damaged[299 * kEncodedSize + 1]);
      CHECK_THROWS_AS(decode_vartime(job_of(2), backend, damaged.data(), decoded), BadPoint);
    }
  });
}

}  // namespace
}  // namespace pcmm
