#include "elgamal/random.hpp"

#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "base/secret.hpp"

namespace pcmm {

void fill_random(std::span<std::byte> bytes) {
  constexpr size_t kMostPerCall = 256;
  for (size_t done = 0; done < bytes.size(); done += kMostPerCall) {
    if (getentropy(&bytes[done], std::min(kMostPerCall, bytes.size() - done)) != 0) {
      throw std::system_error(errno, std::generic_category(), "the system gave no randomness");
    }
  }
  mark_secret(bytes.data(), bytes.size());
}

void fill_random_scalars(std::span<Scalar> scalars) {
  fill_random(std::as_writable_bytes(scalars));
  for (Scalar& scalar : scalars) {
    // A draw in 2^32 is thrown away, which says nothing of the one that is kept.
    for (;;) {
      bool in_range = is_less(scalar, kOrder);
      mark_public(&in_range, sizeof in_range);
      if (in_range) break;
      fill_random(std::as_writable_bytes(std::span(scalar)));
    }
  }
}

}  // namespace pcmm
