#pragma once

#include "runtime/stream.hpp"
#include "truetile/tensor.hpp"

namespace truetile::cuda {

// Calls `work` with the caller's stream, while `device` is the current GPU.
template <class Work>
void enqueue(Device device, const Execution& execution, Work work) {
  const runtime::Gpu& gpu = runtime::Gpu::at(device.index);
  const runtime::CurrentGpu current(gpu);
  runtime::Stream stream(gpu, execution.stream, &execution.scratch);
  work(stream);
}

}  // namespace truetile::cuda
