// The mask policy of banded attention.
#pragma once

#include "common/band.hpp"
#include "common/fragment.cuh"

namespace truetile::kernels {

class BandMask {
 public:
  // `group_rows` are the rows that branch together; `warp_row` is the first one of this warp.
  TT_DEVICE BandMask(const Band& band, Range group_rows, int warp_row)
      : band_(band), seen_by_all_(band.keys_seen_by_all(group_rows)), warp_row_(warp_row) {}

  // Sets the hidden scores of a block to -inf. Blocks inside the band cost two comparisons.
  template <int kKeys>
  TT_DEVICE void apply(Accumulator<kKeys>& scores, int first_key) const {
    if (first_key >= seen_by_all_.begin && first_key + kKeys <= seen_by_all_.end) return;

    constexpr int kWords = ceil_div(Accumulator<kKeys>::kPerRow, 32);
    u32 visible[kThreadRows][kWords];
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const Range keys = band_.keys_of(warp_row_ + fragment_row(row));
      const int begin = elements_before(keys.begin - first_key);
      const int end = elements_before(keys.end - first_key);
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        visible[row][word] = ptx::low_bits(larger(end - 32 * word, 0)) &
                             ~ptx::low_bits(larger(begin - 32 * word, 0));
      }
    }
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
#pragma unroll
      for (int index = 0; index < Accumulator<kKeys>::kPerRow; ++index) {
        if (!(visible[row][index / 32] & 1U << index % 32))
          scores.at(row, index) = -ptx::infinity();
      }
    }
  }

 private:
  // How many of the thread's elements in a row lie left of `column`; not positive if none does.
  static TT_DEVICE int elements_before(int column) {
    const int distance = column - fragment_column();
    return (distance >> 3) * 2 + smaller(distance & 7, 2);
  }

  const Band& band_;
  Range seen_by_all_;
  int warp_row_;
};

}  // namespace truetile::kernels
