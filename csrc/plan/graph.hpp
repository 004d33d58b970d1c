// What a planner builds: sums of inputs, with signs and zeros folded away, and no slots yet.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <utility>
#include <vector>

namespace pcmm {

// Plus or minus a node of a graph. Node 0 is zero.
struct Value {
  uint32_t code = 0;

  uint32_t node() const { return code >> 1; }
  bool negative() const { return (code & 1) != 0; }
  bool is_zero() const { return node() == 0; }
  Value negated_if(bool negate) const { return {code ^ static_cast<uint32_t>(negate)}; }
};

class Graph {
 public:
  // An input, at level 0, whose column is `a`; or node a plus the value b.
  struct Node {
    uint32_t a;
    Value b;
    uint32_t level;

    bool is_input() const { return level == 0; }
    bool doubles() const { return a == b.node(); }
  };

  struct Output {
    size_t row;
    Value value;
  };

  // A level that has `level_size` steps closes, with all before it. Like a fence, this bounds how
  // many values are alive at once.
  explicit Graph(size_t level_size = SIZE_MAX) : level_size_(level_size) {}

  Value input(size_t column) { return append({static_cast<uint32_t>(column), {}, 0}); }

  // A step never negates its first operand: -a + b is b - a, and -a - b is -(a + b).
  Value add(Value a, Value b) {
    if (a.is_zero()) return b;
    if (b.is_zero()) return a;
    if (a.node() == b.node() && a.negative() != b.negative()) return {};
    if (a.negative()) std::swap(a, b);
    const uint32_t level = std::max(ready(a), ready(b)) + 1;
    if (level > depth()) level_sizes_.push_back(0);
    if (++level_sizes_[level - 1] == level_size_) floor_ = level;
    ++additions_;
    return append({a.node(), b.negated_if(a.negative()), level}).negated_if(a.negative());
  }

  void output(size_t row, Value value) {
    if (!value.is_zero()) outputs_.push_back({row, value});
  }

  // A step runs as early as its operands allow, but after all that came before the last fence.
  // Fences bound how many values are alive at once.
  void fence() { floor_ = static_cast<uint32_t>(depth()); }

  // The level after which a step may read the value.
  uint32_t ready(Value value) const { return std::max(floor_, nodes_[value.node()].level); }

  // Makes room for more nodes. Growth stays geometric, however often it is called.
  void reserve(size_t more) {
    if (nodes_.size() + more > nodes_.capacity()) nodes_.reserve(2 * nodes_.size() + more);
  }

  size_t additions() const { return additions_; }
  size_t depth() const { return level_sizes_.size(); }
  const std::vector<Node>& nodes() const { return nodes_; }
  const std::vector<Output>& outputs() const { return outputs_; }

 private:
  Value append(Node node) {
    if (nodes_.size() > INT32_MAX) throw std::length_error("the matrix has too many weights");
    nodes_.push_back(node);
    return {static_cast<uint32_t>(2 * (nodes_.size() - 1))};
  }

  std::vector<Node> nodes_ = {Node{}};
  std::vector<Output> outputs_;
  size_t level_size_;
  std::vector<size_t> level_sizes_;
  uint32_t floor_ = 0;
  size_t additions_ = 0;
};

// Running sums, to which terms are added in trees so that levels are few and wide.
class Sums {
 public:
  Sums(Graph& graph, size_t count) : graph_(graph), sums_(count) {}

  void add(size_t index, Value term) { queue_.push_back({static_cast<uint32_t>(index), term}); }
  size_t waiting() const { return queue_.size(); }

  // Each term pairs with the one parked at its sum, and the pair goes to the back of the queue.
  void settle() {
    while (!queue_.empty()) {
      size_t kept = 0;
      for (const Term term : queue_) {
        Value& parked = sums_[term.index];
        if (parked.is_zero()) {
          parked = term.value;
        } else {
          queue_[kept++] = {term.index, graph_.add(parked, term.value)};
          parked = {};
        }
      }
      queue_.resize(kept);
    }
    graph_.fence();
  }

  // Valid after `settle`.
  Value operator[](size_t index) const { return sums_[index]; }

 private:
  struct Term {
    uint32_t index;
    Value value;
  };

  Graph& graph_;
  std::vector<Value> sums_;
  std::vector<Term> queue_;
};

}  // namespace pcmm
