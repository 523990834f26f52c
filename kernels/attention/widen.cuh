// Copies e4m3 rows to 16 bits, which is exact. WidenRows does so for the heads that attention needs
// first, and the spare warps of the attention kernel for the others, which hides 5% of a call of
// 4096 tokens. Widening each block as it lands would cost twice that, since every tile repeats it.
#pragma once

#include "attention/widen_params.hpp"
#include "core/decode.cuh"
#include "ptx/grid.cuh"
#include "ptx/tma.cuh"

namespace truetile::kernels {

// By a whole warp. Returns the piece's head.
template <Element kElement, int kAtOnce>
TT_DEVICE u32 widen_piece(const WidenRowsParams& params, u32 piece) {
  const u32 head = params.head_pieces.divide(piece);
  const u32 batch = params.sequence_heads.divide(head);
  const int first_row = (piece - head * params.head_pieces.value) * params.piece_rows;
  const u32 row_chunks = params.row_chunks.value;
  const int last = min(params.piece_rows, params.rows - first_row) * row_chunks - 1;
  const u8* const codes =
      params.codes.at(batch, first_row, head - batch * params.sequence_heads.value);
  uint4* const result =
      reinterpret_cast<uint4*>(params.result) + (i64{head} * params.rows + first_row) * row_chunks;
  const auto source = [&](u32 chunk) {
    const u32 row = params.row_chunks.divide(chunk);
    return reinterpret_cast<const uint2*>(codes + row * params.codes.row_stride) +
           (chunk - row * row_chunks);
  };
  // A warp that is short of registers then waits for DRAM only once.
  if constexpr (kAtOnce * kWarpThreads < kPieceChunks) {
    constexpr int kFetched = 64 / sizeof(uint2);
#pragma unroll 1
    for (int chunk = kFetched * ptx::fresh_lane(); chunk <= last; chunk += kFetched * kWarpThreads)
      ptx::prefetch_to_l2(source(chunk), 1);
  }
#pragma unroll 1
  for (int first = ptx::fresh_lane(); first <= last; first += kAtOnce * kWarpThreads) {
    uint2 words[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      words[i] = __ldcs(source(min(first + i * kWarpThreads, last)));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const auto pair = [&](u32 word, int half) {
        return e4m3x2_to_pair<kElement>(ptx::half_of(word, half));
      };
      if (first + i * kWarpThreads <= last)
        result[first + i * kWarpThreads] = {pair(words[i].x, 0), pair(words[i].x, 1),
                                            pair(words[i].y, 0), pair(words[i].y, 1)};
    }
  }
  __syncwarp();
  return head;
}

struct WidenRows {
  static TT_DEVICE void run(const WidenRowsParams& params) {
    constexpr int kWarps = kWidenRowsThreads / kWarpThreads;
    constexpr int kWholePiece = kPieceChunks / kWarpThreads;
    const u32 pieces = params.early_heads * params.head_pieces.value;
    const u32 piece = blockIdx.x * kWarps + threadIdx.x / kWarpThreads;
    ptx::let_next_grid_launch();
    ptx::wait_for_previous_grid();
    if (piece < pieces) {
      params.element == Element::float16
          ? widen_piece<Element::float16, kWholePiece>(params, piece)
          : widen_piece<Element::bfloat16, kWholePiece>(params, piece);
    }
    if (params.counters == nullptr) return;
    for (u32 head = blockIdx.x * blockDim.x + threadIdx.x; head <= params.heads;
         head += gridDim.x * blockDim.x)
      params.counters[head] = head == params.heads ? pieces : params.head_pieces.value;
  }
};

// By a spare warp. Pieces are drawn, not assigned, so no CTA waits for one that has yet to start.
template <Element kElement, int kAtOnce>
TT_DEVICE void widen_late_heads(const WidenRowsParams& params) {
  if (params.counters == nullptr) return;
#pragma unroll 1
  for (;;) {
    const u32 piece =
        ptx::uniform(ptx::fresh_lane() == 0 ? atomicAdd(params.counters + params.heads, 1) : 0);
    if (piece >= params.heads * params.head_pieces.value) return;
    const u32 head = widen_piece<kElement, kAtOnce>(params, piece);
    if (ptx::fresh_lane() == 0) ptx::count_down(params.counters + head, 1);
  }
}

// After this, TMA may read the head.
TT_DEVICE void wait_until_widened(const WidenRowsParams& params, int batch, int head) {
  if (params.counters == nullptr) return;
  const u32 index = batch * params.sequence_heads.value + head;
  if (index < params.early_heads) return;
  ptx::wait_for_zero(params.counters + index);
  ptx::fence_async_proxy_global();
}

}  // namespace truetile::kernels
