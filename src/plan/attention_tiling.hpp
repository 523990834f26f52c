// What the plans for forward and backward share.
#pragma once

#include <cstdint>

#include "attention/params.hpp"
#include "core/schedule.hpp"
#include "ops/attention/problem.hpp"

namespace truetile::plan {

// Throws unless the GPU kernels take the problem's dtype.
void require_16_bits(const AttentionProblem& problem);

// How many columns the average row sees.
std::int64_t mean_width(const kernels::Band& band);

// What the blocks of a launch have to share out.
struct Resources {
  int multiprocessors = 0;
  std::int64_t l2_bytes = 0;
};

struct TileShape {
  bool rows_are_keys = false;
  int cluster_rows = 0;
  int cluster_size = 1;
  bool persistent = true;  // otherwise every tile has a block
};

struct Division {
  kernels::Tiling tiling;
  kernels::Band band;        // with the rows in the role of queries
  kernels::TileOrder order;  // of a dense batch
  std::int64_t most_tiles = 0;
};

// Each row has a tile for each of `heads`, which may differ from the problem's heads.
Division divide(const AttentionProblem& problem, TileShape tile, std::int64_t heads,
                Resources resources);

// `biased` says whether the kernel takes the ALiBi step.
kernels::ScoreParams score_params(const AttentionProblem& problem, bool biased);

// Whether scores need more than softmax's own factor, where one step takes softcap and ALiBi alike.
// That step scales before the maximum is taken, as a scale of 0 or less needs, and one so small
// that a further factor could make it 0.
bool modifies_scores(const AttentionProblem& problem, float key_scale = 1);

}  // namespace truetile::plan
