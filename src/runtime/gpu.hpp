#pragma once

#include <cstdint>
#include <mutex>
#include <string>

#include "runtime/driver.hpp"

namespace truetile::runtime {

class Gpu {
 public:
  static int count();
  static const Gpu& at(int index);

  explicit Gpu(int index);

  int index() const { return index_; }
  const std::string& name() const { return name_; }
  int arch() const { return arch_; }
  int multiprocessors() const { return multiprocessors_; }
  std::int64_t l2_bytes() const { return l2_bytes_; }
  std::int64_t memory_bytes() const { return memory_bytes_; }

  // The primary context, which the CUDA runtime and torch use too. Created on first use.
  Handle context() const;

 private:
  int index_;
  int device_ = 0;
  std::string name_;
  int arch_ = 0;
  int multiprocessors_ = 0;
  std::int64_t l2_bytes_ = 0;
  std::int64_t memory_bytes_ = 0;
  mutable std::mutex context_mutex_;
  mutable Handle context_ = nullptr;
};

// Makes a GPU current on this thread, and leaves the thread as it was found.
class CurrentGpu {
 public:
  explicit CurrentGpu(const Gpu& gpu);
  ~CurrentGpu();
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;

 private:
  bool pushed_ = false;
};

}  // namespace truetile::runtime
