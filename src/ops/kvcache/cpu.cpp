#include <cmath>
#include <vector>

#include "cpu/elements.hpp"
#include "ops/kvcache/problem.hpp"

namespace truetile::cpu {
namespace {

void rotate(std::span<float> row, const kernels::Rotation& rotation, int position) {
  for (int pair = 0; pair < rotation.pairs; ++pair) {
    float& first = row[rotation.interleaved ? 2 * pair : pair];
    float& second = row[rotation.interleaved ? 2 * pair + 1 : pair + rotation.pairs];
    const float cos = lookup(rotation.cos, position, pair);
    const float sin = lookup(rotation.sin, position, pair);
    const float turned_first = std::fma(first, cos, -second * sin);
    second = std::fma(second, cos, first * sin);
    first = turned_first;
  }
}

}  // namespace

void step_cache(const KvCacheProblem& problem, KvCacheProblem::Scratch scratch) {
  const kernels::CacheRequests& requests = problem.requests;
  const kernels::SeenTable seen = problem.seen_in(scratch);
  const AppendedRows q = {problem.paged.q, problem.attention_from(scratch).q};
  const auto turn_to = [&](int position) {
    return [&, position](std::span<float> row) { rotate(row, problem.rotation, position); };
  };
  for (int request = 0; request < problem.paged.requests; ++request) {
    const kernels::CacheStep step = requests.step_of(request);
    seen.lengths[request] = step.keys.size();
    for (int entry = 0; entry < seen.entries_of(step); ++entry)
      seen.write(requests, request, step, entry);
    for (int token = 0; problem.rotates() && token < step.queries.size(); ++token) {
      const TokenIndex place = {requests.queries.batch_of(request), step.queries.begin + token};
      append_token(q, request, place, place,
                   turn_to(step.position + (requests.queries_advance ? token : 0)));
    }
    for (int token = 0; token < step.appended.size(); ++token) {
      const int key = step.first_new_key() + token;
      const TokenIndex from = {requests.appended.batch_of(request), step.appended.begin + token};
      const TokenIndex to = {requests.page_of(step, key), key % requests.table.page_size};
      append_token(problem.k, request, from, to, turn_to(step.position + token));
      append_token(problem.v, request, from, to);
    }
  }
}

void kvcache_attention(const KvCacheProblem& problem, const AttentionOutputs& outputs) {
  std::vector<int> indices(problem.scratch_indices());
  std::vector<float> queries(problem.scratch_queries());
  step_cache(problem, {indices.data(), queries.data()});
  paged_attention(problem.attention_from({indices.data(), queries.data()}), outputs);
}

}  // namespace truetile::cpu
