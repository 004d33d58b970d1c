// Any bytes are refused by every backend, or give all of them the same points, which are on the
// curve and encode to those bytes again.
#include <algorithm>
#include <cstdlib>

#include "curve/encoding.hpp"

namespace pcmm {
namespace {

bool on_curve(const Affine& point) {
  using F = Portable;
  const Words x = F::from_words({point.x});
  const Words right =
      F::sub(F::add(F::mul(x, F::sqr(x)), F::from_words({kCurveB})), F::add(F::add(x, x), x));
  return F::sqr(F::from_words({point.y})) == right || (point.x == Words{} && point.y == Words{});
}

bool accepts(const Backend& backend, const uint8_t* bytes, size_t count) {
  std::vector<Affine> points(count);
  try {
    decode_vartime({}, backend, bytes, points);
  } catch (const BadPoint&) {
    return false;
  }
  std::vector<uint8_t> again(count * kEncodedSize);
  encode(points, again.data());
  if (!std::ranges::all_of(points, on_curve) || !std::equal(again.begin(), again.end(), bytes))
    std::abort();
  return true;
}

}  // namespace
}  // namespace pcmm

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto backends = pcmm::available_backends();
  const size_t count = size / pcmm::kEncodedSize;
  const bool first = pcmm::accepts(*backends[0], data, count);
  for (const pcmm::Backend* backend : std::span(backends).subspan(1)) {
    if (pcmm::accepts(*backend, data, count) != first) std::abort();
  }
  return 0;
}
