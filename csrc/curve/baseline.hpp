// All that the templates of field/ and curve/ use and that is not itself a template over a field.
//
// A vector backend includes this before it switches its instruction set on. The linker keeps one
// copy of an inline function for the whole library, and that copy must run on every CPU.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "base/buffer.hpp"
#include "binary/quadratic.hpp"
#include "curve/backend.hpp"
#include "field/inverse.hpp"
#include "scalar/split.hpp"

#define PCMM_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define PCMM_BEGIN_TARGET(features) \
  PCMM_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define PCMM_END_TARGET PCMM_PRAGMA(clang attribute pop)
#define PCMM_PMULL_FEATURES "aes"
#else
#define PCMM_BEGIN_TARGET(features) PCMM_PRAGMA(GCC push_options) PCMM_PRAGMA(GCC target(features))
#define PCMM_END_TARGET PCMM_PRAGMA(GCC pop_options)
#define PCMM_PMULL_FEATURES "+crypto"
#endif
