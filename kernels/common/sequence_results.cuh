// The last steps for a warp's 16 rows of a dense or packed batch, from `row` on.
#pragma once

#include "common/element.cuh"
#include "common/schedule.hpp"
#include "common/softmax.cuh"

namespace truetile::kernels {

// Adds the sink to the totals, and writes the LSEs if they are wanted.
TT_DEVICE void finish_sequence_rows(RowTotals& totals, const Sequence& sequence, int head, int row,
                                    const HeadTable& sinks, const RowTable<float>& lse) {
  if (sequence.kind == Sequence::Kind::broken) {
    totals = {{ptx::nan(), ptx::nan()}, {ptx::nan(), ptx::nan()}};
  } else if (sinks.data != nullptr && sequence.kind == Sequence::Kind::real) {
    const float sink = lookup(sinks, 0, head);
    for (int i = 0; i < kThreadRows; ++i) totals.add_sink(i, sink);
  }
  // The first two lanes of each four write one of their two rows each.
  const u32 lane = ptx::fresh_lane();
  const int own = lane % 4;
  if (lse.data != nullptr && own < kThreadRows &&
      row + fragment_row(own, lane) < sequence.band.queries)
    lse.of(sequence.rows, head)[row + fragment_row(own, lane)] =
        own == 0 ? totals.lse[0] : totals.lse[1];
  __syncwarp();
}

// Rows that see nothing come first. Their weights are 0, but 0 * NaN is not.
template <int kColumns>
TT_DEVICE void zero_blind_rows(Accumulator<kColumns>& gradient, const Band& band, int row) {
  if (!ptx::any_lane(band.keys_of(row).empty())) return;
  const int lane = ptx::fresh_lane();
  gradient.for_each([&](float& value, int own, int) {
    if (band.keys_of(row + fragment_row(own, lane)).empty()) value = 0;
  });
}

}  // namespace truetile::kernels
