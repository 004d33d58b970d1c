// EC-ElGamal in the exponent: m is encrypted for the key H = xG as (rG, rH + mG).
#pragma once

#include <cstdint>
#include <span>

#include "base/job.hpp"
#include "curve/backend.hpp"
#include "elgamal/logarithm.hpp"

namespace pcmm {

struct Ciphertext {
  Affine c1;
  Affine c2;
};

inline std::span<Affine> points_of(std::span<Ciphertext> cipher) {
  return {reinterpret_cast<Affine*>(cipher.data()), 2 * cipher.size()};
}

// A `bound` is public, at most kMaxBound, and no value's magnitude exceeds it.
struct ElGamal {
  const Job& job;
  const Backend& backend;
  const BaseTable& generator;

  // Adds each value to its ciphertext, with no fresh randomness.
  void add_plain(std::span<Ciphertext> cipher, const int64_t* values, uint64_t bound) const;

  // Adds a fresh encryption of zero to each ciphertext.
  void rerandomize(const BaseTable& key, std::span<Ciphertext> cipher) const;

  void encrypt(const BaseTable& key, const int64_t* values, uint64_t bound,
               std::span<Ciphertext> cipher) const;

  // Throws NoLogarithm, after all the work, unless each ciphertext holds an integer within the
  // bound.
  void decrypt(const Scalar& secret, const LogTable& logs, std::span<const Ciphertext> cipher,
               uint64_t bound, int64_t* values) const;
};

// sums[i] += addends[i]
void add_points(const Job& job, const Backend& backend, std::span<Affine> sums,
                const Affine* addends);

// Multiplies each ciphertext by its own integer. The time shows the largest of them.
void scale_vartime(const Job& job, const Backend& backend, std::span<Ciphertext> cipher,
                   const int64_t* factors);

}  // namespace pcmm
