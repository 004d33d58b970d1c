// Bindings for compiling, inspecting and running programs.
#include <pybind11/stl.h>

#include <chrono>

#include "bindings/bridge.hpp"
#include "exec/execute.hpp"
#include "plan/columnwise.hpp"
#include "plan/compile.hpp"
#include "plan/schedule.hpp"

namespace pcmm::bindings {
namespace {

using Integers = Array<int64_t>;
using Unsigned = Array<uint64_t>;

std::pair<Program, std::string_view> compile_matrix(Matrix&& matrix, const std::string& method) {
  using Clock = std::chrono::steady_clock;
  if (const auto check_signals = signal_check()) {
    matrix.on_read = [check_signals, last = Clock::now()]() mutable {
      if (Clock::now() - last < std::chrono::milliseconds(100)) return;
      check_signals();
      last = Clock::now();
    };
  }
  const py::gil_scoped_release released;
  Compiled compiled = compile(matrix, method);
  return {std::move(compiled.program), compiled.method};
}

template <class Weight>
auto from_dense(const Array<Weight>& weights, const std::string& method) {
  require(weights.ndim() == 2, "the weights must be a matrix");
  return compile_matrix(
      DenseMatrix<Weight>(weights.shape(0), weights.shape(1), view<Weight>(weights).data()),
      method);
}

auto from_sparse(size_t rows, const Integers& starts, const Integers& indices,
                 const Integers& values, const std::string& method) {
  return compile_matrix(
      SparseMatrix(rows, view<int64_t>(starts), view<int64_t>(indices), view<int64_t>(values)),
      method);
}

Program from_steps(size_t inputs, const Integers& steps, const Integers& outputs) {
  Graph graph;
  std::vector<Value> values(inputs);
  for (size_t column = 0; column < inputs; ++column) values[column] = graph.input(column);
  const auto value = [&](int64_t number) {
    require(number >= 0 && number < std::ssize(values), "a step reads a value not yet made");
    return values[number];
  };
  for (const auto& [a, b, subtract] : view<std::array<int64_t, 3>>(steps)) {
    values.push_back(graph.add(value(a), value(b).negated_if(subtract != 0)));
  }
  const std::span<const int64_t> rows = view<int64_t>(outputs);
  for (size_t row = 0; row < rows.size(); ++row) graph.output(row, value(rows[row]));
  Schedule schedule;
  schedule.append(graph);
  return std::move(schedule).finish(rows.size(), inputs);
}

Program from_arrays(size_t rows, size_t columns, const Array<uint32_t>& levels,
                    const Unsigned& words) {
  const std::span<const LevelSize> sizes = view<LevelSize>(levels);
  const std::span<const Step> steps = view<Step>(words);
  const py::gil_scoped_release released;
  return {rows, columns, {sizes.begin(), sizes.end()}, {steps.begin(), steps.end()}};
}

py::tuple arrays(const py::object& self) {
  const auto& program = self.cast<const Program&>();
  const Array<uint32_t> levels(Shape{std::ssize(program.sizes()), 4},
                               reinterpret_cast<const uint32_t*>(program.sizes().data()), self);
  const Unsigned words(Shape{std::ssize(program.words())},
                       reinterpret_cast<const uint64_t*>(program.words().data()), self);
  levels.attr("setflags")(false);
  words.attr("setflags")(false);
  return py::make_tuple(levels, words);
}

// One row for each word.
template <class Fields>
Integers table_of(std::span<const Step> words, Fields fields) {
  using Row = decltype(fields(Step{}));
  Integers table(Shape{std::ssize(words), std::tuple_size_v<Row>});
  std::ranges::transform(words, edit<Row>(table).begin(), fields);
  return table;
}

py::tuple level(const Program& program, size_t index) {
  if (index >= program.depth()) throw py::index_error("the program has no such level");
  const auto [loads, steps, stores] = program.level(index);
  const auto load = [](Step word) {
    return std::array<uint64_t, 2>{Transfer{word}.slot(), Transfer{word}.index()};
  };
  const auto step = [](Step word) {
    return std::array<uint64_t, 4>{word.sum(), word.a(), word.b(), word.subtracts()};
  };
  const auto store = [](Step word) {
    const Transfer transfer{word};
    return std::array<uint64_t, 3>{transfer.slot(), transfer.index(), transfer.negates()};
  };
  return py::make_tuple(table_of(loads, load), table_of(steps, step), table_of(stores, store));
}

Unsigned run_modulo(const Program& program, const Unsigned& column, uint64_t modulus) {
  const std::vector<uint64_t> result = execute_modulo(program, view<uint64_t>(column), modulus);
  return copy_to_array({std::ssize(result)}, result.data());
}

void run(const Program& program, const Call& call, const Unsigned& source,
         const Integers& source_rows, const Integers& source_columns, Unsigned& target,
         const Integers& target_rows, const Integers& target_columns) {
  const PointMatrix<const Affine> from = {view<Affine>(source), view<int64_t>(source_rows),
                                          view<int64_t>(source_columns)};
  const PointMatrix<Affine> to = {edit<Affine>(target), view<int64_t>(target_rows),
                                  view<int64_t>(target_columns)};
  call.run([&](const Job& job) { execute_vartime(job, call.backend, program, from, to); });
  const size_t total = std::max<size_t>(program.words().size() * from.columns.size(), 1);
  if (!call.progress.is_none()) call.progress(total, total);
}

std::vector<size_t> cussen_lengths(const Integers& values) {
  const std::span<const uint64_t> column = view<uint64_t>(values);
  std::vector<size_t> lengths;
  for (const auto& round : compress({column.begin(), column.end()}))
    lengths.push_back(round.size());
  return lengths;
}

}  // namespace

void bind_programs(py::module_& module) {
  module.def("cussen_lengths", cussen_lengths, exact("values"));
  py::class_<Program> program(module, "Program", py::is_final());
  program.attr("VERSION") = Program::kVersion;
  program.def_static("from_dense", from_dense<int8_t>, exact("weights"), py::arg("method"))
      .def_static("from_dense", from_dense<int16_t>, exact("weights"), py::arg("method"))
      .def_static("from_dense", from_dense<int32_t>, exact("weights"), py::arg("method"))
      .def_static("from_dense", from_dense<int64_t>, exact("weights"), py::arg("method"))
      .def_static("from_sparse", from_sparse, py::arg("rows"), exact("starts"), exact("indices"),
                  exact("values"), py::arg("method"))
      .def_static("from_steps", from_steps, py::arg("inputs"), exact("steps"), exact("outputs"))
      .def_static("from_arrays", from_arrays, py::arg("rows"), py::arg("columns"), exact("levels"),
                  exact("words"))
      .def("arrays", arrays)
      .def_property_readonly(
          "shape", [](const Program& self) { return std::pair(self.rows(), self.columns()); })
      .def_property_readonly("additions", &Program::additions)
      .def_property_readonly("slots", &Program::slots)
      .def_property_readonly("depth", &Program::depth)
      .def("level", level, py::arg("index"))
      .def("run_modulo", run_modulo, exact("column"), py::arg("modulus"))
      .def("run", run, py::arg("job"), exact("source"), exact("source_rows"),
           exact("source_columns"), exact("target"), exact("target_rows"), exact("target_columns"));
}

}  // namespace pcmm::bindings
