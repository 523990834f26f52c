// e4m3 becomes float16 in one instruction a pair and bfloat16 in four, so the products with an e4m3
// cache are always in float16, and bfloat16 queries are brought into its range.
#pragma once

#include "common/decode.cuh"
#include "sm90/tile.cuh"

namespace truetile::kernels::sm90 {

// Rewrites the warp's 16 rows, and returns the power of two by which this thread's two became too
// small. It is exact for every value above 2^-31 of the largest in those two rows.
template <int kRows, int kColumns, bool kInBands>
TT_DEVICE float bfloat16_to_float16(SharedTile<kRows, kColumns, kInBands>& q, int warp_row) {
  constexpr int kPanelSlices = panel_columns(kColumns) / kMmaDepth;
  const u32 lane = ptx::fresh_lane();
  const auto for_each_slice = [&](auto visit) {
    auto start = q.place(warp_row + lane % 16, lane / 16 * 8);
#pragma unroll 1
    for (int panel = 0; panel < q.kPanels; ++panel, start.address += q.kPanelBytes) {
      u32 slices[kPanelSlices][4];
#pragma unroll
      for (int i = 0; i < kPanelSlices; ++i)
        ptx::load_matrices(slices[i], start.further(i * kMmaDepth));
#pragma unroll
      for (int i = 0; i < kPanelSlices; ++i) visit(slices[i], start.further(i * kMmaDepth));
    }
  };

  float largest = 0;  // of the finite values
  for_each_slice([&](const u32(&pairs)[4], u32) {
#pragma unroll
    for (const u32 pair : pairs) {
      const float2 values = pair_to_floats(ptx::fma_bf16x2(pair, 0, pair));  // Inf * 0 is NaN
      largest = fmaxf(largest, fmaxf(fabsf(values.x), fabsf(values.y)));
    }
  });
  constexpr int kTopPower = 14;
  const int exponent = __float_as_int(ptx::max_lanes<4>(largest)) >> 23;
  const int shortfall = larger(exponent - 127 - kTopPower, -64);

  const float factor = ptx::power_of_two(-shortfall);
  for_each_slice([&](u32(&pairs)[4], u32 address) {
#pragma unroll
    for (u32& pair : pairs) {
      const float2 values = pair_to_floats(pair);
      pair = ptx::pack<Element::float16>(values.x * factor, values.y * factor);
    }
    ptx::store_matrices(address, pairs);
  });
  __syncwarp();
  return ptx::power_of_two(shortfall);
}

}  // namespace truetile::kernels::sm90
