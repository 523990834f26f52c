// Hopper's GEMM kernels: their ranking and their launches.
#include <algorithm>
#include <ranges>

#include "dispatch/config_source.hpp"
#include "ops/gemm/sm90_cost.hpp"

namespace truetile::gpu::sm90 {
namespace {

using kernels::BlockMatrix;
using kernels::kStepDepth;
using kernels::sm90::GemmParams;
using kernels::sm90::kTileFeatures;

const AuxiliaryKernel kFold({"fold", "gemm/fold.cuh", "Fold", "FoldParams", kernels::kFoldThreads,
                             nullptr, dispatch::kSm90});

// A matrix as TMA maps take it.
TensorView with_four_axes(const void* data, DType dtype, int64_t rows, int64_t columns,
                          int64_t row_stride) {
  TensorView view = TensorView::contiguous(const_cast<void*>(data), dtype, {1, rows, 1, columns});
  view.strides[1] = row_stride;
  return view;
}

kernels::TensorMap byte_map(const GemmCall& call, const void* data, int64_t rows, int64_t bytes,
                            int64_t row_bytes, int box_rows, int box_bytes) {
  return call.launches.tensor_map(with_four_axes(data, DType::uint8, rows, bytes, row_bytes), false,
                                  box_rows, box_bytes);
}

// A box is one step of `box_rows`.
kernels::TensorMap code_map(const GemmCall& call, const BlockMatrix& matrix, int64_t rows,
                            int box_rows) {
  return byte_map(call, matrix.data, rows, call.problem.k / elements_per_byte(matrix.format),
                  matrix.row_bytes, box_rows, kernels::step_bytes(matrix.format));
}

class HopperGemm final : public GemmKernel {
 public:
  explicit HopperGemm(const GemmConfig& config)
      : GemmKernel({dispatch::kSm90, config.cluster_size == 2}), config(config) {}

  // The size of a cluster is given at launch, since it may be the number of splits of K.
  KernelSpec spec() const override {
    using Names = std::array<const char*, 3>;
    constexpr std::array kNamesOfGemm = {Names{"skinny", "SkinnyGemm", "SkinnyParams"},
                                         Names{"wide", "WideGemm", "GemmParams"},
                                         Names{"fp8", "Fp8Gemm", "GemmParams"}};
    const auto [name, type, params] = kNamesOfGemm[static_cast<std::size_t>(config.kernel)];
    return {.name = text("sm90_gemm_", name,
                         config.kernel == Gemm::fp8 ? "" : text("_", name_of(config.format)), "_m",
                         config.tokens, config.cluster_size == 2 ? "_2cta" : ""),
            .header = text("gemm/sm90_", name, ".cuh"),
            .type = text("sm90::", type, "<sm90::GemmConfig", source_of(config), ">"),
            .params = text("sm90::", params),
            .threads = config.threads(),
            .shared_bytes = config.shared_bytes()};
  }

  void launch(GemmCall& call) const override {
    const int sms = call.launches.sms();
    const int splits = call.splits > 0 ? call.splits : best_splits(call.problem, config, sms);
    const GemmGrid grid = gemm_grid(call.problem, config, splits, sms);
    if (config.kernel == Gemm::skinny) return multiply_skinny(call, grid);
    multiply(call, grid, config.kernel == Gemm::fp8 ? fold(call, grid) : widen(call));
  }

