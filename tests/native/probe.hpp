// A view of each field that hides its types, so that one test serves all, and the test framework
// stays out of the files that switch an instruction set on.
#pragma once

#include <span>
#include <string_view>

#include "curve/baseline.hpp"
#include "oracle.hpp"

namespace pcmm {

// Integers that go into limbs as they are, so that a test can choose each limb.
using Operands = std::array<oracle::Number, 3>;

// All out of Montgomery form.
struct Outcome {
  Words a, b, c;
  Words round_trip;        // of a, through from_words
  Words product;           // ab
  Words square;            // aa
  Words sum;               // a + b + c
  Words difference;        // a - b - c
  Words times_sum;         // a(a + b + c), with the sum left Loose
  Words times_difference;  // b(a - b - c), likewise
  Words less_one;          // a - b, by `minus`
  Words less_two;          // a - b - c, likewise
  Words times_either;      // c(a + b) in odd cases, c(a - b) in even ones; written over c
  bool a_is_zero;
  bool may_be_equal;  // a and b, in any lane of their vector
};

struct Probe {
  std::string_view name;
  size_t limb_bits;
  size_t montgomery_bits;
  bool below_prime;  // whether an Element is below p, rather than 2p
  void (*run)(std::span<const Operands> cases, Outcome* outcomes);
};

extern const Probe kPortableProbe, kAvx2Probe, kIfmaProbe, kNeonProbe, kEmulatedIfmaProbe;

}  // namespace pcmm
