// Columns are cut into tiles, and the whole program runs on each. Threads take a tile each while
// there are enough, and share the levels of those that are left.
#include "exec/execute.hpp"

#include <algorithm>
#include <atomic>
#include <stdexcept>
#include <utility>

#include "base/buffer.hpp"

namespace pcmm {
namespace {

constexpr size_t kMostLivePoints = 1U << 16;     // a tile is not widened past this
constexpr size_t kLeastWorkPerThread = 4096;     // additions that pay for starting a thread
constexpr size_t kLeastSharePerLevel = 256;      // additions that pay for one more inversion
constexpr size_t kMostWorkBetweenPolls = 65536;  // additions
constexpr size_t kPointsPerTransfer = 512;

struct Tile {
  size_t first;  // column
  size_t width;
};

template <class Point>
void check_offsets(const PointMatrix<Point>& matrix, size_t rows, size_t columns) {
  if (matrix.rows.size() != rows || matrix.columns.size() != columns) {
    throw std::invalid_argument("a matrix of points does not have the program's shape");
  }
  if (rows == 0 || columns == 0) return;
  const auto [first_row, last_row] = std::ranges::minmax(matrix.rows);
  const auto [first_column, last_column] = std::ranges::minmax(matrix.columns);
  if (Int128{first_row} + first_column < 0 ||
      Int128{last_row} + last_column >= std::ssize(matrix.points)) {
    throw std::invalid_argument("an offset lies outside its array of points");
  }
}

class Execution {
 public:
  Execution(const Job& job, const Backend& backend, const Program& program,
            const PointMatrix<const Affine>& source, const PointMatrix<Affine>& target)
      : job_(job),
        backend_(backend),
        program_(program),
        source_(source),
        target_(target),
        level_width_(ceil_div(program.words().size(), program.depth())) {}

  void run() const {
    const size_t total = program_.words().size() * source_.columns.size();
    const size_t threads = std::clamp<size_t>(total / kLeastWorkPerThread, 1, job_.threads);
    const std::vector<Tile> tiles = cut_tiles(threads);

    // Tiles that would leave threads idle are shared, if their levels can feed more threads. A
    // narrow one is too little for a thread's turn, so it is always among those.
    const size_t wide = tiles.size() - (tiles.back().width < backend_.lanes() ? 1 : 0);
    const size_t left_over = wide % threads;
    const size_t team = std::min(threads, level_width_ * tiles.back().width / kLeastSharePerLevel);
    const size_t alone = team > std::max<size_t>(left_over, 1) ? wide - left_over : tiles.size();
    std::unique_ptr<Slots> shared;
    std::atomic<size_t> next = 0;

    const size_t workers = alone == 0 ? team : std::min(threads, alone);
    run_workers(job_, workers, total, [&](Worker& worker) {
      std::unique_ptr<Slots> own;
      size_t width = 0;
      for (size_t index = next++; index < alone; index = next++) {
        if (std::exchange(width, tiles[index].width) != tiles[index].width)
          make_slots(own, width, 1);
        run_tile(tiles[index], own, worker, 1);
      }
      own.reset();
      for (const Tile& tile : std::span(tiles).subspan(alone)) {
        worker.share([&](size_t part) {
          if (part == 0) make_slots(shared, tile.width, workers);
        });
        run_tile(tile, shared, worker, workers);
      }
    });
  }

 private:
  // A tile is one vector wide, or more where levels are too thin to share an inversion well.
  std::vector<Tile> cut_tiles(size_t threads) const {
    const size_t columns = source_.columns.size();
    const size_t unit = backend_.lanes();
    const size_t wanted =
        std::min(backend_.batch() / level_width_, kMostLivePoints / program_.slots());
    const size_t units = columns / unit;
    const size_t rounds = ceil_div(units, std::max<size_t>(wanted / unit, 1) * threads);

    std::vector<Tile> tiles;
    size_t first = 0;
    for (size_t left = std::min(rounds * threads, units); left > 0; --left) {
      tiles.push_back({first, ceil_div(units - first / unit, left) * unit});
      first += tiles.back().width;
    }
    // Columns short of a vector are one more tile, whose lanes run across steps.
    if (first < columns) tiles.push_back({first, columns - first});
    return tiles;
  }

