// The work of a call on a paged cache, as it is laid out on the device.
//
// The query heads of one KV head are packed into rows: row r of a request is head r % group of its
// token r / group. An item of work is one tile of such rows, for one KV head and one split of the
// keys. The items of a split request leave partial results, which merge_splits.cuh combines.
//
// A worker is a block, or a cluster. Items reach the workers in one of two ways:
//   queue   longest first, to whoever is free. It serves any batch (schedule_paged.cuh).
//   shares  where all requests have the same tiles and KV heads, a team has one worker for each of
//           those, and the keys of all requests, end to end, are cut into one share for each team.
//           That is nearly level, with at most two partial results a worker
//           (paged_shares.cuh).
#pragma once

#include "common/page_table.hpp"
#include "common/schedule_packed.hpp"

namespace truetile::kernels {

inline constexpr int kMostWavesOfSplits =
    4;  // automatic splits make at most so many items a worker
inline constexpr int kSplitsMergedAtOnce = 16;
inline constexpr int kMergeSplitsThreads = 128;

struct alignas(16) PagedRequest {
  Band band;
  Sequence::Kind kind;
  int index;
  int first_token;  // 0 unless the queries are ragged
  int splits;
  u32 first_item;     // with shares, the team of its first split
  u32 first_partial;  // these two count rows, of which a request has queries * heads
  u32 first_merged;
  int size_class;  // these two serve the queue's sort
  u32 rank_in_class;
  u32 first_share;  // with shares, the blocks in its first split and in each further one
  u32 share;
};

// Where the queue mixes, its decodes come last in the list, and are dealt evenly among the other
// items. Memory bounds the first kind and arithmetic the second, so both are then busy throughout.
struct alignas(16) PagedTotals {
  u32 requests;  // that have queries
  u32 items;
  u32 merged_rows;
  u32 first_decode;   // an item
  u32 decodes_share;  // of the items, in units of 2^-32; 0 unless the queue mixes
  u32 drawn;          // the queue of items

  constexpr u32 decodes_among(u32 draws) const { return u64{draws} * decodes_share >> 32; }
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
  Divisor tile_rows;
  int workers;
  int overhead;            // what starting an item costs, in blocks
  Divisor shortest_split;  // of the automatic ones
  PagedTotals* totals;

  bool in_shares;
  Divisor teams;
  Divisor team_size;
  Divisor teams_per_request;  // if all were alike; one of these two is 1
  Divisor requests_per_team;

  int fixed_splits;        // 0 for automatic ones
  int most_split_rows;     // requests with more rows for a KV head are exempt from fixed splits
  PagedRequest* unsorted;  // each has room for requests + kGapSequences
  PagedRequest* sorted;    // by falling cost of an item, with room for a warp to read past the last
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

// Partial rows lie in pairs, 16 columns of each in turn, and those in the order in which four lanes
// of an accumulator hold them. A warp then writes whole lines.
inline constexpr int kPartialChunk = 16;

constexpr i64 partial_offset(u32 row, int value_dim) {
  return i64{row / 2} * (2 * round_up(value_dim, kPartialChunk)) + row % 2 * kPartialChunk;
}

struct MergeSplitsParams : PagedResults {
  bool narrow;  // for a few rows with many splits
  Divisor warps_per_row;
};

// A warp of the merge reads this many splits side by side, and so takes fewer columns.
constexpr int splits_abreast(bool narrow) { return narrow ? 4 : 1; }
constexpr int merged_columns(bool narrow) { return 4 * kWarpThreads / splits_abreast(narrow); }

}  // namespace truetile::kernels
