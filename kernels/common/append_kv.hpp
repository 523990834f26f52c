// What the host and append_kv.cuh agree on.
#pragma once

#include "common/band.hpp"
#include "common/chunk.hpp"
#include "common/page_table.hpp"

namespace truetile::kernels {

inline constexpr int kAppendThreads = 128;

// A token looks for a later one with its slot among those of its launch. Later launches overwrite.
inline constexpr int kMostAppendedTokens = 4096;

// The keys or the values. Strides count bytes.
struct AppendedSide {
  const char* rows;
  i64 row_strides[3];  // token, head, column
  ChunkFormat format;
  char* cache;
  i64 cache_strides[3];  // page, slot, head
  Element cache_element;
  Divisor row_chunks;
  CacheFactor scale;
};

// A block takes a token at a time.
struct AppendParams {
  AppendedSide k;
  AppendedSide v;
  IndexTable slots;
  i64 pool_slots;
  i64 page_size;
  Range tokens;
  int kv_heads;
};

}  // namespace truetile::kernels
