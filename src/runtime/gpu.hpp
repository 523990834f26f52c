#pragma once

#include <cstdint>
#include <string>

#include "runtime/driver.hpp"

namespace truetile::runtime {

// A GPU, or what one context has of it. Each lives as long as the process, so its address can be
// the key of whatever belongs to its context.
struct Gpu {
  static int count();

  // The whole GPU, for descriptions. It has no context.
  static const Gpu& at(int index);

  int index = 0;
  int device = 0;  // as the driver calls it
  std::string name = {};
  int arch = 0;
  int sms = 0;
  std::int64_t l2_bytes = 0;
  std::int64_t memory_bytes = 0;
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
  struct Pushed {
    bool any = false;
    ~Pushed();
  };

  const Gpu& enter(Handle context);

  Pushed pushed_;
  const Gpu* gpu_ = nullptr;
};

}  // namespace truetile::runtime
