// The self-check's judgement, with the CPU back end and faulty versions of it standing in for
// kernels.
#include <gtest/gtest.h>

#include <algorithm>

#include "cuda/attention_trial.hpp"
#include "cuda/registry.hpp"
#include "ops/attention/problem.hpp"

namespace truetile::cuda {
namespace {

using Sabotage = void (*)(AttentionProblem&, AttentionOutputs&);

bool passes(Sabotage sabotage) {
  const plan::ForwardConfig config = {
      .head_dim = 32, .value_dim = 32, .softcap = true, .alibi = true};
  return std::ranges::all_of(forward_trials(config), [&](AttentionTrial trial) {
    const auto backend = [&](AttentionProblem problem, const auto& inputs,
                             AttentionOutputs outputs) {
      sabotage(problem, outputs);
      cpu::attention_forward(problem, inputs, outputs);
    };
    return trial.check_forward(nullptr, backend).empty();
  });
}

TEST(SelfCheck, PassesARightKernel) {
  EXPECT_TRUE(passes([](auto&, auto&) {}));
}

TEST(SelfCheck, CatchesAMaskThatIsOffByOne) {
  EXPECT_FALSE(passes([](auto& problem, auto&) { ++problem.band.end_offset; }));
  EXPECT_FALSE(passes([](auto& problem, auto&) { --problem.band.begin_offset; }));
}

TEST(SelfCheck, CatchesWrongScores) {
  EXPECT_FALSE(passes([](auto& problem, auto&) { problem.scale *= 1.01F; }));
  EXPECT_FALSE(passes([](auto& problem, auto&) { problem.softcap = 0; }));
  EXPECT_FALSE(passes([](auto& problem, auto&) { problem.slopes.head_stride = 0; }));
  EXPECT_FALSE(passes([](auto& problem, auto&) { problem.sinks = {}; }));
}

TEST(SelfCheck, CatchesUnwrittenResults) {
  EXPECT_FALSE(passes([](auto&, auto& outputs) { --outputs.out.shape[3]; }));
  EXPECT_FALSE(passes([](auto&, auto& outputs) { outputs.lse.reset(); }));
}

bool passes_backward(void (*sabotage)(AttentionProblem&, AttentionBackward&)) {
  const plan::BackwardConfig config = {.head_dim = 32, .value_dim = 32, .modifies_scores = true};
  return std::ranges::all_of(backward_trials(config), [&](AttentionTrial trial) {
    const auto backend = [&](AttentionProblem problem, AttentionBackward tensors) {
      sabotage(problem, tensors);
      cpu::attention_backward(problem, tensors);
    };
    return trial.check_backward(nullptr, {}, backend).empty();
  });
}

TEST(BackwardSelfCheck, PassesARightKernel) {
  EXPECT_TRUE(passes_backward([](auto&, auto&) {}));
}

TEST(BackwardSelfCheck, CatchesWrongGradients) {
  EXPECT_FALSE(passes_backward([](auto& problem, auto&) { ++problem.band.end_offset; }));
  EXPECT_FALSE(passes_backward([](auto& problem, auto&) { ++problem.band.begin_offset; }));
  EXPECT_FALSE(passes_backward([](auto& problem, auto&) { problem.scale *= 1.01F; }));
  EXPECT_FALSE(passes_backward([](auto& problem, auto&) { problem.slopes.head_stride = 0; }));
  EXPECT_FALSE(passes_backward([](auto& problem, auto&) { problem.packed.reset(); }));
  EXPECT_FALSE(passes_backward([](auto&, auto& tensors) { tensors.dlse.reset(); }));
}

TEST(BackwardSelfCheck, CatchesUnwrittenGradients) {
  EXPECT_FALSE(passes_backward([](auto&, auto& tensors) { --tensors.gradients.dq.shape[3]; }));
  EXPECT_FALSE(passes_backward([](auto&, auto& tensors) { --tensors.gradients.dv.shape[3]; }));
  EXPECT_FALSE(passes_backward([](auto&, auto& tensors) { tensors.gradients.dsinks.reset(); }));
}

TEST(Registry, RemembersARefusalButNotAnAccident) {
  Registry<int> registry;
  const auto accident = []() -> Admission { throw Error("out of memory"); };
  EXPECT_THROW(registry.get(0, 7, accident), Error);
  EXPECT_EQ(registry.failure(0, 7), "");
  registry.get(0, 7, [] { return Admission{{}, "wrong"}; });
  EXPECT_FALSE(registry.get(0, 7, accident).kernel);
  EXPECT_EQ(registry.failure(0, 7), "wrong");
  EXPECT_EQ(registry.failure(1, 7), "");
}

}  // namespace
}  // namespace truetile::cuda
