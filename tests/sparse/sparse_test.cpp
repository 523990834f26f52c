#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "ops/sparse/plan.hpp"
#include "support.hpp"

namespace truetile {
namespace {

// A query of zeros weighs its keys equally.
TEST(SparseAttention, AveragesTheListedTokens) {
  const Floats q({1, 2, 576}, 0);
  const Floats cache({2, 3, 576});
  const Floats out({1, 2, 512});
  const Floats lse({2, 1});
  Floats kv({2, 576}, 1);
  std::fill(kv.values.begin() + 576, kv.values.end(), 4.F);
  std::array slots = {5, 1};
  std::array listed = {1, -1, 5, 1};
  append_latent(kv.view, {cache.view}, TensorView::contiguous(slots.data(), DType::int32, {2}));
  const SparseInputs inputs = {
      q.view, {cache.view}, TensorView::contiguous(listed.data(), DType::int32, {1, 4})};
  sparse_attention(inputs, {out.view, lse.view}, {.scale = 0.1});
  for (const float value : out.values) EXPECT_NEAR(value, 3, 1e-6);
  for (const float value : lse.values) EXPECT_NEAR(value, std::log(3), 1e-6);

  listed[1] = 6;
  sparse_attention(inputs, {out.view, lse.view}, {.scale = 0.1});
  for (const float value : out.values) EXPECT_TRUE(std::isnan(value));
}

// The CPU back end, and faulty versions of it, stand in for the kernels.
std::string sparse_fault(const gpu::MlaVariant& variant, void (*spoil)(MlaProblem&)) {
  return gpu::check_sparse(on_host, variant,
                           [&](MlaProblem problem, const AttentionOutputs& outputs, int /*sms*/) {
                             spoil(problem);
                             cpu::sparse_attention(problem, outputs);
                           });
}

TEST(SparseSelfCheck, PassesRightKernels) {
  EXPECT_EQ(sparse_fault({DType::float16, false, true, {576}}, [](MlaProblem&) {}), "");
  EXPECT_EQ(sparse_fault({DType::bfloat16, true, true, {576, 512}}, [](MlaProblem&) {}), "");
}

TEST(SparseSelfCheck, CatchesWrongKernels) {
  const gpu::MlaVariant variant = {DType::bfloat16, true, true, {512}};
  const auto drops_the_sinks = [](MlaProblem& problem) { problem.attention.sinks = {}; };
  const auto ignores_lengths = [](MlaProblem& problem) { problem.has_lengths = false; };
  const auto skips_a_bad_slot = [](MlaProblem& problem) {
    if (problem.sparse) problem.sparse->skips_outside = true;
  };
  const auto drops_the_maxima = [](MlaProblem& problem) {
    if (problem.sparse) problem.sparse->maxima = nullptr;
  };
  const auto takes_the_wrong_scale = [](MlaProblem& problem) {
    if (problem.sparse) ++problem.sparse->cache.group_shift;
  };
  EXPECT_NE(sparse_fault(variant, drops_the_sinks), "");
  EXPECT_NE(sparse_fault(variant, ignores_lengths), "");
  EXPECT_NE(sparse_fault(variant, skips_a_bad_slot), "");
  EXPECT_NE(sparse_fault(variant, drops_the_maxima), "");
  EXPECT_NE(sparse_fault(variant, takes_the_wrong_scale), "");
}

TEST(AppendLatentSelfCheck, PassesRightKernelsAndCatchesWrongOnes) {
  const auto with = [](auto spoil) {
    return gpu::check_append_latent(on_host, [&](AppendLatentProblem problem) {
      spoil(problem);
      cpu::append_latent(problem);
    });
  };
  EXPECT_EQ(with([](AppendLatentProblem&) {}), "");
  EXPECT_NE(with([](AppendLatentProblem& problem) { problem.cache.least_scale = 1; }), "");
  EXPECT_NE(with([](AppendLatentProblem& problem) { --problem.rows.shape[1]; }), "");
}

}  // namespace
}  // namespace truetile
