#include "elgamal/elgamal.hpp"

#include <algorithm>
#include <bit>
#include <vector>

#include "base/buffer.hpp"
#include "elgamal/random.hpp"

namespace pcmm {
namespace {

constexpr TileSize kCheapTile = {1024, 2048};  // an addition or two for each value
constexpr TileSize kEncryptionTile = {64, 1024};

void add_plain_to_tile(const ElGamal& scheme, std::span<Ciphertext> tile, const int64_t* values,
                       uint64_t bound) {
  const SecretBuffer<Scalar> scalars(tile.size());
  const SecretBuffer<Affine> messages(tile.size());
  const SecretBuffer<Affine> sums(tile.size());
  std::transform(values, values + tile.size(), scalars.data(), small_scalar);
  scheme.generator.multiply(scalars.all(), std::bit_width(bound), messages.data());
  for (size_t i = 0; i < tile.size(); ++i) sums[i] = tile[i].c2;
  scheme.backend.add(sums.all(), messages.data());
  for (size_t i = 0; i < tile.size(); ++i) tile[i].c2 = sums[i];
}

void encrypt_zeros(const ElGamal& scheme, const BaseTable& key, std::span<Ciphertext> tile) {
  const SecretBuffer<Scalar> randomness(tile.size());
  const SecretBuffer<Affine> products(tile.size());
  fill_random_scalars(scheme.backend.curve().order, randomness.all());
  scheme.generator.multiply(randomness.all(), kFullScalar, products.data());
  for (size_t i = 0; i < tile.size(); ++i) tile[i].c1 = products[i];
  key.multiply(randomness.all(), kFullScalar, products.data());
  for (size_t i = 0; i < tile.size(); ++i) tile[i].c2 = products[i];
}

uint64_t magnitude(int64_t value) {
  return value < 0 ? 0 - static_cast<uint64_t>(value) : static_cast<uint64_t>(value);
}

}  // namespace

void ElGamal::add_plain(std::span<Ciphertext> cipher, const int64_t* values, uint64_t bound) const {
  for_each_tile(job, cipher.size(), kCheapTile, [&](size_t begin, size_t size, Worker&) {
    add_plain_to_tile(*this, cipher.subspan(begin, size), values + begin, bound);
  });
}

void ElGamal::rerandomize(const BaseTable& key, std::span<Ciphertext> cipher) const {
  for_each_tile(job, cipher.size(), kEncryptionTile, [&](size_t begin, size_t size, Worker&) {
    const SecretBuffer<Ciphertext> zeros(size);
    encrypt_zeros(*this, key, zeros.all());
    backend.add(points_of(cipher.subspan(begin, size)), points_of(zeros.all()).data());
  });
}

void ElGamal::encrypt(const BaseTable& key, const int64_t* values, uint64_t bound,
                      std::span<Ciphertext> cipher) const {
  for_each_tile(job, cipher.size(), kEncryptionTile, [&](size_t begin, size_t size, Worker&) {
    const auto tile = cipher.subspan(begin, size);
    encrypt_zeros(*this, key, tile);
    add_plain_to_tile(*this, tile, values + begin, bound);
  });
}

void ElGamal::decrypt(const Scalar& secret, const LogTable& logs,
                      std::span<const Ciphertext> cipher, uint64_t bound, int64_t* values) const {
  const auto starts = [&](size_t begin, std::span<const Scalar> shifts, Affine* points) {
    const std::span<Affine> sums = {points, shifts.size()};
    const SecretBuffer<Affine> terms(sums.size());
    for (size_t i = 0; i < sums.size(); ++i) {
      sums[i] = backend.curve().negated(cipher[begin + i].c1);
      terms[i] = cipher[begin + i].c2;
    }
    backend.multiply(sums, secret);
    backend.add(sums, terms.data());
    generator.multiply_plus_half(shifts, logs.bits(), terms.data());
    backend.add(sums, terms.data());
  };
  find_logarithms(job, generator, logs, bound, starts, {values, cipher.size()});
}

void add_points(const Job& job, const Backend& backend, std::span<Affine> sums,
                const Affine* addends) {
  for_each_tile(job, sums.size(), kCheapTile, [&](size_t begin, size_t size, Worker&) {
    backend.add(sums.subspan(begin, size), addends + begin);
  });
}

void scale_vartime(const Job& job, const Backend& backend, std::span<Ciphertext> cipher,
                   const int64_t* factors) {
  for_each_tile(job, cipher.size(), kEncryptionTile, [&](size_t begin, size_t size, Worker&) {
    const std::span<Affine> points = points_of(cipher.subspan(begin, size));
    uint64_t all_bits = 0;
    for (size_t i = 0; i < size; ++i) all_bits |= magnitude(factors[begin + i]);
    std::vector<Affine> sums(points.size());
    std::vector<Affine> terms(points.size());
    for (uint64_t bit = std::bit_floor(all_bits); bit != 0; bit /= 2) {
      for (size_t i = 0; i < points.size(); ++i) {
        const int64_t factor = factors[begin + i / 2];
        const Affine term = factor < 0 ? backend.curve().negated(points[i]) : points[i];
        terms[i] = (magnitude(factor) & bit) != 0 ? term : Affine{};
      }
      backend.add(sums, terms.data());
      if (bit > 1) backend.add(sums, sums.data());
    }
    std::ranges::copy(sums, points.begin());
  });
}

}  // namespace pcmm
