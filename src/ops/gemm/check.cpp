// How a GEMM kernel proves itself on the cases that it names.
#include "ops/gemm/check.hpp"

#include <cmath>

#include "base/text.hpp"

namespace truetile::gpu {
namespace {

// The padding of the result's rows stays NaN.
class GemmCheck {
 public:
  explicit GemmCheck(const GemmCase& each)
      : case_(each), check_(text("M ", each.m, ", N ", each.n, ", K ", each.k)) {
    CheckOperands operands(check_, each.swizzled);
    a_ = operands.add(each.a, {1, each.m, each.k}, each.steepness);
    b_ = operands.add(each.b, {1, each.n, each.k}, -each.steepness, each.repacked);
    if (each.bias) bias_ = operands.add(*each.bias, {1, 1, each.n}).data;
    out_ = check_.add(each.out, {each.m + 1, round_up<int64_t>(each.n + 1, 8)});
    check_.expect(
        "out", out_,
        {.of_element = each.out == DType::float32 ? 0 : 0x1p-7F, .of_rms = each.tolerance});
  }

  std::string run(const Placement& place, const GemmBackend& backend) {
    return check_.run(
        place, [&](char* base) { backend(problem_at(base), out_at(base), case_.splits); },
        [&](char* base) {
          if (case_.writes) cpu::scaled_mm(problem_at(base), out_at(base));
        });
  }

 private:
  ScaledMmProblem problem_at(char* base) const {
    ScaledMmProblem problem = {.m = case_.m,
                               .n = case_.n,
                               .k = case_.k,
                               .a = a_.matrix_at(base),
                               .b = std::get<Quantized>(b_.matrix_at(base)),
                               .alpha = 0.3F};
    if (case_.bias) problem.bias = TensorView::contiguous(bias_.data(base), *case_.bias, {case_.n});
    return problem;
  }

  TensorView out_at(char* base) const {
    TensorView out = out_.at(base);
    out.shape[0] = case_.m;
    out.shape[1] = case_.n;
    return out;
  }

  const GemmCase& case_;
  CheckCase check_;
  CheckOperand a_;
  CheckOperand b_;
  CheckCase::Tensor bias_;
  CheckCase::Tensor out_;
};

}  // namespace

Operand CheckOperand::at(char* base) const {
  if (!format) return data.at(base);
  const bool has_global_scales = format == Format::nvfp4;
  return Quantized{data.at(base),
                   scales.at(base),
                   *format,
                   swizzled,
                   has_global_scales ? global_scales.data<float>(base) : nullptr,
                   repacked,
                   has_global_scales ? 1 : 0};
}

Operand CheckOperand::matrix_at(char* base) const {
  return std::visit([](const auto& all) -> Operand { return cpu::matrix_at(all, 0); }, at(base));
}

CheckOperand CheckOperands::add(std::variant<Format, DType> type, Size size, int slope,
                                bool repacked) {
  if (const auto* const format = std::get_if<Format>(&type)) {
    return has_float_scales(*format) ? add_float_scaled(*format, size, slope)
                                     : add_block_scaled(*format, size, slope, repacked);
  }
  const CheckCase::Tensor tensor =
      check_.add(std::get<DType>(type), {size.matrices, size.rows, size.columns});
  check_.write(tensor, random_rows(size, slope));
  return {tensor};
}

std::vector<float> CheckOperands::random_rows(Size size, int slope) {
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<float> values(size.matrices * size.rows * size.columns);
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const int64_t block = i % size.columns / 32;
    const int exponent =
        static_cast<int>(i / size.columns % 3 + (block > 8 ? (block % 3 - 1) * slope : 0));
    values[i] = std::ldexp(uniform(check_.random), exponent);
  }
  return values;
}

// Later matrices are smaller, which shows a global scale that is read from the wrong place.
void CheckOperands::fill(const CheckOperand& operand, Size size, int slope, float factor) {
  for (int64_t matrix = 0; matrix < size.matrices; ++matrix, factor *= 0.8F) {
    std::vector<float> values = random_rows({1, size.rows, size.columns}, slope);
    for (float& value : values) value *= factor;
    cpu::quantize(TensorView::contiguous(values.data(), DType::float32, {size.rows, size.columns}),
                  cpu::matrix_at(std::get<Quantized>(operand.at(check_.base())), matrix),
                  Rounding::rceil);
  }
}

CheckOperand CheckOperands::add_float_scaled(Format format, Size size, int slope) {
  const std::vector shape =
      storage_for(std::array{size.rows, size.columns}, format, false).scales_shape;
  const CheckOperand operand = {
      .data = check_.add(DType::uint8, {size.matrices, size.rows, size.columns}),
      .scales = check_.add(DType::float32, {size.matrices, shape[0], shape[1]}),
      .format = format};
  fill(operand, size, slope);
  // Scales that all differ show one that is read from the wrong place.
  std::uniform_real_distribution<float> uniform(0.5, 2);
  for (float& scale :
       std::span(operand.scales.data<float>(check_.base()), operand.scales.view.size()))
    scale *= uniform(check_.random);
  return operand;
}

CheckOperand CheckOperands::add_block_scaled(Format format, Size size, int slope, bool repacked) {
  const auto [matrices, rows, columns] = size;
  const bool swizzled = swizzled_ || repacked;
  const int64_t blocks = ceil_div<int64_t>(columns, block_size(format));
  const int64_t scale_rows = round_up<int64_t>(rows, swizzled ? kernels::kSwizzleRows : 1);
  const kernels::ScaleLayout layout = {
      round_up<int64_t>(blocks, swizzled ? kernels::kSwizzleBlocks : 1), swizzled};
  CheckOperand operand = {
      check_.add(DType::uint8, {matrices, rows, columns / elements_per_byte(format)}),
      check_.add(DType::uint8, {matrices, scale_rows, layout.row_bytes}),
      check_.add(DType::float32, {matrices}), format, swizzled};
  if (!swizzled) ++operand.scales.offset;  // linear scales may start anywhere

  fill(operand, size, slope, repacked ? 0x1p-3F : 1);  // whose scales must be small
  // In another order the codes are as good as before. The padding of their scales is zero.
  operand.repacked = repacked;
  for (int64_t row = 0; row < matrices * scale_rows && !repacked; ++row) {
    for (int64_t block = row % scale_rows < rows ? blocks : 0; block < layout.row_bytes; ++block)
      operand.scales.data(check_.base())[layout.offset(row, block)] = '\xff';
  }
  return operand;
}

std::string check_gemm(const Placement& place, std::span<const GemmCase> cases,
                       const GemmBackend& backend) {
  return first_fault(cases,
                     [&](const GemmCase& each) { return GemmCheck(each).run(place, backend); });
}

}  // namespace truetile::gpu
