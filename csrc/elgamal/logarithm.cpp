#include "elgamal/logarithm.hpp"

#include <algorithm>
#include <bit>
#include <mutex>
#include <optional>

#include "elgamal/random.hpp"

namespace pcmm {
namespace {

// All that a value's lookups gave, added up. With one hit, it is `centre` ± (step + 1/2).
struct Hits {
  uint64_t tally;  // as LogTable gives it
  uint64_t centre;

  void add(uint64_t hits, uint64_t at) {
    tally += hits;
    centre += at & ~zero_mask(hits);
  }
};

class Search {
 public:
  // With s in [-T, T), |m + s + 1/2| < bound + T, and each giant step covers 2T more on both sides.
  Search(const Job& job, const BaseTable& base, const LogTable& table, uint64_t bound)
      : base_(base),
        table_(table),
        bound_(bound),
        steps_(uint64_t{1} << table.bits()),
        giants_(ceil_div(bound + steps_, 2 * steps_)) {
    odd_multiples(job, base, steps_, giants_.all());
  }

  // A mask of whether all were found. There is none if a chance hit has blurred a true one, which
  // depends on the shifts alone, so that another try will do.
  std::optional<uint64_t> attempt(const Starts& make_starts, size_t begin,
                                  std::span<int64_t> values, Worker& worker) const {
    const SecretBuffer<int64_t> random(values.size());
    fill_random(std::as_writable_bytes(random.all()));
    const SecretBuffer<Scalar> shifts(values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      shifts[i] = small_scalar(random[i] >> (63 - table_.bits()));
    }
    const SecretBuffer<Affine> starts(values.size());
    make_starts(begin, shifts.all(), starts.data());

    const SecretBuffer<Hits> hits(values.size());
    std::ranges::fill(hits.all(), Hits{});
    walk(starts.all(), hits.data(), worker);
    uint64_t several = 0;
    for (const Hits& own : hits.all()) several |= own.tally / (2 * LogTable::kHit);
    uint64_t clear = zero_mask(several);
    mark_public(&clear, sizeof clear);
    if (clear == 0) return std::nullopt;
    return confirm(starts.data(), shifts.data(), hits.data(), values);
  }

 private:
  void walk(std::span<const Affine> starts, Hits* hits, Worker& worker) const {
    const size_t most = std::min(ceil_div(LogTable::kPairsAtOnce, starts.size()), giants_.size());
    const SecretBuffer<uint64_t> buffer(2 * starts.size() * most);
    for (size_t first = 0; first < giants_.size(); first += most) {
      const auto giants = giants_.all().subspan(first, std::min(most, giants_.size() - first));
      const auto keys = buffer.all().first(2 * starts.size() * giants.size());
      // An x is the same either way round, so the lanes run over whichever list is longer.
      const bool across_starts = starts.size() >= giants.size();
      table_.backend().sum_keys(across_starts ? starts : giants, across_starts ? giants : starts,
                                keys.data());
      table_.look_up_vartime(keys);
      for (size_t j = 0; j < giants.size(); ++j) {
        const uint64_t giant = (2 * (first + j) + 1) * steps_;
        for (size_t i = 0; i < starts.size(); ++i) {
          const size_t pair = across_starts ? j * starts.size() + i : i * giants.size() + j;
          hits[i].add(keys[2 * pair], 0 - giant);
          hits[i].add(keys[2 * pair + 1], giant);
        }
      }
      worker.advance(0);
    }
  }

  // A hit does not show its sign, so both are tried against the whole point.
  uint64_t confirm(const Affine* starts, const Scalar* shifts, const Hits* hits,
                   std::span<int64_t> values) const {
    const SecretBuffer<Scalar> guesses(2 * values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      const uint64_t step = hits[i].tally % LogTable::kHit;
      guesses[2 * i] = small_scalar(static_cast<int64_t>(hits[i].centre + step));
      guesses[2 * i + 1] = small_scalar(static_cast<int64_t>(hits[i].centre - step - 1));
    }
    const SecretBuffer<Affine> products(guesses.size());
    base_.multiply_plus_half(guesses.all(), std::bit_width(2 * steps_ * giants_.size() - 1),
                             products.data());
    uint64_t all_found = ~uint64_t{0};
    for (size_t i = 0; i < values.size(); ++i) {
      uint64_t value = 0;
      uint64_t found = 0;
      for (size_t k = 2 * i; k < 2 * i + 2; ++k) {
        const uint64_t guess = guesses[k][0] - shifts[i][0];
        uint64_t wrong = ((bound_ - guess) | (bound_ + guess)) >> 63;
        for (size_t w = 0; w < 4; ++w) {
          wrong |= (products[k].x[w] ^ starts[i].x[w]) | (products[k].y[w] ^ starts[i].y[w]);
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

  const BaseTable& base_;
  const LogTable& table_;
  uint64_t bound_;
  uint64_t steps_;
  SecretBuffer<Affine> giants_;  // the odd multiples of T
};

}  // namespace

void find_logarithms(const Job& job, const BaseTable& base, const LogTable& table, uint64_t bound,
                     const Starts& starts, std::span<int64_t> values) {
  const Search search(job, base, table, bound);
  std::mutex mutex;
  uint64_t all_found = ~uint64_t{0};
  for_each_tile(job, values.size(), {16, 1024}, [&](size_t begin, size_t size, Worker& worker) {
    std::optional<uint64_t> found;
    while (!found) found = search.attempt(starts, begin, values.subspan(begin, size), worker);
    const std::lock_guard lock(mutex);
    all_found &= *found;
  });
  mark_public(&all_found, sizeof all_found);
  if (all_found == 0) throw NoLogarithm();
}

}  // namespace pcmm
