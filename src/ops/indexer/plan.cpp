#include "ops/indexer/plan.hpp"

#include <algorithm>

#include "dispatch/copies.hpp"

namespace truetile::gpu {
namespace {

using kernels::kMostRoundQueries;

const AuxiliaryKernel kTopK({"top_k", "indexer/top_k.cuh", "TopK", "TopKParams",
                             kernels::kTopKThreads});

// Null if there are no queries.
const KeyScoresKernel* choose_key_scores(const IndexerProblem& problem, Launches& launches) {
  const auto ranking =
      launches.rank<KeyScoresKernel>(problem, sm90::rank_key_scores, sm80::rank_key_scores);
  if (problem.queries() > 0) return &launches.choose(ranking);
  launches.skip(ranking);
  return nullptr;
}

// Rounds that must copy their queries all use the same `copy`, which starts as null.
void score_round(const KeyScoresKernel& kernel, IndexerProblem problem, kernels::Range round,
                 const kernels::ScoreRows& scores, void*& copy, Launches& launches) {
  auto& [q, weights, k, scales, seen] = problem;
  q.data = static_cast<char*>(q.data) + round.begin * q.strides[0];
  q.shape[0] = round.size();
  if (!runtime::tma_can_address(ops::with_axis(q, 0))) {
    if (copy == nullptr) copy = launches.scratch(q.size());
    q = gather(q, copy, launches);
  }
  kernel.launch(problem,
                {.seen = seen,
                 .page_size = kernels::FastDivmod(seen.table.page_size),
                 .round = round,
                 .q = static_cast<const kernels::u8*>(q.data),
                 .q_strides = {q.strides[0], q.strides[1]},
                 .weights = static_cast<const float*>(weights.data),
                 .weight_strides = {weights.strides[0], weights.strides[1]},
                 .k = static_cast<const kernels::u8*>(k.data),
                 .k_strides = {k.strides[0], k.strides[1]},
                 .scales = static_cast<const float*>(scales.data),
                 .scale_strides = {scales.strides[0], scales.strides[1]},
                 .heads = static_cast<int>(q.shape[1]),
                 .dim = static_cast<int>(q.shape[2]),
                 .scores = scores},
                launches);
}

void score_keys_by(const KeyScoresKernel& kernel, const IndexerProblem& problem,
                   const WrittenScores& scores, Launches& launches) {
  void* copy = nullptr;
  for (int first = 0; first < problem.queries(); first += kMostRoundQueries) {
    score_round(kernel, problem, {first, std::min(first + kMostRoundQueries, problem.queries())},
                scores.from(first), copy, launches);
  }
}

// Rounds of queries take turns with the same scratch. Their top k is found in whole waves.
void select_keys_by(const KeyScoresKernel& kernel, const IndexerProblem& problem,
                    const Selection& selection, Launches& launches) {
  const int most_scores = launches.is_self_check() ? 1 << 16 : 60 << 20;
  const int top_k = static_cast<int>(selection.out.shape[1]);
  const int keys = problem.seen.table.most_keys;
  const int columns = round_up(keys, kernels::kIndexerKeys);
  const bool selects = keys > top_k;
  int rows = problem.queries();
  if (const int room = std::min(most_scores / std::max(columns, 1), kMostRoundQueries);
      selects && rows > room)
    rows = room >= launches.sms() ? room - room % launches.sms() : room;
  kernels::TopKParams params = {
      .seen = problem.seen,
      .page_size = kernels::FastDivmod(problem.seen.table.page_size),
      .all_queries = problem.queries(),
      .scores = {.stride = columns, .columns = columns, .fewest_keys = top_k + 1},
      .top_k = top_k,
      .positions = selection.positions,
      .out = static_cast<int*>(selection.out.data),
      .out_stride = selection.out.strides[0],
      .counts = selection.lens,
      .wave = static_cast<kernels::u32>(launches.sms())};
  if (selects)
    params.scores.data = static_cast<float*>(launches.scratch(sizeof(float) * rows * columns));
  if (!selects && launches.records()) launches.note(kernel);
  void* copy = nullptr;
  for (int first = 0; first < problem.queries(); first += rows) {
    params.round = {first, std::min(first + rows, problem.queries())};
    if (selects) score_round(kernel, problem, params.round, params.scores, copy, launches);
    launches.launch(kTopK, {params.round.size()}, params, "finds each query's best keys");
  }
}

}  // namespace

std::string KeyScoresKernel::check(Launches& launches, const Kernel* /*beside*/) const {
  return check_indexer(
      on_gpu(launches), variant_,
      [&](const IndexerProblem& problem, const Selection& selection, const WrittenScores& scores) {
        select_keys_by(*this, problem, selection, launches);
        score_keys_by(*this, problem, scores, launches);
      });
}

void select_keys(const IndexerProblem& problem, const Selection& selection, Launches& launches) {
  if (const KeyScoresKernel* const kernel = choose_key_scores(problem, launches))
    select_keys_by(*kernel, problem, selection, launches);
}

void score_keys(const IndexerProblem& problem, const WrittenScores& scores, Launches& launches) {
  if (const KeyScoresKernel* const kernel = choose_key_scores(problem, launches))
    score_keys_by(*kernel, problem, scores, launches);
}

void list_indexer(KernelList& list) {
  sm90::list_key_scores(list);
  sm80::list_key_scores(list);
  list.add(kTopK, kGather);
}

}  // namespace truetile::gpu
