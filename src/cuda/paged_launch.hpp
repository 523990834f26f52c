// What the launchers of the kernels on a paged cache share: the launches before and after theirs.
#pragma once

#include "paged/params.hpp"
#include "plan/paged_division.hpp"
#include "runtime/kernel.hpp"

namespace truetile::cuda {

// Without its map.
kernels::CacheSide side_of(const TensorView& cache, const kernels::CacheFactor& scale);

// Of `q` or a tensor like it, which is copied if its rows are not aligned.
kernels::QueryRows query_rows(const PagedProblem& problem, const TensorView& q,
                              runtime::Stream& stream);

// Launches the scheduler if there is a queue, and returns what the kernel that follows it has to
// know.
kernels::PagedBaseParams schedule_paged(const PagedProblem& problem,
                                        const AttentionOutputs& outputs,
                                        const plan::PagedDivision& division, int piece_rows,
                                        runtime::Stream& stream);

void merge_splits(const kernels::PagedResults& results, const plan::PagedDivision& division,
                  runtime::Stream& stream);

// Launches the kernel, and the merge behind it.
template <class Params>
void launch_paged(const runtime::Kernel& kernel, Params& params,
                  const plan::PagedDivision& division, runtime::Stream& stream) {
  kernel.launch(stream, division.workers * division.tile.cluster_size, params,
                runtime::Kernel::Start::early);
  merge_splits(params.results, division, stream);
}

}  // namespace truetile::cuda
