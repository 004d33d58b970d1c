// A stored program is refused, or gives the same on points as on integers. Loading checks a program
// on integers, so one that differed on points would return a wrong number.
#include <fuzzer/FuzzedDataProvider.h>

#include <cstdlib>
#include <cstring>
#include <optional>
#include <stdexcept>

#include "exec/execute.hpp"

namespace pcmm {
namespace {

constexpr size_t kSide = 4;
constexpr size_t kMostLevels = 24;  // so that no value passes 2^26
constexpr int64_t kModulus = int64_t{1} << 40;

// Fields are mostly small, which is what gets past the checks, and sometimes anything.
std::optional<Program> parse(FuzzedDataProvider& data) {
  const auto field = [&](uint8_t range) -> uint64_t {
    const auto byte = data.ConsumeIntegral<uint8_t>();
    return byte == 255 ? data.ConsumeIntegral<uint64_t>() : byte % range;
  };
  const auto count = [&] { return static_cast<uint32_t>(field(6)); };
  std::vector<LevelSize> sizes;
  std::vector<Step> words;
  while (data.remaining_bytes() > 0 && sizes.size() < kMostLevels) {
    const LevelSize size = sizes.emplace_back(LevelSize{count(), count(), count(), count()});
    const size_t steps = size_t{size.additions} + size.doublings;
    for (size_t i = 0; i < std::min<size_t>(size.loads + steps + size.stores, 20); ++i) {
      const bool is_step = i >= size.loads && i < size.loads + steps;
      const uint64_t slot = field(12);
      const uint64_t a = field(is_step ? 12 : kSide + 1);
      const uint64_t b = is_step ? field(12) : 0;
      words.push_back(Step::of(slot, a, b, field(2) == 1));
    }
  }
  try {
    return Program(kSide, kSide, sizes, words);
  } catch (const std::invalid_argument&) {
    return std::nullopt;
  }
}

// Each residue times the generator, twice over: two columns.
template <const Curve& curve>
std::vector<Affine> points_of(const std::vector<uint64_t>& residues) {
  static const auto table = available_backends(curve)[0]->base_table(curve.generator);
  std::vector<Scalar> scalars;
  for (const auto residue : residues) {
    const auto value = static_cast<int64_t>(residue);
    scalars.insert(scalars.end(), 2, small_scalar(value > kModulus / 2 ? value - kModulus : value));
  }
  std::vector<Affine> points(scalars.size());
  table->multiply(scalars, 27, points.data());
  return points;
}

template <const Curve& curve>
void compare(const Program& program) {
  static const auto backends = available_backends(curve);
  static const std::vector<uint64_t> column = {1, kModulus - 1, 0, 2};
  static const std::vector<Affine> source = points_of<curve>(column);
  static const std::vector<int64_t> rows = {0, 2, 4, 6};
  static const std::vector<int64_t> columns = {0, 1};
  const std::vector<Affine> expected = points_of<curve>(execute_modulo(program, column, kModulus));
  for (const Backend* backend : backends) {
    std::vector<Affine> target(expected.size());
    execute_vartime({}, *backend, program, {source, rows, columns}, {target, rows, columns});
    if (std::memcmp(target.data(), expected.data(), target.size() * sizeof(Affine)) != 0)
      std::abort();
  }
}

}  // namespace
}  // namespace pcmm

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  FuzzedDataProvider provider(data, size);
  if (const auto program = pcmm::parse(provider)) {
    pcmm::compare<pcmm::kP256>(*program);
    pcmm::compare<pcmm::kGls254>(*program);
  }
  return 0;
}
