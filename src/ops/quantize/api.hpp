// From a caller's BlockScaled to the Quantized that back ends take.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "base/checks.hpp"
#include "ops/quantize/problem.hpp"
#include "truetile/block_scaled.hpp"

namespace truetile::ops {

// The two enums list the formats in one order.
constexpr kernels::Format kernel_format(Format format) {
  return static_cast<kernels::Format>(format);
}

// A shape that is not on the heap, since every product makes several.
struct Shape {
  int rank = 0;
  std::array<std::int64_t, TensorView::kMaxRank> sizes = {};

  explicit Shape(std::span<const std::int64_t> from);

  std::int64_t& from_end(int axis) { return sizes[rank - 1 - axis]; }
  std::span<const std::int64_t> span() const { return std::span(sizes).first(rank); }
};

Shape validate_shape(const char* name, std::span<const std::int64_t> shape);

// The shapes that hold `values`, which an error calls `name`.
Shape data_shape(const char* name, Shape values, Format format);
Shape scales_shape(const char* name, Shape values, Format format, bool swizzled);

// What errors call the parts of a tensor.
struct PartNames {
  const char* data = "data";
  const char* scales = "scales";
  const char* global_scale = "global_scale";
};

std::array<Argument, 3> parts_of(const BlockScaled& tensor, PartNames names = {});

struct ValidBlockScaled {
  Quantized tensor;
  Shape values;  // of the caller's rank, which may be 1
};

ValidBlockScaled validate(const BlockScaled& tensor, PartNames names = {});

// Data and scales come in a dtype of their `own`, or as uint8.
void require_codes(Argument tensor, DType own, Format format);

// As back ends take them: a vector is a matrix of one row.
TensorView with_rows(const TensorView& tensor);
TensorView as_bytes(TensorView tensor);

}  // namespace truetile::ops