  std::vector<GemmCase> cases() const override {
    const Format b = config.format;
    if (config.kernel == Gemm::fp8) {
      std::vector<GemmCase> cases = {
          {300, 520, 672, Format::mxfp8, Format::mxfp4, true, DType::bfloat16},
          {270, 131, 336, Format::mxfp8_e5m2, Format::mxfp8, false, DType::float32},
          // Long enough for the GEMM to fold some rows itself.
          {20, 300, 1952, Format::mxfp8, Format::mxfp8, true, DType::float16},
          // Scales so opposed that folding would lose the result.
          {130, 9, 672, Format::mxfp8, Format::mxfp8, false, DType::float32, 1, 8}};
      for (GemmCase& each : cases) each.tolerance = 5e-3F;
      cases.back().writes = false;
      return cases;
    }
    if (config.kernel == Gemm::skinny) {
      return {{16, 251, 2592, paired(Format::mxfp8, b), b, false, DType::float32, 1, 4},
              {7, 70, 2208, DType::float16, b, true, DType::float32},
              {11, 9, 8352, DType::bfloat16, b, false, DType::bfloat16},
              {3, 33, 416, paired(Format::mxfp4, b), b, true, DType::float16},
              {9, 33, 416, paired(Format::mxfp8_e5m2, b), b, true, DType::float32}};
    }
    const int64_t m = config.tokens + 13;
    return {{m, 392, 672, paired(Format::mxfp8, b), b, true, DType::bfloat16},
            {m / 2, 131, 928, DType::float16, b, false, DType::float32,
             config.cluster_size == 1 ? 3 : 1},
            {m, 9, 96, DType::bfloat16, b, false, DType::float16},
            {m, 9, 96, paired(Format::mxfp4, b), b, false, DType::float32},
            {5, 9, 96, paired(Format::mxfp8_e5m2, b), b, true, DType::float32}};
  }

  const GemmConfig config;

 private:
  // The widened activations take the place of the folded operands: widening waits for the GEMM.
  GemmParams fold(GemmCall& call, const GemmGrid& grid) const {
    const auto [m, n, k] = std::tie(call.problem.m, call.problem.n, call.problem.k);
    const int ctas = call.launches.sms();
    const auto panels = [](int64_t rows) {
      return ceil_div<int64_t>(rows, kernels::kFoldPanelRows);
    };
    const int64_t operand_bytes = std::max((m + n) * k, call.widened_bytes());
    call.operands = call.launches.scratch(operand_bytes + ctas * sizeof(kernels::u32) +
                                          sizeof(kernels::LateRows) + (m + n) * sizeof(float) +
                                          (panels(m) + panels(n)) * sizeof(kernels::u32));
    auto* const codes = static_cast<kernels::u8*>(call.operands);
    auto* const reports = reinterpret_cast<kernels::u32*>(codes + operand_bytes);
    auto* const late = reinterpret_cast<kernels::LateRows*>(reports + ctas);
    auto* const factors = reinterpret_cast<float*>(late + 1);
    auto* const rows_left = reinterpret_cast<kernels::u32*>(factors + m + n);
    call.folding = {reports, ctas, late};

    GemmParams params = {
        .fold = {.operands = {{call.a, codes, factors, rows_left, static_cast<int>(m)},
                              {call.b, codes + m * k, factors + m, rows_left + panels(m),
                               static_cast<int>(n)}},
                 .reports = reports,
                 .late = late,
                 .columns = static_cast<int>(k)}};
    order_folding(params.fold, call.problem, config, grid);
    call.launches.launch(kFold, {ctas}, params.fold,
                         "moves the scales into the codes, and judges the loss");

    params.weight_map = byte_map(call, codes + m * k, n, k, k, kTileFeatures, kStepDepth);
    params.activation_map = byte_map(call, codes, m, k, k, config.tokens / 2, kStepDepth);
    return params;
  }

  GemmParams widen(GemmCall& call) const {
    GemmParams params = {.weights = call.b,
                         .scale_blocks = static_cast<int>(call.problem.b.blocks()),
                         .part_steps = call.part_steps};
    call.widen();  // even of nothing, since the GEMM leaves it to wait for earlier work
    if (call.problem.k > 0) {
      params.weight_map = code_map(call, call.b, call.problem.n, kTileFeatures);
      params.activation_map = call.launches.tensor_map(
          with_four_axes(call.operands, DType::bfloat16, call.widened_rows(), call.padded_k(),
                         call.padded_k()),
          false, config.tokens / 2, kernels::sm90::kPanelDepth);
    }
    return params;
  }

  void multiply(GemmCall& call, const GemmGrid& grid, GemmParams params) const {
    params.tiling = grid.tiling;
    params.folding = call.folding;
    params.result = result_of(call.problem, call.out);
    const TensorView view = with_four_axes(call.out.data, call.out.dtype, call.problem.m,
                                           call.problem.n, call.out.strides[0]);
    // TMA clips a row only to the next 16 bytes.
    const bool whole_vectors = call.problem.n * size_of(DType::bfloat16) % kRowAlignment == 0;
    params.result_is_mapped = config.stages_result() &&
                              size_of(call.out.dtype) == size_of(DType::bfloat16) &&
                              runtime::tma_can_address(view) && whole_vectors;
    if (params.result_is_mapped) {
      params.result_map = call.launches.tensor_map(view, false, kernels::sm90::kStagedTokens,
                                                   kernels::kWarpgroupRows);
    }
    call.launches.launch(
        *this, {grid.ctas, Start::early, config.cluster_size * params.tiling.splits}, params);
  }

