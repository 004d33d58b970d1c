#include "elgamal/logarithm.hpp"

#include <algorithm>
#include <bit>
#include <mutex>

#include "base/buffer.hpp"
#include "elgamal/random.hpp"

namespace pcmm {
namespace {

constexpr uint64_t kStepMask = (uint64_t{1} << (LogTable::kMaxBits + 1)) - 1;
constexpr size_t kPairsAtOnce = 8192;  // keys for this many pairs of points fit the cache

// points[i] = unit * (2i + 1) * G
void odd_multiples(const Job& job, const BaseTable& generator, uint64_t unit,
                   std::span<Affine> points) {
  const size_t count = points.size();
  const Job unreported = {job.threads, nullptr};
  for_each_tile(unreported, count, {1024, 4096}, [&](size_t begin, size_t size, Worker&) {
    std::vector<Scalar> scalars(size);
    for (size_t i = 0; i < size; ++i) scalars[i] = {unit * (2 * (begin + i) + 1)};
    generator.multiply(scalars, std::bit_width(2 * unit * count), &points[begin]);
  });
}

size_t bucket_count(unsigned bits) {
  if (bits < LogTable::kMinBits || bits > LogTable::kMaxBits) {
    throw std::invalid_argument("no table has that size");
  }
  return (size_t{1} << bits) / 4;
}

}  // namespace

LogTable::LogTable(const Job& job, const Backend& backend, const BaseTable& generator,
                   unsigned bits)
    : bits_(bits), buckets_(bucket_count(bits)) {
  const size_t steps = size_t{1} << bits;
  std::ranges::fill(buckets_.all(), Bucket{});
  // Each baby step is a centre plus or minus one of the first few.
  const size_t reach = size_t{1} << bits / 2;
  const SecretBuffer<Affine> offsets(reach);
  const SecretBuffer<Affine> centres(steps / reach / 2);
  odd_multiples(job, generator, 1, offsets.all());
  odd_multiples(job, generator, 2 * reach, centres.all());
  const size_t tile = kPairsAtOnce / reach;
  for_each_tile(job, centres.size(), {tile, tile}, [&](size_t begin, size_t size, Worker&) {
    const SecretBuffer<uint64_t> keys(2 * size * reach);
    backend.sum_keys(offsets.all(), {&centres[begin], size}, keys.data());
    for (size_t k = 0; k < keys.size(); ++k) {
      prefetch_ahead(keys.all(), k);
      const size_t centre = reach * (2 * (begin + k / 2 / reach) + 1);
      const size_t offset = k / 2 % reach;
      insert(keys[k], k % 2 == 0 ? centre + offset : centre - offset - 1);
    }
  });
}

void LogTable::prefetch_ahead(std::span<const uint64_t> keys, size_t position) const {
  constexpr size_t kDistance = 16;
  __builtin_prefetch(&buckets_[bucket_of(keys[std::min(position + kDistance, keys.size() - 1)])]);
}

void LogTable::insert(uint64_t key, uint64_t step) {
  const uint64_t entry = (key & ~kStepMask) | (step + 1);
  for (uint64_t bucket = key;; ++bucket) {
    for (uint64_t& place : buckets_[bucket_of(bucket)].entries) {
      uint64_t empty = 0;
      if (__atomic_load_n(&place, __ATOMIC_RELAXED) == 0 &&
          __atomic_compare_exchange_n(&place, &empty, entry, false, __ATOMIC_RELAXED,
                                      __ATOMIC_RELAXED)) {
        return;
      }
    }
  }
}

template <class Found>
void LogTable::probe_vartime(std::span<const uint64_t> keys, Found found) const {
  for (size_t position = 0; position < keys.size(); ++position) {
    prefetch_ahead(keys, position);
    const uint64_t key = keys[position];
    for (uint64_t bucket = key;; ++bucket) {
      const auto& entries = buckets_[bucket_of(bucket)].entries;
      for (const uint64_t entry : entries) {
        if ((entry ^ key) <= kStepMask && entry != 0) found(Hit{position, (entry & kStepMask) - 1});
      }
      if (std::end(entries)[-1] == 0) break;
    }
  }
}

// What the table says that each value may be. A hit does not show its sign, so it gives two.
struct LogSearch::Candidates {
  // A value has room for two hits. A chance hit comes once in 2^38 probes, so never three.
  static constexpr size_t kRoom = 4;

  explicit Candidates(size_t count) : guesses(kRoom * count), counts(count) {
    wipe(guesses.data(), guesses.size() * sizeof(int64_t));
  }

  // Layer k of `guesses` has the k-th guess at every value.
  void add(size_t index, int64_t guess) {
    if (counts[index] < kRoom) guesses[counts[index]++ * counts.size() + index] = guess;
  }

  size_t layers() const { return std::max<size_t>(*std::ranges::max_element(counts), 2); }

