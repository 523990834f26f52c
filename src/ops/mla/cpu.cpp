#include <algorithm>

#include "cpu/attention.hpp"
#include "ops/mla/problem.hpp"

namespace truetile::cpu {

namespace {

// Where the `query`th of each request lies. Packed queries all take the place of requests.
TensorView heads_as_queries(TensorView view, int axis, int64_t query, bool packed) {
  view.data = static_cast<char*>(view.data) + query * view.strides[axis] * size_of(view.dtype);
  if (packed) {
    view.shape[0] = view.shape[axis];
    view.strides[0] = view.strides[axis];
  }
  view.shape[axis] = 1;
  return swap_rows_and_heads(view);
}

}  // namespace

// The heads of a query see the same keys. Taken as the unmasked queries of one head, they fill the
// lanes, and share each conversion of a block.
void mla_decode(const MlaProblem& problem, const AttentionOutputs& outputs) {
  if (outputs.out.size() == 0) return;
  const AttentionShape& shape = problem.attention.shape;
  const bool packed = problem.query_offsets.has_value();
  AttentionProblem one_head = problem.attention;
  one_head.shape.queries = shape.heads;
  one_head.shape.heads = 1;
  const std::vector<Sequence> requests = sequences_of(problem);
  for (int turn = 0; turn < (packed ? 1 : shape.queries); ++turn) {
    std::vector<Sequence> sequences;
    for (const Sequence& request : requests) {
      for (int query = turn; query < (packed ? request.band.queries : turn + 1); ++query) {
        const int keys = request.band.keys_of(query).size();
        sequences.push_back({.index = request.index,
                             .batch = packed ? request.first_query + query : request.batch,
                             .band = kernels::Band::of(static_cast<int>(shape.heads), keys, {})});
      }
    }
    const TensorView q_nope = heads_as_queries(problem.q, 1, turn, packed);
    const TensorView q_pe = heads_as_queries(problem.q_pe, 1, turn, packed);
    AttentionOutputs results = {heads_as_queries(outputs.out, 1, turn, packed)};
    if (outputs.lse) results.lse = heads_as_queries(*outputs.lse, 2, turn, packed);
    attend(one_head, sequences, {q_nope, problem.k, problem.v, &problem.table, &q_pe}, results);
  }
}

}  // namespace truetile::cpu
