// Validated calls of the indexer, as the planner and the back ends see them.
#pragma once

#include "base/checks.hpp"
#include "indexer/params.hpp"
#include "ops/paged/problem.hpp"

namespace truetile {

inline constexpr int kMostIndexedKeys = 1 << 24;  // of a request, so that its scores fit in scratch

struct IndexerProblem {
  TensorView q;        // (queries, heads, dim)
  TensorView weights;  // (queries, heads)
  TensorView k;       // (pages, page_size, dim), whose rows start on multiples of 16 bytes on a GPU
  TensorView scales;  // (pages, page_size)
  kernels::QueryKeys seen;

  int queries() const { return static_cast<int>(q.shape[0]); }
};

struct Selection {
  TensorView out;  // (queries, top_k), with a last stride of 1
  int* lens;       // null if not wanted
  bool positions;
};

// Elements for keys that a query does not see stay as they are.
struct WrittenScores {
  TensorView out;   // (queries, columns), with a last stride of 1
  bool from_start;  // see kernels::ScoreRows

  kernels::ScoreRows from(int query) const {
    return {static_cast<float*>(out.data) + query * out.strides[0], out.strides[0],
            static_cast<int>(out.shape[1]), from_start};
  }
};

}  // namespace truetile

namespace truetile::cpu {

// The offsets must be valid.
void select_keys(const IndexerProblem& problem, const Selection& selection);
void score_keys(const IndexerProblem& problem, const WrittenScores& scores);

}  // namespace truetile::cpu

namespace truetile::gpu {

void select_keys(const IndexerProblem& problem, const Selection& selection, Launches& launches);
void score_keys(const IndexerProblem& problem, const WrittenScores& scores, Launches& launches);
void list_indexer(KernelList& list);

}  // namespace truetile::gpu
