#include "cpu/elements.hpp"

#include "attention/params.hpp"
#include "base/floats.hpp"
#include "base/minifloats.hpp"
#include "ops/attention/problem.hpp"

namespace truetile::cpu {
namespace {

using std::uint16_t;
using std::uint8_t;

float unchanged(float value) { return value; }
float from_e4m3(uint8_t code) { return decode_element(Format::mxfp8, code); }
uint8_t to_e4m3(float value) { return encode(kernels::kE4M3, value); }

template <auto kConvert, class From, class To>
void convert(const From* from, int64_t from_step, To* to, int64_t to_step, int64_t count) {
  if (from_step == 1 && to_step == 1) {  // spelled out so that it vectorises
    for (int64_t i = 0; i < count; ++i) to[i] = kConvert(from[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * to_step] = kConvert(from[i * from_step]);
  }
}

template <class T>
T* row_start(const TensorView& tensor, RowIndex index) {
  return static_cast<T*>(tensor.data) + index.batch * tensor.strides[0] +
         index.row * tensor.strides[1] + index.head * tensor.strides[2];
}

}  // namespace

void read_row(const TensorView& tensor, RowIndex index, float* floats, int64_t step) {
  const int64_t stride = tensor.strides[3];
  const int64_t count = tensor.shape[3];
  if (tensor.dtype == DType::float32) {
    convert<unchanged>(row_start<float>(tensor, index), stride, floats, step, count);
  } else if (tensor.dtype == DType::float16) {
    convert<from_float16>(row_start<uint16_t>(tensor, index), stride, floats, step, count);
  } else if (tensor.dtype == DType::float8_e4m3fn) {
    convert<from_e4m3>(row_start<uint8_t>(tensor, index), stride, floats, step, count);
  } else {
    convert<from_bfloat16>(row_start<uint16_t>(tensor, index), stride, floats, step, count);
  }
}

void write_row(const TensorView& tensor, RowIndex index, const float* floats, int64_t step) {
  const int64_t stride = tensor.strides[3];
  const int64_t count = tensor.shape[3];
  if (tensor.dtype == DType::float32) {
    convert<unchanged>(floats, step, row_start<float>(tensor, index), stride, count);
  } else if (tensor.dtype == DType::float16) {
    convert<to_float16>(floats, step, row_start<uint16_t>(tensor, index), stride, count);
  } else if (tensor.dtype == DType::float8_e4m3fn) {
    convert<to_e4m3>(floats, step, row_start<uint8_t>(tensor, index), stride, count);
  } else {
    convert<to_bfloat16>(floats, step, row_start<uint16_t>(tensor, index), stride, count);
  }
}

void write_residual(const TensorView& residual, RowIndex index, DType dtype, const float* floats,
                    int64_t step) {
  auto* const bytes = row_start<uint8_t>(swap_rows_and_heads(residual), index);
  const kernels::Element element = element_of(dtype);
  for (int64_t i = 0; i < residual.shape[3]; ++i)
    bytes[i] = kernels::residual_of(floats[i * step], element);
}

void add_residual(const TensorView& residual, RowIndex index, DType dtype, float* rounded) {
  const auto* const bytes = row_start<uint8_t>(swap_rows_and_heads(residual), index);
  const kernels::Element element = element_of(dtype);
  for (int64_t i = 0; i < residual.shape[3]; ++i)
    rounded[i] = kernels::with_residual(rounded[i], kernels::u32{bytes[i]} << 24, element);
}

float float_at(const void* data, int64_t index, kernels::Element element) {
  if (element == kernels::Element::float32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return element == kernels::Element::float16 ? from_float16(bits) : from_bfloat16(bits);
}

float lookup(const kernels::HeadTable& table, int64_t batch, int64_t head) {
  return float_at(table.data, batch * table.batch_stride + head * table.head_stride, table.element);
}

float lookup(const kernels::HeadScale& factor, int64_t request, int64_t kv_head) {
  return factor.constant *
         (factor.table.data != nullptr ? lookup(factor.table, request, kv_head) : 1);
}

}  // namespace truetile::cpu
