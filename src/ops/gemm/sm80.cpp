// The portable GEMM kernel: its tiles, which of them suits a problem, and its launch.
#include "ops/gemm/sm80.hpp"

#include <algorithm>

#include "dispatch/config_source.hpp"
#include "dispatch/copies.hpp"

namespace truetile::gpu::sm80 {
namespace {

using kernels::sm80::GemmConfig;

struct GemmTile {
  int tokens;
  int late_slice;
  double round;  // microseconds on an H100, estimated from the instructions and bytes

  GemmConfig with(Format format) const { return {kernel_format(format), tokens, late_slice}; }

  // The largest has no registers for a second accumulator.
  bool takes(Format format) const { return tokens <= 64 || !has_float_scales(format); }
};

// The first waits for memory, and so asks for it at once.
constexpr std::array<GemmTile, 3> kGemmTiles = {{{16, 0, 1.2}, {64, 2, 1.4}, {128, 2, 2.3}}};
constexpr double kStartAndFinish = 2;  // of a tile, likewise

struct GemmTiling {
  GemmTiling(const ScaledMmProblem& problem, const GemmConfig& config)
      : token_tiles(
            static_cast<int>(ceil_div<int64_t>(problem.m, config.tokens / problem.terms()))),
        feature_tiles(static_cast<int>(ceil_div<int64_t>(problem.n, config.features()))),
        steps(static_cast<int>(ceil_div<int64_t>(problem.k, kernels::kStepDepth))) {}

  int64_t ctas() const { return int64_t{token_tiles} * feature_tiles; }

  int token_tiles;
  int feature_tiles;
  int steps;
};

class PortableGemm final : public GemmKernel {
 public:
  explicit PortableGemm(const GemmConfig& config)
      : GemmKernel({dispatch::kPortable}), config(config) {}

  KernelSpec spec() const override { return gemm_spec(config); }

  void launch(GemmCall& call) const override {
    const GemmTiling tiling(call.problem, config);
    kernels::sm80::GemmParams params = prepare_gemm(config, call);
    params.token_tiles = tiling.token_tiles;
    params.feature_tiles = tiling.feature_tiles;
    params.result = result_of(call.problem, call.out);
    call.launches.launch(*this, {tiling.ctas()}, params);
  }

  // The first has four rounds and part of a fifth, and the third more than a group of tiles.
  std::vector<GemmCase> cases() const override {
    const Format b = config.format;
    const int64_t m = config.tokens + 13;
    const int64_t n = config.features() + 43;
    const int64_t round = int64_t{config.depth_warps()} * kernels::kStepDepth;
    return {{m, n, 4 * round + 32, paired(Format::mxfp8, b), b, true, DType::bfloat16},
            {m / 2, n, round + 160, DType::float16, b, false, DType::float32},
            {8 * m, 9, is_fp4(b) ? 32 : 48, DType::bfloat16, b, false, DType::float16},
            {m, 9, 96, paired(Format::mxfp4, b), b, false, DType::float32},
            {5, 139, 288, paired(Format::mxfp8_e5m2, b), b, true, DType::float32}};
  }

  const GemmConfig config;
};

}  // namespace

KernelSpec gemm_spec(const GemmConfig& config) {
  return {.name = text("sm80_gemm_", kernel_format_name(config.format), "_m", config.tokens,
                       config.grouped ? "_grouped" : ""),
          .header = "gemm/sm80_gemm.cuh",
          .type = text("sm80::Gemm<sm80::GemmConfig", source_of(config), ">"),
          .params = "sm80::GemmParams",
          .threads = config.threads(),
          .shared_bytes = config.shared_bytes()};
}

kernels::sm80::GemmParams prepare_gemm(const GemmConfig& config, GemmCall& call) {
  if (call.b.repacked)
    call.b = as_matrix(in_plain_order(call.problem.b, call.launches), kRowAlignment, call.launches);
  call.widen(is_fp4(config.format) ? kernels::Order::by_interleaved_runs : kernels::Order::by_runs);
  return {.weights = call.b,
          .source = call.a,
          .activations = static_cast<kernels::u8*>(call.operands),
          .two_terms = call.problem.terms() == 2,
          .columns = static_cast<int>(call.problem.k),
          .scale_blocks = call.scale_blocks(),
          .steps = GemmTiling(call.problem, config).steps,
          .part_steps = call.part_steps};
}

void rank_gemm(Ranking<GemmKernel>& ranking, const ScaledMmProblem& problem) {
  const auto time_of = [&](const GemmTile& tile) {
    const GemmConfig config = tile.with(problem.b.format);
    const GemmTiling tiling(problem, config);
    // One read of the weights is all there is to do, and the smallest tile spreads it best.
    if (tile.tokens == kGemmTiles.front().tokens && tiling.token_tiles <= 1) return 0.0;
    const auto waves = static_cast<double>(ceil_div<int64_t>(tiling.ctas(), ranking.target.sms));
    return waves * (ceil_div(tiling.steps, config.depth_warps()) * tile.round + kStartAndFinish);
  };
  auto tiles = kGemmTiles;
  std::ranges::sort(tiles, {},
                    [&](const GemmTile& tile) { return std::pair(time_of(tile), tile.tokens); });
  std::string_view reason = "exact; the portable tile that the cost model finds fastest";
  for (const GemmTile& tile : tiles) {
    if (!tile.takes(problem.b.format)) continue;
    ranking.add(variant_of<PortableGemm>(tile.with(problem.b.format)), reason);
    reason = "a slower portable tile";
  }
}

void list_gemm(KernelList& list) {
  for (const GemmTile& tile : kGemmTiles) {
    for (const Format format : kKernelFormats) {
      if (tile.takes(format)) list.add(variant_of<PortableGemm>(tile.with(format)));
    }
  }
}

}  // namespace truetile::gpu::sm80
