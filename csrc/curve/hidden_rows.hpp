// Rows of points, from which a lookup takes one without showing which: it reads the whole row.
#pragma once

#include "curve/point.hpp"

namespace pcmm {

// For a vector field. A byte shuffle takes one byte from any of a group of 16 or 64 entries, for as
// many points as a vector has bytes. So each byte of each limb is stored on its own, in such
// groups.
template <class F>
class HiddenRows {
 public:
  using Lane = typename F::Lane;
  using Vector = typename F::Vector;

  static constexpr size_t kEntries = F::kRowEntries;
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
    all = by_vector(all, kEveryByte);
    Vector selectors[kGroups];
    for (size_t g = 0; g < count; ++g) {
      const Vector distance = (all / kGroupSize & every_byte(255 / kGroupSize)) ^ every_byte(g);
      selectors[g] =
          (all & every_byte(kGroupSize - 1)) | ((distance + every_byte(127)) & every_byte(128));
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
      transpose(found);
#pragma GCC unroll 8
      for (size_t v = 0; v < kBlock; ++v) {
        (limb < F::kLimbs ? points[v].x : points[v].y).limb[limb % F::kLimbs] = found[v];
      }
    }
  }

 private:
  static constexpr size_t kLimbs = 2 * F::kLimbs;
  static constexpr size_t kLimbBytes = ceil_div(std::bit_width(F::kMask), 8);
  static constexpr size_t kGroupSize = F::look_up_size();
  static constexpr size_t kGroups = kEntries / kGroupSize;

  struct alignas(kGroupSize) Group {
    uint8_t bytes[kLimbBytes][kGroupSize];
  };

  static constexpr Lane every_byte(size_t value) {
    return static_cast<Lane>(~Lane{0} / 255 * value);
  }

  // Both shuffles stay within each 16 bytes, as the CPUs' cheap ones do.
  using Bytes [[gnu::vector_size(sizeof(Vector))]] = uint8_t;
  static constexpr auto kEveryByte = std::make_index_sequence<sizeof(Vector)>();
  static constexpr size_t kPartLanes = 16 / sizeof(Lane);

  // Orders bytes by their place in a lane first, and by their lane second.
  template <size_t... i>
  [[gnu::always_inline]] static Vector by_vector(Vector a, std::index_sequence<i...>) {
    return Vector(__builtin_shufflevector(
        Bytes(a), Bytes(a), (i / 16 * 16 + i % kPartLanes * kBlock + i % 16 / kPartLanes)...));
  }

  // Takes 8 bytes from `first` on, of a and of b in turn.
  template <size_t first, size_t... i>
  [[gnu::always_inline]] static Vector interleave(Vector a, Vector b, std::index_sequence<i...>) {
    return Vector(__builtin_shufflevector(
        Bytes(a), Bytes(b), (i / 16 * 16 + first + i % 16 / 2 + i % 2 * sizeof(Vector))...));
  }

  // From a vector for each byte of a limb, in the order of `by_vector`, to vectors of whole limbs.
  [[gnu::always_inline]] static void transpose(Vector (&vectors)[kBlock]) {
#pragma GCC unroll 3
    for (size_t round = 1; round < kBlock; round *= 2) {
      Vector mixed[kBlock];
#pragma GCC unroll 4
      for (size_t i = 0; i < kBlock / 2; ++i) {
        mixed[2 * i] = interleave<0>(vectors[i], vectors[i + kBlock / 2], kEveryByte);
        mixed[2 * i + 1] = interleave<8>(vectors[i], vectors[i + kBlock / 2], kEveryByte);
      }
#pragma GCC unroll 8
      for (size_t i = 0; i < kBlock; ++i) vectors[i] = mixed[i];
    }
  }

  SecretBuffer<Group> groups_;
};

// With one point at a time each entry costs far more, so rows are short.
template <class F>
  requires(F::kLanes == 1)
class HiddenRows<F> {
 public:
  static constexpr size_t kEntries = F::kRowEntries;
  static constexpr size_t kBlock = 1;

  explicit HiddenRows(size_t rows) : entries_(rows * kEntries) {}

  void write(size_t row, size_t index, const Point<F>& point) {
    entries_[row * kEntries + index] = std::bit_cast<Entry>(point);
  }

  void look_up(size_t row, size_t entries, const uint64_t* index, Point<F>* point) const {
    Quarter distance = Quarter{} + static_cast<int32_t>(*index);
    Entry found{};
    for (const Entry& entry : entries_.all().subspan(row * kEntries, entries)) {
      const Quarter here = distance == 0;
      for (size_t i = 0; i < 4; ++i) found.quarters[i] |= entry.quarters[i] & here;
      distance -= 1;
    }
    *point = std::bit_cast<Point<F>>(found);
  }

 private:
  using Quarter [[gnu::vector_size(16)]] = int32_t;  // which every 64-bit CPU has registers for

  struct Entry {
    Quarter quarters[4];
  };

  SecretBuffer<Entry> entries_;
};

}  // namespace pcmm
