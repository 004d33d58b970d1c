// Views of an integer matrix, dense or sparse, which planners read a column at a time.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

namespace pcmm {

inline constexpr int64_t kMaxWeight = int64_t{1} << 31;

struct Entry {
  size_t row;
  int64_t weight;  // never zero

  uint64_t magnitude() const { return static_cast<uint64_t>(weight < 0 ? -weight : weight); }
};

// A run of rows, which a planner turns into one graph.
struct Rows {
  size_t first;
  size_t count;
};

// Cuts all rows into as few runs of at most `most` as will do.
std::vector<Rows> even_blocks(size_t rows, size_t most);

class Matrix {
 public:
  Matrix(size_t rows, size_t columns) : rows_(rows), columns_(columns) {}
  virtual ~Matrix() = default;

  size_t rows() const { return rows_; }
  size_t columns() const { return columns_; }

  // The non-zero entries of a column within `rows`, numbered from its first. Valid until the next
  // call.
  std::span<const Entry> column(size_t index, Rows rows) const {
    if (on_read) on_read();
    entries_.clear();
    collect(index, rows, entries_);
    return entries_;
  }

  // The result must not outlive the weights.
  std::unique_ptr<Matrix> transposed() const {
    std::unique_ptr<Matrix> other = make_transposed();
    other->on_read = on_read;
    return other;
  }

  // Called for each column read. It may stop the planner by throwing.
  std::function<void()> on_read;

 private:
  virtual void collect(size_t column, Rows rows, std::vector<Entry>& entries) const = 0;
  virtual std::unique_ptr<Matrix> make_transposed() const = 0;

  size_t rows_;
  size_t columns_;
  mutable std::vector<Entry> entries_;
};

template <class Weight>
class DenseMatrix final : public Matrix {
 public:
  // Row by row.
  DenseMatrix(size_t rows, size_t columns, const Weight* weights)
      : Matrix(rows, columns), weights_(weights), row_stride_(columns) {}

 private:
  void collect(size_t column, Rows rows, std::vector<Entry>& entries) const override {
    for (size_t row = 0; row < rows.count; ++row) {
      const Weight weight = weights_[(rows.first + row) * row_stride_ + column * column_stride_];
      if (weight != 0) entries.push_back({row, weight});
    }
  }

  std::unique_ptr<Matrix> make_transposed() const override {
    auto other = std::make_unique<DenseMatrix>(columns(), rows(), weights_);
    other->row_stride_ = column_stride_;
    other->column_stride_ = row_stride_;
    return other;
  }

  const Weight* weights_;
  size_t row_stride_;
  size_t column_stride_ = 1;
};

// Compressed sparse columns. Throws std::invalid_argument unless the arrays are consistent, with
// rows rising within each column.
class SparseMatrix final : public Matrix {
 public:
  using Integers = std::span<const int64_t>;
  SparseMatrix(size_t rows, Integers starts, Integers indices, Integers weights);

 private:
  void collect(size_t column, Rows rows, std::vector<Entry>& entries) const override;
  std::unique_ptr<Matrix> make_transposed() const override;

  Integers starts_;
  Integers indices_;
  Integers weights_;
  std::vector<int64_t> owned_;  // the three arrays, if this is the transpose of another
};

}  // namespace pcmm
