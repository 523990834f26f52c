// The checks of a call's mask and biases.
#include <algorithm>

#include "base/text.hpp"
#include "ops/attention/api.hpp"

namespace truetile::ops {
namespace {

using Sizes = std::array<int64_t, 4>;

Sizes scores_of(const AttentionShape& shape) {
  return {shape.batch, shape.heads, shape.queries, shape.keys};
}

void require_broadcastable(const char* name, std::span<const int64_t> own, const Sizes& scores) {
  const auto fits = [](int64_t size, int64_t wanted) { return size == 1 || size == wanted; };
  if (own.size() > scores.size() ||
      !std::ranges::equal(own, std::span(scores).last(own.size()), fits)) {
    fail(name, " has shape ", own, "; one that broadcasts to (batch, heads, queries, keys) = ",
         std::span<const int64_t>(scores), " is accepted");
  }
}

// With leading axes of size 1.
TensorView with_four_axes(const TensorView& bias) {
  TensorView padded = {bias.data, bias.dtype, bias.device, 4, {1, 1, 1, 1}};
  std::ranges::copy(shape_of(bias), padded.shape.begin() + (4 - bias.rank));
  std::ranges::copy(strides_of(bias), padded.strides.begin() + (4 - bias.rank));
  return padded;
}

void require_bias(Argument bias, int rank, const char* axes, Argument q) {
  require_tensor(bias, rank, axes);
  require_floats(bias.name, bias.view.dtype);
  require_same_device(bias, q);
}

kernels::BiasTable dense_table(Argument bias, const AttentionShape& shape, Argument q) {
  require_bias(bias, bias.view.rank, "(batch, heads, queries, keys)", q);
  require_broadcastable(bias.name, shape_of(bias.view), scores_of(shape));
  const TensorView table = with_four_axes(bias.view);
  return {table.data,
          broadcast_stride(table, 0),
          broadcast_stride(table, 1),
          broadcast_stride(table, 2),
          broadcast_stride(table, 3),
          element_of(table.dtype)};
}

kernels::BiasTable relative_table(Argument bias, const AttentionShape& shape, Argument q) {
  constexpr const char* kAxes = "(heads or 1, queries + keys - 1)";
  const TensorView& table = bias.view;
  const bool shared = table.rank == 2 && table.shape[0] == 1;
  require_shape(bias,
                {shared ? 1 : shape.heads, std::max<int64_t>(shape.queries + shape.keys - 1, 0)},
                kAxes);
  require_bias(bias, 2, kAxes, q);
  if (shape.queries == 0 || shape.keys == 0) return {};
  const int64_t step = table.strides[1];
  return {static_cast<const char*>(table.data) + (shape.queries - 1) * step * size_of(table.dtype),
          0,
          broadcast_stride(table, 0),
          -step,
          step,
          element_of(table.dtype)};
}

}  // namespace

std::optional<kernels::Masking> masking_of(const AttentionInputs& inputs,
                                           const AttentionShape& shape) {
  if (!inputs.mask && !inputs.bias && !inputs.relative_bias) return {};
  if (inputs.packing) {
    fail(inputs.mask   ? "mask"
         : inputs.bias ? "bias"
                       : "relative_bias",
         " is given with packing; it is accepted for a dense batch");
  }
  if (shape.batch > kernels::Reach::kUnbounded || shape.heads > kernels::Reach::kUnbounded) {
    fail("q has shape ", shape_of(inputs.q),
         "; with a mask or a bias, up to 2^29 sequences and heads are accepted");
  }
  const Argument q = {"q", inputs.q};
  kernels::Masking masking;
  if (inputs.mask) {
    const kernels::MaskSizes sizes = validate(*inputs.mask, q);
    const auto [batch, heads, queries, keys] = sizes;
    require_broadcastable("mask", Sizes{batch, heads, queries, keys}, scores_of(shape));
    describe_mask(*inputs.mask, sizes, masking);
    if (masking.elements.intervals && keys != shape.keys)
      fail("mask has intervals of ", keys, " keys; those of k's ", shape.keys, " are accepted");
  }
  if (inputs.bias)
    masking.biases[kernels::kDenseBias] = dense_table({"bias", *inputs.bias}, shape, q);
  if (inputs.relative_bias)
    masking.biases[kernels::kRelativeBias] =
        relative_table({"relative_bias", *inputs.relative_bias}, shape, q);
  return masking;
}

}  // namespace truetile::ops

namespace truetile {

kernels::BiasLines bias_lines(const AttentionShape& shape, const TensorView& gradient,
                              bool relative) {
  using enum kernels::BiasLines::Sharing;
  const auto own = ops::with_four_axes(gradient).shape;
  const bool by_queries = own[2] != shape.queries;
  const bool by_keys = own[3] != shape.keys;
  return {.sharing = relative     ? diagonals
                     : by_queries ? (by_keys ? all : queries)
                                  : (by_keys ? keys : none),
          .batch = static_cast<int>(shape.batch),
          .heads = static_cast<int>(shape.heads),
          .queries = static_cast<int>(shape.queries),
          .keys = static_cast<int>(shape.keys),
          .shared_by_batch = own[0] == 1,
          .shared_by_heads = own[relative ? 2 : 1] == 1};
}

}  // namespace truetile
