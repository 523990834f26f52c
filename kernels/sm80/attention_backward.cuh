// A backward pass from Ampere on, with a block for each tile. It keeps rows of Q and dO and gives
// dQ, or keeps rows of K and V and gives dK and dV. Either way, for each block of the other two:
//   S = resident head * streamed head^T      dP = resident value * streamed value^T
//   head gradient += dS * streamed head      value gradient += P * streamed value
// Every such sum belongs to one warp, so the results are deterministic. A fused key pass also
// passes dS through shared memory, and adds dS^T K to float32 sums of dQ, in no fixed order.
//
// Registers, for each strip: the gradients (half their dims), and S and dP (block_columns).
#pragma once

#include "common/mask.cuh"
#include "common/score_gradient.cuh"
#include "common/sequence_results.cuh"
#include "common/store_row.cuh"
#include "sm80/attention.hpp"
#include "sm80/dense_tile.cuh"
#include "sm80/products.cuh"
#include "sm80/sight.cuh"
#include "sm80/tile_copy.cuh"

namespace truetile::kernels::sm80 {

template <BackwardConfig kConfig>
class AttentionBackward {
 public:
  static TT_DEVICE void run(const BackwardParams& params) {
    Shared& shared = shared_memory<Shared>();
    const DenseTile& tile = shared.tile;
    if (!shared.tile.find(params.schedule, kRowsAreKeys ? Anchor::first_row : Anchor::last_row,
                          kShape))
      return;
    Held held;
    if (!tile.columns.empty()) copy_residents(params, shared, held);
    if constexpr (kConfig.in_two_walks) Walk<false, true>(params, shared, held).run();
    Walk<true, kRowsAreKeys && !kConfig.in_two_walks>(params, shared, held).run();
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr Shape kShape = kConfig.shape;
  static constexpr bool kRowsAreKeys = kConfig.rows_are_keys;
  static constexpr int kStrips = kShape.strips;
  static constexpr int kColumns = kShape.block_columns;
  static constexpr int kStages = kShape.stages;
  using Copy = TileCopy<kShape.threads()>;
  using Block = Accumulator<kColumns>[kStrips];
  static_assert(kStages <= 2);

  using ResidentHead = SwizzledTile<kShape.rows(), kShape.head_dim>;
  using Held = Operand<kShape.head_dim>[kStrips];

  struct OfWarp {
    Sight sight;
    const u16* head;  // these three start the head that is being streamed
    const u16* value;
    const Statistic* statistics;
    int last_head;
  };

  struct Stages {
    SwizzledTile<kColumns, kShape.head_dim> head[kStages];
    SwizzledTile<kColumns, kShape.value_dim> value[kStages];
  };

  struct Shared : Stages {
    SwizzledTile<kShape.rows(), kShape.value_dim> resident_value;
    Either<kConfig.holds_head, u8, ResidentHead> own_head;
    Either<kConfig.fused, SwizzledTile<kShape.rows(), round_up(kColumns, 32)>, u8>
        ds;                                         // transposed
    ColumnValues<kColumns> statistics[kStages][2];  // log sums and shifts
    OfWarp of_warp[kShape.warps];
    DenseTile tile;

    // Rows that are held in registers get there through the stages.
    TT_DEVICE ResidentHead& resident_head() {
      static_assert(!kConfig.holds_head || sizeof(Stages) >= sizeof(ResidentHead));
      return *static_cast<ResidentHead*>(kConfig.holds_head ? static_cast<void*>(this) : &own_head);
    }
  };
  static_assert(sizeof(Shared) <= kConfig.shared_bytes() &&
                (kConfig.fused || kConfig.shared_bytes() <= kPortableSharedBytes));

  static TT_DEVICE void copy_residents(const BackwardParams& params, Shared& shared, Held& held) {
    const DenseTile& tile = shared.tile;
    const int head = kRowsAreKeys ? params.heads.kv_head(tile.head) : tile.head;
    const auto copy = [&](auto& buffer, const StridedRows& tensor) {
      Copy::start(buffer, tensor, tensor.of(tile.sequence.rows, 0, head), tile.row,
                  tile.sequence.band.queries);
    };
    copy(shared.resident_head(), params.resident.head);
    copy(shared.resident_value, params.resident.value);
    if constexpr (!kConfig.holds_head) return;
    ptx::wait_for_copies();
    __syncthreads();
    const auto read =
        rows_of_tile(shared.resident_head(), threadIdx.x / kWarpThreads * kShape.warp_rows());
#pragma unroll
    for (int i = 0; i < kStrips * kShape.head_dim / kMmaDepth; ++i)
      read(held[i % kStrips].slices[i / kStrips], i % kStrips, i / kStrips * kMmaDepth);
  }

  // A block of columns of one query head.
  struct Step {
    int head;
    int column;
  };

  template <bool kGivesHead, bool kGivesValue>
  class Walk {
   public:
    TT_DEVICE Walk(const BackwardParams& params, Shared& shared, const Held& held)
        : params_(params),
          shared_(shared),
          held_(held),
          tile_(shared.tile),
          warp_(ptx::uniform(threadIdx.x / kWarpThreads)),
          columns_(tile_.columns) {}

    TT_DEVICE void run() {
      if (!columns_.empty()) walk();
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        if constexpr (kGivesHead)
          write(strip, head_gradient_[strip], params_.scale, params_.gradients.head);
        if constexpr (kGivesValue) write(strip, value_gradient_[strip], 1, params_.gradients.value);
      }
    }

   private:
    static constexpr bool kFused = kConfig.fused && kGivesHead;

    TT_DEVICE OfWarp& own() const { return shared_.of_warp[warp_]; }
    TT_DEVICE const Band& band() const { return tile_.sequence.band; }
    TT_DEVICE int row_of(int strip) const {
      return tile_.row + warp_ * kShape.warp_rows() + strip * kWarpRows;
    }
    TT_DEVICE Range rows() const { return {row_of(0), row_of(kStrips)}; }

    TT_DEVICE void walk() {
      const Range heads =
          kRowsAreKeys ? params_.heads.query_heads(tile_.head) : Range{tile_.head, tile_.head + 1};
      own().last_head = heads.end - 1;
      own().sight.look(band(), rows(),
                       params_.scores.softcap || params_.scores.biased ||
                           (kFused && rows().end > band().queries));
      if constexpr (!kRowsAreKeys) read_statistics();

      Step step = {heads.begin, columns_.begin};
      if (kConfig.in_two_walks || kConfig.holds_head) __syncthreads();
      turn_to(step.head);
      start_copies(step.column, 0);
#pragma unroll 1
      for (int stage = 0;; stage ^= kStages - 1) {
        const auto start_next = [&](int free_stage) {
          const Step next = after(step);
          if (next.head != step.head) {
            if (!kRowsAreKeys || step.head == own().last_head) return;
            turn_to(next.head);
          }
          start_copies(next.column, free_stage);
        };
        ptx::wait_for_copies();
        __syncthreads();
        if (kStages == 2) start_next(stage ^ 1);
        if (own().sight.sees(step.column, kColumns)) {
          absorb(step, stage);
        } else if constexpr (kFused) {
          share(Block{});
        }
        if (kStages == 1 || kFused) __syncthreads();
        if (kStages == 1) start_next(0);
        if constexpr (kFused) add_to_query_sums(step);
        step = after(step);
        if (step.head > own().last_head) return;
      }
    }

    TT_DEVICE Step after(Step step) const {
      const bool wraps = step.column + kColumns >= columns_.end;
      return {step.head + wraps, wraps ? columns_.begin : step.column + kColumns};
    }

    TT_DEVICE void read_statistics() {
      const Statistic* const of_head = params_.statistics.of(tile_.sequence.rows, tile_.head);
#pragma unroll
      for (int i = 0; i < kStrips * kThreadRows; ++i) {
        const u32 query = row_of(i / 2) + fragment_row(i % 2);
        statistics_[i / 2][i % 2] = query < band().queries ? of_head[query] : Statistic{};
      }
    }

    TT_DEVICE void turn_to(int query_head) {
      const Placement sequence = tile_.sequence.columns;
      const int head = kRowsAreKeys ? query_head : query_head / params_.heads.group;
      own().head = params_.streamed.head.of(sequence, 0, head);
      own().value = params_.streamed.value.of(sequence, 0, head);
      if (kRowsAreKeys) own().statistics = params_.statistics.of(sequence, head);
      __syncwarp();
    }

    TT_DEVICE void start_copies(int column, int stage) const {
      Copy::start(shared_.head[stage], params_.streamed.head, own().head, column, columns_.end);
      Copy::start(shared_.value[stage], params_.streamed.value, own().value, column, columns_.end);
      if constexpr (kRowsAreKeys) {
        static_assert(2 * kColumns <= kShape.threads());
        const u32 word = ptx::fresh_thread() % (2 * kColumns);
        const int query = column + word / 2;
        ptx::copy_word(&shared_.statistics[stage][word % 2].pairs->x + word / 2,
                       &own().statistics[smaller(query, columns_.end - 1)].log_sum + word % 2,
                       query < columns_.end ? sizeof(float) : 0);
      }
    }

    TT_DEVICE auto log_sums_of(int strip, int stage) const {
      if constexpr (kRowsAreKeys) {
        ColumnLogSums<kColumns> log_sums;
        log_sums.read(shared_.statistics[stage][0]);
        return log_sums;
      } else {
        return RowLogSums(statistics_[strip][0].log_sum, statistics_[strip][1].log_sum);
      }
    }

    TT_DEVICE void absorb(Step step, int stage) {
      const int first_row = warp_ * kShape.warp_rows();
      Block weights = {};
      Block gradients = {};
      if constexpr (kConfig.holds_head) {
        multiply_transposed<kElement, kShape.head_dim>(weights, rows_held(held_),
                                                       shared_.head[stage]);
      } else {
        multiply_transposed<kElement>(weights, shared_.resident_head(), first_row,
                                      shared_.head[stage]);
      }
      if constexpr (kGivesHead) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          gradients[strip].for_each([&](float& value, int row, int index) {
            value = kRowsAreKeys ? shared_.statistics[stage][1].at(index)
                                 : statistics_[strip][row].shift;
          });
        }
        multiply_transposed<kElement>(gradients, shared_.resident_value, first_row,
                                      shared_.value[stage]);
      }
      const bool at_edge = own().sight.at_edge(step.column, kColumns);
      if (at_edge) [[unlikely]] {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          ScoreModifier modifier(params_.scores, band().position(row_of(strip)));
          modifier.read_slope(tile_.sequence.index, step.head);
          modify_scores(weights[strip], gradients[strip], modifier, params_.scores, step.column);
        }
      }
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        recover_weights(weights[strip], log_sums_of(strip, stage), params_.scores.to_log2);
      if (at_edge) [[unlikely]] {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip)
          BandMask<kFused>(band(), rows(), row_of(strip)).apply(weights[strip], step.column, 0);
      }
      if constexpr (kGivesHead) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) gradients[strip].multiply_by(weights[strip]);
        if constexpr (kFused) share(gradients);
        multiply<kElement>(head_gradient_, rounded<kElement>(gradients), shared_.head[stage]);
      }
      if constexpr (kGivesValue)
        multiply<kElement>(value_gradient_, rounded<kElement>(weights), shared_.value[stage]);
    }

    TT_DEVICE void share(const Block& ds) const {
      const u32 lane = ptx::fresh_lane();
      const auto start = shared_.ds.place(warp_ * kShape.warp_rows() + fragment_row(0, lane),
                                          fragment_column(lane));
#pragma unroll
      for (int i = 0; i < kStrips * kColumns / kMmaDepth; ++i) {
        const int column = i / kStrips * kMmaDepth;
        u32 pairs[4];
        rounded<kElement>(ds)(pairs, i % kStrips, column);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          ptx::store_word(start.further(column + j / 2 * 8) +
                              shared_.ds.row_offset(i % kStrips * kWarpRows + j % 2 * 8),
                          pairs[j]);
        }
      }
    }

    // dQ = dS K, with 16 queries and some of the columns for each warp.
    TT_DEVICE void add_to_query_sums(Step step) const {
      constexpr u32 kQueryStrips = kColumns / kWarpRows;
      constexpr int kWidth = kShape.head_dim * kQueryStrips / kShape.warps;
      static_assert(kShape.warps % kQueryStrips == 0 && kWidth % 16 == 0 && !kConfig.holds_head);
      const u32 first_query = warp_ % kQueryStrips * kWarpRows;
      const u32 first_column = warp_ / kQueryStrips * kWidth;
      Accumulator<kWidth> dq[1] = {};
      multiply<kElement>(dq, columns_of_tile(shared_.ds, first_query), shared_.resident_head(),
                         first_column);

      const u32 lane = ptx::fresh_lane();
      const int query = step.column + first_query + fragment_row(0, lane);
      float* row = params_.query_sums.of(tile_.sequence.columns, query, step.head) + first_column +
                   lane % 4 * 4;
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i, row += 8 * params_.query_sums.row_stride) {
        if (query + 8 * i >= columns_.end) continue;
#pragma unroll
        for (int index = 0; index < kWidth / 4; index += 4)
          ptx::add_floats(row + 4 * index, {dq->at(i, index), dq->at(i, index + 1),
                                            dq->at(i, index + 2), dq->at(i, index + 3)});
      }
    }

    template <int kDim>
    TT_DEVICE void write(int strip, Accumulator<kDim>& gradient, float scale,
                         const StridedRows& tensor) const {
      const int row = row_of(strip);
      if (row < 0 || row >= band().queries) return;
      const float factor = tile_.sequence.kind == Sequence::Kind::broken ? ptx::nan() : scale;
      Operand<kDim> result;
      zero_blind_rows(gradient, band(), row);
      gradient.scale_rows({factor, factor});
      gradient.template round_into<kElement>(result);
      store_rows(result, tensor.of(tile_.sequence.rows, row, tile_.head), tensor,
                 band().queries - row);
    }

    const BackwardParams& params_;
    Shared& shared_;
    const Held& held_;
    const DenseTile& tile_;
    int warp_;
    const Range& columns_;
    Statistic statistics_[kStrips][kThreadRows];
    Accumulator<kShape.head_dim> head_gradient_[kStrips] = {};
    Accumulator<kShape.value_dim> value_gradient_[kStrips] = {};
  };
};

}  // namespace truetile::kernels::sm80
