#include "plan/program.hpp"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

namespace pcmm {
namespace {

void require(bool condition, const char* fault) {
  if (!condition) throw std::invalid_argument(std::string("the program ") + fault);
}

// Follows which word last wrote and last read each slot, counting words from 1.
class SlotHistory {
 public:
  explicit SlotHistory(size_t slots) : written_(slots), read_(slots) {}

  // Starts a run of words that may execute in any order.
  void begin_phase() { phase_ = now_ + 1; }
  void next_word() { ++now_; }

  void read(uint32_t slot) {
    require(slot < written_.size() && written_[slot] != 0, "reads a slot before writing it");
    require(written_[slot] < phase_, "has a level whose steps depend on each other");
    if (read_[slot] < phase_) read_[slot] = now_;  // the first reader is the one that matters
  }

  void write(uint32_t slot) {
    require(slot < written_.size(), "uses more slots than it has words");
    require(written_[slot] < phase_ && (read_[slot] < phase_ || read_[slot] == now_),
            "has a level whose steps depend on each other");
    written_[slot] = now_;
    used_ = std::max<size_t>(used_, slot + 1);
  }

  size_t used() const { return used_; }

 private:
  std::vector<size_t> written_;
  std::vector<size_t> read_;
  size_t now_ = 0;
  size_t phase_ = 0;
  size_t used_ = 0;
};

}  // namespace

Program::Program(size_t rows, size_t columns, std::vector<LevelSize> sizes, std::vector<Step> words)
    : rows_(rows), columns_(columns), sizes_(std::move(sizes)), words_(std::move(words)) {
  require(rows <= kMaxDimension && columns <= kMaxDimension, "has more than 2**31 rows or columns");
  locate_levels();
  check_levels();
}

Level Program::level(size_t index) const {
  const LevelSize& size = sizes_[index];
  const auto rest = words().subspan(starts_[index]);
  const size_t steps = size_t{size.additions} + size.doublings;
  return {rest.first(size.loads), rest.subspan(size.loads, steps),
          rest.subspan(size.loads + steps, size.stores)};
}

void Program::locate_levels() {
  size_t start = 0;
  starts_.reserve(sizes_.size());
  for (const LevelSize& size : sizes_) {
    starts_.push_back(start);
    const size_t steps = size_t{size.additions} + size.doublings;
    additions_ += steps;
    start += size.loads + steps + size.stores;
    require(start > starts_.back(), "has an empty level");
    require(start <= words_.size(), "has fewer words than its levels need");
  }
  require(start == words_.size(), "has more words than its levels need");
}

void Program::check_levels() {
  SlotHistory history(std::min<size_t>(words_.size(), Step::kSlots));
  std::vector<uint64_t> outputs;
  for (size_t index = 0; index < depth(); ++index) {
    const auto [loads, steps, stores] = level(index);
    history.begin_phase();
    for (const Step word : loads) {
      const Transfer load{word};
      require(load.index() < columns_ && !load.negates(), "loads an input that does not exist");
      history.next_word();
      history.write(load.slot());
    }
    history.begin_phase();
    for (size_t i = 0; i < steps.size(); ++i) {
      const Step step = steps[i];
      require(step.doubles() == (i >= sizes_[index].additions), "has a doubling out of place");
      require(!step.doubles() || !step.subtracts(), "subtracts a slot from itself");
      history.next_word();
      history.read(step.a());
      history.read(step.b());
      history.write(step.sum());
    }
    history.begin_phase();
    for (const Step word : stores) {
      const Transfer store{word};
      require(store.index() < rows_, "stores to an output that does not exist");
      history.next_word();
      history.read(store.slot());
      outputs.push_back(store.index());
    }
  }
  std::ranges::sort(outputs);
  require(std::ranges::adjacent_find(outputs) == outputs.end(), "stores to an output twice");
  slots_ = history.used();
}

}  // namespace pcmm
