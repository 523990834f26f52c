// Building a mask. Each step here is done in pieces, by the threads of either back end.
#pragma once

#include "mask/params.hpp"

namespace truetile::kernels {

inline constexpr int kMaskThreads = kMaskSide;

struct MaskSizes {
  i64 batch = 0;
  i64 heads = 0;
  int queries = 0;
  int keys = 0;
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

// What some rows see of a block, and of those that follow it.
struct BlockView {
  static constexpr int kNever = Reach::kUnbounded / kMaskSide;

  bool any = false;
  bool all = true;
  int until = kNever;  // the first block that may differ

  constexpr Cover cover() const {
    return !any ? Cover::hidden : all ? Cover::full : Cover::partial;
  }
  constexpr void join(const BlockView& other) {
    *this = {any || other.any, all && other.all, min(until, other.until)};
  }
};

// If there is no room for all runs, the last ones become one partial run. That only costs time.
class RunWriter {
 public:
  constexpr RunWriter(const MaskIndex& index, Run* runs) : index_(index), runs_(runs) {}

  constexpr void append(Range blocks, Cover cover) {
    if (cover == Cover::hidden) return;
    const bool continues = blocks.begin == blocks_.end && cover == cover_;
    if (continues || entry_.runs == index_.room) {
      blocks_.end = blocks.end;
      if (!continues) cover_ = Cover::partial;
      return;
    }
    close_run();
    ++entry_.runs;
    blocks_ = blocks;
    cover_ = cover;
  }

  constexpr TileEntry finish() {
    close_run();
    for (int unused = entry_.runs; unused < index_.room; ++unused) runs_[unused] = {};
    return entry_;
  }

 private:
  constexpr void close_run() {
    if (entry_.runs == 0) return;
    const bool partial = cover_ == Cover::partial;
    runs_[entry_.runs - 1] = {
        blocks_.begin * kMaskSide,
        blocks_.end == index_.blocks ? Reach::kUnbounded : blocks_.end * kMaskSide,
        entry_.blocks * kMaskSide, partial ? static_cast<u32>(entry_.partial_blocks) : kFullBlock};
    entry_.blocks += blocks_.size();
    entry_.partial_blocks += partial ? blocks_.size() : 0;
  }

  const MaskIndex& index_;
  Run* runs_;
  TileEntry entry_ = {};
  Range blocks_;  // of the open run
  Cover cover_ = Cover::hidden;
};

// What the steps that make the indices share. Those are contiguous, and `matrix` counts through the
// batch and the heads.
struct MaskIndexing {
  MaskSizes sizes;
  MaskElements elements;
  MaskIndex indices[2];  // for rows that are queries, and for rows that are keys

  constexpr i64 matrices() const { return sizes.batch * sizes.heads; }
  constexpr int* matrix_of(bool rows_are_keys, i64 matrix) const {
    const MaskIndex& index = indices[int{rows_are_keys}];
    return index.data + matrix * index.words();
  }
  constexpr const int* elements_of(i64 matrix, int query) const {
    return elements.rows.at(static_cast<int>(matrix / sizes.heads), query,
                            static_cast<int>(matrix % sizes.heads));
  }
};

// A piece is a tile, which takes a thread for each row. The tiles of keys come after all of
// queries.
struct FindRunsParams : MaskIndexing {
  bool rows_are_keys;

  constexpr const MaskIndex& index() const { return indices[int{rows_are_keys}]; }
  constexpr i64 pieces() const { return matrices() * index().tiles; }

  // `join(view_of)` joins `view_of(thread)` of all threads, of which one `writes`.
  void run(i64 piece, bool writes, auto join) const {
    const i64 matrix = piece / index().tiles;
    const int tile = static_cast<int>(piece % index().tiles);
    RunWriter writer(index(), index().runs_in(matrix_of(rows_are_keys, matrix), tile));
    for (int block = 0; block < index().blocks;) {
      const BlockView view = join([&](int thread) {
        return rows_are_keys ? view_of_tiles(matrix, tile, block, thread)
                             : view_of_query(matrix, tile * kMaskSide + thread, block);
      });
      if (writes) writer.append({block, min(view.until, index().blocks)}, view.cover());
      block = view.until;
    }
    if (writes) MaskIndex::entries_in(matrix_of(rows_are_keys, matrix))[tile] = writer.finish();
  }

  // Intervals let the search jump from one of their bounds to the next.
  constexpr BlockView view_of_query(i64 matrix, int query, int block) const {
    if (query >= sizes.queries) return {};
    const int* const source = elements_of(matrix, query);
    const int key = block * kMaskSide;
    u32 words[kMaskSide / kWordBits] = {};
    elements.read(source, key, words);
    BlockView view = {.until = elements.intervals ? BlockView::kNever : block + 1};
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

  // Each thread looks at another of the following tiles of queries.
  BlockView view_of_tiles(i64 matrix, int tile, int block, int thread) const {
    const auto cover_of = [&](int queries) {
      return indices[0].runs_of(matrix_of(false, matrix), queries).cover_at(tile * kMaskSide);
    };
    const int own = block + thread;
    if (own >= indices[0].tiles) return {};
    const Cover cover = cover_of(block);
    return {cover != Cover::hidden, cover == Cover::full,
            cover_of(own) != cover ? own : block + kMaskThreads};
  }
};

// Finds each tile's turn and its slots. A piece is a tile of either index, or its width.
struct ArrangeTilesParams : MaskIndexing {
  static constexpr int kSorted = 128;   // about a wave, so that L2 holds what they stream
  static constexpr int kPooled = 1024;  // tiles that share their slots

