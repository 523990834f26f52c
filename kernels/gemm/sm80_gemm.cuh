// The exact block-scaled GEMM from Ampere on, after widen.cuh has prepared the activations. A CTA
// takes one tile:
//
//   tokens by features   warps along K   for
//   16 by 32             8               few tokens, which wait for one read of the weights
//   64 by 128            2               problems too small to fill the GPU with the next tile
//   128 by 256           1               the rest
//
// There are no roles. Each of the eight warps takes 32 features and all of the tile's tokens, so a
// weight is decoded only once, in registers, as mma's right operand. That matters most before
// sm_89, where no instruction converts E4M3. Warps with the same features divide K, a step each in
// a round, and are added up in a fixed order.
//
// A round's copies start during the round before, and a round has one __syncthreads, or none if no
// warps share activations. Half the warps start their copies a quarter of a round late, so a tensor
// core has work from one of its two warps while the other copies. Spreading the copies among the
// MMAs made ptxas spill.
//
// Two stages of activations take 64 KiB, and later carry the sums. One stage of FP8 weights takes
// 32 KiB. Their second stage is 32 registers, so the tile fits in 99 KiB. The sums take up to 128
// registers. With float32 scales each step is summed apart and then scaled, which takes as many
// again, so those formats have only the first two tiles.
#pragma once

#include "core/decode.cuh"
#include "core/smem_tile.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/groups.cuh"
#include "gemm/params.hpp"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "ptx/warp.cuh"

namespace truetile::kernels::sm80 {

// The widened activations of the portable GEMM, a step at a time, for the warps that share them.
//
// Of two terms, the second lies eight rows below the first, so that one lane holds both sums. Rows
// past the last token are not copied: they hold anything, and reach only their own sums. It loads
// every `kStride`th step.
template <int kTokens, int kStride>
class GemmActivations {
 public:
  using Tile = SmemTile<Element::bfloat16, kTokens, kStepDepth>;
  using Stages = Tile[kActivationStages];

  // `thread` counts among the 2 * kTokens that share the stages.
  TT_DEVICE GemmActivations(const GemmParams& params, Stages& stages, int first_token,
                            int term_rows, int first_step, int thread)
      : params_(params) {
    const int row_group = thread / 16;
    const int column = thread % 16 * 8;
    const int token = first_token + 8 * (params.two_terms ? row_group / 2 : row_group);
    const i64 row = token + (params.two_terms ? i64{row_group % 2} * term_rows : 0);
    source_ = params.activations + row * row_bytes() +
              bytes_of(Tile::kElement, first_step * kStepDepth + column);
    destination_ = stages[0].address() + Tile::offset(8 * row_group, column);
    rows_ = params.result.tokens - token;
    read_address_ = stages[0].slice_address(0, 0, ptx::lane());
  }

  // A thread copies one chunk of each row in a group of eight.
  TT_DEVICE void start_load(int stage, int step) {
    const u32 destination = destination_ + stage * Tile::kBytes;
    const int rows = step < params_.steps ? rows_ : 0;
    const u8* source = source_;
#pragma unroll
    for (int row = 0; row < 8; ++row, source += row_bytes()) {
      ptx::pin(source);
      if (row < rows)
        ptx::copy_chunk((destination ^ 16 * row) + row * Tile::kRowBytes, source, true);
    }
    source_ += kStride * kWidenedStepBytes;
  }

  // The left operand of mma for the 16 rows of `tile` and the 16 columns of `slice`.
  TT_DEVICE void read(u32 (&operand)[4], int stage, int tile, int slice) const {
    const typename Tile::Place place = {read_address_ + stage * Tile::kBytes};
    ptx::load_matrices(operand,
                       place.further(slice * kMmaDepth) + Tile::row_offset(tile * kWarpRows));
  }

 private:
  TT_DEVICE i64 row_bytes() const { return i64{params_.steps} * kWidenedStepBytes; }

