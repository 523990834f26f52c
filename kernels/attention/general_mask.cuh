// The policies for a mask that is data, and for any biases. A tile's rows lie within one tile of
// the mask, and its blocks of columns are aligned to their size, which divides the mask's.
#pragma once

#include "attention/mask.cuh"
#include "attention/params.hpp"
#include "core/element.cuh"

namespace truetile::kernels {

struct alignas(8) MaskBlock {
  int column;
  u32 slot;

  TT_DEVICE bool partial() const { return slot != kFullBlock; }
  TT_DEVICE MaskBlock uniform() const {
    return {ptx::uniform(column), static_cast<u32>(ptx::uniform(slot))};
  }
};

// The blocks of columns that both the band and the mask leave, from the last down.
template <int kColumns>
struct MaskBlocks {
  static_assert(kMaskSide % kColumns == 0);

  // One place on that walk.
  struct Cursor {
    MaskBlock block;
    int run;
    int run_begin;
  };

  Runs runs;
  Cursor top;
  int steps;

  TT_DEVICE void find(const MaskIndex& index, int batch, int head, int row, Range seen) {
    steps = 0;
    if (seen.empty()) return;
    runs = index.runs_of(batch, head, row);
    const auto visited_before = [&](int column, const Run& run) {
      return run.before + Range{run.begin, min(run.end, column)}.size();
    };
    const int begin = seen.begin & -kColumns;
    const int end = round_up<u32>(seen.end, kColumns);
    int last = runs.find(end - 1);
    int visited = visited_before(end, runs[last]);
    if (begin > 0) visited -= visited_before(begin, runs[runs.find(begin)]);
    steps = clamp(visited, 0, end - begin) / kColumns;
    ptx::pin(last);
    top = top_of(last, end);
  }

  // There must be another block.
  TT_DEVICE void advance(Cursor& cursor) const {
    MaskBlock& block = cursor.block;
    if (block.column <= cursor.run_begin) {
      cursor = top_of(max(cursor.run - 1, 0), block.column);
      return;
    }
    block.slot -= block.partial() && block.column % kMaskSide == 0 && !runs.broadcast;
    block.column -= kColumns;
  }

 private:
  TT_DEVICE Cursor top_of(int index, int end) const {
    const Run run = runs[index];
    const int column = max(min(run.end, end) - kColumns, 0);
    return {{column, runs.slot_at(run, column)}, index, run.begin};
  }
};

// For a persistent kernel: turns to the tile that the mask puts in this one's place.
TT_DEVICE void find_blocks(auto& tile, const MaskIndex& index, int query_head) {
  const int batch = tile.sequence.index;
  int row = tile.row = index.row_in_turn_of(batch, query_head, tile.row);
  ptx::pin(row);  // these pins keep a producer from spilling what it has read
  tile.blocks.find(index, batch, query_head, row,
                   tile.sequence.band.keys_seen_by_any({row, row + kMaskSide}));
  tile.steps = tile.blocks.steps;
}

// For a kernel that takes the scores in squares. False if all of this one is hidden.
TT_DEVICE bool find_square(const auto& params, int side, int batch, int head, int query, int key,
                           MaskBlock& block) {
  const Range seen = params.band.keys_seen_by_any({query, query + side});
  if (key >= seen.end || key + side <= seen.begin) return false;
  const Runs runs = params.masking.key_blocks.runs_of(batch, head, query);
  const Run run = runs[runs.find(key)];
  block = {key, runs.slot_at(run, key)};
  return run.begin <= key && key < run.end;
}

// A walk through MaskBlocks, which knows one block ahead for the copies.
template <int kColumns>
class MaskWalk {
 public:
  explicit TT_DEVICE MaskWalk(const MaskBlocks<kColumns>& blocks)
      : blocks_(blocks), next_(blocks.top), left_(blocks.steps + 1) {
    advance();
  }

  TT_DEVICE bool exists() const { return left_ > 0; }
  TT_DEVICE MaskBlock block() const { return block_; }
  TT_DEVICE bool has_next() const { return left_ > 1; }
  TT_DEVICE int next_column() const { return next_.block.column; }

  TT_DEVICE void advance() {
    block_ = next_.block;
    --left_;
    if (has_next()) blocks_.advance(next_);
  }

