#include "base/checks.hpp"

#include <algorithm>
#include <cstdlib>

namespace truetile::ops {
namespace {

void require_distinct_elements(Argument output) {
  const auto& [name, view] = output;
  if (view.size() == 0) return;
  // Each axis must step over everything that the axes with smaller strides reach.
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 1) continue;
    const int64_t stride = std::abs(view.strides[axis]);
    int64_t reach = 0;
    for (int inner = 0; inner < view.rank; ++inner) {
      const int64_t inner_stride = std::abs(view.strides[inner]);
      if (inner != axis && inner_stride <= stride) reach += (view.shape[inner] - 1) * inner_stride;
    }
    if (stride <= reach) {
      fail(name, " has shape ", shape_of(view), " and strides ", strides_of(view),
           "; only a layout whose elements do not overlap is accepted");
    }
  }
}

// Empty if the tensor is.
ByteRange span_of(const TensorView& view) {
  return view.size() == 0 ? ByteRange{} : bytes_spanned(view);
}

bool meet(ByteRange a, ByteRange b) { return std::max(a.begin, b.begin) < std::min(a.end, b.end); }

void require_disjoint(const char* output, ByteRange bytes, Argument other) {
  if (meet(bytes, span_of(other.view))) {
    fail(output, " overlaps the memory of ", other.name, "; only a separate buffer is accepted");
  }
}

// Takes off outer axes for as long as the two step along them together. A slice spans at most one
// step, so it can meet only the other's nearest slices.
bool may_share_elements(TensorView a, TensorView b) {
  if (!meet(span_of(a), span_of(b))) return false;
  const auto step_along = [&](int axis) {
    return a.shape[axis] > 1 ? std::abs(a.strides[axis]) : 0;
  };
  int outer = a.rank - 1;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (step_along(axis) > step_along(outer)) outer = axis;
  }
  if (outer == a.rank - 1 || a.strides[outer] != b.strides[outer]) return true;
  const int64_t step = step_along(outer) * size_of(a.dtype);
  const int64_t slices = a.shape[outer];
  a.shape[outer] = b.shape[outer] = 1;
  const int64_t nearest = (bytes_spanned(a).begin - bytes_spanned(b).begin) / step;
  char* const first = static_cast<char*>(b.data);
  for (const int64_t slice : {nearest - 1, nearest, nearest + 1}) {
    if (std::abs(slice) >= slices) continue;
    b.data = first + slice * step;
    if (may_share_elements(a, b)) return true;
  }
  return false;
}

}  // namespace

ByteRange bytes_spanned(const TensorView& view) {
  constexpr const char* kWhat = "the extent of a tensor's strides";
  const auto address = reinterpret_cast<std::intptr_t>(view.data);
  ByteRange range = {address, address + size_of(view.dtype)};
  for (int axis = 0; axis < view.rank; ++axis) {
    int64_t reach = 0;
    if (__builtin_mul_overflow(view.shape[axis] - 1, view.strides[axis], &reach) ||
        __builtin_mul_overflow(reach, size_of(view.dtype), &reach)) {
      fail(kWhat, " does not fit 64 bits");
    }
    int64_t& side = reach < 0 ? range.begin : range.end;
    side = checked_sum(kWhat, side, reach);
  }
  return range;
}

void require_tensor(Argument tensor, int rank, const char* axes) {
  const auto& [name, view] = tensor;
  if (view.rank < 0 || view.rank > TensorView::kMaxRank) {
    fail(name, " has rank ", view.rank, "; ", axes, " is accepted");
  }
  if (view.rank != rank || std::ranges::any_of(shape_of(view), [](int64_t n) { return n < 0; })) {
    fail(name, " has shape ", shape_of(view), "; ", axes, " is accepted");
  }
  if (view.size() == 0) return;
  if (view.data == nullptr ||
      reinterpret_cast<std::uintptr_t>(view.data) % size_of(view.dtype) != 0) {
    fail(name, " has address ", view.data, "; memory aligned to its ", size_of(view.dtype),
         "-byte elements is accepted");
  }
}

