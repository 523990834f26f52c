// Moving rows between tensors of any dtype and stride, and floats.
#pragma once

#include <limits>

#include "base/integers.hpp"
#include "paged/params.hpp"
#include "truetile/tensor.hpp"

namespace truetile::cpu {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct RowIndex {
  int64_t batch;
  int64_t row;
  int64_t head;
};

// The tensor is (batch, rows, heads, columns), and the row's floats lie `step` apart.
void read_row(const TensorView& tensor, RowIndex index, float* floats, int64_t step);
void write_row(const TensorView& tensor, RowIndex index, const float* floats, int64_t step);

// A residual is (batch, heads, rows, columns), and goes with rows that are rounded to `dtype`.
void write_residual(const TensorView& residual, RowIndex index, DType dtype, const float* floats,
                    int64_t step);
void add_residual(const TensorView& residual, RowIndex index, DType dtype, float* rounded);

// The tensor is float32 and (batch, heads, rows), as an LSE is.
inline float& row_scalar(const TensorView& tensor, RowIndex index) {
  return static_cast<float*>(
      tensor.data)[index.batch * tensor.strides[0] + index.head * tensor.strides[1] +
                   index.row * tensor.strides[2]];
}

float float_at(const void* data, int64_t index, kernels::Element element);

float lookup(const kernels::HeadTable& table, int64_t batch, int64_t head);
float lookup(const kernels::HeadScale& factor, int64_t request, int64_t kv_head);

}  // namespace truetile::cpu
