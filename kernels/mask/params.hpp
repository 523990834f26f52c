// Masks and biases as data, for host and device.
//
// A mask has elements, which say what each query sees, and runs, which say the same of blocks of
// 128 by 128, once along the keys and once along the queries. Strides are 0 on axes that are
// broadcast. No contents of either can make a reader leave a tensor.
#pragma once

#include "core/schedule.hpp"

namespace truetile::kernels {

inline constexpr int kMaskSide = 128;
inline constexpr int kWordBits = 32;

enum class Cover : int { hidden, partial, full };

// The blocks of one tile of rows. An entry is the first block of a run and its cover. The last run
// never ends, so a single block serves an axis that is broadcast.
struct Runs {
  static constexpr int kEnd = Reach::kUnbounded / kMaskSide;  // where unused entries start

  const int* entries = nullptr;  // null for one full run
  int count = 1;

  static constexpr Runs of(const Strided<const int>& table, int batch, int head, int row) {
    if (table.data == nullptr) return {};
    return {table.at(batch, row / kMaskSide, head), table.columns};
  }

  static constexpr int entry_of(int block, Cover cover) {
    return 4 * block + static_cast<int>(cover);
  }

  constexpr Cover cover(int run) const {
    return entries == nullptr ? Cover::full : static_cast<Cover>(min(entries[run] & 3, 2));
  }

  constexpr int first_column(int run) const {
    return kMaskSide * (run == 0 ? 0 : run < count ? clamp(entries[run] >> 2, 0, kEnd) : kEnd);
  }

  constexpr int run_at(int column) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first_column(middle) <= column ? low : high) = middle;
    }
    return low;
  }

  constexpr Cover cover_at(int column) const { return cover(run_at(column)); }

  // The columns of a run that are `wanted` and not hidden.
  constexpr Range visited(int run, Range wanted) const {
    if (cover(run) == Cover::hidden) return {};
    return {max(first_column(run), wanted.begin), min(first_column(run + 1), wanted.end)};
  }
};

// If there is no room for all runs, the last ones become one partial run. That only costs time.
class RunWriter {
 public:
  constexpr RunWriter(int* entries, int room) : entries_(entries), room_(room) {}

  constexpr void append(int block, Cover cover) {
    if (count_ > 0 && cover == cover_) return;
    if (count_ < room_) entries_[count_] = Runs::entry_of(block, cover);
    ++count_;
    block_ = block;
    cover_ = cover;
  }

  constexpr void finish() {
    if (count_ > room_) {
      entries_[room_ - 2] = Runs::entry_of(entries_[room_ - 2] >> 2, Cover::partial);
      entries_[room_ - 1] =
          Runs::entry_of(cover_ == Cover::hidden ? block_ : Runs::kEnd, Cover::hidden);
    }
    for (; count_ < room_; ++count_) entries_[count_] = Runs::entry_of(Runs::kEnd, Cover::hidden);
  }

 private:
  int* entries_;
  int room_;
  int count_ = 0;
  int block_ = 0;
  Cover cover_ = Cover::hidden;
};

// The bits below `count`, which may be any number.
constexpr u32 bits_below(int count) {
  return static_cast<u32>((u64{1} << clamp(count, 0, kWordBits)) - 1);
}

// Either bits, (batch, heads, queries, words), or intervals, (batch, heads, intervals, queries, 2).
struct MaskElements {
  Strided<const int> rows = {};  // whose columns are words, or intervals
  bool intervals = false;
  i64 interval_stride = 0;

  constexpr Range interval(const int* row, int index) const {
    const int* const bounds = row + index * interval_stride;
    return {clamp(bounds[0], 0, Reach::kUnbounded), clamp(bounds[1], 0, Reach::kUnbounded)};
  }

  // A bit for each key from `first_key` on, which is a multiple of 32. A row's last word repeats.
  template <int kWords>
  constexpr void read(const int* row, int first_key, u32 (&words)[kWords]) const {
    for (int i = 0; i < kWords; ++i)
      words[i] = intervals ? 0 : row[min(first_key / kWordBits + i, rows.columns - 1)];
    for (int index = 0; intervals && index < rows.columns; ++index) {
      const auto [begin, end] = interval(row, index);
      if (end <= first_key || begin >= first_key + kWords * kWordBits) continue;
      for (int i = 0; i < kWords; ++i) {
        const int key = first_key + i * kWordBits;
        words[i] |= bits_below(end - key) & ~bits_below(begin - key);
      }
    }
  }

  constexpr u32 word(int batch, int head, int query, int first_key) const {
    u32 words[1] = {};
    read(rows.at(batch, query, head), first_key, words);
    return words[0];
  }
};

