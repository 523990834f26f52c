// Hopper's GEMM kernels: their ranking and their launches.
#include "ops/gemm/sm90.hpp"

#include <algorithm>

#include "dispatch/config_source.hpp"

namespace truetile::gpu::sm90 {
namespace {

using kernels::BlockMatrix;
using kernels::sm90::GemmParams;

std::string variant_name(const GemmConfig& config) {
  if (config.kernel == Gemm::by_block) return text("_by_block_n", config.columns);
  if (config.kernel == Gemm::by_column) return text("_by_column_m", config.columns);
  if (config.kernel == Gemm::folded || config.kernel == Gemm::folding)
    return text("_m", config.columns);
  if (config.kernel == Gemm::plain)
    return text("_", plain_format_name(config.element, config.transposed), "_m", config.columns);
  return text("_", kernel_format_name(config.format), config.repacked ? "_repacked" : "", "_m",
              config.columns, config.warpgroups == 2 ? "" : text("_n", config.rows()));
}

class HopperGemm final : public GemmKernel {
 public:
  explicit HopperGemm(const GemmConfig& config)
      : GemmKernel({dispatch::kSm90, config.cluster_size == 2}), config(config) {}

  KernelSpec spec() const override { return gemm_spec(config); }

  void launch(GemmCall& call) const override {
    const int sms = call.launches.sms();
    const int splits =
        call.splits > 0 ? call.splits : TimedGemm().try_out(call.problem, config, sms).splits;
    const GemmGrid grid = gemm_grid(call.problem, config, splits, sms);
    if (config.kernel == Gemm::skinny) return multiply_skinny(call, grid);
    if (config.kernel == Gemm::folded) return multiply(call, grid, fold(call, grid));
    multiply(call, grid, config.kernel == Gemm::wide ? widen(call) : take_codes(call));
  }

  std::vector<GemmCase> cases() const override { return gemm_cases(config); }

  const GemmConfig config;

 private:
  GemmParams fold(GemmCall& call, const GemmGrid& grid) const {
    const auto [m, n, k] = std::tie(call.problem.m, call.problem.n, call.problem.k);
    GemmParams params = {.fold = room_to_fold(call, n)};
    order_folding(params.fold, call.problem, config, grid);
    launch_fold(params.fold, call);
    const auto& [tokens, features] = params.fold.operands;
    map_operands(call, with_four_axes(features.codes, DType::uint8, n, k, k),
                 with_four_axes(tokens.codes, DType::uint8, m, k, k), params);
    return params;
  }

  GemmParams widen(GemmCall& call) const {
    const ScaledMmProblem& problem = call.problem;
    GemmParams params = {
        .weights = call.b, .scale_blocks = call.scale_blocks(), .part_steps = call.part_steps};
    if (problem.k == 0) return params;
    map_operands(call, codes_of(call, call.b, problem.n), in_bfloat16(call), params);
    return params;
  }

  GemmParams take_codes(const GemmCall& call) const {
    GemmParams params = {
        .weights = call.b, .activations = call.a, .scale_steps = scale_steps_of(call)};
    if (call.problem.k == 0) return params;
    map_operands(call, codes_of(call, call.b, call.problem.n),
                 codes_of(call, call.a, call.problem.m), params);
    return params;
  }

  void map_operands(const GemmCall& call, const TensorView& weights, const TensorView& activations,
                    GemmParams& params) const {
    const bool by_block = config.kernel == Gemm::by_block;
    params.rows = operand_maps(by_block ? activations : weights, config.rows(), 1,
                               kernels::step_bytes(config.format), call.launches);
    params.columns =
        operand_maps(by_block ? weights : activations, config.columns,
                     std::max(config.cluster_size, call.problem.terms()), 128, call.launches);
  }

  void multiply(GemmCall& call, const GemmGrid& grid, GemmParams params) const {
    params.tiling = grid.tiling;
    const bool several_waves = grid.ctas < tile_count(grid.tiling) * config.cluster_size;
    if (call.draws_tiles ? several_waves : grid.draws_tiles)
      params.tiling.counter = call.launches.counters();
    params.folding = call.folding;
    params.result = result_of(call.problem, call.out);
    const TensorView view = with_four_axes(call.out.data, call.out.dtype, call.problem.m,
                                           call.problem.n, call.out.strides[0]);
    // TMA clips a row only to the next 16 bytes.
    const bool whole_vectors = call.problem.n * size_of(DType::bfloat16) % kRowAlignment == 0;
    const int box_rows =
        config.kernel == Gemm::by_block ? kernels::kWarpRows : config.stored_tokens();
    params.result_is_mapped = size_of(call.out.dtype) == size_of(DType::bfloat16) &&
                              grid.tiling.splits == 1 && grid.tiling.tile_columns % box_rows == 0 &&
                              runtime::tma_can_address(view) && whole_vectors;
    if (params.result_is_mapped)
      params.result_map = call.launches.tensor_map(view, false, box_rows, kernels::kWarpgroupRows);
    call.launches.launch(
        *this, {grid.ctas, Start::early, config.cluster_size * params.tiling.splits}, params);
  }

