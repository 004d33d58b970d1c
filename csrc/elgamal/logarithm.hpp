// Recovering a small signed m from m times a base, by baby steps and giant steps.
//
// The search starts from m + s + 1/2, where s is a fresh secret shift. Baby steps lie halfway
// between integers and giant steps on them, so no sum on the way is a doubling or infinite, and m =
// 0 is no special case. A point's x stands for both signs, so T baby steps cover a stride of 2T.
//
// Which buckets of the table are read depends on secrets, and a rare hit by chance makes a tile
// start again. The shift keeps equal values apart, and every giant step is taken for every value,
// whether it is found or not.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <stdexcept>

#include "elgamal/baby_steps.hpp"

namespace pcmm {

inline constexpr uint64_t kMaxBound = uint64_t{1} << 40;

struct NoLogarithm : std::runtime_error {
  NoLogarithm() : std::runtime_error("a point is no multiple of the base within the bound") {}
};

// Writes (m + s + 1/2) times the base, for the values m from `begin` on. Each s is a small scalar
// of the table's `bits`.
using Starts = std::function<void(size_t begin, std::span<const Scalar> shifts, Affine* starts)>;

// Throws NoLogarithm, after all the work, unless every m is confirmed in full and within the bound.
void find_logarithms(const Job& job, const BaseTable& base, const LogTable& table, uint64_t bound,
                     const Starts& starts, std::span<int64_t> values);

}  // namespace pcmm
