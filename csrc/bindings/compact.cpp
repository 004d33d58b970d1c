// Bindings for compact ciphertexts. No secret of theirs is ever handed to Python.
#include "elgamal/compact.hpp"

#include "bindings/points.hpp"
#include "curve/encoding.hpp"
#include "elgamal/commitment.hpp"
#include "elgamal/random.hpp"
#include "elgamal/setup.hpp"

namespace pcmm::bindings {
namespace {

using Scalars = SecretBuffer<Scalar>;

std::shared_ptr<const Scalars> drawn(size_t count) {
  auto scalars = std::make_shared<Scalars>(count);
  fill_random_scalars(scalars->all());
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
  std::unique_ptr<Base> table(const std::string& backend) const {
    return std::make_unique<Base>(alpha.vault(),
                                  secret_base(backend_named(backend), (*alpha.get())[0]));
  }

  Held<Scalars> alpha{std::make_shared<Vault>(), drawn(1)};
};

std::shared_ptr<const BaseTable> secret_table(const Base& base) {
  require(base.vault() != nullptr, "compact ciphertexts need the table of a CompactKey");
  return base.get();
}

// The limbs of r that await their reply.
struct SentLimbs {
  explicit SentLimbs(unsigned bits) : limbs(bits), s(limbs.count(), 1) {}

  Limbs limbs;
  ScalarMatrix s;
};

struct LayerKey {
  explicit LayerKey(size_t channels) : r(std::make_shared<Vault>(), drawn(channels)) {}

  py::tuple request(const Call& call, const Base& generator, unsigned limb_bits) {
    const auto keys = r.get();
    require(d.empty(), "the layer key is set up already");
    const auto table = public_table(generator);
    const auto fresh = std::make_shared<const SetUp>(limb_bits);
    Points result(Shape{extent(fresh->limbs()), extent(keys->size()), 2, kPointWords});
    const std::span<Ciphertext> cipher = edit<Ciphertext>(result);
    uint8_t encoded[kEncodedSize];
    call.run([&](const Job& job) {
      const Affine public_key = fresh->request({job, call.backend, *table}, keys->all(), cipher);
      encode({&public_key, 1}, encoded);
    });
    set_up.put(fresh);
    return py::make_tuple(py::bytes(reinterpret_cast<const char*>(encoded), kEncodedSize), result);
  }

  void learn(const Call& call, const Base& generator, const Logs& logs, const Points& reply,
             uint64_t bound) {
    r.get();
    require(!set_up.empty(), "the layer key has no request that awaits a reply");
    const auto pending = set_up.get();
    const auto table = public_table(generator);
    const auto steps = logs_of(generator, logs);
    check_bound(bound);
    require_shape(reply, {extent(pending->limbs()), kAny, kAny, 2, kPointWords},
                  "the reply is not of shape (limbs, outputs, taps, 2, 8)");
    const Ciphertext* cipher = view<Ciphertext>(reply).data();
    const auto learnt = std::make_shared<ScalarMatrix>(reply.shape(1), reply.shape(2));
    set_up.clear();
    try {
      call.run([&](const Job& job) {
        pending->learn({job, call.backend, *table}, *steps, cipher, bound, learnt->entries.all());
      });
    } catch (const NoLogarithm&) {
      r.vault()->wipe();
      throw;
    }
    d.put(learnt);
  }

  bool matches(const Call& call, const Points& bases, const Points& commitments) const {
    const auto keys = r.get();
    const auto kernel = learnt();
    require_shape(bases, {extent(kernel->rows), kPointWords},
                  "the bases are not of shape (outputs, 8)");
    require_shape(commitments, {extent(keys->size()), extent(kernel->columns), kPointWords},
                  "the commitments are not of shape (channels, taps, 8)");
    const Affine* g = view<Affine>(bases).data();
    const Affine* k = view<Affine>(commitments).data();
    bool matched = false;
    call.run([&](const Job& job) {
      matched = pcmm::matches(job, call.backend, keys->all(), *kernel, g, k) != 0;
    });
    return matched;
  }

  Points mask_limbs(const Call& call, const Base& base, const FixedPoints& g, unsigned limb_bits) {
    const auto keys = r.get();
    const auto table = secret_table(base);
    require(d.empty(), "the layer key is set up already");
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
    r.get();
    require(!sent.empty(), "the layer key has no request that awaits a reply");
    const auto pending = sent.get();
    const auto table = secret_table(base);
    const auto steps = logs_of(base, logs);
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
    r.get();
    require(!d.empty(), "the layer key is not set up yet");
    return d.get();
  }

  Held<Scalars> r;
  Held<SetUp> set_up{r.vault(), nullptr};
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
  const auto table = secret_table(base);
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
  require(channels <= g.size(), "there are fewer points than channels");
  return masked(call, base, nullptr, values, bound,
                [&](const Compact& scheme, ScalarMatrix& s, const int64_t* plain, Affine* points) {
                  scheme.mask(g, channels, s, plain, bound, points);
                });
}

py::tuple mask_by_key(const Call& call, const Base& base, const LayerKey& key,
                      const Integers& values, uint64_t bound) {
  const auto r = key.r.get();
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
  const auto steps = logs_of(base, logs);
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
  require(taps > 0 && image.size() % taps == 0, kNotSources);
  return unmasked(call, base, logs, image, image.size() / taps, nullptr, nonces, reply, sources,
                  bound);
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
      .def(py::init())
      .def("table", &CompactKey::table, py::arg("backend"))
      .def("wipe", [](CompactKey& key) { key.alpha.vault()->wipe(); });
  sealed_class<LayerKey>(module, "LayerKey")
      .def(py::init<size_t>(), py::arg("channels"))
      .def("request", &LayerKey::request, py::arg("job"), py::arg("generator"),
           py::arg("limb_bits"))
      .def("learn", &LayerKey::learn, py::arg("job"), py::arg("generator"), py::arg("logs"),
           exact("reply"), py::arg("bound"))
      .def("mask_limbs", &LayerKey::mask_limbs, py::arg("job"), py::arg("table"), py::arg("g"),
           py::arg("limb_bits"))
      .def("join_limbs", &LayerKey::join_limbs, py::arg("job"), py::arg("table"), py::arg("logs"),
           py::arg("image"), exact("reply"), py::arg("bound"))
      .def("matches", &LayerKey::matches, py::arg("job"), exact("bases"), exact("commitments"))
      .def("wipe", [](LayerKey& key) { key.r.vault()->wipe(); });
  sealed_class<Nonces>(module, "Nonces").def("wipe", [](Nonces& nonces) { nonces.s.clear(); });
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
