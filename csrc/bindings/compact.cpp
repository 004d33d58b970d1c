// Bindings for compact ciphertexts. No secret of theirs is ever handed to Python.
#include "elgamal/compact.hpp"

#include "bindings/points.hpp"
#include "elgamal/random.hpp"

namespace pcmm::bindings {
namespace {

using Scalars = SecretBuffer<Scalar>;

std::shared_ptr<const Scalars> drawn(const Curve& curve, size_t count) {
  auto scalars = std::make_shared<Scalars>(count);
  fill_random_scalars(curve.order, scalars->all());
  return scalars;
}

py::ssize_t extent(size_t size) { return static_cast<py::ssize_t>(size); }

// In `shape`, kAny stands for any extent.
constexpr py::ssize_t kAny = -1;

void require_shape(const py::array& array, const Shape& shape, const char* fault) {
  const auto fits = [](py::ssize_t wanted, py::ssize_t found) {
    return wanted == kAny || wanted == found;
  };
  require(std::ranges::equal(shape, reshaped(array, {}, {}), fits), fault);
}

struct CompactKey {
  explicit CompactKey(const std::string& name) : curve(curve_named(name)) {}

  std::unique_ptr<Base> table(const std::string& name) const {
    const Backend& backend = backend_named(name);
    require(&backend.curve() == &curve, "the backend is of another curve than the key");
    return std::make_unique<Base>(alpha.vault(), secret_base(backend, (*alpha.get())[0]));
  }

  const Curve& curve;
  Held<Scalars> alpha{std::make_shared<Vault>(), drawn(curve, 1)};
};

std::shared_ptr<const BaseTable> secret_table(const Call& call, const Base& base) {
  require(base.vault() != nullptr, "compact ciphertexts need the table of a CompactKey");
  call.require_curve(base.get()->curve());
  return base.get();
}

// The limbs of r that await their reply.
struct SentLimbs {
  explicit SentLimbs(unsigned bits) : limbs(bits), s(limbs.count(), 1) {}

  Limbs limbs;
  ScalarMatrix s;
};

struct LayerKey {
  LayerKey(size_t channels, const std::string& name)
      : curve(curve_named(name)), r(std::make_shared<Vault>(), drawn(curve, channels)) {}

  Points mask_limbs(const Call& call, const Base& base, const FixedPoints& g, unsigned limb_bits) {
    const auto keys = r.get();
    const auto table = secret_table(call, base);
    require(d.empty(), "the layer key is set up already");
    call.require_curve(curve);
    call.require_curve(g.curve());
    require(keys->size() <= g.size(), "there are fewer points than channels");
    const auto fresh = std::make_shared<SentLimbs>(limb_bits);
    Points result(Shape{extent(fresh->limbs.count()), extent(keys->size()), kPointWords});
    Affine* points = edit<Affine>(result).data();
    call.run([&](const Job& job) {
      Compact{job, call.backend, *table}.mask_limbs(g, fresh->limbs, keys->all(), fresh->s, points);
    });
    sent.put(fresh);
    return result;
  }

  void join_limbs(const Call& call, const Base& base, const Logs& logs, const FixedPoints& image,
                  const Points& reply, uint64_t bound) {
    require(!sent.empty(), "the layer key has no request that awaits a reply");
    const auto pending = sent.get();
    const auto table = secret_table(call, base);
    const auto steps = logs_of(call, base, logs);
    call.require_curve(curve);
    call.require_curve(image.curve());
    check_bound(bound);
    require_shape(reply, {extent(pending->limbs.count()), kAny, kAny, kPointWords},
                  "the reply is not of shape (limbs, outputs, taps, 8)");
    const Affine* points = view<Affine>(reply).data();
    const auto found = std::make_shared<ScalarMatrix>(reply.shape(1), reply.shape(2));
    require(found->entries.size() == image.size(), "the reply does not fit the image");
    sent.clear();
    call.run([&](const Job& job) {
      Compact{job, call.backend, *table}.learn(*steps, image, pending->limbs, pending->s, points,
                                               bound, found->entries.all());
    });
    d.put(found);
  }

