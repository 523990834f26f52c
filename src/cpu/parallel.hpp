#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>

namespace truetile::cpu {

class TaskQueue {
 public:
  explicit TaskQueue(std::int64_t tasks) : tasks_(tasks) {}

  std::optional<std::int64_t> next() {
    const std::int64_t task = taken_++;
    return task < tasks_ ? std::optional(task) : std::nullopt;
  }

 private:
  std::int64_t tasks_;
  std::atomic<std::int64_t> taken_ = 0;
};

int allowed_cores();

// Runs `worker` on as many threads as `flops` justifies, all drawing from one queue. The threads
// end with the call, so a process may fork at any time.
void run_workers(std::int64_t tasks, double flops, const std::function<void(TaskQueue&)>& worker);

}  // namespace truetile::cpu
