#include "plan/columnwise.hpp"

#include <bit>
#include <numeric>
#include <utility>

#include "plan/digits.hpp"

namespace pcmm {
namespace {

// Chains are long and thin, so this many steps of neighbouring columns run side by side.
constexpr size_t kStageSteps = 32768;

// Multiples of one input, by double-and-add over one shared chain of doublings.
class Ladder {
 public:
  Ladder(Graph& graph, Value input) : graph_(graph), powers_{input} {}

  Value times(uint64_t factor) {
    const auto weight = static_cast<int64_t>(factor);
    const Digits digits = std::min(sign_magnitude(weight), non_adjacent(weight),
                                   [](Digits a, Digits b) { return cost(a) < cost(b); });
    Value sum;
    for (uint64_t rest = digits.nonzero(); rest != 0; rest &= rest - 1) {
      const size_t bit = std::countr_zero(rest);
      while (powers_.size() <= bit) powers_.push_back(graph_.add(powers_.back(), powers_.back()));
      sum = graph_.add(sum, powers_[bit].negated_if((digits.minus >> bit & 1) != 0));
    }
    return sum;
  }

 private:
  static uint64_t cost(Digits digits) {
    return std::popcount(digits.nonzero()) + std::bit_width(digits.nonzero());
  }

  Graph& graph_;
  std::vector<Value> powers_;
};

// `multiply(graph, input, entries)` gives the input times the magnitude of each entry.
template <class Multiply>
Graph sum_columns(const Matrix& matrix, Rows rows, Multiply multiply) {
  Graph graph;
  Sums sums(graph, rows.count);
  size_t stage_start = 0;
  for (size_t column = 0; column < matrix.columns(); ++column) {
    const std::span<const Entry> entries = matrix.column(column, rows);
    if (entries.empty()) continue;
    const std::vector<Value> products = multiply(graph, graph.input(column), entries);
    for (size_t i = 0; i < entries.size(); ++i) {
      sums.add(entries[i].row, products[i].negated_if(entries[i].weight < 0));
    }
    if (graph.additions() - stage_start + sums.waiting() >= kStageSteps) {
      sums.settle();
      stage_start = graph.additions();
    }
  }
  sums.settle();
  for (size_t row = 0; row < rows.count; ++row) graph.output(rows.first + row, sums[row]);
  return graph;
}

// The products of one input with a sorted list of factors.
struct Products {
  std::span<const uint64_t> factors;
  std::vector<Value> values;

  // Zero if the factor is not listed.
  Value of(uint64_t factor) const {
    const auto found = std::ranges::lower_bound(factors, factor);
    return found != factors.end() && *found == factor ? values[found - factors.begin()] : Value{};
  }
};

// The reconstruction of Algorithm 2: multiply the last round, and rebuild each earlier one by
// prefix sums. A value that the round below already has is taken from there.
Products reconstruct(Graph& graph, Value input, const Compression& rounds) {
  Ladder ladder(graph, input);
  Products below = {rounds.back(), {}};
  for (const uint64_t factor : below.factors) below.values.push_back(ladder.times(factor));
  for (auto round = rounds.rbegin() + 1; round != rounds.rend(); ++round) {
    Products products = {*round, {}};
    uint64_t previous = 0;
    for (const uint64_t factor : *round) {
      Value product = below.of(factor);
      if (product.is_zero())
        product = graph.add(products.values.back(), below.of(factor - previous));
      products.values.push_back(product);
      previous = factor;
    }
    below = std::move(products);
  }
  return below;
}

}  // namespace

Compression compress(std::vector<uint64_t> values) {
  Compression rounds;
  for (std::vector<uint64_t>& round : rounds) {
    std::ranges::sort(values);
    values.erase(std::unique(values.begin(), values.end()), values.end());
    round = values;
    std::adjacent_difference(values.begin(), values.end(), values.begin());
  }
  return rounds;
}

Graph plan_schoolbook(const Matrix& matrix, Rows rows) {
  return sum_columns(matrix, rows, [](Graph& graph, Value input, std::span<const Entry> entries) {
    std::vector<Value> products(entries.size());
    std::ranges::transform(entries, products.begin(), [&](const Entry& entry) {
      return Ladder(graph, input).times(entry.magnitude());
    });
    return products;
  });
}

Graph plan_cussen(const Matrix& matrix, Rows rows) {
  return sum_columns(matrix, rows, [](Graph& graph, Value input, std::span<const Entry> entries) {
    std::vector<uint64_t> magnitudes(entries.size());
    std::ranges::transform(entries, magnitudes.begin(), &Entry::magnitude);
    const Compression rounds = compress(magnitudes);
    const Products distinct = reconstruct(graph, input, rounds);
    std::vector<Value> products(entries.size());
    std::ranges::transform(magnitudes, products.begin(),
                           [&](uint64_t magnitude) { return distinct.of(magnitude); });
    return products;
  });
}

}  // namespace pcmm
