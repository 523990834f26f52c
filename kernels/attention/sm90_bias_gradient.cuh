// The gradient of a bias on Hopper: see bias_gradient.cuh. The kernel is persistent and
// warp-specialised, and its squares are the blocks of a mask.
//
// No square shares Q, K, V or dO with the one before, so the bottleneck is the bandwidth of L2.
//
// Roles
// - The producer is one thread. It fetches pieces, announces their visible squares, and loads by
// TMA.
// - The two consumers have 64 queries each, and ping-pong.
//
// Barriers
// - The pipeline of `squares` carries the announcements. A piece's last square is always announced.
// - bias_pipeline has one stage, since all squares of a piece have the same bias.
// - chunk_pipeline carries 64 columns of Q and K, or of dO and V.
#pragma once

#include "attention/bias_gradient.cuh"
#include "attention/dropout.cuh"
#include "attention/scores.cuh"
#include "attention/sm90_bias.cuh"
#include "core/sm90_pipeline.cuh"
#include "core/sm90_tile.cuh"

namespace truetile::kernels::sm90 {

template <BiasGradientConfig kConfig>
struct BiasGradient {
  static constexpr Element kElement = kConfig.element;
  static constexpr int kSide = kMaskSide;
  static constexpr int kChunk = kConfig.kChunk;
  static constexpr int kChunks = kConfig.dim / kChunk;  // of one product
  static constexpr int kStages = kConfig.stages();

  struct Square {
    MaskBlock block;
    int batch;
    int head;
    int query;
    int piece;  // negative when none is left
    bool visible;
    bool last;

    TT_DEVICE bool exists() const { return ptx::uniform(piece) >= 0; }
  };

  struct Squares {
    static constexpr u32 kSlots = 4;

    Square slots[kSlots];
    Pipeline<kSlots> pipeline;

    TT_DEVICE Square& operator[](u32 count) { return slots[count % kSlots]; }
  };

  struct Chunk {
    SmemTile<kElement, kWarpgroupRows, kChunk> queries[kConfig.warpgroups];
    SmemTile<kElement, kSide, kChunk> keys;
  };

  struct Shared : BiasStages<kConfig.bias, kSide, kSide, 1> {
    Chunk chunks[kStages];
    Pipeline<kStages> chunk_pipeline;
    Pipeline<1> bias_pipeline;
    Squares squares;
    DynamicScheduler<1> scheduler;
  };
  static_assert(sizeof(Shared) <= kConfig.shared_bytes());
  static_assert(kConfig.shared_bytes() <= kMaxSharedBytes);

  static TT_DEVICE void produce(const BiasGradientParams& params, Shared& shared) {
    PipelineState<kStages> chunks(shared.chunk_pipeline);
    PipelineState<1> bias(shared.bias_pipeline);
    PipelineState<Squares::kSlots> squares(shared.squares.pipeline);
    const auto announce = [&](const Square& square) {
      squares.wait_until_empty();
      shared.squares[squares.count()] = square;
      squares.full().arrive();
      squares.advance();
    };
    const auto load = [&](const Square& square) {
#pragma unroll 1
      for (int chunk = 0; chunk < 2 * kChunks; ++chunk, chunks.advance()) {
        const int column = chunk % kChunks * kChunk;
        const int kv_head = square.head / params.heads_per_kv_head;
        Chunk& stage = shared.chunks[chunks.stage()];
        chunks.wait_until_empty();
        chunks.full().arrive_expecting(sizeof(Chunk));
        ptx::tma_load(stage.queries[0].address(), params.queries[chunk / kChunks],
                      {column, square.query, square.head, square.batch}, chunks.full());
        ptx::tma_load(stage.keys.address(), params.keys[chunk / kChunks],
                      {column, square.block.column, kv_head, square.batch}, chunks.full());
      }
    };

    auto& scheduler = shared.scheduler;
#pragma unroll 1
    for (u32 turn = scheduler.first(params.order.tiles); turn < scheduler.tiles();
         turn = scheduler.next(scheduler.fetch(params.counter))) {
      const TileIndex tile = params.order.at(turn);
      const u32 index = params.output.lines.ranked(tile.head, tile.rank);
      const BiasLines::Piece piece = params.output.lines.piece(index);
      bool first = true;
      piece.for_each([&](int batch, int head, int query, int key, bool last) {
        Square square = {{}, batch, head, query, static_cast<int>(index), false, last};
        square.visible = find_square(params, kSide, batch, head, query, key, square.block);
        if (square.visible || last) announce(square);
        if (square.visible) load(square);
        // Behind the first loads, which need not wait until the last piece has read its bias.
        if (first) {
          bias.wait_until_empty();
          shared.load_bias(0, params, {key, query, head, batch}, bias.full());
          bias.advance();
        }
        first = false;
      });
    }
    announce({.piece = -1});
  }

