#include "base/checked.hpp"
#include "ops/attention_arguments.hpp"
#include "truetile/attention.hpp"

namespace truetile {
namespace {

using std::int64_t;

int64_t keys_read(const kernels::Band& band) {
  return band.keys_seen_by_any({0, band.queries}).size();
}

// `depth` is the multiply-adds for each visible pair. Each head moves `query_rows` and each KV head
// `key_rows` rows of head_dim + value_dim elements.
Cost cost_of(const AttentionProblem& problem, int64_t depth, int64_t query_rows, int64_t key_rows) {
  constexpr const char* kBytes = "the byte count";
  const AttentionShape& shape = problem.shape;
  const int64_t rows = checked_sum(kBytes, checked_product(kBytes, {query_rows, shape.heads}),
                                   checked_product(kBytes, {key_rows, shape.kv_heads}));
  const int64_t row_bytes = (shape.head_dim + shape.value_dim) * size_of(problem.dtype);
  return {.flops = checked_product(
              "the FLOP count", {2, shape.batch, shape.heads, visible_pairs(problem.band), depth}),
          .bytes = checked_product(kBytes, {shape.batch, rows, row_bytes})};
}

}  // namespace

Cost attention_cost(const AttentionShape& shape, DType dtype, const AttentionOptions& options) {
  const AttentionProblem problem = ops::validate(shape, dtype, options);
  return cost_of(problem, shape.head_dim + shape.value_dim, shape.queries, keys_read(problem.band));
}

Cost attention_backward_cost(const AttentionShape& shape, DType dtype,
                             const AttentionOptions& options) {
  const AttentionProblem problem = ops::validate(shape, dtype, options);
  // S, dQ and dK are products over head_dim, and dP and dV over value_dim. Beside what forward
  // moves, every row has a gradient.
  return cost_of(problem, 3 * shape.head_dim + 2 * shape.value_dim, 2 * shape.queries,
                 keys_read(problem.band) + shape.keys);
}

}  // namespace truetile
