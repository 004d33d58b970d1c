#include "elgamal/random.hpp"
#include "fixtures.hpp"
#include "layer.hpp"
#include "scalar/modular.hpp"

namespace pcmm {
namespace {

// d for the layer of layer.hpp, worked out directly.
void fill_products(std::span<const Scalar> r, ScalarMatrix& d) {
  d.entries[0] = mod_q::add(r[0], r[1]);
  d.entries[1] = mod_q::add(r[0], mod_q::negate(r[1]));
}

TEST_CASE("set-up finds the weights times r, with the largest limbs and with none") {
  const Scalar r[] = {beside_order(-1), {0x8008008008008008, 0x7ff7ff7ff7ff7ff7}};
  ScalarMatrix expected(2, 1);
  fill_products(r, expected);
  on_every_backend([&](const Backend& backend) {
    ScalarMatrix d(2, 1);
    set_up(Party(backend, 1, {1}, 10), SetUp(12), r, d);
    CHECK(std::ranges::equal(d.entries.all(), expected.entries.all()));
  });
}

TEST_CASE("a compact point is (x + r s) alpha G, and two threads take the masks off a product") {
  constexpr size_t kSamples = 70;
  auto draw = seeded();
  std::vector<int64_t> values(2 * kSamples);
  for (int64_t& value : values) value = random_within(draw, 500);
  Scalar r[2];
  fill_random_scalars(r);
  ScalarMatrix d(2, 1);
  fill_products(r, d);
  on_every_backend([&](const Backend& backend) {
    const Job job = job_of(2);
    const auto base = secret_base(backend, {3});
    const Compact scheme = {job, backend, *base};
    ScalarMatrix s(kSamples, 1);
    std::vector<Affine> points(values.size());
    scheme.mask(r, s, values.data(), points.data());
    Affine last = known(3);
    backend.multiply({&last, 1}, mod_q::add(mod_q::from_integer(values.back()),
                                            mod_q::multiply(r[1], {*s.row(kSamples - 1)})));
    CHECK(points.back() == last);

    butterfly(backend, points, 1);
    const LogTable logs(job, backend, *base, 8);
    std::vector<int64_t> results(values.size());
    scheme.unmask(logs, d, s, kLinear, points.data(), 1000, results.data());
    for (size_t i = 0; i < values.size(); i += 2) {
      CHECK(results[i] == values[i] + values[i + 1]);
      CHECK(results[i + 1] == values[i] - values[i + 1]);
    }
    backend.add({&points[77], 1}, &kGenerator);
    CHECK_THROWS_AS(scheme.unmask(logs, d, s, kLinear, points.data(), 1000, results.data()),
                    NoLogarithm);
  });
}

TEST_CASE("two threads check commitments among which points are equal, opposite and infinite") {
  constexpr int64_t kChannels = 64;
  std::vector<Scalar> r(kChannels);
  fill_random_scalars(r);
  r[1] = r[0];
  ScalarMatrix d(1, 1);
  d.entries[0] = {};
  std::vector<Affine> commitments;
  for (int64_t c = 0; c < kChannels; ++c) {
    const int64_t weight = c / 2 % 3 - 1;
    commitments.push_back(known(5 * weight));
    if (weight != 0)
      d.entries[0] = mod_q::add(d.entries[0], weight > 0 ? r[c] : mod_q::negate(r[c]));
  }
  on_every_backend([&](const Backend& backend) {
    for (const int64_t base : {5, -5}) {
      const Affine bases[] = {known(base)};
      CHECK(matches(job_of(2), backend, r, d, bases, commitments.data()) ==
            (base == 5 ? ~uint64_t{0} : 0));
    }
  });
}

}  // namespace
}  // namespace pcmm
