#include <algorithm>

#include "cpu/attention.hpp"
#include "ops/mla/problem.hpp"

namespace truetile::cpu {

namespace {

// Keeps one index of `axis`, and swaps the axes of the queries and the heads.
TensorView heads_as_queries(TensorView view, int axis, int64_t query) {
  view.data = static_cast<char*>(view.data) + query * view.strides[axis] * size_of(view.dtype);
  view.shape[axis] = 1;
  return swap_rows_and_heads(view);
}

}  // namespace

// The heads of a query see the same keys. Taken as the unmasked queries of one head, they fill the
// lanes, and share each conversion of a block.
void mla_decode(const MlaProblem& problem, const AttentionOutputs& outputs) {
  if (outputs.out.size() == 0) return;
  const AttentionShape& shape = problem.attention.shape;
  AttentionProblem one_head = problem.attention;
  one_head.shape.queries = shape.heads;
  one_head.shape.heads = 1;
  std::vector<Sequence> sequences = sequences_of(problem);
  for (int64_t query = 0; query < shape.queries; ++query) {
    for (Sequence& sequence : sequences) {
      const int64_t keys = problem.table.lengths[sequence.index] - (shape.queries - 1 - query);
      sequence.band = kernels::Band::of(static_cast<int>(shape.heads),
                                        static_cast<int>(std::max<int64_t>(keys, 0)), {});
    }
    const TensorView q_nope = heads_as_queries(problem.q, 1, query);
    const TensorView q_pe = heads_as_queries(problem.q_pe, 1, query);
    AttentionOutputs results = {heads_as_queries(outputs.out, 1, query)};
    if (outputs.lse) results.lse = heads_as_queries(*outputs.lse, 2, query);
    attend(one_head, sequences,
           {q_nope, problem.k, problem.v, &problem.table, problem.k_scale, problem.v_scale, &q_pe},
           results);
  }
}

}  // namespace truetile::cpu
