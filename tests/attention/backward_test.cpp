// The backward pass and packed batches.
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "ops/attention/api.hpp"
#include "support.hpp"

namespace truetile {
namespace {

using std::int64_t;

constexpr int64_t kHeads = 4;
constexpr int64_t kKvHeads = 2;
constexpr int64_t kDim = 16;
constexpr int64_t kValueDim = 8;

TensorView view_of(std::vector<int64_t>& offsets) {
  return TensorView::contiguous(offsets.data(), DType::int64, {std::ssize(offsets)});
}

// Some rows of a packed tensor, as a dense batch of one.
TensorView dense_rows(const TensorView& packed, int64_t first, int64_t end) {
  return TensorView::contiguous(static_cast<float*>(packed.data) + first * packed.strides[0],
                                packed.dtype, {1, end - first, packed.shape[1], packed.shape[2]});
}

// A packed call with sinks, on random inputs. Results start as NaN.
struct Step {
  Step(int64_t queries, int64_t keys, std::vector<int64_t> query_offsets,
       std::vector<int64_t> key_offsets, const AttentionOptions& options = {})
      : query_offsets(std::move(query_offsets)),
        key_offsets(std::move(key_offsets)),
        q({queries, kHeads, kDim}),
        k({keys, kKvHeads, kDim}),
        v({keys, kKvHeads, kValueDim}),
        out({queries, kHeads, kValueDim}),
        lse({kHeads, queries}),
        dout({queries, kHeads, kValueDim}),
        dlse({kHeads, queries}),
        dq({queries, kHeads, kDim}),
        dk({keys, kKvHeads, kDim}),
        dv({keys, kKvHeads, kValueDim}),
        options(options) {
    std::minstd_rand random;
    for (Floats* input : {&q, &k, &v, &sinks, &dout, &dlse}) input->randomize(random);
    this->options.sinks = sinks.view;
    const Packing packing = {view_of(this->query_offsets), view_of(this->key_offsets)};
    tensors = {{q.view, k.view, v.view, packing},       out.view, lse.view, dout.view, dlse.view,
               {dq.view, dk.view, dv.view, dsinks.view}};
  }

  void forward() const { attention(tensors.inputs, {tensors.out, tensors.lse}, options); }
  void backward() const { attention_backward(tensors, options); }

  void run() const {
    forward();
    backward();
  }

  // The function of which backward() finds the gradient.
  double loss() const {
    forward();
    const auto dot = [](const Floats& a, const Floats& b) {
      return std::inner_product(a.values.begin(), a.values.end(), b.values.begin(), 0.0);
    };
    return dot(out, dout) + dot(lse, dlse);
  }

