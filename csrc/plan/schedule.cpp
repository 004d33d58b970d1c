#include "plan/schedule.hpp"

#include <numeric>
#include <span>
#include <utility>

namespace pcmm {
namespace {

using Node = Graph::Node;

// How many steps and outputs read each node. A doubling reads its operand once.
std::vector<uint32_t> count_readers(const Graph& graph) {
  const std::vector<Node>& nodes = graph.nodes();
  std::vector<uint32_t> readers(nodes.size());
  for (const Graph::Output& output : graph.outputs()) ++readers[output.value.node()];
  for (size_t id = nodes.size() - 1; id > 0; --id) {
    if (readers[id] == 0 || nodes[id].is_input()) continue;
    ++readers[nodes[id].a];
    if (!nodes[id].doubles()) ++readers[nodes[id].b.node()];
  }
  return readers;
}

// Writes one graph's words. An input is loaded just before its first reader, and a slot is free
// again after the level of its last.
class Allocator {
 public:
  Allocator(const Graph& graph, std::vector<Step>& words)
      : nodes_(graph.nodes()),
        readers_(count_readers(graph)),
        slots_(nodes_.size(), kNone),
        words_(words) {}

  bool is_needed_step(size_t id) const { return readers_[id] != 0 && !nodes_[id].is_input(); }

  LevelSize write_level(std::span<const uint32_t> steps) {
    LevelSize size{};
    for (const uint32_t id : steps) size.loads += load(nodes_[id].a) + load(nodes_[id].b.node());
    for (const uint32_t id : steps) {
      const Node& node = nodes_[id];
      const uint32_t b = node.b.node();
      const uint32_t slot_a = slots_[node.a];
      const uint32_t slot_b = slots_[b];
      // An operand that nothing else reads is overwritten, which keeps running sums in the cache.
      const uint32_t spent = readers_[node.a] == 1 ? node.a : b;
      slots_[id] = readers_[spent] == 1 ? std::exchange(slots_[spent], kNone) : take_slot();
      words_.push_back(Step::of(slots_[id], slot_a, slot_b, node.b.negative()));
      ++(node.doubles() ? size.doublings : size.additions);
    }
    for (const uint32_t id : steps) {
      release(nodes_[id].a);
      if (!nodes_[id].doubles()) release(nodes_[id].b.node());
    }
    return size;
  }

  LevelSize write_outputs(std::span<const Graph::Output> outputs) {
    LevelSize size{};
    for (const Graph::Output& output : outputs) size.loads += load(output.value.node());
    for (const auto& [row, value] : outputs) {
      words_.push_back(Transfer::of(slots_[value.node()], row, value.negative()).step);
      ++size.stores;
    }
    return size;
  }

 private:
  static constexpr uint32_t kNone = UINT32_MAX;

  uint32_t take_slot() {
    if (free_.empty()) {
      if (fresh_ == Step::kSlots) throw std::length_error("the program needs over 2**21 slots");
      return fresh_++;
    }
    const uint32_t slot = free_.back();
    free_.pop_back();
    return slot;
  }

  // Returns how many words it wrote.
  uint32_t load(uint32_t id) {
    if (slots_[id] != kNone) return 0;
    slots_[id] = take_slot();
    words_.push_back(Transfer::of(slots_[id], nodes_[id].a, false).step);
    return 1;
  }

  void release(uint32_t id) {
    if (--readers_[id] == 0 && slots_[id] != kNone) free_.push_back(slots_[id]);
  }

  const std::vector<Node>& nodes_;
  std::vector<uint32_t> readers_;
  std::vector<uint32_t> slots_;
  std::vector<uint32_t> free_;
  uint32_t fresh_ = 0;
  std::vector<Step>& words_;
};

}  // namespace

void Schedule::append(const Graph& graph) {
  if (graph.outputs().empty()) return;
  const std::vector<Node>& nodes = graph.nodes();
  std::vector<Step>& words = parts_.emplace_back();
  words.reserve(nodes.size() + graph.outputs().size());
  Allocator allocator(graph, words);

  // A counting sort by level, with each level's doublings last.
  const auto rank = [&](size_t id) {
    return 2 * size_t{nodes[id].level} + (nodes[id].doubles() ? 1 : 0);
  };
  std::vector<size_t> ends(2 * graph.depth() + 2);
  for (size_t id = 0; id < nodes.size(); ++id) {
    if (allocator.is_needed_step(id)) ++ends[rank(id)];
  }
  std::vector<uint32_t> order(std::reduce(ends.begin(), ends.end()));
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), size_t{0});
  for (uint32_t id = 0; id < nodes.size(); ++id) {
    if (allocator.is_needed_step(id)) order[ends[rank(id)]++] = id;
  }

  for (size_t level = 1; level <= graph.depth(); ++level) {
    const size_t begin = ends[2 * level - 1];
    const auto steps = std::span(order).subspan(begin, ends[2 * level + 1] - begin);
    if (!steps.empty()) sizes_.push_back(allocator.write_level(steps));
  }
  sizes_.push_back(allocator.write_outputs(graph.outputs()));
}

Program Schedule::finish(size_t rows, size_t columns) && {
  size_t total = 0;
  for (const std::vector<Step>& part : parts_) total += part.size();
  std::vector<Step> words;
  words.reserve(total);
  for (std::vector<Step>& part : parts_) {
    words.insert(words.end(), part.begin(), part.end());
    part = std::vector<Step>();
  }
  return {rows, columns, std::move(sizes_), std::move(words)};
}

}  // namespace pcmm
