// The self-check's judgement, with the CPU back end and faulty versions of it standing in for
// kernels.
#include <gtest/gtest.h>

#include "ops/attention/plan.hpp"
#include "support.hpp"

namespace truetile::gpu {
namespace {

using Sabotage = void (*)(AttentionProblem&, AttentionOutputs&);

constexpr AttentionVariant kVariant = {kernels::Element::bfloat16, 32, 32, false, true, true};

bool passes(Sabotage sabotage) {
  const auto backend = [&](AttentionProblem problem, const auto& inputs, AttentionOutputs outputs) {
    sabotage(problem, outputs);
    cpu::attention_forward(problem, inputs, outputs);
  };
  return check_forward(on_host, kVariant, backend).empty();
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
  const auto backend = [&](AttentionProblem problem, AttentionBackward tensors) {
    sabotage(problem, tensors);
    cpu::attention_backward(problem, tensors);
  };
  return check_backward(on_host, kVariant, {}, backend).empty();
}

TEST(SelfCheck, PassesARightKernelThatTakesAMaskAndOneBiasOrNone) {
  for (const auto& [dense, relative] : {std::pair{false, false}, {true, false}, {false, true}}) {
    AttentionVariant variant = kVariant;
    variant.masked = true;
    variant.dense_bias = dense;
    variant.relative_bias = relative;
    EXPECT_EQ(check_forward(on_host, variant, cpu::attention_forward), "");
  }
}

TEST(BackwardSelfCheck, NoticesAMaskOrABiasThatIsLeftOut) {
  AttentionVariant variant = kVariant;
  variant.masked = variant.dense_bias = variant.relative_bias = true;
  const auto passes_with = [&](auto sabotage) {
    return check_backward(on_host, variant, {.biases = true},
                          [&](AttentionProblem problem, const AttentionBackward& tensors) {
                            sabotage(problem.masking.value());
                            cpu::attention_backward(problem, tensors);
                          })
        .empty();
  };
  EXPECT_TRUE(passes_with([](auto&) {}));
  EXPECT_FALSE(passes_with([](auto& masking) { masking.query_blocks = {}; }));
  EXPECT_FALSE(passes_with([](auto& masking) { masking.biases[1] = {}; }));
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

TEST(SelfCheck, CatchesAWriteOutsideTheResults) {
  EXPECT_FALSE(
      passes([](auto&, auto& outputs) { static_cast<float*>(outputs.lse->data)[-1] = 0; }));
}

}  // namespace
}  // namespace truetile::gpu
