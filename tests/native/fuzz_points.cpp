// Any bytes are refused by every backend of a curve, or give all of them the same points, which are
// in the group and encode to those bytes again.
#include <algorithm>
#include <cstdlib>

#include "curve/encoding.hpp"
#include "oracle.hpp"

namespace pcmm {
namespace {

bool on_p256(const Affine& point) {
  using F = Portable;
  const Words x = F::from_words({point.x});
  const Words right =
      F::sub(F::add(F::mul(x, F::sqr(x)), F::from_words({kP256.b})), F::add(F::add(x, x), x));
  return F::sqr(F::from_words({point.y})) == right;
}

// The trace of x is the lowest bit of its multiple of u.
bool in_gls254(const Affine& point) {
  const auto& [x, y] = point;
  const bool canonical = (x[1] | x[3] | y[1] | y[3]) >> 63 == 0;
  return canonical && x[2] % 2 == 1 &&
         oracle::binary::on_curve({{x[0], x[1], x[2], x[3]}, {y[0], y[1], y[2], y[3]}});
}

// Empty if the bytes are refused.
std::vector<Affine> decoded(const Backend& backend, std::span<const uint8_t> bytes) {
  const size_t size = encoded_size(backend.curve());
  std::vector<Affine> points(bytes.size() / size);
  try {
    decode_vartime({}, backend, bytes.data(), points);
  } catch (const BadPoint&) {
    return {};
  }
  std::vector<uint8_t> again(points.size() * size);
  encode({}, backend, points, again.data());
  if (!std::equal(again.begin(), again.end(), bytes.begin())) std::abort();
  return points;
}

void check(std::span<const Backend* const> backends, bool (*in_group)(const Affine&),
           std::span<const uint8_t> bytes) {
  const std::vector<Affine> points = decoded(*backends[0], bytes);
  for (const Affine& point : points) {
    if (!is_infinite_vartime(point) && !in_group(point)) std::abort();
  }
  const auto same = [](const Affine& a, const Affine& b) { return a.x == b.x && a.y == b.y; };
  for (const Backend* backend : backends.subspan(1)) {
    if (!std::ranges::equal(decoded(*backend, bytes), points, same)) std::abort();
  }
}

}  // namespace
}  // namespace pcmm

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto of_p256 = pcmm::available_backends(pcmm::kP256);
  static const auto of_gls254 = pcmm::available_backends(pcmm::kGls254);
  pcmm::check(of_p256, pcmm::on_p256, {data, size});
  pcmm::check(of_gls254, pcmm::in_gls254, {data, size});
  return 0;
}
