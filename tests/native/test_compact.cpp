#include "elgamal/random.hpp"
#include "fixtures.hpp"
#include "layer.hpp"
#include "scalar/modular.hpp"

namespace pcmm {
namespace {

// d for the layer of layer.hpp, worked out directly.
void fill_products(const Order& order, std::span<const Scalar> r, ScalarMatrix& d) {
  d.entries[0] = order.add(r[0], r[1]);
  d.entries[1] = order.add(r[0], order.negate(r[1]));
}

TEST_CASE_FIXTURE(EachCurve,
                  "set-up finds the weights times r, with the largest limbs and with none") {
  const Scalar r[] = {beside_order(-1), {0x8008008008008008, 0x7ff7ff7ff7ff7ff7}};
  ScalarMatrix expected(2, 1);
  fill_products(order, r, expected);
  on_every_backend([&](const Backend& backend) {
    ScalarMatrix d(2, 1);
    const Job job = job_of(1);
    const auto base = secret_base(backend, {3});
    const PublicPoints layer(job, backend, {known(2), known(7)}, false);
    set_up({job, backend, *base}, LogTable(job, backend, *base, 10), layer, Limbs(12), r, d);
    CHECK(std::ranges::equal(d.entries.all(), expected.entries.all()));
  });
}

TEST_CASE_FIXTURE(
    EachCurve,
    "a compact point is (x + r s) alpha G, and two threads take the masks off a product") {
  constexpr size_t kSamples = 70;
  auto draw = seeded();
  std::vector<int64_t> values(2 * kSamples);
  for (int64_t& value : values) value = random_within(draw, 500);
  Scalar r[2];
  fill_random_scalars(order, r);
  ScalarMatrix d(2, 1);
  fill_products(order, r, d);
  on_every_backend([&](const Backend& backend) {
    const Job job = job_of(2);
    const auto base = secret_base(backend, {3});
    const Compact scheme = {job, backend, *base};
    ScalarMatrix s(kSamples, 1);
    std::vector<Affine> points(values.size());
    scheme.mask(r, s, values.data(), points.data());
    Affine last = known(3);
    backend.multiply({&last, 1}, order.add(order.from_integer(values.back()),
                                           order.multiply(r[1], {*s.row(kSamples - 1)})));
    CHECK(points.back() == last);

    butterfly(backend, points);
    const LogTable logs(job, backend, *base, 8);
    std::vector<int64_t> results(values.size());
    scheme.unmask(logs, d, s, kLinear, points.data(), 1000, results.data());
    for (size_t i = 0; i < values.size(); i += 2) {
      CHECK(results[i] == values[i] + values[i + 1]);
      CHECK(results[i + 1] == values[i] - values[i + 1]);
    }
    backend.add({&points[77], 1}, &curve.generator);
    CHECK_THROWS_AS(scheme.unmask(logs, d, s, kLinear, points.data(), 1000, results.data()),
                    NoLogarithm);
  });
}

TEST_CASE_FIXTURE(
    EachCurve, "before set-up a point is x H + s g, and the image takes the masks off a product") {
  auto draw = seeded();
  on_every_backend([&](const Backend& backend) {
    const Job job = job_of(1);
    const auto base = secret_base(backend, {3});
    const Compact scheme = {job, backend, *base};
    const LogTable logs(job, backend, *base, 8);
    for (const auto& [samples, tables] : {std::pair(1, false), {3, false}, {3, true}}) {
      const PublicPoints layer(job, backend, {known(2), known(7)}, tables);
      std::vector<int64_t> values(2 * samples);
      for (int64_t& value : values) value = random_within(draw, kKnown / 3);
      ScalarMatrix s(samples, 1);
      std::vector<Affine> points(values.size());
      scheme.mask(layer.g, 2, s, values.data(), kKnown, points.data());
      Affine last = known(7);
      const Affine message = known(3 * values.back());
      backend.multiply({&last, 1}, *s.row(samples - 1));
      backend.add({&last, 1}, &message);
      CHECK(points.back() == last);

      butterfly(backend, points);
      std::vector<int64_t> results(values.size());
      scheme.unmask(logs, layer.image, s, kLinear, points.data(), 100, results.data());
      for (size_t i = 0; i < values.size(); i += 2) {
        CHECK(results[i] == values[i] + values[i + 1]);
        CHECK(results[i + 1] == values[i] - values[i + 1]);
      }
      backend.add({&points[1], 1}, &curve.generator);
      CHECK_THROWS_AS(
          scheme.unmask(logs, layer.image, s, kLinear, points.data(), 100, results.data()),
          NoLogarithm);
    }
  });
}

TEST_CASE_FIXTURE(EachCurve,
                  "two threads multiply fixed points, infinite ones too, with tables kept or not") {
  auto draw = seeded();
  std::vector<Affine> points(139);
  for (Affine& point : points) point = known(random_within(draw, 5));
  const Scalar scalars[] = {random_words(draw), beside_order(-1), {}};
  constexpr size_t kUsed = 133;
  on_every_backend([&](const Backend& backend) {
    std::vector<Affine> expected;
    for (const Scalar& scalar : scalars) {
      expected.insert(expected.end(), points.begin(), points.begin() + kUsed);
      backend.multiply(std::span(expected).last(kUsed), scalar);
    }
    for (const bool tables : {false, true}) {
      std::vector<Affine> products(expected.size());
      FixedPoints(job_of(2), backend, points, tables)
          .multiply(job_of(2), scalars, kUsed, products.data());
      CHECK(products == expected);
    }
  });
}

}  // namespace
}  // namespace pcmm
