// What the host and the paged attention kernel agree on.
#pragma once

#include "common/paged_schedule.hpp"
#include "sm90/attention_forward.hpp"

namespace truetile::kernels::sm90 {

// Pieces of pages with fewer rows are copied a row at a time.
inline constexpr int kFewestTmaRows = 8;
inline constexpr int kMostPagedKeys = 128;  // in a block

struct PagedConfig {
  static constexpr int warpgroups = kPagedTileRows / kWarpgroupRows;
  static constexpr int cluster_blocks = 1;

  ForwardConfig forward;  // `alibi` stands for softcap too, which is then chosen at run time
  int fp8_stages = 0;     // in which an e4m3 cache's blocks land; 0 for a 16-bit cache

  constexpr bool operator==(const PagedConfig&) const = default;

  constexpr bool fp8() const { return fp8_stages > 0; }
  constexpr int cache_element_bytes() const { return fp8() ? 1 : kElementBytes; }
  constexpr int producer_warpgroups() const { return fp8() ? 2 : 1; }
  // Copying rows of three panels takes more, and consumers with narrow values can spare it.
  constexpr int producer_registers() const {
    return !fp8() && forward.head_dim > forward.value_dim ? 72 : 56;
  }
  constexpr int threads() const { return (producer_warpgroups() + warpgroups) * kWarpgroupThreads; }

  constexpr int shared_bytes() const {
    constexpr int kRowAddressBytes = 2 * kMostPagedKeys * sizeof(i64);
    return forward.shared_bytes() + kRowAddressBytes +
           fp8_stages * forward.block_keys * (forward.head_dim + forward.value_dim);
  }
};

// The keys or the values.
struct CacheSide {
  TensorMap map;
  const u8* data;
  i64 page_bytes;
  i64 slot_bytes;
  i64 head_bytes;
  int row_bytes;
  CacheFactor scale;
};

struct PagedParams {
  CacheSide k;
  CacheSide v;
  const u8* entries;     // of the page table
  i64 entry_strides[2];  // in bytes
  bool wide_entries;
  u32 pages;
  Divisor page_size;
  int piece_rows;  // a power of two that divides both a page and a key block

  const u16* q;
  int head_dim;
  RowStrides q_strides;
  RowStrides out_strides;
  RowStrides lse_strides;
  PagedResults results;

  ScoreParams scores;
  PagedHeads heads;
  const PagedRequest* requests;  // with room for a warp to read past the last
};

}  // namespace truetile::kernels::sm90