  void multiply_skinny(GemmCall& call, const GemmGrid& grid) const {
    kernels::sm90::SkinnyParams params = {.weights = call.b,
                                          .activations = call.a,
                                          .element = call.a_element,
                                          .steps = grid.tiling.steps,
                                          .part_steps = call.part_steps,
                                          .scale_blocks = static_cast<int>(call.problem.b.blocks()),
                                          .pass_features = grid.pass_features,
                                          .result = result_of(call.problem, call.out)};
    if (call.problem.k > 0) {
      const int part = kernels::sm90::skinny_part_features(call.b.format);
      params.weight_maps[0] =
          code_map(call, call.b, call.problem.n, std::min(params.pass_features, part));
      if (params.pass_features > part)
        params.weight_maps[1] = code_map(call, call.b, call.problem.n, params.pass_features - part);
      const int tokens = params.result.tokens;
      params.activation_map =
          call.a.scales != nullptr
              ? code_map(call, call.a, tokens, tokens)
              : byte_map(call, call.a.data, tokens, call.problem.k * size_of(DType::bfloat16),
                         call.a.row_bytes, tokens, 128);
    }
    call.launches.launch(*this, {grid.ctas}, params);
  }
};

const HopperGemm& gemm(const GemmConfig& config) { return variant_of<HopperGemm>(config); }

void rank_with_pair(Ranking<GemmKernel>& ranking, const ScaledMmProblem& problem,
                    const GemmConfig& single, std::string_view reason,
                    std::string_view misfit = {}) {
  GemmConfig pair = single;
  pair.cluster_size = 2;
  const bool paired =
      pair_pays(problem, single, ranking.target.sms) || ranking.settings.two_cta == TwoCta::on;
  ranking.add(gemm(paired ? pair : single), reason, misfit);
  ranking.add(gemm(paired ? single : pair), "the second choice of cluster size", misfit);
}

}  // namespace

void rank_gemm(Ranking<GemmKernel>& ranking, const ScaledMmProblem& problem) {
  const Format format = problem.b.format;
  if (problem.m * problem.terms() <= kernels::sm90::kSkinnyTokens) {
    ranking.add(gemm(skinny_gemm(format)), "so few tokens need only one read of the weights");
    ranking.add(gemm(wide_gemm(format, kTokenTiles.front(), 1)), "the narrowest tile");
    return;
  }
  constexpr std::string_view kFastest = "exact; the tile that the cost model finds fastest";
  const GemmConfig best = best_wide_gemm(problem, ranking.target.sms);
  if (best.tokens == kTokenTiles.back()) {
    rank_with_pair(ranking, problem, best, kFastest);
  } else {
    ranking.add(gemm(best), kFastest);
  }
  for (const int tokens : kTokenTiles | std::views::reverse) {
    if (tokens != best.tokens) ranking.add(gemm(wide_gemm(format, tokens, 1)), "a slower tile");
  }
}

void rank_fp8_gemm(Ranking<GemmKernel>& ranking, const ScaledMmProblem& problem,
                   const GemmKernel& exact) {
  if (!problem.fast || !folding_pays(problem, ranking.target.sms)) return;
  rank_with_pair(ranking, problem, fp8_gemm(1),
                 "fast; folding pays at this size, if the values allow it",
                 &exact.traits.family == &dispatch::kSm90
                     ? ""
                     : "it needs one of Hopper's exact kernels behind it");
}

void list_gemm(KernelList& list) {
  list.add(gemm(fp8_gemm(1)), gemm(fp8_gemm(2)), kFold);
  for (const Format format : kernels::kFormats) {
    list.add(gemm(skinny_gemm(format)), gemm(wide_gemm(format, kTokenTiles.back(), 2)));
    for (const int tokens : kTokenTiles) list.add(gemm(wide_gemm(format, tokens, 1)));
  }
}

}  // namespace truetile::gpu::sm90
