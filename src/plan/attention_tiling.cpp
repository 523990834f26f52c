#include "plan/attention_tiling.hpp"

#include <algorithm>
#include <limits>

#include "base/checked.hpp"
#include "core/schedule.hpp"

namespace truetile::plan {

using kernels::ceil_div;
using std::int64_t;

void require_16_bits(const AttentionProblem& problem) {
  if (problem.dtype == DType::float32) {
    fail<Unsupported>("q has dtype float32; on a GPU, float16 and bfloat16 are accepted");
  }
}

int64_t mean_width(const kernels::Band& band) {
  return visible_pairs(band) / std::max(band.queries, 1);
}

Division divide(const AttentionProblem& problem, TileShape tile, int64_t heads,
                Resources resources) {
  constexpr int64_t kMostTiles = std::numeric_limits<int>::max();
  const AttentionShape& shape = problem.shape;
  const kernels::Band band = tile.rows_are_keys ? problem.band.transposed() : problem.band;
  const int tiles_per_head = ceil_div(band.queries, tile.cluster_rows);
  int64_t tiles = checked_product("batch * length", {shape.batch, tiles_per_head});
  if (problem.packed) {
    tiles += std::min<int64_t>(problem.packed->count + kernels::kGapSequences, band.queries);
    tiles += tiles >> (kernels::kTileCountBits - 1);
  }
  if (tiles > kMostTiles / heads) {
    fail<Unsupported>("q has ", shape.heads, " heads of ", tiles,
                      " tiles each; a GPU call takes fewer than 2^31 tiles");
  }

  const int64_t streamed_heads = tile.rows_are_keys ? shape.heads : shape.kv_heads;
  const int64_t column_bytes = (shape.head_dim + shape.value_dim) * size_of(DType::bfloat16);
  const int64_t cached_columns = resources.l2_bytes / 2 / column_bytes * heads / streamed_heads;
  const kernels::Band typical = typical_band(problem);
  const kernels::Tiling tiling = {
      .heads = static_cast<int>(heads),
      .tile_rows = tile.cluster_rows,
      .clusters = resources.multiprocessors / tile.cluster_size,
      .cached_columns = static_cast<int>(std::min(cached_columns, kMostTiles)),
      .uneven = visible_pairs(typical) != int64_t{typical.queries} * typical.keys};
  return {tiling, band, tiling.order(static_cast<int>(shape.batch), tiles_per_head, band.keys),
          tiles * heads};
}

bool modifies_scores(const AttentionProblem& problem, float key_scale) {
  return problem.softcap > 0 || problem.slopes.data != nullptr ||
         problem.scale * key_scale < 0x1p-60F;
}

kernels::ScoreParams score_params(const AttentionProblem& problem, bool biased) {
  const bool softcap = problem.softcap > 0;
  const float to_logit = softcap ? problem.softcap : problem.scale;
  return {.slopes = problem.slopes,
          .softcap = softcap,
          .biased = biased,
          .before_tanh = softcap ? problem.scale / problem.softcap : 0,
          .before_bias = to_logit,
          .to_log2 = (biased ? 1 : to_logit) * kernels::kLog2E};
}

}  // namespace truetile::plan
