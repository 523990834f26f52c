#include "cuda/merge.hpp"

#include <algorithm>
#include <bit>
#include <vector>

#include "attention/params.hpp"
#include "base/checked.hpp"
#include "cuda/enqueue.hpp"
#include "cuda/merge_trial.hpp"
#include "cuda/registry.hpp"
#include "ops/attention/problem.hpp"

namespace truetile::cuda {
namespace {

using kernels::ceil_div;
using kernels::kChunkColumns;
using runtime::Kernel;
using runtime::Stream;
using std::int64_t;
using std::size_t;
using Parts = std::span<const AttentionPart>;

constexpr size_t kGroupParts = kernels::kMergeParts;

// The stride of an axis of size 1 is never used, and may be anything.
int64_t stride_bytes(const TensorView& tensor, int axis) {
  return tensor.shape[axis] > 1 ? tensor.strides[axis] * size_of(tensor.dtype) : 0;
}

kernels::MergePart part_of(const AttentionPart& part) {
  const auto rows = [](const TensorView& tensor, int query_axis, int head_axis) {
    return kernels::MergeRows{static_cast<char*>(tensor.data), stride_bytes(tensor, 0),
                              stride_bytes(tensor, query_axis), stride_bytes(tensor, head_axis)};
  };
  return {rows(part.out, 1, 2), stride_bytes(part.out, 3), rows(part.lse, 2, 1)};
}

bool is_aligned(const AttentionPart& part) {
  const TensorView& out = part.out;
  const int64_t starts = reinterpret_cast<std::intptr_t>(out.data) | stride_bytes(out, 0) |
                         stride_bytes(out, 1) | stride_bytes(out, 2);
  return starts % 16 == 0 && out.strides[3] == 1 && out.shape[3] % kChunkColumns == 0;
}

kernels::ChunkFormat format_of(Parts parts) {
  return {element_of(parts.front().out.dtype), std::ranges::all_of(parts, is_aligned)};
}

kernels::MergeParams params_of(Parts parts, const AttentionPart& merged) {
  const auto& shape = merged.out.shape;
  const auto chunks =
      std::min<int64_t>(ceil_div<int64_t>(shape[3], kChunkColumns), kernels::kWarpThreads);
  kernels::MergeParams params = {
      .rows = shape[0] * shape[1] * shape[2],
      .queries = shape[1],
      .heads = shape[2],
      .columns = static_cast<int>(shape[3]),
      .row_lanes_log2 = std::countr_zero(std::bit_ceil(static_cast<unsigned>(chunks))),
      .count = static_cast<int>(parts.size()),
      .part_format = format_of(parts),
      .merged_format = format_of({&merged, 1}),
      .merged = part_of(merged)};
  std::ranges::transform(parts, params.parts, part_of);
  return params;
}

// A block writes 1.5 KiB or more, so no GPU has the memory to exceed the limit of 2^31 blocks.
template <class Params>
void launch_merge(const Kernel& kernel, Params& params, const Stream& stream) {
  const int64_t blocks =
      ceil_div<int64_t>(params.rows, kernels::kMergeThreads >> params.row_lanes_log2);
  kernel.launch(stream, blocks, params, Kernel::Start::after_previous);
}

void launch_forward(const Kernel& kernel, Parts parts, const AttentionPart& merged,
                    const Stream& stream) {
  kernels::MergeParams params = params_of(parts, merged);
  launch_merge(kernel, params, stream);
}

void launch_backward(const Kernel& kernel, const MergeBackward& tensors, const Stream& stream) {
  kernels::MergeBackwardParams params = {
      params_of(tensors.parts, {tensors.dout, tensors.dlse.value_or(TensorView{})})};
  params.part_format.aligned &= format_of(tensors.gradients).aligned;
  std::ranges::transform(tensors.gradients, params.gradients, part_of);
  launch_merge(kernel, params, stream);
}

std::string check_merge(const Kernel& kernel, Stream& stream) {
  return try_merge(on_gpu(stream), [&](Parts parts, const AttentionPart& merged) {
    launch_forward(kernel, parts, merged, stream);
  });
}

std::string check_merge_backward(const Kernel& kernel, Stream& stream) {
  return try_merge_backward(on_gpu(stream), [&](const MergeBackward& tensors) {
    launch_backward(kernel, tensors, stream);
  });
}

// More parts than one launch takes are first merged in groups, whose results stay in float32.
Parts group_of(Parts parts, size_t group) {
  const Parts rest = parts.subspan(group * kGroupParts);
  return rest.first(std::min(rest.size(), kGroupParts));
}

std::vector<AttentionPart> scratch_for_groups(Parts parts, Stream& stream) {
  const TensorView& out = parts.front().out;
  const auto floats = [&](std::initializer_list<int64_t> shape) {
    TensorView tensor = TensorView::contiguous(nullptr, DType::float32, shape, out.device);
    tensor.data =
        stream.scratch(checked_product("the scratch size", {tensor.size(), size_of(tensor.dtype)}));
    return tensor;
  };
  std::vector<AttentionPart> groups(ceil_div(parts.size(), kGroupParts));
  for (AttentionPart& group : groups) {
    group = {floats({out.shape[0], out.shape[1], out.shape[2], out.shape[3]}),
             floats({out.shape[0], out.shape[2], out.shape[1]})};
  }
  return groups;
}

void forward(Parts parts, const AttentionPart& merged, Stream& stream);

std::vector<AttentionPart> merge_groups(Parts parts, Stream& stream) {
  std::vector<AttentionPart> groups = scratch_for_groups(parts, stream);
  for (size_t group = 0; group < groups.size(); ++group) {
    forward(group_of(parts, group), groups[group], stream);
  }
  return groups;
}

void forward(Parts parts, const AttentionPart& merged, Stream& stream) {
  if (parts.size() > kGroupParts) return forward(merge_groups(parts, stream), merged, stream);
  launch_forward(proven_helper(stream, plan::Helper::merge, check_merge), parts, merged, stream);
}

void backward(const MergeBackward& tensors, Stream& stream) {
  if (tensors.parts.size() <= kGroupParts) {
    return launch_backward(
        proven_helper(stream, plan::Helper::merge_backward, check_merge_backward), tensors, stream);
  }
  const std::vector<AttentionPart> dgroups = scratch_for_groups(tensors.parts, stream);
  backward({merge_groups(tensors.parts, stream), tensors.dout, tensors.dlse, dgroups}, stream);
  for (size_t group = 0; group < dgroups.size(); ++group) {
    backward({group_of(tensors.parts, group), dgroups[group].out, dgroups[group].lse,
              group_of(tensors.gradients, group)},
             stream);
  }
}

}  // namespace

void merge_attention(Parts parts, const AttentionPart& merged, const Execution& execution) {
  enqueue(merged.out.device, execution, [&](Stream& stream) { forward(parts, merged, stream); });
}

void merge_attention_backward(const MergeBackward& tensors, const Execution& execution) {
  enqueue(tensors.dout.device, execution, [&](Stream& stream) { backward(tensors, stream); });
}

}  // namespace truetile::cuda
