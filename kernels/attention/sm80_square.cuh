// A square of 64 queries by 64 keys that a CTA recomputes on its own, from Ampere on.
//
// The bottleneck is the latency of the copies, which only other CTAs of the SM hide. Rows arrive 64
// columns at a time, so one kernel serves all dims.
#pragma once

#include "attention/general_mask.cuh"
#include "attention/scores.cuh"
#include "attention/sm80_params.hpp"
#include "core/sm80_tile.cuh"

namespace truetile::kernels::sm80 {

template <Element kElement>
struct ScoreSquare {
  static constexpr int kSide = kBiasSide;

  struct Shared {
    SmemTile<kElement, kSide, kSide> rows;
    SmemTile<kElement, kSide, kSide> columns;
  };
  static_assert(sizeof(Shared) == kBiasSharedBytes);

  int batch;
  int head;
  int query;
  MaskBlock block;

  static TT_DEVICE int first_row_of_warp() { return threadIdx.x / kWarpThreads * kWarpRows; }
  TT_DEVICE int warp_row() const { return query + first_row_of_warp(); }

  // Turns to the keys from `key` on. False if all of them are hidden.
  TT_DEVICE bool find(const auto& params, int key) {
    return find_square(params, kSide, batch, head, query, key, block);
  }

  // Of Q and K, or of dO and V.
  TT_DEVICE Accumulator<kSide> product(const auto& params, const StridedRows& left,
                                       const StridedRows& right) const {
    using Copy = TileCopy<kBiasThreads>;
    Shared& shared = shared_memory<Shared>();
    Accumulator<kSide> result[1] = {};
    for (int first = 0; first < left.columns; first += kSide) {
      const auto part = [&](const StridedRows& tensor, int own_head) {
        return HeadRows{tensor.at(batch, 0, own_head) + first, tensor.row_stride,
                        tensor.columns - first};
      };
      __syncthreads();
      Copy::start(shared.rows, part(left, head), query, params.band.queries);
      Copy::start(shared.columns, part(right, head / params.heads_per_kv_head), block.column,
                  params.band.keys);
      ptx::wait_for_copies();
      __syncthreads();
      multiply_transposed(result, shared.rows, first_row_of_warp(), shared.columns);
    }
    return result[0];
  }

  // Returns which of them are visible.
  TT_DEVICE Visible<kSide> to_logits(const auto& params, Accumulator<kSide>& scores) const {
    const Band& band = params.band;
    const int row = warp_row();
    ScoreModifier modifier(params.scores, band.position(row));
    modifier.read_slope(batch, head);
    if (params.scores.softcap) modifier.cap(scores);
    modifier.bias(scores, block.column);
    const MaskedScores<false> masked(params.masking, band, batch, head, row);
    masked.add_biases(scores, block.column);
    auto visible =
        BandMask<true>(band, {row, row + kWarpRows}, row).visible_in<kSide>(block.column);
    masked.restrict(visible, block);
    return visible;
  }
};

}  // namespace truetile::kernels::sm80
