// Merging on a GPU, which one portable kernel does each way.
#include <algorithm>
#include <bit>

#include "attention/merge_params.hpp"
#include "base/checks.hpp"
#include "dispatch/elements.hpp"
#include "dispatch/self_check.hpp"
#include "ops/merge/problem.hpp"

namespace truetile::gpu {
namespace {

using kernels::kChunkColumns;
using std::size_t;
using Parts = std::span<const AttentionPart>;

constexpr size_t kGroupParts = kernels::kMergeParts;

const AuxiliaryKernel kMerge({"merge", "attention/merge.cuh", "Merge", "MergeParams",
                              kernels::kMergeThreads, check_on_gpu<check_merge, merge_attention>});
const AuxiliaryKernel kMergeBackward(
    {"merge_backward", "attention/merge.cuh", "MergeBackward", "MergeBackwardParams",
     kernels::kMergeThreads, check_on_gpu<check_merge_backward, merge_attention_backward>});

// The stride of an axis of size 1 is never used, and may be anything.
int64_t stride_bytes(const TensorView& tensor, int axis) {
  return ops::broadcast_stride(tensor, axis) * size_of(tensor.dtype);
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

// A CTA writes 1.5 KiB or more, so no GPU has the memory to exceed the limit of 2^31 of them.
dispatch::Grid merge_grid(const kernels::MergeParams& params) {
  return {ceil_div<int64_t>(params.rows, kernels::kMergeThreads >> params.row_lanes_log2),
          Start::after_previous};
}

// More parts than one launch takes are first merged in groups, whose results stay in float32.
Parts group_of(Parts parts, size_t group) {
  const Parts rest = parts.subspan(group * kGroupParts);
  return rest.first(std::min(rest.size(), kGroupParts));
}

std::vector<AttentionPart> scratch_for_groups(Parts parts, Launches& launches) {
  const auto& shape = parts.front().out.shape;
  std::vector<AttentionPart> groups(ceil_div(parts.size(), kGroupParts));
  for (AttentionPart& group : groups) {
    group = {launches.scratch(DType::float32, {shape[0], shape[1], shape[2], shape[3]}),
             launches.scratch(DType::float32, {shape[0], shape[2], shape[1]})};
  }
  return groups;
}

std::vector<AttentionPart> merge_groups(Parts parts, Launches& launches) {
  std::vector<AttentionPart> groups = scratch_for_groups(parts, launches);
  for (size_t group = 0; group < groups.size(); ++group) {
    merge_attention(group_of(parts, group), groups[group], launches);
  }
  return groups;
}

}  // namespace

void merge_attention(Parts parts, const AttentionPart& merged, Launches& launches) {
  if (parts.size() > kGroupParts)
    return merge_attention(merge_groups(parts, launches), merged, launches);
  const kernels::MergeParams params = params_of(parts, merged);
  launches.launch(kMerge, merge_grid(params), params);
}

void merge_attention_backward(const MergeBackward& tensors, Launches& launches) {
  if (tensors.parts.size() <= kGroupParts) {
    kernels::MergeBackwardParams params = {
        params_of(tensors.parts, {tensors.dout, tensors.dlse.value_or(TensorView{})})};
    params.part_format.aligned &= format_of(tensors.gradients).aligned;
    std::ranges::transform(tensors.gradients, params.gradients, part_of);
    return launches.launch(kMergeBackward, merge_grid(params), params);
  }
  const std::vector<AttentionPart> dgroups = scratch_for_groups(tensors.parts, launches);
  merge_attention_backward(
      {merge_groups(tensors.parts, launches), tensors.dout, tensors.dlse, dgroups}, launches);
  for (size_t group = 0; group < dgroups.size(); ++group) {
    merge_attention_backward({group_of(tensors.parts, group), dgroups[group].out,
                              dgroups[group].lse, group_of(tensors.gradients, group)},
                             launches);
  }
}

void list_merge(KernelList& list) { list.add(kMerge); }
void list_merge_backward(KernelList& list) { list.add(kMergeBackward); }

}  // namespace truetile::gpu
