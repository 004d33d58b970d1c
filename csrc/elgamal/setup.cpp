#include "elgamal/setup.hpp"

#include <stdexcept>
#include <vector>

#include "elgamal/random.hpp"
#include "scalar/modular.hpp"

namespace pcmm {

SetUp::SetUp(unsigned limb_bits) : limb_bits(limb_bits) {
  if (limb_bits < kMinLimbBits || limb_bits > kMaxLimbBits) {
    throw std::invalid_argument("a limb has 2 to 31 bits");
  }
  fill_random_scalars(key.all());
}

// With the secret key x at hand, (kG, (kx + m)G) needs no table of the public one.
Affine SetUp::request(const ElGamal& scheme, std::span<const Scalar> r,
                      std::span<Ciphertext> cipher) const {
  for_each_tile(scheme.job, cipher.size(), {64, 1024}, [&](size_t begin, size_t size, Worker&) {
    const SecretBuffer<Scalar> scalars(2 * size);
    const SecretBuffer<Scalar> randomness(size);
    fill_random_scalars(randomness.all());
    for (size_t i = 0; i < size; ++i) {
      const Digit digit = digit_of(r[(begin + i) % r.size()], (begin + i) / r.size(), limb_bits);
      const auto limb = static_cast<int64_t>((digit.magnitude ^ digit.negative) - digit.negative);
      const mod_q::Factor k = {randomness[i]};
      scalars[2 * i] = mod_q::multiply({1}, k);
      scalars[2 * i + 1] = mod_q::add(mod_q::multiply(key[0], k), mod_q::from_integer(limb));
    }
    scheme.generator.multiply(scalars.all(), kFullScalar, points_of(cipher.subspan(begin)).data());
  });
  Affine public_key;
  scheme.generator.multiply(key.all(), kFullScalar, &public_key);
  mark_public(&public_key, sizeof public_key);
  wipe_stack();
  return public_key;
}

void SetUp::learn(const ElGamal& scheme, const LogTable& logs, const Ciphertext* reply,
                  uint64_t bound, std::span<Scalar> d) const {
  const SecretBuffer<int64_t> values(limbs() * d.size());
  scheme.decrypt(key[0], logs, {reply, values.size()}, bound, values.data());
  std::vector<mod_q::Factor> weights(limbs(), mod_q::kOne);
  for (size_t limb = 1; limb < limbs(); ++limb) {
    Scalar& weight = weights[limb].times_r = weights[limb - 1].times_r;
    for (unsigned bit = 0; bit < limb_bits; ++bit) weight = mod_q::add(weight, weight);
  }
  for (size_t i = 0; i < d.size(); ++i) {
    mod_q::ProductSum sum;
    for (size_t limb = 0; limb < limbs(); ++limb) {
      sum.add(mod_q::from_integer(values[limb * d.size() + i]), weights[limb]);
    }
    d[i] = sum.total();
  }
  wipe_stack();
}

}  // namespace pcmm
