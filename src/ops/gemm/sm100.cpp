// Blackwell's GEMM kernel: which of its two tiles suits a problem, and its launch.
#include <algorithm>

#include "dispatch/config_source.hpp"
#include "dispatch/copies.hpp"
#include "ops/gemm/plan.hpp"

namespace truetile::gpu::sm100 {
namespace {

using kernels::sm100::GemmConfig;
using kernels::sm100::kLanes;
using kernels::sm100::kStepBytes;

constexpr std::array kNativeFormats = {Format::mxfp8, Format::mxfp4, Format::nvfp4};

// The two kinds of MXFP8 differ only in an argument.
Format native_format(Format format) { return is_fp4(format) ? format : Format::mxfp8; }

int64_t tiles_of(const ScaledMmProblem& problem, const GemmConfig& config) {
  return ceil_div<int64_t>(problem.m, config.side()) * ceil_div<int64_t>(problem.n, config.side());
}

// Linear scales cost a read for every row of every tile, so with many tokens they are swizzled
// first.
kernels::sm100::GemmOperand operand_of(const Quantized& tensor, kernels::BlockMatrix matrix,
                                       const GemmCall& call) {
  if (!tensor.swizzled && call.problem.m > kMostTokensWithoutScratch) {
    const TensorView scales = call.launches.scratch(
        DType::uint8, {round_up<int64_t>(tensor.rows(), kernels::kSwizzleRows),
                       round_up<int64_t>(tensor.blocks(), kernels::kSwizzleBlocks)});
    convert_scales(tensor, scales, call.launches);
    matrix.scales = static_cast<const kernels::u8*>(scales.data);
    matrix.layout = {scales.shape[1], true};
  }
  TensorView codes = TensorView::contiguous(
      const_cast<kernels::u8*>(matrix.data), DType::uint8,
      {1, tensor.rows(), 1, call.problem.k / elements_per_byte(tensor.format)});
  codes.strides[1] = matrix.row_bytes;
  return {.codes = call.launches.tensor_map(codes, false, kLanes, kStepBytes),
          .source = matrix,
          .element = kernels::info_of(tensor.format).element,
          .has_aligned_tiles =
              matrix.layout.swizzled && reinterpret_cast<std::uintptr_t>(matrix.scales) % 16 == 0};
}

class NativeGemm final : public GemmKernel {
 public:
  explicit NativeGemm(const GemmConfig& config)
      : GemmKernel({dispatch::kSm100, config.cluster_size == 2, dispatch::Job::gemm}),
        config(config) {}

  KernelSpec spec() const override {
    return {.name = text("sm100_gemm_", name_of(config.format),
                         config.cluster_size == 2 ? "_2cta" : ""),
            .header = "gemm/sm100_gemm.cuh",
            .type = text("sm100::Gemm<sm100::GemmConfig", source_of(config), ">"),
            .params = "sm100::GemmParams",
            .threads = GemmConfig::threads(),
            .shared_bytes = config.shared_bytes(),
            .cluster_size = config.cluster_size};
  }

  void launch(GemmCall& call) const override {
    const ScaledMmProblem& problem = call.problem;
    if (call.b.repacked)
      call.b = as_matrix(in_plain_order(problem.b, call.launches), kRowAlignment, call.launches);
    const kernels::sm100::GemmParams params = {
        .tokens = operand_of(std::get<Quantized>(problem.a), call.a, call),
        .features = operand_of(problem.b, call.b, call),
        .blocks = call.scale_blocks(),
        .steps = static_cast<int>(ceil_div<int64_t>(problem.k, config.step_depth())),
        .part_steps = call.part_steps * kernels::kStepDepth / config.step_depth(),
        .result = result_of(problem, call.out)};
    const int64_t clusters =
        std::min<int64_t>(tiles_of(problem, config), call.launches.sms() / config.cluster_size);
    call.launches.launch(*this, {clusters * config.cluster_size}, params);
  }

  // The first has more steps than stages, and the second more than a group of tiles.
  std::vector<GemmCase> cases() const override {
    const Format format = config.format;
    const Format other = is_fp4(format) ? format : Format::mxfp8_e5m2;
    const int64_t side = config.side();
    return {
        {side + 13, side + 43, 7 * config.step_depth() + 32, format, format, true, DType::bfloat16},
        {2100, 9, is_fp4(format) ? 32 : 48, other, format, false, DType::float16},
        {5, 139, 288, format, other, false, DType::float32}};
  }

  const GemmConfig config;
};

}  // namespace

// A CTA loads as much for a step in either tile, so the one with fewer waves is faster.
void rank_gemm(Ranking<GemmKernel>& ranking, const ScaledMmProblem& problem) {
  const Quantized* const a = problem.quantized_a();
  if (!ranking.is_for(dispatch::kSm100) || a == nullptr || has_float_scales(problem.b.format))
    return;
  const Format format = native_format(problem.b.format);
  const auto waves = [&](int cluster_size) {
    return ceil_div<int64_t>(tiles_of(problem, {format, cluster_size}),
                             ranking.target.sms / cluster_size);
  };
  const std::string_view misfit = native_format(a->format) != format
                                      ? "it takes operands of one width"
                                  : problem.k == 0 ? "there is nothing to sum"
                                                   : "";
  const int best = ranking.settings.two_cta == TwoCta::on || waves(2) < waves(1) ? 2 : 1;
  ranking.add(variant_of<NativeGemm>(GemmConfig{format, best}),
              "exact; Blackwell's block-scaled tensor cores", misfit);
  ranking.add(variant_of<NativeGemm>(GemmConfig{format, 3 - best}),
              "the second choice of cluster size", misfit);
}

void list_gemm(KernelList& list) {
  for (const Format format : kNativeFormats)
    list.add(variant_of<NativeGemm>(GemmConfig{format, 1}),
             variant_of<NativeGemm>(GemmConfig{format, 2}));
}

}  // namespace truetile::gpu::sm100
