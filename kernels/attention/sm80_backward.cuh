// Attention backward from Ampere on, with one CTA for each work tile. One template gives the dQ
// kernel, which keeps rows of Q and dO, and the dKdV kernel, which keeps rows of K and V. Either
// way, for each block of the other two tensors:
//   S = resident head * streamed head^T      dP = resident value * streamed value^T
//   head gradient += dS * streamed head      value gradient += P * streamed value
// Every such sum belongs to one warp, so the results are deterministic. At dim 256 the dKdV kernel
// walks the queries twice, once for dV and once for dK. For each strip of 16 rows, registers hold
// the gradients (half their dims), and S and dP (block_columns).
//
// The bottleneck is reading operands from shared memory. Above dim 64 a warp of the dKdV kernel has
// registers for only 16 keys, so each fragment that it reads serves one strip. Passing P and dS
// through shared memory would let warps take 32 keys and part of the columns.
//
// The fused kernel also passes dS through shared memory, and adds dS K to float32 sums of dQ in no
// fixed order. It serves long rows from sm_90 on, where a thread can add four floats at once,
// except at dims 192/128. On an H100 it gains 16% at dim 64, and 5 to 12% above. Its tiles above
// dim 128 need Hopper's shared memory, so sm_120 goes without them.
#pragma once

