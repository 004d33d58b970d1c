#include "elgamal/baby_steps.hpp"

#include <algorithm>
#include <bit>
#include <stdexcept>
#include <vector>

#include "elgamal/random.hpp"

namespace pcmm {
namespace {

// In a bucket's first step, the spare bit says that it has overflowed.
constexpr uint32_t kOverflowed = uint32_t{1} << LogTable::kMaxBits;
constexpr uint32_t kStepMask = kOverflowed - 1;
constexpr uint32_t kHighTagMask = ~(kOverflowed | kStepMask);

uint32_t high_tag(uint64_t hash) { return static_cast<uint32_t>(hash >> 8) & kHighTagMask; }

size_t bucket_count(unsigned bits) {
  if (bits < LogTable::kMinBits || bits > LogTable::kMaxBits) {
    throw std::invalid_argument("no table has that size");
  }
  return (size_t{1} << bits) / 4;
}

}  // namespace

void odd_multiples(const Job& job, const BaseTable& base, uint64_t unit, std::span<Affine> points) {
  const Job unreported = {job.threads, nullptr};
  for_each_tile(unreported, points.size(), {1024, 2048}, [&](size_t begin, size_t size, Worker&) {
    std::vector<Scalar> scalars(size);
    for (size_t i = 0; i < size; ++i) scalars[i] = {unit * (2 * (begin + i) + 1)};
    base.multiply(scalars, std::bit_width(scalars.back()[0]), &points[begin]);
  });
}

template <class Visit>
void LogTable::for_each_key_vartime(std::span<uint64_t> keys, Visit visit) const {
  constexpr size_t kAhead = 32;
  const uint64_t offset = seed_[0];
  const uint64_t factor = seed_[1] | 1;
  size_t coming[kAhead];
  for (size_t i = 0; i < keys.size() + kAhead; ++i) {
    size_t& bucket = coming[i % kAhead];
    if (i >= kAhead) visit(i - kAhead, keys[i - kAhead] & tag_mask_, bucket);
    if (i >= keys.size()) continue;
    keys[i] = (keys[i] ^ offset) * factor;
    bucket = keys[i] >> (66 - bits_);
    mark_public(&bucket, sizeof bucket);
    __builtin_prefetch(&buckets_[bucket]);
  }
}

LogTable::LogTable(const Job& job, const Backend& backend, const BaseTable& base, unsigned bits,
                   unsigned tag_bits)
    : backend_(backend),
      bits_(bits),
      tag_mask_((uint64_t{1} << tag_bits) - 1),
      buckets_(bucket_count(bits)) {
  fill_random(std::as_writable_bytes(seed_.all()));
  prefer_huge_pages(std::as_writable_bytes(buckets_.all()));
  std::ranges::fill(buckets_.all(), Bucket{});
  const SecretBuffer<uint8_t> loads(buckets_.size());
  std::ranges::fill(loads.all(), 0);

  // Each baby step is a centre plus or minus one of the first few.
  const size_t reach = size_t{1} << bits / 2;
  std::vector<Scalar> first(reach);
  for (size_t i = 0; i < reach; ++i) first[i] = {i};
  const SecretBuffer<Affine> offsets(reach);
  base.multiply_plus_half(first, bits / 2, offsets.data());
  const SecretBuffer<Affine> centres(size_t{1} << (bits - bits / 2 - 1));
  odd_multiples(job, base, reach, centres.all());

  const size_t tile = 2 * kPairsAtOnce / reach;
  for_each_tile(job, centres.size(), {tile, tile}, [&](size_t begin, size_t size, Worker&) {
    const SecretBuffer<uint64_t> keys(2 * size * reach);
    backend.sum_keys(offsets.all(), {&centres[begin], size}, keys.data());
    for_each_key_vartime(keys.all(), [&](size_t k, uint64_t hash, size_t bucket) {
      const size_t centre = reach * (2 * (begin + (k / 2 >> bits / 2)) + 1);
      const size_t offset = k / 2 & (reach - 1);
      insert_vartime(hash, bucket, k % 2 == 0 ? centre + offset : centre - offset - 1,
                     loads.data());
    });
  });
  for (size_t i = 0; i < loads.size(); ++i) {
    if (loads[i] > kPlaces) buckets_[i].steps[0] |= kOverflowed;
  }
}

void LogTable::insert_vartime(uint64_t hash, size_t bucket, uint64_t step, uint8_t* loads) {
  for (;; bucket = (bucket + 1) & (buckets_.size() - 1)) {
    const size_t place = __atomic_fetch_add(&loads[bucket], 1, __ATOMIC_RELAXED);
    if (place >= kPlaces) continue;
    buckets_[bucket].tags[place] = static_cast<uint32_t>(hash);
    buckets_[bucket].steps[place] = high_tag(hash) | static_cast<uint32_t>(step);
    return;
  }
}

inline uint64_t LogTable::tally(const Bucket& bucket, uint64_t hash) {
  const auto fours = std::bit_cast<std::array<Four, 4>>(bucket);
  Four sum{};
  for (size_t half = 0; half < 2; ++half) {
    const Four steps = fours[2 + half];
    const Four difference =
        (fours[half] ^ static_cast<uint32_t>(hash)) | ((steps & kHighTagMask) ^ high_tag(hash));
    sum += Four(difference == 0) & ((steps & kStepMask) | uint32_t{kHit});
  }
  return sum[0] + sum[1] + sum[2] + sum[3];
}

void LogTable::look_up_vartime(std::span<uint64_t> keys) const {
  for_each_key_vartime(keys, [&](size_t position, uint64_t hash, size_t bucket) {
    uint64_t hits = tally(buckets_[bucket], hash);
    while ((buckets_[bucket].steps[0] & kOverflowed) != 0) {
      bucket = (bucket + 1) & (buckets_.size() - 1);
      hits += tally(buckets_[bucket], hash);
    }
    keys[position] = hits;
  });
}

}  // namespace pcmm
