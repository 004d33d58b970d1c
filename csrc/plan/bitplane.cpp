#include "plan/bitplane.hpp"

#include <bit>
#include <limits>
#include <utility>

#include "base/buffer.hpp"
#include "plan/digits.hpp"
#include "plan/pairing.hpp"
#include "plan/transpose.hpp"

namespace pcmm {
namespace {

// In weights. Shorter columns give a table little to share.
constexpr size_t kShortColumn = 32;
// A transpose is planned in blocks of at most this many lines. All are alive while it runs, and
// with more the cache would lose what the additions gain.
constexpr size_t kMostTransposedLines = 12288;
// Steps in a level of a transpose: whole batches of the adder.
constexpr size_t kLevelSize = 4096;

struct Layout {
  static constexpr int kSignMagnitude = -1;
  static constexpr int kNonAdjacent = 0;

  int form;  // the low bits in two's complement, or kSignMagnitude
  size_t group_size;

  Digits digits(int64_t weight) const {
    return form == kSignMagnitude ? sign_magnitude(weight) : twos_complement(weight, form);
  }
};

class Slicer {
 public:
  Slicer(const Matrix& matrix, Rows rows) : matrix_(matrix), rows_(rows) {
    uint64_t all_bits = 0;
    for (size_t column = 0; column < matrix.columns(); ++column) {
      const std::span<const Entry> entries = matrix.column(column, rows);
      if (!entries.empty()) columns_.push_back(column);
      for (const Entry& entry : entries) all_bits |= entry.magnitude();
      weights_ += entries.size();
    }
    planes_ = std::bit_width(all_bits) + 1;
    patterns_.resize(rows.count * planes_);
  }

  size_t planes() const { return planes_; }
  size_t used_columns() const { return columns_.size(); }
  bool has_short_columns() const { return weights_ <= kShortColumn * columns_.size(); }

  Graph plan() {
    if (weights_ == 0) return Graph();
    Graph graph = plan(choose_layout());
    if (has_short_columns()) {  // where pairing single digits may do better
      Graph other = plan({Layout::kNonAdjacent, 1});
      if (other.additions() < graph.additions()) return other;
    }
    return graph;
  }

 private:
  // For each form, walks both ways from the last form's best size of group.
  Layout choose_layout() {
    const auto planes = static_cast<int>(planes_);
    const auto largest = static_cast<int>(std::min<size_t>(kMaxGroup, columns_.size()));
    int start = static_cast<int>(std::bit_width(weights_ * planes_ / columns_.size())) - 3;
    Layout best{};
    double least = std::numeric_limits<double>::infinity();
    for (const int form : {planes, planes - 1, planes - 2, planes - 3, Layout::kNonAdjacent,
                           Layout::kSignMagnitude}) {
      if (form < Layout::kSignMagnitude) continue;
      double least_here = std::numeric_limits<double>::infinity();
      const int first = std::clamp(start, 1, largest);
      for (const int step : {-1, 1}) {
        for (int size = step < 0 ? first : first + 1; size >= 1 && size <= largest; size += step) {
          const Layout layout = {form, static_cast<size_t>(size)};
          const double cost = estimate(layout);
          if (cost > least_here * 1.02) break;  // past the least, and the noise
          if (cost < least_here) start = size;
          if (cost < least) best = layout;
          least_here = std::min(least_here, cost);
          least = std::min(least, cost);
        }
      }
    }
    return best;
  }

  // Additions per weight, from a few groups spread across the matrix.
  double estimate(Layout layout) {
    const size_t wanted = std::min<size_t>(4096, weights_ / 16);
    const size_t groups = columns_.size() / layout.group_size;
    const size_t samples = std::clamp<size_t>(wanted * groups / weights_, 1, groups);
    Graph graph;
    double summing = 0;
    size_t weights = 0;
    for (size_t sample = 0; sample < samples; ++sample) {
      const size_t first = (2 * sample + 1) * groups / (2 * samples) * layout.group_size;
      Group group = slice(layout, std::span(columns_).subspan(first, layout.group_size), graph);
      for (const Group::Member& member : group.members) group.table.value_of(member.cell, graph);
      summing +=
          Pairing::estimate(group, groups, patterns_.size(), layout.form <= Layout::kNonAdjacent);
      weights += group.weights;
    }
    return (summing + static_cast<double>(graph.additions())) / static_cast<double>(weights);
  }

  Graph plan(Layout layout) {
    Graph graph;
    Sums sums(graph, patterns_.size());
    Pairing pairing(graph, sums, patterns_.size());
    // Groups are made even, near the layout's size, so that no small one is left over.
    const size_t count = columns_.size();
    const size_t groups = std::max((count + layout.group_size * 2 / 3) / layout.group_size,
                                   ceil_div(count, kMaxGroup));
    for (size_t index = 0; index < groups; ++index) {
      const size_t first = index * count / groups;
      const size_t size = (index + 1) * count / groups - first;
      pairing.push(slice(layout, std::span(columns_).subspan(first, size), graph));
    }
    pairing.finish();
    for (size_t row = 0; row < rows_.count; ++row) {
      Value total;
      for (size_t plane = planes_; plane-- > 0;) {
        total = graph.add(graph.add(total, total), sums[row * planes_ + plane]);
      }
      graph.output(rows_.first + row, total);
    }
    return graph;
  }

  Group slice(Layout layout, std::span<const size_t> columns, Graph& graph) {
    Group group;
    for (size_t i = 0; i < columns.size(); ++i) {
      group.table.add_input(graph.input(columns[i]));
      for (const Entry& entry : matrix_.column(columns[i], rows_)) {
        ++group.weights;
        const Digits digits = layout.digits(entry.weight);
        for (uint64_t rest = digits.nonzero(); rest != 0; rest &= rest - 1) {
          const size_t plane = std::countr_zero(rest);
          const auto line = static_cast<uint32_t>(entry.row * planes_ + plane);
          if (patterns_[line] == 0) group.members.push_back({line, 0});
          patterns_[line] |= Pattern{1} << (i + kMaxGroup * (digits.minus >> plane & 1));
        }
      }
    }
    for (auto& [line, cell] : group.members) {
      cell = group.table.cell_of(std::exchange(patterns_[line], 0));
    }
    return group;
  }

  const Matrix& matrix_;
  Rows rows_;
  std::vector<size_t> columns_;  // those that are not all zero
  size_t weights_ = 0;           // that are not zero
  size_t planes_;
  std::vector<Pattern> patterns_;  // one for each line, a plane of a row; zero between slices
};

// Plans the transpose of each block of columns, and runs those backwards.
Graph plan_backwards(const Matrix& matrix, std::span<const Rows> blocks) {
  const std::unique_ptr<Matrix> transposed = matrix.transposed();
  Graph graph(kLevelSize);
  std::vector<Value> totals(matrix.rows());
  for (const Rows block : blocks) add_transpose(Slicer(*transposed, block).plan(), graph, totals);
  for (size_t row = 0; row < totals.size(); ++row) graph.output(row, totals[row]);
  return graph;
}

}  // namespace

Graph plan_bitplane(const Matrix& matrix, Rows rows) {
  Slicer slicer(matrix, rows);
  if (rows.count < matrix.rows() || slicer.has_short_columns()) return slicer.plan();
  // The more lines share a table, the larger its group, so a wide matrix is better on its side.
  const auto blocks = even_blocks(matrix.columns(), kMostTransposedLines / slicer.planes());
  const bool wide = 2 * slicer.used_columns() >= 3 * rows.count * blocks.size();
  return wide ? plan_backwards(matrix, blocks) : slicer.plan();
}

}  // namespace pcmm
