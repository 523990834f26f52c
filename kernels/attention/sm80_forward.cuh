// Attention forward from Ampere on, O = softmax(Q K^T) V, with one CTA for each work tile. The
// bottleneck and the schedule are those of sm80_mainloop.cuh.
//
// Each portable kernel is compiled for seven architectures, so there are few of them: one set of
// tiles fits in 99 KiB, and softcap and ALiBi are chosen at run time. Two CTAs share an SM where
// its shared memory allows.
#pragma once

#include "attention/epilogue.cuh"
#include "attention/sm80_mainloop.cuh"
#include "core/fragment.cuh"
#include "core/tile_scheduler.cuh"

namespace truetile::kernels::sm80 {

template <ForwardConfig kConfig>
class AttentionForward {
 public:
  static TT_DEVICE void run(const ForwardParams& params) {
    Shared& shared = shared_memory<Shared>();
    Tile& tile = shared.description;
    if (!tile.find(params.schedule, Anchor::last_row, kShape)) return;
    const Sequence& sequence = tile.sequence;
    if constexpr (kConfig.masked) {
      if (params.masking.is_needless()) return;
      if (threadIdx.x == 0) {
        tile.visited.find(params.masking.key_blocks, sequence.index, tile.head, tile.row,
                          tile.columns);
        tile.blocks = tile.visited.steps;
      }
      __syncthreads();
    }
    typename Mainloop::Sums sums(params.scores.to_log2);

    if (tile.blocks > 0) {
      Copy::start(shared.q, HeadRows::of(params.q, sequence.rows, tile.head), tile.row,
                  sequence.band.queries);
      const auto copy_of = [&](const StridedRows& tensor, HeadRows& rows) {
        rows = HeadRows::of(tensor, sequence.columns, tile.head / params.heads_per_kv_head);
        return [&](auto& buffer, int key) { Copy::start(buffer, rows, key, tile.columns.end); };
      };
      const auto modify = [&](auto& scores, int row, int key) {
        PackedScoreModifier modifier(params.scores, 1);
        for (int i = 0; i < kThreadRows; ++i)
          modifier.place_row(i, sequence.band.position(row + fragment_row(i)), sequence.index,
                             tile.head);
        modifier.apply(scores, key);
      };
      constexpr FastDivmod kOneHead(1);
      Mainloop::attend(
          shared,
          {sequence.band, kOneHead, tile.row, tile.top_column, tile.blocks,
           params.schedule.part_steps},
          params.scores.biased, sums, copy_of(params.k, tile.keys), copy_of(params.v, tile.values),
          modify,
          [&](int row) { return Dropout<false>(params.dropout, sequence.index, tile.head, row); },
          steps_of(params, tile));
    }
    const int warp_row = tile.row + Mainloop::first_row_of_warp();
#pragma unroll
    for (int strip = 0; strip < kShape.strips; ++strip)
      write(params, tile, warp_row + strip * kWarpRows, sums.softmax[strip].finish(),
            sums.output[strip]);
  }

 private:
  using Mainloop = ForwardMainloop<kConfig>;
  using Copy = typename Mainloop::Copy;
  static constexpr Shape kShape = kConfig.shape;
  static constexpr int kKeys = kShape.block_columns;

  // Every thread writes the same to `keys` and `values`.
  struct Tile : DenseTile {
    HeadRows keys;
    HeadRows values;
    conditional_t<kConfig.masked, MaskBlocks<kKeys>, u8> visited;
  };
  using Shared = typename Mainloop::template Shared<Tile>;
  static_assert(sizeof(Shared) == kConfig.shared_bytes() && sizeof(Shared) <= kPortableSharedBytes);

  static TT_DEVICE auto steps_of(const ForwardParams& params, const Tile& tile) {
    if constexpr (kConfig.masked) {
      const auto scores_of = [&](int row) {
        return MaskedScores<false>(params.masking, tile.sequence.band, tile.sequence.index,
                                   tile.head, row);
      };
      return MaskSteps<kKeys, decltype(scores_of)>{MaskWalk(tile.visited), scores_of};
    } else {
      return BandSteps<kKeys>{};
    }
  }

  static TT_DEVICE void write(const ForwardParams& params, const DenseTile& tile, int row,
                              RowTotals totals, Accumulator<Mainloop::kOwnColumns>& output) {
    const Sequence& sequence = tile.sequence;
    const int valid_rows = sequence.band.queries - row;
    if (row < 0 || valid_rows <= 0) return;
    if (kConfig.masked && params.masking.has_bias())
      restore_levels(totals, params.masking, sequence.index, tile.head, row);
    finish_sequence_rows(totals, sequence, tile.head, row, params.sinks, params.lse);
    if constexpr (kConfig.dropout) totals.amplify(params.dropout.gain);
    const int column = Mainloop::first_column_of_warp();
    Operand<Mainloop::kOwnColumns> rounded;
    output.scale_rows(totals.normalizer);
    if (store_unrounded<kConfig.element>(output, params.unrounded, sequence, tile.head, row,
                                         column))
      return;
    output.template round_into<kConfig.element>(rounded);
    store_rows(rounded, params.out.of(sequence.rows, row, tile.head), params.out, valid_rows,
               column);
  }
};

}  // namespace truetile::kernels::sm80
