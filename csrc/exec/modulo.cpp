// Running a program over residues, which is how a stored one is checked against its weights.
#include <stdexcept>

#include "exec/execute.hpp"

namespace pcmm {

std::vector<uint64_t> execute_modulo(const Program& program, std::span<const uint64_t> column,
                                     uint64_t modulus) {
  if (column.size() != program.columns()) {
    throw std::invalid_argument("the column's length is not the program's");
  }
  if (modulus == 0 || modulus > INT64_MAX) {
    throw std::invalid_argument("the modulus must be from 1 to 2**63 - 1");
  }
  const auto add = [&](uint64_t a, uint64_t b, bool subtract) {
    const uint64_t sum = a + (subtract ? modulus - b : b);
    return sum >= modulus ? sum - modulus : sum;
  };
  std::vector<uint64_t> slots(program.slots());
  std::vector<uint64_t> result(program.rows());
  for (size_t index = 0; index < program.depth(); ++index) {
    const Level level = program.level(index);
    for (const Step word : level.loads) {
      const Transfer load{word};
      slots[load.slot()] = column[load.index()] % modulus;
    }
    for (const Step step : level.steps) {
      slots[step.sum()] = add(slots[step.a()], slots[step.b()], step.subtracts());
    }
    for (const Step word : level.stores) {
      const Transfer store{word};
      result[store.index()] = add(0, slots[store.slot()], store.negates());
    }
  }
  return result;
}

}  // namespace pcmm
