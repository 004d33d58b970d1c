// A matrix as a program of additions over numbered slots, which any abelian group can run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "base/step.hpp"

namespace pcmm {

// A load of an input into a slot, or a store of ± a slot to an output. It is laid out as a Step
// whose two operands are one index, so that a program is one list of words.
struct Transfer {
  Step step;

  static constexpr Transfer of(uint64_t slot, uint64_t index, bool negate) {
    return {Step::of(slot, index, 0, negate)};
  }

  constexpr uint32_t slot() const { return step.sum(); }
  constexpr uint64_t index() const { return step.word << 1 >> (Step::kSlotBits + 1); }
  constexpr bool negates() const { return step.subtracts(); }
};

// How many words of each kind a level has. They are listed, and run, in this order.
struct LevelSize {
  uint32_t loads;
  uint32_t additions;
  uint32_t doublings;
  uint32_t stores;
};

struct Level {
  std::span<const Step> loads;   // as Transfers
  std::span<const Step> steps;   // independent: none reads or writes another's sum
  std::span<const Step> stores;  // as Transfers; an output that is never stored is zero
};

class Program {
 public:
  // Of the stored form. A file with another version is compiled again from its weights.
  static constexpr int kVersion = 1;
  // Of rows and of columns.
  static constexpr size_t kMaxDimension = size_t{1} << 31;

  // Throws std::invalid_argument unless the program is well formed: every index in range, no slot
  // read before it is written, each level independent, and no output stored twice.
  Program(size_t rows, size_t columns, std::vector<LevelSize> sizes, std::vector<Step> words);

  size_t rows() const { return rows_; }
  size_t columns() const { return columns_; }
  size_t slots() const { return slots_; }
  size_t additions() const { return additions_; }
  size_t depth() const { return sizes_.size(); }
  Level level(size_t index) const;

  std::span<const LevelSize> sizes() const { return sizes_; }
  std::span<const Step> words() const { return words_; }

 private:
  void locate_levels();
  void check_levels();

  size_t rows_;
  size_t columns_;
  std::vector<LevelSize> sizes_;
  std::vector<Step> words_;
  std::vector<size_t> starts_;  // of each level, in words_
  size_t slots_ = 0;
  size_t additions_ = 0;
};

}  // namespace pcmm
