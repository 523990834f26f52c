// The exact block-scaled product for up to 16 tokens, where the job is one read of the weights. It
// is a single launch with no scratch.
//
// Roles     none. The features are shared evenly among the blocks, eight at a time. A block takes up
//           to 64 in a pass, and its warps take turns along K: in a round, each has 64 bytes of every
//           row. A warp widens its own activations once a round, as mma's left operand.
// Barriers  two a pass, round the sum over the warps.
// Budget    128 registers: 32 of sums, 32 of codes, up to 32 of activations. Loads wait only for the
//           L2 cache, which is asked for each round some rounds ahead.
#pragma once

#include "common/decode.cuh"
#include "common/fragment.cuh"
#include "common/gemm_result.cuh"
#include "ptx/mma.cuh"
#include "ptx/tma.cuh"
#include "sm90/block.cuh"
#include "sm90/gemm/config.hpp"

namespace truetile::kernels::sm90 {

template <GemmConfig kConfig>
class SkinnyGemm {
 public:
  static TT_DEVICE void run(const SkinnyParams& params) {
    const int warp = ptx::uniform(threadIdx.x / kWarpThreads);
    const int rounds = ceil_div(params.columns, kRoundColumns);
    const Share share(params.result.features);

    // Asking the cache is harmless while the kernel before may still write.
    Prefetcher prefetcher(params, share, rounds);
    ptx::let_next_grid_launch();
    for (int round = 0; round < params.rounds_ahead; ++round) prefetcher.next(warp);
    ptx::wait_for_previous_grid();
    const float factor = factor_of(params.result) * Decode::kShortfall;

    for (int pass = 0; pass < share.passes; ++pass) {
      const Features features = share.of_pass(pass);
      float sums[kSkinnyTiles][4] = {};
      Weights weights(params.weights, features);
      for (int round = 0; round < rounds; ++round) {
        const int column = round * kRoundColumns + warp * kWarpColumns;
        if (params.rounds_ahead > 0) prefetcher.next(warp);
        if (column >= params.columns) continue;
        // Lanes past the end read the last columns again, and their activations count as zero.
        const int wanted = column + ptx::fresh_lane() % 4 * kLaneColumns;
        const int present = smaller(wanted, params.columns - kLaneColumns);
        Activations activations = {};
        weights.load(present);
        if (params.result.tokens > 8) {
          widen_activations<2>(params, present, activations);
        } else {
          widen_activations<1>(params, present, activations);
        }
        if (column + kWarpColumns > params.columns) keep_if(wanted == present, activations);
        weights.multiply(activations, sums);
      }
      if (pass > 0) __syncthreads();
      add_warps_and_write(params, features, warp, factor, sums);
    }
  }

 private:
  static constexpr Format kFormat = kConfig.format;
  static constexpr int kWarps = kConfig.threads() / kWarpThreads;
  static constexpr int kLaneColumns = 16 * elements_per_byte(kFormat);
  static constexpr int kWarpColumns = 4 * kLaneColumns;
  static constexpr int kRoundColumns = kWarps * kWarpColumns;
  static constexpr int kOctets = kLaneColumns / 8;
  static constexpr int kLaneScales = ceil_div(kLaneColumns, block_size(kFormat));

  using Decode = Decoder<kFormat>;
  using Activations = Octet[kThreadRows][kOctets];

  struct Features {
    int first;
    int count;
  };

  // This block's features, in passes of nearly equal size.
  struct Share {
    int features;
    int first_tile;
    int tiles;
    int passes;

    explicit TT_DEVICE Share(int features) : features(features) {
      const u32 all_tiles = ceil_div(features, 8);
      const u32 longer_shares = all_tiles % gridDim.x;
      first_tile = blockIdx.x * (all_tiles / gridDim.x) + min(blockIdx.x, longer_shares);
      tiles = all_tiles / gridDim.x + (blockIdx.x < longer_shares);
      passes = ceil_div(tiles, kSkinnyTiles);
      pass_tiles = ceil_div(tiles, passes);
    }

    TT_DEVICE Features of_pass(int pass) const {
      const int first = (first_tile + pass * pass_tiles) * 8;
      const int end = smaller((first_tile + tiles) * 8, features);
      return {first, smaller(pass_tiles * 8, end - first)};
    }

    int pass_tiles;
  };

  class Prefetcher {
   public:
    TT_DEVICE Prefetcher(const SkinnyParams& params, const Share& share, int rounds)
        : params_(params), share_(share), rounds_(rounds) {}

