// The table of a discrete logarithm: from the x of (i + 1/2) times a base to i, for i below 2^bits.
//
// Building the table and looking in it read the buckets that the points choose. The choice goes
// through a hash with a secret seed, so that an address shows no bit of a multiple of a secret
// base. A lookup reads on while buckets have overflowed, but never branches on whether it has hit.
#pragma once

#include <cstdint>
#include <span>

#include "base/buffer.hpp"
#include "base/job.hpp"
#include "curve/backend.hpp"

namespace pcmm {

// It takes 16 bytes a step.
class LogTable {
 public:
  static constexpr unsigned kMinBits = 4;
  static constexpr unsigned kMaxBits = 23;
  static constexpr unsigned kTagBits = 40;
  static constexpr uint64_t kHit = uint64_t{1} << 27;
  static constexpr size_t kPairsAtOnce = 8192;  // keys for this many pairs of points fit the cache

  // Calls `insert_vartime`, so its addresses are as a lookup's.
  // A key hits by chance once in 2^(tag_bits - 2) lookups.
  LogTable(const Job& job, const Backend& backend, const BaseTable& base, unsigned bits,
           unsigned tag_bits = kTagBits);

  unsigned bits() const { return bits_; }
  const Backend& backend() const { return backend_; }

  // Replaces each key of this backend's `sum_keys` by the sum of kHit + i over the steps it
  // matches.
  void look_up_vartime(std::span<uint64_t> keys) const;

 private:
  static constexpr size_t kPlaces = 8;
  using Four [[gnu::vector_size(16)]] = uint32_t;

  // One cache line, half full on average. A full bucket overflows into the next.
  struct alignas(64) Bucket {
    uint32_t tags[kPlaces];   // the low 32 bits of each tag
    uint32_t steps[kPlaces];  // its other 8, then a spare bit, then i
  };

  // Calls `visit(position, hash, bucket)` for each key, with the buckets fetched ahead.
  template <class Visit>
  void for_each_key_vartime(std::span<uint64_t> keys, Visit visit) const;
  void insert_vartime(uint64_t hash, size_t bucket, uint64_t step, uint8_t* loads);
  static uint64_t tally(const Bucket& bucket, uint64_t hash);

  const Backend& backend_;
  unsigned bits_;
  uint64_t tag_mask_;
  SecretBuffer<uint64_t> seed_{2};
  SecretBuffer<Bucket> buckets_;
};

// points[i] = (2i + 1) * unit * base
void odd_multiples(const Job& job, const BaseTable& base, uint64_t unit, std::span<Affine> points);

}  // namespace pcmm
