// What is particular to GLS254: its field's two forms, its cofactor, and crrl's answers.
#include <fstream>
#include <sstream>

#include "binary/portable.hpp"
#include "curve/adder.hpp"
#include "curve/encoding.hpp"
#include "fixtures.hpp"

namespace pcmm {
namespace {

namespace binary = oracle::binary;
using F = NoClmul;
using Bytes = std::array<uint8_t, 32>;
using Line = std::vector<Bytes>;

// The lines of ../crrl/vectors.txt that begin with `kind`.
std::vector<Line> crrl(const std::string& kind) {
  std::vector<Line> lines;
  std::ifstream file("../crrl/vectors.txt");
  for (std::string text; std::getline(file, text);) {
    std::istringstream words(text);
    std::string word;
    if (words >> word; word != kind) continue;
    for (Line& line = lines.emplace_back(); words >> word;) {
      Bytes& bytes = line.emplace_back();
      for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = std::stoi(word.substr(2 * i, 2), {}, 16);
    }
  }
  REQUIRE(lines.size() > 20);
  return lines;
}

Affine decoded(const Backend& backend, const Bytes& bytes) {
  Affine point;
  decode_vartime({}, backend, bytes.data(), {&point, 1});
  return point;
}

Bytes encoded(const Backend& backend, const Affine& point) {
  Bytes bytes;
  encode({}, backend, {&point, 1}, bytes.data());
  return bytes;
}

TEST_CASE("multiples and sums have crrl's bytes") {
  on_every_backend(kGls254, [](const Backend& backend) {
    const auto table = backend.base_table(kGls254.generator);
    const auto comb = backend.comb_table(1);
    comb->write(0, {&kGls254.generator, 1});
    for (const Line& line : crrl("base")) {
      const Scalar scalar = from_big_endian(line[0].data());
      Affine product;
      table->multiply({&scalar, 1}, kFullScalar, &product);
      CHECK(encoded(backend, product) == line[1]);
      comb->multiply({&scalar, 1}, 0, 1, &product, 1);
      CHECK(encoded(backend, product) == line[1]);
    }
    for (const Line& line : crrl("multiple")) {
      Affine point = decoded(backend, line[1]);
      backend.multiply({&point, 1}, from_big_endian(line[0].data()));
      CHECK(encoded(backend, point) == line[2]);
    }
    for (const Line& line : crrl("sum")) {
      Affine sum = decoded(backend, line[0]);
      const Affine addend = decoded(backend, line[1]);
      backend.add({&sum, 1}, &addend);
      CHECK(encoded(backend, sum) == line[2]);
    }
  });
}

TEST_CASE("bytes decode just when crrl's do, and never to a point outside the group") {
  for (const Line& line : crrl("valid")) {
    const Affine point = decoded(gls254_portable_backend(), line[0]);
    if (line[0] != Bytes{}) {
      CHECK(binary::on_curve({widened(point.x), widened(point.y)}));
      CHECK(binary::trace(widened(point.x)));
    }
    on_every_backend(kGls254, [&](const Backend& backend) {
      CHECK(decoded(backend, line[0]) == point);
      CHECK(encoded(backend, point) == line[0]);
    });
  }
  on_every_backend(kGls254, [](const Backend& backend) {
    for (const Line& line : crrl("invalid")) CHECK_THROWS_AS(decoded(backend, line[0]), BadPoint);
  });
}

TEST_CASE("sifting keeps the valid strings, less infinity, whatever their unused bits") {
  std::vector<uint8_t> candidates;
  std::vector<Affine> expected;
  const std::vector<Line> invalid = crrl("invalid");
  size_t count = 0;
  for (const Line& line : crrl("valid")) {
    if (line[0] != Bytes{}) expected.push_back(decoded(gls254_portable_backend(), line[0]));
    for (Bytes bytes : {line[0], invalid[count++ % 8][0]}) {
      bytes[count % 2 == 0 ? 15 : 31] |= 0x80;
      candidates.insert(candidates.end(), bytes.begin(), bytes.end());
    }
  }
  on_every_backend(kGls254, [&](const Backend& backend) {
    CHECK(sift_vartime({}, backend, candidates) == expected);
  });
}

constexpr uint64_t kTop = uint64_t{1} << 63;
constexpr Words kOtherZero = {kTop | 1, kTop, kTop | 1, kTop};

// Where a reduction crosses limbs, and where the portable multiplier's columns are fullest.
std::vector<Words> edge_elements() {
  const uint64_t limbs[] = {0, 1, kTop, kTop | 1, ~kTop, ~0ULL, 0x1111111111111111, 15ULL << 60};
  std::vector<Words> elements = {{}, kOtherZero, {~0ULL, ~0ULL, ~0ULL, ~0ULL}};
  auto draw = seeded();
  while (elements.size() < 60) {
    Words& element = elements.emplace_back(random_words(draw));
    if (elements.size() % 8 == 0) continue;
    for (uint64_t& limb : element) limb = limbs[limb % std::size(limbs)];
  }
  return elements;
}

oracle::Number number(const F::Element& a) { return widened(F::to_words(a)[0]); }

TEST_CASE("the binary field is exact on its edges, in either form of an element") {
  for (const Words& left : edge_elements()) {
    const F::Element a = F::from_words({left});
    const oracle::Number plain = binary::add(widened(left));
    REQUIRE(number(a) == plain);
    REQUIRE(number(F::sqr(a)) == binary::mul(plain, plain));
    REQUIRE((F::is_zero(a) != 0) == (plain == oracle::Number{}));
    REQUIRE((F::is_zero(a) & ~F::may_be_zero(a)) == 0);
    REQUIRE((F::lacks_trace(a) == 0) == binary::trace(plain));
    for (const Words& right : edge_elements()) {
      REQUIRE(number(F::mul(a, F::from_words({right}))) == binary::mul(plain, widened(right)));
    }
    if (plain == oracle::Number{}) continue;
    Divider<F> divider(1);
    divider.push(a);
    divider.solve();
    REQUIRE(number(F::mul(a, divider.quotient(0))) == oracle::Number{1});
  }
}

TEST_CASE("equal, opposite and infinite points are known in their other form too") {
  const Backend& backend = gls254_portable_backend();
  const Affine points[] = {{}, kGls254.generator, kGls254.negated(kGls254.generator)};
  const F::Element zero = F::from_words({kOtherZero});
  for (const Affine& a : points) {
    for (const Affine& b : points) {
      Affine expected = a;
      backend.add({&expected, 1}, &b);
      const auto left = Point<F>::load(&a, 1);
      const auto right = Point<F>::load(&b, 1);
      const Point<F> other = {right.x ^ zero, right.y ^ zero};
      Point<F> sums[2];
      Adder<F> adder(2);
      adder.push<Guard::kVartime>(sums[0], left, other);
      adder.push<Guard::kComplete>(sums[1], other, left);
      adder.flush();
      std::array<Affine, 2> found;
      Point<F>::store_all(sums, found);
      CHECK(found == std::array{expected, expected});
    }
  }
}

}  // namespace
}  // namespace pcmm
