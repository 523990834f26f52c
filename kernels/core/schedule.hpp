// Which keys a query sees, and the order of an attention kernel's work tiles, for host and device.
//
// A kernel keeps a tile of rows and streams blocks of columns past it. Rows are queries and columns
// are keys, or the other way round with a transposed band. Packed batches run on the same compiled
// kernels as dense ones.
#pragma once

#include "core/types.hpp"

namespace truetile::kernels {

struct Range {
  int begin = 0;
  int end = 0;

  constexpr bool empty() const { return end <= begin; }
  constexpr int size() const { return empty() ? 0 : end - begin; }
};

// How far a query sees to either side of its position.
struct Reach {
  static constexpr int kUnbounded = 1 << 29;  // the longest sequence

  int left = kUnbounded;
  int right = kUnbounded;
};

// Query i sees keys [i + begin_offset, i + end_offset), cut to [0, keys). The offsets are clamped
// to the lengths, and the lengths are at most 2^29, so no sum here overflows.
struct Band {
  int queries = 0;
  int keys = 0;
  int begin_offset = 0;
  int end_offset = 0;

  static constexpr Band of(int queries, int keys, Reach reach) {
    return {.queries = queries,
            .keys = keys,
            .begin_offset = keys - queries - min(reach.left, keys),
            .end_offset = keys - queries + min(reach.right, queries) + 1};
  }

  // The same pairs, with the keys in the role of queries.
  constexpr Band transposed() const { return {keys, queries, 1 - end_offset, 1 - begin_offset}; }

  // The key that lies on the query's diagonal: sequences are aligned at their ends.
  constexpr int position(int query) const { return query + keys - queries; }

  constexpr Range keys_of(int query) const {
    return {max(query + begin_offset, 0), min(query + end_offset, keys)};
  }

  constexpr Range existing(Range rows) const {
    return {max(rows.begin, 0), min(rows.end, queries)};
  }

  constexpr Range keys_seen_by_any(Range rows) const {
    rows = existing(rows);
    return rows.empty() ? Range{} : Range{keys_of(rows.begin).begin, keys_of(rows.end - 1).end};
  }

  constexpr Range keys_seen_by_all(Range rows) const {
    rows = existing(rows);
    return {keys_of(rows.end - 1).begin, keys_of(rows.begin).end};
  }
};

// The order in which a persistent kernel visits the tiles of sequences with equally many of them.
struct TileIndex {
  int batch = 0;
  int head = 0;
  int rank = 0;  // 0 is the tile with the most work under a causal mask
};

// Heads are taken one at a time, so that the rows being streamed stay in L2. The last few go as a
// group, with the longest tiles of all of them first, so that the CTAs finish together.
struct TileOrder {
  u32 heads = 1;
  u32 tiles_per_head = 1;
  u32 group_heads = 1;
  u32 tiles = 0;
  u32 first_head = 0;  // counted through the batch, for a launch that takes only some

  constexpr TileIndex at(u32 index) const {
    const u32 group_start = tiles - group_heads * tiles_per_head;
    u32 flat_head = min(index, group_start) / tiles_per_head;
    u32 rank = index - flat_head * tiles_per_head;
    if (index >= group_start) {
      flat_head += rank % group_heads;
      rank /= group_heads;
    }
    flat_head += first_head;
    return {.batch = static_cast<int>(flat_head / heads),
            .head = static_cast<int>(flat_head % heads),
            .rank = static_cast<int>(rank)};
  }
};

// What a tile order depends on, besides the lengths.
struct Tiling {
  int heads = 1;
  int tile_rows = 1;
  int clusters = 1;
  int cached_columns = 0;  // streamed rows, summed over heads, that fit one of L2's two partitions
  bool uneven = false;     // whether a mask gives some tiles more work than others

  // Equal tiles need no grouping. Unequal ones level out over two waves, and better over three if
  // what they stream still fits the cache.
  constexpr TileOrder order(int batch, int tiles_per_head, int columns) const {
    return order({0, batch * heads}, tiles_per_head, columns);
  }

  constexpr TileOrder order(Range flat_heads, int tiles_per_head, int columns) const {
    const int all_heads = flat_heads.size();
    const int wanted =
        clamp(cached_columns / max(columns, 1), ceil_div(2 * clusters, tiles_per_head),
              ceil_div(3 * clusters, tiles_per_head));
    const int group_heads = uneven ? min(wanted, all_heads) : 1;
    return {.heads = static_cast<u32>(heads),
            .tiles_per_head = static_cast<u32>(tiles_per_head),
            .group_heads = static_cast<u32>(group_heads),
            .tiles = static_cast<u32>(all_heads * tiles_per_head),
            .first_head = static_cast<u32>(flat_heads.begin)};
  }
};

// Row r of a sequence is at (batch, origin + r) in a (batch, rows, heads, columns) tensor.
//
// A packed sequence takes the batch of the sliding view that ends where it does. TMA then clips at
// the sequence's end as in a dense batch, so no neighbour's NaN is read and no row of it
// overwritten.
struct Placement {
  int batch = 0;
  int origin = 0;

