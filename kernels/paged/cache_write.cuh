// The two kernels that write a paged cache. Memory bounds both, and a thread moves eight columns at
// a time.
//
// AppendKv writes tokens to their slots. StepCache runs before the attention of
// kvcache_attention(). There a row of a cache is one page, and with left padding every key is a
// page, so the paged kernels know nothing of either.
#pragma once

#include "core/element.cuh"
#include "paged/destinations.cuh"
#include "paged/tile_scheduler.cuh"
#include "ptx/grid.cuh"
#include "ptx/narrow.cuh"

namespace truetile::kernels {

TT_DEVICE char* cache_row(const AppendedSide& side, i64 page, i64 slot, u32 head) {
  return side.cache + page * side.cache_strides[0] + slot * side.cache_strides[1] +
         head * side.cache_strides[2];
}

TT_DEVICE void store_scaled(const AppendedSide& side, int request, i64 page, i64 slot, u32 head,
                            u32 column, Chunk chunk) {
  char* const row = cache_row(side, page, slot, head);
  const float scale = value_of(side.scale, request, head);
  if (scale != 1) {
    for (float& value : chunk.values) value /= scale;
  }
  if (side.cache_element == Element::float8_e4m3) {
    const auto* const halves = reinterpret_cast<const float4*>(chunk.values);
    *reinterpret_cast<uint2*>(row + column) = {ptx::to_e4m3x4(halves[0]),
                                               ptx::to_e4m3x4(halves[1])};
  } else if (side.cache_element == Element::float16) {
    Access<Element::float16, true>::store(row + column * u32{sizeof(u16)}, 0, kChunkColumns, chunk);
  } else {
    Access<Element::bfloat16, true>::store(row + column * u32{sizeof(u16)}, 0, kChunkColumns,
                                           chunk);
  }
}

// Half of a CTA takes the keys, and half the values.
class AppendKv {
 public:
  static TT_DEVICE void run(const AppendParams& params) {
    __shared__ Destinations destinations;
    const AppendedSide& side = params.sides[threadIdx.x / kSideThreads];
    const u32 token_chunks = params.kv_heads * side.row_chunks.value;
    const Range tokens = destinations.tokens(params);
    const auto chunk_at = [&](u32 index) {
      const u32 head = side.row_chunks.divide(index);
      const u32 column = (index - head * side.row_chunks.value) * kChunkColumns;
      return Place{head, column,
                   side.rows + tokens.begin * side.row_strides[0] + head * side.row_strides[1] +
                       column * side.row_strides[2]};
    };
    ptx::let_next_grid_launch();
    ptx::wait_for_previous_grid();
    ptx::prefetch_line(chunk_at(min(threadIdx.x % kSideThreads, token_chunks - 1)).source);
    destinations.find(params);
    with_access(side.format, [&]<Element kElement, bool kAligned>(
                                 Access<kElement, kAligned> access) {
      constexpr int kAtOnce =
          kAligned && kElement != Element::float32 ? 2 : 1;  // tokens, as registers allow
      for (u32 index = threadIdx.x % kSideThreads; index < token_chunks; index += kSideThreads) {
        const auto [head, column, source] = chunk_at(index);
#pragma unroll 1
        for (int first = 0; first < tokens.size(); first += kAtOnce) {
          Chunk chunks[kAtOnce];
#pragma unroll
          for (int i = 0; i < kAtOnce; ++i)
            chunks[i] =
                access.load(source + min(first + i, tokens.size() - 1) * side.row_strides[0],
                            side.row_strides[2], kChunkColumns);
#pragma unroll
          for (int i = 0; i < kAtOnce && first + i < tokens.size(); ++i) {
            if (const auto [page, slot] = destinations[first + i]; page >= 0)
              store_scaled(side, 0, page, slot, head, column, chunks[i]);
          }
        }
      }
    });
  }

 private:
  static constexpr int kSideThreads = kAppendThreads / 2;