  void make_slots(std::unique_ptr<Slots>& slots, size_t width, size_t team) const {
    slots.reset();
    slots = backend_.slots(program_.slots(), width, team);
  }

  // With a team of more than one, every worker of the job calls this. One that lags behind may find
  // that `slots` has moved on to another tile, so it is used only within a part.
  void run_tile(const Tile& tile, const std::unique_ptr<Slots>& slots, Worker& worker,
                size_t team) const {
    size_t rank = 0;
    const auto run_phase = [&](std::span<const Step> words, size_t most, const auto& action) {
      const auto run_part = [&](size_t part) {
        rank = part;
        const size_t end = words.size() * (part + 1) / team;
        for (size_t begin = words.size() * part / team; begin < end; begin += most) {
          const auto some = words.subspan(begin, std::min(most, end - begin));
          action(some);
          worker.advance(some.size() * tile.width);
        }
      };
      if (team == 1) {
        run_part(0);
      } else if (!words.empty()) {
        worker.share(std::ref(run_part));
      }
    };
    const size_t transfers = ceil_div(kPointsPerTransfer, tile.width);
    std::vector<uint32_t> listed(transfers);
    const Buffer<Affine> points(transfers * tile.width);
    const auto slots_of = [&](std::span<const Step> words) {
      std::ranges::transform(words, listed.begin(),
                             [](Step word) { return Transfer{word}.slot(); });
      return std::span(listed).first(words.size());
    };
    for (size_t index = 0; index < program_.depth(); ++index) {
      const Level level = program_.level(index);
      run_phase(level.loads, transfers, [&](std::span<const Step> loads) {
        fetch(tile, loads, points.data());
        slots->write(slots_of(loads), points.data());
      });
      run_phase(level.steps, ceil_div(kMostWorkBetweenPolls, tile.width),
                [&](std::span<const Step> steps) { slots->add_vartime(steps, rank); });
      run_phase(level.stores, transfers, [&](std::span<const Step> stores) {
        slots->read(slots_of(stores), points.data());
        deliver(tile, stores, points.data());
      });
    }
  }

  void fetch(const Tile& tile, std::span<const Step> loads, Affine* points) const {
    for (const Step word : loads) {
      for (size_t lane = 0; lane < tile.width; ++lane) {
        *points++ = source_.at(Transfer{word}.index(), tile.first + lane);
      }
    }
  }

  void deliver(const Tile& tile, std::span<const Step> stores, const Affine* points) const {
    for (const Step word : stores) {
      const Transfer store{word};
      for (size_t lane = 0; lane < tile.width; ++lane) {
        target_.at(store.index(), tile.first + lane) =
            store.negates() ? backend_.curve().negated(points[lane]) : points[lane];
      }
      points += tile.width;
    }
  }

  const Job& job_;
  const Backend& backend_;
  const Program& program_;
  const PointMatrix<const Affine>& source_;
  const PointMatrix<Affine>& target_;
  size_t level_width_;  // on average
};

// The rows that the program never stores are zero.
void clear_unstored_rows(const Program& program, const PointMatrix<Affine>& target) {
  std::vector<bool> stored(program.rows());
  for (size_t index = 0; index < program.depth(); ++index) {
    for (const Step word : program.level(index).stores) stored[Transfer{word}.index()] = true;
  }
  for (size_t row = 0; row < program.rows(); ++row) {
    if (stored[row]) continue;
    for (size_t column = 0; column < target.columns.size(); ++column) target.at(row, column) = {};
  }
}

}  // namespace

void execute_vartime(const Job& job, const Backend& backend, const Program& program,
                     const PointMatrix<const Affine>& source, const PointMatrix<Affine>& target) {
  check_offsets(source, program.columns(), source.columns.size());
  check_offsets(target, program.rows(), source.columns.size());
  clear_unstored_rows(program, target);
  if (program.depth() == 0 || source.columns.empty()) return;
  Execution(job, backend, program, source, target).run();
}

}  // namespace pcmm
