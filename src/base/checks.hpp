// Checks that all operations make of their tensors.
#pragma once

#include <algorithm>
#include <array>
#include <initializer_list>
#include <optional>
#include <span>

#include "base/integers.hpp"
#include "truetile/tensor.hpp"

namespace truetile::ops {

struct Argument {
  const char* name;
  const TensorView& view;
};

// Stands in for a tensor that was not given. It has no elements, so it overlaps nothing.
inline constexpr TensorView kAbsent = {.rank = 1};

inline Argument optional_argument(const char* name, const std::optional<TensorView>& tensor) {
  return {name, tensor ? *tensor : kAbsent};
}

// A shape that is not on the heap, since every call makes several.
struct Shape {
  int rank = 0;
  std::array<int64_t, TensorView::kMaxRank> sizes = {};

  explicit Shape(std::span<const int64_t> from) : rank(static_cast<int>(from.size())) {
    std::ranges::copy(from, sizes.begin());
  }
  Shape(std::initializer_list<int64_t> from) : Shape(std::span(from)) {}

  int64_t& from_end(int axis) { return sizes[rank - 1 - axis]; }
  std::span<const int64_t> span() const { return std::span(sizes).first(rank); }
};

struct ByteRange {
  int64_t begin;
  int64_t end;
};

// The addresses between which the elements lie. There must be some.
ByteRange bytes_spanned(const TensorView& view);

// `axes` describes the shape that is expected, such as "(batch, heads)".
void require_tensor(Argument tensor, int rank, const char* axes);
void require_shape(Argument tensor, const Shape& shape, const char* axes);

// The description of a shape, with and without its batch axis.
struct Axes {
  const char* dense;
  const char* packed;
};

inline constexpr Axes kOutAxes = {"(batch, queries, heads, value_dim)",
                                  "(total_queries, heads, value_dim)"};
inline constexpr Axes kLseAxes = {"(batch, heads, queries)", "(heads, total_queries)"};

// Lets one check serve dense tensors and packed ones, which lack the batch axis. Ranks and shapes
// are given with it.
struct Batching {
  bool packed;

  void require_tensor(Argument tensor, int rank, Axes axes) const {
    ops::require_tensor(tensor, packed ? rank - 1 : rank, this->axes(axes));
  }
  void require_shape(Argument tensor, std::initializer_list<int64_t> shape, Axes axes) const {
    ops::require_shape(tensor, this->shape(shape), this->axes(axes));
  }

  Shape shape(std::initializer_list<int64_t> sizes) const {
    return Shape(std::span(sizes).subspan(packed ? 1 : 0));
  }
  const char* axes(Axes both) const { return packed ? both.packed : both.dense; }

  // As back ends take it: a packed tensor is a batch of one.
  TensorView batched(const TensorView& tensor) const;
  std::optional<TensorView> batched(const std::optional<TensorView>& tensor) const;
};

void require_floats(const char* name, DType dtype);
void require_dtype(Argument tensor, DType dtype);

// Inserts an axis of size 1, with the stride that it has in a contiguous tensor.
inline TensorView with_axis(TensorView view, int axis) {
  const int64_t stride = axis < view.rank ? view.shape[axis] * view.strides[axis] : 1;
  std::shift_right(view.shape.begin() + axis, view.shape.end(), 1);
  std::shift_right(view.strides.begin() + axis, view.strides.end(), 1);
  view.shape[axis] = 1;
  view.strides[axis] = stride;
  ++view.rank;
  return view;
}

// So that an axis of size 1 serves every index.
inline int64_t broadcast_stride(const TensorView& tensor, int axis) {
  return tensor.shape[axis] > 1 ? tensor.strides[axis] : 0;
}

inline kernels::IndexTable last_axis(const TensorView& indices) {
  return {indices.data, indices.strides[indices.rank - 1], indices.dtype == DType::int64};
}

// The last axis of a tensor of integers on the device of `other`.
kernels::IndexTable index_table(Argument indices, Argument other);

void require_one_element(Argument scalar);

// The address of a tensor that is one float32 on the device of `other`.
float* validate_scalar(Argument scalar, Argument other);

void require_same_device(Argument tensor, Argument other);
void require_same_dtype(Argument tensor, Argument other);
void require_contiguous(Argument tensor);

// No two elements of an output may share memory, nor an output and anything else that a call uses.
void require_own_memory(std::span<const Argument> outputs, std::span<const Argument> inputs);

// For two outputs that may interleave. Each has its own memory otherwise, and they differ only in
// their strides and in the size of the last axis.
void require_no_common_element(Argument output, Argument other);

}  // namespace truetile::ops
