// What the host and the kernels on a paged cache agree on.
//
// The query heads of one KV head are packed into rows: row r of a request is head r % group of its
// token r / group. A work tile is one tile of such rows, for one KV head and one split of the keys
// (split-KV). The work tiles of a split request leave partial results, which merge_splits.cuh
// combines. A worker is a CTA or a cluster, and tile_scheduler.cuh gives it its work tiles.
#pragma once

#include "attention/sm80_params.hpp"
#include "attention/sm90_params.hpp"
#include "core/params.hpp"
#include "core/schedule.hpp"
#include "core/types.hpp"

namespace truetile::kernels {

// Where a request's keys lie in a paged cache. Neither the ids nor the lengths have been checked.
// Without ids, a request's only page is its number times `request_stride`. Without lengths, each
// request has `most_keys`.
struct PageTable {
  IndexTable ids;          // of the first request
  i64 request_stride = 0;  // in entries
  IndexTable lengths;
  int page_size = 1;
  int pages = 0;      // in the pool
  int most_keys = 0;  // that a row of the table has room for, and at most 2^29

  constexpr i64 id(i64 request, i64 page) const {
    const i64 index = request * request_stride + page * ids.stride;
    return IndexTable{ids.data, 1, ids.wide}[index];
  }
};

inline constexpr int kMostWavesOfSplits = 4;  // of the automatic splits
inline constexpr int kSplitsMergedAtOnce = 16;
inline constexpr int kMergeSplitsThreads = 128;

struct alignas(16) PagedRequest {
  Band band;
  Sequence::Kind kind;
  int index;
  int first_token;  // 0 unless the queries are ragged
  int first_slot;   // of its keys in their page; 0 unless they are packed
  int splits;
  u32 first_work_tile;  // with stream-K, the team of its first split
  u32 first_partial;    // these two count rows, of which a request has queries * heads
  u32 first_merged;
  int size_class;  // these two serve the dynamic scheduler's sort
  u32 rank_in_class;
  u32 first_split_blocks;  // with stream-K, the blocks in its first split and in each further one
  u32 split_blocks;
};

// The dynamic scheduler's state. Where it mixes decodes among the other work tiles (schedule.cuh),
// they come last in its list.
struct alignas(16) PagedTotals {
  u32 requests;  // that have queries
  u32 work_tiles;
  u32 merged_rows;
  u32 first_decode;     // a work tile
  u32 decode_fraction;  // of the work tiles, in units of 2^-32; 0 unless it mixes
  u32 fetched;          // the counter of the dynamic scheduler

  constexpr u32 decodes_among(u32 fetches) const { return u64{fetches} * decode_fraction >> 32; }
};

struct PagedHeads {
  FastDivmod kv_heads;
  FastDivmod group;

  constexpr u32 all() const { return kv_heads.value * group.value; }
};

struct SchedulePagedParams {
  IndexTable query_offsets;  // absent unless the queries are ragged
  IndexTable key_offsets;    // of keys that are packed into one page, in place of the lengths
  IndexTable lengths;
  int requests;
  int queries;  // of all requests if they are ragged, and else of each
  int most_keys;
  Reach reach;
  PagedHeads heads;
  FastDivmod block_keys;
  FastDivmod tile_rows;
  int workers;
  int overhead;               // what starting a work tile costs, in blocks
  FastDivmod shortest_split;  // in blocks
  PagedTotals* totals;
  bool merges_all;  // even requests with one split, since only the merge writes unrounded results

  bool stream_k;  // also set with the static schedule, which needs no launch either
  bool never_splits;
  FastDivmod teams;
  FastDivmod team_size;
  FastDivmod teams_per_request;  // if all were alike; one of these two is 1
  FastDivmod requests_per_team;

  bool is_static;
  FastDivmod static_splits;

  int fixed_splits;        // 0 for automatic ones
  int most_split_rows;     // requests with more rows for a KV head are exempt from fixed splits
  PagedRequest* unsorted;  // each has room for requests + kGapSequences
  PagedRequest* sorted;    // by falling cost, with room for a warp to read past the last