  const GemmParams& params_;
  const u8* source_;  // of the next copy
  u32 destination_;
  int rows_;
  u32 read_address_;
};

// One warp's 32 features of the portable GEMM, a step at a time. The codes pass through a buffer of
// the warp's own. Scales go straight to registers, a byte at a time, since a row of them can start
// and end anywhere.
//
// Column c of the warp's mma tile j is feature 8 (c / 2) + 2 j + c % 2, so that each lane ends up
// with the sums of eight neighbouring features.

inline constexpr int kFeatureTiles = kWarpFeatures / 8;

// It loads every `kStride`th step.
template <Format kFormat, int kStride>
class GemmWeights {
  using Decode = Decoder<kFormat>;

  static constexpr int kRowBytes = step_bytes(kFormat);
  static constexpr int kOctets = 4;  // of a row, in one lane
  static constexpr int kScales = ceil_div(8 * kOctets, block_size(kFormat));  // likewise
  static constexpr int kStepBlocks = kStepDepth / block_size(kFormat);
  static constexpr int kCopies = kRowBytes / 16;  // by each lane in a step
  static constexpr bool kFloats = has_float_scales(kFormat);

 public:
  struct alignas(128) Buffer {
    u8 codes[kWarpFeatures * kRowBytes];
  };

  TT_DEVICE GemmWeights(const GemmParams& params, Buffer& buffer, int first_feature, int first_step)
      : params_(params) {
    const BlockMatrix& matrix = params.weights;
    const int lane = ptx::lane();
    const int features = params.result.features - first_feature;
    const u32 start = ptx::shared_address(&buffer);

    const int copy_row = lane / kCopies;
    const int chunk = first_step * kCopies + lane % kCopies;
    source_ = matrix.data + (first_feature + copy_row) * matrix.row_bytes + 16 * chunk;
    destination_ = start + offset(copy_row, lane % kCopies);
    copy_rows_ = features - copy_row;
    columns_ = params.columns - chunk * 16 * elements_per_byte(kFormat);

    const int read_row = lane / 8 * 8 + lane / 4 % 2;
    const int block = (4 * first_step + lane % 4) * kStepBlocks / 4;
    read_address_ = start + offset(read_row, lane % 4 * Decode::kWords);
    scale_source_ = matrix.scales + scale_offset(first_feature + read_row, block);
    scale_rows_ = features - read_row;
    blocks_ = params.scale_blocks - block;
  }

  // Codes outside the matrix arrive as zeros.
  TT_DEVICE void start_load() {
    constexpr int kRows = kWarpFeatures / kCopies;
    const int rows = columns_ > 0 ? copy_rows_ : 0;
    const u8* source = source_;
#pragma unroll
    for (int row = 0; row < kWarpFeatures; row += kRows) {
      ptx::pin(source);
      ptx::copy_chunk(destination_ + row * kRowBytes, source, row < rows);
      source += kRows * params_.weights.row_bytes;
    }
    source_ += kStride * kRowBytes;
    columns_ -= kStride * kStepDepth;
    start_scales();
  }

  // Moves the step that has landed into registers.
  TT_DEVICE void take(float gain) {
#pragma unroll
    for (int tile = 0; tile < kFeatureTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < Decode::kWords; ++i) {
        ptx::load_four_words(codes_[tile] + 4 * i, (read_address_ ^ 16 * i) + 2 * tile * kRowBytes);
      }
#pragma unroll
      for (int i = 0; i < kScales; ++i)
        scales_[tile][i] = Decode::scale(next_scales_[tile][i], gain);
    }
  }

  TT_DEVICE Octet octet(int tile, int index) const {
    return Decode::octet(codes_[tile] + index * Decode::kWords,
                         scales_[tile][index * kScales / kOctets]);
  }

