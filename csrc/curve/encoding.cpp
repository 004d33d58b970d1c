#include "curve/encoding.hpp"

#include <string>

namespace pcmm {
namespace {

constexpr uint8_t kInfinite = 0;
constexpr uint8_t kEven = 2;
constexpr uint8_t kOdd = 3;

[[noreturn]] void refuse(size_t index, const std::string& fault) {
  throw BadPoint("point " + std::to_string(index) + " " + fault);
}

Words parse_x(const uint8_t* bytes, size_t index) {
  const uint8_t* encoded = bytes + index * kEncodedSize;
  const Words x = from_big_endian(encoded + 1);
  if (encoded[0] != kEven && encoded[0] != kOdd && (encoded[0] != kInfinite || x != Words{})) {
    refuse(index, "starts with the byte " + std::to_string(encoded[0]) + ", not 2 or 3");
  }
  if (!is_less(x, kPrime)) refuse(index, "has an x that is not below the prime of P-256");
  return x;
}

}  // namespace

void encode(std::span<const Affine> points, uint8_t* bytes) {
  for (const Affine& point : points) {
    bytes[0] = point.y == Words{} ? kInfinite : kEven | (point.y[0] & 1);
    to_big_endian(point.x, bytes + 1);
    bytes += kEncodedSize;
  }
}

void decode_vartime(const Job& job, const Backend& backend, const uint8_t* bytes,
                    std::span<Affine> points) {
  for_each_tile(job, points.size(), {128, 2048}, [&](size_t begin, size_t size, Worker&) {
    for (size_t i = begin; i < begin + size; ++i) points[i] = {parse_x(bytes, i), {}};
    backend.solve_for_y(points.subspan(begin, size));
    for (size_t i = begin; i < begin + size; ++i) {
      const uint8_t prefix = bytes[i * kEncodedSize];
      if (prefix == kInfinite) {
        points[i] = {};
      } else if (points[i].y == Words{}) {
        refuse(i, "is not on the curve P-256");
      } else if (((points[i].y[0] ^ prefix) & 1) != 0) {
        points[i] = negated(points[i]);
      }
    }
  });
}

std::vector<Affine> sift_vartime(const Job& job, const Backend& backend,
                                 std::span<const uint8_t> candidates) {
  std::vector<Affine> points;
  for (size_t i = 0; i < candidates.size() / kCandidateSize; ++i) {
    const Words x = from_big_endian(&candidates[i * kCandidateSize]);
    if (is_less(x, kPrime)) points.push_back({x, {}});
  }
  for_each_tile(job, points.size(), {128, 2048}, [&](size_t begin, size_t size, Worker&) {
    backend.solve_for_y({&points[begin], size});
  });
  std::erase_if(points, [](const Affine& point) { return point.y == Words{}; });
  for (Affine& point : points) {
    if ((point.y[0] & 1) != 0) point = negated(point);
  }
  return points;
}

}  // namespace pcmm
