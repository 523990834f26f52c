#include "plan/scaled_mm.hpp"

#include <algorithm>

namespace truetile::plan {
namespace {

using kernels::ceil_div;
using std::int64_t;

int terms_of(const ScaledMmProblem& problem) {
  const auto* const plain = std::get_if<TensorView>(&problem.a);
  return plain != nullptr && plain->dtype == DType::float16 ? 2 : 1;
}

}  // namespace

int64_t widened_rows(const ScaledMmProblem& problem) { return problem.m * terms_of(problem); }

GemmGrid gemm_grid(const ScaledMmProblem& problem, const GemmConfig& config, int splits,
                   int multiprocessors) {
  const auto count = [](int64_t size, int64_t tile) { return static_cast<int>(ceil_div(size, tile)); };
  const int pair = config.cluster_blocks;
  const int tile_tokens = config.tokens / terms_of(problem);
  const kernels::sm90::GemmTiling tiling = {
      .feature_tiles = count(problem.n, pair * kernels::sm90::kTileFeatures),
      .token_tiles = count(problem.m, tile_tokens),
      .tile_tokens = tile_tokens,
      .group = 8,
      .steps = count(problem.k, kernels::kStepDepth),
      .splits = splits,
      .split_steps = count(count(problem.k, kernels::kStepDepth), splits)};
  if (config.route == kernels::sm90::Route::skinny) {
    const int passes = count(problem.n, int64_t{multiprocessors} * kernels::sm90::kSkinnyFeatures);
    const int features = 8 * count(problem.n, int64_t{8} * passes * multiprocessors);
    return {tiling, static_cast<unsigned>(std::min(count(problem.n, features), multiprocessors)), features};
  }
  const int tiles = tiling.feature_tiles * tiling.token_tiles;
  const int clusters = splits > 1 ? tiles : std::min(tiles, multiprocessors / pair);
  return {tiling, static_cast<unsigned>(clusters * pair * splits)};
}

}  // namespace truetile::plan
