// Runs all code that touches a secret, with the secrets marked as uninitialised memory. Valgrind or
// MemorySanitizer then reports any branch or address that depends on one. base/secret.hpp does the
// marking; `mark_public` in csrc/ shows each place where something is let out on purpose.
//
// With a second argument it plants a leak on a result that derives from each secret, which shows
// both that the checker works and that the secret's mark lasts through the arithmetic.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "base/secret.hpp"
#include "elgamal/random.hpp"
#include "layer.hpp"
#include "party.hpp"
#include "scalar/modular.hpp"

namespace pcmm {
namespace {

bool planting = false;
int caught = 0;

// A child branches on the word, and the checker must end it with its own status.
void leak_if_planted(const char* secret, uint64_t word) {
  constexpr int kReported = 99;
  if (!planting) return;
  if (fork() == 0) {
    if (word % 2 == 0) std::fputs("even", stderr);
    _exit(0);
  }
  int status = 0;
  if (wait(&status) < 0 || WEXITSTATUS(status) != kReported) {
    std::printf("a planted leak of the %s went unseen\n", secret);
    std::exit(1);
  }
  ++caught;
}

template <class T>
void declassify(const std::vector<T>& values) {
  mark_public(values.data(), values.size() * sizeof(T));
}

bool round_trip(const Party& party, size_t count, int64_t bound) {
  std::vector<int64_t> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = (static_cast<int64_t>(i % 3) - 1) * (bound / 2);
  mark_secret(values.data(), count * sizeof(int64_t));

  std::vector<Ciphertext> trivial(count);
  party.scheme().add_plain(trivial, values.data(), bound);
  leak_if_planted("plaintext", trivial[0].c2.x[0]);

  std::vector<Ciphertext> cipher = party.encrypt(values, bound);
  leak_if_planted("randomness", cipher[0].c1.x[0]);
  declassify(cipher);
  party.scheme().rerandomize(party.key(), cipher);
  party.scheme().add_plain(cipher, values.data(), bound);
  cipher.back() = {};  // a sender may choose infinite points
  declassify(cipher);

  const std::vector<int64_t> doubled = party.decrypt(cipher, bound);
  leak_if_planted("result", doubled[0]);
  declassify(doubled);
  declassify(values);
  values.back() = 0;
  return std::ranges::equal(doubled, values, [](int64_t a, int64_t b) { return a == 2 * b; });
}

Scalar drawn(const Backend& backend) {
  Scalar scalar;
  fill_random_scalars(backend.curve().order, {&scalar, 1});
  return scalar;
}

// Each of these results derives from one secret, and all else that goes into it is public.
void plant_on_each_alone(const Party& party, const BaseTable& base, const Scalar& r) {
  const ElGamal& scheme = party.scheme();
  const Order& order = scheme.backend.curve().order;
  const Scalar one[] = {{1}};
  Affine point;
  base.multiply(one, kFullScalar, &point);
  leak_if_planted("secret base", point.x[0]);
  leak_if_planted("layer key", order.add(order.multiply(r, order.one), one[0])[0]);

  const Limbs limbs(31);
  std::vector<int64_t> pieces(limbs.count());
  limbs.cut({&r, 1}, pieces.data());
  leak_if_planted("layer key's limb", pieces[1]);

  const Compact public_base = {scheme.job, scheme.backend, scheme.generator};
  ScalarMatrix s(1, 1);
  int64_t value = 0;
  public_base.mask(one, s, &value, &point);
  leak_if_planted("nonce", point.x[0]);
  for (const bool tables : {false, true}) {
    const FixedPoints g(scheme.job, scheme.backend, {&scheme.backend.curve().generator, 1}, tables);
    public_base.mask(g, 1, s, &value, 1, &point);
    leak_if_planted(tables ? "nonce, through a comb," : "nonce, with no table,", point.x[0]);
  }
  uint64_t key = 1;
  party.logs().look_up_vartime({&key, 1});
  leak_if_planted("logarithm's hit", key / LogTable::kHit);
  const auto starts = [&](size_t, std::span<const Scalar> shifts, Affine* points) {
    scheme.generator.multiply_plus_half(shifts, party.logs().bits(), points);
    leak_if_planted("logarithm's shift", points->x[0]);
  };
  find_logarithms(scheme.job, scheme.generator, party.logs(), 0, starts, {&value, 1});
}

// `mask` and `unmask` are one form's. The values have zeros among them, and so have the results.
template <class Mask, class Unmask>
bool compact_round_trip(const Backend& backend, Mask mask, Unmask unmask) {
  const std::vector<int64_t> values = {0, 0, 90, -110, 7, 7};
  mark_secret(values.data(), values.size() * sizeof(int64_t));
  ScalarMatrix s(values.size() / 2, 1);
  std::vector<Affine> points(values.size());
  mask(s, values.data(), points.data());
  declassify(points);
  butterfly(backend, points);
  std::vector<int64_t> results(values.size());
  unmask(s, points.data(), results.data());
  leak_if_planted("compact result", results[0]);
  declassify(results);
  if (results != std::vector<int64_t>{0, 0, -20, 200, 14, 0}) return false;
  points[0] = {};
  try {
    unmask(s, points.data(), results.data());
  } catch (const NoLogarithm&) {
    return true;
  }
  return false;
}

bool both_compact_forms(const Party& party) {
  const Job& job = party.scheme().job;
  const Backend& backend = party.scheme().backend;
  const auto base = secret_base(backend, drawn(backend));
  const Scalar r[] = {drawn(backend), drawn(backend)};
  plant_on_each_alone(party, *base, r[0]);
  const Compact scheme = {job, backend, *base};
  const LogTable logs(job, backend, *base, 6);

  // With equal points, the image's second is infinite, as a row of zeros would make it.
  const PublicPoints layer(job, backend, {backend.curve().generator, backend.curve().generator},
                           true);
  ScalarMatrix d(2, 1);
  set_up(scheme, logs, layer, Limbs(9), r, d);
  leak_if_planted("set-up's result", d.entries[0][0]);
  const bool before = compact_round_trip(
      backend,
      [&](ScalarMatrix& s, const int64_t* values, Affine* points) {
        scheme.mask(layer.g, 2, s, values, 110, points);
      },
      [&](const ScalarMatrix& s, const Affine* reply, int64_t* values) {
        scheme.unmask(logs, layer.image, s, kLinear, reply, 200, values);
      });
  const bool after = compact_round_trip(
      backend,
      [&](ScalarMatrix& s, const int64_t* values, Affine* points) {
        scheme.mask(r, s, values, points);
      },
      [&](const ScalarMatrix& s, const Affine* reply, int64_t* values) {
        scheme.unmask(logs, d, s, kLinear, reply, 200, values);
      });
  return before && after;
}

bool exercise(const Backend& backend) {
  const Scalar secret = drawn(backend);
  Affine point = backend.curve().generator;
  backend.multiply({&point, 1}, secret);
  leak_if_planted("key", point.x[0]);
  const Party party(backend, 1, secret, 6);
  // Lanes run over giant steps where values are few, and over values where they are many.
  const bool right =
      round_trip(party, 3, 1 << 12) && round_trip(party, 21, 200) && both_compact_forms(party);
  if (planting) std::printf("all %d planted ones were caught\n", caught);
  return right;
}

}  // namespace
}  // namespace pcmm

int main(int count, char** arguments) {
  constexpr int kNoSuchBackend = 77;
  pcmm::planting = count > 2;
  for (const pcmm::Curve* curve : pcmm::kCurves) {
    for (const pcmm::Backend* backend : pcmm::available_backends(*curve)) {
      if (count > 1 && backend->name() == arguments[1]) return pcmm::exercise(*backend) ? 0 : 1;
    }
  }
  return kNoSuchBackend;
}
