// The planner that shares work across columns. Each row is sliced into planes of signed binary
// digits, and the columns are cut into groups. A group's distinct partial sums are made once, each
// plane sums its terms over the groups, and doublings combine the planes. A matrix with
// many more columns than rows takes the plan of its transpose, run backwards.
#pragma once

#include "plan/graph.hpp"
#include "plan/matrix.hpp"

namespace pcmm {

Graph plan_bitplane(const Matrix& matrix, Rows rows);

}  // namespace pcmm
