// Affine point addition in batches that share one inversion, on either curve.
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
      : slopes_(std::min(most, F::kBatch)),
        queue_(std::min(most, F::kBatch)),
        masks_(queue_.size()) {}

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
      addition.masked = F::any_vartime(collide | a.may_be_infinite() | b.may_be_infinite());
    }
    if (addition.masked) {
      Masks& masks = masks_[slopes_.size()];
      masks.subtract = subtract;
      push_masked<guard>(addition, masks);
    } else if (&a == &b) {
      push_tangent(a);
    } else {
      slopes_.push(L::chord_rise(a, b, subtract), F::sub(a.x, b.x));
    }
  }

  void flush() {
    flush([](size_t) {});
  }

  // Calls `written(i)` as soon as the sum of the ith queued addition is, from the last to the
  // first.
  template <class Written>
  [[gnu::noinline]] void flush(Written written) {
    const size_t count = slopes_.size();
    if (count == 0) return;
    slopes_.solve();
    // Each y waits for its x, so the next x is worked out beside it.
    Element x = sum_x(count - 1, F::sqr(slopes_.quotient(count - 1)));
    for (size_t i = count; i-- > 0;) {
      const Addition& ahead = queue_[i - std::min<size_t>(i, 3)];
      prefetch(*ahead.sum);
      if (ahead.a != ahead.sum) prefetch(*ahead.a);
      prefetch(ahead.b->x);
      const Addition& addition = queue_[i];
      const size_t next = i - std::min<size_t>(i, 1);
      const Loose run = F::sub(addition.a->x, x);
      const Element square = F::sqr(slopes_.quotient(next));
      const Element drop = F::mul(slopes_.quotient(i), run);
      if (addition.masked) {
        write_masked(addition, masks_[i], x, L::sum_y(*addition.a, x, drop));
      } else {
        addition.sum->y = L::sum_y(*addition.a, x, drop);
        addition.sum->x = x;
      }
      x = sum_x(next, square);
      written(i);
    }
  }

 private:
  using L = Law<F>;
  using Element = typename F::Element;
  using Loose = typename F::Loose;

  struct Addition {
    Point<F>* sum;
    const Point<F>* a;
    const Point<F>* b;
    bool masked;    // whether all below, and its Masks, are in use
    bool collides;  // whether any lane may be opposite
    bool negates;   // whether any may subtract from infinity
  };

  struct Masks {
    Vector subtract;
    Vector a_infinite;
    Vector b_infinite;
    Vector opposite;
  };

  [[gnu::noinline]] void push_tangent(const Point<F>& a) {
    slopes_.push(L::tangent_rise(a), L::tangent_run(a));
  }

  // Takes the tangent where the points are equal, and leaves no lane with a zero denominator.
  template <Guard guard>
  [[gnu::noinline]] void push_masked(Addition& addition, Masks& masks) {
    const auto may_have = [](Vector mask) {
      return guard != Guard::kVartime || F::any_vartime(mask);
    };
    const Point<F>& a = *addition.a;
    const Point<F>& b = *addition.b;
    const bool doubling = &a == &b;
    Loose rise = doubling ? L::tangent_rise(a) : L::chord_rise(a, b, masks.subtract);
    Loose run = doubling ? L::tangent_run(a) : F::sub(a.x, b.x);
    masks.a_infinite = a.is_infinite();
    masks.b_infinite = b.is_infinite();
    Vector no_slope = masks.a_infinite | masks.b_infinite;
    addition.negates = may_have(masks.a_infinite & masks.subtract);
    addition.collides =
        guard != Guard::kDistinct && !doubling && may_have(F::may_be_zero(run) & ~no_slope);
    if (addition.collides) {
      const Vector same_x = F::is_zero(F::reduce(run)) & ~no_slope;
      const Vector equal = same_x & F::is_zero(F::reduce(rise));
      masks.opposite = same_x & ~equal;
      no_slope |= masks.opposite;
      rise = F::select(equal, L::tangent_rise(a), rise);
      run = F::select(equal, L::tangent_run(a), run);
    }
    slopes_.push(rise, F::select(no_slope, Loose{F::one()}, run));
  }

  [[gnu::always_inline]] Element sum_x(size_t index, const Element& square) const {
    return L::sum_x(*queue_[index].a, *queue_[index].b, slopes_.quotient(index), square);
  }

  [[gnu::noinline]] static void write_masked(const Addition& addition, const Masks& masks,
                                             const Element& x, const Element& y) {
    const Point<F>& a = *addition.a;
    const Point<F>& b = *addition.b;
    Point<F>& sum = *addition.sum;
    const auto choose = [&](const Element& of_a, const Element& of_b, const Element& of_chord) {
      return F::select(masks.a_infinite, of_b, F::select(masks.b_infinite, of_a, of_chord));
    };
    sum.x = choose(a.x, b.x, x);
    sum.y = choose(a.y, b.y, y);
    if (addition.negates) sum = sum.negated_where(masks.a_infinite & masks.subtract);
    if (addition.collides) sum = Point<F>::select(masks.opposite, {}, sum);
  }

  Divider<F> slopes_;
  Buffer<Addition> queue_;
  SecretBuffer<Masks> masks_;
};

}  // namespace pcmm
