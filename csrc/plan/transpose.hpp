// Running a graph backwards, which multiplies by the transpose of its matrix (Tellegen's
// principle). A value that k steps read becomes a sum of k terms, and a sum becomes a value with
// two readers, so the additions change only by the difference between inputs and outputs.
#pragma once

#include <span>

#include "plan/graph.hpp"

namespace pcmm {

// Builds the transpose of `forward` in `graph`, with input i for output i, and adds the result for
// its input j to totals[j].
void add_transpose(const Graph& forward, Graph& graph, std::span<Value> totals);

}  // namespace pcmm
