#include "cuda/quantize_trial.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "base/text.hpp"
#include "cpu/elements.hpp"
#include "ops/quantize/problem.hpp"

namespace truetile::cuda {
namespace {

using kernels::round_up;
using std::int64_t;

constexpr int64_t kMatrices = 2;
constexpr int64_t kMatrixRows = 163;  // a whole tile of swizzled scales, and part of one

// Both widths end in a partial MX block. Only the first lets kernels move whole vectors.
constexpr std::array<int64_t, 2> kWidths = {144, 38};

struct Tensors {
  TensorView values;
  Quantized quantized;
  TensorView converted_scales;
};

struct QuantizeShape {
  kernels::Format format;
  bool swizzled;
  int64_t columns;
  DType dtype;
};

// Every tensor lies in one buffer of random bytes, all of which is compared, so that a write that
// is missing or astray shows too.
class QuantizeTrial {
 public:
  using Call = std::function<void(const Tensors&)>;

  explicit QuantizeTrial(QuantizeShape shape)
      : shape_(shape),
        slot_bytes_(round_up<int64_t>(kMatrices * kMatrixRows * shape.columns * sizeof(float), 16)),
        memory_(kSlots * slot_bytes_) {
    std::ranges::generate(memory_, [&] { return static_cast<char>(random_()); });
    *tensors_at(memory_.data()).quantized.global_scale = 0.7F;
  }

  // Rows take turns at few bits, which make ties, and at many. Their sizes span the dtype's range
  // from below its subnormals, but most of NVFP4's stay within reach of one global scale.
  void draw_values() {
    const TensorView values = value_rows(memory_);
    const auto [lowest, highest] =
        shape_.dtype == DType::float16 ? std::pair(-26, 15) : std::pair(-140, 127);
    std::vector<float> row(shape_.columns);
    for (int64_t index = 0; index < values.shape[1]; ++index) {
      const bool near_top = shape_.format == kernels::Format::nvfp4 && index % 8 != 0;
      const int exponent = highest - static_cast<int>(index % (near_top ? 19 : highest - lowest));
      const int bits = index % 2 == 0 ? 5 : 22;
      std::uniform_int_distribution mantissa(-(1 << bits), 1 << bits);
      for (float& value : row) {
        const int shrink = index % 3 == 0 ? static_cast<int>(random_() % 32) : 0;
        value = std::ldexp(static_cast<float>(mantissa(random_)), exponent - bits - shrink);
      }
      if (index % 7 == 1) std::fill_n(row.begin(), 32, -0.F);
      if (index % 7 == 2) row[index % shape_.columns] = -cpu::kInfinity;
      if (index % 7 == 3) row[index % shape_.columns] = -NAN;
      cpu::write_row(values, {0, index, 0}, row.data(), 1);
    }
  }

  std::string run(const Placement& place, const Call& backend, const Call& reference) {
    std::vector<char> theirs = memory_;
    place(theirs, [&](char* base) { backend(tensors_at(base)); });
    reference(tensors_at(memory_.data()));
    unify_nans(theirs);
    unify_nans(memory_);
    const auto [got, wanted] = std::ranges::mismatch(theirs, memory_);
    if (got == theirs.end()) return {};
    return text("byte ", got - theirs.begin(), " is ", *got & 0xff, " where the CPU gives ",
                *wanted & 0xff, " (format ", static_cast<int>(shape_.format),
                shape_.swizzled ? ", swizzled, " : ", linear, ", shape_.dtype, ", ", shape_.columns,
                " columns)");
  }

 private:
  static constexpr int kSlots = 5;

  TensorView scales_at(char* data, bool swizzled) const {
    const int64_t blocks = kernels::ceil_div<int64_t>(shape_.columns, block_size(shape_.format));
    return TensorView::contiguous(
        data, DType::uint8,
        {kMatrices, round_up<int64_t>(kMatrixRows, swizzled ? kernels::kSwizzleRows : 1),
         round_up<int64_t>(blocks, swizzled ? kernels::kSwizzleBlocks : 1)});
  }

