// Moving rows between tensors of any dtype and stride, and floats.
#pragma once

#include <cstdint>

#include "common/types.hpp"
#include "truetile/tensor.hpp"

namespace truetile::cpu {

struct RowIndex {
  std::int64_t batch;
  std::int64_t row;
  std::int64_t head;
};

// The tensor is (batch, rows, heads, columns), and the row's floats lie `step` apart.
void read_row(const TensorView& tensor, RowIndex index, float* floats, std::int64_t step);
void write_row(const TensorView& tensor, RowIndex index, const float* floats, std::int64_t step);

float lookup(const kernels::HeadTable& table, std::int64_t batch, std::int64_t head);

}  // namespace truetile::cpu
