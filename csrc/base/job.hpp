// Running one call on several threads, with progress and a way to stop it.
//
// Threads start and end within the call. With no pool and no lock that outlives it, a forked child
// inherits nothing that could hang.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace pcmm {

struct Job {
  size_t threads = 1;
  // Called on the calling thread about ten times a second. It stops the job by throwing.
  std::function<void(uint64_t done, uint64_t total)> poll;
};

class Crew;

// One thread's view of a job. Both methods throw once another worker has failed.
class Worker {
 public:
  Worker(Crew& crew, size_t index) : crew_(crew), index_(index) {}

  // Records finished work. Call it at least a few times a second.
  void advance(uint64_t work);
  // Has `action(part)` run once for each part below the number of workers, and waits for that.
  // Every worker makes the same calls in the same order. Each takes its own part and then any that
  // is left, so one that is late or has no core holds up nobody.
  void share(const std::function<void(size_t)>& action);

 private:
  Crew& crew_;
  size_t index_;
  size_t rounds_ = 0;  // of `share`
};

// Runs `body` once on each of `workers` threads, the caller's among them, and rethrows the first
// exception. `total` is the sum of what they will pass to `advance`.
void run_workers(const Job& job, size_t workers, uint64_t total,
                 const std::function<void(Worker&)>& body);

// The sizes of tile that an operation wants: `least` pays for a thread, `most` fits the cache.
struct TileSize {
  size_t least;
  size_t most;
};

// Cuts [0, count) into even tiles and runs `body(begin, size, worker)` on each, on any thread.
void for_each_tile(const Job& job, size_t count, TileSize size,
                   const std::function<void(size_t, size_t, Worker&)>& body);

}  // namespace pcmm
