#include "dispatch/copies.hpp"

#include <algorithm>
#include <bit>

#include "base/text.hpp"
#include "core/params.hpp"
#include "dispatch/self_check.hpp"

namespace truetile::gpu {
namespace {

static_assert(kernels::kGatherRank == TensorView::kMaxRank);

TensorView contiguous_copy(const TensorView& tensor, Launches& launches) {
  return gather(tensor, launches.scratch(tensor.size() * size_of(tensor.dtype)), launches);
}

std::string check_gather(Launches& launches) {
  return first_fault(std::array{DType::uint8, DType::float16, DType::int32}, [&](DType dtype) {
    CheckCase check(text(dtype));
    CheckCase::Tensor source = check.add_bytes(dtype, {1 << 16});
    const CheckCase::Tensor copy = check.add(dtype, {3, 701, 7, 24});
    source.view = copy.view;
    source.view.strides = {1, 3, 0, 2111};
    const auto on_cpu = [&](char* base) {
      for (int64_t index = 0; index < copy.view.size(); ++index) {
        int64_t offset = 0;
        for (int64_t axis = 3, rest = index; axis >= 0; rest /= copy.view.shape[axis--])
          offset += rest % copy.view.shape[axis] * source.view.strides[axis];
        std::copy_n(source.data(base) + offset * size_of(dtype), size_of(dtype),
                    copy.data(base) + index * size_of(dtype));
      }
    };
    return check.run(
        on_gpu(launches), [&](char* base) { gather(source.at(base), copy.data(base), launches); },
        on_cpu);
  });
}

std::optional<TensorView> matrix_view(const TensorView& tensor, int alignment) {
  const int last = tensor.rank - 1;
  TensorView matrix =
      TensorView::contiguous(tensor.data, tensor.dtype, {1, tensor.shape[last]}, tensor.device);
  int64_t& rows = matrix.shape[0];
  int64_t& row_stride = matrix.strides[0];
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

// The scales of one matrix may have any strides: DeepGEMM's callers keep them column by column.
kernels::BlockMatrix with_float_scales(const TensorView& data, const Quantized& tensor,
                                       Launches& launches) {
  const TensorView scales =
      tensor.scales.rank == 2 ? tensor.scales : as_matrix(tensor.scales, sizeof(float), launches);
  const unsigned block_rows = kernels::info_of(tensor.format).block_rows;
  return {.data = static_cast<const kernels::u8*>(data.data),
          .row_bytes = data.strides[0],
          .scales = static_cast<const kernels::u8*>(scales.data),
          .format = tensor.format,
          .float_layout = {.row_stride = scales.strides[0],
                           .block_stride = scales.shape[1] > 1 ? scales.strides[1] : 0,
                           .row_shift = std::countr_zero(block_rows)}};
}

}  // namespace

const AuxiliaryKernel kGather({"gather", "core/gather.cuh", "Gather", "GatherParams",
                               kernels::kGatherThreads, check_gather});

TensorView gather(const TensorView& source, void* destination, Launches& launches) {
  constexpr int64_t kCtasPerSm = 8;
  kernels::GatherParams params = {.source = source.data,
                                  .count = 1,
                                  .rank = source.rank,
                                  .element_bytes = size_of(source.dtype)};
  TensorView copy = source;
  params.destination = copy.data = destination;
  for (int axis = source.rank - 1; axis >= 0; params.count *= source.shape[axis--]) {
    copy.strides[axis] = params.count;
  }
  std::ranges::reverse_copy(shape_of(source), params.shape);
  std::ranges::reverse_copy(strides_of(source), params.strides);
  const int64_t ctas = std::min(ceil_div<int64_t>(params.count, kernels::kGatherThreads),
                                kCtasPerSm * launches.sms());
  launches.launch(kGather, {ctas, Start::after_previous}, params,
                  "copies an argument whose layout the kernels cannot read");
  return copy;
}

TensorView addressable(const TensorView& tensor, Launches& launches) {
  return runtime::tma_can_address(tensor) ? tensor : contiguous_copy(tensor, launches);
}

TensorView as_matrix(const TensorView& tensor, int alignment, Launches& launches) {
  if (const auto matrix = matrix_view(tensor, alignment)) return *matrix;
  const TensorView copy = contiguous_copy(tensor, launches);
  const int64_t columns = copy.shape[copy.rank - 1];
  return TensorView::contiguous(copy.data, copy.dtype, {copy.size() / columns, columns},
                                copy.device);
}

kernels::BlockMatrix as_matrix(const Quantized& tensor, int alignment, Launches& launches) {
  const TensorView data = as_matrix(tensor.data, alignment, launches);
  if (has_float_scales(tensor.format)) return with_float_scales(data, tensor, launches);
  const int scale_alignment = tensor.swizzled ? kernels::kSwizzleBlocks : 1;
  TensorView scales = as_matrix(tensor.scales, scale_alignment, launches);
  // The swizzle is defined on the flat order of the elements. TMA copies a repacked tensor's.
  const bool misaligned =
      tensor.repacked && reinterpret_cast<std::uintptr_t>(scales.data) % 16 != 0;
  if (tensor.swizzled && (scales.strides[0] != scales.shape[1] || misaligned)) {
    scales = contiguous_copy(scales, launches);
  }
  const auto end =
      static_cast<kernels::u32>(reinterpret_cast<std::uintptr_t>(scales.data) +
                                (scales.shape[0] - 1) * scales.strides[0] + scales.shape[1]);
  return {.data = static_cast<const kernels::u8*>(data.data),
          .row_bytes = data.strides[0],
          .scales = static_cast<const kernels::u8*>(scales.data),
          .layout = {scales.strides[0], tensor.swizzled},
          .format = tensor.format,
          .cut_scale_word = end % 4 == 0 ? 1 : end - end % 4,
          .repacked = tensor.repacked};
}

void require_writable(const char* name, const TensorView& result) {
  if (result.size() > 0 && !runtime::tma_can_address(result)) {
    fail(name, " has address ", result.data, " and strides ", strides_of(result),
         "; on a GPU its last stride must be 1 and its rows must start on 16-byte boundaries");
  }
}

}  // namespace truetile::gpu
