#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "truetile/execution.hpp"
#include "truetile/format.hpp"
#include "truetile/tensor.hpp"

namespace truetile {

/// How an MX block's scale is chosen. `rceil` never clips; `floor` is the OCP rule, which can.
enum class Rounding : std::uint8_t { rceil, floor };

std::string_view name_of(Format format);
Format parse_format(std::string_view name, const char* argument = "format");
Rounding parse_rounding(std::string_view name);

/// A format's own dtypes.
DType data_dtype_of(Format format);
DType scales_dtype_of(Format format);

/// A (..., rows, K) tensor whose values are data * block scale * global_scale. Blocks run along K:
/// see Format for their sizes. The last may be partial. `data` and `scales` have any strides, and
/// the format's own dtypes, or uint8 in place of a narrow one.
struct BlockScaled {
  /// (..., rows, K). FP4 is (..., rows, K / 2), with the even element in the low nibble. Beside
  /// linear scales, the last axis may also be split into (blocks, bytes of a block).
  TensorView data;
  /// (..., rows, blocks). Swizzled scales are padded to multiples of 128 rows and 4 blocks, and
  /// those two axes may be flattened into one. fp8_128x128 has a row of scales for every 128 rows,
  /// and fp8_rowwise one block. Float32 scales are never swizzled, and have no global scale.
  TensorView scales;
  Format format = Format::mxfp8;
  bool swizzled = false;
  /// One float32 on the same device, or for (E, rows, K) values one for each matrix; 1 if absent.
  std::optional<TensorView> global_scale = {};
};

/// The tensors that hold a quantised tensor.
struct BlockScaledStorage {
  std::vector<std::int64_t> data_shape;
  std::vector<std::int64_t> scales_shape;
  DType data_dtype;
  DType scales_dtype;
  bool needs_global_scale;  ///< quantize() writes one
};

/// What quantize() writes for an `x` of this shape.
BlockScaledStorage storage_for(std::span<const std::int64_t> shape, Format format, bool swizzled);

/// Checks that the parts of `tensor` fit together, and returns the shape of its values.
std::vector<std::int64_t> value_shape(const BlockScaled& tensor);

/// Overwrites the contiguous tensors of `out`, padding included, from float32, float16 or bfloat16
/// values. The CPU and the GPU write the same bits. On a GPU, this function and those below only
/// enqueue work.
void quantize(const TensorView& x, const BlockScaled& out, Rounding rounding = Rounding::rceil,
              const Execution& execution = {});

/// Quantises to NVFP4 under a global scale that is known beforehand, in one pass over `x`. Blocks
/// that are too large for it saturate. A tensor holds one float32 on the device of `x`, and if that
/// is not positive and finite, every value becomes NaN.
void quantize_calibrated(const TensorView& x, const BlockScaled& out,
                         const std::variant<float, TensorView>& global_scale,
                         const Execution& execution = {});

/// Writes the values to a contiguous float32, float16 or bfloat16 tensor.
void dequantize(const BlockScaled& tensor, const TensorView& out, const Execution& execution = {});

/// Writes the scales to a contiguous tensor in the other layout: linear if they are swizzled, and
/// swizzled if they are linear.
void convert_scales(const BlockScaled& tensor, const TensorView& out,
                    const Execution& execution = {});

}  // namespace truetile
