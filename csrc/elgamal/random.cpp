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

// GLS254's order is just above 2^253, so 253 bits are a scalar. P-256's is just below 2^256, so a
// draw in 2^32 is thrown away, which says nothing of the one that is kept.
void fill_random_scalars(const Order& order, std::span<Scalar> scalars) {
  const bool just_above = std::has_single_bit(order.q[3]) && order.q[2] == 0;
  const uint64_t top_mask = just_above ? order.q[3] - 1 : ~uint64_t{0};
  fill_random(std::as_writable_bytes(scalars));
  for (Scalar& scalar : scalars) {
    for (;;) {
      scalar[3] &= top_mask;
      bool in_range = is_less(scalar, order.q);
      mark_public(&in_range, sizeof in_range);
      if (in_range) break;
      fill_random(std::as_writable_bytes(std::span(scalar)));
    }
  }
}

}  // namespace pcmm
