#pragma once

#include "runtime/stream.hpp"
#include "truetile/tensor.hpp"

namespace truetile::cuda {

// Calls `work` with the caller's stream, while its context is current.
template <class Work>
void enqueue(Device device, const Execution& execution, Work work) {
  const runtime::CurrentGpu current(device.index, execution.stream);
  runtime::Stream stream(current.gpu(), execution.stream, &execution.scratch);
  work(stream);
}

}  // namespace truetile::cuda
