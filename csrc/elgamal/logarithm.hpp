// Recovering a small signed m from mG, by baby steps and giant steps.
//
// The search is for the odd number u = 2(m + s) + 1, where s is a fresh secret shift. Baby steps
// are the odd multiples of G and giant steps are even ones, so no sum on the way is a doubling or
// infinite, and m = 0 is no special case. A point's x stands for both signs, so T baby steps cover
// a stride of 4T in u, or 2T in m.
//
// Which buckets of the table are read depends on secrets; nothing else does. The shift makes the
// bucket that hits uniform, equal values included, and every giant step is taken for every value.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <stdexcept>
#include <vector>

#include "base/buffer.hpp"
#include "base/job.hpp"
#include "curve/backend.hpp"

namespace pcmm {

inline constexpr uint64_t kMaxBound = uint64_t{1} << 40;

struct NoLogarithm : std::runtime_error {
  NoLogarithm() : std::runtime_error("a point is no multiple of the generator within the bound") {}
};

// Maps the lowest word of the x of (2i + 1)G to i, for i below 2^bits. It takes 16 bytes a step.
class LogTable {
 public:
  static constexpr unsigned kMinBits = 4;
  static constexpr unsigned kMaxBits = 23;

  LogTable(const Job& job, const Backend& backend, const BaseTable& generator, unsigned bits);

  unsigned bits() const { return bits_; }

  struct Hit {
    size_t position;  // among the keys
    uint64_t step;    // i, though rarely by chance: keys are truncated
  };

  // Calls `found` for every entry that matches one of the keys.
  template <class Found>
  void probe_vartime(std::span<const uint64_t> keys, Found found) const;

 private:
  // One cache line, half full on average. An entry is the key's high bits above i + 1, or zero.
  // A full bucket overflows into the next.
  struct alignas(64) Bucket {
    uint64_t entries[8];
  };

  size_t bucket_of(uint64_t key) const { return key & (buckets_.size() - 1); }
  void prefetch_ahead(std::span<const uint64_t> keys, size_t position) const;
  void insert(uint64_t key, uint64_t step);

  unsigned bits_;
  SecretBuffer<Bucket> buckets_;
};

// The giant steps for one bound.
class LogSearch {
 public:
  LogSearch(const Job& job, const Backend& backend, const BaseTable& generator,
            const LogTable& table, uint64_t bound);

  // Writes the points of one tile, which starts at `begin`.
  using Source = std::function<void(size_t begin, std::span<Affine> points)>;

  // Throws NoLogarithm, after all the work, unless every point has one within the bound.
  void solve(std::span<int64_t> values, const Source& source) const;

 private:
  struct Candidates;

  int64_t giant_step(size_t index) const;
  uint64_t solve_tile(std::span<const Affine> points, int64_t* values, Worker& worker) const;
  void walk(std::span<const Affine> starts, const int64_t* shifts, Candidates& candidates,
            Worker& worker) const;
  uint64_t confirm(std::span<const Affine> points, const Candidates& candidates,
                   int64_t* values) const;

  const Job& job_;
  const Backend& backend_;
  const BaseTable& generator_;
  const LogTable& table_;
  uint64_t bound_;
  size_t scalar_bits_;  // enough for any step or candidate
  SecretBuffer<Affine> giants_;
};

}  // namespace pcmm
