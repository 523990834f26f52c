#include "plan/portable_gemm.hpp"

#include <algorithm>
#include <array>

#include "base/text.hpp"

namespace truetile::plan {
namespace {

using kernels::ceil_div;
using kernels::Format;
using std::int64_t;

struct Tile {
  int tokens;
  int late_slice;
  double round;  // microseconds on an H100, estimated from the instructions and bytes

  PortableGemmConfig with(Format format) const { return {format, tokens, late_slice}; }
};

// The first waits for memory, and so asks for it at once.
constexpr std::array<Tile, 3> kGemmTiles = {{{16, 0, 1.2}, {64, 2, 1.4}, {128, 2, 2.3}}};
constexpr double kStartAndFinish = 2;  // of a tile, likewise

}  // namespace

Traits traits_of(const PortableGemmConfig& /*config*/) { return {kPortable}; }

KernelSpec spec_of(const PortableGemmConfig& config) {
  const std::string_view format = format_name(config.format);
  return {.name = text("sm80_gemm_", format, "_m", config.tokens),
          .header = "gemm/sm80_gemm.cuh",
          .type = text("sm80::Gemm<sm80::GemmConfig{.format = Format::", format,
                       ", .tokens = ", config.tokens, ", .late_slice = ", config.late_slice, "}>"),
          .params = "sm80::GemmParams",
          .threads = config.threads(),
          .shared_bytes = config.shared_bytes()};
}

std::vector<KernelSpec> portable_gemm_kernels() {
  std::vector<KernelSpec> specs;
  for (const Tile& tile : kGemmTiles) {
    for (const Format format : kernels::kFormats) specs.push_back(spec_of(tile.with(format)));
  }
  return specs;
}

std::vector<PortableGemmConfig> portable_gemms(const ScaledMmProblem& problem,
                                               int multiprocessors) {
  const auto time_of = [&](const Tile& tile) {
    const PortableGemmConfig config = tile.with(problem.b.format);
    const PortableGemmTiling tiling = tiling_of(problem, config);
    // One read of the weights is all there is to do, and the smallest tile spreads it best.
    if (tile.tokens == kGemmTiles.front().tokens && tiling.token_tiles <= 1) return 0.0;
    const auto waves = static_cast<double>(ceil_div<int64_t>(tiling.blocks(), multiprocessors));
    return waves * (ceil_div(tiling.steps, config.depth_warps()) * tile.round + kStartAndFinish);
  };
  auto tiles = kGemmTiles;
  std::ranges::sort(tiles, {},
                    [&](const Tile& tile) { return std::pair(time_of(tile), tile.tokens); });
  std::vector<PortableGemmConfig> configs(tiles.size());
  std::ranges::transform(tiles, configs.begin(),
                         [&](const Tile& tile) { return tile.with(problem.b.format); });
  return configs;
}

PortableGemmTiling tiling_of(const ScaledMmProblem& problem, const PortableGemmConfig& config) {
  return {static_cast<int>(ceil_div<int64_t>(problem.m, config.tokens / problem.terms())),
          static_cast<int>(ceil_div<int64_t>(problem.n, config.features())),
          static_cast<int>(ceil_div<int64_t>(problem.k, kernels::kStepDepth))};
}

}  // namespace truetile::plan
