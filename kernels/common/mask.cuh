// The mask policy of banded attention.
#pragma once

#include "common/band.hpp"
#include "common/fragment.cuh"

namespace truetile::kernels {

// A bit for each of the thread's elements of a block.
template <int kKeys>
struct Visible {
  static constexpr int kWords = ceil_div(Accumulator<kKeys>::kPerRow, 32);

  u32 bits[kThreadRows][kWords];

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
        visible.bits[row][word] = ptx::low_bits(larger(end - 32 * word, 0)) &
                                  ~ptx::low_bits(larger(begin - 32 * word, 0));
      }
    }
    return visible;
  }

 private:
  // How many of the thread's elements in a row lie left of `column`; not positive if none does.
  static TT_DEVICE int elements_before(int column, int lane) {
    const int distance = column - fragment_column(lane);
    return (distance >> 3) * 2 + smaller(distance & 7, 2);
  }

  Band band_;
  Range seen_by_all_;
  int warp_row_;
  u32 query_rows_;
};

}  // namespace truetile::kernels
