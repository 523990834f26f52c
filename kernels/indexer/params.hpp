// What the host and the kernels of the indexer agree on. A query's score for a key is
// scale[key] * sum over heads of weight[head] * relu(q[head] . k[key]).
#pragma once

#include "core/params.hpp"
#include "paged/params.hpp"

namespace truetile::kernels {

inline constexpr int kIndexerDim = 128;  // these two are the most
inline constexpr int kIndexerHeads = 64;
inline constexpr int kIndexerKeys = 128;  // in a block, which starts on a multiple of this
inline constexpr int kMostRoundQueries = 1024;
inline constexpr int kBadSlot = 0x7fffffff;  // lies outside every pool

struct SeenKeys {
  Range keys;
  int request;
  int rank;     // among the request's queries
  bool intact;  // no length or end was out of range
};

// Which keys each query sees. Nothing here has been checked.
struct QueryKeys {
  PageTable table;
  IndexTable offsets;  // if absent, each request has `queries`
  int requests;
  int queries;
  IndexTable starts;  // these two may be absent
  IndexTable ends;

  constexpr SeenKeys of(int query) const {
    int request = 0;
    i64 first = 0;
    i64 end = 0;
    if (offsets.data == nullptr) {
      request = query / queries;
      first = i64{request} * queries;
      end = first + queries;
    } else {
      for (int above = requests; above - request > 1;) {
        const int middle = (request + above) / 2;
        if (offsets[middle] <= query) {
          request = middle;
        } else {
          above = middle;
        }
      }
      first = offsets[request];
      end = requests > 0 ? offsets[request + 1] : 0;
    }
    if (query < first || query >= end) return {{}, -1, 0, true};
    const i64 length = table.lengths.data != nullptr ? table.lengths[request] : table.most_keys;
    const i64 last = ends.data != nullptr ? ends[query] : length - (end - 1 - query);
    const i64 start = starts.data != nullptr ? starts[query] : 0;
    const bool fits = length >= 0 && length <= table.most_keys;
    const auto within = [&](i64 key) {
      return static_cast<int>(!fits || key < 0 ? 0 : key < length ? key : length);
    };
    return {{within(start), within(last)},
            request,
            static_cast<int>(query - first),
            fits && last <= length};
  }

  // Negative outside the pool.
  constexpr int page(int request, int index) const {
    const i64 id = table.ids.data != nullptr ? table.id(request, index) : request;
    return id >= 0 && id < table.pages ? static_cast<int>(id) : -1;
  }
};

// The scores of a round of queries.
struct ScoreRows {
  float* data;  // of the round's first query
  i64 stride;
  int columns;
  bool from_start;  // column 0 is the first key that the query sees, and not key 0
  int fewest_keys;  // a query that sees fewer gets no scores

  // Those of a query's keys that have a column.
  constexpr Range stored(Range seen) const {
    return {seen.begin, min(seen.end, columns + (from_start ? seen.begin : 0))};
  }

  constexpr void write(int row, Range seen, int key, float score) const {
    if (key < stored(seen).end) data[row * stride + key - (from_start ? seen.begin : 0)] = score;
  }
};

// Strides count elements.
struct KeyScoresParams {
  TensorMap q_map;  // these two are for the kernel that has TMA
  TensorMap k_map;
  int piece_rows;
  QueryKeys seen;
  FastDivmod page_size;
  Range round;
  const u8* q;  // of the round
  i64 q_strides[2];
  const float* weights;
  i64 weight_strides[2];
  const u8* k;
  i64 k_strides[2];
  const float* scales;
  i64 scale_strides[2];
  int heads;
  int dim;
  ScoreRows scores;
  u32 query_ctas;  // of the portable kernel
};

inline constexpr int kTopKThreads = 1024;

struct TopKParams {
  QueryKeys seen;
  FastDivmod page_size;
  Range round;
  int all_queries;
  ScoreRows scores;  // whose rows are whole blocks
  int top_k;
  bool positions;  // in place of slots
  int* out;        // (all_queries, top_k)
  i64 out_stride;
  int* counts;  // null if not wanted
  u32 wave;     // the CTAs that run at once
};

}  // namespace truetile::kernels

namespace truetile::kernels::sm80 {

inline constexpr int kKeyScoresThreads = 256;

}  // namespace truetile::kernels::sm80

namespace truetile::kernels::sm90 {

struct KeyScoresConfig {
  static constexpr int warpgroups = 2;
  static constexpr int cluster_size = 1;

  int heads = kIndexerHeads;
  int queries = 1;  // of a work tile

  constexpr bool operator==(const KeyScoresConfig&) const = default;

  static constexpr int producer_registers() { return 40; }
  static constexpr int threads() { return (1 + warpgroups) * kWarpgroupThreads; }
  static constexpr int shared_bytes() { return kMaxSharedBytes; }
};

}  // namespace truetile::kernels::sm90
