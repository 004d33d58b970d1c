#include "binary/quadratic.hpp"

#include "binary/portable.hpp"

namespace pcmm {
namespace {

using Subfield = NoClmul::Subfield;
using Both [[gnu::vector_size(16)]] = uint64_t;  // the limbs of an element of the subfield

// The half-trace H(a) is the sum of a^(4^i) for i below 64, and H(a)^2 + H(a) = a + Tr(a). It is
// linear, so a table has it for each value of each byte.
class HalfTrace {
 public:
  HalfTrace() noexcept {
    for (size_t bit = 0; bit < 128; ++bit) {
      const Uint128 alone = Uint128{1} << bit;
      Subfield::Element power = {static_cast<uint64_t>(alone), static_cast<uint64_t>(alone >> 64)};
      Subfield::Element sum = power;
      for (size_t i = 1; i < 64; ++i) {
        power = Subfield::sqr(Subfield::sqr(power));
        sum = sum ^ power;
      }
      sum = Subfield::canonical(sum);
      Both* row = table_[bit / 8];
      const size_t done = size_t{1} << bit % 8;
      for (size_t byte = 0; byte < done; ++byte) {
        row[done + byte] = row[byte] ^ Both { sum.low, sum.high };
      }
    }
  }

  Both of(Both a) const {
    const auto bytes = std::bit_cast<std::array<uint8_t, 16>>(a);
    Both sum{};
#pragma GCC unroll 16
    for (size_t i = 0; i < bytes.size(); ++i) sum ^= table_[i][bytes[i]];
    return sum;
  }

 private:
  Both table_[16][256] = {};
};

const HalfTrace kHalfTrace;

}  // namespace

// With f = f0 + f1 u, the equations are f1^2 + f1 = e1 and f0^2 + f0 = e0 + f1^2 = e0 + e1 + f1.
// Of the two f1, one gives the second a right side whose trace is 0.
void solve_quadratics_vartime(std::span<Words> values) {
  for (Words& e : values) {
    Both of_u = kHalfTrace.of(Both{e[2], e[3]});
    of_u ^= (of_u ^ Both{e[0], e[1]}) & Both{1, 0};
    e = {e[0] ^ e[2] ^ of_u[0], e[1] ^ e[3] ^ of_u[1], of_u[0], of_u[1]};
  }
  for (Words& e : values) {
    const Both plain = kHalfTrace.of(Both{e[0], e[1]});
    e = {plain[0], plain[1], e[2], e[3]};
  }
}

}  // namespace pcmm
