// The distinct signed subsets of a few inputs, each summed at most once.
#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "plan/graph.hpp"

namespace pcmm {

// Bit i adds input i, and bit i + kMaxGroup subtracts it.
using Pattern = uint32_t;
inline constexpr unsigned kMaxGroup = 16;

// Plus or minus a term of a PatternTable, as twice its number plus a sign bit. Zero is no term.
using Cell = uint32_t;

class PatternTable {
 public:
  void add_input(Value input) { inputs_.push_back(input); }

  // One more than the largest cell so far.
  size_t cell_limit() const { return 2 * terms_.size(); }

  // Patterns that differ only in sign share a term.
  Cell cell_of(Pattern pattern) {
    const Pattern lowest = Pattern{1} << std::countr_zero(support(pattern));
    const bool negative = (pattern & lowest) == 0;
    if (negative) pattern = std::rotl(pattern, kMaxGroup);
    if (2 * terms_.size() > index_.size()) grow();
    uint32_t& number = place_of(pattern);
    if (number == 0) {
      number = static_cast<uint32_t>(terms_.size());
      terms_.push_back({pattern, {}});
    }
    return 2 * number + static_cast<Cell>(negative);
  }

  // A term for a sum that was made elsewhere.
  Cell adopt(Value value) {
    terms_.push_back({0, value});
    return static_cast<Cell>(cell_limit() - 2);
  }

  // Sums a pattern on first use, from its two halves, which are patterns too.
  Value value_of(Cell cell, Graph& graph) {
    if (terms_[cell / 2].value.is_zero()) {
      const Value value = sum(terms_[cell / 2].pattern, graph);
      terms_[cell / 2].value = value;
    }
    return terms_[cell / 2].value.negated_if(cell % 2 != 0);
  }

 private:
  struct Term {
    Pattern pattern;  // its lowest input is added, not subtracted
    Value value;
  };

  static uint32_t support(Pattern pattern) { return (pattern | pattern >> kMaxGroup) & 0xffff; }

  Value sum(Pattern pattern, Graph& graph) {
    const uint32_t inputs = support(pattern);
    const auto lowest = static_cast<unsigned>(std::countr_zero(inputs));
    if (std::has_single_bit(inputs)) return inputs_[lowest];
    // Cut the group in halves, and those in halves, until a cut parts the pattern.
    unsigned cut = 0;
    for (unsigned begin = 0, end = static_cast<unsigned>(inputs_.size());;) {
      cut = (begin + end) / 2;
      if (lowest < cut && inputs >> cut != 0) break;
      (lowest < cut ? end : begin) = cut;
    }
    const Pattern below = ((Pattern{1} << cut) - 1) * (1 + (Pattern{1} << kMaxGroup));
    const Value low = value_of(cell_of(pattern & below), graph);
    return graph.add(low, value_of(cell_of(pattern & ~below), graph));
  }

  // Open addressing, at most half full.
  uint32_t& place_of(Pattern pattern) {
    for (size_t place = pattern * uint64_t{0x9e3779b97f4a7c15} >> 40;; ++place) {
      uint32_t& number = index_[place & (index_.size() - 1)];
      if (number == 0 || terms_[number].pattern == pattern) return number;
    }
  }

  void grow() {
    index_.assign(std::bit_ceil(8 * terms_.size()), 0);
    for (uint32_t number = 1; number < terms_.size(); ++number) {
      if (terms_[number].pattern != 0) place_of(terms_[number].pattern) = number;
    }
  }

  std::vector<Value> inputs_;
  std::vector<Term> terms_ = {Term{}};
  std::vector<uint32_t> index_;
};

}  // namespace pcmm
