#include "plan/compile.hpp"

#include <bit>
#include <stdexcept>
#include <string>
#include <utility>

#include "plan/bitplane.hpp"
#include "plan/columnwise.hpp"
#include "plan/schedule.hpp"

namespace pcmm {
namespace {

// Rows are planned in blocks, which bounds the slots of a program however tall the matrix is.
// A block has at most this many rows times bit planes.
constexpr size_t kMostLines = size_t{1} << 17;

struct Planner {
  std::string_view name;
  Graph (*plan)(const Matrix&, Rows);
};

constexpr Planner kBitplane = {"bitplane", plan_bitplane};
constexpr Planner kCussen = {"cussen", plan_cussen};
constexpr Planner kSchoolbook = {"schoolbook", plan_schoolbook};

struct Survey {
  size_t planes;
  // Cussen's method adds every weight into its row, and makes each multiple but the first.
  size_t cussen_at_least;
};

Survey survey(const Matrix& matrix) {
  if (matrix.rows() > Program::kMaxDimension || matrix.columns() > Program::kMaxDimension) {
    throw std::invalid_argument("the matrix has more than 2**31 rows or columns");
  }
  uint64_t all_bits = 0;
  size_t steps = 0;
  std::vector<size_t> last_seen(4096, SIZE_MAX);  // collisions only lower the count
  for (size_t column = 0; column < matrix.columns(); ++column) {
    for (const Entry& entry : matrix.column(column, {0, matrix.rows()})) {
      if (entry.weight < -kMaxWeight || entry.weight > kMaxWeight) {
        throw std::invalid_argument("the weight " + std::to_string(entry.weight) +
                                    " is beyond ±2**31");
      }
      const uint64_t magnitude = entry.magnitude();
      all_bits |= magnitude;
      const bool seen = std::exchange(last_seen[magnitude % last_seen.size()], column) == column;
      steps += seen || magnitude == 1 ? 1 : 2;
    }
  }
  return {static_cast<size_t>(std::bit_width(all_bits)) + 1,
          steps - std::min(steps, matrix.rows())};
}

Compiled compile_blocks(const Matrix& matrix, const Planner& planner, size_t planes) {
  Schedule schedule;
  for (const Rows rows : even_blocks(matrix.rows(), kMostLines / planes)) {
    schedule.append(planner.plan(matrix, rows));
  }
  return {std::move(schedule).finish(matrix.rows(), matrix.columns()), planner.name};
}

}  // namespace

Compiled compile(const Matrix& matrix, std::string_view method) {
  const auto [planes, cussen_at_least] = survey(matrix);
  for (const Planner& planner : {kBitplane, kCussen, kSchoolbook}) {
    if (method == planner.name) return compile_blocks(matrix, planner, planes);
  }
  if (method != "auto") {
    throw std::invalid_argument("the method must be auto, bitplane, cussen or schoolbook");
  }
  Compiled best = compile_blocks(matrix, kBitplane, planes);
  if (best.program.additions() <= cussen_at_least) return best;
  // Schoolbook can win only on a matrix so small that there is next to nothing to share.
  constexpr size_t kTinyProgram = 4096;
  for (const Planner& planner : {kCussen, kSchoolbook}) {
    Compiled other = compile_blocks(matrix, planner, planes);
    if (other.program.additions() < best.program.additions()) best = std::move(other);
    if (best.program.additions() > kTinyProgram) break;
  }
  return best;
}

}  // namespace pcmm
