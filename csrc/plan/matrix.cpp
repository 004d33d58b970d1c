#include "plan/matrix.hpp"

#include <stdexcept>

namespace pcmm {

SparseMatrix::SparseMatrix(size_t rows, Integers starts, Integers indices, Integers weights)
    : Matrix(rows, starts.size() - 1), starts_(starts), indices_(indices), weights_(weights) {
  if (starts.empty() || starts.front() != 0 || starts.back() != std::ssize(indices) ||
      weights.size() != indices.size() || !std::ranges::is_sorted(starts)) {
    throw std::invalid_argument("the columns of the sparse matrix do not span its entries");
  }
  for (size_t column = 0; column < columns(); ++column) {
    int64_t previous = -1;
    for (int64_t k = starts[column]; k < starts[column + 1]; previous = indices[k++]) {
      if (indices[k] <= previous || static_cast<size_t>(indices[k]) >= rows) {
        throw std::invalid_argument("a row of the sparse matrix is out of order or out of range");
      }
    }
  }
}

void SparseMatrix::collect(size_t column, Rows rows, std::vector<Entry>& entries) const {
  const auto end = indices_.begin() + starts_[column + 1];
  const auto first = static_cast<int64_t>(rows.first);
  for (auto index = std::lower_bound(indices_.begin() + starts_[column], end, first);
       index != end && static_cast<size_t>(*index - first) < rows.count; ++index) {
    const int64_t weight = weights_[index - indices_.begin()];
    if (weight != 0) entries.push_back({static_cast<size_t>(*index - first), weight});
  }
}

}  // namespace pcmm
