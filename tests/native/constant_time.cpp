// Runs all code that touches a secret, with the secrets marked as uninitialised memory. Valgrind or
// MemorySanitizer then reports any branch or address that depends on one. base/secret.hpp does the
// marking; `mark_public` in csrc/ shows each place where something is let out on purpose.
//
// With a second argument it plants a leak on a result that derives from that secret alone, which
// shows both that the checker works and that the secret's mark lasts through the arithmetic.
#include <cstdio>
#include <cstring>

#include "base/secret.hpp"
#include "elgamal/random.hpp"
#include "party.hpp"

namespace pcmm {
namespace {

const char* planted = "";

void leak_if_planted(const char* secret, uint64_t word) {
  if (std::strcmp(planted, secret) == 0 && word % 2 == 0) std::puts("even");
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

bool exercise(const Backend& backend) {
  Scalar secret;
  fill_random_scalars({&secret, 1});
  Affine point = kGenerator;
  backend.multiply({&point, 1}, secret);
  leak_if_planted("key", point.x[0]);
  const Party party(backend, 1, secret, 6);
  // Lanes run over giant steps where values are few, and over values where they are many.
  return round_trip(party, 3, 1 << 12) && round_trip(party, 21, 200);
}

}  // namespace
}  // namespace pcmm

int main(int count, char** arguments) {
  constexpr int kNoSuchBackend = 77;
  if (count > 2) pcmm::planted = arguments[2];
  for (const pcmm::Backend* backend : pcmm::available_backends()) {
    if (count > 1 && backend->name() == arguments[1]) return pcmm::exercise(*backend) ? 0 : 1;
  }
  return kNoSuchBackend;
}
