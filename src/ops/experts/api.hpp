#pragma once

#include "ops/experts/problem.hpp"
#include "ops/gemm/api.hpp"
#include "truetile/experts.hpp"

namespace truetile::ops {

inline constexpr PartNames kPartsOfUp = {"up.data", "up.scales", "up.global_scale"};
inline constexpr PartNames kPartsOfDown = {"down.data", "down.scales", "down.global_scale"};

struct GroupedMm {
  static constexpr const char* kName = "grouped_mm";
  static constexpr auto kList = gpu::list_grouped_mm;

  GroupedMmInputs inputs;
  GroupedMmOptions options = {};
  std::optional<DType> out_dtype = {};  // that of `out`, or of a plain `a`, or else bfloat16
  Result out = {{.name = "out", .role = Role::out}};

  void fields(auto&& visit) {
    visit(inputs.a, {.name = "a", .parts = &kPartsOfA});
    visit(inputs.b, {.name = "b", .parts = &kPartsOfB});
    visit(inputs.offsets, {"offsets", kIndices});
    visit(options.bias, {"bias"});
    visit(out_dtype, {"out_dtype"});
    visit(options.fast, {"fast"});
    visit(out);
  }

  GroupedMmProblem validate();
  void check_values(const GroupedMmProblem& problem, const Execution& execution) const;
  static std::string describe(const GroupedMmProblem& problem);
  void cpu(const GroupedMmProblem& problem) const {
    cpu::grouped_mm(problem, as_gemm_result(out.argument().view));
  }
  void gpu(const GroupedMmProblem& problem, gpu::Launches& launches) const {
    gpu::grouped_mm(problem, as_gemm_result(out.argument().view), launches);
  }
};

// DeepGEMM's layouts, in which padding lies between the experts. It is left as it is in `d`.
struct PaddedGroupedMm {
  static constexpr const char* kName = "padded_grouped_mm";

  GemmOperand a;
  GemmOperand b;
  TensorView table;
  kernels::RowLayout layout = kernels::RowLayout::ids;
  std::optional<int64_t> pitch = {};
  std::optional<int64_t> expected_rows = {};
  TensorView d;

  void fields(auto&& visit) {
    visit(a, {.name = "a", .parts = &kPartsOfA});
    visit(b, {.name = "b", .parts = &kPartsOfB});
    visit(table, {"table", kIndices});
    visit(layout, {"layout"});
    visit(pitch, {"pitch"});
    visit(expected_rows, {"expected_rows"});
    visit(d, {.name = "d", .role = Role::updated});
  }

  // As DeepGEMM calls it.
  const char* table_name() const {
    return layout == kernels::RowLayout::counts ? "masked_m" : "grouped_layout";
  }

  GroupedMmProblem validate() const;
  void check_values(const GroupedMmProblem& problem, const Execution& execution) const;
  void cpu(const GroupedMmProblem& problem) const { cpu::grouped_mm(problem, as_gemm_result(d)); }
  void gpu(const GroupedMmProblem& problem, gpu::Launches& launches) const {
    gpu::grouped_mm(problem, as_gemm_result(d), launches);
  }
};

kernels::RowLayout parse_padded_layout(std::string_view name);

struct GroupedMmWeightGradient {
  static constexpr const char* kName = "grouped_mm_weight_gradient";
  static constexpr auto kList = gpu::list_weight_gradient;

  TensorView dout;
  TensorView a;
  TensorView offsets;
  std::optional<DType> out_dtype = {};  // that of `db`, or else of `a`
  Result db = {{.name = "db", .role = Role::result}};

  void fields(auto&& visit) {
    visit(dout, {"dout"});
    visit(a, {"a"});
    visit(offsets, {"offsets", kIndices});
    visit(out_dtype, {"out_dtype"});
    visit(db);
  }

  WeightGradientProblem validate();
  void check_values(const WeightGradientProblem& problem, const Execution& execution) const;
  static std::string describe(const WeightGradientProblem& problem);
  void cpu(const WeightGradientProblem& problem) const {
    cpu::weight_gradient(problem, db.argument().view);
  }
  void gpu(const WeightGradientProblem& problem, gpu::Launches& launches) const {
    gpu::weight_gradient(problem, db.argument().view, launches);
  }
};

struct Moe {
  static constexpr const char* kName = "moe";
  static constexpr auto kList = gpu::list_moe;

  MoeInputs inputs;
  MoeOptions options = {};
  Result out = {{.name = "out", .role = Role::out}};

  void fields(auto&& visit) {
    visit(inputs.x, {"x"});
    visit(inputs.up, {.name = "up", .parts = &kPartsOfUp});
    visit(inputs.down, {.name = "down", .parts = &kPartsOfDown});
    visit(inputs.expert_ids, {"expert_ids", kIndices});
    visit(inputs.expert_weights, {"expert_weights"});
    visit(options.up_bias, {"up_bias"});
    visit(options.down_bias, {"down_bias"});
    visit(options.activation, {"activation"});
    visit(options.activation_format, {"activation_format"});
    visit(out);
  }

  MoeProblem validate();
  static void check_values(const MoeProblem& problem, const Execution& execution);
  std::string describe(const MoeProblem& problem) const;
  void cpu(const MoeProblem& problem) const {
    cpu::moe(problem, as_gemm_result(out.argument().view));
  }
  void gpu(const MoeProblem& problem, gpu::Launches& launches) const {
    gpu::moe(problem, as_gemm_result(out.argument().view), launches);
  }
};

}  // namespace truetile::ops
