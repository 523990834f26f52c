#include "truetile/block_scaled.hpp"

#include "base/float_mode.hpp"
#include "base/text.hpp"
#include "cpu/quantize.hpp"
#include "cuda/quantize.hpp"
#include "ops/block_scaled_arguments.hpp"

namespace truetile {
namespace {

using ops::Argument;

std::vector<std::int64_t> to_vector(const ops::Shape& shape) {
  return {shape.span().begin(), shape.span().end()};
}

void require_quantizable(const BlockScaled& out, Rounding rounding) {
  const bool nvfp4 = out.format == Format::nvfp4;
  if (nvfp4 && rounding == Rounding::floor) {
    fail(
        "rounding is 'floor'; nvfp4 scales are not powers of two, so only the default is accepted");
  }
  if (out.global_scale.has_value() != nvfp4) {
    fail("out.global_scale is ", nvfp4 ? "absent" : "given", "; quantising to ",
         name_of(out.format), nvfp4 ? " writes one" : " writes none");
  }
}

void require_output(Argument out, const ops::Shape& shape, const char* axes,
                    const BlockScaled& source) {
  ops::require_extents(out, shape.span(), axes);
  ops::require_contiguous(out);
  ops::require_own_memory({&out, 1}, ops::parts_of(source));
}

}  // namespace

BlockScaledStorage storage_for(std::span<const std::int64_t> shape, Format format, bool swizzled) {
  const ops::Shape values = ops::validate_shape("x", shape);
  return {.data_shape = to_vector(ops::data_shape("x", values, format)),
          .scales_shape = to_vector(ops::scales_shape("x", values, format, swizzled)),
          .data_dtype = data_dtype_of(format),
          .scales_dtype = scales_dtype_of(format),
          .needs_global_scale = format == Format::nvfp4};
}

std::vector<std::int64_t> value_shape(const BlockScaled& tensor) {
  return to_vector(ops::validate(tensor).values);
}

void quantize(const TensorView& x, const BlockScaled& out, Rounding rounding,
              const Execution& execution) {
  constexpr ops::PartNames kNames = {"out.data", "out.scales", "out.global_scale"};
  const auto [quantized, values] = ops::validate(out, kNames);
  require_quantizable(out, rounding);
  const Argument input = {"x", x};
  ops::require_extents(input, values.span(), "the shape of out's values");
  ops::require_floats(input.name, x.dtype);
  const std::array outputs = ops::parts_of(out, kNames);
  for (const Argument output : outputs) ops::require_contiguous(output);
  ops::require_own_memory(outputs, {&input, 1});
  if (x.device.is_cuda()) {
    cuda::quantize(ops::with_rows(x), quantized, rounding, execution);
  } else {
    in_default_float_mode([&] { cpu::quantize(ops::with_rows(x), quantized, rounding); });
  }
}

void dequantize(const BlockScaled& tensor, const TensorView& out, const Execution& execution) {
  const auto [quantized, values] = ops::validate(tensor);
  ops::require_floats("out", out.dtype);
  require_output({"out", out}, values, "(..., rows, K)", tensor);
  if (out.device.is_cuda()) {
    cuda::dequantize(quantized, ops::with_rows(out), execution);
  } else {
    in_default_float_mode([&] { cpu::dequantize(quantized, ops::with_rows(out)); });
  }
}

void convert_scales(const BlockScaled& tensor, const TensorView& out, const Execution& execution) {
  const auto [quantized, values] = ops::validate(tensor);
  ops::require_codes({"out", out}, scales_dtype_of(tensor.format), tensor.format);
  require_output({"out", out}, ops::scales_shape("data", values, tensor.format, !tensor.swizzled),
                 "(..., rows, blocks)", tensor);
  if (out.device.is_cuda()) {
    cuda::convert_scales(quantized, ops::as_bytes(out), execution);
  } else {
    in_default_float_mode([&] { cpu::convert_scales(quantized, ops::as_bytes(out)); });
  }
}

}  // namespace truetile