  Tensors tensors_at(char* base) const {
    const auto slot = [&](int index) { return base + index * slot_bytes_; };
    const int64_t bytes = shape_.columns / elements_per_byte(shape_.format);
    return {TensorView::contiguous(slot(0), shape_.dtype, {kMatrices, kMatrixRows, shape_.columns}),
            {TensorView::contiguous(slot(1), DType::uint8, {kMatrices, kMatrixRows, bytes}),
             scales_at(slot(2), shape_.swizzled), shape_.format, shape_.swizzled,
             reinterpret_cast<float*>(slot(3))},
            scales_at(slot(4), !shape_.swizzled)};
  }

  // As cpu::read_row() takes them.
  TensorView value_rows(std::vector<char>& memory) const {
    return TensorView::contiguous(tensors_at(memory.data()).values.data, shape_.dtype,
                                  {1, kMatrices * kMatrixRows, 1, shape_.columns});
  }

  // The sign and payload of a dequantised NaN are the hardware's choice.
  void unify_nans(std::vector<char>& memory) const {
    const TensorView values = value_rows(memory);
    std::vector<float> row(shape_.columns);
    for (int64_t index = 0; index < values.shape[1]; ++index) {
      cpu::read_row(values, {0, index, 0}, row.data(), 1);
      std::ranges::replace_if(row, [](float value) { return std::isnan(value); }, NAN);
      cpu::write_row(values, {0, index, 0}, row.data(), 1);
    }
  }

  QuantizeShape shape_;
  int64_t slot_bytes_;  // room for any one tensor
  std::vector<char> memory_;
  std::minstd_rand random_;
};

template <class Attempt>
std::string first_quantize_fault(std::initializer_list<DType> dtypes, Attempt attempt) {
  using enum kernels::Format;
  for (const kernels::Format format : {mxfp8, mxfp8_e5m2, mxfp4, nvfp4}) {
    for (const DType dtype : dtypes) {
      for (const int64_t columns : kWidths) {
        for (const bool swizzled : {false, true}) {
          std::string fault = attempt(QuantizeTrial({format, swizzled, columns, dtype}));
          if (!fault.empty()) return fault;
        }
      }
    }
  }
  return {};
}

std::string try_reader(const Placement& place, std::initializer_list<DType> dtypes,
                       TensorView Tensors::* out, const QuantizedReader& backend,
                       const QuantizedReader& reference) {
  const auto call_of = [out](const QuantizedReader& read) {
    return [read, out](const Tensors& tensors) { read(tensors.quantized, tensors.*out); };
  };
  return first_quantize_fault(dtypes, [&](QuantizeTrial trial) {
    return trial.run(place, call_of(backend), call_of(reference));
  });
}

}  // namespace

std::string try_quantize(const Placement& place, DType dtype, const QuantizeBackend& backend) {
  const auto call_of = [](const QuantizeBackend& quantize) {
    return [quantize](const Tensors& tensors) {
      // Rounding and layout do not interact, so they need not be crossed.
      quantize(tensors.values, tensors.quantized,
               tensors.quantized.swizzled ? Rounding::floor : Rounding::rceil);
    };
  };
  return first_quantize_fault({dtype}, [&](QuantizeTrial trial) {
    trial.draw_values();
    return trial.run(place, call_of(backend), call_of(cpu::quantize));
  });
}

std::string try_dequantize(const Placement& place, const QuantizedReader& backend) {
  return try_reader(place, {DType::bfloat16, DType::float16, DType::float32}, &Tensors::values,
                    backend, cpu::dequantize);
}

std::string try_convert_scales(const Placement& place, const QuantizedReader& backend) {
  return try_reader(place, {DType::bfloat16}, &Tensors::converted_scales, backend,
                    cpu::convert_scales);
}

}  // namespace truetile::cuda
