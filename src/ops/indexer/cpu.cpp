#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/elements.hpp"
#include "cpu/parallel.hpp"
#include "ops/indexer/problem.hpp"

namespace truetile::cpu {
namespace {

using kernels::kIndexerHeads;
using kernels::SeenKeys;

// Of the keys that a query sees. A key in a page outside the pool gets NaN.
std::vector<float> scores_of(const IndexerProblem& problem, int query, const SeenKeys& seen) {
  const TensorView q = ops::with_axis(problem.q, 0);
  const TensorView k = ops::with_axis(problem.k, 2);
  const int64_t heads = q.shape[2];
  const int64_t dim = q.shape[3];
  std::vector<float> columns(dim * kIndexerHeads);  // heads adjacent, so that their sums vectorise
  for (int64_t head = 0; head < heads; ++head)
    read_row(q, {0, query, head}, &columns[head], kIndexerHeads);
  const float* const weights =
      static_cast<const float*>(problem.weights.data) + query * problem.weights.strides[0];

  std::vector<float> scores(seen.keys.size(), std::numeric_limits<float>::quiet_NaN());
  std::vector<float> key(dim);
  for (int index = seen.keys.begin; index < seen.keys.end; ++index) {
    const int64_t page = problem.seen.page(seen.request, index / problem.seen.table.page_size);
    const int64_t slot = index % problem.seen.table.page_size;
    if (page < 0) continue;
    read_row(k, {page, slot, 0}, key.data(), 1);
    std::array<float, kIndexerHeads> products = {};
    for (int64_t column = 0; column < dim; ++column) {
      for (int64_t head = 0; head < heads; ++head)
        products[head] += columns[column * kIndexerHeads + head] * key[column];
    }
    float sum = 0;
    for (int64_t head = 0; head < heads; ++head)
      sum += std::max(products[head], 0.F) * weights[head * problem.weights.strides[1]];
    const auto& strides = problem.scales.strides;
    scores[index - seen.keys.begin] =
        sum * static_cast<const float*>(problem.scales.data)[page * strides[0] + slot * strides[1]];
  }
  return scores;
}

void for_each_indexed_query(const IndexerProblem& problem, auto visit) {
  const double flops = 2. * static_cast<double>(problem.q.size()) * problem.seen.table.most_keys;
  run_workers(problem.queries(), flops, [&](TaskQueue& queue) {
    while (const auto query = queue.next())
      visit(static_cast<int>(*query), problem.seen.of(static_cast<int>(*query)));
  });
}

// Counted from the first key that the query sees, in their own order.
std::vector<int> best_keys(const IndexerProblem& problem, int query, const SeenKeys& seen,
                           int top_k) {
  std::vector<int> keys(seen.keys.size());
  std::iota(keys.begin(), keys.end(), 0);
  if (seen.keys.size() <= top_k) return keys;
  const std::vector<float> scores = scores_of(problem, query, seen);
  std::ranges::nth_element(keys, keys.begin() + top_k, {}, [&](int key) {
    const bool is_number = !std::isnan(scores[key]);
    return std::tuple(is_number, is_number ? -scores[key] : 0, key);
  });
  keys.resize(top_k);
  std::ranges::sort(keys);
  return keys;
}

}  // namespace

void select_keys(const IndexerProblem& problem, const Selection& selection) {
  const int top_k = static_cast<int>(selection.out.shape[1]);
  const int page_size = problem.seen.table.page_size;
  for_each_indexed_query(problem, [&](int query, const SeenKeys& seen) {
    std::vector<int> kept =
        seen.intact ? best_keys(problem, query, seen, top_k) : std::vector<int>(top_k);
    for (int& entry : kept) {
      const int key = seen.keys.begin + entry;
      const int page = seen.intact ? problem.seen.page(seen.request, key / page_size) : -1;
      entry = page < 0              ? kernels::kBadSlot
              : selection.positions ? key
                                    : page * page_size + key % page_size;
    }
    if (selection.lens != nullptr) selection.lens[query] = static_cast<int>(kept.size());
    kept.resize(top_k, -1);
    std::ranges::copy(kept,
                      static_cast<int*>(selection.out.data) + query * selection.out.strides[0]);
  });
}

void score_keys(const IndexerProblem& problem, const WrittenScores& scores) {
  for_each_indexed_query(problem, [&](int query, const SeenKeys& seen) {
    for (int key = seen.keys.begin; const float score : scores_of(problem, query, seen))
      scores.from(query).write(0, seen.keys, key++, score);
  });
}

}  // namespace truetile::cpu
