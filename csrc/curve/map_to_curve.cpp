#include "curve/map_to_curve.hpp"

#include <vector>

#include "field/divider.hpp"

namespace pcmm {
namespace {

using F = Portable;

Words element(const Words& value) { return F::from_words({value}); }

// With a = -3 and Z = -10, t = Z u^2 and x1 = b (t^2 + t + 1) / 3 (t^2 + t), or b / 30 if that
// divides by zero. Where x1 is the x of no point, t x1 is.
std::vector<Affine> images(const Backend& backend, const std::vector<Words>& u) {
  const Words b = element(kCurveB);
  const Words three = element({3});
  const Words z = F::sub({}, element({10}));
  std::vector<Words> t(u.size());
  Divider<F> first_x(u.size());
  for (size_t i = 0; i < u.size(); ++i) {
    t[i] = F::mul(z, F::sqr(element(u[i])));
    const Words sum = F::add(F::sqr(t[i]), t[i]);
    first_x.push(F::mul(b, F::add(sum, F::one())),
                 F::is_zero(sum) != 0 ? element({30}) : F::mul(three, sum));
  }
  first_x.solve();

  std::vector<Affine> points(u.size());
  for (size_t i = 0; i < u.size(); ++i) points[i].x = F::to_words(first_x.quotient(i))[0];
  backend.solve_for_y(points);
  std::vector<Affine> second;
  for (size_t i = 0; i < u.size(); ++i) {
    if (points[i].y != Words{}) continue;
    second.push_back({F::to_words(F::mul(t[i], first_x.quotient(i)))[0], {}});
  }
  backend.solve_for_y(second);
  for (size_t i = 0, next = 0; i < u.size(); ++i) {
    if (points[i].y == Words{}) points[i] = second[next++];
    if (((points[i].y[0] ^ u[i][0]) & 1) != 0) points[i] = negated(points[i]);
  }
  return points;
}

}  // namespace

void map_to_curve_vartime(const Job& job, const Backend& backend, const Words* u,
                          std::span<Affine> points) {
  for_each_tile(job, points.size(), {64, 1024}, [&](size_t begin, size_t size, Worker&) {
    std::vector<Words> halves(2 * size);
    for (size_t i = 0; i < 2 * size; ++i) halves[i % 2 * size + i / 2] = u[2 * begin + i];
    const std::vector<Affine> terms = images(backend, halves);
    std::copy_n(terms.begin(), size, &points[begin]);
    backend.add(points.subspan(begin, size), &terms[size]);
  });
}

}  // namespace pcmm