  void multiply_skinny(GemmCall& call, const GemmGrid& grid) const {
    kernels::sm90::SkinnyParams params = {.weights = call.b,
                                          .activations = call.a,
                                          .element = call.a_element,
                                          .steps = grid.tiling.steps,
                                          .part_steps = call.part_steps,
                                          .scale_blocks = call.scale_blocks(),
                                          .pass_features = grid.pass_features,
                                          .result = result_of(call.problem, call.out)};
    if (call.problem.k > 0) {
      // A box is one step of `box_rows`.
      const auto map_of = [&](const BlockMatrix& matrix, int64_t rows, int box_rows) {
        return call.launches.tensor_map(codes_of(call, matrix, rows), false, box_rows,
                                        kernels::step_bytes(matrix.format));
      };
      const int part = kernels::sm90::skinny_part_features(call.b.format);
      params.weight_maps[0] = map_of(call.b, call.problem.n, std::min(params.pass_features, part));
      if (params.pass_features > part)
        params.weight_maps[1] = map_of(call.b, call.problem.n, params.pass_features - part);
      const int tokens = params.result.tokens;
      const TensorView plain =
          with_four_axes(call.a.data, DType::uint8, tokens,
                         call.problem.k * size_of(DType::bfloat16), call.a.row_bytes);
      params.activation_map = call.a.scales != nullptr
                                  ? map_of(call.a, tokens, tokens)
                                  : call.launches.tensor_map(plain, false, tokens, 128);
    }
    call.launches.launch(*this, {grid.ctas}, params);
  }
};

const HopperGemm& gemm(const GemmConfig& config) { return variant_of<HopperGemm>(config); }

void rank_with_pair(Ranking<GemmKernel>& ranking, const ScaledMmProblem& problem,
                    const GemmConfig& single, std::string_view reason,
                    std::string_view misfit = {}) {
  if (single.columns != kPairedColumns) return ranking.add(gemm(single), reason, misfit);
  const bool paired =
      pair_pays(problem, single, ranking.target.sms) || ranking.settings.two_cta == TwoCta::on;
  ranking.add(gemm(paired ? in_pairs(single) : single), reason, misfit);
  ranking.add(gemm(paired ? single : in_pairs(single)), "the second choice of cluster size",
              misfit);
}

void list_with_pair(KernelList& list, const GemmConfig& single) {
  list.add(gemm(single));
  if (single.columns == kPairedColumns) list.add(gemm(in_pairs(single)));
}

}  // namespace

// The size of a cluster is given at launch, since it may be the number of splits of K.
KernelSpec gemm_spec(const GemmConfig& config) {
  using Names = std::array<const char*, 3>;
  constexpr std::array kNamesOfGemm = {
      Names{"skinny", "SkinnyGemm", "SkinnyParams"}, Names{"wide", "WideGemm", "GemmParams"},
      Names{"plain", "PlainGemm", "GemmParams"}, Names{"folding", "FoldingGemm", "GemmParams"},
      Names{"fp8", "Fp8Gemm", "GemmParams"}};
  const auto [name, type, params] =
      kNamesOfGemm[static_cast<std::size_t>(std::min(config.kernel, Gemm::folded))];
  return {.name = text("sm90_gemm_", name, variant_name(config), config.grouped ? "_grouped" : "",
                       config.cluster_size == 2 ? "_2cta" : ""),
          .header = text("gemm/sm90_", name, ".cuh"),
          .type = text("sm90::", type, "<sm90::GemmConfig", source_of(config), ">"),
          .params = text("sm90::", params),
          .threads = config.threads(),
          .shared_bytes = config.shared_bytes(),
          .ctas_per_sm = config.ctas_per_sm()};
}

const AuxiliaryKernel kFold({"fold", "gemm/fold.cuh", "Fold", "FoldParams", kernels::kFoldThreads,
                             nullptr, dispatch::kSm90});

// The widened activations take the place of the folded operands: widening waits for the GEMM.
kernels::FoldParams room_to_fold(GemmCall& call, int64_t n) {
  const auto [m, k] = std::tie(call.problem.m, call.problem.k);
  const int ctas = call.launches.sms();
  const auto panels = [](int64_t rows) { return ceil_div<int64_t>(rows, kernels::kFoldPanelRows); };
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
  return {.operands = {{call.a, codes, factors, rows_left, static_cast<int>(m)},
                       {call.b, codes + m * k, factors + m, rows_left + panels(m),
                        static_cast<int>(n)}},
          .reports = reports,
          .late = late,
          .columns = static_cast<int>(k),
          .early_rows = static_cast<kernels::u32>(m + n)};
}

void launch_fold(const kernels::FoldParams& params, const GemmCall& call) {
  call.launches.launch(kFold, {call.folding.count}, params,
                       "moves the scales into the codes, and judges the loss");
}

TensorView codes_of(const GemmCall& call, const BlockMatrix& matrix, int64_t rows) {
  return with_four_axes(matrix.data, DType::uint8, rows,
                        call.problem.k / elements_per_byte(matrix.format), matrix.row_bytes);
}

int scale_steps_of(const GemmCall& call) {
  constexpr int kMost = kernels::sm90::kMostScaleSteps;
  const kernels::FloatScaleLayout& layout = call.a.float_layout;
  const bool in_vectors =
      layout.block_stride == 1 && layout.row_stride % kMost == 0 &&
      call.scale_blocks() % kMost == 0 &&
      reinterpret_cast<std::uintptr_t>(call.a.scales) % (kMost * sizeof(float)) == 0;
  return in_vectors ? kMost : 1;
}

TensorView in_bfloat16(GemmCall& call) {
  if (!needs_widening(call.problem)) {
    return with_four_axes(call.a.data, DType::bfloat16, call.problem.m, call.problem.k,
                          call.a.row_bytes / size_of(DType::bfloat16));
  }
  call.widen(kernels::Order::natural);
  return with_four_axes(call.operands, DType::bfloat16, call.widened_rows(), call.padded_k(),
                        call.padded_k());
}

kernels::sm90::OperandMaps operand_maps(const TensorView& matrix, int tile, int pieces, int bytes,
                                        const Launches& launches, runtime::Fetch fetch) {
  const auto map_of = [&](int box) {
    return launches.tensor_map(matrix, false, box, bytes / size_of(matrix.dtype), fetch);
  };
  const int size = static_cast<int>(matrix.shape[1]);
  const int last = pieces == 1 ? size % tile : 0;
  kernels::sm90::OperandMaps maps = {.last_start = size - last, .last_size = last};
  if (last < size) maps.whole = map_of(tile / pieces);
  if (last > 0) maps.last = map_of(last);
  return maps;
}

void rank_gemm(Ranking<GemmKernel>& ranking, const ScaledMmProblem& problem) {
  const Quantized& b = problem.b;
  const int sms = ranking.target.sms;
  const bool skinny = skinny_pays(problem, sms);
  if (skinny) {
    ranking.add(gemm(skinny_gemm(b.format, b.repacked)),
                "so few tokens need only one read of the weights");
  }
  if (has_float_scales(b.format) && problem.quantized_a() != nullptr) {
    return rank_with_pair(ranking, problem, best_fp8_gemm(problem, sms),
                          "FP8 tensor cores; the tile that the cost model finds fastest");
  }
  if (skinny) return ranking.add(gemm(wide_gemm(b.format, b.repacked, 32)), "a narrow tile");
  const GemmConfig best = best_wide_gemm(problem, sms).config;
  rank_with_pair(ranking, problem, best, "exact; the tile that the cost model finds fastest");
  ranking.add(gemm(wide_gemm(b.format, b.repacked, best.columns == 128 ? 64 : 128)),
              "a slower tile");
}

void rank_fp8_gemm(Ranking<GemmKernel>& ranking, const ScaledMmProblem& problem,
                   const GemmKernel& exact) {
  if (!problem.fast || !folding_pays(problem, ranking.target.sms)) return;
  rank_with_pair(ranking, problem, fp8_gemm(kFoldedTile),
                 "fast; folding pays at this size, if the values allow it",
                 &exact.traits.family == &dispatch::kSm90
                     ? ""
                     : "it needs one of Hopper's exact kernels behind it");
}

void list_gemm(KernelList& list) {
  list_with_pair(list, fp8_gemm(kFoldedTile));
  list.add(kFold);
  for (const Fp8Tile& tile : kFp8Tiles) list_with_pair(list, fp8_gemm(tile));
  for (const Format format : kKernelFormats) {
    for (const bool repacked : {false, true}) {
      if (repacked && !kernels::can_repack(format)) continue;
      list.add(gemm(skinny_gemm(format, repacked)));
      for (const WideTile& tile : kWideTiles) {
        if (tile.step(format, repacked) > 0)
          list_with_pair(list, wide_gemm(format, repacked, tile.tokens, tile.warpgroups));
      }
    }
  }
}

}  // namespace truetile::gpu::sm90