 private:
  // Scales outside the matrix, such as the swizzled layout's padding, are not read.
  TT_DEVICE void start_scales() {
    using Scale = conditional_t<kFloats, u32, u8>;
    // NVFP4 has an even number of blocks, so a lane has both of its own or neither.
    const int rows = blocks_ > 0 ? scale_rows_ : 0;
    const u8* source = scale_source_;
#pragma unroll
    for (int tile = 0; tile < kFeatureTiles; ++tile, source += scale_offset(2, 0)) {
      ptx::pin(source);
#pragma unroll
      for (int i = 0; i < kScales; ++i)
        next_scales_[tile][i] = 2 * tile < rows ? reinterpret_cast<const Scale*>(source)[i] : 0;
    }
    scale_source_ += scale_offset(0, kStride * kStepBlocks);
    blocks_ -= kStride * kStepBlocks;
  }

  TT_DEVICE i64 scale_offset(int row, int block) const {
    const BlockMatrix& matrix = params_.weights;
    return kFloats ? 4 * matrix.float_layout.offset(row, block) : matrix.layout.offset(row, block);
  }

  // Eight lanes read every other chunk of two FP8 rows, so odd rows swap theirs.
  static TT_DEVICE u32 offset(int row, int chunk) {
    return row * kRowBytes + 16 * (chunk ^ row % Decode::kWords);
  }

  const GemmParams& params_;

  // Copies of the sources are pinned, so that no register is kept for each row's address.
  // The counts are of what lies from the lane's first row, or its next column or block, on.
  const u8* source_;
  u32 destination_;
  int copy_rows_;
  int columns_;
  u32 read_address_;
  const u8* scale_source_;
  int scale_rows_;
  int blocks_;

  u32 codes_[kFeatureTiles][kOctets * Decode::kWords];
  u32 scales_[kFeatureTiles][kScales] = {};
  u32 next_scales_[kFeatureTiles][kScales];
};

// From a warp's sums to the result of the portable GEMM, straight from registers.

// The sums of 16 rows. A lane has two of the rows, and eight neighbouring features.
using RowSums = float[kFeatureTiles][4];
inline constexpr int kRun = 2 * kFeatureTiles;

class GemmWriter {
 public:
  TT_DEVICE GemmWriter(const GemmParams& params, int first_feature, float gain)
      : params_(params),
        factor_(params.result, gain),
        feature_(first_feature + ptx::lane() % 4 * kRun) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) biases_[i] = bias_of(params.result, feature_ + i);
  }

  template <int kTiles>
  TT_DEVICE void write(const RowSums (&sums)[kTiles], int first_token) const {
    const bool two_terms = params_.two_terms;
    with_element(params_.result.element, [&]<Element kElement>() {
#pragma unroll
      for (int row_group = 0; row_group < 2 * kTiles; ++row_group) {
        if (two_terms && row_group % 2 == 1) continue;
        const int token =
            first_token + 8 * (two_terms ? row_group / 2 : row_group) + ptx::lane() / 4;
        Run<kElement> run;
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          const float* const sum = sums[row_group / 2][i / 2] + i % 2;
          const float total = row_group % 2 == 1 ? sum[2] : two_terms ? sum[0] + sum[2] : sum[0];
          run.values[i] =
              narrowed<kElement>(fmaf(total * factor_.first, factor_.second, biases_[i]));
        }
        if (token < params_.result.tokens) store(run, token);
      }
    });
  }

 private:
  template <Element kElement>
  struct alignas(16) Run {
    Stored<kElement> values[kRun];
  };

  template <Element kElement>
  TT_DEVICE void store(const Run<kElement>& run, int token) const {
    Stored<kElement>* const destination = row_of<kElement>(params_.result, token) + feature_;
    const int count = params_.result.features - feature_;
    if (count >= kRun && reinterpret_cast<u64>(destination) % 16 == 0) {
      struct Vectors {
        uint4 parts[sizeof(run) / 16];
      };
      *reinterpret_cast<Vectors*>(destination) = __builtin_bit_cast(Vectors, run);
      return;
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < count) destination[i] = run.values[i];
    }
  }

  const GemmParams& params_;
  Factor factor_;
  int feature_;
  float biases_[kRun];
};