  constexpr bool ragged() const { return query_offsets.data != nullptr; }
  // Requests -1 and `requests` are the gaps around ragged queries.
  constexpr bool is_gap(int request) const { return request < 0 || request >= requests; }
  constexpr bool merges(const PagedRequest& request) const {
    return request.splits > 1 || merges_all;
  }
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
  int head;  // negative if the row has no sink
};

struct PagedResults {
  u16* out;      // or floats, where `element` says so
  float* lse;    // null if not wanted
  u8* residual;  // the same; it has a row for each LSE
  Element element;
  int value_dim;
  HeadTable sinks;

  PagedTotals* totals;
  float* partial_out;  // normalised, and without the sinks
  Denominator* partial_denominators;
  MergedRow* merged;
};

// Partial rows lie in pairs, 16 columns of each in turn, and those in the order in which four lanes
// of an accumulator hold them. A warp then writes whole lines of L2.
inline constexpr int kPartialChunk = 16;

constexpr i64 partial_offset(u32 row, int value_dim) {
  return i64{row / 2} * (2 * round_up(value_dim, kPartialChunk)) + row % 2 * kPartialChunk;
}

struct MergeSplitsParams : PagedResults {
  int abreast;  // 1, or 4 or 8 for a few rows with many splits
  FastDivmod warps_per_row;
};

// A warp of the merge that reads several splits side by side takes fewer columns.
constexpr int merged_columns(int abreast) { return 4 * kWarpThreads / abreast; }

// That let a warp read so many splits in the fewest round trips.
constexpr int abreast_for(i64 splits) {
  return splits <= kSplitsMergedAtOnce ? 1 : splits <= 4 * (kSplitsMergedAtOnce + 1) ? 4 : 8;
}

// Pieces of pages with fewer rows are copied a row at a time.
inline constexpr int kFewestTmaRows = 8;

// What a worker takes on at once.
struct PagedTile {
  int rows;
  int block_keys;
  int cluster_size = 1;
  bool may_be_static = false;  // see tile_scheduler.cuh
  int dim_parts = 1;           // CTAs of a worker that have the same rows

  constexpr int ctas() const { return cluster_size * dim_parts; }
};

// The keys or the values.
struct CacheSide {
  TensorMap map;  // for the kernels that have TMA
  const u8* data;
  i64 page_bytes;
  i64 slot_bytes;
  i64 head_bytes;
  int row_bytes;
  HeadScale scale;
};

struct PagedBaseParams {
  const u8* entries;     // of the page table, if there is one
  i64 entry_strides[2];  // in bytes; without a table, an entry's offset is the id
  bool wide_entries;
  u32 pages;
  FastDivmod page_size;
  int piece_rows;  // a power of two that divides a key block, and all pages but a request's last
  u32 part_steps;

  RowStrides out_strides;
  RowStrides lse_strides;
  PagedResults results;

  SchedulePagedParams schedule;
};

// Rows of 16-bit elements, or of pairs of e4m3.
struct QueryRows {
  const u16* data;
  RowStrides strides;
};

// A byte for each query and each new token of its request, as for a tree of guesses.
struct NewTokenMask {
  const u8* data = nullptr;  // null if there is none
  RowStrides strides = {};
  i64 column_stride = 0;
  int columns = 0;
};

struct PagedParams : PagedBaseParams {
  CacheSide k;
  CacheSide v;
  QueryRows q;
  int head_dim;
  ScoreParams scores;
  NewTokenMask mask;  // only with the ALiBi step
  HeadScale q_scale;  // these two only with an e4m3 cache
  bool e4m3_queries;
};

inline constexpr int kAppendThreads = 256;
inline constexpr int kMostCtaTokens = 32;
inline constexpr int kAppendCtasPerSm = 4;

// A token looks for a later one with its slot among those of its launch. Later launches overwrite.
inline constexpr int kMostAppendedTokens = 16384;

// The keys or the values. Strides count bytes.
struct AppendedSide {
  const char* rows;
  i64 row_strides[3];  // token, head, column
  ChunkFormat format;
  char* cache;
  i64 cache_strides[3];  // page, slot, head
  Element cache_element;
  FastDivmod row_chunks;
  HeadScale scale;
};

struct AppendedSlots {
  IndexTable slots;
  i64 pool_slots;
  i64 page_size;
  Range tokens;
  int cta_tokens;
};

struct AppendParams : AppendedSlots {
  AppendedSide sides[2];
  u32 kv_heads;
};

// Where a request's old and new tokens lie in a cache.

inline constexpr int kCacheStepThreads = 256;

// Each request has a batch entry of `tokens`, or with offsets a part of the only one.
struct TokenOwners {
  IndexTable offsets;
  int tokens = 0;

