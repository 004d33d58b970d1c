#include "plan/bitplane.hpp"

#include <bit>
#include <limits>
#include <utility>

#include "plan/digits.hpp"
#include "plan/pairing.hpp"

namespace pcmm {
namespace {

struct Layout {
  static constexpr int kSignMagnitude = -1;
  static constexpr int kNonAdjacent = 0;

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
      weights_ += entries.size();
    }
    planes_ = std::bit_width(all_bits) + 1;
    patterns_.resize(rows.count * planes_);
  }

  Graph plan() {
    if (weights_ == 0) return {};
    Graph graph = plan(choose_layout());
    // Short columns give a table little to share, and pairing single digits may do better.
    constexpr size_t kShortColumn = 32;
    if (weights_ <= kShortColumn * columns_.size()) {
      Graph other = plan({Layout::kNonAdjacent, 1});
      if (other.additions() < graph.additions()) return other;
    }
    return graph;
  }

 private:
  Layout choose_layout() {
    const auto planes = static_cast<int>(planes_);
    Layout best{};
    double least = std::numeric_limits<double>::infinity();
    for (const int form : {planes, planes - 1, planes - 2, planes - 3, Layout::kNonAdjacent,
                           Layout::kSignMagnitude}) {
      if (form < Layout::kSignMagnitude) continue;
      double previous = std::numeric_limits<double>::infinity();
      for (unsigned size = 1; size <= std::min<size_t>(kMaxGroup, columns_.size()); ++size) {
        const double cost = estimate({form, size});
        if (cost < least) {
          least = cost;
          best = {form, size};
        }
        if (cost > std::exchange(previous, cost) * 1.02) break;  // past the least, and the noise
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
      Group group = slice(layout, first, graph);
      for (const Group::Member& member : group.members) group.table.value_of(member.cell, graph);
      summing += Pairing::estimate(group, groups, patterns_.size());
      weights += group.weights;
    }
    return (summing + static_cast<double>(graph.additions())) / static_cast<double>(weights);
  }

  Graph plan(Layout layout) {
    Graph graph;
    Sums sums(graph, patterns_.size());
    Pairing pairing(graph, sums, patterns_.size());
    for (size_t first = 0; first < columns_.size(); first += layout.group_size) {
      pairing.push(slice(layout, first, graph));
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

  // The group that starts at columns_[first].
  Group slice(Layout layout, size_t first, Graph& graph) {
    Group group;
    for (size_t i = 0; i < layout.group_size && first + i < columns_.size(); ++i) {
      group.table.add_input(graph.input(columns_[first + i]));
      for (const Entry& entry : matrix_.column(columns_[first + i], rows_)) {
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

}  // namespace

Graph plan_bitplane(const Matrix& matrix, Rows rows) { return Slicer(matrix, rows).plan(); }

}  // namespace pcmm