 private:
  const MaskBlocks<kColumns>& blocks_;
  typename MaskBlocks<kColumns>::Cursor next_;
  int left_;
  MaskBlock block_;
};

// The same where there is only a band, from its first block up.
template <int kColumns>
class BandWalk {
 public:
  explicit TT_DEVICE BandWalk(const Range& columns) : columns_(columns), column_(columns.begin) {}

  TT_DEVICE bool exists() const { return column_ < columns_.end; }
  TT_DEVICE MaskBlock block() const { return {column_, kFullBlock}; }
  TT_DEVICE bool has_next() const { return next_column() < columns_.end; }
  TT_DEVICE int next_column() const { return column_ + kColumns; }
  TT_DEVICE void advance() { column_ += kColumns; }

 private:
  const Range& columns_;
  int column_;
};

// What the mask and the biases do to the scores of a warp's 16 rows, from `warp_row` on.
template <bool kRowsAreKeys>
class MaskedScores {
 public:
  TT_DEVICE MaskedScores(const Masking& masking, const Band& band, int batch, int head,
                         int warp_row)
      : masking_(masking), band_(band), batch_(batch), head_(head), warp_row_(warp_row) {}

  // Of a partial block. Nothing here waits for a slot's bits, so it is best called well ahead.
  template <int kColumns>
  TT_DEVICE Visible<kColumns> visible_in(MaskBlock block) const {
    const MaskIndex& index = masking_.index(kRowsAreKeys);
    if (block.slot >= index.slots()) [[unlikely]]
      return from_elements<kColumns>(block.column);
    const int* const own = index.slot_in(index.matrix(batch_, head_), block.slot) +
                           (warp_row_ & kMaskSide - 1) * 4 + kThreadRows * ptx::fresh_lane();
    const u32 first_bit = static_cast<u32>(block.column) % kMaskSide / 4;
    const auto bits_at = [&](const int* word) -> u32 {
      if constexpr (kColumns == kMaskSide) return __ldg(word);
      if constexpr (kColumns == kMaskSide / 2)
        return __ldg(reinterpret_cast<const u16*>(word) + first_bit / 16);
      return __ldg(word) >> first_bit;
    };
    return {{{bits_at(own)}, {bits_at(own + 1)}}};
  }

  template <int kColumns>
  TT_DEVICE void restrict(Visible<kColumns>& visible, MaskBlock block) const {
    if (block.partial()) visible.intersect(visible_in<kColumns>(block));
  }

  // For a backward pass, after modify_scores(), which makes logits only if there are slopes.
  template <int kColumns>
  TT_DEVICE void add_biases(Accumulator<kColumns>& scores, int first_column,
                            const ScoreParams& params) const {
    if (params.biased && params.slopes.data == nullptr)
      scores.scale_rows({params.before_bias, params.before_bias});
    add_biases(scores, first_column);
  }

  // All of it, for a forward pass.
  template <int kColumns>
  TT_DEVICE void apply(Accumulator<kColumns>& scores, MaskBlock block) const {
    add_biases(scores, block.column);
    if (block.partial()) visible_in<kColumns>(block).keep(scores, -ptx::infinity());
  }

  // The scores are logits. Blocks in which a row's elements are adjacent need no arithmetic on
  // addresses: those of a dense bias where rows are queries, and all of a relative one.
  template <int kColumns>
  TT_DEVICE void add_biases(Accumulator<kColumns>& scores, int first_column) const {
    constexpr int kUsualStride = kRowsAreKeys ? -1 : 1;
    if (!masking_.has_bias()) return;
    if (masking_.has_bias(kDenseBias) && masking_.has_bias(kRelativeBias))
      return add_two_biases(scores, first_column);
    const BiasTable& table = masking_.biases[masking_.has_bias(kRelativeBias)];
    const i64 stride = kRowsAreKeys ? table.query_stride : table.key_stride;
    with_element(table.element, [&]<Element kElement>() {
      if (stride == kUsualStride && first_column + kColumns <= band_.keys) {
        add_bias<kElement, true>(scores, table, first_column, kUsualStride);
      } else {
        add_bias<kElement, false>(scores, table, first_column, stride);
      }
    });
  }

