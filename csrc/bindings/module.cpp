// The module pcmm_torch._native. Its stub, pcmm_torch/_native.pyi, documents every name.
#include <pybind11/stl.h>

#include "bindings/bridge.hpp"

namespace pcmm::bindings {
namespace {

const std::vector<const Backend*>& backends() {
  static const std::vector<const Backend*> found = [] {
    std::vector<const Backend*> all;
    for (const Curve* curve : kCurves) {
      std::ranges::copy(available_backends(*curve), std::back_inserter(all));
    }
    return all;
  }();
  return found;
}

bool on_main_thread() {
  const py::object main_thread = py::module_::import("threading").attr("main_thread")();
  return main_thread.attr("ident").cast<unsigned long>() == PyThread_get_thread_ident();
}

}  // namespace

const Curve& curve_named(const std::string& name) {
  for (const Curve* curve : kCurves) {
    if (curve->name == name) return *curve;
  }
  throw py::value_error("there is no such curve");
}

const Backend& backend_named(const std::string& name) {
  for (const Backend* backend : backends()) {
    if (backend->name() == name) return *backend;
  }
  throw py::value_error("no such backend runs here");
}

Shape reshaped(const py::array& array, const Shape& old_tail, const Shape& new_tail) {
  Shape shape(array.shape(), array.shape() + array.ndim());
  require(shape.size() >= old_tail.size() &&
              std::equal(old_tail.rbegin(), old_tail.rend(), shape.rbegin()),
          "an array has the wrong trailing dimensions");
  shape.resize(shape.size() - old_tail.size());
  shape.insert(shape.end(), new_tail.begin(), new_tail.end());
  return shape;
}

std::function<void()> signal_check() {
  if (!on_main_thread()) return nullptr;
  return [] {
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  };
}

void Call::run(const std::function<void(const Job&)>& work) const {
  const std::function<void()> check_signals = signal_check();
  const Job job = {threads, [&](uint64_t done, uint64_t total) {
                     if (check_signals) check_signals();
                     if (progress.is_none()) return;
                     const py::gil_scoped_acquire gil;
                     progress(done, total);
                   }};
  const py::gil_scoped_release released;
  work(job);
}

void bind_jobs(py::module_& module) {
  module.def(
      "backends",
      [](const std::string& name) {
        const Curve& curve = curve_named(name);
        py::list names;
        for (const Backend* backend : backends()) {
          if (&backend->curve() == &curve) names.append(backend->name());
        }
        return names;
      },
      py::arg("curve") = kP256.name);
  module.def(
      "time_multiplication",
      [](const std::string& backend) {
        constexpr size_t kRounds = 40000;
        return seconds_per_multiplication(backend_named(backend), kRounds);
      },
      py::arg("backend"));
  py::class_<Call>(module, "Job", py::is_final())
      .def(py::init([](const std::string& backend, size_t threads, py::object progress) {
             require(threads > 0, "a job needs at least one thread");
             return Call{backend_named(backend), threads, std::move(progress)};
           }),
           py::arg("backend"), py::arg("threads"), py::arg("progress") = py::none());
}

}  // namespace pcmm::bindings

PYBIND11_MODULE(_native, module) {
  pcmm::bindings::bind_jobs(module);
  pcmm::bindings::bind_points(module);
  pcmm::bindings::bind_compact(module);
  pcmm::bindings::bind_programs(module);
}
