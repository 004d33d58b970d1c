// A backend: operations on batches of one curve's points. elgamal/ and exec/ use nothing below
// this.
//
// Methods without `_vartime` have no branch or address that depends on points or scalars, except
// in the `miracl` backend. All may be called from many threads at once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "base/step.hpp"
#include "curve/curves.hpp"

namespace pcmm {

// One point, prepared for multiplication by many scalars.
class BaseTable {
 public:
  virtual ~BaseTable() = default;
  virtual const Curve& curve() const = 0;
  // products[i] = scalars[i] * base
  virtual void multiply(std::span<const Scalar> scalars, size_t bits, Affine* products) const = 0;
  // products[i] = (scalars[i] + 1/2) * base, which for small scalars costs less. A small scalar may
  // here be -2^bits too.
  virtual void multiply_plus_half(std::span<const Scalar> scalars, size_t bits,
                                  Affine* products) const = 0;
};

// Many public points, prepared for multiplication by the same scalars. `first` is a multiple of 8.
// Workers may write parts of it at once.
class CombTable {
 public:
  virtual ~CombTable() = default;
  virtual void write(size_t first, std::span<const Affine> points) = 0;
  // products[i * stride + j] = scalars[i] * point (first + j), for each j below `count`. There is
  // at least one of each, and the scalars have kFullScalar bits.
  virtual void multiply(std::span<const Scalar> scalars, size_t first, size_t count,
                        Affine* products, size_t stride) const = 0;
};

// The working memory of a program: slots that each hold `width` points, in the backend's own form.
// Workers may share it, as long as none writes a slot that another is using.
class Slots {
 public:
  virtual ~Slots() = default;
  // `points` has `width` entries for each listed slot.
  virtual void write(std::span<const uint32_t> slots, const Affine* points) = 0;
  virtual void read(std::span<const uint32_t> slots, Affine* points) const = 0;
  // Runs steps of which none reads or writes another's sum. Any doublings come last.
  virtual void add_vartime(std::span<const Step> steps, size_t worker) = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string_view name() const = 0;
  virtual const Curve& curve() const = 0;
  // How many points one vector holds, and how many additions should share an inversion.
  virtual size_t lanes() const = 0;
  virtual size_t batch() const = 0;

  // sums[i] += addends[i]; the two may be the same array.
  virtual void add(std::span<Affine> sums, const Affine* addends) const = 0;
  // points[i] *= scalar, of kFullScalar bits.
  virtual void multiply(std::span<Affine> points, const Scalar& scalar) const = 0;
  virtual std::unique_ptr<BaseTable> base_table(const Affine& base) const = 0;
  virtual std::unique_ptr<CombTable> comb_table(size_t count) const = 0;
  // The width is a multiple of `lanes`, or else less than that.
  virtual std::unique_ptr<Slots> slots(size_t count, size_t width, size_t workers) const = 0;

  // A point compresses to one element of its field. On P-256 that is x, which its opposite shares.
  virtual void compress(std::span<const Affine> points, Words* compressed) const = 0;
  // Takes a canonical element in each x, and leaves a point that compresses to it, or else
  // infinity.
  virtual void decompress_vartime(std::span<Affine> points) const = 0;

  // keys[2 * (j * a.size() + i) + s] is a word of the x of a[i] + b[j] (s = 0) and of a[i] - b[j]
  // (s = 1), in the backend's own form. If any a[i] is ±b[j] or infinite, the keys mean nothing.
  // Lanes run over a.
  virtual void sum_keys(std::span<const Affine> a, std::span<const Affine> b,
                        uint64_t* keys) const = 0;

  // Does `rounds * lanes()` field multiplications, for timing. The result only keeps them alive.
  virtual uint64_t exercise(size_t rounds) const = 0;
};

// The backends that run on this CPU, the fastest first.
std::vector<const Backend*> available_backends(const Curve& curve);

// The least time per field multiplication over a few trials of `rounds` vectors.
double seconds_per_multiplication(const Backend& backend, size_t rounds);

// Each exists only in a build for its architecture, and must be called only on a CPU that runs it.
const Backend& portable_backend();
const Backend& avx2_backend();
const Backend& ifma_backend();
const Backend& neon_backend();
const Backend& miracl_backend();
const Backend& gls254_portable_backend();
const Backend& gls254_pclmul_backend();
const Backend& gls254_avx2_backend();
const Backend& gls254_avx512_backend();
const Backend& gls254_pmull_backend();

}  // namespace pcmm
