// Bindings for points and ciphertexts.
#include "bindings/points.hpp"

#include <pybind11/stl.h>

#include <optional>

#include "base/buffer.hpp"
#include "curve/encoding.hpp"
#include "elgamal/elgamal.hpp"

namespace pcmm::bindings {
namespace {

constexpr py::ssize_t kScalarBytes = 32;

py::ssize_t point_bytes(const Call& call) {
  return static_cast<py::ssize_t>(encoded_size(call.backend.curve()));
}

Points copy_of(const Points& points) {
  return copy_to_array(reshaped(points, {}, {}), points.data());
}

// One integer for each ciphertext.
const int64_t* matching(const Integers& values, const Points& cipher) {
  require(reshaped(values, {}, {2, kPointWords}) == reshaped(cipher, {}, {}),
          "the integers and the ciphertexts differ in shape");
  return view<int64_t>(values).data();
}

class SecretScalar {
 public:
  explicit SecretScalar(const py::bytes& bytes) {
    const std::string_view digits = bytes;
    require(digits.size() == kScalarBytes, "a scalar has 32 bytes");
    buffer_[0] = from_big_endian(reinterpret_cast<const uint8_t*>(digits.data()));
  }

  const Scalar& operator*() const { return buffer_[0]; }

 private:
  SecretBuffer<Scalar> buffer_{1};
};

void bind_curve(py::module_& module) {
  py::register_exception<BadPoint>(module, "BadPointError", PyExc_ValueError);
  sealed_class<Base>(module, "BaseTable")
      .def(py::init([](const std::string& name, const std::optional<Points>& point) {
             const Backend& backend = backend_named(name);
             const auto base =
                 point ? view<Affine>(*point) : std::span(&backend.curve().generator, 1);
             require(base.size() == 1 && !is_infinite_vartime(base[0]),
                     "a table is of one finite point");
             return std::make_unique<Base>(nullptr, backend.base_table(base[0]));
           }),
           py::arg("backend"), exact("point") = py::none());
  module.def(
      "encode",
      [](const Call& call, const Points& points) {
        Bytes bytes(reshaped(points, {kPointWords}, {point_bytes(call)}));
        uint8_t* encoded = bytes.mutable_data();
        const std::span<const Affine> given = view<Affine>(points);
        call.run([&](const Job& job) { encode(job, call.backend, given, encoded); });
        return bytes;
      },
      py::arg("job"), exact("points"));
  module.def(
      "decode",
      [](const Call& call, const Bytes& data) {
        Points result(reshaped(data, {point_bytes(call)}, {kPointWords}));
        const std::span<Affine> points = edit<Affine>(result);
        call.run([&](const Job& job) { decode_vartime(job, call.backend, data.data(), points); });
        return result;
      },
      py::arg("job"), exact("data"));
  module.def(
      "sift",
      [](const Call& call, const py::bytes& data) {
        const std::string_view text = data;
        const std::span candidates(reinterpret_cast<const uint8_t*>(text.data()), text.size());
        std::vector<Affine> points;
        call.run([&](const Job& job) { points = sift_vartime(job, call.backend, candidates); });
        Points result(Shape{static_cast<py::ssize_t>(points.size()), kPointWords});
        std::ranges::copy(points, edit<Affine>(result).begin());
        return result;
      },
      py::arg("job"), py::arg("candidates"));
  module.def(
      "negate",
      [](const Call& call, const Points& points) {
        Points result = copy_of(points);
        for (Affine& point : edit<Affine>(result)) point = call.backend.curve().negated(point);
        return result;
      },
      py::arg("job"), exact("points"));
  module.def(
      "add",
      [](const Call& call, const Points& a, const Points& b) {
        require(reshaped(a, {}, {}) == reshaped(b, {}, {}), "the two arrays differ in shape");
        Points result = copy_of(a);
        const std::span<Affine> sums = edit<Affine>(result);
        const Affine* addends = view<Affine>(b).data();
        call.run([&](const Job& job) { add_points(job, call.backend, sums, addends); });
        return result;
      },
      py::arg("job"), exact("a"), exact("b"));
  module.def(
      "multiply",
      [](const Call& call, const Points& points, const py::bytes& scalar) {
        const SecretScalar factor(scalar);
        Points result = copy_of(points);
        const std::span<Affine> products = edit<Affine>(result);
        if (products.empty()) return result;
        call.run([&](const Job&) {
          call.backend.multiply(products, *factor);
          wipe_stack();
        });
        return result;
      },
      py::arg("job"), exact("points"), py::arg("scalar"));
  module.def(
      "multiply_base",
      [](const Call& call, const Base& base, const Bytes& scalars) {
        const auto table = public_table(call, base);
        Points result(reshaped(scalars, {kScalarBytes}, {kPointWords}));
        const std::span<Affine> products = edit<Affine>(result);
        const SecretBuffer<Scalar> factors(products.size());
        for (size_t i = 0; i < factors.size(); ++i) {
          factors[i] = from_big_endian(scalars.data() + kScalarBytes * i);
        }
        call.run([&](const Job&) {
          table->multiply(factors.all(), kFullScalar, products.data());
          wipe_stack();
        });
        return result;
      },
      py::arg("job"), py::arg("table"), exact("scalars"));
}

// Runs `change` on the ciphertexts of an array, and returns that array.
Points changed(const Call& call, Points result,
               const std::function<void(const Job&, std::span<Ciphertext>)>& change) {
  const std::span<Ciphertext> cipher = edit<Ciphertext>(result);
  call.run([&](const Job& job) { change(job, cipher); });
  return result;
}

void bind_elgamal(py::module_& module) {
  module.attr("MAX_BOUND") = kMaxBound;
  py::register_exception<NoLogarithm>(module, "NoLogarithmError", PyExc_ValueError);
  sealed_class<Logs>(module, "LogTable")
      .def(py::init([](const Call& call, const Base& base, unsigned bits) {
             const auto table = base.get();
             call.require_curve(table->curve());
             std::shared_ptr<const LogTable> logs;
             call.run([&](const Job& job) {
               logs = std::make_shared<LogTable>(job, call.backend, *table, bits);
             });
             return std::make_unique<Logs>(base.vault(), logs);
           }),
           py::arg("job"), py::arg("generator"), py::arg("bits"))
      .def_property_readonly("bits", [](const Logs& logs) { return logs.get()->bits(); });
  module.def(
      "encrypt",
      [](const Call& call, const Base& generator, const Base& key, const Integers& values,
         uint64_t bound) {
        const int64_t* plain = within(values, bound);
        Points result(reshaped(values, {}, {2, kPointWords}));
        return changed(call, std::move(result), [&](const Job& job, std::span<Ciphertext> cipher) {
          ElGamal{job, call.backend, *public_table(call, generator)}.encrypt(
              *public_table(call, key), plain, bound, cipher);
        });
      },
      py::arg("job"), py::arg("generator"), py::arg("key"), exact("values"), py::arg("bound"));
  module.def(
      "rerandomize",
      [](const Call& call, const Base& generator, const Base& key, const Points& old) {
        return changed(call, copy_of(old), [&](const Job& job, std::span<Ciphertext> cipher) {
          ElGamal{job, call.backend, *public_table(call, generator)}.rerandomize(
              *public_table(call, key), cipher);
        });
      },
      py::arg("job"), py::arg("generator"), py::arg("key"), exact("cipher"));
  module.def(
      "add_plain",
      [](const Call& call, const Base& generator, const Points& old, const Integers& values,
         uint64_t bound) {
        within(values, bound);
        const int64_t* plain = matching(values, old);
        return changed(call, copy_of(old), [&](const Job& job, std::span<Ciphertext> cipher) {
          ElGamal{job, call.backend, *public_table(call, generator)}.add_plain(cipher, plain,
                                                                               bound);
        });
      },
      py::arg("job"), py::arg("generator"), exact("cipher"), exact("values"), py::arg("bound"));
  module.def(
      "scale",
      [](const Call& call, const Points& old, const Integers& factors) {
        const int64_t* plain = matching(factors, old);
        return changed(call, copy_of(old), [&](const Job& job, std::span<Ciphertext> cipher) {
          scale_vartime(job, call.backend, cipher, plain);
        });
      },
      py::arg("job"), exact("cipher"), exact("factors"));
  module.def(
      "decrypt",
      [](const Call& call, const Base& generator, const Logs& logs, const py::bytes& secret,
         const Points& points, uint64_t bound) {
        check_bound(bound);
        const SecretScalar key(secret);
        const auto steps = logs_of(call, generator, logs);
        Integers result(reshaped(points, {2, kPointWords}, {}));
        int64_t* values = result.mutable_data();
        const std::span<const Ciphertext> cipher = view<Ciphertext>(points);
        call.run([&](const Job& job) {
          ElGamal{job, call.backend, *public_table(call, generator)}.decrypt(*key, *steps, cipher,
                                                                             bound, values);
        });
        return result;
      },
      py::arg("job"), py::arg("generator"), py::arg("logs"), py::arg("secret"), exact("cipher"),
      py::arg("bound"));
}

}  // namespace

void bind_points(py::module_& module) {
  bind_curve(module);
  bind_elgamal(module);
}

}  // namespace pcmm::bindings
