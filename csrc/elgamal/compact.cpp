#include "elgamal/compact.hpp"

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <vector>

#include "elgamal/random.hpp"
#include "scalar/modular.hpp"

namespace pcmm {
namespace {

constexpr TileSize kMaskTile = {64, 1024};
constexpr TileSize kSmallTile = {512, 2048};  // a few additions for each value

// The mask of the output at a flat index.
Scalar output_mask(const Order& order, const ScalarMatrix& d, const ScalarMatrix& s,
                   Sources sources, size_t index) {
  const size_t line = index / sources.places;
  const Scalar* kernel = d.row(line % d.rows);
  const Scalar* nonces = s.row(line / d.rows);
  Order::ProductSum sum;
  for (size_t tap = 0; tap < d.columns; ++tap) {
    const int64_t position = sources.at(index % sources.places, tap);
    if (position != Sources::kPadding) sum.add(kernel[tap], {nonces[position]});
  }
  return order.total(sum);
}

}  // namespace

std::unique_ptr<BaseTable> secret_base(const Backend& backend, const Scalar& alpha) {
  const SecretBuffer<Affine> base(1);
  base[0] = backend.curve().generator;
  backend.multiply(base.all(), alpha);
  std::unique_ptr<BaseTable> table = backend.base_table(base[0]);
  wipe_stack();
  return table;
}

Limbs::Limbs(unsigned bits) : bits_(bits) {
  if (bits < 2 || bits > 31) throw std::invalid_argument("a limb has 2 to 31 bits");
}

void Limbs::cut(std::span<const Scalar> scalars, int64_t* limbs) const {
  for (size_t limb = 0; limb < count(); ++limb) {
    for (const Scalar& scalar : scalars) {
      const Digit digit = digit_of(scalar, limb, bits_);
      *limbs++ = static_cast<int64_t>((digit.magnitude ^ digit.negative) - digit.negative);
    }
  }
}

void Limbs::join(const Order& order, const int64_t* limbs, std::span<Scalar> scalars) const {
  std::vector<Factor> weights(count(), order.one);
  for (size_t limb = 1; limb < count(); ++limb) {
    Scalar& weight = weights[limb].times_r = weights[limb - 1].times_r;
    for (unsigned bit = 0; bit < bits_; ++bit) weight = order.add(weight, weight);
  }
  for (size_t i = 0; i < scalars.size(); ++i) {
    Order::ProductSum sum;
    for (size_t limb = 0; limb < count(); ++limb) {
      sum.add(order.from_integer(limbs[limb * scalars.size() + i]), weights[limb]);
    }
    scalars[i] = order.total(sum);
  }
}

void Compact::mask(const FixedPoints& g, size_t channels, ScalarMatrix& s, const int64_t* values,
                   uint64_t bound, Affine* points) const {
  fill_random_scalars(backend.curve().order, s.entries.all());
  const SecretBuffer<Affine> masks(s.entries.size() * channels);  // by samples, positions, channels
  g.multiply(job, s.entries.all(), channels, masks.data());
  for_each_tile(job, masks.size(), kSmallTile, [&](size_t begin, size_t size, Worker&) {
    const SecretBuffer<Scalar> scalars(size);
    const SecretBuffer<Affine> messages(size);
    for (size_t i = begin; i < begin + size; ++i) {
      const size_t line = i / s.columns;
      const size_t nonce = line / channels * s.columns + i % s.columns;
      points[i] = masks[nonce * channels + line % channels];
      scalars[i - begin] = small_scalar(values[i]);
    }
    base.multiply(scalars.all(), std::bit_width(bound), messages.data());
    backend.add({points + begin, size}, messages.data());
  });
}

void Compact::unmask(const LogTable& logs, const FixedPoints& image, const ScalarMatrix& s,
                     Sources sources, const Affine* reply, uint64_t bound, int64_t* values) const {
  const size_t outputs = image.size() / sources.taps;
  // By samples, positions, outputs and taps.
  const SecretBuffer<Affine> masks(s.entries.size() * image.size());
  image.multiply(job, s.entries.all(), image.size(), masks.data());
  const auto mask_at = [&](size_t index, size_t tap) {
    const int64_t position = sources.at(index % sources.places, tap);
    if (position == Sources::kPadding) return Affine{};
    const size_t line = index / sources.places;
    const size_t nonce = line / outputs * s.columns + position;
    return masks[(nonce * outputs + line % outputs) * sources.taps + tap];
  };
  const auto starts = [&](size_t begin, std::span<const Scalar> shifts, Affine* points) {
    const std::span<Affine> sums = {points, shifts.size()};
    const SecretBuffer<Affine> terms(sums.size());
    base.multiply_plus_half(shifts, logs.bits(), points);
    backend.add(sums, reply + begin);
    for (size_t tap = 0; tap < sources.taps; ++tap) {
      for (size_t i = 0; i < terms.size(); ++i)
        terms[i] = backend.curve().negated(mask_at(begin + i, tap));
      backend.add(sums, terms.data());
    }
  };
  find_logarithms(job, base, logs, bound, starts, {values, s.rows * outputs * sources.places});
}

void Compact::mask(std::span<const Scalar> r, ScalarMatrix& s, const int64_t* values,
                   Affine* points) const {
  const Order& order = backend.curve().order;
  fill_random_scalars(order, s.entries.all());
  const size_t count = r.size() * s.entries.size();
  for_each_tile(job, count, kMaskTile, [&](size_t begin, size_t size, Worker&) {
    const SecretBuffer<Scalar> scalars(size);
    for (size_t i = begin; i < begin + size; ++i) {
      const size_t line = i / s.columns;
      const Factor nonce = {s.row(line / r.size())[i % s.columns]};
      scalars[i - begin] =
          order.add(order.multiply(r[line % r.size()], nonce), order.from_integer(values[i]));
    }
    base.multiply(scalars.all(), kFullScalar, points + begin);
  });
}

void Compact::unmask(const LogTable& logs, const ScalarMatrix& d, const ScalarMatrix& s,
                     Sources sources, const Affine* reply, uint64_t bound, int64_t* values) const {
  const Order& order = backend.curve().order;
  const auto starts = [&](size_t begin, std::span<const Scalar> shifts, Affine* points) {
    const SecretBuffer<Scalar> scalars(shifts.size());
    for (size_t i = 0; i < shifts.size(); ++i) {
      scalars[i] = order.add(order.from_small(shifts[i]),
                             order.negate(output_mask(order, d, s, sources, begin + i)));
    }
    base.multiply_plus_half(scalars.all(), kFullScalar, points);
    backend.add({points, shifts.size()}, reply + begin);
  };
  find_logarithms(job, base, logs, bound, starts, {values, s.rows * d.rows * sources.places});
}

void Compact::mask_limbs(const FixedPoints& g, Limbs limbs, std::span<const Scalar> r,
                         ScalarMatrix& s, Affine* points) const {
  const SecretBuffer<int64_t> values(limbs.count() * r.size());
  limbs.cut(r, values.data());
  mask(g, r.size(), s, values.data(), limbs.bound(), points);
  wipe_stack();
}

// Each tap of each output is an output of its own here.
void Compact::learn(const LogTable& logs, const FixedPoints& image, Limbs limbs,
                    const ScalarMatrix& s, const Affine* reply, uint64_t bound,
                    std::span<Scalar> d) const {
  const int64_t only_position = 0;
  const SecretBuffer<int64_t> values(limbs.count() * d.size());
  unmask(logs, image, s, {1, 1, &only_position}, reply, bound, values.data());
  limbs.join(backend.curve().order, values.data(), d);
  wipe_stack();
}

}  // namespace pcmm