// The rest() of the float32 scales of a lane's sums in one step. Rows past the last get the last
// one's.
template <int kTiles, bool kGrouped>
class StepScales {
 public:
  TT_DEVICE StepScales(const GemmParams& params, int first_token, int first_feature, int step) {
    const GemmResult& result = params.result;
    const auto scale = [&](const BlockMatrix& matrix, int row) {
      return matrix.scales == nullptr ? 1 : FloatScale{*matrix.float_scale(row, step)}.rest();
    };
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int feature = first_feature + ptx::lane() % 4 * kRun + i;
      features_[i] = scale(params.weights, min(feature, result.features - 1));
    }
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int token = min(first_token + fragment_row(i), result.tokens - 1);
      tokens_[i] = scale(params.source, kGrouped ? params.groups.source_of(token) : token);
    }
  }

  TT_DEVICE void promote(RowSums (&sums)[kTiles], const RowSums (&step)[kTiles]) const {
#pragma unroll
    for (int row_group = 0; row_group < 2 * kTiles; ++row_group) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const int place = row_group % 2 * 2 + i % 2;
        float& sum = sums[row_group / 2][i / 2][place];
        sum = fmaf(step[row_group / 2][i / 2][place] * tokens_[row_group], features_[i], sum);
      }
    }
  }

 private:
  float features_[kRun];
  float tokens_[2 * kTiles];
};

template <GemmConfig kConfig>
class Gemm {
 public:
  static TT_DEVICE void run(const GemmParams& params) {
    if constexpr (!kConfig.grouped) return work(params, corner_of(params), params.result.tokens);
    ptx::wait_for_previous_grid();
    GroupTile tile;
    if (!find_tile(params.result, params.groups, kConfig.features(), tile)) return;
    GemmParams own = params;
    own.weights = weights_of(params.weights, params.groups, tile.expert);
    own.weights.data += i64{tile.expert} * params.result.features * params.weights.row_bytes;
    own.result = result_of(params.result, params.groups, tile.expert, tile.tokens.end);
    work(own, {tile.tokens.begin, tile.feature_tile * kConfig.features()}, params.result.tokens);
  }

 private:
  struct Corner {
    int token;
    int feature;
  };

  static TT_DEVICE void work(const GemmParams& params, Corner corner, int term_rows) {
    Shared& shared = shared_memory<Shared>();
    const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
    const int warp_k = kWarpsK == 1 ? 0 : warp / kFeatureWarps;
    const int feature = corner.feature + warp % kFeatureWarps * kWarpFeatures;
    Weights weights(params, shared.weights[warp], feature, warp_k);
    Activations activations(params, shared.activations[warp_k], corner.token, term_rows, warp_k,
                            threadIdx.x % kSharingThreads);
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();

    const GivenFactors factors(params.result);
    start_loads(weights, activations, 0, warp_k);
    const float gain = factors.gain<kConfig.format>();
    Sums sums = {};
    int stage = 0;
    const auto add = [&](int first, int end) {
#pragma unroll 1
      for (int step = first + warp_k; step - warp_k < end; step += kWarpsK, stage ^= 1) {
        ptx::wait_for_copies();
        __syncwarp();
        weights.take(gain);
        // The activations are then whole, and nobody still reads what the next copies replace.
        kFeatureWarps == 1 ? __syncwarp() : __syncthreads();
        if (kWarpsK > 1 && step >= params.steps) continue;
        const bool late = warp >= kGemmWarps / 2;
        if constexpr (has_float_scales(kConfig.format)) {
          const StepScales<kTokenTiles, kConfig.grouped> scales(params, corner.token, feature,
                                                                step);
          Sums step_sums = {};
          multiply(weights, activations, stage, step, late, step_sums);
          scales.promote(sums, step_sums);
        } else {
          multiply(weights, activations, stage, step, late, sums);
        }
      }
    };
    sum_in_parts(sums, params.steps, params.part_steps * kWarpsK, add);
    ptx::wait_for_copies();

    if constexpr (kWarpsK > 1) reduce_warps_k(shared, warp_k, sums);
    if (warp_k == 0) GemmWriter(params, feature, gain).write(sums, corner.token);
  }

