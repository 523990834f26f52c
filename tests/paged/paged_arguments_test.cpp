#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <set>

#include "base/checks.hpp"
#include "support.hpp"

namespace truetile {
namespace {

using std::int64_t;

TensorView indices(std::vector<int>& values, std::initializer_list<int64_t> shape) {
  return TensorView::contiguous(values.data(), DType::int32, shape);
}

// One decode on three keys, in two pages of two.
class Paged : public testing::Test {
 protected:
  Floats q{{1, 1, 1, 8}, 0};
  Floats k_cache{{2, 2, 1, 8}};
  Floats v_cache{{2, 2, 1, 8}};
  std::vector<int> ids = {1, 0, -1};
  std::vector<int> lengths = {3};
  PagedInputs inputs = {
      q.view, {k_cache.view, v_cache.view}, indices(ids, {1, 3}), indices(lengths, {1})};
};

TEST_F(Paged, AttendsToWhatWasAppended) {
  Floats tokens({4, 1, 8});
  for (int index = 0; index < 32; ++index) tokens.values[index] = static_cast<float>(index);
  std::vector<int> slots = {2, 3, 0, -1};
  inputs.cache.v_scale = 0.25F;
  append_kv(tokens.view, tokens.view, inputs.cache, indices(slots, {4}));
  EXPECT_EQ(v_cache.values[0], 16 / 0.25);
  EXPECT_TRUE(std::isnan(v_cache.values[8]));

  const Floats out({1, 1, 1, 8});
  const Floats lse({1, 1, 1});
  paged_attention(inputs, {out.view, lse.view});
  EXPECT_FLOAT_EQ(out.values[0], (0 + 8 + 16) / 3.F);
  EXPECT_FLOAT_EQ(lse.values[0], std::log(3.F));
}

// Validation touches no memory, so these need no GPU.
TEST_F(Paged, AGpuTakesOnlyCachesWithAlignedRows) {
  alignas(16) std::array<char, 32> memory = {};
  for (TensorView* view : {&inputs.q, &inputs.page_table, &inputs.kv_lens}) {
    view->device = Device::cuda();
  }
  inputs.q.shape[3] = 16;
  const auto complaint = [&](int offset, int64_t slot_stride, int64_t value_dim) {
    inputs.cache.k =
        TensorView::contiguous(memory.data(), DType::float8_e4m3fn, {2, 2, 1, 16}, Device::cuda());
    inputs.cache.v = inputs.cache.k;
    inputs.cache.v.data = memory.data() + offset;
    inputs.cache.v.shape[3] = value_dim;
    inputs.cache.v.strides = {64, slot_stride, 7, 1};
    return message_of([&] { paged_attention_shape(inputs); });
  };
  EXPECT_EQ(complaint(16, 32, 16), "nothing was thrown");
  EXPECT_TRUE(complaint(8, 32, 16).starts_with("v_cache has address"));
  EXPECT_TRUE(complaint(0, 24, 16).starts_with("v_cache has strides (64, 24, 7, 1)"));
  EXPECT_EQ(complaint(0, 32, 24),
            "v_cache has head dim 24; on a GPU, multiples of 16 are accepted for float8_e4m3fn");
}

TEST_F(Paged, SizesBeyondAnyIndexAreRefusedOrCut) {
  inputs.page_table.shape[1] = int64_t{1} << 62;
  EXPECT_EQ(paged_attention_shape(inputs).keys, 1 << 29);
  inputs.cache.k.shape[1] = inputs.cache.v.shape[1] = 0;
  EXPECT_EQ(message_of([&] { paged_attention_shape(inputs); }),
            "k_cache has page size 0; 1 to 2^29 is accepted");
  inputs.cache.k.shape[0] = inputs.cache.v.shape[0] = int64_t{1} << 31;
  EXPECT_EQ(message_of([&] { paged_attention_shape(inputs); }),
            "k_cache has 2147483648 pages; 0 to 2^31 - 1 are accepted");
}

std::set<const char*> addresses_of(const TensorView& bytes) {
  std::set<const char*> addresses;
  for (int64_t index = 0; index < bytes.size(); ++index) {
    const char* address = static_cast<const char*>(bytes.data);
    for (int64_t axis = 0, rest = index; axis < bytes.rank; rest /= bytes.shape[axis++]) {
      address += rest % bytes.shape[axis] * bytes.strides[axis];
    }
    addresses.insert(address);
  }
  return addresses;
}

TEST(InterleavedCaches, AreRefusedExactlyIfTheyShareAnElement) {
  std::array<char, 400> memory = {};
  using Strides = std::array<int64_t, TensorView::kMaxRank>;
  for (const Strides& strides : {Strides{40, 11, 5, 1}, {-24, 5, 80, 1}, {6, 20, -45, 1}}) {
    const TensorView k = {&memory[200], DType::uint8, {}, 4, {3, 2, 2, 3}, strides};
    const std::set<const char*> taken = addresses_of(k);
    for (int distance = -100; distance <= 100; ++distance) {
      const TensorView v = {&memory[200 + distance], DType::uint8, {}, 4, {3, 2, 2, 2}, strides};
      const bool shared = std::ranges::any_of(
          addresses_of(v), [&](const char* address) { return taken.contains(address); });
      const std::string message =
          message_of([&] { ops::require_no_common_element({"v", v}, {"k", k}); });
      EXPECT_EQ(message.starts_with("v overlaps"), shared) << strides[0] << ", " << distance;
    }
  }
}

}  // namespace
}  // namespace truetile
