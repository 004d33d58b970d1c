// Runs the native tests. PCMM_EXPECT names the backends that an emulated CPU must offer.
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <cstdlib>
#include <iostream>
#include <set>
#include <string>

#include "curve/backend.hpp"

int main(int count, char** arguments) {
  std::set<std::string_view> names;
  for (const pcmm::Curve* curve : pcmm::kCurves) {
    for (const auto* backend : pcmm::available_backends(*curve)) names.insert(backend->name());
  }
  std::string listed;
  for (const std::string_view name : names) listed.append(listed.empty() ? "" : ",").append(name);
  std::cout << "backends: " << listed << "\n";
  if (const char* expected = std::getenv("PCMM_EXPECT");
      expected != nullptr && listed != expected) {
    std::cout << "expected: " << expected << "\n";
    return 1;
  }
  return doctest::Context(count, arguments).run();
}
