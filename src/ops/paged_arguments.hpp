// From the arguments of a call on a paged cache to a problem that back ends can trust. The values
// of indices and of scale tensors are left to paged_values.hpp.
#pragma once

#include "ops/checks.hpp"
#include "plan/append_problem.hpp"
#include "plan/paged_problem.hpp"
#include "truetile/paged.hpp"

namespace truetile::ops {

// Leaves out the table's ids and lengths. With no `page_ids`, a request has one page.
PagedProblem validate_without_table(const TensorView& q, const PagedCache& cache,
                                    const std::optional<TensorView>& cu_seqlens_q,
                                    const TensorView* page_ids, const PagedOptions& options);

PagedProblem validate(const PagedInputs& inputs, const PagedOptions& options);

// Returns the outputs as back ends take them.
AttentionOutputs validate(const AttentionOutputs& outputs, const AttentionShape& shape,
                          const PagedInputs& inputs, const PagedOptions& options);

AppendProblem validate_append(const TensorView& k, const TensorView& v, const PagedCache& cache,
                              const TensorView& slots);

// `read` is every other tensor of the call.
void require_writable_caches(Argument k_cache, Argument v_cache, std::span<const Argument> read);

}  // namespace truetile::ops
