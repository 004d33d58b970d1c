// Points that double and add with no inversion, for a long chain of steps on the same few points.
#pragma once

namespace pcmm {

// The affine point (x / z^2, w / 2z^3): w is twice the usual Y, which spares a doubling most of its
// small multiples. At infinity z is zero, and stays so.
template <class F>
struct Jacobian {
  using Element = typename F::Element;

  Element x;
  Element w;
  Element z;

  // 4 multiplications and 4 squarings, as the curve has a = -3.
  [[gnu::noinline]] void twice() {
    const Element zz = F::sqr(z);
    const Element ww = F::sqr(w);
    const Element third = F::mul(F::reduce(F::sub(x, zz)), F::add(x, zz));
    const Element xww = F::mul(x, ww);
    z = F::mul(z, w);
    const Element rise = F::reduce(F::add(F::add(third, third), third));
    const Element wwww = F::sqr(ww);
    x = F::reduce(F::sub(F::sub(F::sqr(rise), xww), xww));
    const Element half = F::mul(rise, F::sub(xww, x));
    w = F::reduce(F::sub(F::add(half, half), wwww));
  }

  // Adds an affine point that is finite, and neither this one nor its opposite.
  [[gnu::noinline]] void add_distinct(const Element& other_x, const Element& other_y) {
    const Element zz = F::sqr(z);
    const Element run = F::reduce(F::sub(F::mul(zz, other_x), x));
    const Element rise = F::reduce(F::sub(F::mul(F::mul(zz, z), F::add(other_y, other_y)), w));
    const Element two_runs = F::reduce(F::add(run, run));
    const Element square = F::sqr(two_runs);
    z = F::mul(z, two_runs);
    const Element cube = F::mul(square, run);
    const Element scaled = F::mul(square, x);
    x = F::reduce(F::sub(F::sub(F::sqr(rise), cube), F::reduce(F::add(scaled, scaled))));
    const Element y = F::reduce(F::sub(F::mul(rise, F::sub(scaled, x)), F::mul(w, cube)));
    w = F::reduce(F::add(y, y));
  }
};

}  // namespace pcmm
