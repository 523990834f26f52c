#pragma once

#include "dispatch/operation.hpp"
#include "ops/gemm/problem.hpp"
#include "truetile/scaled_mm.hpp"

namespace truetile::ops {

inline constexpr PartNames kPartsOfA = {"a.data", "a.scales", "a.global_scale"};
inline constexpr PartNames kPartsOfB = {"b.data", "b.scales", "b.global_scale"};

// Of two quantised operands.
void require_partners(const char* a, Format of_a, const char* b, Format of_b);

// A GEMM's result has a last stride of 1, which back ends take for granted.
void require_whole_rows(Argument result);
TensorView as_gemm_result(TensorView result);

std::string describe_operand(const Operand& operand);

struct ScaledMm {
  static constexpr const char* kName = "scaled_mm";
  static constexpr auto kList = gpu::list_scaled_mm;

  ScaledMmInputs inputs;
  ScaledMmOptions options = {};
  std::optional<DType> out_dtype = {};  // that of `out`, or else bfloat16
  Result out = {{.name = "out", .role = Role::out}};

  void fields(auto&& visit) {
    static constexpr std::array kHalves = {DType::float16, DType::bfloat16};
    visit(inputs.a, {.name = "a", .dtypes = kHalves, .parts = &kPartsOfA});
    visit(inputs.b, {.name = "b", .parts = &kPartsOfB});
    visit(Multiplier{options.alpha}, {"alpha", kFloat32});
    visit(options.bias, {"bias"});
    visit(out_dtype, {"out_dtype"});
    visit(options.fast, {"fast"});
    visit(out);
  }

  TensorView output() const { return as_gemm_result(out.argument().view); }

  ScaledMmProblem validate();
  static std::string describe(const ScaledMmProblem& problem);
  void cpu(const ScaledMmProblem& problem) const { cpu::scaled_mm(problem, output()); }
  void gpu(const ScaledMmProblem& problem, gpu::Launches& launches) const {
    gpu::scaled_mm(problem, output(), launches);
  }
};

}  // namespace truetile::ops