// A bias below this hides its key, as -inf does. Float32 could not tell the scores apart beside it,
// nor could backward recover P from the LSE of a row that has no other keys.
inline constexpr float kHidingBias = -0x1p23F;

// A relative bias is such a table too, with a negative stride for the query.
struct BiasTable {
  const void* data = nullptr;  // null if there is none
  i64 batch_stride = 0;
  i64 head_stride = 0;
  i64 query_stride = 0;
  i64 key_stride = 0;
  Element element = Element::float32;

  constexpr i64 index(int batch, int head, int query, int key) const {
    return batch * batch_stride + head * head_stride + query * query_stride + key * key_stride;
  }
};

// All that a call has beside its band.
struct Masking {
  MaskElements elements;
  Strided<const int> key_runs = {};    // for each tile of queries; null without a mask
  Strided<const int> query_runs = {};  // for each tile of keys
  BiasTable biases[2];                 // the dense one and the relative one

  constexpr bool has_bias() const { return biases[0].data != nullptr || biases[1].data != nullptr; }
};

// Which scores share an element of a bias, and so add up to its gradient. The scores are cut into
// squares, and a line is the squares that read the same elements at the same places.
struct BiasLines {
  static constexpr int kSide = 64;

  // What shares an element, besides sequences and heads.
  enum class Sharing : int { none, queries, keys, all, diagonals };

  struct Line {
    int query;
    int key;
    int squares;
    int query_step;
    int key_step;
  };

  Sharing sharing;
  int batch;  // these four are the call's
  int heads;
  int queries;
  int keys;
  bool shared_by_batch;
  bool shared_by_heads;

  // The gradient is a contiguous matrix of elements() for each of its own sequences and heads.
  constexpr int own_heads() const { return shared_by_heads ? 1 : heads; }
  constexpr i64 matrices() const { return i64{shared_by_batch ? 1 : batch} * own_heads(); }
  constexpr i64 elements() const {
    if (sharing == Sharing::none) return i64{queries} * keys;
    if (sharing == Sharing::diagonals) return max(queries + keys - 1, 0);
    return sharing == Sharing::queries ? keys : sharing == Sharing::keys ? queries : 1;
  }

  constexpr Range batches_of(i64 matrix) const {
    const int own = static_cast<int>(matrix / own_heads());
    return shared_by_batch ? Range{0, batch} : Range{own, own + 1};
  }
  constexpr Range heads_of(i64 matrix) const {
    const int own = static_cast<int>(matrix % own_heads());
    return shared_by_heads ? Range{0, heads} : Range{own, own + 1};
  }

  constexpr int query_squares() const { return ceil_div(queries, kSide); }
  constexpr int key_squares() const { return ceil_div(keys, kSide); }

  // Of one matrix.
  constexpr i64 count() const {
    if (sharing == Sharing::none) return i64{query_squares()} * key_squares();
    if (sharing == Sharing::diagonals) return max(query_squares() + key_squares() - 1, 0);
    return sharing == Sharing::keys ? query_squares() : key_squares();
  }

  constexpr Line line(int index) const {
    if (sharing == Sharing::none)
      return {index / key_squares() * kSide, index % key_squares() * kSide, 1};
    if (sharing == Sharing::keys) return {index * kSide, 0, key_squares(), 0, kSide};
    if (sharing != Sharing::diagonals) return {0, index * kSide, query_squares(), kSide, 0};
    const int query = max(query_squares() - 1 - index, 0);
    const int key = max(index + 1 - query_squares(), 0);
    return {query * kSide, key * kSide, min(query_squares() - query, key_squares() - key), kSide,
            kSide};
  }
};

// Building a mask. Each of these does one piece of the work, for a thread of either back end.

inline constexpr int kMaskThreads = kMaskSide;

struct MaskSizes {
  i64 batch = 0;
  i64 heads = 0;
  int queries = 0;
  int keys = 0;

  constexpr int query_tiles() const { return ceil_div(queries, kMaskSide); }
  constexpr int key_tiles() const { return ceil_div(keys, kMaskSide); }
};

// Strides of a (batch, heads, queries, columns) tensor.
struct SourceStrides {
  i64 batch;
  i64 head;
  i64 query;
  i64 column;

  // `matrix` counts through the batch and the heads.
  constexpr i64 at(const MaskSizes& sizes, i64 matrix, i64 row, i64 index) const {
    return matrix / sizes.heads * batch + matrix % sizes.heads * head + row * query +
           index * column;
  }
};

struct PackBitsParams {
  MaskSizes sizes;
  const u8* visible;
  SourceStrides strides;
  int* words;

