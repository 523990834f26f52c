#include "cuda/gather.hpp"

#include <algorithm>
#include <numeric>
#include <optional>

#include "core/params.hpp"
#include "cuda/registry.hpp"
#include "runtime/tensor_map.hpp"

namespace truetile::cuda {
namespace {

static_assert(kernels::kGatherRank == TensorView::kMaxRank);

TensorView gather(const runtime::Kernel& kernel, const TensorView& source,
                  runtime::Stream& stream) {
  constexpr std::int64_t kBlocksPerMultiprocessor = 8;
  kernels::GatherParams params = {.source = source.data,
                                  .count = 1,
                                  .rank = source.rank,
                                  .element_bytes = size_of(source.dtype)};
  TensorView copy = source;
  params.destination = copy.data = stream.scratch(source.size() * size_of(source.dtype));
  for (int axis = source.rank - 1; axis >= 0; params.count *= source.shape[axis--]) {
    copy.strides[axis] = params.count;
  }
  std::ranges::reverse_copy(shape_of(source), params.shape);
  std::ranges::reverse_copy(strides_of(source), params.strides);
  const std::int64_t blocks =
      std::min(kernels::ceil_div<std::int64_t>(params.count, kernels::kGatherThreads),
               kBlocksPerMultiprocessor * stream.gpu().multiprocessors());
  kernel.launch(stream, blocks, params, runtime::Kernel::Start::after_previous);
  return copy;
}

// Gathers from memory in which each element holds its own offset.
template <class T>
std::string check_with(DType dtype, const runtime::Kernel& kernel, runtime::Stream& stream) {
  std::vector<T> offsets(1 << 16);
  std::iota(offsets.begin(), offsets.end(), T{0});
  TensorView source = TensorView::contiguous(stream.upload(offsets), dtype, {3, 701, 7, 24});
  source.strides = {1, 3, 0, 2111};
  std::vector<T> copy(source.size());
  stream.download(gather(kernel, source, stream).data, copy);

  for (std::int64_t index = 0; index < source.size(); ++index) {
    std::int64_t offset = 0;
    for (std::int64_t axis = 3, rest = index; axis >= 0; rest /= source.shape[axis--]) {
      offset += rest % source.shape[axis] * source.strides[axis];
    }
    if (copy[index] != offsets[offset]) {
      return text(dtype, " element ", index, " is ", +copy[index], ", not ", +offsets[offset]);
    }
  }
  return {};
}

std::string check_gather(const runtime::Kernel& kernel, runtime::Stream& stream) {
  return check_with<std::uint8_t>(DType::uint8, kernel, stream) +
         check_with<std::uint16_t>(DType::float16, kernel, stream) +
         check_with<std::uint32_t>(DType::int32, kernel, stream);
}

TensorView contiguous_copy(const TensorView& tensor, runtime::Stream& stream) {
  return gather(proven_helper(stream, plan::Helper::gather, check_gather), tensor, stream);
}

std::optional<TensorView> matrix_view(const TensorView& tensor, int alignment) {
  const int last = tensor.rank - 1;
  TensorView matrix =
      TensorView::contiguous(tensor.data, tensor.dtype, {1, tensor.shape[last]}, tensor.device);
  std::int64_t& rows = matrix.shape[0];
  std::int64_t& row_stride = matrix.strides[0];
  for (int axis = last - 1; axis >= 0; rows *= tensor.shape[axis--]) {
    if (tensor.shape[axis] == 1) continue;
    if (rows == 1) row_stride = tensor.strides[axis];
    if (tensor.strides[axis] != rows * row_stride) return {};
  }
  const bool aligned = reinterpret_cast<std::uintptr_t>(tensor.data) % alignment == 0 &&
                       row_stride * size_of(tensor.dtype) % alignment == 0;
  if (!aligned || row_stride < 0 || (tensor.strides[last] != 1 && tensor.shape[last] > 1))
    return {};
  return matrix;
}

}  // namespace

TensorView addressable(const TensorView& tensor, runtime::Stream& stream) {
  return runtime::tma_can_address(tensor) ? tensor : contiguous_copy(tensor, stream);
}

TensorView as_matrix(const TensorView& tensor, int alignment, runtime::Stream& stream) {
  if (const auto matrix = matrix_view(tensor, alignment)) return *matrix;
  const TensorView copy = contiguous_copy(tensor, stream);
  const std::int64_t columns = copy.shape[copy.rank - 1];
  return TensorView::contiguous(copy.data, copy.dtype, {copy.size() / columns, columns},
                                copy.device);
}

kernels::BlockMatrix as_matrix(const Quantized& tensor, int alignment, runtime::Stream& stream) {
  const TensorView data = as_matrix(tensor.data, alignment, stream);
  TensorView scales =
      as_matrix(tensor.scales, tensor.swizzled ? kernels::kSwizzleBlocks : 1, stream);
  // The swizzle is defined on the flat order of the elements.
  if (tensor.swizzled && scales.strides[0] != scales.shape[1]) {
    scales = contiguous_copy(scales, stream);
  }
  const auto end =
      static_cast<kernels::u32>(reinterpret_cast<std::uintptr_t>(scales.data) +
                                (scales.shape[0] - 1) * scales.strides[0] + scales.shape[1]);
  return {.data = static_cast<const kernels::u8*>(data.data),
          .row_bytes = data.strides[0],
          .scales = static_cast<const kernels::u8*>(scales.data),
          .layout = {scales.strides[0], tensor.swizzled},
          .format = tensor.format,
          .cut_scale_word = end % 4 == 0 ? 1 : end - end % 4};
}

}  // namespace truetile::cuda