  constexpr int own_pieces() const { return indices[0].tiles + indices[1].tiles + 2; }
  constexpr i64 pieces() const { return matrices() * own_pieces(); }

  void run(i64 piece) const {
    const auto own = static_cast<int>(piece % own_pieces());
    const bool rows_are_keys = own > indices[0].tiles;
    const int tile = rows_are_keys ? own - indices[0].tiles - 1 : own;
    const MaskIndex& index = indices[int{rows_are_keys}];
    int* const matrix = matrix_of(rows_are_keys, piece / own_pieces());
    if (tile == index.tiles) {
      matrix[index.width_word()] = typical_width(rows_are_keys);
      return;
    }
    TileEntry* const entries = MaskIndex::entries_in(matrix);
    const auto group_of = [&](int size) {
      return Range{tile & -size, min((tile & -size) + size, index.tiles)};
    };

    // Kernels take tiles of keys from the first, and tiles of queries from the last.
    const auto lateness = [&](int other) {
      return rows_are_keys ? -entries[other].blocks : entries[other].blocks;
    };
    const Range sorted = group_of(kSorted);
    int turn = sorted.begin;
    for (int other = sorted.begin; other < sorted.end; ++other)
      turn += int{lateness(other) < lateness(tile) + int{other < tile}};

    const Range pool = group_of(kPooled);
    i64 slot = i64{pool.begin} * index.tile_slots;
    for (int other = pool.begin; other < tile; ++other) slot += entries[other].partial_blocks;
    const bool fits = slot + entries[tile].partial_blocks <= i64{pool.end} * index.tile_slots;
    entries[tile].first_slot = fits ? static_cast<u32>(slot) : kNoSlot;
    entries[turn].taken_instead = tile;
  }

  // From a sample of the tiles of all sequences and heads.
  int typical_width(bool rows_are_keys) const {
    constexpr i64 kSamples = 32;
    const int tiles = indices[int{rows_are_keys}].tiles;
    const i64 step = matrices() * tiles / kSamples | 1;  // odd, to meet other tiles in each matrix
    i64 blocks = 0;
    int samples = 0;
    for (i64 tile = step / 2; tile < matrices() * tiles; tile += step, ++samples)
      blocks += MaskIndex::entries_in(matrix_of(rows_are_keys, tile / tiles))[tile % tiles].blocks;
    return static_cast<int>(blocks * kMaskSide / max(samples, 1));
  }
};

// A piece is a slot, of either index. It takes a thread for each query of its block.
struct FillSlotsParams : MaskIndexing {
  static constexpr int kRowWords = kMaskSide / kWordBits;
  using Bits = u32[kMaskSide][kRowWords];

  constexpr i64 slots() const { return i64{indices[0].slots()} + indices[1].slots(); }
  constexpr i64 pieces() const { return matrices() * slots(); }

  // `each(work)` calls `work(thread)` for all threads, and returns when they have finished.
  void run(i64 piece, Bits& bits, auto each) const {
    const i64 matrix = piece / slots();
    const bool rows_are_keys = piece % slots() >= indices[0].slots();
    const auto slot = static_cast<u32>(piece % slots()) - (rows_are_keys ? indices[0].slots() : 0);
    const MaskIndex& index = indices[int{rows_are_keys}];
    int* const words = index.slot_in(matrix_of(rows_are_keys, matrix), slot);
    const Corner corner = owner_of(index, matrix_of(rows_are_keys, matrix), slot);
    const bool used = corner.row >= 0;
    if (used) {
      each([&](int thread) {
        const int query = (rows_are_keys ? corner.column : corner.row) + thread;
        elements.read(elements_of(matrix, min(query, sizes.queries - 1)),
                      rows_are_keys ? corner.row : corner.column, bits[thread]);
      });
    }
    each([&](int thread) {
      for (int word = thread; word < kSlotWords; word += kMaskThreads)
        words[word] = used ? static_cast<int>(fragment_word(bits, word, rows_are_keys)) : 0;
    });
  }

 private:
  struct Corner {
    int row = -1;  // if no block has the slot
    int column = 0;
  };

  static Corner owner_of(const MaskIndex& index, int* matrix, u32 slot) {
    int tile = static_cast<int>(slot) / index.tile_slots & -ArrangeTilesParams::kPooled;
    for (int end = min(tile + ArrangeTilesParams::kPooled, index.tiles); end - tile > 1;) {
      const int middle = (tile + end) / 2;
      (MaskIndex::entries_in(matrix)[middle].first_slot <= slot ? tile : end) = middle;
    }
    const Runs runs = index.runs_of(matrix, tile);
    const u32 own = slot - runs.first_slot;
    if (own >= static_cast<u32>(MaskIndex::entries_in(matrix)[tile].partial_blocks)) return {};
    int run = runs.count - 1;
    while (runs[run].slot > own) --run;
    return {tile * kMaskSide, runs[run].begin + static_cast<int>(own - runs[run].slot) * kMaskSide};
  }

  static constexpr u32 fragment_word(const Bits& bits, int word, bool rows_are_keys) {
    const int lane = word / 2 % kWarpThreads;
    const int row = word / 2 / kWarpThreads * kWarpRows + word % 2 * 8 + lane / 4;
    u32 gathered = 0;
    for (int bit = 0; bit < kWordBits; ++bit) {
      const int column = bit / 2 * 8 + lane % 4 * 2 + bit % 2;
      const int key = rows_are_keys ? row : column;
      gathered |= (bits[rows_are_keys ? column : row][key / kWordBits] >> key % kWordBits & 1)
                  << bit;
    }
    return gathered;
  }
};

}  // namespace truetile::kernels
