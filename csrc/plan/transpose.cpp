#include "plan/transpose.hpp"

#include <vector>

namespace pcmm {
namespace {

// A sum for each node, whose terms come one at a time. As in a binary counter, a term joins the
// partial sums that are ready no later than itself, so each tree stays shallow.
class Trees {
 public:
  Trees(Graph& graph, size_t count) : graph_(graph), stacks_(count) {}

  void add(size_t index, Value term) {
    Link top = stacks_[index];
    for (; !top.sum.is_zero() && graph_.ready(top.sum) <= graph_.ready(term); top = below(top)) {
      term = graph_.add(top.sum, term);
    }
    if (term.is_zero()) {
      stacks_[index] = top;
    } else if (top.sum.is_zero()) {
      stacks_[index] = {term, 0};
    } else {
      stacks_[index] = {term, static_cast<uint32_t>(covered_.size())};
      covered_.push_back(top);
    }
  }

  Value total(size_t index) {
    Value sum;
    for (Link top = stacks_[index]; !top.sum.is_zero(); top = below(top)) {
      sum = graph_.add(top.sum, sum);
    }
    return sum;
  }

 private:
  // A stack ends at a sum of zero.
  struct Link {
    Value sum;
    uint32_t below = 0;  // in covered_
  };

  Link below(Link link) const { return covered_[link.below]; }

  Graph& graph_;
  std::vector<Link> stacks_;  // the top of each
  std::vector<Link> covered_ = {Link{}};
};

}  // namespace

void add_transpose(const Graph& forward, Graph& graph, std::span<Value> totals) {
  const std::vector<Graph::Node>& nodes = forward.nodes();
  graph.reserve(nodes.size() + 2 * forward.outputs().size());
  Trees trees(graph, nodes.size());
  for (const auto& [row, value] : forward.outputs()) {
    trees.add(value.node(), graph.input(row).negated_if(value.negative()));
  }
  for (size_t id = nodes.size() - 1; id > 0; --id) {
    const Graph::Node& node = nodes[id];
    const Value sum = trees.total(id);
    if (node.is_input()) {
      totals[node.a] = graph.add(totals[node.a], sum);
    } else if (node.doubles()) {
      trees.add(node.a, graph.add(sum, sum));
    } else {
      trees.add(node.a, sum);
      trees.add(node.b.node(), sum.negated_if(node.b.negative()));
    }
  }
}

}  // namespace pcmm
