#include "ops/quantize/api.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/integers.hpp"
#include "base/text.hpp"

namespace truetile::ops {
namespace {

// Only an empty or expanded tensor gets near it. Below it, padding a size cannot overflow.
constexpr int64_t kMaxSize = int64_t{1} << 60;

int block_bytes(Format format) { return block_size(format) / elements_per_byte(format); }

// (..., blocks, bytes of a block), as gpt-oss stores its weights.
bool is_split(const BlockScaled& tensor) {
  const TensorView& data = tensor.data;
  return !tensor.swizzled && !has_float_scales(tensor.format) && data.rank > 1 &&
         data.rank == tensor.scales.rank + 1 &&
         data.shape[data.rank - 1] == block_bytes(tensor.format);
}

TensorView join_blocks(Argument data) {
  TensorView joined = data.view;
  const int bytes = --joined.rank;
  const int blocks = bytes - 1;
  constexpr const char* kWhat = "the length of a row";
  if (data.view.size() > 0 && joined.shape[blocks] > 1 &&
      joined.strides[blocks] !=
          checked_product(kWhat, {joined.shape[bytes], joined.strides[bytes]})) {
    fail(data.name, " has shape ", shape_of(data.view), " and strides ", strides_of(data.view),
         "; only blocks that follow each other without a gap are accepted");
  }
  joined.shape[blocks] = checked_product(kWhat, {joined.shape[blocks], joined.shape[bytes]});
  joined.strides[blocks] = joined.strides[bytes];
  return joined;
}

// Repacked codes have a dtype and shape of their own, so that nothing takes them for plain ones.
bool is_repacked(const BlockScaled& tensor) {
  const TensorView& data = tensor.data;
  return data.dtype == DType::int32 && tensor.swizzled && kernels::can_repack(tensor.format) &&
         data.rank > 2 && data.shape[data.rank - 1] == kernels::kRepackedBytes / sizeof(int32_t);
}

TensorView bytes_of_words(Argument data) {
  TensorView bytes = join_blocks(data);
  const int last = bytes.rank - 1;
  if (bytes.size() > 0 && bytes.strides[last] != 1)
    fail(data.name, " has strides ", strides_of(data.view), "; a last stride of 1 is accepted");
  bytes.dtype = DType::uint8;
  for (int axis = 0; axis <= last; ++axis) {
    int64_t& count = axis == last ? bytes.shape[axis] : bytes.strides[axis];
    count = checked_product("the size of a row", {count, size_of(DType::int32)});
  }
  return bytes;
}

// Returns the scales in the `expected` shape. Swizzled ones may come flat, as torchao makes them.
TensorView validate_scales(Argument scales, Shape expected, Shape values, const BlockScaled& of) {
  TensorView view = scales.view;
  if (std::ranges::equal(shape_of(view), expected.span())) return view;
  if (!of.swizzled) {
    fail(scales.name, " has shape ", shape_of(view), "; ", expected.span(),
         " is accepted as the linear scales of ", name_of(of.format), " values of shape ",
         values.span());
  }
  Shape flat(expected.span().first(expected.rank - 1));
  flat.from_end(0) =
      checked_product("the count of scales", {expected.from_end(1), expected.from_end(0)});
  if (!std::ranges::equal(shape_of(view), flat.span())) {
    fail(scales.name, " has shape ", shape_of(view), "; ", expected.span(), " or ", flat.span(),
         " is accepted as the swizzled scales of ", name_of(of.format), " values of shape ",
         values.span());
  }
  const int blocks = view.rank++;
  view.shape = expected.sizes;
  view.strides[blocks] = view.strides[blocks - 1];
  view.strides[blocks - 1] =
      checked_product("the stride of scales", {view.shape[blocks], view.strides[blocks]});
  return view;
}

Shape validate_shape(const char* name, std::span<const int64_t> shape) {
  if (shape.empty() || shape.size() > TensorView::kMaxRank ||
      std::ranges::any_of(shape, [](int64_t size) { return size < 0 || size > kMaxSize; })) {
    fail(name, " has shape ", shape, "; 1 to 8 axes, each of size 0 to 2^60, are accepted");
  }
  return Shape(shape);
}

// The shapes that hold `values`, which an error calls `name`.
Shape data_shape(const char* name, Shape values, Format format) {
  const int per_byte = elements_per_byte(format);
  if (values.from_end(0) % per_byte != 0) {
    fail(name, " has shape ", values.span(), "; ", name_of(format),
         " packs two values in a byte, so an even last axis is accepted");
  }
  values.from_end(0) /= per_byte;
  return values;
}

Shape scales_shape(const char* name, Shape values, Format format, bool swizzled) {
  if (swizzled && has_float_scales(format)) {
    fail("format is ", name_of(format),
         ", whose float32 scales have no swizzled layout; only linear scales are accepted");
  }
  if (swizzled && values.rank < 2) {
    fail(name, " has 1 axis; swizzled scales need rows, so 2 or more are accepted");
  }
  int64_t& blocks = values.from_end(0);
  blocks = format == Format::fp8_rowwise ? 1 : ceil_div<int64_t>(blocks, block_size(format));
  if (values.rank > 1) {
    values.from_end(1) = ceil_div<int64_t>(values.from_end(1), kernels::info_of(format).block_rows);
  }
  if (swizzled) {
    blocks = round_up<int64_t>(blocks, kernels::kSwizzleBlocks);
    values.from_end(1) = round_up<int64_t>(values.from_end(1), kernels::kSwizzleRows);
  }
  return values;
}

// Data and scales come in a dtype of their `own`, or if that is narrow, as uint8.
void require_codes(Argument tensor, DType own, Format format) {
  if (own == DType::float32) return require_dtype(tensor, own);
  if (tensor.view.dtype != own && tensor.view.dtype != DType::uint8) {
    fail(tensor.name, " has dtype ", tensor.view.dtype, "; ", own, " and uint8 are accepted for ",
         name_of(format));
  }
}

// As back ends take them: a vector is a matrix of one row.
TensorView with_rows(const TensorView& tensor) {
  if (tensor.rank > 1) return tensor;
  const int64_t columns = tensor.shape[0];
  return {tensor.data, tensor.dtype, tensor.device, 2, {1, columns}, {columns, tensor.strides[0]}};
}

// Floats stay as they are.
TensorView as_bytes(TensorView tensor) {
  if (tensor.dtype != DType::float32) tensor.dtype = DType::uint8;
  return with_rows(tensor);
}

std::vector<int64_t> to_vector(const Shape& shape) {
  return {shape.span().begin(), shape.span().end()};
}

}  // namespace

ValidBlockScaled validate(const BlockScaled& tensor, PartNames names) {
  const auto [data, scales, global_scale] = parts_of(tensor, names);
  require_tensor(data, data.view.rank, "(..., rows, K)");
  require_tensor(scales, scales.view.rank, "(..., rows, blocks)");
  const bool repacked = is_repacked(tensor);
  if (!repacked) require_codes(data, data_dtype_of(tensor.format), tensor.format);
  require_codes(scales, scales_dtype_of(tensor.format), tensor.format);
  require_same_device(scales, data);

  const Format format = tensor.format;
  if (tensor.global_scale && has_float_scales(format)) {
    fail(global_scale.name, " is given; ", name_of(format),
         " accepts none, so multiply it into the scales");
  }
  TensorView bytes = is_split(tensor) ? join_blocks(data) : data.view;
  if (repacked) bytes = bytes_of_words(data);
  Shape values = validate_shape(data.name, shape_of(bytes));
  values.from_end(0) *= elements_per_byte(format);
  const Shape expected = scales_shape(data.name, values, tensor.format, tensor.swizzled);
  const bool for_each_matrix = tensor.global_scale && values.rank == 3 &&
                               global_scale.view.rank == 1 && global_scale.view.shape[0] != 1;
  if (for_each_matrix) {
    require_tensor(global_scale, 1, "(E,)");
    require_layout(global_scale, {{values.sizes[0]}, "one element, or (E,)", DType::float32}, data);
  } else if (tensor.global_scale) {
    validate_scalar(global_scale, data);
  }
  return {{.data = as_bytes(bytes),
           .scales = as_bytes(validate_scales(scales, expected, values, tensor)),
           .format = format,
           .swizzled = tensor.swizzled,
           .global_scale = static_cast<float*>(global_scale.view.data),
           .repacked = repacked,
           .global_scale_stride = for_each_matrix ? global_scale.view.strides[0] : 0},
          values};
}

ValidBlockScaled Quantize::out() const {
  return ops::validate(
      {data.argument().view, scales.argument().view, format, swizzled, global_scale.view},
      {data.field.name, scales.field.name, global_scale.field.name});
}

ScaleChoice Quantize::choice() const {
  if (!calibrated) return {rounding};
  if (format != Format::nvfp4) {
    fail("global_scale is given; only nvfp4 accepts one, and format is ", name_of(format));
  }
  if (const auto* const tensor = std::get_if<TensorView>(&*calibrated)) {
    return {rounding, {.address = validate_scalar({"global_scale", *tensor}, {"x", x})}};
  }
  const float number = std::get<float>(*calibrated);
  if (number <= 0 || !std::isfinite(number)) {
    fail("global_scale is ", number, " as a float32; a positive, finite number is accepted");
  }
  return {rounding, {.number = number}};
}

TensorView Quantize::validate() {
  const Argument input = {"x", x};
  const bool nvfp4 = format == Format::nvfp4;
  if (data.view) {  // which may have any of the shapes that a BlockScaled may
    const auto [quantized, values] = out();
    if (quantized.repacked) fail("out.data is repacked; only plain codes are accepted");
    require_shape(input, values, "the shape of out's values");
    if (global_scale.view.has_value() != nvfp4) {
      fail("out.global_scale is ", nvfp4 ? "absent" : "given", "; quantising to ", name_of(format),
           nvfp4 ? " writes one" : " writes none");
    }
    if (nvfp4) require_one_element(global_scale.argument());
    for (const Result* part : {&data, &scales}) {
      require_contiguous(part->argument());
      require_same_device(part->argument(), input);
    }
  } else {
    const Shape values = validate_shape("x", shape_of(x));
    require_tensor(input, x.rank, "(..., K)");
    data.expect({data_shape("x", values, format), "", data_dtype_of(format)}, input);
    scales.expect({scales_shape("x", values, format, swizzled), "", scales_dtype_of(format)},
                  input);
    if (nvfp4) global_scale.expect({Shape(std::span<const int64_t>()), "", DType::float32}, input);
  }
  if (scales_dtype_of(format) != DType::float8_e8m0fnu && rounding == Rounding::floor) {
    fail("rounding is 'floor'; ", name_of(format),
         " scales are not powers of two, so only the default is accepted");
  }
  choice();
  require_floats(input.name, x.dtype);
  return with_rows(x);
}

Quantized Dequantize::validate() {
  const auto [quantized, values] = ops::validate(tensor);
  require_floats("out", dtype);
  out.expect({values, "(..., rows, K)", dtype, true}, {"data", tensor.data});
  return quantized;
}

void Dequantize::cpu(const Quantized& problem) const {
  cpu::dequantize(problem, with_rows(out.argument().view));
}

void Dequantize::gpu(const Quantized& problem, gpu::Launches& launches) const {
  gpu::dequantize(problem, with_rows(out.argument().view), launches);
}

Quantized ConvertScales::validate() {
  const auto [quantized, values] = ops::validate(tensor);
  if (out.view) require_codes(out.argument(), scales_dtype_of(tensor.format), tensor.format);
  const Shape shape = scales_shape("data", values, tensor.format, !tensor.swizzled);
  out.expect({shape, "(..., rows, blocks)", out.view.value_or(tensor.scales).dtype, true},
             {"data", tensor.data});
  return quantized;
}

void ConvertScales::cpu(const Quantized& problem) const {
  cpu::convert_scales(problem, as_bytes(out.argument().view));
}

void ConvertScales::gpu(const Quantized& problem, gpu::Launches& launches) const {
  gpu::convert_scales(problem, as_bytes(out.argument().view), launches);
}

Quantized Repack::validate() {
  using kernels::kRepackedBytes;
  const auto [quantized, values] = ops::validate(tensor);
  const Format format = tensor.format;
  if (!kernels::can_repack(format)) {
    fail("format is ", name_of(format), "; mxfp8, mxfp4 and nvfp4 are accepted for repacking");
  }
  Shape shape = data_shape("data", values, format);
  if (shape.rank < 2 || shape.rank == TensorView::kMaxRank ||
      shape.from_end(0) % kRepackedBytes != 0) {
    fail("data holds values of shape ", values.span(),
         "; 2 to 7 axes, and rows of a multiple of 16 bytes, are accepted for repacking");
  }
  if (quantized.repacked) {
    if (out.view) require_codes(out.argument(), data_dtype_of(format), format);
    const DType dtype = out.view ? out.view->dtype : data_dtype_of(format);
    out.expect({shape, "(..., rows, bytes)", dtype, true}, {"data", tensor.data});
  } else {
    shape.from_end(0) /= kRepackedBytes;
    shape.sizes[shape.rank++] = kRepackedBytes / sizeof(int32_t);
    out.expect({shape, "(..., rows, bytes / 16, 4)", DType::int32, true}, {"data", tensor.data});
  }
  return quantized;
}

TensorView Repack::out_bytes() const {
  const Argument codes = out.argument();
  return codes.view.dtype == DType::int32 ? bytes_of_words(codes) : as_bytes(codes.view);
}

}  // namespace truetile::ops