    // Asks for the next round's codes, and with a pass's first round for all its scales.
    TT_DEVICE void next(int warp) {
      constexpr int kRoundBytes = kRoundColumns / elements_per_byte(kFormat);
      constexpr int kRowThreads = kConfig.threads() / (8 * kSkinnyTiles);
      const BlockMatrix& weights = params_.weights;
      const Features features = share_.of_pass(pass_);
      const int first_byte = round_ * kRoundBytes;
      const int bytes = smaller(kRoundBytes, params_.columns / elements_per_byte(kFormat) - first_byte);
      const int row = threadIdx.x / kRowThreads;
      if (kConfig.knob & 4) {
        const int byte = threadIdx.x % kRowThreads * 128;
        if (row < features.count && byte < bytes) ptx::prefetch_line(weights.data + (features.first + row) * weights.row_bytes + first_byte + byte);
      } else if (ptx::elect_one()) {
#pragma unroll 1
        for (int row = warp; row < features.count; row += kWarps) {
          ptx::prefetch_bytes(weights.data + (features.first + row) * weights.row_bytes + first_byte, bytes);
        }
      }
      if (round_ == 0 && row < features.count) {
        const u8* const scales = weights.scales + weights.layout.row_offset(features.first + row);
        const int step = weights.layout.swizzled ? kSwizzleBlocks : 32;  // to the next sector
#pragma unroll 1
        for (int block = threadIdx.x % kRowThreads * step;
             block < ceil_div(params_.columns, block_size(kFormat)); block += kRowThreads * step) {
          ptx::prefetch_line(scales + weights.layout.offset(0, block));
        }
      }
      __syncwarp();
      if (++round_ == rounds_) {
        round_ = 0;
        ++pass_;
      }
    }

   private:
    const SkinnyParams& params_;
    const Share& share_;
    int rounds_;
    int pass_ = 0;
    int round_ = 0;
  };

  // Tokens past the last repeat it.
  static TT_DEVICE i64 token_of(const SkinnyParams& params, int row) {
    return smaller(fragment_row(row, ptx::fresh_lane()), params.result.tokens - 1);
  }

