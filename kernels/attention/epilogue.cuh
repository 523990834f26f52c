// The last steps for a warp's 16 rows of a dense or packed batch, from `row` on.
#pragma once

#include "attention/params.hpp"
#include "attention/softmax.cuh"
#include "core/element.cuh"
#include "core/schedule.hpp"

namespace truetile::kernels {

// Adds the sink to the totals, or spoils those of a broken sequence.
template <int kRows>
TT_DEVICE void settle(Totals<kRows>& totals, const Sequence& sequence, int head,
                      const HeadTable& sinks) {
  if (sequence.kind == Sequence::Kind::broken) {
    for (int i = 0; i < kRows; ++i) totals.normalizer[i] = totals.lse[i] = ptx::nan();
  } else if (sinks.data != nullptr && sequence.kind == Sequence::Kind::real) {
    const float sink = lookup(sinks, 0, head);
    for (int i = 0; i < kRows; ++i) totals.add_sink(i, sink);
  }
}

// See bias_levels.hpp.
TT_DEVICE void restore_levels(RowTotals& totals, const Masking& masking, int batch, int head,
                              int row) {
  for (int i = 0; i < kThreadRows; ++i)
    totals.lse[i] += masking.levels.of({batch}, head)[row + fragment_row(i, ptx::fresh_lane())];
}

// Settles the totals, and writes the LSEs if they are wanted.
TT_DEVICE void finish_sequence_rows(RowTotals& totals, const Sequence& sequence, int head, int row,
                                    const HeadTable& sinks, const RowTable<float>& lse) {
  settle(totals, sequence, head, sinks);
  // The first two lanes of each four write one of their two rows each.
  const u32 lane = ptx::fresh_lane();
  const int own = lane % 4;
  if (lse.data != nullptr && own < kThreadRows &&
      row + fragment_row(own, lane) < sequence.band.queries)
    lse.of(sequence.rows, head)[row + fragment_row(own, lane)] =
        own == 0 ? totals.lse[0] : totals.lse[1];
  __syncwarp();
}

// A row's residuals, 8 bytes a thread at a time.
template <Element kElement, int kColumns>
TT_DEVICE void store_residuals(Accumulator<kColumns>& rows, int row, u8* destination,
                               int valid_columns, u32 lane) {
  constexpr int kShift = residual_shift(kElement);
  const bool upper = lane & 2;
  // Byte selectors for the exchanges below, which leave the four lanes' pairs in their order.
  const u32 kept_pairs = (lane & 1 ? 0x7632 : 0x5410) ^ (upper ? 0x4444 : 0);
  const u32 first_word = lane & 1 ? 0x1054 : 0x5410;
#pragma unroll
  for (int column = 0; column < kColumns; column += 32) {
    const auto pair = [&](int index) {
      const auto bits = [&](int i) {
        return __float_as_uint(rows.at(row, min(column / 4 + i, rows.kPerRow - 1)));
      };
      const u32 both = __byte_perm(bits(index), bits(index + 1), kShift < 8 ? 0x5410 : 0x6521);
      return (both + (0x10001 << kShift % 8) / 2) >> kShift % 8;  // a carry between them is noise
    };
    const u32 low = __byte_perm(pair(0), pair(2), 0x6420);
    const u32 high = __byte_perm(pair(4), pair(6), 0x6420);
    const u32 own = upper ? high : low;
    const u32 across = ptx::exchange(upper ? low : high, 2);
    const u32 kept = __byte_perm(own, across, kept_pairs);
    const u32 beside = ptx::exchange(__byte_perm(own, across, kept_pairs ^ 0x2222), 1);
    if (column + lane % 4 * 8 < valid_columns) {
      *reinterpret_cast<uint2*>(destination + column + lane % 4 * 8) = {
          __byte_perm(kept, beside, first_word), __byte_perm(kept, beside, first_word ^ 0x2222)};
    }
  }
}

// Writes what is wanted of the finished rows before they are rounded. True if that is the output.
template <Element kElement, int kColumns>
TT_DEVICE bool store_unrounded(Accumulator<kColumns>& rows, const UnroundedRows& tensors,
                               const Sequence& sequence, int head, int first_row,
                               int first_column = 0) {
  const u32 lane = ptx::fresh_lane();
  const auto for_each_row = [&](const auto& tensor, auto store) {
    if (tensor.data == nullptr) return false;
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      const int row = first_row + fragment_row(i, lane);
      store(i, tensor.of(sequence.rows, row, head) + first_column,
            row < sequence.band.queries ? max(tensor.columns - first_column, 0) : 0);
    }
    __syncwarp();
    return true;
  };
  for_each_row(tensors.residual, [&](int i, u8* row, int columns) {
    store_residuals<kElement>(rows, i, row, columns, lane);
  });
  return for_each_row(tensors.out, [&](int i, float* row, int columns) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 8) {
      if (column < columns)
        *reinterpret_cast<float2*>(row + column + fragment_column(lane)) = {
            rows.at(i, column / 4), rows.at(i, column / 4 + 1)};
    }
  });
}

// Rows that see nothing come first. Their P is 0, but 0 * NaN is not.
template <int kColumns>
TT_DEVICE void zero_blind_rows(Accumulator<kColumns>& gradient, const Band& band, int row) {
  if (!ptx::any_lane(band.keys_of(row).empty())) return;
  const int lane = ptx::fresh_lane();
  gradient.for_each([&](float& value, int own, int) {
    if (band.keys_of(row + fragment_row(own, lane)).empty()) value = 0;
  });
}

}  // namespace truetile::kernels