  class Consumer {
   public:
    TT_DEVICE Consumer(const BiasGradientParams& params, Shared& shared, int warp)
        : params_(params),
          shared_(shared),
          warp_(warp),
          ping_pong_(warp / 4),
          chunks_(shared.chunk_pipeline),
          bias_(shared.bias_pipeline) {}

    TT_DEVICE void run() {
      Accumulator<kSide> sums = {};
      WorkTileReader(shared_.squares).for_each([&](const Square& square) {
        const bool last = ptx::any_lane(square.last);
        bias_.wait_until_full();
        if (ptx::any_lane(square.visible)) {
          add(square, last, sums);
        } else {
          release_bias();
        }
        if (!last) return;
        store_piece(params_.output, square.piece, sums, warp_ * kWarpRows);
        sums = {};
      });
    }

   private:
    TT_DEVICE void release_bias() {
      __syncwarp();
      bias_.empty().arrive(ptx::elect_one());
      bias_.advance();
    }

    template <bool kAdds>
    TT_DEVICE void start_product(Accumulator<kSide>& product,
                                 PipelineState<kStages>& chunks) const {
      const auto start = [&]<bool kAddsNow> {
        const Chunk& chunk = shared_.chunks[chunks.stage()];
        chunks.wait_until_full();
        start_mma_transposed<kAddsNow>(
            product, Resident<kElement, kChunk, 0>(chunk.queries[warp_ / 4], 0), chunk.keys);
        chunks.advance();
      };
      start.template operator()<kAdds>();
#pragma unroll
      for (int chunk = 1; chunk < kChunks; ++chunk) start.template operator()<true>();
    }

    template <int kLater>
    TT_DEVICE void finish_product(Accumulator<kSide>& product) {
      wait_mma<kLater>(product);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) chunks_.release_and_advance();
    }

    TT_DEVICE void add(const Square& square, bool last, Accumulator<kSide>& sums) {
      const Band& band = params_.band;
      const int row = ptx::uniform(square.query) + warp_ * kWarpRows;
      const MaskBlock block = square.block.uniform();
      const auto kept = DropoutIf<kConfig.dropout>(params_.dropout, square.batch, square.head, row)
                            .template draw<kSide>(block.column);
      const auto statistic = [&](int own) {
        return params_.statistics.of(
            {square.batch},
            square.head)[min(row + fragment_row(own, ptx::fresh_lane()), band.queries - 1)];
      };
      const Statistic statistics[] = {statistic(0), statistic(1)};
      Visible<kSide> visible = {};
      if (block.partial()) {
        visible = MaskedScores<false>(params_.masking, band, square.batch, square.head, row)
                      .template visible_in<kSide>(block);
      }

      Accumulator<kSide> probs;
      Accumulator<kSide> gradients;
      shared_.template start_from_bias<false>(probs, 0, warp_ * kWarpRows, params_);
      ptx::pin(probs.values);
      if (last) release_bias();
      PipelineState<kStages> ahead = chunks_;
      ping_pong_.wait();
      start_product<true>(probs, ahead);
      start_product<false>(gradients, ahead);
      ping_pong_.signal();

      finish_product<kChunks>(probs);
      recompute_probs(probs, RowLogSums(statistics[0].log_sum, statistics[1].log_sum),
                      params_.scores.to_log2, 0);
      finish_product<0>(gradients);
      kept.pass_back(gradients, params_.dropout.gain,
                     [&](int own, int) { return statistics[own].shift; });
      gradients.multiply_by(probs);
      if (block.partial()) visible.keep(gradients, 0);
      BandMask<true>(band, {row, row + kWarpRows}, row).apply(gradients, block.column, 0);
      sums.add_scaled_rows(gradients, {1, 1});
    }

    const BiasGradientParams& params_;
    Shared& shared_;
    int warp_;  // counted from the first consumer
    PingPongBarrier<kConfig.warpgroups> ping_pong_;
    PipelineState<kStages> chunks_;
    PipelineState<1> bias_;
  };

  static TT_DEVICE void run(const BiasGradientParams& params) {
    constexpr int kWarps = 4 * kConfig.warpgroups;
    Shared& shared = shared_memory<Shared>();
    // It needs nothing from the kernel before it, and fills the SMs that this leaves.
    run_roles<kConfig, false>(
        [&] {
          shared.chunk_pipeline.init(kConfig.warpgroups);
          shared.bias_pipeline.init(kWarps);
          shared.squares.pipeline.init(kWarps);
          shared.scheduler.init();
        },
        [&](int warp) {
          if (warp != 0) return;
          ptx::keep_one_lane();
          produce(params, shared);
        },
        [&](int warp) { Consumer(params, shared, warp).run(); });
  }
};

}  // namespace truetile::kernels::sm90
