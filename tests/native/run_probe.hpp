// The part of a probe that is compiled for a field's own instruction set.
#pragma once

#include "curve/point.hpp"
#include "probe.hpp"

namespace pcmm {

template <class F>
typename F::Element raw_element(std::span<const Operands> cases, size_t operand) {
  typename F::Element element{};
  if constexpr (F::kLanes == 1) {
    std::copy_n(cases[0][operand].begin(), 4, element.begin());
  } else {
    const size_t bits = std::bit_width(F::kMask);
    for (size_t lane = 0; lane < F::kLanes; ++lane) {
      for (size_t i = 0; i < bits * F::kLimbs; ++i) {
        const bool set = oracle::has_bit(cases[std::min(lane, cases.size() - 1)][operand], i);
        element.limb[i / bits][lane] |= static_cast<typename F::Lane>(set) << i % bits;
      }
    }
  }
  return element;
}

template <class F>
void run_probe(std::span<const Operands> cases, Outcome* outcomes) {
  for (size_t first = 0; first < cases.size(); first += F::kLanes) {
    const auto some = cases.subspan(first, std::min(F::kLanes, cases.size() - first));
    const auto a = raw_element<F>(some, 0);
    const auto b = raw_element<F>(some, 1);
    const auto c = raw_element<F>(some, 2);
    const auto sum = F::add(F::add(a, b), c);
    const auto difference = F::sub(F::sub(a, b), c);
    typename F::Lane odd[F::kLanes];
    for (size_t lane = 0; lane < F::kLanes; ++lane) odd[lane] = 0 - (first + lane) % 2;
    auto times_either = c;
    F::mul_into(times_either, times_either, F::add_or_sub(from_lanes<F>(odd), a, b));
    const typename F::Element results[] = {a,
                                           b,
                                           c,
                                           F::from_words(F::to_words(a)),
                                           F::mul(a, b),
                                           F::sqr(a),
                                           F::reduce(sum),
                                           F::reduce(difference),
                                           F::mul(a, sum),
                                           F::mul(b, difference),
                                           F::minus(a, b),
                                           F::minus(a, b, c),
                                           times_either};
    constexpr Words Outcome::* kMembers[] = {&Outcome::a,           &Outcome::b,
                                             &Outcome::c,           &Outcome::round_trip,
                                             &Outcome::product,     &Outcome::square,
                                             &Outcome::sum,         &Outcome::difference,
                                             &Outcome::times_sum,   &Outcome::times_difference,
                                             &Outcome::less_one,    &Outcome::less_two,
                                             &Outcome::times_either};
    for (size_t i = 0; i < std::size(results); ++i) {
      F::is_zero(results[i]);  // which asserts the range of an Element
      const auto words = F::to_words(results[i]);
      for (size_t lane = 0; lane < some.size(); ++lane) {
        outcomes[first + lane].*kMembers[i] = words[lane];
      }
    }
    const typename F::Vector mask = F::is_zero(a);
    typename F::Lane zeros[F::kLanes];
    std::memcpy(zeros, &mask, sizeof zeros);
    for (size_t lane = 0; lane < some.size(); ++lane) {
      outcomes[first + lane].a_is_zero = zeros[lane] != 0;
      outcomes[first + lane].may_be_equal = F::any_vartime(F::may_be_zero(F::sub(a, b)));
    }
  }
}

}  // namespace pcmm
