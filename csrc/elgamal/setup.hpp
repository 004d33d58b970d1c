// The set-up of a layer for compact ciphertexts. The server multiplies r, cut into limbs that are
// small enough to decrypt, as it would any input, and the products add up to d = W r mod q.
#pragma once

#include <span>

#include "elgamal/elgamal.hpp"

namespace pcmm {

struct SetUp {
  static constexpr unsigned kMinLimbBits = 2;
  static constexpr unsigned kMaxLimbBits = 31;

  // Draws the key, which serves this one exchange.
  explicit SetUp(unsigned limb_bits);

  size_t limbs() const { return digit_count(kFullScalar, limb_bits); }

  // Encrypts r as limbs by channels, the lowest limb first. Returns the public key.
  Affine request(const ElGamal& scheme, std::span<const Scalar> r,
                 std::span<Ciphertext> cipher) const;

  // `reply` is limbs by the entries of d. Throws NoLogarithm as decryption does.
  void learn(const ElGamal& scheme, const LogTable& logs, const Ciphertext* reply, uint64_t bound,
             std::span<Scalar> d) const;

  unsigned limb_bits;
  SecretBuffer<Scalar> key{1};
};

}  // namespace pcmm
