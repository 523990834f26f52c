#include <gtest/gtest.h>

#include <array>

#include "ops/merge/problem.hpp"
#include "support.hpp"

namespace truetile {
namespace {

using Parts = std::span<const AttentionPart>;

// Two packed queries of one head, with one column.
struct Part {
  Part(std::array<float, 2> outs = {NAN, NAN}, std::array<float, 2> lses = {NAN, NAN}) {
    std::ranges::copy(outs, out.values.begin());
    std::ranges::copy(lses, lse.values.begin());
  }

  AttentionPart views() const { return {out.view, lse.view}; }

  Floats out{{2, 1, 1}};
  Floats lse{{1, 2}};
};

// The first query weighs the parts 1 to 3, and the second is absent from both.
class Merge : public testing::Test {
 protected:
  Part first{{8, NAN}, {0, -INFINITY}};
  Part second{{4, NAN}, {std::log(3.F), -INFINITY}};
  std::array<AttentionPart, 2> parts = {first.views(), second.views()};
  std::array<Part, 2> results;
};

TEST_F(Merge, WeighsPartsByTheirLse) {
  merge_attention(parts, results[0].views());
  EXPECT_FLOAT_EQ(results[0].out.values[0], 5);
  EXPECT_FLOAT_EQ(results[0].lse.values[0], std::log(4.F));
  EXPECT_EQ(results[0].out.values[1], 0);
  EXPECT_EQ(results[0].lse.values[1], -INFINITY);
}

TEST_F(Merge, HasGradientsThroughOutAndLse) {
  const Part arriving({2, NAN}, {10, NAN});
  const std::array gradients = {results[0].views(), results[1].views()};
  merge_attention_backward({parts, arriving.out.view, arriving.lse.view, gradients});
  EXPECT_FLOAT_EQ(results[1].out.values[0], 0.75 * 2);
  EXPECT_FLOAT_EQ(results[0].lse.values[0], 0.25 * (2 * (8 - 5) + 10));
  EXPECT_FLOAT_EQ(results[1].lse.values[0], 0.75 * (2 * (4 - 5) + 10));
  EXPECT_EQ(results[0].out.values[1], 0);
  EXPECT_EQ(results[0].lse.values[1], 0);
}

TEST_F(Merge, RefusesBadResults) {
  EXPECT_EQ(message_of([&] { merge_attention({}, results[0].views()); }),
            "outs has 0 parts; 1 or more are accepted");
  EXPECT_EQ(message_of([&] { merge_attention(parts, parts[1]); }),
            "out overlaps the memory of outs[1]; only a separate buffer is accepted");
  const auto refusal = [&](Parts gradients) {
    return message_of([&] { merge_attention_backward({parts, first.out.view, {}, gradients}); });
  };
  EXPECT_EQ(refusal({}), "gradients has 0 parts; it must have 2, like parts");
  EXPECT_EQ(refusal(std::array{results[0].views(), results[0].views()}),
            "douts[1] overlaps the memory of douts[0]; only a separate buffer is accepted");
}

// The CPU back end, and faulty versions of it, stand in for the kernels.
TEST(MergeSelfCheck, PassesRightKernels) {
  EXPECT_EQ(gpu::check_merge(on_host, cpu::merge_attention), "");
  EXPECT_EQ(gpu::check_merge_backward(on_host, cpu::merge_attention_backward), "");
}

TEST(MergeSelfCheck, CatchesWrongOnes) {
  const auto drop_a_part = [](Parts parts, const AttentionPart& merged) {
    cpu::merge_attention(parts.subspan(1), merged);
  };
  const auto drop_dlse = [](MergeBackward tensors) {
    tensors.dlse.reset();
    cpu::merge_attention_backward(tensors);
  };
  EXPECT_NE(gpu::check_merge(on_host, drop_a_part), "");
  EXPECT_NE(gpu::check_merge(on_host, [](auto&&...) {}), "");
  EXPECT_NE(gpu::check_merge_backward(on_host, drop_dlse), "");
}

}  // namespace
}  // namespace truetile