  constexpr int row_words() const { return ceil_div(sizes.keys, kWordBits); }
  constexpr i64 pieces() const { return sizes.batch * sizes.heads * sizes.queries * row_words(); }

  constexpr void run(i64 piece) const {
    const i64 row = piece / row_words();
    const int key = static_cast<int>(piece % row_words()) * kWordBits;
    const u8* const flags =
        visible + strides.at(sizes, row / sizes.queries, row % sizes.queries, key);
    // The last key repeats, so that a single one serves all.
    u32 word = 0;
    for (int bit = 0; bit < kWordBits; ++bit)
      word |= u32{flags[min(bit, sizes.keys - 1 - key) * strides.column] != 0} << bit;
    words[piece] = static_cast<int>(word);
  }
};

struct PackIntervalsParams {
  MaskSizes sizes;
  int intervals;
  IndexTable bounds[2];  // starts and ends, with a stride of 1
  SourceStrides strides[2];
  int* packed;

  constexpr i64 pieces() const { return sizes.batch * sizes.heads * intervals * sizes.queries; }

  constexpr void run(i64 piece) const {
    const i64 list = piece / sizes.queries;
    for (int side = 0; side < 2; ++side) {
      const i64 bound = bounds[side][strides[side].at(sizes, list / intervals,
                                                      piece % sizes.queries, list % intervals)];
      packed[2 * piece + side] = bound < 0            ? 0
                                 : bound > sizes.keys ? sizes.keys
                                                      : static_cast<int>(bound);
    }
  }
};

// What some queries see of a block of keys, and of those that follow it.
struct BlockView {
  bool any = false;
  bool all = true;
  int until = Runs::kEnd;  // the first block that may differ

  constexpr Cover cover() const {
    return !any ? Cover::hidden : all ? Cover::full : Cover::partial;
  }
  constexpr void join(const BlockView& other) {
    *this = {any || other.any, all && other.all, min(until, other.until)};
  }
};

struct KeyRunsParams {
  MaskSizes sizes;
  MaskElements elements;
  int* runs;
  int room;

  constexpr i64 tiles() const { return sizes.batch * sizes.heads * sizes.query_tiles(); }

  // Of one of a tile's rows. Intervals let the search jump from one of their bounds to the next.
  constexpr BlockView view(i64 tile, int row, int block) const {
    const i64 matrix = tile / sizes.query_tiles();
    const int query = static_cast<int>(tile % sizes.query_tiles()) * kMaskSide + row;
    if (query >= sizes.queries) return {};
    const int* const source = elements.rows.at(static_cast<int>(matrix / sizes.heads), query,
                                               static_cast<int>(matrix % sizes.heads));
    const int key = block * kMaskSide;
    u32 words[kMaskSide / kWordBits] = {};
    elements.read(source, key, words);
    BlockView view = {.until = elements.intervals ? Runs::kEnd : block + 1};
    for (int first = key; const u32 word : words) {
      const u32 existing = bits_below(sizes.keys - first);
      view.join({(word & existing) != 0, (~word & existing) == 0});
      first += kWordBits;
    }
    for (int index = 0; elements.intervals && index < elements.rows.columns; ++index) {
      const Range keys = elements.interval(source, index);
      const int bound = keys.begin > key ? keys.begin : keys.end;
      if (!keys.empty() && bound > key)
        view.until = min(view.until, max(bound / kMaskSide, block + 1));
    }
    return view;
  }

  // `view_of(block)` joins the views of all rows. Of the threads that call this, one `writes`.
  constexpr void run(i64 tile, bool writes, auto view_of) const {
    RunWriter writer(runs + tile * room, room);
    for (int block = 0; block < sizes.key_tiles();) {
      const BlockView view = view_of(block);
      if (writes) writer.append(block, view.cover());
      block = view.until;
    }
    if (writes) writer.finish();
  }
};

struct QueryRunsParams {
  MaskSizes sizes;
  const int* key_runs;
  int key_room;
  int* runs;
  int room;

  constexpr i64 pieces() const { return sizes.batch * sizes.heads * sizes.key_tiles(); }

  constexpr void run(i64 piece) const {
    const int key = static_cast<int>(piece % sizes.key_tiles()) * kMaskSide;
    Runs of_tile = {key_runs + piece / sizes.key_tiles() * sizes.query_tiles() * key_room,
                    key_room};
    RunWriter writer(runs + piece * room, room);
    for (int tile = 0; tile < sizes.query_tiles(); ++tile, of_tile.entries += key_room)
      writer.append(tile, of_tile.cover_at(key));
    writer.finish();
  }
};

}  // namespace truetile::kernels
