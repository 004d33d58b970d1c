#include "plan/matrix.hpp"

#include <numeric>
#include <stdexcept>
#include <utility>

#include "base/buffer.hpp"

namespace pcmm {

std::vector<Rows> even_blocks(size_t rows, size_t most) {
  std::vector<Rows> blocks;
  for (size_t first = 0, left = ceil_div(rows, most); left > 0; --left) {
    blocks.push_back({first, (rows - first) / left});
    first += blocks.back().count;
  }
  return blocks;
}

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

// A counting sort by row.
std::unique_ptr<Matrix> SparseMatrix::make_transposed() const {
  const size_t count = indices_.size();
  std::vector<int64_t> arrays(rows() + 1 + 2 * count);
  const auto starts = std::span(arrays).first(rows() + 1);
  const auto indices = std::span(arrays).subspan(rows() + 1, count);
  const auto weights = std::span(arrays).last(count);
  for (const int64_t row : indices_) ++starts[row];
  std::inclusive_scan(starts.begin(), starts.end(), starts.begin());
  for (size_t column = columns(); column-- > 0;) {
    for (int64_t k = starts_[column]; k < starts_[column + 1]; ++k) {
      const int64_t place = --starts[indices_[k]];
      indices[place] = static_cast<int64_t>(column);
      weights[place] = weights_[k];
    }
  }
  auto other = std::make_unique<SparseMatrix>(columns(), starts, indices, weights);
  other->owned_ = std::move(arrays);
  return other;
}

}  // namespace pcmm
