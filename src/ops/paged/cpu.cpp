#include <vector>

#include "cpu/attention.hpp"
#include "ops/paged/problem.hpp"

namespace truetile::cpu {

void paged_attention(const PagedProblem& problem, const AttentionOutputs& outputs) {
  if (outputs.out.size() == 0) return;
  attend(problem.attention, sequences_of(problem),
         {problem.q, problem.k, problem.v, &problem.table}, outputs);
}

void append_token(const AppendedRows& part, int64_t request, TokenIndex from, TokenIndex to,
                  const std::function<void(std::span<float>)>& change) {
  std::vector<float> row(part.rows.shape[3]);
  for (int64_t head = 0; head < part.rows.shape[2]; ++head) {
    const float scale = lookup(part.scale, request, head);
    read_row(part.rows, {from.batch, from.row, head}, row.data(), 1);
    if (change) change(row);
    for (float& value : row) value /= scale;
    write_row(part.cache, {to.batch, to.row, head}, row.data(), 1);
  }
}

void append_kv(const AppendProblem& problem) {
  for (int64_t token = 0; token < problem.tokens(); ++token) {
    const int64_t slot = problem.slots[token];
    if (slot < 0) continue;
    const TokenIndex to = {slot / problem.page_size(), slot % problem.page_size()};
    append_token(problem.k, 0, {0, token}, to);
    append_token(problem.v, 0, {0, token}, to);
  }
}

}  // namespace truetile::cpu
