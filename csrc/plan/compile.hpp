// From a matrix to a program, by one of the planners or by the cheapest.
#pragma once

#include <string_view>

#include "plan/matrix.hpp"
#include "plan/program.hpp"

namespace pcmm {

struct Compiled {
  Program program;
  std::string_view method;  // never "auto"
};

// Throws std::invalid_argument for an unknown method, or a weight beyond ±kMaxWeight.
Compiled compile(const Matrix& matrix, std::string_view method);

}  // namespace pcmm