  static constexpr int kFeatureWarps = kConfig.feature_warps();
  static constexpr int kWarpsK = kConfig.depth_warps();
  static constexpr int kSharingThreads = kFeatureWarps * kWarpThreads;
  static constexpr int kTokenTiles = kConfig.tokens / kWarpRows;
  static constexpr u32 kGroup = 8;  // the tiles of tokens that are walked together, to share L2

  using Weights = GemmWeights<kConfig.format, kWarpsK>;
  using Activations = GemmActivations<kConfig.tokens, kWarpsK>;
  using Sums = RowSums[kTokenTiles];

  struct Shared {
    union {
      Activations::Stages activations[kWarpsK];
      float4 sums[max(kWarpsK - 1, 1)][kWarpsK == 1 ? 1 : kTokenTiles * kFeatureTiles]
                 [kSharingThreads];
    };
    Weights::Buffer weights[kGemmWarps];
  };
  static_assert(sizeof(Shared) == kConfig.shared_bytes() && sizeof(Shared) <= kPortableSharedBytes);

  static TT_DEVICE Corner corner_of(const GemmParams& params) {
    const u32 first = blockIdx.x / (kGroup * params.feature_tiles) * kGroup;
    const u32 place = blockIdx.x - first * params.feature_tiles;
    const u32 height = min(kGroup, params.token_tiles - first);
    const int tokens = params.two_terms ? kConfig.tokens / 2 : kConfig.tokens;
    return {static_cast<int>(first + place % height) * tokens,
            static_cast<int>(place / height) * kConfig.features()};
  }

  // The weights come first, as from further away.
  static TT_DEVICE void start_loads(Weights& weights, Activations& activations, int stage,
                                    int step) {
    weights.start_load();
    activations.start_load(stage, step);
  }

  // A warp that starts its copies multiplies nothing meanwhile, so of the two warps that share a
  // tensor core, one is `late` to do so.
  static TT_DEVICE void multiply(Weights& weights, Activations& activations, int stage, int step,
                                 bool late, Sums& sums) {
    Octet right[kFeatureTiles];
#pragma unroll
    for (int slice = 0; slice < kStepDepth / kMmaDepth; ++slice) {
      if (slice == (late ? kConfig.late_slice : 0)) {
        start_loads(weights, activations, stage ^ 1, step + kWarpsK);
      }
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        u32 left[4];
        activations.read(left, stage, tile, slice);
#pragma unroll
        for (int i = 0; i < kFeatureTiles; ++i) {
          if (tile == 0 && slice % 2 == 0) right[i] = weights.octet(i, slice / 2);
          const u32* const pairs = right[i].pairs + slice % 2 * 2;
          ptx::mma(sums[tile][i], left, pairs[0], pairs[1]);
        }
      }
    }
  }

  // Leaves the totals with the warps whose warp_k is 0.
  static TT_DEVICE void reduce_warps_k(Shared& shared, int warp_k, Sums& sums) {
    const auto for_each_part = [&](int source, auto visit) {
#pragma unroll
      for (int i = 0; i < kTokenTiles * kFeatureTiles; ++i) {
        visit(shared.sums[source - 1][i][threadIdx.x % kSharingThreads],
              sums[i / kFeatureTiles][i % kFeatureTiles]);
      }
    };
    __syncthreads();
    if (warp_k > 0) {
      for_each_part(warp_k,
                    [](float4& part, float* sum) { part = {sum[0], sum[1], sum[2], sum[3]}; });
    }
    __syncthreads();
    if (warp_k > 0) return;
#pragma unroll
    for (int source = 1; source < kWarpsK; ++source) {
      for_each_part(source, [](float4 part, float* sum) {
        sum[0] += part.x;
        sum[1] += part.y;
        sum[2] += part.z;
        sum[3] += part.w;
      });
    }
  }
};

}  // namespace truetile::kernels::sm80
