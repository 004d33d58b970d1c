// What all bindings share: viewing arrays, choosing a backend, and running without the GIL.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "base/job.hpp"
#include "curve/backend.hpp"

namespace pcmm::bindings {

namespace py = pybind11;

template <class T>
using Array = py::array_t<T, py::array::c_style>;
using Shape = std::vector<py::ssize_t>;

// An argument that must arrive as it is, and is never converted or copied.
inline py::arg exact(const char* name) { return py::arg(name).noconvert(); }

inline void require(bool condition, const char* fault) {
  if (!condition) throw py::value_error(fault);
}

// The array as a list of Items, each of which is several of its elements.
template <class Item, class T>
std::span<const Item> view(const Array<T>& array) {
  const auto bytes = static_cast<size_t>(array.nbytes());
  require(bytes % sizeof(Item) == 0, "an array does not hold a whole number of items");
  require(bytes == 0 || reinterpret_cast<uintptr_t>(array.data()) % alignof(Item) == 0,
          "an array is not aligned");
  return {reinterpret_cast<const Item*>(array.data()), bytes / sizeof(Item)};
}

template <class Item, class T>
std::span<Item> edit(Array<T>& array) {
  return {reinterpret_cast<Item*>(array.mutable_data()), view<Item>(array).size()};
}

// A new array of these values. pybind11's own copy gives a null array when memory runs out.
template <class T>
Array<T> copy_to_array(const Shape& shape, const T* values) {
  Array<T> array(shape);
  std::copy_n(values, array.size(), array.mutable_data());
  return array;
}

// The array's shape with the trailing dimensions `old_tail` replaced by `new_tail`.
Shape reshaped(const py::array& array, const Shape& old_tail, const Shape& new_tail);

const Curve& curve_named(const std::string& name);
const Backend& backend_named(const std::string& name);

// Python's Job.
struct Call {
  const Backend& backend;
  size_t threads;
  py::object progress;

  // A point does not show its curve, but a table or a key does.
  void require_curve(const Curve& curve) const {
    require(&curve == &backend.curve(), "a table or a key is of another curve than the job");
  }

  // Runs `work` with the GIL released, under a job that reports progress and notices Ctrl-C.
  void run(const std::function<void(const Job&)>& work) const;
};

// What a job or a planner calls now and then, with the GIL released, to run Python's signal
// handlers. It is empty off the main thread, where there are none. Needs the GIL.
std::function<void()> signal_check();

void bind_jobs(py::module_& module);
void bind_points(py::module_& module);
void bind_compact(py::module_& module);
void bind_programs(py::module_& module);

}  // namespace pcmm::bindings
