// Running a program over columns of points, or over one column of integers.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/job.hpp"
#include "curve/backend.hpp"
#include "plan/program.hpp"

namespace pcmm {

// A matrix within a flat array: entry (i, j) is at rows[i] + columns[j]. Offsets describe a batch,
// a transpose or the patches of a convolution, with no copy.
template <class Point>
struct PointMatrix {
  std::span<Point> points;
  std::span<const int64_t> rows;
  std::span<const int64_t> columns;

  Point& at(size_t row, size_t column) const { return points[rows[row] + columns[column]]; }
};

// target = program's matrix * source. Throws std::invalid_argument if shapes or offsets do not fit.
void execute_vartime(const Job& job, const Backend& backend, const Program& program,
                     const PointMatrix<const Affine>& source, const PointMatrix<Affine>& target);

// The same for residues, with a modulus below 2^63.
std::vector<uint64_t> execute_modulo(const Program& program, std::span<const uint64_t> column,
                                     uint64_t modulus);

}  // namespace pcmm
