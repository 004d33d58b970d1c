// A few vectors of a field, worked on in step. In a chain of multiplications each waits for the one
// before, and chains that run side by side fill each other's waits.
#pragma once

#include <array>
#include <cstddef>

namespace pcmm {

template <class F, size_t kCount>
struct Abreast {
  using Element = std::array<typename F::Element, kCount>;
  using Loose = std::array<typename F::Loose, kCount>;

  template <class Value>
  [[gnu::always_inline]] static Element mul(const Element& a, const Value& b) {
    Element product;
#pragma GCC unroll 4
    for (size_t i = 0; i < kCount; ++i) F::mul_into(product[i], a[i], b[i]);
    return product;
  }

  [[gnu::always_inline]] static Element sqr(const Element& a) {
    Element square;
#pragma GCC unroll 4
    for (size_t i = 0; i < kCount; ++i) F::sqr_into(square[i], a[i]);
    return square;
  }

  template <class Value>
  [[gnu::always_inline]] static Loose add(const Value& a, const Element& b) {
    Loose sum;
#pragma GCC unroll 4
    for (size_t i = 0; i < kCount; ++i) sum[i] = F::add(a[i], b[i]);
    return sum;
  }

  template <class Value>
  [[gnu::always_inline]] static Loose sub(const Value& a, const Element& b) {
    Loose difference;
#pragma GCC unroll 4
    for (size_t i = 0; i < kCount; ++i) difference[i] = F::sub(a[i], b[i]);
    return difference;
  }

  [[gnu::always_inline]] static Element reduce(const Loose& a) {
    Element reduced;
#pragma GCC unroll 4
    for (size_t i = 0; i < kCount; ++i) reduced[i] = F::reduce(a[i]);
    return reduced;
  }
};

}  // namespace pcmm
