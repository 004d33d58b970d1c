// Aligned, uninitialised arrays of trivial types.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <new>
#include <span>

#include "base/secret.hpp"

namespace pcmm {

template <class T>
class Buffer {
 public:
  explicit Buffer(size_t size) : size_(size), data_(allocate(size)) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { ::operator delete(static_cast<void*>(data_), kCacheLine); }

  size_t size() const { return size_; }
  T* data() const { return data_; }
  T& operator[](size_t index) const { return data_[index]; }
  std::span<T> all() const { return {data_, size_}; }

 private:
  static constexpr std::align_val_t kCacheLine{64};
  // NOLINTNEXTLINE(bugprone-sizeof-expression): an item may be a pointer
  static constexpr size_t kItemBytes = sizeof(T);

  static T* allocate(size_t size) {
    if (size > PTRDIFF_MAX / kItemBytes) throw std::bad_alloc();
    return static_cast<T*>(::operator new(size * kItemBytes, kCacheLine));
  }

  size_t size_;
  T* data_;
};

// A buffer that is wiped when it goes, by an exception too.
template <class T>
class SecretBuffer : public Buffer<T> {
 public:
  using Buffer<T>::Buffer;
  ~SecretBuffer() { wipe(this->data(), this->size() * sizeof(T)); }
};

// For fresh memory that will be read at random, where most reads would otherwise miss the TLB. It
// is only advice, which the system may not take.
inline void prefer_huge_pages([[maybe_unused]] std::span<std::byte> memory) {
#if defined(MADV_HUGEPAGE)
  constexpr size_t kHugePage = size_t{2} << 20;
  const size_t skipped = (0 - reinterpret_cast<uintptr_t>(memory.data())) % kHugePage;
  if (memory.size() < skipped + kHugePage) return;
  madvise(&memory[skipped], (memory.size() - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

template <class T>
void prefetch(const T& object) {
  const auto* bytes = reinterpret_cast<const char*>(&object);
  for (size_t offset = 0; offset < sizeof(T); offset += 64) __builtin_prefetch(bytes + offset);
  if constexpr ((sizeof(T) - 1) % 64 >= alignof(T)) __builtin_prefetch(bytes + sizeof(T) - 1);
}

// The item `count` places on, which need not exist.
template <class T>
void prefetch_past(const T* item, size_t count) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(item) + count * sizeof(T);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a pointer may not pass its array's end
  __builtin_prefetch(reinterpret_cast<void*>(address));
}

constexpr size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }

}  // namespace pcmm
