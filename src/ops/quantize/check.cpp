// The small, awkward problems on which the quantising kernels prove themselves, bit for bit.
#include <algorithm>
#include <cmath>

#include "base/text.hpp"
#include "dispatch/self_check.hpp"
#include "ops/quantize/problem.hpp"

namespace truetile::gpu {
namespace {

constexpr int64_t kMatrices = 2;
constexpr int64_t kMatrixRows = 163;  // a whole tile of swizzled scales, and part of one

// Both widths end in a partial MX block. Only the first lets kernels move whole vectors.
constexpr std::array<int64_t, 2> kWidths = {144, 38};

struct QuantizeTensors {
  TensorView values;
  Quantized quantized;
  TensorView converted_scales;
};

struct QuantizeCase {
  Format format;
  bool swizzled;
  int64_t columns;
  DType dtype;
};

using QuantizeCall = std::function<void(const QuantizeTensors&)>;

// Rows take turns at few bits, which make ties, and at many. Their sizes span the dtype's range
// from below its subnormals, but most of NVFP4's stay within reach of one global scale.
void draw_hard_values(CheckCase& check, const CheckCase::Tensor& values, const QuantizeCase& each) {
  const auto [lowest, highest] =
      each.dtype == DType::float16 ? std::pair(-26, 15) : std::pair(-140, 127);
  std::vector<float> row(each.columns);
  for (int64_t index = 0; index < kMatrices * kMatrixRows; ++index) {
    const bool near_top = each.format == Format::nvfp4 && index % 8 != 0;
    const int exponent = highest - static_cast<int>(index % (near_top ? 19 : highest - lowest));
    const int bits = index % 2 == 0 ? 5 : 22;
    std::uniform_int_distribution mantissa(-(1 << bits), 1 << bits);
    for (float& value : row) {
      const int shrink = index % 3 == 0 ? static_cast<int>(check.random() % 32) : 0;
      value = std::ldexp(static_cast<float>(mantissa(check.random)), exponent - bits - shrink);
    }
    if (index % 7 == 1) std::fill_n(row.begin(), 32, -0.F);
    if (index % 7 == 2) row[index % each.columns] = -INFINITY;
    if (index % 7 == 3) row[index % each.columns] = -NAN;
    check.write(values, row, index * each.columns);
  }
}

std::string check_quantize_case(const Placement& place, const QuantizeCase& each,
                                const QuantizeCall& backend, const QuantizeCall& cpu) {
  CheckCase check(text(name_of(each.format), each.swizzled ? ", swizzled, " : ", linear, ",
                       each.dtype, ", ", each.columns, " columns"));
  const auto add_scales = [&](bool swizzled) {
    const int64_t blocks = ceil_div<int64_t>(each.columns, block_size(each.format));
    return check.add_bytes(
        DType::uint8,
        {kMatrices, round_up<int64_t>(kMatrixRows, swizzled ? kernels::kSwizzleRows : 1),
         round_up<int64_t>(blocks, swizzled ? kernels::kSwizzleBlocks : 1)});
  };
  const auto values = check.add(each.dtype, {kMatrices, kMatrixRows, each.columns});
  const auto data = check.add_bytes(
      DType::uint8, {kMatrices, kMatrixRows, each.columns / elements_per_byte(each.format)});
  const auto scales = add_scales(each.swizzled);
  const auto converted = add_scales(!each.swizzled);
  const auto global_scale = check.add(std::vector{0.7F});
  draw_hard_values(check, values, each);
  check.expect("values", values, {});  // the sign and payload of a NaN are the hardware's choice
  const auto by = [&](const QuantizeCall& call) {
    return [&](char* base) {
      call({values.at(base),
            {data.at(base), scales.at(base), each.format, each.swizzled,
             global_scale.data<float>(base)},
            converted.at(base)});
    };
  };
  return check.run(place, by(backend), by(cpu));
}

std::string check_quantize_cases(const Placement& place, std::initializer_list<DType> dtypes,
                                 const QuantizeCall& backend, const QuantizeCall& cpu) {
  std::vector<QuantizeCase> cases;
  for (const Format format : kernels::kFormats) {
    for (const DType dtype : dtypes) {
      for (const int64_t columns : kWidths) {
        for (const bool swizzled : {false, true})
          cases.push_back({format, swizzled, columns, dtype});
      }
    }
  }
  return first_fault(cases, [&](const QuantizeCase& each) {
    return check_quantize_case(place, each, backend, cpu);
  });
}

QuantizeCall reading(const QuantizedReader& read, TensorView QuantizeTensors::* out) {
  return [read, out](const QuantizeTensors& tensors) { read(tensors.quantized, tensors.*out); };
}

}  // namespace

std::string check_quantize(const Placement& place, DType dtype, const QuantizeBackend& backend) {
  const auto call_of = [](const QuantizeBackend& quantize) {
    return [quantize](const QuantizeTensors& tensors) {
      // Rounding and layout do not interact, so they need not be crossed.
      quantize(tensors.values, tensors.quantized,
               tensors.quantized.swizzled ? Rounding::floor : Rounding::rceil);
    };
  };
  return check_quantize_cases(place, {dtype}, call_of(backend), call_of(cpu::quantize));
}

std::string check_dequantize(const Placement& place, const QuantizedReader& backend) {
  constexpr auto kOut = &QuantizeTensors::values;
  return check_quantize_cases(place, {DType::bfloat16, DType::float16, DType::float32},
                              reading(backend, kOut), reading(cpu::dequantize, kOut));
}

std::string check_convert_scales(const Placement& place, const QuantizedReader& backend) {
  constexpr auto kOut = &QuantizeTensors::converted_scales;
  return check_quantize_cases(place, {DType::bfloat16}, reading(backend, kOut),
                              reading(cpu::convert_scales, kOut));
}

}  // namespace truetile::gpu