  template <Format kSource, int kRows>
  static TT_DEVICE void widen_codes(const SkinnyParams& params, u32 column, Activations& activations) {
    constexpr int kLoads = kOctets / 2;
    const BlockMatrix& source = params.activations;
    Codes<kSource, 2> codes[kRows][kLoads];
    u32 scales[kRows][kLoads];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const i64 token = token_of(params, row);
      const u8* const first = source.data + token * source.row_bytes + column / elements_per_byte(kSource);
      const u8* const scale = source.scales + source.layout.offset(token, column / block_size(kSource));
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        codes[row][i] = Codes<kSource, 2>::at(first, 16 * i);
        scales[row][i] = scale[16 * i / block_size(kSource)];
      }
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        activations[row][i] = codes[row][i / 2].decode(
            i % 2, Decoder<kSource>::scale(scales[row][i / 2]), Decode::kInterleaves);
      }
    }
  }

  // float16 comes as two terms, of which the second takes the place of tokens 8 to 15.
  template <int kRows>
  static TT_DEVICE void widen_plain(const SkinnyParams& params, int column, Activations& activations) {
    const BlockMatrix& source = params.activations;
#pragma unroll
    for (int i = 0; i < kRows * kOctets; ++i) {
      const u8* const first = source.data + token_of(params, i / kOctets) * source.row_bytes + 2 * column;
      const Octet octet = Octet::at(first, i % kOctets * 8);
      activations[i / kOctets][i % kOctets] = Decode::kInterleaves ? octet.interleaved() : octet;
    }
    if (kRows == 2 || params.element != Element::float16) return;
#pragma unroll
    for (int i = 0; i < kOctets; ++i) activations[1][i] = activations[0][i].split_float16();
  }

  // `kRows` is 2 if there are more than eight tokens.
  template <int kRows>
  static TT_DEVICE void widen_activations(const SkinnyParams& params, int column,
                                          Activations& activations) {
    if (params.activations.scales == nullptr) {
      widen_plain<kRows>(params, column, activations);
    } else if constexpr (kFormat == Format::nvfp4) {
      widen_codes<kFormat, kRows>(params, column, activations);
    } else {
      with_format<true>(params.activations.format,
                        [&]<Format kSource>() { widen_codes<kSource, kRows>(params, column, activations); });
    }
  }

  static TT_DEVICE void keep_if(bool condition, Activations& activations) {
#pragma unroll
    for (int i = 0; i < kThreadRows * kOctets; ++i) {
      if (!condition) activations[i % 2][i / 2] = {};
    }
  }

  // A lane's part of a round: 16 bytes of one row in each tile. Rows past the last hold anything.
  class Weights {
   public:
    TT_DEVICE Weights(const BlockMatrix& matrix, Features features)
        : matrix_(matrix), count_(features.count) {
      const int feature = features.first + ptx::lane() / 4;
      row_ = matrix.data + feature * matrix.row_bytes;
      scale_row_ = matrix.scales + matrix.layout.row_offset(feature);
#pragma unroll
      for (int tile = 0; tile < kSkinnyTiles; ++tile) {
        scale_offsets_[tile] = matrix.layout.row_offset(features.first + 8 * tile) -
                               matrix.layout.row_offset(features.first);
      }
    }

    TT_DEVICE void load(u32 column) {
      const int rows = count_ - ptx::fresh_lane() / 4;
      const u8* const codes = row_ + column / elements_per_byte(kFormat);
      const u8* const scales = scale_row_ + matrix_.layout.offset(0, column / block_size(kFormat));
#pragma unroll
      for (int tile = 0; tile < kSkinnyTiles; ++tile) {
        ptx::load_once_if<kConfig.knob & 3>(8 * tile < rows, codes_[tile][0], codes + 8 * tile * matrix_.row_bytes);
#pragma unroll
        for (int i = 0; i < kLaneScales; ++i) {
          ptx::load_byte_if(8 * tile < rows, scales_[tile][i], scales + scale_offsets_[tile] + i);
        }
      }
    }

    TT_DEVICE void multiply(const Activations& activations, float (&sums)[kSkinnyTiles][4]) const {
      if constexpr (is_fp4(kFormat)) {
        u32 largest = 0;
#pragma unroll
        for (int tile = 0; tile < kSkinnyTiles; ++tile) largest = max(largest, scales_[tile][0]);
        if (kFormat == Format::nvfp4 || !ptx::any_lane(largest > Decode::kMostRaisable)) {
          return multiply(activations, sums, [](const u32* codes, u32 scale) {
            return Decode::tiny_octet(*codes).times(Decode::raised_scale(scale));
          });
        }
      }
      multiply(activations, sums,
               [](const u32* codes, u32 scale) { return Decode::octet(codes, Decode::scale(scale)); });
    }

   private:
    TT_DEVICE void multiply(const Activations& activations, float (&sums)[kSkinnyTiles][4],
                            auto decode) const {
#pragma unroll
      for (int tile = 0; tile < kSkinnyTiles; ++tile) {
        if (8 * tile >= count_) break;
#pragma unroll
        for (int i = 0; i < kOctets; ++i) {
          const Octet octet = decode(codes_[tile][i], scales_[tile][i * kLaneScales / kOctets]);
          const auto& upper = activations[0][i].pairs;
          const auto& lower = activations[1][i].pairs;
#pragma unroll
          for (int p = 0; p < 4; p += 2) {
            ptx::mma(sums[tile], {upper[p], lower[p], upper[p + 1], lower[p + 1]}, octet.pairs[p],
                     octet.pairs[p + 1]);
          }
        }
      }
    }

    const BlockMatrix& matrix_;
    int count_;
    const u8* row_;
    const u8* scale_row_;
    int scale_offsets_[kSkinnyTiles];
    u32 codes_[kSkinnyTiles][kOctets][Decode::kWords] = {};
    u32 scales_[kSkinnyTiles][kLaneScales] = {};
  };

  // Warp w then writes token w.
  static TT_DEVICE void add_warps_and_write(const SkinnyParams& params, Features features, int warp,
                                            float factor, float (&sums)[kSkinnyTiles][4]) {
    using Parts = float2[kWarps][kSkinnyTokens][kSkinnyRowFloats / 2];
    static_assert(sizeof(Parts) == kConfig.shared_bytes() && kWarps == kSkinnyTokens);
    Parts& parts = shared_memory<Parts>();
    const GemmResult& result = params.result;
    const int lane = ptx::fresh_lane();
    const int feature = features.first + 2 * lane;
    const float2 bias = {bias_of(result, feature), bias_of(result, feature + 1)};
    const bool two_terms = params.element == Element::float16;
#pragma unroll
    for (int tile = 0; tile < kSkinnyTiles; ++tile) {
      const float* const sum = sums[tile];
      parts[warp][lane / 4][4 * tile + lane % 4] =
          two_terms ? float2{sum[0] + sum[2], sum[1] + sum[3]} : float2{sum[0], sum[1]};
      if (result.tokens > 8) parts[warp][lane / 4 + 8][4 * tile + lane % 4] = {sum[2], sum[3]};
    }
    __syncthreads();
    if (warp >= result.tokens) return;
    float2 total = {};
#pragma unroll
    for (int part = 0; part < kWarps; ++part) {
      total = {total.x + parts[part][warp][lane].x, total.y + parts[part][warp][lane].y};
    }
    const i64 offset = warp * result.row_stride + feature;
    write_if(2 * lane < features.count, result, offset, fmaf(total.x, factor, bias.x));
    write_if(2 * lane + 1 < features.count, result, offset + 1, fmaf(total.y, factor, bias.y));
  }
};

}  // namespace truetile::kernels::sm90
