// Handling secrets: wiping them, keeping the optimiser from branching on them, and marking them
// for the constant-time check.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(PCMM_SECRETS_VALGRIND)
#include <valgrind/memcheck.h>
#elif defined(PCMM_SECRETS_MSAN)
#include <sanitizer/msan_interface.h>
#endif

namespace pcmm {

// Zeroes memory in a way that the optimiser cannot drop as a dead store.
inline void wipe(void* data, size_t size) {
  std::memset(data, 0, size);
  __asm__ volatile("" : : "r"(data) : "memory");
}

// Zeroes the stack below the caller, where finished calls left their temporaries.
[[gnu::noinline]] inline void wipe_stack() {
  unsigned char frames[32 * 1024];
  wipe(frames, sizeof frames);
}

// In the constant-time check a secret is uninitialised memory, so the checker reports any branch
// or address that depends on it. In other builds these two do nothing.
inline void mark_secret([[maybe_unused]] const void* data, [[maybe_unused]] size_t size) {
#if defined(PCMM_SECRETS_VALGRIND)
  VALGRIND_MAKE_MEM_UNDEFINED(data, size);
#elif defined(PCMM_SECRETS_MSAN)
  __msan_poison(data, size);
#endif
}

inline void mark_public([[maybe_unused]] const void* data, [[maybe_unused]] size_t size) {
#if defined(PCMM_SECRETS_VALGRIND)
  VALGRIND_MAKE_MEM_DEFINED(data, size);
#elif defined(PCMM_SECRETS_MSAN)
  __msan_unpoison(data, size);
#endif
}

// MemorySanitizer does not follow a secret into a carry. This marks all of a value if any of it is.
inline void spread_secret([[maybe_unused]] const void* data, [[maybe_unused]] size_t size) {
#if defined(PCMM_SECRETS_MSAN)
  if (__msan_test_shadow(data, size) >= 0) __msan_poison(data, size);
#endif
}

// Hides a value's origin, so that arithmetic on a mask is not turned back into a branch.
inline uint64_t opaque(uint64_t value) {
#if defined(PCMM_SECRETS_MSAN)  // which reports any secret operand of inline assembly
  spread_secret(&value, sizeof value);
  const volatile uint64_t stored = value;
  return stored;
#else
  __asm__("" : "+r"(value));
  return value;
#endif
}

// All ones if `value` is zero, else zero.
inline uint64_t zero_mask(uint64_t value) {
  spread_secret(&value, sizeof value);
  return opaque(((value | (0 - value)) >> 63) - 1);
}

}  // namespace pcmm
