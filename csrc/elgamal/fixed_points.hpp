// Public points that never change, and that each sample multiplies by its own secret scalar.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/job.hpp"
#include "curve/backend.hpp"

namespace pcmm {

class FixedPoints {
 public:
  // Tables take 2 to 2.5 kB a point. They cost about one multiplication, and make each several
  // times cheaper. Without them, a call with several scalars builds its own, a tile at a time.
  FixedPoints(const Job& job, const Backend& backend, std::span<const Affine> points,
              bool keep_tables);

  const Curve& curve() const { return backend_.curve(); }
  size_t size() const { return points_.size(); }

  // products[i * count + j] = scalars[i] * points[j], for the first `count` points.
  void multiply(const Job& job, std::span<const Scalar> scalars, size_t count,
                Affine* products) const;

 private:
  const Backend& backend_;
  std::vector<Affine> points_;
  std::unique_ptr<CombTable> tables_;
};

}  // namespace pcmm
