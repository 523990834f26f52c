// The portable forward mainloop, which the dense and the paged kernel share. A CTA walks down the
// key blocks of one work tile, and every warp both copies and computes. The blocks of K and V
// arrive in turn, each as a group of cp.async copies. One __syncthreads for each says both that it
// has landed and that the buffer before it is free.
//
// The bottleneck is reading operands from shared memory, so a warp keeps two strips of 16 rows
// where the registers allow. At dim 128 that is 16% faster than one strip on an H100.
//
// For each strip, registers hold O (value_dim / 2) and S (block_columns / 2). That leaves about 30,
// and ptxas spills on small changes, so Q and whatever is needed only once a block live in shared
// memory.
#pragma once

#include "attention/dropout.cuh"
#include "attention/general_mask.cuh"
#include "attention/scores.cuh"
#include "attention/sm80_params.hpp"
#include "attention/softmax.cuh"
#include "core/sm80_tile.cuh"

namespace truetile::kernels::sm80 {

// A tile, as it is described in shared memory. Each query has `group` rows.
struct ForwardTile {
  const Band& band;
  const FastDivmod& group;
  const int& row;
  const int& top_key;
  const int& steps;
  const u32& part_steps;
};

// The blocks of a tile that has only a band, from its last down.
template <int kKeys>
struct BandSteps {
  TT_DEVICE int key(const ForwardTile& tile, int step, bool /*ahead*/) const {
    return tile.top_key - step * kKeys;
  }
  TT_DEVICE bool partial() const { return false; }
  TT_DEVICE void apply(Accumulator<kKeys>& /*scores*/, int /*row*/) const {}
  TT_DEVICE void advance() {}
};

// Those that a mask leaves. `scores_of(row)` gives the MaskedScores of a strip.
template <int kKeys, class ScoresOf>
struct MaskSteps : MaskWalk<kKeys> {
  ScoresOf scores_of;

  TT_DEVICE int key(const ForwardTile& /*tile*/, int /*step*/, bool ahead) const {
    return ahead ? this->next_column() : this->block().column;
  }
  TT_DEVICE bool partial() const { return this->block().partial(); }
  TT_DEVICE void apply(Accumulator<kKeys>& scores, int row) const {
    scores_of(row).apply(scores, this->block());
  }
};

template <ForwardConfig kConfig, bool kFp8 = false>
class ForwardMainloop {
 public:
  static constexpr Shape kShape = kConfig.shape;
  static constexpr int kStrips = kShape.strips;
  static constexpr int kKeys = kShape.block_columns;
  static constexpr int kOwnColumns = kShape.value_dim / kShape.parts;
  using Copy = TileCopy<kShape.threads(), kFp8>;

  template <class Description>
  struct Shared {
    SmemTile<kConfig.element, kShape.rows(), kShape.head_dim> q;
    SmemTile<kConfig.element, kKeys, kShape.head_dim> k[kShape.stages];
    SmemTile<kConfig.element, kKeys, kShape.value_dim> v[kShape.stages];
    VisibleBlocks visible[kShape.warps];
    Description description;
  };

  struct Sums {
    OnlineSoftmax<kConfig.element> softmax[2];
    Accumulator<kOwnColumns> output[kStrips] = {};

    explicit TT_DEVICE Sums(float to_log2)
        : softmax{OnlineSoftmax<kConfig.element>(to_log2),
                  OnlineSoftmax<kConfig.element>(to_log2)} {}
  };

  // The copies of Q have been started. `copy_keys(tile, key)` and `copy_values` start a block's.
  // `modify(scores, row, key)` and `dropout_of(row)` are the policies of the strip at that row.
  template <class Steps = BandSteps<kKeys>>
  static TT_DEVICE void attend(auto& tiles, const ForwardTile& tile, bool modifies_scores,
                               Sums& sums, auto copy_keys, auto copy_values, auto modify,
                               auto dropout_of, Steps steps = {}) {
    constexpr int kStages = kShape.stages;
    static_assert(kStages == 1 || !kConfig.masked, "a MaskWalk knows only one block ahead");
    const auto tokens = [&] {
      return tokens_of(tile.group, tile.row + first_row_of_warp(), kShape.warp_rows());
    };
    VisibleBlocks& visible_blocks = tiles.visible[warp()];
    visible_blocks.look(tile.band, tokens(), modifies_scores);
    if constexpr (kConfig.masked) visible_blocks.see_all();
    const auto start_copies = [&](auto& buffers, auto copy, int step, bool ahead = false) {
      if (step < tile.steps) copy(buffers[step % kStages], steps.key(tile, step, ahead));
      ptx::commit_copies();
    };
    const auto finish_copies = [&](auto& buffer) {
      ptx::wait_for_copy_groups<2 * kStages - 2>();
      Copy::finish(buffer);
      __syncthreads();
    };

    SoftmaxCarry<kConfig.element> carries[kStrips];
    Carry<kOwnColumns / 2> output_carries[kStrips];
#pragma unroll 1
    for (int step = 0; step < kStages; ++step) {
      start_copies(tiles.k, copy_keys, step);
      if (step + 1 < kStages) start_copies(tiles.v, copy_values, step);
    }
#pragma unroll 1
    for (u32 step = 0; step < tile.steps; ++step, steps.advance()) {
      const int key = steps.key(tile, step, false);
      const bool sees = visible_blocks.sees(key, kKeys);
      Accumulator<kKeys> scores[kStrips] = {};
      finish_copies(tiles.k[step % kStages]);
      start_copies(tiles.v, copy_values, step + kStages - 1);
      if (sees) multiply_transposed(scores, tiles.q, first_row_of_warp(), tiles.k[step % kStages]);
      finish_copies(tiles.v[step % kStages]);
      start_copies(tiles.k, copy_keys, step + kStages, true);
      if (!sees) continue;

      if (visible_blocks.at_edge(key, kKeys) || steps.partial()) [[unlikely]] {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          const int row = tile.row + first_row_of_warp() + strip * kWarpRows;
          if (modifies_scores) modify(scores[strip], row, key);
          steps.apply(scores[strip], row);
          BandMask(tile.band, tokens(), row, tile.group.value)
              .apply(scores[strip], key, -ptx::infinity());
        }
      }
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        sums.softmax[strip].absorb(scores[strip], carries[strip], sums.output[strip]);
        if constexpr (kConfig.dropout)
          dropout_of(tile.row + first_row_of_warp() + strip * kWarpRows)
              .template draw<kKeys>(key)
              .keep(scores[strip]);
      }
      multiply(sums.output, rounded<kConfig.element>(scores), tiles.v[step % kStages],
               first_column_of_warp());

      // The warp may have let the tile's first blocks go by, and may not see its last.
      const u32 done = 1 + ::min(step, static_cast<u32>(visible_blocks.seen.end - 1 - key) / kKeys);
      const u32 part = part_blocks<kKeys>(tile.part_steps);
      if (done < part) [[likely]]
        continue;
      const bool last = key <= visible_blocks.seen.begin || step + 1 == tile.steps;
      if (last ? done == part : (done & (part - 1)) != 0) continue;
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        output_carries[strip].take(
            sums.output[strip].values, done == part, last,
            sums.softmax[strip].end_part(carries[strip], done == part, last));
      }
    }
  }

  static TT_DEVICE int warp() { return ptx::uniform(threadIdx.x / kWarpThreads); }
  static TT_DEVICE int first_row_of_warp() { return kShape.first_row(warp()); }
  static TT_DEVICE int first_column_of_warp() {
    return kShape.first_column(warp(), kShape.value_dim);
  }
};

}  // namespace truetile::kernels::sm80
