// Turning graphs into a program: ordering their steps by level, and giving each value a slot.
#pragma once

#include <vector>

#include "plan/graph.hpp"
#include "plan/program.hpp"

namespace pcmm {

class Schedule {
 public:
  // Adds a graph's levels after those so far. Nodes that no output needs are left out.
  void append(const Graph& graph);

  Program finish(size_t rows, size_t columns) &&;

 private:
  std::vector<LevelSize> sizes_;
  std::vector<std::vector<Step>> parts_;  // one for each graph, so that growing never copies
};

}  // namespace pcmm
