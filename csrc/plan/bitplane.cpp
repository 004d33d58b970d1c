#include "plan/bitplane.hpp"

#include <bit>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "plan/digits.hpp"
#include "plan/pairing.hpp"

namespace pcmm {
namespace {

// The choices that the planner makes by trial.
struct Layout {
  static constexpr int kSignMagnitude = -1;

  int form;  // the low bits in two's complement, or kSignMagnitude
  unsigned group_size;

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
    }
    planes_ = std::bit_width(all_bits) + 1;
  }

  std::span<const size_t> columns() const { return columns_; }
  size_t planes() const { return planes_; }

  Graph plan(Layout layout, std::span<const size_t> columns) const {
    Graph graph;
    const size_t lines = rows_.count * planes_;
    Sums sums(graph, lines);
    Pairing pairing(graph, sums, lines);
    std::vector<Pattern> patterns(lines);
    for (size_t begin = 0; begin < columns.size(); begin += layout.group_size) {
      const size_t size = std::min<size_t>(layout.group_size, columns.size() - begin);
      pairing.push(slice(layout, columns.subspan(begin, size), graph, patterns));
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

 private:
  // `patterns` has a zero for each line, before and after.
  Group slice(Layout layout, std::span<const size_t> columns, Graph& graph,
              std::vector<Pattern>& patterns) const {
    Group group;
    for (size_t i = 0; i < columns.size(); ++i) {
      group.table.add_input(graph.input(columns[i]));
      for (const Entry& entry : matrix_.column(columns[i], rows_)) {
        const Digits digits = layout.digits(entry.weight);
        for (uint64_t rest = digits.nonzero(); rest != 0; rest &= rest - 1) {
          const size_t plane = std::countr_zero(rest);
          const auto line = static_cast<uint32_t>(entry.row * planes_ + plane);
          if (patterns[line] == 0) group.members.push_back({line, 0});
          patterns[line] |= Pattern{1} << (i + kMaxGroup * (digits.minus >> plane & 1));
        }
      }
    }
    for (auto& [line, cell] : group.members) {
      cell = group.table.cell_of(std::exchange(patterns[line], 0));
    }
    return group;
  }

  const Matrix& matrix_;
  Rows rows_;
  std::vector<size_t> columns_;  // those that are not all zero
  size_t planes_;
};

}  // namespace

Graph plan_bitplane(const Matrix& matrix, Rows rows) {
  const Slicer slicer(matrix, rows);
  Layout layout = {int(slicer.planes()),
                   unsigned(std::max<int>(1, std::bit_width(rows.count * slicer.planes()) - 6))};
  if (getenv("FORM")) layout = {atoi(getenv("FORM")), unsigned(atoi(getenv("GRP")))};
  return slicer.plan(layout, slicer.columns());
}

}  // namespace pcmm
