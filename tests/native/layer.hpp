// A layer whose server's part needs only additions: output 0 is the sum of two channels, and output
// 1 their difference. It has one tap and one position.
#pragma once

#include <array>
#include <vector>

#include "base/secret.hpp"
#include "elgamal/compact.hpp"

namespace pcmm {

inline constexpr std::array<int64_t, 1> kOnlyPosition = {0};
inline constexpr Sources kLinear = {1, 1, kOnlyPosition.data()};

// Replaces each two points by their sum and their difference.
inline void butterfly(const Backend& backend, std::span<Affine> points) {
  std::vector<Affine> addends(points.size());
  for (size_t i = 0; i < points.size(); ++i) {
    addends[i ^ 1] = points[i];
    if (i % 2 != 0) points[i] = backend.curve().negated(points[i]);
  }
  backend.add(points, addends.data());
}

// The layer's public points, and their image.
struct PublicPoints {
  PublicPoints(const Job& job, const Backend& backend, std::array<Affine, 2> points, bool tables)
      : g(job, backend, points, tables), image(job, backend, image_of(backend, points), tables) {}

  static std::array<Affine, 2> image_of(const Backend& backend, std::array<Affine, 2> points) {
    butterfly(backend, points);
    return points;
  }

  FixedPoints g;
  FixedPoints image;
};

inline void set_up(const Compact& scheme, const LogTable& logs, const PublicPoints& layer,
                   Limbs limbs, std::span<const Scalar> r, ScalarMatrix& d) {
  ScalarMatrix s(limbs.count(), 1);
  std::vector<Affine> points(2 * limbs.count());
  scheme.mask_limbs(layer.g, limbs, r, s, points.data());
  mark_public(points.data(), points.size() * sizeof(Affine));
  butterfly(scheme.backend, points);
  scheme.learn(logs, layer.image, limbs, s, points.data(), 2 * limbs.bound(), d.entries.all());
}

}  // namespace pcmm
