// Checks that all operations make of their tensors.
#pragma once

#include <cstdint>
#include <initializer_list>

#include "truetile/tensor.hpp"

namespace truetile::ops {

struct Argument {
  const char* name;
  const TensorView& view;
};

// `axes` describes the shape that is expected, such as "(batch, heads)".
void require_tensor(Argument tensor, int rank, const char* axes);
void require_shape(Argument tensor, std::initializer_list<std::int64_t> shape, const char* axes);

void require_same_device(Argument tensor, Argument other);
void require_same_dtype(Argument tensor, Argument other);
void require_contiguous(Argument tensor);

// No two elements of an output may share memory, nor an output and anything else that a call uses.
void require_distinct_elements(Argument output);
void require_disjoint(Argument output, Argument other);

}  // namespace truetile::ops
