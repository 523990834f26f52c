// A mask as data, for host and device.
//
// Its elements say what each query sees. Its two indices say the same of blocks of 128 by 128: one
// for each tile of queries, and one for each tile of keys. Strides are 0 on axes that are
// broadcast. No contents of these can make a reader leave a tensor.
#pragma once

#include "core/schedule.hpp"

namespace truetile::kernels {

inline constexpr int kMaskSide = 128;
inline constexpr int kWordBits = 32;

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

enum class Cover : int { hidden, partial, full };

// A slot holds the bits of a partial block in the order of the tensor cores' fragments: a word for
// each of the two rows of each of 256 threads.
inline constexpr int kSlotWords = kMaskSide * kMaskSide / kWordBits;
inline constexpr u32 kFullBlock = ~0U;   // in place of a slot
inline constexpr u32 kNoSlot = 1 << 30;  // and what follows, for blocks that found no room

// Adjacent blocks that are all full, or all partial. A run that has the last block never ends, so a
// single block serves an axis that is broadcast.
struct Run {
  int begin;  // these three count columns
  int end;
  int before;  // in the tile's earlier runs
  u32 slot;    // of its first block, counted from the tile's first
};

// The runs of one tile of rows.
struct Runs {
  const Run* entries = nullptr;  // null for one full run
  int count = 1;
  u32 first_slot = 0;
  bool broadcast = false;

  constexpr Run operator[](int index) const {
    if (entries == nullptr) return {0, Reach::kUnbounded, 0, kFullBlock};
    const auto columns = [](int stored) {
      return clamp(stored, 0, Reach::kUnbounded) & -kMaskSide;
    };
    const Run run = entries[index];
    return {columns(run.begin), columns(run.end), columns(run.before), run.slot};
  }

  // The last that begins by `column`, or else the first.
  constexpr int find(int column) const {
    int low = 0;
    for (int high = count, middle = count - 1; high - low > 1; middle = (low + high) / 2)
      (entries[middle].begin <= column ? low : high) = middle;
    return low;
  }

  constexpr u32 slot_at(const Run& run, int column) const {
    if (run.slot == kFullBlock) return kFullBlock;
    return first_slot + run.slot + (broadcast ? 0 : (column - run.begin) / kMaskSide);
  }

  constexpr Cover cover_at(int column) const {
    const Run run = (*this)[find(column)];
    if (column < run.begin || column >= run.end) return Cover::hidden;
    return run.slot == kFullBlock ? Cover::full : Cover::partial;
  }

  // The first column from `column` on that lies in a run.
  constexpr int next_visited(int column) const {
    int index = find(column);
    if ((*this)[index].end <= column) ++index;
    return index < count ? max((*this)[index].begin, column) : Reach::kUnbounded;
  }
};

struct TileEntry {
  int blocks;  // that are not hidden
  int partial_blocks;
  int runs;
  u32 first_slot;
  int taken_instead;  // the tile to work on in this one's turn, so that long tiles come first
};

// For each sequence and head: an entry for each tile, the mask's typical width, the runs of each
// tile, and then the slots, which the tiles share.
struct MaskIndex {
  int tiles = 0;
  int blocks = 0;       // of a tile
  int room = 0;         // for a tile's runs
  int tile_slots = 0;   // that each tile brings
  int* data = nullptr;  // null without a mask
  i64 batch_stride = 0;
  i64 head_stride = 0;

  // Under intervals both grow with their number, and not with the blocks. The rows of a tile
  // differ, so each interval may begin and end with partial runs. `intervals` is -1 for bits.
  static constexpr MaskIndex sized(int rows, int columns, i64 intervals) {
    constexpr int kMostSlots = 32;
    const int blocks = ceil_div(columns, kMaskSide);
    const auto at_most = [&](i64 most) {
      return intervals < 0 || most > blocks ? blocks : static_cast<int>(most);
    };
    return {ceil_div(rows, kMaskSide), blocks, max(at_most(4 * intervals + 28), 1),
            min(at_most(2 * intervals + 2), kMostSlots)};
  }

  constexpr u32 slots() const { return tiles * tile_slots; }
  constexpr u32 width_word() const { return tiles * u32{sizeof(TileEntry) / sizeof(int)}; }
  constexpr u32 first_run_word() const { return width_word() + 1; }
  constexpr i64 first_slot_word() const {
    return first_run_word() + i64{tiles} * room * int{sizeof(Run) / sizeof(int)};
  }
  constexpr i64 words() const { return first_slot_word() + i64{slots()} * kSlotWords; }

  constexpr int* matrix(u32 batch, u32 head) const {
    return data + batch * batch_stride + head * head_stride;
  }
  static TileEntry* entries_in(int* matrix) { return reinterpret_cast<TileEntry*>(matrix); }
  Run* runs_in(int* matrix, int tile) const {
    return reinterpret_cast<Run*>(matrix + first_run_word()) + i64{tile} * room;
  }
  constexpr int* slot_in(int* matrix, u32 slot) const {
    return matrix + first_slot_word() + i64{slot} * kSlotWords;
  }

  Runs runs_of(int* matrix, int tile) const {
    const TileEntry& entry = entries_in(matrix)[tile];
    return {runs_in(matrix, tile), clamp(entry.runs, 1, room), entry.first_slot, blocks == 1};
  }

  Runs runs_of(u32 batch, u32 head, u32 row) const {
    if (data == nullptr) return {};
    return runs_of(matrix(batch, head), min(row / kMaskSide, tiles - 1));
  }

  int row_in_turn_of(u32 batch, u32 head, int row) const {
    if (tiles <= 1) return row;
    return clamp(entries_in(matrix(batch, head))[static_cast<u32>(row) / kMaskSide].taken_instead,
                 0, tiles - 1) *
           kMaskSide;
  }
};

// Which kernels are fastest may depend on a mask that only the device knows. Then both sets are
// launched, and one does nothing.
struct MaskGate {
  const int* width = nullptr;  // the columns that a typical tile visits; null lets a kernel run
  int least_wide = 0;
  bool for_wide = false;

  constexpr bool closed() const { return width != nullptr && (*width >= least_wide) != for_wide; }
};

}  // namespace truetile::kernels
