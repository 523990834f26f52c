// From the arguments of kvcache_attention() to a problem that back ends can trust.
#pragma once

#include "base/checks.hpp"
#include "ops/kvcache/problem.hpp"
#include "truetile/kvcache.hpp"

namespace truetile::ops {

KvCacheProblem validate(const KvCacheInputs& inputs, const PagedOptions& options);

// Returns the outputs as back ends take them.
AttentionOutputs validate(const AttentionOutputs& outputs, const AttentionShape& shape,
                          const KvCacheInputs& inputs, const PagedOptions& options);

// Refuses bad values in the tensors of indices, where the host may read them.
void check_steps(const KvCacheProblem& problem, const KvCacheInputs& inputs,
                 const Execution& execution);

// The tensors of indices, of which any may be kAbsent.
struct StepIndices {
  explicit StepIndices(const KvCacheInputs& inputs);

  Argument lengths, page_table, rows, left_pads, query_offsets, new_offsets, starts;
};

}  // namespace truetile::ops