#include "attention/dropout.cuh"
#include "attention/epilogue.cuh"
#include "attention/general_mask.cuh"
#include "attention/scores.cuh"
#include "attention/sm80_params.hpp"
#include "core/fragment.cuh"
#include "core/sm80_tile.cuh"
#include "core/tile_scheduler.cuh"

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
    if (!tile.columns.empty()) {
      const int head = kRowsAreKeys ? params.heads.kv_head(tile.head) : tile.head;
      const auto copy = [&](auto& buffer, const StridedRows& tensor) {
        Copy::start(buffer, HeadRows::of(tensor, tile.sequence.rows, head), tile.row,
                    tile.sequence.band.queries);
      };
      copy(shared.resident_head, params.resident.head);
      copy(shared.resident_value, params.resident.value);
    }
    Carries carries;
    if constexpr (kConfig.in_two_walks) Walk<false, true>(params, shared, carries).run();
    Walk<true, kRowsAreKeys && !kConfig.in_two_walks>(params, shared, carries).run();
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr Shape kShape = kConfig.shape;
  static constexpr bool kRowsAreKeys = kConfig.rows_are_keys;
  static constexpr int kStrips = kShape.strips;
  static constexpr int kColumns = kShape.block_columns;
  static constexpr int kStages = kShape.stages;
  static constexpr int kOwnHeadDim = kShape.head_dim / kShape.parts;
  static constexpr int kOwnValueDim = kShape.value_dim / kShape.parts;
  using Copy = TileCopy<kShape.threads()>;
  using Block = Accumulator<kColumns>[kStrips];
  static_assert(kStages <= 2);
  static_assert(kStrips == 1 || !(kConfig.dropout || kConfig.masked));
  static_assert(!kConfig.masked || !kConfig.fused);

  // Here it takes no registers.
  struct OfWarp {
    VisibleBlocks visible_blocks;
    HeadRows head;  // these four are of the head that is being streamed
    HeadRows value;
    const Statistic* statistics;
    int query_head;
    int end_head;
    int boost;
    Parts<kColumns / kMmaDepth> parts;
    Statistic of_rows[kRowsAreKeys ? 1 : kShape.warp_rows()];
  };

  struct Shared {
    SmemTile<kElement, kShape.rows(), kShape.head_dim> resident_head;
    SmemTile<kElement, kShape.rows(), kShape.value_dim> resident_value;
    SmemTile<kElement, kColumns, kShape.head_dim> head[kStages];
    SmemTile<kElement, kColumns, kShape.value_dim> value[kStages];
    conditional_t<kConfig.fused, SmemTile<kElement, kShape.rows(), round_up(kColumns, 32)>, u8> ds;
    ColumnValues<kColumns> statistics[kStages][2];  // log sums and shifts
    OfWarp of_warp[kShape.warps];
    DenseTile tile;
    conditional_t<kConfig.masked, MaskBlocks<kColumns>, u8> visited[kShape.warps];
  };
  static_assert(sizeof(Shared) <= kConfig.shared_bytes());
  static_assert(kConfig.fused || kConfig.shared_bytes() <= kPortableSharedBytes);

  // Two walks use the first in turn.
  struct Carries {
    Carry<kOwnHeadDim / 2> head[kStrips];
    Carry<kRowsAreKeys && !kConfig.in_two_walks ? kOwnValueDim / 2 : 4> value[kStrips];

    TT_DEVICE auto& of_value(int strip) {
      if constexpr (kConfig.in_two_walks)
        return head[strip];
      else
        return value[strip];
    }
  };

  template <bool kGivesHead, bool kGivesValue>
  class Walk {
   public:
    TT_DEVICE Walk(const BackwardParams& params, Shared& shared, Carries& carries)
        : params_(params),
          shared_(shared),
          carries_(carries),
          tile_(shared.tile),
          warp_(ptx::uniform(threadIdx.x / kWarpThreads)),
          columns_(tile_.columns) {}

    TT_DEVICE void run() {
      __syncwarp();
      own().parts = {};
      own().boost = boost_of<kElement>(band(), kRowsAreKeys, params_.schedule.part_steps);
      __syncwarp();
      if (!columns_.empty()) walk();
      if (own().parts.many(params_.schedule.part_steps)) [[unlikely]]
        for_each_gradient([](auto& gradient, auto& carry) { carry.give_back(gradient.values); });
      __syncwarp();  // or the boost is read before that, and spilled
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        if constexpr (kGivesHead)
          write(strip, head_gradient_[strip], params_.scale, params_.gradients.head);
        if constexpr (kGivesValue)
          write(strip, value_gradient_[strip], kConfig.dropout ? params_.dropout.gain : 1,
                params_.gradients.value);
      }
    }

   private:
    static constexpr bool kFused = kConfig.fused && kGivesHead;
    // With the boost, this one would be a register short.
    static constexpr bool kFoldsMask =
        kFused && kShape.head_dim == 192 && kElement == Element::float16;

    TT_DEVICE OfWarp& own() const { return shared_.of_warp[warp_]; }
    TT_DEVICE const Band& band() const { return tile_.sequence.band; }
    TT_DEVICE int row_of(int strip) const {
      return tile_.row + kShape.first_row(warp_) + strip * kWarpRows;
    }
    TT_DEVICE int first_column() const { return kShape.first_column(warp_, kShape.head_dim); }
    TT_DEVICE Range rows() const { return {row_of(0), row_of(kStrips)}; }

    TT_DEVICE int boost() const { return kElement == Element::float16 ? own().boost : 0; }

    TT_DEVICE void for_each_gradient(auto visit) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        if constexpr (kGivesHead) visit(head_gradient_[strip], carries_.head[strip]);
        if constexpr (kGivesValue) visit(value_gradient_[strip], carries_.of_value(strip));
      }
    }

    TT_DEVICE void count_block() {
      const u32 length = params_.schedule.part_steps;
      auto parts = own().parts;
      const bool whole = parts.next(length);
      __syncwarp();
      own().parts = parts;
      if (!whole) [[likely]]
        return;
      for_each_gradient(
          [&](auto& gradient, auto& carry) { carry.take(gradient.values, parts.first(length)); });
    }

    TT_DEVICE void walk() {
      const Range heads =
          kRowsAreKeys ? params_.heads.query_heads(tile_.head) : Range{tile_.head, tile_.head + 1};
      own().visible_blocks.look(band(), rows(),
                                params_.scores.softcap || params_.scores.biased ||
                                    (kFused && rows().end > band().queries));
      if constexpr (!kRowsAreKeys) read_statistics();

      own().end_head = heads.end;
#pragma unroll 1
      for (int head = heads.begin;;) {
        __syncthreads();
        turn_to(head);
        if constexpr (kConfig.masked) {
          shared_.visited[warp_].steps > 0 ? walk_columns(MaskWalk(shared_.visited[warp_]))
                                           : ptx::wait_for_copies();
        } else {
          walk_columns(BandWalk<kColumns>(columns_));
        }
        head = own().query_head + 1;
        if (!kRowsAreKeys || head == own().end_head) return;
      }
    }

    TT_DEVICE void walk_columns(auto blocks) {
      start_copies(blocks.block().column, 0);
#pragma unroll 1
      for (int stage = 0; blocks.exists(); blocks.advance(), stage ^= kStages - 1) {
        const int column = blocks.block().column;
        const auto start_next = [&](int free_stage) {
          if (blocks.has_next()) start_copies(blocks.next_column(), free_stage);
        };
        count_block();
        ptx::wait_for_copies();
        __syncthreads();
        if (kStages == 2) start_next(stage ^ 1);
        if (kFused || own().visible_blocks.sees(column, kColumns)) absorb(blocks.block(), stage);
        if (kStages == 1 || kFused) __syncthreads();
        if (kStages == 1) start_next(0);
        if constexpr (kFused) add_to_query_sums(column);
      }
    }

    TT_DEVICE void read_statistics() {
      const Statistic* const of_head = params_.statistics.of(tile_.sequence.rows, tile_.head);
      const u32 row = ptx::lane() % kShape.warp_rows();
      const u32 query = row_of(0) + row;
      own().of_rows[row] = query < band().queries ? of_head[query] : Statistic{};
    }

    TT_DEVICE const Statistic& statistic_of(int strip, int row) const {
      return own().of_rows[strip * kWarpRows + fragment_row(row, ptx::fresh_lane())];
    }

    TT_DEVICE void turn_to(int query_head) {
      const Placement sequence = tile_.sequence.columns;
      const int head = kRowsAreKeys ? query_head : query_head / params_.heads.group;
      own().query_head = query_head;
      own().head = HeadRows::of(params_.streamed.head, sequence, head);
      own().value = HeadRows::of(params_.streamed.value, sequence, head);
      if (kRowsAreKeys) own().statistics = params_.statistics.of(sequence, head);
      if constexpr (kConfig.masked) {
        MaskBlocks<kColumns> visited = {};
        visited.find(params_.masking.index(kRowsAreKeys), tile_.sequence.index, query_head,
                     tile_.row, columns_);
        shared_.visited[warp_] = visited;
      }
      __syncwarp();
    }

    TT_DEVICE void start_copies(int column, int stage) const {
      Copy::start(shared_.head[stage], own().head, column, columns_.end);
      Copy::start(shared_.value[stage], own().value, column, columns_.end);
      if constexpr (kRowsAreKeys) {
        static_assert(2 * kColumns <= kShape.threads());
        const u32 word = ptx::fresh_thread() % (2 * kColumns);
        const int query = column + word / 2;
        ptx::copy_word(&shared_.statistics[stage][word % 2].pairs->x + word / 2,
                       &own().statistics[min(query, columns_.end - 1)].log_sum + word % 2,
                       query < columns_.end ? sizeof(float) : 0);
      }
    }

    TT_DEVICE auto log_sums_of(int strip, int stage) const {
      if constexpr (kRowsAreKeys) {
        ColumnLogSums<kColumns> log_sums;
        log_sums.read(shared_.statistics[stage][0]);
        return log_sums;
      } else {
        return RowLogSums(statistic_of(strip, 0).log_sum, statistic_of(strip, 1).log_sum);
      }
    }

    TT_DEVICE auto shifts_of(int strip, int stage) const {
      const float shifts[] = {kRowsAreKeys ? 0 : statistic_of(strip, 0).shift,
                              kRowsAreKeys ? 0 : statistic_of(strip, 1).shift};
      return [shifts, &of_columns = shared_.statistics[stage][1]](int row, int index) {
        return kRowsAreKeys ? of_columns.at(index) : shifts[row];
      };
    }

    TT_DEVICE MaskedScores<kRowsAreKeys> masked_scores() const {
      return {params_.masking, band(), tile_.sequence.index, own().query_head, row_of(0)};
    }

    TT_DEVICE void absorb(MaskBlock block, int stage) {
      const int column = block.column;
      const int first_row = kShape.first_row(warp_);
      const bool at_edge = own().visible_blocks.at_edge(column, kColumns) || block.partial();
      Visible<kColumns> visible[kStrips];  // worked out first, while there are registers for it
      if (at_edge) [[unlikely]] {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip)
          visible[strip] =
              BandMask<kFused>(band(), rows(), row_of(strip)).template visible_in<kColumns>(column);
        if constexpr (kFoldsMask) visible[0].fold();
        if constexpr (kConfig.masked) masked_scores().restrict(visible[0], block);
      }
      const auto kept = DropoutIf<kConfig.dropout, kRowsAreKeys>(
                            params_.dropout, tile_.sequence.index, own().query_head, row_of(0))
                            .template draw<kColumns>(column);
      Block probs = {};
      Block gradients = {};
      multiply_transposed(probs, shared_.resident_head, first_row, shared_.head[stage]);
      if constexpr (kGivesHead) {
#pragma unroll
        for (int strip = 0; strip < kStrips && !kConfig.dropout; ++strip) {
          const auto shift_at = shifts_of(strip, stage);
          gradients[strip].for_each(
              [&](float& value, int row, int index) { value = shift_at(row, index); });
        }
        multiply_transposed(gradients, shared_.resident_value, first_row, shared_.value[stage]);
        if constexpr (kConfig.dropout)
          kept.pass_back(gradients[0], params_.dropout.gain, shifts_of(0, stage));
      }
      if (at_edge) [[unlikely]] {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          ScoreModifier modifier(params_.scores, band().position(row_of(strip)));
          modifier.read_slope(tile_.sequence.index, own().query_head);
          modify_scores(probs[strip], gradients[strip], modifier, params_.scores, column);
        }
        if constexpr (kConfig.masked) masked_scores().add_biases(probs[0], column, params_.scores);
      }
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        recompute_probs(probs[strip], log_sums_of(strip, stage), params_.scores.to_log2, boost());
      if (at_edge) [[unlikely]] {
        if constexpr (kFoldsMask) visible[0].unfold();
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) visible[strip].keep(probs[strip], 0);
      }
      if constexpr (kGivesHead) {
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) gradients[strip].multiply_by(probs[strip]);
        if constexpr (kFused) share(gradients);
        multiply(head_gradient_, rounded<kElement>(gradients), shared_.head[stage], first_column());
      }
      kept.keep(probs[0]);
      if constexpr (kGivesValue)
        multiply(value_gradient_, rounded<kElement>(probs), shared_.value[stage], first_column());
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

    // dQ = dS K, with 32 queries and some of the columns for each warp, or 16 if that leaves few.
    TT_DEVICE void add_to_query_sums(int column) const {
      constexpr int kWarpSlices = kShape.head_dim * kColumns / kShape.warps / (kWarpRows * 16);
      constexpr int kOwnStrips = kWarpSlices % 4 == 0 ? 2 : 1;
      constexpr int kWidth = kWarpSlices / kOwnStrips * 16;
      constexpr u32 kRowWarps = kShape.head_dim / kWidth;
      const u32 first_query = warp_ / kRowWarps * kOwnStrips * kWarpRows;
      const u32 own_column = warp_ % kRowWarps * kWidth;
      Accumulator<kWidth> dq[kOwnStrips] = {};
      multiply(dq, columns_of_tile(shared_.ds, first_query), shared_.resident_head, own_column);
      if (boost() != 0) [[unlikely]] {
        for (auto& rows : dq)
          rows.scale_rows({ptx::power_of_two(-boost()), ptx::power_of_two(-boost())});
      }

      const u32 lane = ptx::fresh_lane();
      const int query = column + first_query + fragment_row(0, lane);
      float* row = params_.query_sums.of(tile_.sequence.columns, query, own().query_head) +
                   own_column + lane % 4 * 4;
#pragma unroll
      for (int i = 0; i < kOwnStrips * kThreadRows; ++i, row += 8 * kShape.head_dim) {
        if (query + 8 * i >= columns_.end) continue;
        const auto at = [&](int index) { return dq[i / 2].at(i % 2, index); };
#pragma unroll
        for (int index = 0; index < kWidth / 4; index += 4)
          ptx::add_floats(row + 4 * index,
                          {at(index), at(index + 1), at(index + 2), at(index + 3)});
      }
      __syncwarp();
    }

    template <int kDim>
    TT_DEVICE void write(int strip, Accumulator<kDim>& gradient, float scale,
                         const StridedRows& tensor) const {
      const int row = row_of(strip);
      if (row < 0 || row >= band().queries) return;
      const float factor = tile_.sequence.kind == Sequence::Kind::broken
                               ? ptx::nan()
                               : scale * ptx::power_of_two(-boost());
      zero_blind_rows(gradient, band(), row);
      gradient.scale_rows({factor, factor});
      const auto store = [&](int head) {
        Operand<kDim> result;
        gradient.template round_into<kElement>(result);
        store_rows(result, tensor.of(tile_.sequence.rows, row, head), tensor, band().queries - row,
                   first_column());
      };
      int terms = kRowsAreKeys ? params_.heads.terms() : 1;
      if constexpr (kConfig.in_two_walks) ptx::pin(terms);  // or it is kept through the second
      store(tile_.head * terms);
      if (terms > 1) [[unlikely]] {
        ptx::pin(terms);
        __syncwarp();
        gradient.template subtract_rounded<kElement, (kShape.value_dim > 128)>();
        store(tile_.head * terms + 1);
      }
    }

    const BackwardParams& params_;
    Shared& shared_;
    Carries& carries_;
    const DenseTile& tile_;
    u32 warp_;
    const Range& columns_;
    Accumulator<kOwnHeadDim> head_gradient_[kStrips] = {};
    Accumulator<kOwnValueDim> value_gradient_[kStrips] = {};
  };
};

}  // namespace truetile::kernels::sm80