  constexpr bool ragged() const { return offsets.data != nullptr; }
  constexpr int batch_of(int request) const { return ragged() ? 0 : request; }
  constexpr i64 begin(int request) const { return ragged() ? offsets[request] : 0; }
  constexpr i64 end(int request) const { return ragged() ? offsets[request + 1] : tokens; }
};

// One request. Only `fault` is set unless that is none.
struct CacheStep {
  enum class Fault : int { none, offsets, row, length, left_pad, position };

  Fault fault = Fault::none;
  int row = 0;
  Range keys = {};  // that it sees, of which the last are new
  Range queries = {};
  Range appended = {};
  int position = 0;

  constexpr int first_new_key() const { return keys.end - appended.size(); }
};

// None of the values has been checked. A table is absent if its data is null.
struct CacheRequests {
  PageTable table;  // without ids, each row is the page of its own number
  int rows = 0;
  int common_length = 0;  // in place of the table's lengths
  IndexTable row_indices;
  IndexTable left_pads;
  TokenOwners queries;
  TokenOwners appended;

  IndexTable starts;
  int positions = -1;  // of the rotary tables, if there are any
  bool queries_advance = false;

  static constexpr i64 entry_or(const IndexTable& values, int request, i64 otherwise) {
    return values.data != nullptr ? values[request] : otherwise;
  }
  constexpr i64 row_of(int request) const { return entry_or(row_indices, request, request); }
  constexpr i64 length_of(int request) const {
    return entry_or(table.lengths, request, common_length);
  }
  constexpr i64 start_of(int request) const {
    return entry_or(starts, request, length_of(request));
  }

  constexpr CacheStep step_of(int request) const {
    using Fault = CacheStep::Fault;
    CacheStep step;
    if (!find_tokens(queries, request, step.queries) ||
        !find_tokens(appended, request, step.appended))
      return {Fault::offsets};
    const i64 row = row_of(request);
    const i64 length = length_of(request);
    const i64 left_pad = entry_or(left_pads, request, 0);
    const i64 start = positions < 0 ? 0 : start_of(request);
    const int turned =
        max(step.appended.size(), queries_advance ? step.queries.size() : !step.queries.empty());
    if (row < 0 || row >= rows) return {Fault::row};
    if (length < 0 || length > table.most_keys - step.appended.size()) return {Fault::length};
    if (left_pad < 0 || left_pad > length + step.appended.size()) return {Fault::left_pad};
    if (positions >= 0 && (start < 0 || start > positions - turned)) return {Fault::position};
    step.row = static_cast<int>(row);
    step.keys = {static_cast<int>(left_pad), static_cast<int>(length) + step.appended.size()};
    step.position = static_cast<int>(start);
    return step;
  }

  // -1 for a page outside the pool.
  constexpr int page_of(const CacheStep& step, int key) const {
    const i64 id = table.ids.data != nullptr ? table.id(step.row, key / table.page_size) : step.row;
    return id >= 0 && id < table.pages ? static_cast<int>(id) : -1;
  }

 private:
  static constexpr bool find_tokens(const TokenOwners& owners, int request, Range& tokens) {
    const i64 begin = owners.begin(request);
    const i64 end = owners.end(request);
    tokens = {static_cast<int>(begin), static_cast<int>(end)};
    return begin >= 0 && begin <= end && end <= owners.tokens;
  }
};

// The page table that attention gets. A request's first key starts a page, so with left padding
// the cache is taken as pages of one key, at every multiple of what divides both its strides.
struct SeenTable {
  int* ids = nullptr;
  int* lengths = nullptr;  // -1 for a request with a fault
  int width = 0;
  int page_size = 1;
  int ids_per_page = 1;
  int ids_per_slot = 0;

