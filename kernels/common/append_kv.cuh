// Writes tokens to their slots of a paged cache. A slot outside the pool is skipped, and of
// tokens that share a slot the last stays.
#pragma once

#include "common/append_kv.hpp"
#include "common/chunk.cuh"
#include "ptx/grid.cuh"
#include "ptx/narrow.cuh"

namespace truetile::kernels {

TT_DEVICE void store_scaled(const AppendedSide& side, int request, i64 page, i64 slot, u32 head,
                            u32 column, Chunk chunk) {
  char* const row = side.cache + page * side.cache_strides[0] + slot * side.cache_strides[1] +
                    head * side.cache_strides[2];
  const float scale = value_of(side.scale, request, head);
  for (float& value : chunk.values) value /= scale;
  if (side.cache_element == Element::float8_e4m3) {
    const auto* const halves = reinterpret_cast<const float4*>(chunk.values);
    *reinterpret_cast<uint2*>(row + column) = {ptx::to_e4m3x4(halves[0]),
                                               ptx::to_e4m3x4(halves[1])};
  } else if (side.cache_element == Element::float16) {
    Access<Element::float16, true>::store(row + column * kElementBytes, 0, kChunkColumns, chunk);
  } else {
    Access<Element::bfloat16, true>::store(row + column * kElementBytes, 0, kChunkColumns, chunk);
  }
}

class AppendKv {
 public:
  static TT_DEVICE void run(const AppendParams& params) {
    ptx::let_next_grid_launch();
    ptx::wait_for_previous_grid();
    for (int token = params.tokens.begin + blockIdx.x; token < params.tokens.end;
         token += gridDim.x) {
      const i64 slot = params.slots[token];
      bool replaced = false;
#pragma unroll 8
      for (int later = token + 1 + threadIdx.x; later < params.tokens.end; later += kAppendThreads)
        replaced |= params.slots[later] == slot;
      if (__syncthreads_or(replaced) || slot < 0 || slot >= params.pool_slots) continue;
      const i64 page = slot / params.page_size;
      append(params.k, params.kv_heads, token, page, slot - page * params.page_size);
      append(params.v, params.kv_heads, token, page, slot - page * params.page_size);
    }
  }

 private:
  static TT_DEVICE void append(const AppendedSide& side, u32 heads, int token, i64 page, i64 slot) {
    const char* const rows = side.rows + token * side.row_strides[0];
    with_access(side.format, [&](auto access) {
      for (u32 index = threadIdx.x; index < heads * side.row_chunks.value;
           index += kAppendThreads) {
        const u32 head = side.row_chunks.divide(index);
        const u32 column = (index - head * side.row_chunks.value) * kChunkColumns;
        store_scaled(side, 0, page, slot, head, column,
                     access.load(rows + head * side.row_strides[1] + column * side.row_strides[2],
                                 side.row_strides[2], kChunkColumns));
      }
    });
  }
};

}  // namespace truetile::kernels