  std::shared_ptr<const ScalarMatrix> learnt() const {
    require(!d.empty(), "the layer key is not set up yet");
    return d.get();
  }

  const Curve& curve;
  Held<Scalars> r;
  Held<SentLimbs> sent{r.vault(), nullptr};
  Held<ScalarMatrix> d{r.vault(), nullptr};
};

// `layer` is the vault of the layer's key, or null if the masks are multiples of public points.
struct Nonces {
  Nonces(std::shared_ptr<Vault> layer, const Base& table, std::shared_ptr<const ScalarMatrix> drawn)
      : s(std::move(layer), std::move(drawn)), base(table.vault()) {}

  Held<ScalarMatrix> s;
  std::shared_ptr<Vault> base;
};

// Checks the values, and has `mask(scheme, s, values, points)` draw s and write the points.
template <class Mask>
py::tuple masked(const Call& call, const Base& base, const std::shared_ptr<Vault>& layer,
                 const Integers& values, uint64_t bound, Mask mask) {
  const auto table = secret_table(call, base);
  const int64_t* plain = within(values, bound);
  const auto s = std::make_shared<ScalarMatrix>(values.shape(0), values.shape(2));
  Points result(reshaped(values, {}, {kPointWords}));
  Affine* points = edit<Affine>(result).data();
  call.run([&](const Job& job) { mask(Compact{job, call.backend, *table}, *s, plain, points); });
  return py::make_tuple(result, std::make_unique<Nonces>(layer, base, s));
}

constexpr const char* kNotValues = "the values are not of shape (samples, channels, positions)";

py::tuple mask_by_points(const Call& call, const Base& base, const FixedPoints& g,
                         const Integers& values, uint64_t bound) {
  require_shape(values, {kAny, kAny, kAny}, kNotValues);
  const auto channels = static_cast<size_t>(values.shape(1));
  call.require_curve(g.curve());
  require(channels <= g.size(), "there are fewer points than channels");
  return masked(call, base, nullptr, values, bound,
                [&](const Compact& scheme, ScalarMatrix& s, const int64_t* plain, Affine* points) {
                  scheme.mask(g, channels, s, plain, bound, points);
                });
}

py::tuple mask_by_key(const Call& call, const Base& base, const LayerKey& key,
                      const Integers& values, uint64_t bound) {
  const auto r = key.r.get();
  call.require_curve(key.curve);
  require_shape(values, {kAny, extent(r->size()), kAny}, kNotValues);
  return masked(call, base, key.r.vault(), values, bound,
                [&](const Compact& scheme, ScalarMatrix& s, const int64_t* plain, Affine* points) {
                  scheme.mask(r->all(), s, plain, points);
                });
}

// `image` is D or d, and has `outputs` rows of as many taps as `sources` has.
template <class Image>
Integers unmasked(const Call& call, const Base& base, const Logs& logs, const Image& image,
                  size_t outputs, const std::shared_ptr<Vault>& layer, Nonces& nonces,
                  const Points& reply, const Integers& sources, uint64_t bound) {
  const auto table = base.get();
  const auto steps = logs_of(call, base, logs);
  const auto s = nonces.s.get();
  require(nonces.s.vault() == layer && nonces.base == base.vault(),
          "the nonces were drawn for another key");
  check_bound(bound);
  require_shape(reply, {extent(s->rows), extent(outputs), sources.shape(0), kPointWords},
                "the reply is not of shape (samples, outputs, places, 8)");
  // A copy, which no other thread can change once it is checked.
  const std::span<const int64_t> given = view<int64_t>(sources);
  const std::vector<int64_t> positions(given.begin(), given.end());
  for (const int64_t position : positions) {
    require(position >= Sources::kPadding && position < extent(s->columns),
            "a source is neither a position nor -1");
  }
  const Sources layout = {static_cast<size_t>(sources.shape(0)),
                          static_cast<size_t>(sources.shape(1)), positions.data()};
  const Affine* points = view<Affine>(reply).data();
  Integers result(reshaped(reply, {kPointWords}, {}));
  int64_t* values = result.mutable_data();
  nonces.s.clear();
  call.run([&](const Job& job) {
    Compact{job, call.backend, *table}.unmask(*steps, image, *s, layout, points, bound, values);
  });
  return result;
}

constexpr const char* kNotSources = "the sources are not of shape (places, taps)";

Integers unmask_by_points(const Call& call, const Base& base, const Logs& logs,
                          const FixedPoints& image, Nonces& nonces, const Points& reply,
                          const Integers& sources, uint64_t bound) {
  require_shape(sources, {kAny, kAny}, kNotSources);
  const auto taps = static_cast<size_t>(sources.shape(1));
  call.require_curve(image.curve());
  const size_t outputs = taps == 0 ? 0 : image.size() / taps;
  require(taps > 0 && outputs * taps == image.size(), kNotSources);
  return unmasked(call, base, logs, image, outputs, nullptr, nonces, reply, sources, bound);
}

Integers unmask_by_key(const Call& call, const Base& base, const Logs& logs, const LayerKey& key,
                       Nonces& nonces, const Points& reply, const Integers& sources,
                       uint64_t bound) {
  const auto d = key.learnt();
  require_shape(sources, {kAny, extent(d->columns)}, kNotSources);
  return unmasked(call, base, logs, *d, d->rows, key.r.vault(), nonces, reply, sources, bound);
}

std::unique_ptr<FixedPoints> fixed_points(const Call& call, const Points& points, bool tables) {
  require_shape(points, {kAny, kPointWords}, "the points are not of shape (count, 8)");
  const std::span<const Affine> given = view<Affine>(points);
  std::unique_ptr<FixedPoints> fixed;
  call.run([&](const Job& job) {
    fixed = std::make_unique<FixedPoints>(job, call.backend, given, tables);
  });
  return fixed;
}

}  // namespace

void bind_compact(py::module_& module) {
  py::register_exception<Wiped>(module, "WipedError", PyExc_RuntimeError);
  sealed_class<CompactKey>(module, "CompactKey")
      .def(py::init<const std::string&>(), py::arg("curve") = kP256.name)
      .def("table", &CompactKey::table, py::arg("backend"));
  sealed_class<LayerKey>(module, "LayerKey")
      .def(py::init<size_t, const std::string&>(), py::arg("channels"),
           py::arg("curve") = kP256.name)
      .def("mask_limbs", &LayerKey::mask_limbs, py::arg("job"), py::arg("table"), py::arg("g"),
           py::arg("limb_bits"))
      .def("join_limbs", &LayerKey::join_limbs, py::arg("job"), py::arg("table"), py::arg("logs"),
           py::arg("image"), exact("reply"), py::arg("bound"));
  sealed_class<Nonces>(module, "Nonces");
  sealed_class<FixedPoints>(module, "FixedPoints")
      .def(py::init(&fixed_points), py::arg("job"), exact("points"), py::arg("tables"))
      .def("__len__", &FixedPoints::size);
  const auto bind_pair = [&](auto mask, auto unmask) {
    module.def("mask", mask, py::arg("job"), py::arg("table"), py::arg("masks"), exact("values"),
               py::arg("bound"));
    module.def("unmask", unmask, py::arg("job"), py::arg("table"), py::arg("logs"),
               py::arg("image"), py::arg("nonces"), exact("reply"), exact("sources"),
               py::arg("bound"));
  };
  bind_pair(mask_by_key, unmask_by_key);
  bind_pair(mask_by_points, unmask_by_points);
}

}  // namespace pcmm::bindings
