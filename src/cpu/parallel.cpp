#include "cpu/parallel.hpp"

#include <sched.h>

#include <algorithm>
#include <charconv>
#include <future>
#include <thread>
#include <vector>

#include "base/text.hpp"

namespace truetile::cpu {
namespace {

// About ten times the cost of starting a thread.
constexpr double kFlopsPerThread = 2e7;

int thread_limit() {
  if (const auto value = environment("TRUETILE_CPU_THREADS")) {
    int threads = 0;
    const char* const end = value->data() + value->size();
    if (std::from_chars(value->data(), end, threads).ptr != end || threads < 1) {
      fail("TRUETILE_CPU_THREADS is '", *value, "'; a positive integer is accepted");
    }
    return threads;
  }
  return allowed_cores();
}

}  // namespace

int allowed_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
  return static_cast<int>(std::thread::hardware_concurrency());
}

void run_workers(std::int64_t tasks, double flops, const std::function<void(TaskQueue&)>& worker) {
  const double threads = std::min(
      {static_cast<double>(thread_limit()), static_cast<double>(tasks), flops / kFlopsPerThread});
  TaskQueue queue(tasks);
  std::vector<std::future<void>> others;
  for (int thread = 2; thread <= threads; ++thread) {
    // If no thread can be started, the task runs in get() and finds the queue empty.
    others.push_back(
        std::async(std::launch::async | std::launch::deferred, [&] { worker(queue); }));
  }
  worker(queue);
  for (std::future<void>& other : others) other.get();
}

}  // namespace truetile::cpu
