#include "elgamal/fixed_points.hpp"

#include <algorithm>

namespace pcmm {
namespace {

constexpr TileSize kTile = {64, 1024};
constexpr size_t kScalarsAtOnce = 64;

}  // namespace

FixedPoints::FixedPoints(const Job& job, const Backend& backend, std::span<const Affine> points,
                         bool keep_tables)
    : backend_(backend), points_(points.begin(), points.end()) {
  if (!keep_tables) return;
  tables_ = backend.comb_table(size());
  for_each_tile(job, size(), kTile, [&](size_t begin, size_t length, Worker&) {
    tables_->write(begin, {&points_[begin], length});
  });
}

void FixedPoints::multiply(const Job& job, std::span<const Scalar> scalars, size_t count,
                           Affine* products) const {
  if (scalars.empty()) return;
  for_each_tile(job, count, kTile, [&](size_t begin, size_t length, Worker& worker) {
    const std::span<const Affine> tile = {&points_[begin], length};
    const auto multiply_by_table = [&](const CombTable& table, size_t first) {
      for (size_t i = 0; i < scalars.size(); i += kScalarsAtOnce) {
        table.multiply(scalars.subspan(i, std::min(kScalarsAtOnce, scalars.size() - i)), first,
                       length, products + i * count + begin, count);
        worker.advance(0);
      }
    };
    if (tables_) {
      multiply_by_table(*tables_, begin);
    } else if (scalars.size() > 1) {
      const std::unique_ptr<CombTable> table = backend_.comb_table(length);
      table->write(0, tile);
      multiply_by_table(*table, 0);
    } else {
      std::ranges::copy(tile, products + begin);
      backend_.multiply({products + begin, length}, scalars[0]);
    }
  });
}

}  // namespace pcmm
