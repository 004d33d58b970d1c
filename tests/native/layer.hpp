// A layer whose server's part needs only additions: output 0 is the sum of two channels, and output
// 1 their difference. It has one tap and one position.
#pragma once

#include <array>
#include <vector>

#include "elgamal/commitment.hpp"
#include "elgamal/setup.hpp"
#include "party.hpp"

namespace pcmm {

inline constexpr std::array<int64_t, 1> kOnlyPosition = {0};
inline constexpr Sources kLinear = {1, kOnlyPosition.data()};

// Replaces each two runs of `run` points by their sum and their difference.
inline void butterfly(const Backend& backend, std::span<Affine> points, size_t run) {
  std::vector<Affine> addends(points.size());
  for (size_t i = 0; i < points.size(); ++i) {
    addends[i ^ run] = points[i];
    if ((i & run) != 0) points[i] = negated(points[i]);
  }
  backend.add(points, addends.data());
}

inline void set_up(const Party& party, const SetUp& exchange, std::span<const Scalar> r,
                   ScalarMatrix& d) {
  std::vector<Ciphertext> cipher(2 * exchange.limbs());
  exchange.request(party.scheme(), r, cipher);
  mark_public(cipher.data(), cipher.size() * sizeof(Ciphertext));
  butterfly(party.scheme().backend, points_of(cipher), 2);
  const uint64_t bound = uint64_t{1} << exchange.limb_bits;
  exchange.learn(party.scheme(), party.logs(), cipher.data(), bound, d.entries.all());
}

}  // namespace pcmm
