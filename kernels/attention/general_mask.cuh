// The policies for a mask that is data, and for biases. A tile's rows lie within one tile of the
// mask, and its blocks of columns are aligned to their size, which divides the mask's.
#pragma once

#include "attention/mask.cuh"
#include "core/element.cuh"
#include "mask/params.hpp"

namespace truetile::kernels {

// The blocks of columns that both the band and the mask leave, from the last down.
template <int kColumns>
struct MaskBlocks {
  static_assert(kMaskSide % kColumns == 0);

  // One place on that walk.
  struct Cursor {
    int run;
    int run_begin;
    int column;
    bool partial;
  };

  Runs runs;
  Range columns;
  int end_run;
  int steps;

  static TT_DEVICE MaskBlocks of(const Strided<const int>& table, int batch, int head, int row,
                                 Range seen) {
    if (seen.empty()) return {};
    MaskBlocks blocks = {Runs::of(table, batch, head, row), {seen.begin & -kColumns, seen.end}};
    for (; blocks.runs.first_column(blocks.end_run) < seen.end; ++blocks.end_run)
      blocks.steps +=
          ceil_div(blocks.runs.visited(blocks.end_run, blocks.columns).size(), kColumns);
    return blocks;
  }

  // Before the first block.
  TT_DEVICE Cursor start() const { return {end_run}; }

  // There must be another block.
  TT_DEVICE void advance(Cursor& cursor) const {
    cursor.column -= kColumns;
    if (cursor.column >= cursor.run_begin) return;
    Range visited;
    while (visited.empty()) visited = runs.visited(--cursor.run, columns);
    cursor.run_begin = visited.begin;
    cursor.column = (visited.end - 1) & -kColumns;
    cursor.partial = runs.cover(cursor.run) == Cover::partial;
  }
};

// A walk through those, which knows one block ahead for the copies.
template <int kColumns>
class MaskWalk {
 public:
  explicit TT_DEVICE MaskWalk(const MaskBlocks<kColumns>& blocks)
      : blocks_(blocks), next_(blocks.start()), left_(blocks.steps + 1) {
    if (has_next()) blocks_.advance(next_);
    advance();
  }

  TT_DEVICE bool exists() const { return left_ > 0; }
  TT_DEVICE int column() const { return column_; }
  TT_DEVICE bool partial() const { return partial_; }
  TT_DEVICE bool has_next() const { return left_ > 1; }
  TT_DEVICE int next_column() const { return next_.column; }

  TT_DEVICE void advance() {
    column_ = next_.column;
    partial_ = next_.partial;
    --left_;
    if (has_next()) blocks_.advance(next_);
  }

 private:
  const MaskBlocks<kColumns>& blocks_;
  typename MaskBlocks<kColumns>::Cursor next_;
  int left_;
  int column_;
  bool partial_;
};

// The same where there is only a band, from its first block up.
template <int kColumns>
class BandWalk {
 public:
  explicit TT_DEVICE BandWalk(const Range& columns) : columns_(columns), column_(columns.begin) {}

  TT_DEVICE bool exists() const { return column_ < columns_.end; }
  TT_DEVICE int column() const { return column_; }
  TT_DEVICE bool partial() const { return false; }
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

  // Clears the bits of what the mask hides. The lanes read different words, and exchange them.
  template <int kColumns>
  TT_DEVICE void restrict(Visible<kColumns>& visible, int first_column) const {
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
    for (int row = 0; row < kThreadRows; ++row) visible.bits[row][0] &= bits[row];
  }

  // All of it, for a forward pass.
  template <int kColumns>
  TT_DEVICE void apply(Accumulator<kColumns>& scores, int first_column, bool partial) const {
    add_biases(scores, first_column);
    if (!partial) return;
    Visible<kColumns> visible = {{{~0U}, {~0U}}};
    restrict(visible, first_column);
    visible.keep(scores, -ptx::infinity());
  }

  // The scores are logits. Rows and columns that do not exist take the bias of the last that does.
  template <int kColumns>
  TT_DEVICE void add_biases(Accumulator<kColumns>& scores, int first_column) const {
#pragma unroll 1
    for (const BiasTable& table : masking_.biases) {
      if (table.data == nullptr) continue;
      const u32 lane = ptx::fresh_lane();
      const i64 stride = kRowsAreKeys ? table.query_stride : table.key_stride;
      const int column = first_column + fragment_column(lane);
      with_element(table.element, [&]<Element kElement>() {
#pragma unroll
        for (int i = 0; i < kThreadRows; ++i) {
          const int row = min(warp_row_ + fragment_row(i, lane), band_.queries - 1);
          const auto* const values =
              static_cast<const Stored<kElement>*>(table.data) +
              table.index(batch_, head_, kRowsAreKeys ? 0 : row, kRowsAreKeys ? row : 0);
#pragma unroll
          for (int index = 0; index < scores.kPerRow; ++index) {
            const int own = min(column + scores.column_offset(index), band_.keys - 1);
            const float bias = widened<kElement>(values[own * stride]);
            float& score = scores.at(i, index);
            score = bias < kHidingBias ? -ptx::infinity() : score + bias;
          }
        }
      });
    }
  }

 private:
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