void require_shape(Argument tensor, const Shape& shape, const char* axes) {
  require_tensor(tensor, shape.rank, axes);
  if (!std::ranges::equal(shape_of(tensor.view), shape.span())) {
    fail(tensor.name, " has shape ", shape_of(tensor.view), "; ", axes, " = ", shape.span(),
         " is accepted");
  }
}

TensorView Batching::batched(const TensorView& tensor) const {
  if (!packed) return tensor;
  TensorView batch = {tensor.data, tensor.dtype, tensor.device, tensor.rank + 1, {1}, {0}};
  std::ranges::copy(shape_of(tensor), batch.shape.begin() + 1);
  std::ranges::copy(strides_of(tensor), batch.strides.begin() + 1);
  return batch;
}

std::optional<TensorView> Batching::batched(const std::optional<TensorView>& tensor) const {
  return tensor ? std::optional(batched(*tensor)) : std::nullopt;
}

void require_floats(const char* name, DType dtype) {
  if (dtype != DType::float16 && dtype != DType::bfloat16 && dtype != DType::float32) {
    fail(name, " has dtype ", dtype, "; float16, bfloat16 and float32 are accepted");
  }
}

void require_dtype(Argument tensor, DType dtype) {
  if (tensor.view.dtype != dtype)
    fail(tensor.name, " has dtype ", tensor.view.dtype, "; ", dtype, " is accepted");
}

kernels::IndexTable index_table(Argument indices, Argument other) {
  if (indices.view.dtype != DType::int32 && indices.view.dtype != DType::int64) {
    fail(indices.name, " has dtype ", indices.view.dtype, "; int32 and int64 are accepted");
  }
  require_same_device(indices, other);
  return last_axis(indices.view);
}

void require_one_element(Argument scalar) {
  require_tensor(scalar, scalar.view.rank, "one element");
  if (scalar.view.size() != 1) {
    fail(scalar.name, " has shape ", shape_of(scalar.view), "; one element is accepted");
  }
}

float* validate_scalar(Argument scalar, Argument other) {
  require_one_element(scalar);
  require_dtype(scalar, DType::float32);
  require_same_device(scalar, other);
  return static_cast<float*>(scalar.view.data);
}

void require_same_device(Argument tensor, Argument other) {
  if (tensor.view.device != other.view.device) {
    fail(tensor.name, " is on ", tensor.view.device, "; it must be on ", other.view.device,
         ", like ", other.name);
  }
}

void require_same_dtype(Argument tensor, Argument other) {
  if (tensor.view.dtype != other.view.dtype) {
    fail(tensor.name, " has dtype ", tensor.view.dtype, "; it must be ", other.view.dtype,
         ", like ", other.name);
  }
}

void require_contiguous(Argument tensor) {
  const auto& [name, view] = tensor;
  if (view.size() == 0) return;
  int64_t expected = 1;
  for (int axis = view.rank - 1; axis >= 0; expected *= view.shape[axis--]) {
    if (view.shape[axis] > 1 && view.strides[axis] != expected) {
      fail(name, " has strides ", strides_of(view), "; only a contiguous tensor is accepted");
    }
  }
}

void require_own_memory(std::span<const Argument> outputs, std::span<const Argument> inputs) {
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    const Argument output = outputs[index];
    const ByteRange bytes = span_of(output.view);
    for (const Argument input : inputs) require_disjoint(output.name, bytes, input);
    for (const Argument other : outputs.first(index)) require_disjoint(output.name, bytes, other);
    require_distinct_elements(output);
  }
}

void require_no_common_element(Argument output, Argument other) {
  if (may_share_elements(output.view, other.view)) {
    fail(output.name, " overlaps the memory of ", other.name,
         "; separate buffers are accepted, and so are views that interleave with equal strides");
  }
}

}  // namespace truetile::ops