namespace truetile {
namespace {

struct FormatTraits {
  std::string_view name;
  DType data;
  DType scales;
};

// In the order of Format.
constexpr std::array<FormatTraits, 7> kFormats = {{
    {"mxfp8", DType::float8_e4m3fn, DType::float8_e8m0fnu},
    {"mxfp8_e5m2", DType::float8_e5m2, DType::float8_e8m0fnu},
    {"mxfp4", DType::float4_e2m1fn_x2, DType::float8_e8m0fnu},
    {"nvfp4", DType::float4_e2m1fn_x2, DType::float8_e4m3fn},
    {"fp8_1x128", DType::float8_e4m3fn, DType::float32},
    {"fp8_128x128", DType::float8_e4m3fn, DType::float32},
    {"fp8_rowwise", DType::float8_e4m3fn, DType::float32},
}};

constexpr const char* kAccepted =
    "; 'mxfp8', 'mxfp8_e5m2', 'mxfp4', 'nvfp4', 'fp8_1x128', 'fp8_128x128' and 'fp8_rowwise' are "
    "accepted";

const FormatTraits& traits_of(Format format) {
  const auto index = static_cast<std::size_t>(format);
  if (index >= kFormats.size()) fail("format is ", index, kAccepted);
  return kFormats[index];
}

void quantize_into(const BlockScaled& out, ops::Quantize op, const Execution& execution) {
  op.data.view = out.data;
  op.scales.view = out.scales;
  op.global_scale.view = out.global_scale;
  dispatch::run(op, execution);
}

}  // namespace

std::string_view name_of(Format format) { return traits_of(format).name; }
DType data_dtype_of(Format format) { return traits_of(format).data; }
DType scales_dtype_of(Format format) { return traits_of(format).scales; }

Format parse_format(std::string_view name, const char* argument) {
  for (std::size_t index = 0; index < kFormats.size(); ++index) {
    if (kFormats[index].name == name) return static_cast<Format>(index);
  }
  fail(argument, " is '", name, "'", kAccepted);
}

Rounding parse_rounding(std::string_view name) {
  if (name == "rceil") return Rounding::rceil;
  if (name == "floor") return Rounding::floor;
  fail("rounding is '", name, "'; 'rceil' and 'floor' are accepted");
}

BlockScaledStorage storage_for(std::span<const int64_t> shape, Format format, bool swizzled) {
  const ops::Shape values = ops::validate_shape("x", shape);
  return {.data_shape = ops::to_vector(ops::data_shape("x", values, format)),
          .scales_shape = ops::to_vector(ops::scales_shape("x", values, format, swizzled)),
          .data_dtype = data_dtype_of(format),
          .scales_dtype = scales_dtype_of(format),
          .needs_global_scale = format == Format::nvfp4};
}

std::vector<int64_t> value_shape(const BlockScaled& tensor) {
  return ops::to_vector(ops::validate(tensor).values);
}

void quantize(const TensorView& x, const BlockScaled& out, Rounding rounding,
              const Execution& execution) {
  quantize_into(out, {x, out.format, rounding, out.swizzled}, execution);
}

void quantize_calibrated(const TensorView& x, const BlockScaled& out,
                         const std::variant<float, TensorView>& global_scale,
                         const Execution& execution) {
  quantize_into(out, {x, out.format, Rounding::rceil, out.swizzled, global_scale}, execution);
}

void dequantize(const BlockScaled& tensor, const TensorView& out, const Execution& execution) {
  ops::Dequantize op = {tensor, out.dtype};
  op.out.view = out;
  dispatch::run(op, execution);
}

void convert_scales(const BlockScaled& tensor, const TensorView& out, const Execution& execution) {
  ops::ConvertScales op = {tensor};
  op.out.view = out;
  dispatch::run(op, execution);
}

}  // namespace truetile
