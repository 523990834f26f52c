#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <vector>

#include "support.hpp"

namespace truetile {
namespace {

// Exact-size buffers, so that ASan sees any access outside them. Row j of V is all j; Q and K are
// 0.
struct Buffers {
  Buffers(std::int64_t queries, std::int64_t keys)
      : q(queries * 2 * 8),
        k(keys * 8),
        v(keys * 24),
        out(queries * 2 * 24, NAN),
        lse(queries * 2, NAN) {
    for (std::size_t index = 0; index < v.size(); ++index) v[index] = std::floor(index / 24.0);
    inputs = {TensorView::contiguous(q.data(), DType::float32, {1, queries, 2, 8}),
              TensorView::contiguous(k.data(), DType::float32, {1, keys, 1, 8}),
              TensorView::contiguous(v.data(), DType::float32, {1, keys, 1, 24})};
    outputs = {TensorView::contiguous(out.data(), DType::float32, {1, queries, 2, 24}),
               TensorView::contiguous(lse.data(), DType::float32, {1, 2, queries})};
  }

  std::vector<float> q, k, v, out, lse;
  AttentionInputs inputs;
  AttentionOutputs outputs;
};

TEST(Attention, AveragesTheVisibleValuesWhenScoresAreEqual) {
  for (const auto& [queries, keys] : {std::pair{1, 1}, {5, 2}, {67, 301}, {515, 259}, {3, 0}}) {
    Buffers buffers(queries, keys);
    attention(buffers.inputs, buffers.outputs, {.window = {70, 3}});
    for (int row = 0; row < queries; ++row) {
      const int first = std::max(row + keys - queries - 70, 0);
      const int last = std::min(row + keys - queries + 3, keys - 1);
      const int count = std::max(last - first + 1, 0);
      EXPECT_FLOAT_EQ(buffers.out[row * 48 + 47], count > 0 ? (first + last) / 2.0 : 0);
      EXPECT_FLOAT_EQ(buffers.lse[queries + row], std::log(count));
    }
  }
}

TEST(Attention, RefusesABadLseAndWritesNothing) {
  Buffers buffers(4, 4);
  const auto refusal = [&](const TensorView& lse) {
    return message_of<InvalidArgument>(
        [&] { attention(buffers.inputs, {buffers.outputs.out, lse}); });
  };
  TensorView lse = TensorView::contiguous(buffers.lse.data(), DType::float16, {1, 2, 4});
  EXPECT_EQ(refusal(lse), "lse has dtype float16; float32 is accepted");
  lse.dtype = DType::float32;
  lse.data = buffers.out.data();
  EXPECT_EQ(refusal(lse), "lse overlaps the memory of out; only a separate buffer is accepted");
  lse.strides = {8, 1, 2};
  EXPECT_EQ(refusal(lse), "lse has strides (8, 1, 2); only a contiguous tensor is accepted");
  EXPECT_TRUE(std::isnan(buffers.out.front()));
}

TEST(Attention, RefusesMalformedViews) {
  Buffers buffers(4, 4);
  const auto refusal = [&] {
    return message_of<InvalidArgument>([&] { attention(buffers.inputs, buffers.outputs); });
  };
  buffers.inputs.v.data = nullptr;
  EXPECT_TRUE(refusal().starts_with("v has address 0"));
  buffers.inputs.k.shape[1] = -4;
  EXPECT_TRUE(refusal().starts_with("k has shape (1, -4, 1, 8)"));
  buffers.inputs.q.rank = 99;
  EXPECT_TRUE(refusal().starts_with("q has rank 99"));
}

TEST(AttentionCost, CountsVisiblePairsAndTheBytesTheyNeed) {
  const AttentionShape prefill = {8, 2048, 4096, 32, 8, 128, 128};
  EXPECT_EQ(attention_cost(prefill, DType::bfloat16, {.causal = true}).flops, 824'767'938'560);
  EXPECT_EQ(attention_cost(prefill, DType::bfloat16).flops, std::int64_t{1} << 40);
  const AttentionShape decode = {1, 1, 4096, 4, 1, 64, 32};
  EXPECT_EQ(attention_cost(decode, DType::float16, {.window = {9, 0}}).bytes, (4 + 10) * 96 * 2);
}

TEST(AttentionCost, RaisesRatherThanWraps) {
  const AttentionShape huge = {1 << 20, 1 << 29, 1 << 29, 1, 1, 8, 8};
  EXPECT_EQ(message_of<InvalidArgument>([&] { attention_cost(huge, DType::float16); }),
            "the FLOP count does not fit 64 bits");
}

}  // namespace
}  // namespace truetile
