// Many divisions for one inversion: Montgomery's trick, at four multiplications each.
#pragma once

#include "base/buffer.hpp"
#include "field/inverse.hpp"

namespace pcmm {

// A field of degree 2 over another, as GLS254's is.
template <class F>
concept Extension = requires { typename F::Subfield; };

template <class F>
class Divider {
 public:
  using Element = typename F::Element;
  using Loose = typename F::Loose;

  explicit Divider(size_t capacity) : fractions_(capacity) {}

  size_t size() const { return size_; }
  bool full() const { return size_ == fractions_.size(); }

  // A zero denominator, in any lane, spoils every quotient of the batch.
  [[gnu::always_inline]] void push(const Loose& numerator, const Loose& denominator) {
    Fraction& fraction = fractions_[size_++];
    fraction.denominator = denominator;
    // Here and below, the product that the next fraction waits for is started first.
    const Element earlier = product_;
    F::mul_into(product_, earlier, fraction.denominator);
    F::mul_into(fraction.value, earlier, numerator);
  }

  // The same for a numerator of one, which spares a multiplication.
  [[gnu::always_inline]] void push(const Loose& denominator) {
    Fraction& fraction = fractions_[size_++];
    fraction.denominator = denominator;
    fraction.value = product_;
    F::mul_into(product_, fraction.value, fraction.denominator);
  }

  // Divides all that was pushed, and starts a new batch.
  void solve() {
    solve([](size_t) {});
  }

  // Calls `solved(i)` as soon as quotient i is known, from the last to the first.
  template <class Solved>
  void solve(Solved solved) {
    Element inverse = inverse_of(product_);
    while (size_ > 0) {
      Fraction& fraction = fractions_[--size_];
      const Element later = inverse;
      F::mul_into(inverse, later, fraction.denominator);
      F::mul_into(fraction.value, later, fraction.value);
      solved(size_);
    }
    product_ = F::one();
  }

  // Valid from `solve` until the next `push`.
  const Element& quotient(size_t index) const { return fractions_[index].value; }

 private:
  struct Fraction {
    Element value;  // the numerator times all earlier denominators, and later the quotient
    Loose denominator;
  };

  static Element inverse_of(const Element& a) {
    if constexpr (requires { F::inverse(a); }) {
      return F::inverse(a);
    } else {
      auto lanes = F::to_words(a);
      invert(lanes);
      return F::from_words(lanes);
    }
  }

  Element product_ = F::one();
  SecretBuffer<Fraction> fractions_;
  size_t size_ = 0;
};

// One over d is d's conjugate over its norm. The norms share their inversion in the subfield, where
// a division takes 9 multiplications and a squaring, and not 12.
template <Extension F>
class Divider<F> {
 public:
  using Element = typename F::Element;

  explicit Divider(size_t capacity) : norms_(capacity), values_(capacity) {}

  size_t size() const { return norms_.size(); }
  bool full() const { return norms_.full(); }

  [[gnu::always_inline]] void push(const Element& numerator, const Element& denominator) {
    Element& value = values_[size()];
    norms_.push(F::norm(denominator));
    value = F::mul(numerator, F::conjugate(denominator));
  }

  [[gnu::always_inline]] void push(const Element& denominator) {
    values_[size()] = F::conjugate(denominator);
    norms_.push(F::norm(denominator));
  }

  [[gnu::noinline]] void solve() {
    norms_.solve([&](size_t i) { values_[i] = F::scaled(values_[i], norms_.quotient(i)); });
  }

  const Element& quotient(size_t index) const { return values_[index]; }

 private:
  Divider<typename F::Subfield> norms_;
  SecretBuffer<Element> values_;
};

}  // namespace pcmm