  std::vector<int64_t> query_offsets, key_offsets;
  Floats q, k, v, out, lse, dout, dlse, dq, dk, dv;
  Floats sinks{{kHeads}};
  Floats dsinks{{kHeads}};
  AttentionOptions options;
  AttentionBackward tensors;
};

std::span<float> rows_of(Floats& tensor, int64_t first, int64_t end) {
  const int64_t stride = tensor.view.strides[0];
  return std::span(tensor.values).subspan(first * stride, (end - first) * stride);
}

bool all_are(std::span<const float> values, float wanted) {
  return std::ranges::all_of(values, [&](float value) { return value == wanted; });
}

bool all_finite(std::span<const float> values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

// Compares a gradient with central differences along a random direction.
void expect_gradient(Step& step, Floats& input, const Floats& gradient) {
  constexpr float kStep = 1e-2F;
  std::minstd_rand random(7);
  Floats direction({input.view.size()});
  direction.randomize(random);
  const std::vector<float> centre = input.values;
  const auto loss_at = [&](float distance) {
    std::ranges::transform(centre, direction.values, input.values.begin(),
                           [&](float value, float slope) { return value + distance * slope; });
    return step.loss();
  };
  const double measured = (loss_at(kStep) - loss_at(-kStep)) / (2 * kStep);
  loss_at(0);
  EXPECT_NEAR(std::inner_product(gradient.values.begin(), gradient.values.end(),
                                 direction.values.begin(), 0.0),
              measured, 2e-3 * (1 + std::abs(measured)));
}

TEST(Backward, AgreesWithFiniteDifferences) {
  Floats slopes({3, kHeads});
  std::minstd_rand random;
  slopes.randomize(random);
  for (float& slope : slopes.values) slope = std::abs(slope) / 8;
  for (const AttentionOptions& options :
       std::initializer_list<AttentionOptions>{{},
                                               {.causal = true, .scale = -0.5},
                                               {.window = {70, 3}, .softcap = 0.5},
                                               {.scale = 0, .alibi_slopes = slopes.view}}) {
    Step step(340, 345, {0, 5, 270, 340}, {0, 2, 75, 345}, options);
    step.run();
    expect_gradient(step, step.q, step.dq);
    expect_gradient(step, step.k, step.dk);
    expect_gradient(step, step.v, step.dv);
    expect_gradient(step, step.sinks, step.dsinks);
  }
}

TEST(Backward, IsFiniteForHugeScores) {
  Step step(70, 70, {0, 70}, {0, 70}, {.scale = 1e12});
  step.forward();
  for (float& lse : step.lse.values) lse = std::nextafter(lse, -INFINITY);  // as a GPU's may be
  step.backward();
  for (const Floats* gradient : {&step.dq, &step.dk, &step.dv, &step.dsinks}) {
    EXPECT_TRUE(all_finite(gradient->values));
  }
}

TEST(Backward, IgnoresWhatArrivesAtRowsThatSeeNoKey) {
  Step step(5, 2, {0, 5}, {0, 2}, {.causal = true});
  step.options.sinks = step.tensors.gradients.dsinks = std::nullopt;
  std::ranges::fill(rows_of(step.dout, 0, 3), NAN);
  step.dlse.values[0] = NAN;
  step.run();
  EXPECT_TRUE(all_are(rows_of(step.dq, 0, 3), 0));
  EXPECT_TRUE(all_finite(step.dk.values) && all_finite(step.dv.values));
}

TEST(Backward, GivesTheSameBitsOnAnyNumberOfThreads) {
  const auto gradients_on = [](const char* threads) {
    setenv("TRUETILE_CPU_THREADS", threads, 1);
    const Step step(600, 600, {0, 600}, {0, 600});
    step.run();
    unsetenv("TRUETILE_CPU_THREADS");
    return std::vector{step.dq.values, step.dk.values, step.dv.values, step.dsinks.values};
  };
  EXPECT_TRUE(gradients_on("1") == gradients_on("5"));
}

TEST(Backward, RefusesBadTensorsAndWritesNothing) {
  Step step(4, 6, {0, 4}, {0, 6});
  const auto refusal = [&](auto spoil) {
    AttentionBackward tensors = step.tensors;
    spoil(tensors);
    return message_of([&] { attention_backward(tensors, step.options); });
  };
  EXPECT_EQ(refusal([](auto& t) { t.gradients.dq = t.inputs.q; }),
            "dq overlaps the memory of q; only a separate buffer is accepted");
  EXPECT_EQ(refusal([](auto& t) { t.gradients.dv.data = t.gradients.dk.data; }),
            "dv overlaps the memory of dk; only a separate buffer is accepted");
  EXPECT_EQ(refusal([](auto& t) { t.gradients.dv.data = t.dout.data; }),
            "dv overlaps the memory of dout; only a separate buffer is accepted");
  EXPECT_EQ(refusal([](auto& t) { t.gradients.dk = t.gradients.dv; }),
            "dk has shape (6, 2, 8); (total_keys, kv_heads, head_dim) = (6, 2, 16) is accepted");
  EXPECT_EQ(refusal([](auto& t) { t.gradients.dsinks->dtype = DType::float16; }),
            "dsinks has dtype float16; float32 is accepted");
  EXPECT_EQ(refusal([](auto& t) { t.inputs.q.dtype = DType::int32; }),
            "q has dtype int32; float16, bfloat16 and float32 are accepted");
  EXPECT_EQ(refusal([](auto& t) { t.inputs.packing->cu_seqlens_k.dtype = DType::float32; }),
            "cu_seqlens_k has dtype float32; int32 and int64 are accepted");
  EXPECT_TRUE(refusal([&](auto&) { step.key_offsets[1] = 7; }).starts_with("cu_seqlens_k[1] is 7"));
  EXPECT_EQ(refusal([&](auto&) { step.options.sinks.reset(); }),
            "dsinks is given without sinks; it is accepted only with them");
  EXPECT_TRUE(std::isnan(step.dq.values.front()));
}

TEST(Packed, EqualsDenseWhateverTheOtherRowsHold) {
  Step step(80, 90, {2, 3, 3, 73, 78}, {1, 4, 9, 80, 88}, {.causal = true});
  for (Floats* input : {&step.q, &step.dout}) std::ranges::fill(rows_of(*input, 0, 3), NAN);
  for (Floats* input : {&step.k, &step.v}) std::ranges::fill(rows_of(*input, 80, 90), NAN);
  std::ranges::fill(rows_of(step.k, 0, 9), NAN);
  step.tensors.dlse.reset();
  step.run();

  Step dense(70, 71, {0}, {0});
  const auto whole = [](const Floats& x) { return dense_rows(x.view, 0, x.view.shape[0]); };
  dense.options.causal = true;
  dense.options.sinks = step.sinks.view;
  dense.tensors = {
      .inputs = {dense_rows(step.q.view, 3, 73), dense_rows(step.k.view, 9, 80),
                 dense_rows(step.v.view, 9, 80)},
      .out = whole(dense.out),
      .lse = TensorView::contiguous(dense.lse.view.data, DType::float32, {1, kHeads, 70}),
      .dout = dense_rows(step.dout.view, 3, 73),
      .gradients = {whole(dense.dq), whole(dense.dk), whole(dense.dv)}};
  dense.run();
  EXPECT_TRUE(std::ranges::equal(rows_of(step.out, 3, 73), dense.out.values));
  EXPECT_TRUE(std::ranges::equal(rows_of(step.dq, 3, 73), dense.dq.values));
  EXPECT_TRUE(std::ranges::equal(rows_of(step.dk, 9, 80), dense.dk.values));
  EXPECT_TRUE(std::ranges::equal(rows_of(step.dv, 9, 80), dense.dv.values));
  EXPECT_TRUE(all_are(rows_of(step.dk, 4, 9), 0));  // keys without queries
}

TEST(Packed, ClearsRowsOutsideEverySequence) {
  for (const auto& offsets : {std::vector<int64_t>{3}, {3, 3, 3}}) {
    Step step(300, 5, offsets, offsets);
    for (Floats* input : {&step.q, &step.k, &step.v, &step.dout, &step.dlse}) {
      std::ranges::fill(input->values, NAN);
    }
    step.run();
    EXPECT_TRUE(all_are(step.lse.values, -INFINITY));
    for (const Floats* result : {&step.out, &step.dq, &step.dk, &step.dv, &step.dsinks}) {
      EXPECT_TRUE(all_are(result->values, 0));
    }
  }
}

TEST(Packed, HintsRaiseTheTypicalLengthUpToTheTotal) {
  Step step(100, 100, {0, 1, 2, 3, 100}, {0, 1, 2, 3, 100});
  const auto typical = [&](std::optional<int64_t> hint) {
    AttentionInputs inputs = {step.q.view, step.k.view, step.v.view};
    inputs.packing = {view_of(step.query_offsets), view_of(step.key_offsets), hint};
    return typical_band(ops::validate(inputs, {})).queries;
  };
  EXPECT_EQ(typical({}), 25);
  EXPECT_EQ(typical(0), 25);
  EXPECT_EQ(typical(97), 48);
  EXPECT_EQ(typical(int64_t{1} << 62), 100);
}

TEST(BackwardCost, CountsFiveProductsAndRaisesRatherThanWraps) {
  const Cost cost =
      attention_backward_cost({2, 4, 4, 6, 3, 192, 128}, DType::bfloat16, {.causal = true});
  EXPECT_EQ(cost.flops, 2 * (2 * 10) * 6 * (3 * 192 + 2 * 128));
  EXPECT_EQ(cost.bytes, 2 * (2 * 4) * (6 + 3) * (192 + 128) * 2);
  EXPECT_EQ(message_of(
                [] { attention_backward_cost({1, 1 << 29, 1 << 29, 1, 1, 8, 8}, DType::float16); }),
            "the FLOP count does not fit 64 bits");
}

}  // namespace
}  // namespace truetile
