// The indexer on a GPU: what a family's kernels for its scores implement.
#pragma once

#include "dispatch/config_source.hpp"
#include "dispatch/self_check.hpp"
#include "ops/indexer/problem.hpp"

namespace truetile::gpu {

// What decides a kernel's self-check cases.
struct IndexerVariant {
  int heads;  // the most
  bool any_page_size;
};

class KeyScoresKernel : public Kernel {
 public:
  KeyScoresKernel(dispatch::Traits traits, IndexerVariant variant)
      : Kernel(traits), variant_(variant) {}

  // The problem's q is only the round's, and TMA can address it.
  virtual void launch(const IndexerProblem& problem, kernels::KeyScoresParams params,
                      Launches& launches) const = 0;

  std::string check(Launches& launches, const Kernel* beside) const final;

 private:
  IndexerVariant variant_;
};

namespace sm90 {
void rank_key_scores(Ranking<KeyScoresKernel>& ranking, const IndexerProblem& problem);
void list_key_scores(KernelList& list);
}  // namespace sm90

namespace sm80 {
void rank_key_scores(Ranking<KeyScoresKernel>& ranking, const IndexerProblem& problem);
void list_key_scores(KernelList& list);
}  // namespace sm80

using IndexerBackend =
    std::function<void(const IndexerProblem&, const Selection&, const WrittenScores&)>;

// Says how a back end's results differ from those of the CPU; empty if they do not.
std::string check_indexer(const Placement& place, const IndexerVariant& variant,
                          const IndexerBackend& backend);

}  // namespace truetile::gpu
