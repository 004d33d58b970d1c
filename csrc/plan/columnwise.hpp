// The two planners that multiply each input by its column of weights, then add up the columns.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "plan/graph.hpp"
#include "plan/matrix.hpp"

namespace pcmm {

// One double-and-add multiplication for each weight.
Graph plan_schoolbook(const Matrix& matrix, Rows rows);

// Ramapragada and Banerjee's Algorithm 3, with signs folded and zeros skipped.
Graph plan_cussen(const Matrix& matrix, Rows rows);

// The compression of their Algorithm 2: a column's distinct values in order, then the distinct
// differences between neighbours, and so on.
using Compression = std::array<std::vector<uint64_t>, 4>;
Compression compress(std::vector<uint64_t> values);

}  // namespace pcmm
