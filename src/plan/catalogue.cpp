#include "plan/catalogue.hpp"

#include <algorithm>
#include <array>

#include "attention/params.hpp"
#include "base/text.hpp"
#include "core/params.hpp"
#include "core/schedule.hpp"
#include "gemm/params.hpp"
#include "paged/params.hpp"
#include "quantize/params.hpp"

namespace truetile::plan {
namespace {

using kernels::Element;

constexpr int kMedium = 1536;
constexpr int kLong = 6144;

// Measured on an H100. Wide key blocks amortise softmax's fixed costs, but waste more at the edges
// of the mask. Multicast saves power, which buys clock speed once tiles are long enough to hide the
// coupling of the two blocks.
// clang-format off
constexpr std::array<ForwardTile, 10> kForwardTiles = {{
    {{.head_dim =  64, .value_dim =  64, .warpgroups = 3, .block_keys = 128, .staging_columns = 64}, 0, kNever},
    {{.head_dim =  96, .value_dim =  96, .block_keys = 128, .q_in_registers = true, .staging_columns = 96}, 0, kNever},
    {{.head_dim =  96, .value_dim =  96, .warpgroups = 3, .block_keys = 112, .staging_columns = 96}, kMedium, kNever},
    {{.head_dim = 128, .value_dim = 128, .block_keys = 128, .q_in_registers = true, .staging_columns = 128}, 0, kLong},
    {{.head_dim = 128, .value_dim = 128, .block_keys = 176, .staging_columns = 64}, kLong, kLong},
    {{.head_dim = 192, .value_dim = 128, .block_keys = 128, .staging_columns = 64}, 0, kLong},
    {{.head_dim = 192, .value_dim = 192, .block_keys =  96, .staging_columns = 128}, 0, kLong},
    {{.head_dim = 192, .value_dim = 192, .block_keys = 112, .staging_columns = 32}, kMedium, kLong},
    {{.head_dim = 256, .value_dim = 256, .block_keys =  64, .staging_columns = 128}, 0, kMedium},
    {{.head_dim = 256, .value_dim = 256, .block_keys =  80}, kMedium, kMedium},
}};
// clang-format on

KernelSpec quantizing(const char* name, const char* type, const char* params) {
  return {name, "quantize/quantize.cuh", type, params, kernels::kQuantizeThreads};
}

// In the order of Helper.
const std::vector<KernelSpec>& helper_specs() {
  constexpr const char* kBackwardHelpers = "attention/backward_auxiliary.cuh";
  static const std::vector<KernelSpec> specs = {
      {"gather", "core/gather.cuh", "Gather", "GatherParams", kernels::kGatherThreads},
      {"widen", "gemm/widen.cuh", "Widen", "WidenParams", kernels::kWidenThreads},
      {"fold", "gemm/fold.cuh", "Fold", "FoldParams", kernels::kFoldThreads},
      {"prepare_cublas_lt", "gemm/prepare_cublas_lt.cuh", "PrepareCublasLt",
       "PrepareCublasLtParams", kernels::kPrepareCublasLtThreads},
      {"schedule_packed", "attention/schedule_packed.cuh", "SchedulePacked", "SchedulePackedParams",
       kernels::kScheduleThreads},
      {"schedule_paged", "paged/schedule.cuh", "SchedulePaged", "SchedulePagedParams",
       kernels::kScheduleThreads},
      {"merge_splits", "paged/merge_splits.cuh", "MergeSplits", "MergeSplitsParams",
       kernels::kMergeSplitsThreads},
      {"append_kv", "paged/cache_write.cuh", "AppendKv", "AppendParams", kernels::kAppendThreads},
      {"step_cache", "paged/cache_write.cuh", "StepCache", "CacheStepParams",
       kernels::kCacheStepThreads},
      {"backward_prepare", kBackwardHelpers, "BackwardPrepare", "PrepareParams",
       kernels::kRowCtaThreads},
      {"round_sums", kBackwardHelpers, "RoundSums", "RoundSumsParams", kernels::kRowCtaThreads},
      {"add_parts", kBackwardHelpers, "AddParts", "AddPartsParams", kernels::kRowCtaThreads},
      {"sink_gradient", kBackwardHelpers, "SinkGradient", "SinkGradientParams",
       kernels::kSinkThreads},
      {"merge", "attention/merge.cuh", "Merge", "MergeParams", kernels::kMergeThreads},
      {"merge_backward", "attention/merge.cuh", "MergeBackward", "MergeBackwardParams",
       kernels::kMergeThreads},
      quantizing("quantize_fp16", "Quantize<Element::float16>", "QuantizeParams"),
      quantizing("quantize_bf16", "Quantize<Element::bfloat16>", "QuantizeParams"),
      quantizing("quantize_fp32", "Quantize<Element::float32>", "QuantizeParams"),
      quantizing("global_scale", "GlobalScale", "GlobalScaleParams"),
      quantizing("dequantize", "Dequantize", "DequantizeParams"),
      quantizing("convert_scales", "ConvertScales", "ConvertScalesParams"),
  };
  return specs;
}

void add_variants(const ForwardTile& tile, std::vector<KernelSpec>& specs) {
  constexpr int kVariants = 16;
  for (int bits = 0; bits < kVariants; ++bits) {
    ForwardConfig config = tile.config;
    config.element = (bits & 1) != 0 ? Element::float16 : Element::bfloat16;
    config.cluster_size = (bits & 2) != 0 ? 2 : 1;
    config.softcap = (bits & 4) != 0;
    config.alibi = (bits & 8) != 0;
    const auto usable =
        forward_tiles(config.head_dim, config.value_dim, config.softcap || config.alibi);
    if (&tile <= &usable.back()) specs.push_back(spec_of(config));
  }
  if (tile.best_from_keys > 0) return;
  for (const Element element : {Element::float16, Element::bfloat16})
    specs.push_back(spec_of(with_dropout(tile, element)));
}

}  // namespace

ForwardConfig with_dropout(const ForwardTile& tile, Element element) {
  ForwardConfig config = tile.config;
  config.element = element;
  config.dropout = true;
  config.warpgroups = 2;  // the generator needs the registers
  config.q_in_registers = false;
  return config;
}

std::span<const ForwardTile> forward_tiles(int head_dim, int value_dim, bool modifies_scores) {
  const auto* const first = std::ranges::find_if(kForwardTiles, [&](const ForwardTile& tile) {
    return tile.config.head_dim >= head_dim && tile.config.value_dim >= value_dim;
  });
  // Only the narrowest tile leaves registers for softcap and ALiBi.
  if (modifies_scores) return {first, 1};
  return {first, std::find_if(first + 1, kForwardTiles.end(),
                              [](const ForwardTile& tile) { return tile.best_from_keys == 0; })};
}

Traits traits_of(const ForwardConfig& config) { return {kSm90, config.cluster_size == 2}; }

Traits traits_of(Helper helper) {
  if (helper == Helper::fold) return {kSm90};  // it serves only Hopper's FP8 product
  return {helper == Helper::prepare_cublas_lt ? kCublasLt : kPortable};
}

std::string source_of(const ForwardConfig& config) {
  return text("sm90::ForwardConfig{.element = Element::",
              config.element == Element::float16 ? "float16" : "bfloat16",
              ", .head_dim = ", config.head_dim, ", .value_dim = ", config.value_dim,
              ", .warpgroups = ", config.warpgroups, ", .block_keys = ", config.block_keys,
              ", .stages = ", config.stages, ", .cluster_size = ", config.cluster_size,
              ", .q_in_registers = ", config.q_in_registers,
              ", .staging_columns = ", config.staging_columns, ", .softcap = ", config.softcap,
              ", .alibi = ", config.alibi, ", .dropout = ", config.dropout, "}");
}

KernelSpec spec_of(const ForwardConfig& config) {
  const bool half = config.element == Element::float16;
  return {.name = text("sm90_attention_forward_", half ? "fp16" : "bf16", "_d", config.head_dim,
                       "_v", config.value_dim, "_", config.cta_queries(), "x", config.block_keys,
                       config.softcap ? "_softcap" : "", config.alibi ? "_alibi" : "",
                       config.dropout ? "_dropout" : "", config.cluster_size == 2 ? "_2cta" : ""),
          .header = "attention/sm90_forward.cuh",
          .type = text("sm90::AttentionForward<", source_of(config), ">"),
          .params = "sm90::ForwardParams",
          .threads = config.threads(),
          .shared_bytes = config.shared_bytes(),
          .cluster_size = config.cluster_size};
}

KernelSpec spec_of(Helper helper) { return helper_specs()[static_cast<std::size_t>(helper)]; }

std::vector<KernelSpec> all_kernels(const Target& target, const Settings& settings) {
  const auto allows = [&](const Traits& traits) {
    return objection(traits, target, settings).empty();
  };
  std::vector<KernelSpec> specs;
  const auto add = [&](std::vector<KernelSpec> more) {
    std::ranges::move(more, std::back_inserter(specs));
  };
  if (allows({kSm90})) {
    for (const ForwardTile& tile : kForwardTiles) add_variants(tile, specs);
    add(backward_kernels());
    add(paged_kernels());
    add(mla_kernels());
    add(gemm_kernels());
  }
  if (allows({kPortable})) {
    add(portable_attention_kernels(target));
    add(portable_gemm_kernels());
  }
  const bool sums_dq = allows({kSm90}) || has_portable_fused(target);
  for (std::size_t index = 0; index < helper_specs().size(); ++index) {
    const auto helper = static_cast<Helper>(index);
    if (helper == Helper::round_sums && !sums_dq) continue;
    if (allows(traits_of(helper))) specs.push_back(spec_of(helper));
  }
  return specs;
}

std::vector<KernelSpec> all_kernels(int arch) { return all_kernels({arch}, {}); }

}  // namespace truetile::plan
