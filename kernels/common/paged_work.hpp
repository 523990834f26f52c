// What the host and every kernel on a paged cache agree on.
#pragma once

#include "common/paged_schedule.hpp"
#include "common/score_params.hpp"

namespace truetile::kernels {

// Pieces of pages with fewer rows are copied a row at a time.
inline constexpr int kFewestTmaRows = 8;

// What a worker takes on at once.
struct PagedTile {
  int rows;
  int block_keys;
  int cluster_blocks = 1;
};

// The keys or the values.
struct CacheSide {
  TensorMap map;  // for the kernels that have TMA
  const u8* data;
  i64 page_bytes;
  i64 slot_bytes;
  i64 head_bytes;
  int row_bytes;
  CacheFactor scale;
};

struct PagedWork {
  const u8* entries;     // of the page table
  i64 entry_strides[2];  // in bytes
  bool wide_entries;
  u32 pages;
  Divisor page_size;
  int piece_rows;  // a power of two that divides a key block, and all pages but a request's last
  u32 part_steps;

  RowStrides out_strides;
  RowStrides lse_strides;
  PagedResults results;

  SchedulePagedParams schedule;
};

// Rows of 16-bit elements.
struct QueryRows {
  const u16* data;
  RowStrides strides;
};

struct PagedParams : PagedWork {
  CacheSide k;
  CacheSide v;
  QueryRows q;
  int head_dim;
  ScoreParams scores;
};

inline constexpr int kLatentColumns = 512;
inline constexpr int kMlaKeyColumns = kLatentColumns + 64;

struct MlaParams : PagedWork {
  CacheSide cache;
  QueryRows q_nope;
  QueryRows q_pe;
  float scale;
  bool scales_first;  // before the maximum is taken, with which a scale of 0 or less does not
                      // commute
};

}  // namespace truetile::kernels
