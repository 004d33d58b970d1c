// Affine point addition in batches that share one inversion: 5 multiplications and a squaring each.
#pragma once

#include "curve/point.hpp"
#include "field/divider.hpp"

namespace pcmm {

// The chord through two points is vertical or undefined if they are equal, opposite or infinite.
// A guard says which of these cases are handled, by selecting the slope and the result per lane.
enum class Guard : uint8_t {
  kComplete,  // all, in constant time
  kDistinct,  // infinity, in constant time; the caller has shown that finite points differ in x
  kNone,      // none; the caller has shown that the points are finite and differ in x
  kVartime,   // all, but only for vectors that seem to need it: for public points
};

template <class F>
class Adder {
 public:
  using Vector = typename F::Vector;

  // `most` is how many additions might be queued between flushes.
  explicit Adder(size_t most)
      : slopes_(std::min(most, F::kBatch)), queue_(std::min(most, F::kBatch)) {}

  // Queues sum = a + b, or a - b in the lanes of `subtract`. The same object as a and b is a
  // doubling, and must not subtract. `sum` may be an operand of this addition, but of no other
  // before the next flush, and is written at any time until then.
  template <Guard guard>
  [[gnu::always_inline]] void push(Point<F>& sum, const Point<F>& a, const Point<F>& b,
                                   Vector subtract = Vector{}) {
    if (slopes_.full()) flush();
    Addition& addition = queue_[slopes_.size()];
    addition.sum = &sum;
    addition.a = &a;
    addition.b = &b;
    addition.masked = guard != Guard::kNone;
    if constexpr (guard == Guard::kVartime) {
      const Vector collide = &a != &b ? F::may_be_zero(F::sub(a.x, b.x)) : Vector{};
      addition.masked = F::any_vartime(collide | F::may_be_zero(a.y) | F::may_be_zero(b.y));
    }
    if (addition.masked) {
      addition.subtract = subtract;
      push_masked<guard>(addition);
    } else if (&a == &b) {
      push_tangent(a);
    } else {
      slopes_.push(F::add_or_sub(subtract, a.y, b.y), F::sub(a.x, b.x));
    }
  }

  void flush() {
    flush([](size_t) {});
  }

  // Calls `written(i)` as soon as the sum of the ith queued addition is.
  template <class Written>
  [[gnu::noinline]] void flush(Written written) {
    const size_t count = slopes_.size();
    if (count == 0) return;
    slopes_.solve();
    // Each y waits for its x, so the next x is worked out beside it.
    Element x = sum_x(queue_[0], F::sqr(slopes_.quotient(0)));
    for (size_t i = 0; i < count; ++i) {
      const Addition& ahead = queue_[std::min(i + 3, count - 1)];
      prefetch(*ahead.sum);
      if (ahead.a != ahead.sum) prefetch(*ahead.a);
      prefetch(ahead.b->x);
      const Addition& addition = queue_[i];
      const size_t next = std::min(i + 1, count - 1);
      const Loose run = F::sub(addition.a->x, x);
      const Element square = F::sqr(slopes_.quotient(next));
      const Element drop = F::mul(slopes_.quotient(i), run);
      if (addition.masked) {
        write_masked(addition, x, F::minus(drop, addition.a->y));
      } else {
        addition.sum->x = x;
        addition.sum->y = F::minus(drop, addition.a->y);
      }
      x = sum_x(queue_[next], square);
      written(i);
    }
  }

 private:
  using Element = typename F::Element;
  using Loose = typename F::Loose;

  struct Addition {
    Point<F>* sum;
    const Point<F>* a;
    const Point<F>* b;
    bool masked;    // whether all below is in use
    bool collides;  // whether any lane may be opposite
    bool negates;   // whether any may subtract from infinity
    Vector subtract;
    Vector a_infinite;
    Vector b_infinite;
    Vector opposite;
  };

  // 3x^2 - 3
  static Loose tangent_rise(const Point<F>& a) {
    const Element third = F::minus(F::sqr(a.x), F::one());
    return F::add(F::add(third, third), third);
  }

  [[gnu::noinline]] void push_tangent(const Point<F>& a) {
    slopes_.push(tangent_rise(a), F::add(a.y, a.y));
  }

  // Takes the tangent where the points are equal, and leaves no lane with a zero denominator.
  template <Guard guard>
  [[gnu::noinline]] void push_masked(Addition& addition) {
    const auto may_have = [](Vector mask) {
      return guard != Guard::kVartime || F::any_vartime(mask);
    };
    const Point<F>& a = *addition.a;
    const Point<F>& b = *addition.b;
    const bool doubling = &a == &b;
    Loose rise = doubling ? tangent_rise(a) : F::add_or_sub(addition.subtract, a.y, b.y);
    Loose run = doubling ? F::add(a.y, a.y) : F::sub(a.x, b.x);
    addition.a_infinite = F::is_zero(a.y);
    addition.b_infinite = F::is_zero(b.y);
    Vector no_slope = addition.a_infinite | addition.b_infinite;
    addition.negates = may_have(addition.a_infinite & addition.subtract);
    addition.collides =
        guard != Guard::kDistinct && !doubling && may_have(F::may_be_zero(run) & ~no_slope);
    if (addition.collides) {
      const Vector same_x = F::is_zero(F::reduce(run)) & ~no_slope;
      const Vector equal = same_x & F::is_zero(F::reduce(rise));
      addition.opposite = same_x & ~equal;
      no_slope |= addition.opposite;
      rise = F::select(equal, tangent_rise(a), rise);
      run = F::select(equal, F::add(a.y, a.y), run);
    }
    slopes_.push(rise, F::select(no_slope, Loose{F::one()}, run));
  }

  [[gnu::always_inline]] static Element sum_x(const Addition& addition, const Element& square) {
    return F::minus(square, addition.a->x, addition.b->x);
  }

  [[gnu::noinline]] static void write_masked(const Addition& addition, const Element& x,
                                             const Element& y) {
    const Point<F>& a = *addition.a;
    const Point<F>& b = *addition.b;
    Point<F>& sum = *addition.sum;
    const auto choose = [&](const Element& of_a, const Element& of_b, const Element& of_chord) {
      return F::select(addition.a_infinite, of_b, F::select(addition.b_infinite, of_a, of_chord));
    };
    sum.x = choose(a.x, b.x, x);
    sum.y = choose(a.y, b.y, y);
    if (addition.negates) sum = sum.negated_where(addition.a_infinite & addition.subtract);
    if (addition.collides) sum = Point<F>::select(addition.opposite, {}, sum);
  }

  Divider<F> slopes_;
  SecretBuffer<Addition> queue_;
};

}  // namespace pcmm
