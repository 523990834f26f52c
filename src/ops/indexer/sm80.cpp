// The portable kernel for the indexer's scores.
#include <algorithm>

#include "ops/indexer/plan.hpp"

namespace truetile::gpu::sm80 {
namespace {

class KeyScores final : public KeyScoresKernel {
 public:
  KeyScores() noexcept : KeyScoresKernel({dispatch::kPortable}, {kernels::kIndexerHeads, true}) {}

  KernelSpec spec() const override {
    return {.name = "sm80_key_scores",
            .header = "indexer/sm80_scores.cuh",
            .type = "sm80::KeyScores",
            .params = "KeyScoresParams",
            .threads = kernels::sm80::kKeyScoresThreads};
  }

  void launch(const IndexerProblem& problem, kernels::KeyScoresParams params,
              Launches& launches) const override {
    constexpr int kCtasPerSm = 16;
    const int blocks = std::max(ceil_div(problem.seen.table.most_keys, kernels::kIndexerKeys), 1);
    params.query_ctas =
        std::min(ceil_div(kCtasPerSm * launches.sms(), params.round.size()), blocks);
    launches.launch(*this, {int64_t{params.query_ctas} * params.round.size()}, params);
  }
};

const KeyScores kKeyScores;

}  // namespace

void rank_key_scores(Ranking<KeyScoresKernel>& ranking, const IndexerProblem& /*problem*/) {
  ranking.add(kKeyScores, dispatch::kPortableReason);
}

void list_key_scores(KernelList& list) { list.add(kKeyScores); }

}  // namespace truetile::gpu::sm80
