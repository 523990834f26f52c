// How a call on a paged cache is divided, as far as its shapes decide that.
#pragma once

#include <cstdint>

#include "ops/paged/problem.hpp"
#include "paged/params.hpp"

namespace truetile::plan {

inline constexpr int kOverheadKeys = 128;  // that take as long as starting an item

struct PagedDivision {
  kernels::PagedTile tile;
  int most_split_rows;  // requests with more rows for a KV head are exempt from fixed splits
  int workers;
  int teams;  // 0 for the queue
  int team_size;
  bool has_many_splits;  // more than merge in one round trip, unless keys are few

  // The most rows that split requests can have, whatever the lengths.
  std::int64_t merged_rows;
  std::int64_t partial_rows;
};

// Requests of up to `decode_rows` rows for a KV head are decodes: their tiles are about equally
// long, and fixed splits apply to them. A batch of decodes is cut into shares, unless it is large,
// or `bound_by_memory` with more requests than teams: multiprocessors then differ in speed.
PagedDivision divide_paged(const PagedProblem& problem, kernels::PagedTile tile, int decode_rows,
                           bool bound_by_memory, int multiprocessors);

}  // namespace truetile::plan
