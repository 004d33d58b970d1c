// What the bindings of ordinary and of compact ciphertexts share.
#pragma once

#include "bindings/bridge.hpp"
#include "bindings/vault.hpp"
#include "elgamal/logarithm.hpp"

namespace pcmm::bindings {

using Points = Array<uint64_t>;
using Integers = Array<int64_t>;
using Bytes = Array<uint8_t>;
using Base = Held<BaseTable>;
using Logs = Held<LogTable>;

inline constexpr py::ssize_t kPointWords = 8;

inline void check_bound(uint64_t bound) { require(bound <= kMaxBound, "the bound is over 2**40"); }

// A value past the bound would be cut short silently. Only whether there is one shows in the time.
inline const int64_t* within(const Integers& values, uint64_t bound) {
  check_bound(bound);
  uint64_t beyond = 0;
  for (const uint64_t value : view<uint64_t>(values)) beyond |= (bound - value) | (bound + value);
  require(beyond >> 63 == 0, "a value is beyond the bound");
  return values.data();
}

// A class whose objects cannot be pickled or copied.
template <class T>
py::class_<T> sealed_class(py::module_& module, const char* name) {
  return py::class_<T>(module, name, py::is_final()).def("__reduce__", [name](const T&) {
    throw py::type_error(std::string("a ") + name + " cannot be pickled or copied");
  });
}

// The table of a point that is no secret. Under H, ordinary ciphertexts would give H away.
inline std::shared_ptr<const BaseTable> public_table(const Call& call, const Base& table) {
  require(!table.vault(), "the table of a CompactKey is only for compact ciphertexts");
  call.require_curve(table.get()->curve());
  return table.get();
}

inline std::shared_ptr<const LogTable> logs_of(const Call& call, const Base& table,
                                               const Logs& logs) {
  require(logs.vault() == table.vault(), "the logarithms are to another base");
  call.require_curve(logs.get()->backend().curve());
  return logs.get();
}

}  // namespace pcmm::bindings