  static constexpr Placement packed(Range rows) { return {rows.end, kSlidingRows - rows.size()}; }
};

// A (batch, rows, heads, columns) tensor.
template <class T>
struct Strided {
  T* data;
  i64 batch_stride;
  i64 row_stride;
  i64 head_stride;
  int columns;

  constexpr T* at(int batch, int row, int head) const {
    return data + batch * batch_stride + row * row_stride + head * head_stride;
  }
  constexpr T* of(Placement sequence, int row, int head) const {
    return at(sequence.batch, sequence.origin + row, head);
  }
};

using StridedRows = Strided<u16>;

// One entry for each (batch, head, row), with adjacent rows.
template <class T>
struct RowTable {
  T* data = nullptr;
  i64 batch_stride = 0;
  i64 head_stride = 0;

  constexpr T* of(Placement sequence, int head) const {
    return data + sequence.batch * batch_stride + head * head_stride + sequence.origin;
  }
};

// What forward may write beside its 16-bit output, or in its place. Each is null if not wanted.
struct UnroundedRows {
  Strided<u8> residual;  // see residual_of() in attention/params.hpp
  Strided<float> out;
};

struct alignas(16) Sequence {
  enum class Kind : int {
    real,
    gap,     // rows outside every sequence, which get zeros
    broken,  // rows of a sequence with bad offsets, which get NaN
  };

  Band band;
  Placement rows;
  Placement columns;
  int index = 0;
  Kind kind = Kind::real;
};

// Packed sequences are sorted by their number of tiles, and each run of equals is a dense batch.
struct SequenceRun {
  TileOrder order;
  u32 first_sequence = 0;
};

struct PackedSchedule {
  static constexpr int kMostRuns = 512;

  u32 tiles;
  SequenceRun runs[kMostRuns];
};

struct Schedule {
  TileOrder order;  // these two describe a dense batch
  Band band;
  const PackedSchedule* packed = nullptr;  // these two are written on the device for a packed one
  const Sequence* sequences = nullptr;
  u32* counter = nullptr;  // zero before and after the launch; null if every tile has a cluster
  u32 part_steps = kPartSteps;

  constexpr u32 tiles() const { return packed != nullptr ? packed->tiles : order.tiles; }
};

// The end of a sequence from which tiles are counted. It is where a causal mask leaves the most
// work, so that the partial tile is the cheapest.
// `last_tile` keeps tiles aligned to their size, as a mask's are.
enum class Anchor { first_row, last_row, last_tile };

constexpr int first_row_of(Anchor anchor, const Band& band, int rank, int tile_rows) {
  if (anchor == Anchor::last_tile)
    return round_up(band.queries, tile_rows) - (rank + 1) * tile_rows;
  return anchor == Anchor::first_row
             ? rank * tile_rows
             : round_up(band.queries, min(tile_rows, kWarpgroupRows)) - (rank + 1) * tile_rows;
}

// Finds tiles by their indices, which must not fall.
struct TileFinder {
  u32 run;
  u32 run_start;

  constexpr TileIndex find(const Schedule& schedule, u32 index, Sequence& sequence) {
    if (schedule.packed == nullptr) {
      const TileIndex tile = schedule.order.at(index);
      sequence = {schedule.band, {tile.batch}, {tile.batch}, tile.batch};
      return tile;
    }
    const SequenceRun* const runs = schedule.packed->runs;
    while (index - run_start >= runs[run].order.tiles) run_start += runs[run++].order.tiles;
    const TileIndex tile = runs[run].order.at(index - run_start);
    sequence = schedule.sequences[runs[run].first_sequence + tile.batch];
    return tile;
  }
};

// Which query heads a scheduled head stands for. In the dKdV kernels that is one of `parts` shares
// of a KV head's group.
struct HeadSplit {
  u32 group = 1;  // query heads for each KV head
  u32 parts = 1;

  // A part's result is written as two heads, rounded and what rounding left, so that their sum is
  // as accurate as a whole result.
  constexpr int terms() const { return parts > 1 ? 2 : 1; }

  constexpr int kv_head(u32 part) const { return static_cast<int>(part / parts); }

  constexpr Range query_heads(u32 part) const {
    const u32 first = part / parts * group;
    const u32 share = part % parts;
    return {static_cast<int>(first + share * group / parts),
            static_cast<int>(first + (share + 1) * group / parts)};
  }
};

inline constexpr int kScheduleThreads = PackedSchedule::kMostRuns;
inline constexpr int kGapSequences = 2;  // before the first offset, and after the last

// Tile counts are rounded up to this many significant bits, so that few runs cover all lengths.
// The surplus tiles, at most one in 16, are empty.
inline constexpr int kTileCountBits = 5;

struct SchedulePackedParams {
  IndexTable row_offsets;
  IndexTable column_offsets;
  int count;
  int total_rows;
  int total_columns;
  Reach reach;      // of a query
  bool transposed;  // rows are keys
  Tiling tiling;
  PackedSchedule* schedule;
  Sequence* sequences;  // room for count + kGapSequences
};

}  // namespace truetile::kernels
