#include "cuda/gather.hpp"

#include <algorithm>
#include <numeric>

#include "common/gather.hpp"
#include "cuda/registry.hpp"
#include "runtime/tensor_map.hpp"

namespace truetile::cuda {
namespace {

using kernels::u16;

TensorView gather(const runtime::Kernel& kernel, const TensorView& source,
                  runtime::Stream& stream) {
  constexpr std::int64_t kBlocksPerMultiprocessor = 8;
  const std::int64_t count = source.size();
  const auto& shape = source.shape;
  const TensorView copy =
      TensorView::contiguous(stream.scratch(count * sizeof(u16)), source.dtype,
                             {shape[0], shape[1], shape[2], shape[3]}, source.device);
  kernels::GatherParams params = {};
  params.source = static_cast<const u16*>(source.data);
  params.destination = static_cast<u16*>(copy.data);
  params.count = count;
  std::ranges::copy(shape_of(source), params.shape);
  std::ranges::copy(strides_of(source), params.strides);
  const std::int64_t blocks =
      std::min(kernels::ceil_div<std::int64_t>(count, kernels::kGatherThreads),
               kBlocksPerMultiprocessor * stream.gpu().multiprocessors());
  kernel.launch(stream, blocks, params, runtime::Kernel::Start::after_previous);
  return copy;
}

// Gathers from memory in which each element holds its own offset.
std::string self_check(const runtime::Kernel& kernel, runtime::Stream& stream) {
  std::vector<u16> offsets(1 << 16);
  std::iota(offsets.begin(), offsets.end(), u16{0});
  TensorView source =
      TensorView::contiguous(stream.upload(offsets), DType::float16, {3, 701, 7, 24});
  source.strides = {1, 3, 0, 2111};
  std::vector<u16> copy(source.size());
  stream.download(gather(kernel, source, stream).data, copy);

  for (std::int64_t index = 0; index < source.size(); ++index) {
    std::int64_t offset = 0;
    for (std::int64_t axis = 3, rest = index; axis >= 0; rest /= source.shape[axis--]) {
      offset += rest % source.shape[axis] * source.strides[axis];
    }
    if (copy[index] != offset)
      return text("element ", index, " is ", copy[index], ", not ", offset);
  }
  return {};
}

}  // namespace

TensorView addressable(const TensorView& tensor, runtime::Stream& stream) {
  if (runtime::tma_can_address(tensor)) return tensor;
  return gather(proven_helper(stream.gpu(), plan::Helper::gather, self_check), tensor, stream);
}

}  // namespace truetile::cuda