  SecretBuffer<int64_t> guesses;
  std::vector<uint8_t> counts;
};

LogSearch::LogSearch(const Job& job, const Backend& backend, const BaseTable& generator,
                     const LogTable& table, uint64_t bound)
    : job_(job),
      backend_(backend),
      generator_(generator),
      table_(table),
      bound_(bound),
      // With s in [-T, T), |u| < 2(bound + T), and each giant step covers 4T more on both sides.
      giants_(((bound >> table.bits()) + 1) / 2 + 1) {
  const uint64_t steps = uint64_t{1} << table.bits();
  scalar_bits_ = std::bit_width(4 * steps * giants_.size());
  odd_multiples(job, generator, 2 * steps, giants_.all());
}

void LogSearch::solve(std::span<int64_t> values, const Source& source) const {
  std::mutex mutex;
  uint64_t all_found = ~uint64_t{0};
  for_each_tile(job_, values.size(), {16, 1024}, [&](size_t begin, size_t size, Worker& worker) {
    const SecretBuffer<Affine> points(size);
    source(begin, points.all());
    const uint64_t found = solve_tile(points.all(), &values[begin], worker);
    const std::lock_guard lock(mutex);
    all_found &= found;
  });
  mark_public(&all_found, sizeof all_found);
  if (all_found == 0) throw NoLogarithm();
}

int64_t LogSearch::giant_step(size_t index) const {
  return static_cast<int64_t>((2 * index + 1) << (table_.bits() + 1));
}

uint64_t LogSearch::solve_tile(std::span<const Affine> points, int64_t* values,
                               Worker& worker) const {
  const SecretBuffer<int64_t> shifts(points.size());
  const SecretBuffer<Scalar> scalars(points.size());
  fill_random(std::as_writable_bytes(shifts.all()));
  for (size_t i = 0; i < points.size(); ++i) {
    shifts[i] >>= 63 - table_.bits();
    scalars[i] = small_scalar(2 * shifts[i] + 1);
  }
  const SecretBuffer<Affine> starts(points.size());
  generator_.multiply(scalars.all(), table_.bits() + 1, starts.data());
  backend_.add(starts.all(), points.data());
  backend_.add(starts.all(), points.data());

  Candidates candidates(points.size());
  walk(starts.all(), shifts.data(), candidates, worker);
  return confirm(points, candidates, values);
}

void LogSearch::walk(std::span<const Affine> starts, const int64_t* shifts, Candidates& candidates,
                     Worker& worker) const {
  const size_t most = std::min(ceil_div(kPairsAtOnce, starts.size()), giants_.size());
  const SecretBuffer<uint64_t> buffer(2 * starts.size() * most);
  for (size_t first = 0; first < giants_.size(); first += most) {
    const auto giants = giants_.all().subspan(first, std::min(most, giants_.size() - first));
    const auto keys = buffer.all().first(2 * starts.size() * giants.size());
    // An x is the same either way round, so the lanes run over whichever list is longer.
    const bool across_starts = starts.size() >= giants.size();
    const size_t across = std::max(starts.size(), giants.size());
    backend_.sum_keys(across_starts ? starts : giants, across_starts ? giants : starts,
                      keys.data());
    mark_public(keys.data(), keys.size_bytes());
    table_.probe_vartime(keys, [&](LogTable::Hit hit) {
      const size_t lane = hit.position / 2 % across;
      const size_t row = hit.position / 2 / across;
      const size_t index = across_starts ? lane : row;
      const int64_t giant = giant_step(first + (across_starts ? row : lane));
      const int64_t centre = giant * (2 * static_cast<int64_t>(hit.position % 2) - 1);
      const auto step = static_cast<int64_t>(hit.step);
      candidates.add(index, centre / 2 + step - shifts[index]);
      candidates.add(index, centre / 2 - step - 1 - shifts[index]);
    });
    worker.advance(0);
  }
}

uint64_t LogSearch::confirm(std::span<const Affine> points, const Candidates& candidates,
                            int64_t* values) const {
  const size_t layers = candidates.layers();
  const SecretBuffer<Scalar> scalars(layers * points.size());
  const SecretBuffer<Affine> products(scalars.size());
  mark_secret(candidates.guesses.data(), scalars.size() * sizeof(int64_t));
  std::transform(candidates.guesses.data(), candidates.guesses.data() + scalars.size(),
                 scalars.data(), small_scalar);
  generator_.multiply(scalars.all(), scalar_bits_, products.data());

  uint64_t all_found = ~uint64_t{0};
  for (size_t i = 0; i < points.size(); ++i) {
    uint64_t value = 0;
    uint64_t found = 0;
    for (size_t k = i; k < scalars.size(); k += points.size()) {
      const uint64_t guess = scalars[k][0];
      uint64_t wrong = ((bound_ - guess) | (bound_ + guess)) >> 63;
      for (size_t w = 0; w < 4; ++w) {
        wrong |= (products[k].x[w] ^ points[i].x[w]) | (products[k].y[w] ^ points[i].y[w]);
      }
      const uint64_t right = zero_mask(wrong);
      value |= guess & right;
      found |= right;
    }
    values[i] = static_cast<int64_t>(value);
    all_found &= found;
  }
  return all_found;
}

}  // namespace pcmm
