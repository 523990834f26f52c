#include "plan/paged_division.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace truetile::plan {

using std::int64_t;

constexpr int64_t kMostSharedRequests = 256;  // beyond them the queue is level, and starts sooner
constexpr int64_t kMostSharedBlocks = 1 << 30;
constexpr int64_t kMostPartialRows = 1 << 30;  // so that the merge can count its warps

PagedDivision divide_paged(const PagedProblem& problem, kernels::PagedTile tile, int decode_rows,
                           bool bound_by_memory, int multiprocessors) {
  const AttentionShape& shape = problem.attention.shape;
  const int64_t all_rows = shape.batch * shape.queries * shape.heads;
  const int64_t rows = shape.queries * shape.heads / shape.kv_heads;
  const int64_t item_rows = std::min<int64_t>(tile.rows, rows);
  const int workers = std::max(multiprocessors / tile.cluster_size, 1);
  PagedDivision division = {
      .tile = tile, .most_split_rows = decode_rows, .workers = workers, .team_size = 1};

  if (problem.num_splits > 0) {
    const int64_t split = problem.requests * shape.kv_heads * std::min<int64_t>(decode_rows, rows);
    const int64_t blocks = kernels::ceil_div<int64_t>(shape.keys, tile.block_keys);
    const int64_t splits = std::min<int64_t>(problem.num_splits, blocks);
    division.merged_rows = splits <= 1 ? 0 : std::min(all_rows, split);
    division.partial_rows = division.merged_rows * splits;
    if (division.partial_rows > kMostPartialRows) {
      fail("num_splits is ", problem.num_splits, ", which makes ", division.partial_rows,
           " partial rows; up to 2^30 are accepted");
    }
    return division;
  }

  const int64_t team_size =
      std::max<int64_t>(kernels::ceil_div<int64_t>(rows, tile.rows) * shape.kv_heads, 1);
  const int64_t teams = workers / team_size;
  const bool few_idle = workers % team_size <= workers / 16;
  const bool countable =
      problem.requests * (shape.keys + 2 * kOverheadKeys) / tile.block_keys < kMostSharedBlocks;
  int waves = kernels::kMostWavesOfSplits;
  if (!problem.query_offsets && rows <= decode_rows && few_idle && countable &&
      problem.requests <= (bound_by_memory ? teams : kMostSharedRequests)) {
    division.teams = static_cast<int>(teams);
    division.has_many_splits = teams > problem.requests * kernels::kSplitsMergedAtOnce;
    division.team_size = static_cast<int>(team_size);
    division.workers = division.teams * division.team_size;
    waves = 2;
  }
  division.partial_rows = item_rows * waves * division.workers;
  division.merged_rows = std::min(all_rows, division.partial_rows / 2);
  return division;
}

}  // namespace truetile::plan
