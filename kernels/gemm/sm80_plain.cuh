// The grouped GEMM of two 16-bit operands from Ampere on, in the three forms of sm90_plain.cuh. A
// CTA takes one tile of 128 by 128, and each of its eight warps 32 tokens by 64 features. Both
// operands pass through three stages, in squares of 64 that ldmatrix can read either way round.
#pragma once

#include "core/sm80_tile.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/groups.cuh"
#include "ptx/grid.cuh"

namespace truetile::kernels::sm80 {

template <Element kElement, Transposed kTransposed>
class PlainGemm {
 public:
  static TT_DEVICE void run(const PlainParams& params) {
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    GroupTile tile;
    if (!find_tile(params.result, params.groups, kPlainSide, tile)) return;
    if (!kSumsRows) tile.depth = {0, params.depth};
    auto& stages = shared_memory<Stage[kPlainStages]>();
    const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
    const int row = warp / 2 * kStrips * kWarpRows;
    const auto start_step = [&](int step) {
      const int first = tile.depth.begin + step * kPlainDepth;
      if (first < tile.depth.end) start_loads(params, tile, first, stages[step % kPlainStages]);
      ptx::commit_copies();
    };

#pragma unroll 1
    for (int step = 0; step < kPlainStages - 1; ++step) start_step(step);
    Sums sums = {};
    const int steps = ceil_div(tile.depth.size(), kPlainDepth);
    sum_in_parts(sums, steps, params.part_steps, [&](int first, int end) {
#pragma unroll 1
      for (int step = first; step < end; ++step) {
        ptx::wait_for_copy_groups<kPlainStages - 2>();
        __syncthreads();
        start_step(step + kPlainStages - 1);
        const Stage& stage = stages[step % kPlainStages];
        if (row < tile.tokens.size())
          add_step(sums, stage.tokens[row / kSide], row % kSide, stage.weights[warp % 2]);
      }
    });
    write(result_of(params.result, params.groups, tile.expert, tile.tokens.end), sums,
          tile.tokens.begin + row, tile.feature_tile * kPlainSide + warp % 2 * kSide);
  }

 private:
  static constexpr bool kSumsRows = kTransposed == Transposed::both;
  static constexpr int kSide = kPlainDepth;
  static constexpr int kStrips = 2;

  using Square = SmemTile<kElement, kSide, kSide>;
  using Sums = Accumulator<kSide>[kStrips];
  using Copy = TileCopy<kGemmWarps * kWarpThreads>;

  struct Stage {
    Square tokens[kPlainSide / kSide];
    Square weights[kPlainSide / kSide];
  };
  static_assert(kPlainStages * sizeof(Stage) == kPlainSharedBytes);

  // Of the square that starts at these `rows` and `columns`, as far as they go.
  static TT_DEVICE void start_square(Square& square, const Strided<const u16>& tensor, int batch,
                                     Range rows, Range columns, const int* sources = nullptr) {
    Copy::start(square, columns.size(), [&](int row) {
      const bool exists = row < rows.size();
      row += rows.begin;
      if (exists && sources != nullptr) row = sources[row];
      return SourceRow{tensor.at(batch, row, 0) + columns.begin, exists};
    });
  }

  static TT_DEVICE void start_loads(const PlainParams& params, const GroupTile& tile, int first,
                                    Stage& stage) {
    const Range depth = {first, tile.depth.end};
    const int start = tile.expert * params.groups.matrix_rows;
#pragma unroll
    for (int i = 0; i < kPlainSide / kSide; ++i) {
      const Range tokens = {tile.tokens.begin - start + i * kSide, tile.tokens.end - start};
      const Range features = {tile.feature_tile * kPlainSide + i * kSide, params.result.features};
      kSumsRows
          ? start_square(stage.tokens[i], params.tokens, 0, depth, tokens)
          : start_square(stage.tokens[i], params.tokens, 0, tokens, depth, params.groups.sources);
      kTransposed == Transposed::neither
          ? start_square(stage.weights[i], params.weights, tile.expert, features, depth)
          : start_square(stage.weights[i], params.weights, kSumsRows ? 0 : tile.expert, depth,
                         features);
    }
  }

  static TT_DEVICE void add_step(Sums& sums, const Square& tokens, int row, const Square& weights) {
    if constexpr (kTransposed == Transposed::neither) {
      multiply_transposed(sums, tokens, row, weights);
    } else if constexpr (kSumsRows) {
      multiply(sums, columns_of_tile(tokens, row), weights);
    } else {
      multiply(sums, rows_of_tile(tokens, row), weights);
    }
  }

  static TT_DEVICE void write(const GemmResult& result, Sums& sums, int first_token,
                              int first_feature) {
    with_element(result.element, [&]<Element kResult>() {
#pragma unroll
      for (int index = 0; index < sums[0].kPerRow; ++index) {
        const int feature = first_feature + fragment_column() + sums[0].column_offset(index);
        const float bias = bias_of(result, feature);
#pragma unroll
        for (int row = 0; row < kStrips * kThreadRows; ++row) {
          const int token = first_token + fragment_row(row);
          if (token < result.tokens && feature < result.features) {
            row_of<kResult>(result, token)[feature] =
                narrowed<kResult>(sums[row / kThreadRows].at(row % kThreadRows, index) + bias);
          }
        }
      }
    });
  }
};

}  // namespace truetile::kernels::sm80
