// The launches for attention/bias_levels.hpp.
#include <algorithm>
#include <limits>

#include "attention/bias_levels.hpp"
#include "base/integers.hpp"
#include "ops/attention/plan.hpp"

namespace truetile::gpu {
namespace {

constexpr const char* kHeader = "attention/bias_levels.cuh";

const AuxiliaryKernel kBiasLevels({"bias_levels", kHeader, "BiasLevels", "BiasLevelsParams",
                                   kernels::kLevelThreads});

AuxiliaryKernel::Source leveled_lse(const char* name, const char* type) noexcept {
  return {.name = name,
          .header = kHeader,
          .type = type,
          .params = "sm80::LeveledLseParams",
          .threads = kernels::sm80::kBiasThreads,
          .shared_bytes = kernels::sm80::kBiasSharedBytes};
}

const AuxiliaryKernel kLeveledLseBf16(leveled_lse("leveled_lse_bf16",
                                                  "sm80::LeveledLse<Element::bfloat16>"));
const AuxiliaryKernel kLeveledLseF16(leveled_lse("leveled_lse_f16",
                                                 "sm80::LeveledLse<Element::float16>"));

// Without an LSE, sequences or heads that have the same biases and mask share their levels.
void find_levels(const AttentionProblem& problem, kernels::Masking& masking, const TensorView* lse,
                 Launches& launches) {
  const auto& [dense, relative] = masking.biases;
  const auto own = [&](int64_t size, std::initializer_list<int64_t> strides) {
    return lse != nullptr || std::ranges::any_of(strides, std::identity()) ? size : 1;
  };
  const auto& mask = masking.elements.rows;
  const int64_t batch = own(problem.shape.batch, {dense.batch_stride, mask.batch_stride});
  const int64_t heads =
      own(problem.shape.heads, {dense.head_stride, relative.head_stride, mask.head_stride});
  const int64_t queries = round_up<int64_t>(problem.shape.queries, kernels::kMaskSide);
  const int64_t ctas_per_head = queries * kernels::kLevelLanes / kernels::kLevelThreads;
  const int64_t ctas = checked_product("batch * heads * queries", {batch, heads, ctas_per_head});
  if (ctas > std::numeric_limits<int>::max())
    fail<Unsupported>("bias has ", ctas, " tiles of rows; a GPU call takes fewer than 2^31");
  const TensorView levels = launches.scratch(DType::float32, {batch, heads, queries});
  masking.levels = {static_cast<float*>(levels.data), batch > 1 ? heads * queries : 0,
                    heads > 1 ? queries : 0};
  kernels::BiasLevelsParams params = {.masking = masking,
                                      .band = problem.band,
                                      .heads = static_cast<kernels::u32>(heads),
                                      .ctas_per_head = static_cast<kernels::u32>(ctas_per_head)};
  if (lse != nullptr) params.lse = row_table(problem, static_cast<const float*>(lse->data));
  launches.launch(kBiasLevels, {ctas}, params, "finds the rows that have only huge biases");
}

}  // namespace

AttentionProblem with_bias_levels(AttentionProblem problem, Launches& launches) {
  if (problem.masking && problem.has_bias())
    find_levels(problem, *problem.masking, nullptr, launches);
  return problem;
}

TensorView level_for_backward(AttentionProblem& problem, const AttentionBackward& tensors,
                              Launches& launches) {
  if (!problem.masking || !problem.has_bias() || tensors.lse.size() == 0) return tensors.lse;
  find_levels(problem, *problem.masking, &tensors.lse, launches);
  const AttentionShape& shape = problem.shape;
  const TensorView result =
      launches.scratch(DType::float32, {shape.batch, shape.heads, shape.queries});
  const kernels::sm80::LeveledLseParams params = {
      .q = rows_of(problem, tensors.inputs.q),
      .k = rows_of(problem, tensors.inputs.k),
      .scores = score_params(problem, true),
      .band = problem.band,
      .heads = static_cast<kernels::u32>(shape.heads),
      .heads_per_kv_head = static_cast<kernels::u32>(shape.heads / shape.kv_heads),
      .sinks = problem.sinks,
      .masking = *problem.masking,
      .lse = row_table(problem, static_cast<const float*>(tensors.lse.data)),
      .result = row_table(problem, static_cast<float*>(result.data))};
  launches.launch(
      problem.dtype == DType::bfloat16 ? kLeveledLseBf16 : kLeveledLseF16,
      {shape.batch * shape.heads * ceil_div<int64_t>(shape.queries, kernels::sm80::kBiasSide)},
      params, "works out the LSE of those rows anew");
  return result;
}

void list_bias_levels(KernelList& list) { list.add(kBiasLevels, kLeveledLseBf16, kLeveledLseF16); }

}  // namespace truetile::gpu
