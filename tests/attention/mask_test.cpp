#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "support.hpp"

namespace truetile {
namespace {

constexpr int kQueries = 150;
constexpr int kKeys = 301;

// Query i sees the keys from i up to 2 i, and with equal scores averages their numbers.
void check_averages(const MaskSource& source) {
  std::vector<int> memory(mask_bytes(source) / sizeof(int));
  const Floats q({1, kQueries, 2, 8}, 0);
  const Floats k({1, kKeys, 1, 8}, 0);
  Floats v({1, kKeys, 1, 8});
  for (std::size_t index = 0; index < v.values.size(); ++index)
    v.values[index] = std::floor(static_cast<float>(index) / 8);
  const Floats out({1, kQueries, 2, 8});
  attention({.q = q.view, .k = k.view, .v = v.view, .mask = make_mask(source, memory.data())},
            {out.view});
  for (int query = 0; query < kQueries; ++query)
    EXPECT_FLOAT_EQ(out.values[16 * query + 15], query > 0 ? (3 * query - 1) / 2.0 : 0);
}

TEST(Mask, IsBuiltInTheCallersMemoryFromEitherSource) {
  std::vector<char> visible(std::size_t{kQueries} * kKeys);
  std::vector<int> starts(kQueries);
  std::vector<int> ends(kQueries);
  for (int query = 0; query < kQueries; ++query) {
    starts[query] = query;
    ends[query] = 2 * query;
    for (int key = query; key < 2 * query; ++key) visible[query * kKeys + key] = 1;
  }
  check_averages(TensorView::contiguous(visible.data(), DType::boolean, {1, 1, kQueries, kKeys}));
  const Intervals intervals = {
      TensorView::contiguous(starts.data(), DType::int32, {1, 1, kQueries, 1}),
      TensorView::contiguous(ends.data(), DType::int32, {1, 1, kQueries, 1}), kKeys};
  check_averages(intervals);
  EXPECT_TRUE(message_of([&] { make_mask(intervals, nullptr); }).starts_with("memory is null"));
  EXPECT_TRUE(
      message_of([&] { make_mask(intervals, starts.data()); }).starts_with("memory overlaps"));
}

TEST(Mask, ABiasGradientIsThatOfTheLse) {
  const Floats q({2, 3, 1, 8}, 0);
  const Floats k({2, 4, 1, 8}, 0);
  const Floats bias({4}, 1);
  const Floats out({2, 3, 1, 8});
  const Floats lse({2, 1, 3});
  const AttentionInputs inputs = {.q = q.view, .k = k.view, .v = k.view, .bias = bias.view};
  attention(inputs, {out.view, lse.view});

  const Floats dlse({2, 1, 3}, 1);
  const Floats dq({2, 3, 1, 8});
  const Floats dk({2, 4, 1, 8});
  const Floats dv({2, 4, 1, 8});
  const Floats dbias({4});
  attention_backward(
      {inputs, out.view, lse.view, q.view, dlse.view, {dq.view, dk.view, dv.view, {}, dbias.view}});
  for (const float gradient : dbias.values) EXPECT_NEAR(gradient, 6.0 / 4, 1e-6);
}

}  // namespace
}  // namespace truetile
