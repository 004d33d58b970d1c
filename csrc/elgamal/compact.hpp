// Compact ciphertexts: under a secret base H, the value x of channel c and position p is the one
// point (x + r_c s_p) H. A layer's r lasts, and each sample has its own s. elgamal/setup.hpp finds
// d = W r, from which the masks of the outputs follow.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "base/job.hpp"
#include "curve/backend.hpp"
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

  size_t places;
  const int64_t* positions;  // places by taps
};

struct Compact {
  const Job& job;
  const Backend& backend;
  const BaseTable& base;

  // Draws `s`, and masks values laid out as samples by channels by positions.
  void mask(std::span<const Scalar> r, ScalarMatrix& s, const int64_t* values,
            Affine* points) const;

  // Recovers values laid out as samples by outputs by places. Throws NoLogarithm, after all the
  // work, unless each is an integer within the bound.
  void unmask(const LogTable& logs, const ScalarMatrix& d, const ScalarMatrix& s, Sources sources,
              const Affine* reply, uint64_t bound, int64_t* values) const;
};

}  // namespace pcmm
