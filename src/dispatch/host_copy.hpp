// Reading the values of an argument, such as offsets and page ids, in order to check them.
#pragma once

#include <vector>

#include "base/checks.hpp"
#include "base/text.hpp"
#include "runtime/stream.hpp"

namespace truetile::ops {

// On a GPU that means waiting for the stream, so it is done only if the settings ask for it.
inline bool checks_values(Device device, const Execution& execution) {
  return !device.is_cuda() || execution.settings.check_indices;
}

// A tensor that the host can read: the tensor itself, unless it is on a GPU.
class HostCopy {
 public:
  HostCopy(const TensorView& tensor, const Execution& execution) : view_(tensor) {
    if (!tensor.device.is_cuda() || tensor.size() == 0) return;
    const runtime::CurrentGpu current(tensor.device.index, execution.stream);
    runtime::Stream stream(current.gpu(), execution.stream, &execution.scratch);
    if (stream.capturing()) {
      fail<Unsupported>(
          "TRUETILE_CHECK_INDICES is set, and checking indices waits for the GPU, which a graph "
          "capture forbids; unset it to capture this call");
    }
    const auto [begin, end] = bytes_spanned(view_);
    const int64_t before_first = reinterpret_cast<std::intptr_t>(view_.data) - begin;
    memory_.resize(end - begin);
    stream.download(static_cast<const char*>(view_.data) - before_first, memory_);
    view_.data = memory_.data() + before_first;
    view_.device = Device::cpu();
  }
  HostCopy(const HostCopy&) = delete;
  HostCopy& operator=(const HostCopy&) = delete;

  const TensorView& view() const { return view_; }

 private:
  TensorView view_;
  std::vector<char> memory_;
};

}  // namespace truetile::ops
