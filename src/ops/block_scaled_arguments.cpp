#include "ops/block_scaled_arguments.hpp"

#include <algorithm>

#include "base/checked.hpp"

namespace truetile::ops {
namespace {

using std::int64_t;

// Only an empty or expanded tensor gets near it. Below it, padding a size cannot overflow.
constexpr int64_t kMaxSize = int64_t{1} << 60;

int block_bytes(Format format) {
  return block_size(kernel_format(format)) / elements_per_byte(kernel_format(format));
}

// (..., blocks, bytes of a block), as gpt-oss stores its weights.
bool is_split(const BlockScaled& tensor) {
  const TensorView& data = tensor.data;
  return !tensor.swizzled && data.rank > 1 && data.rank == tensor.scales.rank + 1 &&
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

}  // namespace

Shape::Shape(std::span<const int64_t> from) : rank(static_cast<int>(from.size())) {
  std::ranges::copy(from, sizes.begin());
}

Shape validate_shape(const char* name, std::span<const int64_t> shape) {
  if (shape.empty() || shape.size() > TensorView::kMaxRank ||
      std::ranges::any_of(shape, [](int64_t size) { return size < 0 || size > kMaxSize; })) {
    fail(name, " has shape ", shape, "; 1 to 8 axes, each of size 0 to 2^60, are accepted");
  }
  return Shape(shape);
}

Shape data_shape(const char* name, Shape values, Format format) {
  const int per_byte = elements_per_byte(kernel_format(format));
  if (values.from_end(0) % per_byte != 0) {
    fail(name, " has shape ", values.span(), "; ", name_of(format),
         " packs two values in a byte, so an even last axis is accepted");
  }
  values.from_end(0) /= per_byte;
  return values;
}

Shape scales_shape(const char* name, Shape values, Format format, bool swizzled) {
  if (swizzled && values.rank < 2) {
    fail(name, " has 1 axis; swizzled scales need rows, so 2 or more are accepted");
  }
  int64_t& blocks = values.from_end(0);
  blocks = kernels::ceil_div<int64_t>(blocks, block_size(kernel_format(format)));
  if (swizzled) {
    blocks = kernels::round_up<int64_t>(blocks, kernels::kSwizzleBlocks);
    values.from_end(1) = kernels::round_up<int64_t>(values.from_end(1), kernels::kSwizzleRows);
  }
  return values;
}

std::array<Argument, 3> parts_of(const BlockScaled& tensor, PartNames names) {
  return {{{names.data, tensor.data},
           {names.scales, tensor.scales},
           optional_argument(names.global_scale, tensor.global_scale)}};
}

ValidBlockScaled validate(const BlockScaled& tensor, PartNames names) {
  const auto [data, scales, global_scale] = parts_of(tensor, names);
  require_tensor(data, data.view.rank, "(..., rows, K)");
  require_tensor(scales, scales.view.rank, "(..., rows, blocks)");
  require_codes(data, data_dtype_of(tensor.format), tensor.format);
  require_codes(scales, scales_dtype_of(tensor.format), tensor.format);
  require_same_device(scales, data);

  const kernels::Format format = kernel_format(tensor.format);
  const TensorView bytes = is_split(tensor) ? join_blocks(data) : data.view;
  Shape values = validate_shape(data.name, shape_of(bytes));
  values.from_end(0) *= elements_per_byte(format);
  const Shape expected = scales_shape(data.name, values, tensor.format, tensor.swizzled);
  return {{.data = as_bytes(bytes),
           .scales = as_bytes(validate_scales(scales, expected, values, tensor)),
           .format = format,
           .swizzled = tensor.swizzled,
           .global_scale = tensor.global_scale ? validate_scalar(global_scale, data) : nullptr},
          values};
}

void require_codes(Argument tensor, DType own, Format format) {
  if (tensor.view.dtype != own && tensor.view.dtype != DType::uint8) {
    fail(tensor.name, " has dtype ", tensor.view.dtype, "; ", own, " and uint8 are accepted for ",
         name_of(format));
  }
}

TensorView with_rows(const TensorView& tensor) {
  if (tensor.rank > 1) return tensor;
  const int64_t columns = tensor.shape[0];
  return {tensor.data, tensor.dtype, tensor.device, 2, {1, columns}, {columns, tensor.strides[0]}};
}

TensorView as_bytes(TensorView tensor) {
  tensor.dtype = DType::uint8;
  return with_rows(tensor);
}

}  // namespace truetile::ops
