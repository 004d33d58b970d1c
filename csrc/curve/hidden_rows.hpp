// Rows of points, from which a lookup takes one without showing which: it reads the whole row.
#pragma once

#include "curve/point.hpp"

namespace pcmm {

// For a vector field. A byte shuffle takes one byte from any of 16 entries, for as many points as a
// vector has bytes. So each byte of each limb is stored on its own, in groups of 16 entries.
template <class F>
class HiddenRows {
 public:
  using Lane = typename F::Lane;
  using Vector = typename F::Vector;

  static constexpr size_t kEntries = 256;
  static constexpr size_t kBlock = sizeof(Lane);  // the vectors that one lookup fills

  explicit HiddenRows(size_t rows) : groups_(rows * kLimbs * kGroups) {}

  // Stores the lanes of `points` as the entries from `first` on.
  void write(size_t row, size_t first, const Point<F>& points) {
    const auto bytes = std::bit_cast<std::array<uint8_t, sizeof points>>(points);
    for (size_t limb = 0; limb < kLimbs; ++limb) {
      Group& group = groups_[(row * kLimbs + limb) * kGroups + first / kGroupSize];
      for (size_t lane = 0; lane < F::kLanes; ++lane) {
        for (size_t byte = 0; byte < kLimbBytes; ++byte) {
          group.bytes[byte][first % kGroupSize + lane] =
              bytes[limb * sizeof(Vector) + lane * sizeof(Lane) + byte];
        }
      }
    }
  }

  // Every index is below `entries`, and only so many are read.
  [[gnu::noinline]] void look_up(size_t row, size_t entries, const Vector* indices,
                                 Point<F>* points) const {
    const size_t count = ceil_div(entries, kGroupSize);
    Vector all{};
    for (size_t v = 0; v < kBlock; ++v) all |= indices[v] << 8 * v;
    Vector selectors[kGroups];
    for (size_t g = 0; g < count; ++g) {
      const Vector distance = (all >> 4 & every_byte(15)) ^ every_byte(g);
      selectors[g] = (all & every_byte(15)) | ((distance + every_byte(127)) & every_byte(128));
    }
    for (size_t limb = 0; limb < kLimbs; ++limb) {
      const Group* groups = &groups_[(row * kLimbs + limb) * kGroups];
      Vector found[kBlock] = {};
#pragma GCC unroll 2
      for (size_t g = 0; g < count; ++g) {
#pragma GCC unroll 8
        for (size_t byte = 0; byte < kLimbBytes; ++byte) {
          found[byte] |= F::look_up_bytes(groups[g].bytes[byte], selectors[g]);
        }
      }
      transpose<kBlock / 2>(found);
#pragma GCC unroll 8
      for (size_t v = 0; v < kBlock; ++v) {
        (limb < F::kLimbs ? points[v].x : points[v].y).limb[limb % F::kLimbs] = found[v];
      }
    }
  }

 private:
  static constexpr size_t kLimbs = 2 * F::kLimbs;
  static constexpr size_t kLimbBytes = ceil_div(std::bit_width(F::kMask), 8);
  static constexpr size_t kGroupSize = 16;
  static constexpr size_t kGroups = kEntries / kGroupSize;

  struct Group {
    uint8_t bytes[kLimbBytes][kGroupSize];
  };

  static constexpr Lane every_byte(size_t value) {
    return static_cast<Lane>(~Lane{0} / 255 * value);
  }

  // In each lane, byte j of vector i changes places with byte i of vector j.
  template <size_t step>
  [[gnu::always_inline]] static void transpose(Vector (&vectors)[kBlock]) {
    constexpr Lane kLowParts = ~Lane{0} / ((Lane{1} << 8 * step) + 1);
#pragma GCC unroll 8
    for (size_t i = 0; i < kBlock; ++i) {
      if ((i & step) != 0) continue;
      const Vector change = (vectors[i] >> 8 * step ^ vectors[i + step]) & kLowParts;
      vectors[i] ^= change << 8 * step;
      vectors[i + step] ^= change;
    }
    if constexpr (step > 1) transpose<step / 2>(vectors);
  }

  SecretBuffer<Group> groups_;
};

// With one point at a time each entry costs far more, so rows are short.
template <>
class HiddenRows<Portable> {
 public:
  static constexpr size_t kEntries = 32;
  static constexpr size_t kBlock = 1;

  explicit HiddenRows(size_t rows) : entries_(rows * kEntries) {}

  void write(size_t row, size_t index, const Point<Portable>& point) {
    entries_[row * kEntries + index] = std::bit_cast<Entry>(point);
  }

  void look_up(size_t row, size_t entries, const uint64_t* index, Point<Portable>* point) const {
    Quarter distance = Quarter{} + static_cast<int32_t>(*index);
    Entry found{};
    for (const Entry& entry : entries_.all().subspan(row * kEntries, entries)) {
      const Quarter here = distance == 0;
      for (size_t i = 0; i < 4; ++i) found.quarters[i] |= entry.quarters[i] & here;
      distance -= 1;
    }
    *point = std::bit_cast<Point<Portable>>(found);
  }

 private:
  using Quarter [[gnu::vector_size(16)]] = int32_t;  // which every 64-bit CPU has registers for

  struct Entry {
    Quarter quarters[4];
  };

  SecretBuffer<Entry> entries_;
};

}  // namespace pcmm