 private:
  // For a block that has no slot. The lanes read different words, and exchange them.
  template <int kColumns>
  TT_DEVICE Visible<kColumns> from_elements(int first_column) const {
    const u32 lane = ptx::fresh_lane();
    u32 bits[kThreadRows] = {};
    if constexpr (kRowsAreKeys) {
      const auto of_query = [&](int column) {
        return word(first_column + column % kColumns, warp_row_ & -kWordBits) >>
                   (warp_row_ & kWarpRows) &
               0xffff;
      };
      u32 pair;
#pragma unroll
      for (int i = 0; i < kColumns / 8; ++i) {
        if (i % 8 == 0) pair = of_query(8 * i + 2 * lane) | of_query(8 * i + 2 * lane + 1) << 16;
        const u32 own = ptx::from_lane(pair, 4 * (i % 8) + lane % 4) >> lane / 4;
        bits[0] |= ((own & 1) | (own >> 15 & 2)) << 2 * i;
        bits[1] |= ((own >> 8 & 1) | (own >> 23 & 2)) << 2 * i;
      }
    } else {
#pragma unroll
      for (int row = 0; row < kThreadRows; ++row) {
        const u32 read =
            word(warp_row_ + fragment_row(row, lane), first_column + lane * kWordBits % kColumns);
#pragma unroll
        for (int i = 0; i < kColumns / kWordBits; ++i) {
          // The product moves the thread's two bits of each byte into the top byte.
          const u32 pairs = ptx::from_quad_lane(read, i) >> fragment_column(lane) & 0x03030303;
          bits[row] |= pairs * 0x01041040 >> 24 << 8 * i;
        }
      }
    }
    return {{{bits[0]}, {bits[1]}}};
  }

  // Rows that do not exist take the bias of the last that does, and such columns take none.
  template <Element kElement, bool kWhole, int kColumns>
  TT_DEVICE void add_bias(Accumulator<kColumns>& scores, const BiasTable& table, int first_column,
                          i64 stride) const {
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      const u32 lane = ptx::fresh_lane();
      const int row = min(warp_row_ + fragment_row(i, lane), band_.queries - 1);
      const int column = first_column + fragment_column(lane);
      const int existing = band_.keys - column;
      const auto* value =
          static_cast<const Stored<kElement>*>(table.data) +
          table.index(batch_, head_, kRowsAreKeys ? column : row, kRowsAreKeys ? row : column);
      const float* const levels =
          masking_.levels.of({batch_}, head_) + (kRowsAreKeys ? column : row);
#pragma unroll
      for (int index = 0; index < scores.kPerRow; ++index) {
        const bool exists = kWhole || scores.column_offset(index) < existing;
        const float level = levels[kRowsAreKeys ? scores.column_offset(index) : 0];
        scores.at(i, index) += widened<kElement>(exists ? __ldg(value) : 0) - level;
        value += (scores.column_offset(index + 1) - scores.column_offset(index)) * stride;
      }
    }
  }

  // They are added to each other first, since each may be huge where their sum is not. A loop whose
  // turns rotate the scores keeps the code small.
  template <int kColumns>
  TT_DEVICE void add_two_biases(Accumulator<kColumns>& scores, int first_column) const {
    constexpr int kOwn = 2 * kThreadRows;  // of eight columns
#pragma unroll 1
    for (int first = first_column; first < first_column + kColumns; first += 8) {
      const u32 lane = ptx::fresh_lane();
      float sums[kOwn];
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const int row = min(warp_row_ + fragment_row(i / 2, lane), band_.queries - 1);
        const int column = min(first + fragment_column(lane) + i % 2, band_.keys - 1);
        const int query = kRowsAreKeys ? column : row;
        const auto leveled = [&](const BiasTable& table) {
          const i64 index = table.index(batch_, head_, query, kRowsAreKeys ? row : column);
          return float_at(table.data, index, table.element) -
                 masking_.levels.of({batch_}, head_)[table.level_plane + query];
        };
        sums[i] = scores.values[i] + (leveled(masking_.biases[0]) + leveled(masking_.biases[1]));
      }
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i)
        scores.values[i] = i + kOwn < kColumns / 2 ? scores.values[i + kOwn] : sums[i % kOwn];
    }
  }

  TT_DEVICE u32 word(int query, int first_key) const {
    const int queries = kRowsAreKeys ? band_.keys : band_.queries;
    return masking_.elements.word(batch_, head_, min(query, queries - 1), first_key);
  }

  const Masking& masking_;
  const Band& band_;
  int batch_;
  int head_;
  int warp_row_;
};

}  // namespace truetile::kernels