  struct Place {
    u32 head;
    u32 column;
    const char* source;
  };
};

// What precedes attention to a cache that grows: it appends the new tokens, applies rotary
// embedding to them and to the queries, and writes the page table that attention reads. A request
// with a fault writes nothing to the cache, and gets a length that attention answers with NaN.
class StepCache {
 public:
  static TT_DEVICE void run(const CacheStepParams& params) {
    ptx::let_next_grid_launch();
    ptx::wait_for_previous_grid();
    const CacheRequests& requests = params.requests;
    const int request = blockIdx.x / params.request_ctas;
    const u32 thread = blockIdx.x % params.request_ctas * kCacheStepThreads + threadIdx.x;
    const u32 threads = params.request_ctas * kCacheStepThreads;
    const CacheStep step = requests.step_of(request);
    const int count = gridDim.x / params.request_ctas;
    const bool sound = owns_its_tokens(requests.queries, request, count) &&
                       owns_its_tokens(requests.appended, request, count) &&
                       step.fault == CacheStep::Fault::none;
    if (thread == 0) params.seen.lengths[request] = sound ? step.keys.size() : -1;
    if (!sound) return;

    for (u32 entry = thread; entry < params.seen.entries_of(step); entry += threads)
      params.seen.write(requests, request, step, entry);

    // The sides' chunks are laid end to end, so that a decode's all move at once.
    u64 index = thread;
#pragma unroll 1
    for (int side = 0; side < 3; ++side) {
      const u32 token_chunks = params.sides[side].heads * params.sides[side].row_chunks.value;
      const u64 chunks = u64{token_chunks} * (side == 0 ? step.queries : step.appended).size();
      for (; index < chunks; index += threads)
        move(params, side, request, step, index / token_chunks, index % token_chunks);
      index -= chunks;
    }
  }

 private:
  // Not if an earlier offset lies past its first, or a later one before its end: see offsets.cuh.
  static TT_DEVICE bool owns_its_tokens(const TokenOwners& owners, int request, int requests) {
    if (!owners.ragged()) return true;
    const i64 begin = owners.begin(request);
    const i64 end = owners.end(request);
    bool disputed = false;
    for (int index = threadIdx.x; index <= requests; index += kCacheStepThreads) {
      const i64 other = owners.begin(index);
      disputed |=
          other >= 0 && other <= owners.tokens && (index <= request ? other > begin : other < end);
    }
    return !__syncthreads_or(disputed);
  }

  static TT_DEVICE void move(const CacheStepParams& params, int index, int request,
                             const CacheStep& step, int token, u32 chunk_in_token) {
    const CacheRequests& requests = params.requests;
    const SteppedSide& side = params.sides[index];
    const bool is_query = index == 0;
    const u32 head = side.row_chunks.divide(chunk_in_token);
    const int column = (chunk_in_token - head * side.row_chunks.value) * kChunkColumns;
    const int batch = (is_query ? requests.queries : requests.appended).batch_of(request);
    const int row = (is_query ? step.queries : step.appended).begin + token;
    const int key = step.first_new_key() + token;
    const int page = is_query ? batch : requests.page_of(step, key);
    const int slot = is_query ? row : key % requests.table.page_size;
    if (page < 0) return;

    const char* const source = side.rows + batch * side.batch_stride + row * side.row_strides[0] +
                               head * side.row_strides[1];
    if (side.format.element == Element::float8_e4m3)
      return copy_codes(side, source + column * side.row_strides[2],
                        cache_row(side, page, slot, head) + column);
    const auto load = [&](int first) {
      Chunk chunk;
      with_access(side.format, [&](auto access) {
        chunk =
            access.load(source + first * side.row_strides[2], side.row_strides[2], kChunkColumns);
      });
      return chunk;
    };
    Chunk chunk = load(column);
    if (index < 2 && column < 2 * params.rotation.pairs) {
      const int position = step.position + (!is_query || requests.queries_advance ? token : 0);
      chunk = rotated(chunk, column, params.rotation, position, load);
    }
    store_scaled(side, request, page, slot, head, column, chunk);
  }

  // They have been divided by the scale already.
  static TT_DEVICE void copy_codes(const SteppedSide& side, const char* source, char* destination) {
    if (side.format.aligned) {
      *reinterpret_cast<uint2*>(destination) = *reinterpret_cast<const uint2*>(source);
    } else {
      for (int i = 0; i < kChunkColumns; ++i) destination[i] = source[i * side.row_strides[2]];
    }
  }

  static TT_DEVICE Chunk rotated(const Chunk& own, int column, const Rotation& rotation,
                                 int position, auto load) {
    const bool upper = column >= rotation.pairs;
    const int first_pair = upper ? column - rotation.pairs : column;
    const Chunk apart =
        rotation.interleaved ? own : load(upper ? first_pair : column + rotation.pairs);
    Chunk result;
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i) {
      const int pair = rotation.interleaved ? (column + i) / 2 : first_pair + i;
      const bool second = rotation.interleaved ? i % 2 == 1 : upper;
      const float other = rotation.interleaved ? own.values[i ^ 1] : apart.values[i];
      result.values[i] = fmaf(own.values[i], lookup(rotation.cos, position, pair),
                              (second ? other : -other) * lookup(rotation.sin, position, pair));
    }
    return result;
  }
};

}  // namespace truetile::kernels
