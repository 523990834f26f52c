// What the host and every kernel on a paged cache agree on.
#pragma once

#include "common/paged_schedule.hpp"

namespace truetile::kernels::sm90 {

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
  TensorMap map;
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
  int piece_rows;  // a power of two that divides both a page and a key block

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

}  // namespace truetile::kernels::sm90
