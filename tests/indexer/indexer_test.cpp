#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "ops/indexer/plan.hpp"
#include "support.hpp"

namespace truetile {
namespace {

// The query and every key are all ones, so the keys' scales order their scores.
TEST(SelectKeys, KeepsTheBestKeysAndTheFirstOfEqualOnes) {
  constexpr std::uint8_t kOne = 0x38;
  std::vector<std::uint8_t> q(16, kOne);
  std::vector<std::uint8_t> keys(6 * q.size(), kOne);
  const Floats weights({1, 1}, 1);
  Floats scales({1, 6});
  std::ranges::copy(std::array{1.F, 2.F, 0.F, 2.F, 5.F, 2.F}, scales.values.begin());
  const IndexerInputs inputs = {
      .q = TensorView::contiguous(q.data(), DType::float8_e4m3fn, {1, 1, 16}),
      .weights = weights.view,
      .k_cache = TensorView::contiguous(keys.data(), DType::float8_e4m3fn, {1, 6, 16}),
      .k_scales = scales.view};
  std::array<int, 3> chosen = {};
  int count = 0;
  select_keys(inputs, TensorView::contiguous(chosen.data(), DType::int32, {1, 3}),
              TensorView::contiguous(&count, DType::int32, {1}), {.top_k = 3});
  EXPECT_EQ(chosen, (std::array{1, 3, 4}));
  EXPECT_EQ(count, 3);
}

struct IndexerCall {
  IndexerProblem problem;
  Selection selection;
  WrittenScores scores;
};

// The CPU back end, and faulty versions of it, stand in for the kernels.
std::string indexer_fault(const gpu::IndexerVariant& variant, void (*spoil)(IndexerCall&)) {
  return gpu::check_indexer(
      on_host, variant,
      [&](const IndexerProblem& problem, const Selection& selection, const WrittenScores& scores) {
        IndexerCall call = {problem, selection, scores};
        spoil(call);
        cpu::select_keys(call.problem, call.selection);
        cpu::score_keys(call.problem, call.scores);
      });
}

TEST(IndexerSelfCheck, PassesRightKernels) {
  EXPECT_EQ(indexer_fault({32, true}, [](IndexerCall&) {}), "");
}

TEST(IndexerSelfCheck, CatchesWrongKernels) {
  const gpu::IndexerVariant variant = {32, false};
  const auto drops_a_head = [](IndexerCall& call) { --call.problem.q.shape[1]; };
  const auto ignores_starts = [](IndexerCall& call) { call.problem.seen.starts = {}; };
  const auto gives_positions = [](IndexerCall& call) { call.selection.positions = true; };
  const auto drops_the_lengths = [](IndexerCall& call) { call.selection.lens = nullptr; };
  const auto scores_from_key_0 = [](IndexerCall& call) { call.scores.from_start = false; };
  EXPECT_NE(indexer_fault(variant, drops_a_head), "");
  EXPECT_NE(indexer_fault(variant, ignores_starts), "");
  EXPECT_NE(indexer_fault(variant, gives_positions), "");
  EXPECT_NE(indexer_fault(variant, drops_the_lengths), "");
  EXPECT_NE(indexer_fault(variant, scores_from_key_0), "");
}

}  // namespace
}  // namespace truetile
