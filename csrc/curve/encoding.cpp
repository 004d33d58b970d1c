#include "curve/encoding.hpp"

#include <algorithm>
#include <optional>
#include <string>

#include "base/buffer.hpp"

namespace pcmm {
namespace {

[[noreturn]] void refuse(size_t index, const std::string& fault) {
  throw BadPoint("point " + std::to_string(index) + " " + fault);
}

// A format lays a compressed point out as bytes, with whatever else tells it from its opposite.
struct Sec1 {
  static constexpr size_t kSize = 33;
  static constexpr TileSize kDecodingTile = {128, 2048};
  static constexpr const char* kNoPoint = "is not on the curve P-256";
  static constexpr uint8_t kInfinite = 0;
  static constexpr uint8_t kEven = 2;
  static constexpr uint8_t kOdd = 3;

  static void write(const Affine& point, const Words& x, uint8_t* bytes) {
    bytes[0] = point.y == Words{} ? kInfinite : kEven | (point.y[0] & 1);
    to_big_endian(x, bytes + 1);
  }

  static Words parse(const uint8_t* bytes, size_t index) {
    const Words x = from_big_endian(bytes + 1);
    if (bytes[0] != kEven && bytes[0] != kOdd && (bytes[0] != kInfinite || x != Words{})) {
      refuse(index, "starts with the byte " + std::to_string(bytes[0]) + ", not 2 or 3");
    }
    if (!is_less(x, kPrime)) refuse(index, "has an x that is not below the prime of P-256");
    return x;
  }

  static std::optional<Words> parse_candidate(const uint8_t* bytes) {
    const Words x = from_big_endian(bytes);
    return is_less(x, kPrime) ? std::optional(x) : std::nullopt;
  }

  static void choose_sign(Affine& point, uint8_t first_byte = kEven) {
    if (((point.y[0] ^ first_byte) & 1) != 0) point = kP256.negated(point);
  }
};

// Two little-endian halves, of 127 bits each.
struct Pornin {
  static constexpr size_t kSize = 32;
  static constexpr TileSize kDecodingTile = {1024, 2048};
  static constexpr const char* kNoPoint = "is not in the group of GLS254";
  static constexpr uint64_t kUnusedBit = uint64_t{1} << 63;

  static void write(const Affine& /*point*/, const Words& w, uint8_t* bytes) {
    std::memcpy(bytes, w.data(), kSize);
  }

  static Words parse(const uint8_t* bytes, size_t index) {
    const Words w = words_at(bytes);
    if (((w[1] | w[3]) & kUnusedBit) != 0) refuse(index, "has a bit set that GLS254 leaves clear");
    return w;
  }

  static std::optional<Words> parse_candidate(const uint8_t* bytes) {
    const Words w = words_at(bytes);
    return Words{w[0], w[1] & ~kUnusedBit, w[2], w[3] & ~kUnusedBit};
  }

  static void choose_sign(Affine& /*point*/, uint8_t /*first_byte*/ = 0) {}

  static Words words_at(const uint8_t* bytes) {
    Words w;
    std::memcpy(w.data(), bytes, kSize);
    return w;
  }
};

template <class Action>
auto with_format(const Curve& curve, Action action) {
  return &curve == &kP256 ? action(Sec1{}) : action(Pornin{});
}

}  // namespace

size_t encoded_size(const Curve& curve) {
  return with_format(curve, []<class Format>(Format) { return Format::kSize; });
}

void encode(const Job& job, const Backend& backend, std::span<const Affine> points,
            uint8_t* bytes) {
  with_format(backend.curve(), [&]<class Format>(Format) {
    for_each_tile(job, points.size(), {16384, 2048}, [&](size_t begin, size_t size, Worker&) {
      const Buffer<Words> compressed(size);
      backend.compress(points.subspan(begin, size), compressed.data());
      for (size_t i = begin; i < begin + size; ++i) {
        Format::write(points[i], compressed[i - begin], bytes + i * Format::kSize);
      }
    });
  });
}

void decode_vartime(const Job& job, const Backend& backend, const uint8_t* bytes,
                    std::span<Affine> points) {
  with_format(backend.curve(), [&]<class Format>(Format) {
    constexpr std::array<uint8_t, Format::kSize> kInfinity{};
    const auto decode_tile = [&](size_t begin, size_t size, Worker&) {
      for (size_t i = begin; i < begin + size; ++i) {
        points[i] = {Format::parse(bytes + i * Format::kSize, i), {}};
      }
      backend.decompress_vartime(points.subspan(begin, size));
      for (size_t i = begin; i < begin + size; ++i) {
        const uint8_t* encoded = bytes + i * Format::kSize;
        if (std::equal(kInfinity.begin(), kInfinity.end(), encoded)) {
          points[i] = {};
        } else if (is_infinite_vartime(points[i])) {
          refuse(i, Format::kNoPoint);
        } else {
          Format::choose_sign(points[i], encoded[0]);
        }
      }
    };
    for_each_tile(job, points.size(), Format::kDecodingTile, decode_tile);
  });
}

std::vector<Affine> sift_vartime(const Job& job, const Backend& backend,
                                 std::span<const uint8_t> candidates) {
  return with_format(backend.curve(), [&]<class Format>(Format) {
    std::vector<Affine> points;
    for (size_t i = 0; i < candidates.size() / kCandidateSize; ++i) {
      const std::optional<Words> element = Format::parse_candidate(&candidates[i * kCandidateSize]);
      if (element) points.push_back({*element, {}});
    }
    const auto decompress_tile = [&](size_t begin, size_t size, Worker&) {
      backend.decompress_vartime({&points[begin], size});
    };
    for_each_tile(job, points.size(), Format::kDecodingTile, decompress_tile);
    std::erase_if(points, is_infinite_vartime);
    for (Affine& point : points) Format::choose_sign(point);
    return points;
  });
}

}  // namespace pcmm
