// Many divisions for one inversion: Montgomery's trick, at four multiplications each.
#pragma once

#include "base/buffer.hpp"
#include "field/inverse.hpp"

namespace pcmm {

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
    auto lanes = F::to_words(product_);
    invert(lanes);
    Element inverse = F::from_words(lanes);
    while (size_ > 0) {
      Fraction& fraction = fractions_[--size_];
      const Element later = inverse;
      F::mul_into(inverse, later, fraction.denominator);
      F::mul_into(fraction.value, later, fraction.value);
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

  Element product_ = F::one();
  SecretBuffer<Fraction> fractions_;
  size_t size_ = 0;
};

}  // namespace pcmm