  constexpr int entries_of(const CacheStep& step) const {
    return ceil_div(step.keys.size(), page_size);
  }

  constexpr void write(const CacheRequests& requests, int request, const CacheStep& step,
                       int entry) const {
    const int key = step.keys.begin + entry * page_size;
    const int page = requests.page_of(step, key);
    ids[i64{request} * width + entry] =
        page < 0 ? -1 : page * ids_per_page + key % requests.table.page_size * ids_per_slot;
  }
};

// The tables have positions in the place of batches, and pairs in the place of heads.
struct Rotation {
  HeadTable cos;
  HeadTable sin;
  int pairs = 0;
  bool interleaved = false;
};

// Queries are "appended" to scratch that is shaped like them.
struct SteppedSide : AppendedSide {
  i64 batch_stride;
  int heads;
};

// `request_ctas` adjacent CTAs share a request.
struct CacheStepParams {
  CacheRequests requests;
  SeenTable seen;
  Rotation rotation;
  SteppedSide sides[3];  // q, k and v
  u32 request_ctas;
};

}  // namespace truetile::kernels

namespace truetile::kernels::sm80 {

struct PagedConfig {
  ForwardConfig forward;
  bool fp8 = false;

  constexpr bool operator==(const PagedConfig&) const = default;
  constexpr PagedTile tile() const { return {forward.shape.rows(), forward.shape.block_columns}; }
};

struct DecodeConfig {
  Element element = Element::bfloat16;
  bool fp8 = false;
  int dim = 0;
  int strips = 1;
  int warps = 4;
  int stages = 3;
  int ctas_per_sm = 0;

  constexpr bool operator==(const DecodeConfig&) const = default;

  // Of each block. A warp copies at least 4 KiB at a time.
  constexpr int warp_keys() const { return fp8 && dim == 64 ? 32 : 16; }
  constexpr PagedTile tile() const { return {strips * kWarpRows, warps * warp_keys(), 1, true}; }
  constexpr int shared_bytes() const {
    return stages * tile().block_keys * 2 * dim * (fp8 ? 1 : 2) + 1024;
  }
};

}  // namespace truetile::kernels::sm80

namespace truetile::kernels::sm90 {

struct PagedConfig {
  static constexpr int warpgroups = 2;

  ForwardConfig forward;  // `alibi` stands for softcap too, which is then chosen at run time
  int fp8_stages = 0;     // in which an e4m3 cache's blocks land; 0 for a 16-bit cache

  constexpr bool operator==(const PagedConfig&) const = default;

  constexpr PagedTile tile() const {
    return {.rows = forward.cta_queries(),
            .block_keys = forward.block_keys,
            .dim_parts = forward.dim_parts};
  }
  constexpr bool fp8() const { return fp8_stages > 0; }
  constexpr bool widens_keys() const { return fp8() && forward.keys == KeyForm::wide; }
  // The widest FP8 tile has no registers left for a NewTokenMask.
  constexpr bool takes_mask() const {
    return forward.alibi &&
           !(widens_keys() && forward.block_keys == 128 && forward.value_dim == 128);
  }
  constexpr Element mma_element() const { return fp8() ? Element::float16 : forward.element; }
  constexpr ForwardConfig mainloop() const {
    ForwardConfig config = forward;
    config.element = mma_element();
    return config;
  }
  constexpr int producer_warpgroups() const { return fp8() ? 2 : 1; }
  // Copying rows of three panels takes more, and consumers with narrow values can spare it.
  constexpr int producer_registers() const {
    if (forward.keys == KeyForm::e4m3) return forward.value_dim == 256 ? 40 : 48;
    return !fp8() && forward.head_dim > forward.value_dim ? 72 : 56;
  }
  constexpr int threads() const { return (producer_warpgroups() + warpgroups) * kWarpgroupThreads; }

  constexpr int shared_bytes() const {
    constexpr int kRowAddressBytes = 2048;
    return forward.shared_bytes() + kRowAddressBytes +
           fp8_stages * forward.block_keys * (forward.head_dim * widens_keys() + forward.value_dim);
  }
};

}  // namespace truetile::kernels::sm90
