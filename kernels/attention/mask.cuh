// The band mask. One run-time band serves full, causal and windowed attention, which makes a third
// as many kernels, and a block inside the band costs only two comparisons.
#pragma once

#include "core/fragment.cuh"
#include "core/schedule.hpp"
#include "ptx/warp.cuh"

namespace truetile::kernels {

// Those of `rows` packed rows, whether or not they exist.
TT_DEVICE Range tokens_of(const FastDivmod& group, int first_row, int rows) {
  if (first_row + rows <= 0) return {};
  return {static_cast<int>(group.divide(max(first_row, 0))),
          static_cast<int>(group.divide(first_row + rows - 1) + 1)};
}

// A bit for each of the thread's elements of a block.
template <int kKeys>
struct Visible {
  static constexpr int kWords = ceil_div(Accumulator<kKeys>::kPerRow, 32);

  u32 bits[kThreadRows][kWords];

  // Between these two, both rows share one register.
  TT_DEVICE void fold() {
    static_assert(Accumulator<kKeys>::kPerRow <= 16);
    bits[0][0] = (bits[0][0] & 0xffff) | bits[1][0] << 16;
  }
  TT_DEVICE void unfold() { bits[1][0] = bits[0][0] >> 16; }

  TT_DEVICE void intersect(const Visible& other) {
    static_assert(kWords == 1);
    for (int row = 0; row < kThreadRows; ++row) bits[row][0] &= other.bits[row][0];
  }

  TT_DEVICE void keep(Accumulator<kKeys>& scores, float hidden) const {
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
#pragma unroll
      for (int index = 0; index < Accumulator<kKeys>::kPerRow; ++index) {
        if (!(bits[row][index / 32] & 1U << index % 32)) scores.at(row, index) = hidden;
      }
    }
  }
};

// Rows past the end of the sequence are left alone, unless their scores reach other rows' results.
template <bool kHidesMissingRows = false>
class BandMask {
 public:
  // `group_rows` are the queries that branch together, and `warp_row` is the first row of this
  // warp. Each query has `query_rows` rows.
  TT_DEVICE BandMask(const Band& band, Range group_rows, int warp_row, u32 query_rows = 1)
      : band_(band), warp_row_(warp_row), query_rows_(query_rows) {
    const bool ragged = kHidesMissingRows && group_rows.end > band.queries;
    const Range clear = ragged ? Range{} : band.keys_seen_by_all(group_rows);
    seen_by_all_ = {ptx::uniform(clear.begin), ptx::uniform(clear.end)};
  }

  // Overwrites the hidden elements of a block. Blocks inside the band cost two comparisons.
  template <int kKeys>
  TT_DEVICE void apply(Accumulator<kKeys>& scores, int first_key, float hidden) const {
    if (first_key >= seen_by_all_.begin && first_key + kKeys <= seen_by_all_.end) return;
    visible_in<kKeys>(first_key).keep(scores, hidden);
  }

  template <int kKeys>
  TT_DEVICE Visible<kKeys> visible_in(int first_key) const {
    const int lane = ptx::fresh_lane();
    Visible<kKeys> visible;
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const int query = (warp_row_ + fragment_row(row, lane)) / query_rows_;
      const Range keys =
          kHidesMissingRows && query >= band_.queries ? Range{} : band_.keys_of(query);
      const int begin = elements_before(keys.begin - first_key, lane);
      const int end = elements_before(keys.end - first_key, lane);
#pragma unroll
      for (int word = 0; word < visible.kWords; ++word) {
        visible.bits[row][word] =
            ptx::low_bits(max(end - 32 * word, 0)) & ~ptx::low_bits(max(begin - 32 * word, 0));
      }
    }
    return visible;
  }

 private:
  // How many of the thread's elements in a row lie left of `column`; not positive if none does.
  static TT_DEVICE int elements_before(int column, int lane) {
    const int distance = column - fragment_column(lane);
    return (distance >> 3) * 2 + min(distance & 7, 2);
  }

  Band band_;
  Range seen_by_all_;
  int warp_row_;
  u32 query_rows_;
};

}  // namespace truetile::kernels

namespace truetile::kernels::sm80 {

// Which blocks of columns a warp's rows see. It lives in shared memory, which spares registers.
struct alignas(16) VisibleBlocks {
  Range seen;
  Range plain;  // columns that need neither the mask nor modified scores

  TT_DEVICE void look(const Band& band, Range queries, bool modifies_scores) {
    const Range any = band.keys_seen_by_any(queries);
    *this = {any.empty() ? Range{} : any,
             modifies_scores ? Range{} : band.keys_seen_by_all(queries)};
    __syncwarp();
  }

  // Under a mask, warps take every block that the tile visits.
  TT_DEVICE void see_all() {
    seen = {-1, Reach::kUnbounded};
    __syncwarp();
  }

  TT_DEVICE bool sees(int first, int columns) const {
    return (first < seen.end) & (first + columns > seen.begin);
  }
  TT_DEVICE bool at_edge(int first, int columns) const {
    return (first < plain.begin) | (first + columns > plain.end);
  }
};

}  // namespace truetile::kernels::sm80
