#include <numeric>

#include "fixtures.hpp"
#include "party.hpp"

namespace pcmm {
namespace {

constexpr Scalar kSecret = {0x0123456789abcdef, 0xfedcba9876543210, 0x0f1e2d3c4b5a6978, 0x8796a5b4};

TEST_CASE_FIXTURE(EachCurve,
                  "every value within a bound decrypts, across many giant steps and two threads") {
  std::vector<int64_t> values(201);
  std::iota(values.begin(), values.end(), -100);
  on_every_backend([&](const Backend& backend) {
    const Party party(backend, 2, kSecret, LogTable::kMinBits);
    CHECK(party.decrypt(party.encrypt(values, 100), 100) == values);
  });
}

TEST_CASE_FIXTURE(EachCurve,
                  "the ends of a wide range decrypt, with a table that two threads built") {
  constexpr int64_t kBound = int64_t{1} << 27;
  const std::vector<int64_t> values = {kBound, -kBound, 0, kBound - 1, 1};
  on_every_backend([&](const Backend& backend) {
    const Party party(backend, 2, kSecret, 15);
    CHECK(party.decrypt(party.encrypt(values, kBound), kBound) == values);
  });
}

TEST_CASE_FIXTURE(EachCurve, "a value just past the bound, or under another key, is refused") {
  on_every_backend([&](const Backend& backend) {
    const Party party(backend, 1, kSecret, 6);
    for (const int64_t value : {101, -101}) {
      CHECK_THROWS_AS(party.decrypt(party.encrypt({5, value}, 101), 100), NoLogarithm);
    }
    CHECK_THROWS_AS(Party(backend, 1, {7}, 6).decrypt(party.encrypt({5}, 9), 9), NoLogarithm);
  });
}

TEST_CASE_FIXTURE(
    EachCurve,
    "decryption finds the values of every tile before it reports a failure in the first") {
  const Party party(fastest, 1, kSecret, 6);
  std::vector<Ciphertext> cipher(1030, {{}, known(7)});
  cipher[0].c2 = known(9);
  std::vector<int64_t> values(cipher.size());
  CHECK_THROWS_AS(party.scheme().decrypt(kSecret, party.logs(), cipher, 8, values.data()),
                  NoLogarithm);
  CHECK(std::ranges::count(values, 7) == cipher.size() - 1);
}

TEST_CASE_FIXTURE(EachCurve,
                  "hits by chance cost another try, and never a wrong value or a refusal") {
  const Backend& backend = fastest;
  const Job job = job_of(1);
  const auto base = backend.base_table(curve.generator);
  const LogTable table(job, backend, *base, 6, 6);  // with tags so short, many lookups hit
  size_t tries = 0;
  for (int64_t m = -kKnown; m <= kKnown; ++m) {
    const auto starts = [&](size_t, std::span<const Scalar> shifts, Affine* points) {
      ++tries;
      const Affine point = known(m);
      base->multiply_plus_half(shifts, table.bits(), points);
      backend.add({points, 1}, &point);
    };
    int64_t value = 0;
    find_logarithms(job, *base, table, 500, starts, {&value, 1});
    CHECK(value == m);
  }
  CHECK(tries > 2 * kKnown + 1);
}

TEST_CASE_FIXTURE(
    EachCurve, "scaling, adding plain values and re-randomising act on the values as they should") {
  const std::vector<int64_t> factors = {0, -3, 7, 1};
  const std::vector<int64_t> addends = {0, 6, 1, -9};
  on_every_backend([&](const Backend& backend) {
    const Party party(backend, 1, kSecret, 6);
    std::vector<Ciphertext> cipher = party.encrypt({4, 2, -5, 0}, 5);
    scale_vartime(job_of(1), backend, cipher, factors.data());
    party.scheme().add_plain(cipher, addends.data(), 9);
    const std::vector<int64_t> expected = {0, 0, -34, -9};
    CHECK(party.decrypt(cipher, 44) == expected);
    const std::vector<Ciphertext> before = cipher;
    party.scheme().rerandomize(party.key(), cipher);
    CHECK(party.decrypt(cipher, 44) == expected);
    for (size_t i = 0; i < cipher.size(); ++i) CHECK(cipher[i].c1 != before[i].c1);
  });
}

}  // namespace
}  // namespace pcmm
