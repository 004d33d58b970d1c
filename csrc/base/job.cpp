#include "base/job.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "base/buffer.hpp"
#include "base/secret.hpp"

namespace pcmm {
namespace {

using Clock = std::chrono::steady_clock;
constexpr auto kPollInterval = std::chrono::milliseconds(100);

// Unwinds a worker after another has failed.
struct Stopped {};

// With no room for another thread, throws std::bad_alloc.
template <class Body>
void start_thread(std::vector<std::thread>& threads, Body body) {
  try {
    threads.emplace_back([body] {
      // A thread's first exception allocates its record, and aborts if it cannot. So do that early.
      [[maybe_unused]] const volatile int none = std::uncaught_exceptions();
      body();
    });
  } catch (const std::system_error&) {
    throw std::bad_alloc();
  }
}

}  // namespace

// What the workers of one job share. Worker 0 is the calling thread.
class Crew {
 public:
  Crew(const Job& job, size_t size, uint64_t total)
      : job_(job), size_(size), total_(total), claims_(size) {}

  void run(const std::function<void(Worker&)>& body) {
    const auto work = [&](size_t index) {
      Worker worker(*this, index);
      guarded([&] { body(worker); });
      wipe_stack();
    };
    std::vector<std::thread> threads;
    guarded([&] {
      for (size_t index = 1; index < size_; ++index) {
        start_thread(threads, [&, index] {
          work(index);
          const std::lock_guard lock(mutex_);
          ++finished_;
          changed_.notify_one();
        });
      }
    });
    work(0);
    guarded([&] { await(threads.size()); });
    for (std::thread& thread : threads) thread.join();
    if (failure_) std::rethrow_exception(failure_);
  }

  void advance(size_t index, uint64_t work) {
    done_.fetch_add(work, std::memory_order_relaxed);
    if (stopped_.load(std::memory_order_relaxed)) throw Stopped{};
    if (index == 0) poll_if_due();
  }

  // A level of a program takes less time than waking a sleeping thread, so waiters only yield.
  void share(size_t index, size_t round, const std::function<void(size_t)>& action) {
    for (size_t i = 0; i < size_; ++i) {
      const size_t part = (index + i) % size_;
      size_t unclaimed = round;
      if (!claims_[part].compare_exchange_strong(unclaimed, round + 1)) continue;
      action(part);
      parts_done_.fetch_add(1);
    }
    while (parts_done_.load() < (round + 1) * size_) {
      advance(index, 0);
      std::this_thread::yield();
    }
  }

 private:
  template <class Action>
  void guarded(const Action& action) {
    try {
      action();
    } catch (...) {
      const std::lock_guard lock(mutex_);
      if (!failure_) failure_ = std::current_exception();
      stopped_.store(true);
    }
  }

  void poll_if_due() {
    if (!job_.poll || Clock::now() < next_poll_) return;
    job_.poll(done_.load(std::memory_order_relaxed), total_);
    next_poll_ = Clock::now() + kPollInterval;
  }

  // Keeps polling while the other threads finish.
  void await(size_t threads) {
    const auto all_finished = [&] {
      std::unique_lock lock(mutex_);
      return changed_.wait_for(lock, kPollInterval, [&] { return finished_ == threads; });
    };
    while (!all_finished()) advance(0, 0);
  }

  const Job& job_;
  size_t size_;
  uint64_t total_;
  Clock::time_point next_poll_ = Clock::now() + kPollInterval;
  std::atomic<uint64_t> done_ = 0;
  std::atomic<bool> stopped_ = false;
  std::vector<std::atomic<size_t>> claims_;  // in how many rounds each part has been taken
  std::atomic<size_t> parts_done_ = 0;
  std::mutex mutex_;
  std::condition_variable changed_;
  size_t finished_ = 0;
  std::exception_ptr failure_;
};

void Worker::advance(uint64_t work) { crew_.advance(index_, work); }
void Worker::share(const std::function<void(size_t)>& action) {
  crew_.share(index_, rounds_++, action);
}

void run_workers(const Job& job, size_t workers, uint64_t total,
                 const std::function<void(Worker&)>& body) {
  Crew(job, workers, total).run(body);
}

void for_each_tile(const Job& job, size_t count, TileSize size,
                   const std::function<void(size_t, size_t, Worker&)>& body) {
  if (count == 0) return;
  constexpr size_t kWidestVector = 8;
  const size_t workers = std::clamp<size_t>(count / size.least, 1, job.threads);
  const size_t tiles = ceil_div(count, size.most * workers) * workers;
  const size_t whole_vectors = ceil_div(ceil_div(count, tiles), kWidestVector) * kWidestVector;
  const size_t tile = std::min(whole_vectors, size.most);
  std::atomic<size_t> next = 0;
  run_workers(job, workers, count, [&](Worker& worker) {
    for (size_t begin = next.fetch_add(tile); begin < count; begin = next.fetch_add(tile)) {
      const size_t length = std::min(tile, count - begin);
      body(begin, length, worker);
      worker.advance(length);
    }
  });
}

}  // namespace pcmm
