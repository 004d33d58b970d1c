#include "fixtures.hpp"
#include "probe.hpp"

namespace pcmm {
namespace {

using oracle::Number;

std::vector<const Probe*> probes() {
  std::vector<const Probe*> found = {&kPortableProbe, &kEmulatedIfmaProbe};
  for (const Backend* backend : available_backends(kP256)) {
#if defined(__x86_64__)
    if (backend->name() == "avx2") found.push_back(&kAvx2Probe);
    if (backend->name() == "ifma") found.push_back(&kIfmaProbe);
#elif defined(__aarch64__)
    if (backend->name() == "neon") found.push_back(&kNeonProbe);
#endif
  }
  return found;
}

Number limit_of(const Probe& probe) {
  return probe.below_prime ? oracle::kP : oracle::plus(oracle::kP, oracle::kP);
}

// Next to 0, p and 2p, and to each power of two at which a limb or a term of p begins.
std::vector<Number> edges(const Probe& probe) {
  std::vector<Number> steps = {{},
                               {2},
                               oracle::bit(96),
                               oracle::bit(192),
                               oracle::bit(224),
                               oracle::bit(255),
                               oracle::bit(256)};
  for (size_t i = probe.limb_bits; i < 256; i += probe.limb_bits) steps.push_back(oracle::bit(i));
  std::vector<Number> values;
  for (const Number& step : steps) {
    for (const Number& centre :
         {step, oracle::minus(oracle::kP, step), oracle::minus(limit_of(probe), step)}) {
      for (const Number& value : {centre, oracle::minus(centre, {1})}) {
        if (oracle::less(value, limit_of(probe))) values.push_back(value);
      }
    }
  }
  std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
  return values;
}

// Long runs of ones and zeros, which carry much further than uniform bits do.
Number runs(std::mt19937_64& draw, const Number& limit) {
  for (;;) {
    Number value{};
    bool one = draw() % 2 == 0;
    for (size_t i = 0; i < 257; ++i) {
      if (draw() % 40 == 0) one = !one;
      if (one) value = oracle::plus(value, oracle::bit(i));
    }
    if (oracle::less(value, limit)) return value;
  }
}

void check_against_oracle(const Probe& probe, const std::vector<Operands>& cases) {
  using oracle::add, oracle::mul, oracle::residue, oracle::sub;
  INFO("field: ", std::string(probe.name));
  const Number factor = residue(oracle::bit(probe.montgomery_bits));
  std::vector<Outcome> outcomes(cases.size());
  probe.run(cases, outcomes.data());
  for (size_t i = 0; i < cases.size(); ++i) {
    CAPTURE(i);
    const Outcome& got = outcomes[i];
    const Number a = widened(got.a);
    const Number b = widened(got.b);
    const Number c = widened(got.c);
    REQUIRE(oracle::less(a, oracle::kP));
    REQUIRE(mul(a, factor) == residue(cases[i][0]));
    REQUIRE(got.round_trip == got.a);
    REQUIRE(widened(got.product) == mul(a, b));
    REQUIRE(widened(got.square) == mul(a, a));
    REQUIRE(widened(got.sum) == add(add(a, b), c));
    REQUIRE(widened(got.difference) == sub(sub(a, b), c));
    REQUIRE(widened(got.times_sum) == mul(a, widened(got.sum)));
    REQUIRE(widened(got.times_difference) == mul(b, widened(got.difference)));
    REQUIRE(widened(got.less_one) == sub(a, b));
    REQUIRE(got.less_two == got.difference);
    REQUIRE(widened(got.times_either) == mul(c, i % 2 != 0 ? add(a, b) : sub(a, b)));
    REQUIRE(got.a_is_zero == (a == Number{}));
    REQUIRE((got.may_be_equal || a != b));
  }
}

TEST_CASE("every field is exact on all pairs of its carry edges") {
  for (const Probe* probe : probes()) {
    std::vector<Operands> cases;
    for (const Number& a : edges(*probe)) {
      for (const Number& b : edges(*probe)) cases.push_back({a, b, cases.size() % 3 == 0 ? a : b});
    }
    check_against_oracle(*probe, cases);
  }
}

TEST_CASE("every field is exact on long runs of ones and zeros") {
  auto draw = seeded();
  for (const Probe* probe : probes()) {
    std::vector<Operands> cases(2000);
    for (Operands& operands : cases) {
      for (Number& operand : operands) operand = runs(draw, limit_of(*probe));
    }
    check_against_oracle(*probe, cases);
  }
}

TEST_CASE("a value times its inverse is one, alone or among up to eight") {
  auto draw = seeded();
  std::vector<Number> values = edges(kPortableProbe);
  for (size_t i = 0; i < 256; ++i) values.push_back(oracle::bit(i));
  for (size_t i = 0; i < 2000; ++i) values.push_back(runs(draw, oracle::kP));
  std::erase(values, Number{});
  for (size_t first = 0; first + 8 <= values.size(); ++first) {
    std::vector<Words> inverses(first % 16 == 15 ? 1 + first / 16 % 8 : 1);
    for (size_t i = 0; i < inverses.size(); ++i) inverses[i] = narrowed(values[first + i]);
    invert(inverses);
    for (size_t i = 0; i < inverses.size(); ++i) {
      REQUIRE(oracle::mul(widened(inverses[i]), values[first + i]) == Number{1});
    }
  }
}

}  // namespace
}  // namespace pcmm
