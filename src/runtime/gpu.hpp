#pragma once

#include <cstdint>
#include <string>

#include "runtime/driver.hpp"

namespace truetile::runtime {

// A GPU, or what one context has of it. Each lives as long as the process, so its address can be
// the key of whatever belongs to its context.
class Gpu {
 public:
  static int count();

  // The whole GPU, for descriptions. It has no context.
  static const Gpu& at(int index);

  explicit Gpu(int index);

  int index() const { return index_; }
  const std::string& name() const { return name_; }
  int arch() const { return arch_; }
  int multiprocessors() const { return multiprocessors_; }
  std::int64_t l2_bytes() const { return l2_bytes_; }
  std::int64_t memory_bytes() const { return memory_bytes_; }

 private:
  friend class CurrentGpu;

  int index_;
  int device_ = 0;
  std::string name_;
  int arch_ = 0;
  int multiprocessors_ = 0;
  std::int64_t l2_bytes_ = 0;
  std::int64_t memory_bytes_ = 0;
};

// Makes current the context of a stream on a GPU, and leaves the thread as it was found. A default
// stream is that of the caller's context if that is on the GPU, and else of the primary one.
class CurrentGpu {
 public:
  CurrentGpu(int index, Handle stream);
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;

  const Gpu& gpu() const { return *gpu_; }

 private:
  // Of the current context.
  static const Gpu& gpu_of(Handle context);

  struct Pushed {
    bool any = false;
    ~Pushed();
  };

  const Gpu& enter(Handle context);

  Pushed pushed_;
  const Gpu* gpu_ = nullptr;
};

}  // namespace truetile::runtime
