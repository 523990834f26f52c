// Hopper's kernel for the indexer's scores: which variant suits a problem, and its launch.
#include <numeric>

#include "ops/indexer/plan.hpp"

namespace truetile::gpu::sm90 {
namespace {

using kernels::kIndexerDim;
using kernels::kIndexerHeads;
using kernels::sm90::KeyScoresConfig;

constexpr int kFewProducts = 128;  // the N of the MMA
constexpr int kManyProducts = 256;

// TMA clips at a page's end, so a request's only page need not be made of whole pieces.
int indexed_piece_rows(const kernels::PageTable& table) {
  return table.most_keys <= table.page_size ? kernels::kIndexerKeys
                                            : std::gcd(table.page_size, kernels::kIndexerKeys);
}

class KeyScores final : public KeyScoresKernel {
 public:
  explicit KeyScores(const KeyScoresConfig& config)
      : KeyScoresKernel({dispatch::kSm90}, {config.heads, false}), config(config) {}

  KernelSpec spec() const override {
    return {.name = text("sm90_key_scores_h", config.heads, "_q", config.queries),
            .header = "indexer/sm90_scores.cuh",
            .type = text("sm90::KeyScores<sm90::KeyScoresConfig", source_of(config), ">"),
            .params = "KeyScoresParams",
            .threads = KeyScoresConfig::threads(),
            .shared_bytes = KeyScoresConfig::shared_bytes()};
  }

  // A box of q has heads for its rows, and queries for its heads.
  void launch(const IndexerProblem& problem, kernels::KeyScoresParams params,
              Launches& launches) const override {
    params.piece_rows = indexed_piece_rows(problem.seen.table);
    params.q_map = launches.tensor_map(swap_rows_and_heads(ops::with_axis(problem.q, 0)), false,
                                       config.heads, kIndexerDim, {.box_heads = config.queries});
    params.k_map = launches.tensor_map(ops::with_axis(problem.k, 2), false, params.piece_rows,
                                       kIndexerDim, {.in_pairs_of_lines = true});
    launches.launch(*this, {launches.sms()}, params);
  }

  const KeyScoresConfig config;
};

const KeyScores& key_scores(int heads, int products) {
  return variant_of<KeyScores>(KeyScoresConfig{heads, products / heads});
}

}  // namespace

void rank_key_scores(Ranking<KeyScoresKernel>& ranking, const IndexerProblem& problem) {
  const int heads = problem.q.shape[1] <= kIndexerHeads / 2 ? kIndexerHeads / 2 : kIndexerHeads;
  const bool few =
      int64_t{problem.queries()} * heads <= int64_t{problem.seen.requests} * kFewProducts;
  const bool fits = problem.k.size() > 0 &&
                    runtime::tma_can_address(ops::with_axis(problem.k, 2)) &&
                    indexed_piece_rows(problem.seen.table) >= kernels::kFewestTmaRows;
  ranking.add(key_scores(heads, few ? kFewProducts : kManyProducts),
              few ? "requests have few queries" : "more queries share each key",
              fits ? "" : "it takes pages that have a multiple of 8 keys");
}

void list_key_scores(KernelList& list) {
  for (const int heads : {kIndexerHeads / 2, kIndexerHeads})
    list.add(key_scores(heads, kFewProducts), key_scores(heads, kManyProducts));
}

}  // namespace truetile::gpu::sm90
