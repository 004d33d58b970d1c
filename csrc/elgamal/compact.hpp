// Compact ciphertexts: under a secret base H, the value x of channel c and position p is the one
// point x H + s_p g_c, where each sample has its own s. The masks of the outputs follow from the
// layer's image D = W g.
//
// The g_c are public points at first. A layer that is set up has g_c = r_c H for a secret r, and
// knows d = W r, so that each mask is a multiple of H alone. docs/security.md derives both forms.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "base/job.hpp"
#include "curve/backend.hpp"
#include "elgamal/fixed_points.hpp"
#include "elgamal/logarithm.hpp"

namespace pcmm {

// The table of H = alpha G.
std::unique_ptr<BaseTable> secret_base(const Backend& backend, const Scalar& alpha);

// A row-major matrix of secret scalars: d, as outputs by taps, or s, as samples by positions.
struct ScalarMatrix {
  ScalarMatrix(size_t rows, size_t columns)
      : rows(rows), columns(columns), entries(rows * columns) {}

  const Scalar* row(size_t index) const { return entries.data() + index * columns; }

  size_t rows;
  size_t columns;
  SecretBuffer<Scalar> entries;
};

// Which position each tap reads, for each place of the output.
struct Sources {
  static constexpr int64_t kPadding = -1;

  int64_t at(size_t place, size_t tap) const { return positions[place * taps + tap]; }

  size_t places;
  size_t taps;
  const int64_t* positions;
};

// How r is cut into signed numbers that are small enough to go through a layer as samples.
class Limbs {
 public:
  explicit Limbs(unsigned bits);

  size_t count() const { return digit_count(kFullScalar, bits_); }
  uint64_t bound() const { return uint64_t{1} << (bits_ - 1); }

  // `limbs` has `count` rows, the lowest first, with an entry for each scalar.
  void cut(std::span<const Scalar> scalars, int64_t* limbs) const;
  // The inverse, mod q, for limbs of any size.
  void join(const Order& order, const int64_t* limbs, std::span<Scalar> scalars) const;

 private:
  unsigned bits_;
};

// Each `mask` draws `s`, and takes values laid out as samples by channels by positions. Each
// `unmask` gives them as samples by outputs by places. It throws NoLogarithm, after all the work,
// unless each is an integer within the bound.
struct Compact {
  const Job& job;
  const Backend& backend;
  const BaseTable& base;

  // With the first `channels` points of `g`. The image is laid out as outputs by taps.
  void mask(const FixedPoints& g, size_t channels, ScalarMatrix& s, const int64_t* values,
            uint64_t bound, Affine* points) const;
  void unmask(const LogTable& logs, const FixedPoints& image, const ScalarMatrix& s,
              Sources sources, const Affine* reply, uint64_t bound, int64_t* values) const;

  // For a layer that is set up.
  void mask(std::span<const Scalar> r, ScalarMatrix& s, const int64_t* values,
            Affine* points) const;
  void unmask(const LogTable& logs, const ScalarMatrix& d, const ScalarMatrix& s, Sources sources,
              const Affine* reply, uint64_t bound, int64_t* values) const;

  // Setting up: the limbs of r are masked as samples, and the reply to those gives d.
  void mask_limbs(const FixedPoints& g, Limbs limbs, std::span<const Scalar> r, ScalarMatrix& s,
                  Affine* points) const;
  void learn(const LogTable& logs, const FixedPoints& image, Limbs limbs, const ScalarMatrix& s,
             const Affine* reply, uint64_t bound, std::span<Scalar> d) const;
};

}  // namespace pcmm
