#include "elgamal/compact.hpp"

#include "elgamal/random.hpp"
#include "scalar/modular.hpp"

namespace pcmm {
namespace {

constexpr TileSize kMaskTile = {64, 1024};

// The mask of the output at a flat index.
Scalar output_mask(const ScalarMatrix& d, const ScalarMatrix& s, Sources sources, size_t index) {
  const size_t line = index / sources.places;
  const int64_t* positions = sources.positions + index % sources.places * d.columns;
  const Scalar* kernel = d.row(line % d.rows);
  const Scalar* nonces = s.row(line / d.rows);
  mod_q::ProductSum sum;
  for (size_t tap = 0; tap < d.columns; ++tap) {
    if (positions[tap] != Sources::kPadding) sum.add(kernel[tap], {nonces[positions[tap]]});
  }
  return sum.total();
}

}  // namespace

std::unique_ptr<BaseTable> secret_base(const Backend& backend, const Scalar& alpha) {
  const SecretBuffer<Affine> base(1);
  base[0] = kGenerator;
  backend.multiply(base.all(), alpha);
  std::unique_ptr<BaseTable> table = backend.base_table(base[0]);
  wipe_stack();
  return table;
}

void Compact::mask(std::span<const Scalar> r, ScalarMatrix& s, const int64_t* values,
                   Affine* points) const {
  fill_random_scalars(s.entries.all());
  const size_t count = r.size() * s.entries.size();
  for_each_tile(job, count, kMaskTile, [&](size_t begin, size_t size, Worker&) {
    const SecretBuffer<Scalar> scalars(size);
    for (size_t i = begin; i < begin + size; ++i) {
      const size_t line = i / s.columns;
      const mod_q::Factor nonce = {s.row(line / r.size())[i % s.columns]};
      scalars[i - begin] =
          mod_q::add(mod_q::multiply(r[line % r.size()], nonce), mod_q::from_integer(values[i]));
    }
    base.multiply(scalars.all(), kFullScalar, points + begin);
  });
}

void Compact::unmask(const LogTable& logs, const ScalarMatrix& d, const ScalarMatrix& s,
                     Sources sources, const Affine* reply, uint64_t bound, int64_t* values) const {
  const auto starts = [&](size_t begin, std::span<const Scalar> shifts, Affine* points) {
    const SecretBuffer<Scalar> scalars(shifts.size());
    for (size_t i = 0; i < shifts.size(); ++i) {
      scalars[i] = mod_q::add(mod_q::from_small(shifts[i]),
                              mod_q::negate(output_mask(d, s, sources, begin + i)));
    }
    base.multiply_plus_half(scalars.all(), kFullScalar, points);
    backend.add({points, shifts.size()}, reply + begin);
  };
  find_logarithms(job, base, logs, bound, starts, {values, s.rows * d.rows * sources.places});
}

}  // namespace pcmm
