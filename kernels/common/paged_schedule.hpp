// The work of a paged attention call, as schedule_paged.cuh lays it out on the device.
//
// The query heads of one KV head are packed into rows: row r of a request is head r % group of its
// token r / group. An item of work is one tile of such rows, for one KV head and one split of the
// keys. The items of a split request leave partial results, which merge_splits.cuh combines.
#pragma once

#include "common/page_table.hpp"
#include "common/schedule_packed.hpp"

namespace truetile::kernels {

inline constexpr int kPagedTileRows = 2 * kWarpgroupRows;
inline constexpr int kMostWavesOfSplits = 4;  // automatic splits make at most so many items a block
inline constexpr int kSplitsMergedAtOnce = 16;
inline constexpr int kMergeSplitsThreads = 128;

struct alignas(16) PagedRequest {
  Band band;
  Sequence::Kind kind;
  int index;
  int first_token;  // 0 unless the queries are ragged
  int splits;
  u32 first_item;
  u32 first_partial;  // these two count rows, of which a request has queries * heads
  u32 first_merged;
  int size_class;  // these two serve the sort
  u32 rank_in_class;
};

struct PagedTotals {
  u32 requests;  // that have queries
  u32 items;
  u32 merged_rows;
  u32 drawn;  // the queue of items
};

struct PagedHeads {
  Divisor kv_heads;
  Divisor group;

  constexpr u32 all() const { return kv_heads.value * group.value; }
};

struct SchedulePagedParams {
  IndexTable query_offsets;  // absent unless the queries are ragged
  IndexTable lengths;
  int requests;
  int queries;  // of all requests if they are ragged, and else of each
  int most_keys;
  Reach reach;
  PagedHeads heads;
  Divisor block_keys;
  int multiprocessors;
  int fixed_splits;  // 0 for automatic ones
  PagedTotals* totals;
  PagedRequest* unsorted;  // each has room for requests + kGapSequences
  PagedRequest* sorted;    // by falling cost of an item
};

// Where the rows of q or of a result lie, in elements.
struct RowStrides {
  i64 request;
  i64 token;
  i64 head;

  constexpr i64 of(const PagedRequest& owner) const {
    return owner.index * request + owner.first_token * token;
  }
  constexpr i64 within(u32 token_in_request, u32 head_index) const {
    return token_in_request * token + head_index * head;
  }

  constexpr i64 of(const PagedRequest& owner, u32 token_in_request, u32 head_index) const {
    return of(owner) + within(token_in_request, head_index);
  }
};

// A row of the result that comes in parts.
struct alignas(16) MergedRow {
  i64 out_offset;
  i64 lse_offset;
  u32 first_partial;
  u32 partial_stride;
  int splits;
  int head;
};

struct PagedResults {
  u16* out;
  float* lse;  // null if not wanted
  Element element;
  int value_dim;
  HeadTable sinks;

  PagedTotals* totals;
  float* partial_out;  // normalised, and without the sinks
  Weight* partial_weights;
  MergedRow* merged;
};

}  // namespace truetile::kernels
