#include <gtest/gtest.h>

#include <array>

#include "base/text.hpp"
#include "ops/mla/api.hpp"
#include "support.hpp"

namespace truetile {
namespace {

using std::int64_t;

// Two queries of 70 heads on 67 keys, so that neither fills its last block on the CPU.
class Mla : public testing::Test {
 protected:
  static constexpr int kQueries = 2;
  static constexpr int kHeads = 70;
  static constexpr int kPageSize = 24;
  static constexpr MlaOptions kOptions = {.scale = 0.3};

  Mla() {
    std::minstd_rand random(1);
    for (Floats* tensor : {&q_nope, &q_pe, &cache}) tensor->randomize(random);
  }

  const float* key(int64_t position) const {
    const int64_t page = ids[position / kPageSize];
    return &cache.values[(page * kPageSize + position % kPageSize) * 576];
  }

  // The textbook formula for one row of q: the LSE, and one column of the output.
  std::pair<double, double> exact(int64_t row, int64_t column, double kv_scale) const {
    double total = 0;
    double weighted = 0;
    for (int64_t position = 0; position <= length - kQueries + row / kHeads; ++position) {
      double score = 0;
      for (int i = 0; i < 576; ++i) {
        const double q = i < 512 ? q_nope.values[row * 512 + i] : q_pe.values[row * 64 + i - 512];
        score += q * key(position)[i];
      }
      const double weight = std::exp(score * kv_scale * kOptions.scale.value_or(0));
      total += weight;
      weighted += weight * key(position)[column] * kv_scale;
    }
    return {std::log(total), weighted / total};
  }

  Floats q_nope{{1, kQueries, kHeads, 512}};
  Floats q_pe{{1, kQueries, kHeads, 64}};
  Floats cache{{3, kPageSize, 576}};
  Floats out{{1, kQueries, kHeads, 512}};
  Floats lse{{1, kHeads, kQueries}};
  std::array<int, 4> ids = {2, 0, 1, -1};
  int length = 67;
  MlaInputs inputs = {q_nope.view, q_pe.view, cache.view,
                      TensorView::contiguous(ids.data(), DType::int32, {1, 4}),
                      TensorView::contiguous(&length, DType::int32, {1})};
};

TEST_F(Mla, AgreesWithTheFormula) {
  inputs.kv_scale = 0.5F;
  mla_decode(inputs, {out.view, lse.view}, kOptions);
  for (int64_t row = 0; row < int64_t{kQueries} * kHeads; ++row) {
    const int64_t column = 511 - 3 * row;
    const auto [exact_lse, exact_out] = exact(row, column, 0.5);
    EXPECT_NEAR(lse.values[row % kHeads * kQueries + row / kHeads], exact_lse, 1e-5) << row;
    EXPECT_NEAR(out.values[row * 512 + column], exact_out, 1e-6) << row;
  }
}

TEST_F(Mla, BackEndsGetAnAxisForTheQueriesAndOneForTheKvHead) {
  const Floats flat_out({1, kHeads, 512});
  const Floats flat_lse({1, kHeads});
  inputs.q_nope = TensorView::contiguous(q_nope.view.data, DType::float32, {1, kHeads, 512});
  inputs.q_pe = TensorView::contiguous(q_pe.view.data, DType::float32, {1, kHeads, 64});
  ops::MlaDecode op = {inputs, kOptions, ops::ForwardResults::of({flat_out.view, flat_lse.view})};
  const MlaProblem problem = op.validate();
  const AttentionOutputs outputs = op.outputs();
  const auto layout = [](const TensorView& view) {
    return text(shape_of(view), " by ", strides_of(view));
  };
  EXPECT_EQ(layout(problem.q), "(1, 1, 70, 512) by (35840, 35840, 512, 1)");
  EXPECT_EQ(layout(problem.q_pe), "(1, 1, 70, 64) by (4480, 4480, 64, 1)");
  EXPECT_EQ(layout(problem.k), "(3, 24, 1, 576) by (13824, 576, 576, 1)");
  EXPECT_EQ(layout(problem.v), "(3, 24, 1, 512) by (13824, 576, 576, 1)");
  EXPECT_EQ(layout(outputs.out), layout(problem.q));
  EXPECT_EQ(layout(outputs.lse.value_or(TensorView{})), "(1, 70, 1) by (70, 1, 1)");
  EXPECT_EQ(mla_decode_shape(inputs, kOptions).keys, 4 * kPageSize);
}

// Python always allocates the LSE itself.
TEST_F(Mla, RefusesABadLse) {
  const auto complaint = [&](const TensorView& view) {
    return message_of([&] { mla_decode(inputs, {out.view, view}, kOptions); });
  };
  const auto view = [](void* data, DType dtype, int64_t rows, int64_t columns) {
    return TensorView::contiguous(data, dtype, {1, rows, columns});
  };
  EXPECT_EQ(complaint(view(lse.view.data, DType::float32, kQueries, kHeads)),
            "lse has shape (1, 2, 70); (requests, heads, queries) = (1, 70, 2) is accepted");
  EXPECT_EQ(complaint(view(lse.view.data, DType::float16, kHeads, kQueries)),
            "lse has dtype float16; float32 is accepted");
  EXPECT_EQ(complaint(view(out.view.data, DType::float32, kHeads, kQueries)),
            "lse overlaps the memory of out; only a separate buffer is accepted");
  lse.view.strides = {0, 1, kHeads};
  EXPECT_EQ(complaint(lse.view),
            "lse has strides (0, 1, 70); only a contiguous tensor is accepted");
  EXPECT_TRUE(std::isnan(out.values[0]));
}

// Validation touches no memory, so this needs no GPU.
TEST_F(Mla, AGpuTakesOnlyACacheWithAlignedRows) {
  for (TensorView* view :
       {&inputs.q_nope, &inputs.q_pe, &inputs.kv_cache, &inputs.page_table, &inputs.kv_lens}) {
    view->device = Device::cuda();
  }
  inputs.kv_cache.dtype = DType::float8_e4m3fn;
  inputs.kv_cache.strides = {16384, 584, 1};
  EXPECT_EQ(message_of([&] { mla_decode_shape(inputs, kOptions); }),
            "kv_cache has strides (16384, 584, 1); a cache is never copied, so on a GPU multiples "
            "of 16 are accepted for all but the last");
  inputs.kv_cache.shape[1] = 1;
  EXPECT_EQ((ops::MlaDecode{inputs, kOptions}).validate().k.strides[1], 576);
}

}  // namespace
}  // namespace truetile
