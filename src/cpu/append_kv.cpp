#include "cpu/append_kv.hpp"

#include <vector>

#include "cpu/elements.hpp"

namespace truetile::cpu {
namespace {

using std::int64_t;

void append(const AppendProblem& problem, const AppendedRows& part) {
  std::vector<float> row(part.rows.shape[3]);
  for (int64_t token = 0; token < problem.tokens(); ++token) {
    const int64_t slot = problem.slots[token];
    if (slot < 0) continue;
    for (int64_t head = 0; head < part.rows.shape[2]; ++head) {
      const float scale = lookup(part.scale, head);
      read_row(part.rows, {0, token, head}, row.data(), 1);
      for (float& value : row) value /= scale;
      write_row(part.cache, {slot / problem.page_size(), slot % problem.page_size(), head},
                row.data(), 1);
    }
  }
}

}  // namespace

void append_kv(const AppendProblem& problem) {
  append(problem, problem.k);
  append(problem, problem.v);
}

}  // namespace truetile::cpu
