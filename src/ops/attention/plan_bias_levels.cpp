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

using kernels::LevelSearch;

// Gives a problem its table of levels, and fills it. In forward, sequences or heads that have the
// same biases and mask share their levels.
class Levels {
 public:
  Levels(const AttentionProblem& problem, kernels::Masking& masking, bool forward,
         Launches& launches)
      : problem_(problem), launches_(launches) {
    const auto& [dense, relative] = masking.biases;
    const auto own = [&](int64_t size, std::initializer_list<int64_t> strides) {
      return !forward || std::ranges::any_of(strides, std::identity()) ? size : 1;
    };
    const auto& mask = masking.elements.rows;
    const int64_t batch = own(problem.shape.batch, {dense.batch_stride, mask.batch_stride});
    const int64_t heads =
        own(problem.shape.heads, {dense.head_stride, relative.head_stride, mask.head_stride});
    const int64_t queries = round_up<int64_t>(problem.shape.queries, kernels::kMaskSide);
    const int64_t ctas_per_head = queries * kernels::kLevelLanes / kernels::kLevelThreads;
    ctas_ = checked_product("batch * heads * queries", {batch, heads, ctas_per_head});
    if (ctas_ > std::numeric_limits<int>::max())
      fail<Unsupported>("bias has ", ctas_, " tiles of rows; a GPU call takes fewer than 2^31");
    const int64_t rows = batch * heads * queries;
    const int64_t floats = rows * kernels::add_level_planes(masking, rows);
    auto* const levels = static_cast<float*>(launches.scratch((floats + 1) * sizeof(float)));
    masking.levels = {levels, batch > 1 ? heads * queries : 0, heads > 1 ? queries : 0};
    params_ = {.masking = masking,
               .band = problem.band,
               .missed = reinterpret_cast<kernels::u32*>(levels + floats),
               .heads = static_cast<kernels::u32>(heads),
               .ctas_per_head = static_cast<kernels::u32>(ctas_per_head)};
  }

  const kernels::u32* missed() const { return params_.missed; }

  void find(LevelSearch search, const void* lse, const char* job) {
    params_.search = search;
    params_.lse = row_table(problem_, static_cast<const float*>(lse));
    launches_.launch(kBiasLevels, {ctas_}, params_, job);
  }

 private:
  const AttentionProblem& problem_;
  Launches& launches_;
  kernels::BiasLevelsParams params_ = {};
  int64_t ctas_ = 0;
};

}  // namespace

void forward_with_levels(const ForwardKernel& kernel, const AttentionProblem& given,
                         const AttentionInputs& inputs, const AttentionOutputs& wanted,
                         Launches& launches) {
  AttentionProblem problem =
      kernel.variant.needs_staged_bias() ? with_staged_bias(given, launches) : given;
  if (!problem.masking || !problem.has_bias())
    return kernel.launch(problem, inputs, wanted, launches);
  kernels::Masking& masking = *problem.masking;
  const AttentionShape& shape = problem.shape;
  AttentionOutputs outputs = wanted;
  if (!outputs.lse)
    outputs.lse = launches.scratch(DType::float32, {shape.batch, shape.heads, shape.queries});
  Levels levels(problem, masking, true, launches);
  levels.find(LevelSearch::before_forward, nullptr, "finds the rows that have only huge biases");
  kernel.launch(problem, inputs, outputs, launches);
  levels.find(LevelSearch::after_forward, outputs.lse->data,
              "finds huge positive biases; the next launch does nothing without one");
  masking.missed_levels = levels.missed();
  kernel.launch(problem, inputs, outputs, launches);
}

TensorView level_for_backward(AttentionProblem& problem, const AttentionBackward& tensors,
                              Launches& launches) {
  if (!problem.masking || !problem.has_bias() || tensors.lse.size() == 0) return tensors.lse;
  Levels(problem, *problem.masking, false, launches)
      .find(LevelSearch::before_backward, tensors.lse.data,
            "finds the rows whose largest bias is huge");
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
