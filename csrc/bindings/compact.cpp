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

  std::shared_ptr<const ScalarMatrix> learnt() const {
    r.get();
    require(!d.empty(), "the layer key is not set up yet");
    return d.get();
  }

  Held<Scalars> r;
  Held<SetUp> set_up{r.vault(), nullptr};
  Held<ScalarMatrix> d{r.vault(), nullptr};
};

struct Nonces {
  Nonces(const LayerKey& key, const Base& table, std::shared_ptr<const ScalarMatrix> nonces)
      : s(key.r.vault(), std::move(nonces)), base(table.vault()) {}

  Held<ScalarMatrix> s;
  std::shared_ptr<Vault> base;
};

py::tuple mask(const Call& call, const Base& base, const LayerKey& key, const Integers& values,
               uint64_t bound) {
  require(base.vault() != nullptr, "compact ciphertexts need the table of a CompactKey");
  const auto table = base.get();
  const auto r = key.r.get();
  require_shape(values, {kAny, extent(r->size()), kAny},
                "the values are not of shape (samples, channels, positions)");
  const int64_t* plain = within(values, bound);
  const auto s = std::make_shared<ScalarMatrix>(values.shape(0), values.shape(2));
  Points result(reshaped(values, {}, {kPointWords}));
  Affine* points = edit<Affine>(result).data();
  call.run([&](const Job& job) {
    Compact{job, call.backend, *table}.mask(r->all(), *s, plain, points);
  });
  return py::make_tuple(result, std::make_unique<Nonces>(key, base, s));
}

Integers unmask(const Call& call, const Base& base, const Logs& logs, const LayerKey& key,
                Nonces& nonces, const Points& reply, const Integers& sources, uint64_t bound) {
  const auto table = base.get();
  const auto steps = logs_of(base, logs);
  const auto d = key.learnt();
  const auto s = nonces.s.get();
  require(nonces.s.vault() == key.r.vault() && nonces.base == base.vault(),
          "the nonces were drawn for another key");
  check_bound(bound);
  require_shape(sources, {kAny, extent(d->columns)}, "the sources are not of shape (places, taps)");
  require_shape(reply, {extent(s->rows), extent(d->rows), sources.shape(0), kPointWords},
                "the reply is not of shape (samples, outputs, places, 8)");
  // A copy, which no other thread can change once it is checked.
  const std::span<const int64_t> given = view<int64_t>(sources);
  const std::vector<int64_t> positions(given.begin(), given.end());
  for (const int64_t position : positions) {
    require(position >= Sources::kPadding && position < extent(s->columns),
            "a source is neither a position nor -1");
  }
  const Sources layout = {static_cast<size_t>(sources.shape(0)), positions.data()};
  const Affine* points = view<Affine>(reply).data();
  Integers result(reshaped(reply, {kPointWords}, {}));
  int64_t* values = result.mutable_data();
  nonces.s.clear();
  call.run([&](const Job& job) {
    Compact{job, call.backend, *table}.unmask(*steps, *d, *s, layout, points, bound, values);
  });
  return result;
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
      .def("matches", &LayerKey::matches, py::arg("job"), exact("bases"), exact("commitments"))
      .def("wipe", [](LayerKey& key) { key.r.vault()->wipe(); });
  sealed_class<Nonces>(module, "Nonces").def("wipe", [](Nonces& nonces) { nonces.s.clear(); });
  module.def("mask", mask, py::arg("job"), py::arg("table"), py::arg("layer_key"), exact("values"),
             py::arg("bound"));
  module.def("unmask", unmask, py::arg("job"), py::arg("table"), py::arg("logs"),
             py::arg("layer_key"), py::arg("nonces"), exact("reply"), exact("sources"),
             py::arg("bound"));
}

}  // namespace pcmm::bindings
