// Attention forward for Blackwell, O = softmax(Q K^T) V. The kernel is persistent and
// warp-specialised, in the manner that FlashAttention-4 describes.
//
// A CTA keeps two halves of 128 queries. While one half's softmax runs, the tensor cores work for
// the other: O += P V for one block of keys, and then S = Q K^T for the next. A pair's MMAs span
// both CTAs, each of which loads only half of K and V.
//
// Roles
// - Warps 0 to 7 are the softmax of the two halves, with a query for each thread.
// - Warps 8 to 11 are the epilogue, which writes O while the others start on the next work tile.
// - Warp 12 issues the MMAs. One thread of warp 13 fetches work tiles and loads by TMA.
//
// Barriers, of each half but the first
// - ring carries K in slices of 64 columns, and V in slices of 64 keys.
// - q carries Q.
// - s_full tells the softmax that S is there, and so that the P V before it is complete.
// - p_full[slice] tells the MMA warp that P is there for one slice of V.
// - factors carries the normalisers from the softmax to the epilogue.
// - o carries O from the MMA warp to the epilogue.
//
// Budgets
// - Tensor memory holds each half's S (128 columns) and O (value_dim). P overwrites the start of S.
//   The next S overwrites P while P V may still be queued, which is safe as MMAs run in order.
// - Shared memory holds Q, and the ring takes the rest. O leaves from registers, a sector at a
// time.
// - A softmax thread has 192 registers, of which S takes 128.
#pragma once

#include "attention/epilogue.cuh"
#include "attention/sm100_params.hpp"
#include "attention/sm100_softmax.cuh"
#include "attention/sm100_tile_scheduler.cuh"

namespace truetile::kernels::sm100 {

template <ForwardConfig kConfig>
class AttentionForward {
 public:
  static TT_DEVICE void run(const ForwardParams& params) {
    Shared& shared = shared_memory<Shared>();
    const auto set_up = [&] {
      ptx::prefetch_map(params.q);
      ptx::prefetch_map(params.k);
      ptx::prefetch_map(params.v);
      shared.init();
    };
    run_roles<kClusterSize>(shared.tmem, set_up, [&](int warp) {
      if (warp < 8) {
        ptx::grow_registers<192>();
        take_softmax(params, shared, warp / 4);
      } else if (warp < 12) {
        ptx::shrink_registers<72>();
        write_outputs(params, shared);
      } else {
        ptx::shrink_registers<56>();
        if (warp == 12) multiply(shared);
        if (warp == 13) load(params, shared);
      }
    });
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kClusterSize = kConfig.cluster_size;
  static constexpr int kHeadDim = kConfig.head_dim;
  static constexpr int kValueDim = kConfig.value_dim;
  static constexpr int kHalves = 2;
  static constexpr int kKeySlices = kHeadDim / kSliceDepth;
  static constexpr int kValueSlices = kBlockColumns / kSliceDepth;

  // On sm_100 the exponentials would take as long as the MMAs of dim 128. sm_103 doubles their
  // rate.
  static constexpr bool kSharesExponentials = __CUDA_ARCH__ == 1000;

  using Queries = SharedOperand<kElement, Major::k, kLanes, kHeadDim>;
  using KeySlice = SharedOperand<kElement, Major::k, kBlockColumns / kClusterSize, kSliceDepth>;
  using ValueSlice = SharedOperand<kElement, Major::mn, kValueDim / kClusterSize, kSliceDepth>;
  using Ring = RingState<kClusterSize, kConfig.slots(), kConfig.slot_bytes()>;

  static constexpr u32 scores_column(int half) { return half * kBlockColumns; }
  static constexpr u32 output_column(int half) {
    return kHalves * kBlockColumns + half * kValueDim;
  }

  struct Half {
    Pipeline<1> q;
    ptx::Mbarrier s_full;
    ptx::Mbarrier p_full[kValueSlices];
    Pipeline<1> factors;
    Pipeline<1> o;
    float normalizers[kLanes];
  };

  struct Shared {
    typename Queries::Tile q[kHalves];
    Slots<kConfig.slots(), kConfig.slot_bytes()> slots;
    Pipeline<kConfig.slots()> ring;
    Half halves[kHalves];
    TileScheduler<kClusterSize, kHalves * kLanes, kBlockColumns, Anchor::last_row> scheduler;
    u32 tmem;

    TT_DEVICE void init() {
      ring.init(1);
      for (Half& half : halves) {
        half.q.init(1);
        half.s_full.init(1);
        for (ptx::Mbarrier& barrier : half.p_full) barrier.init(4 * kClusterSize);
        half.factors.init(4, 4);
        half.o.init(4 * kClusterSize);
      }
      scheduler.init_for(13);
    }
  };
  static_assert(sizeof(Shared) == kConfig.shared_bytes());

  // A pair's halves interleave, so that the rows of one MMA are adjacent and see the same blocks.
  static TT_DEVICE Range rows_of(const WorkTile& work, int half) {
    const int first = work.row + (half * kClusterSize - rank_in<kClusterSize>() * kHalves) * kLanes;
    return {first, first + kClusterSize * kLanes};
  }

  static TT_DEVICE int first_row(const WorkTile& work, int half) {
    return rows_of(work, half).begin + rank_in<kClusterSize>() * kLanes;
  }

  static TT_DEVICE Range steps_of(const WorkTile& work, int half) {
    return work.steps_seen_by<kBlockColumns>(rows_of(work, half));
  }

  static TT_DEVICE void load(const ForwardParams& params, Shared& shared) {
    ptx::keep_one_lane();
    Ring ring(shared.slots, shared.ring);
    PipelineState<1> queries[] = {PipelineState<1>(shared.halves[0].q),
                                  PipelineState<1>(shared.halves[1].q)};
    const int rank = rank_in<kClusterSize>();
    shared.scheduler.lead(params.schedule, [&](const WorkTile& work) {
      const auto load_queries = [&](int half) {
        if (work.sequence.band.keys_seen_by_any(rows_of(work, half)).empty()) return;
        start_loading<kClusterSize>(queries[half], Queries::Tile::kBytes);
#pragma unroll 1
        for (int part = 0; part < kLanes; part += kWarpgroupRows) {
          const int row = first_row(work, half) + part;
          ptx::BoxCorner corner = work.row_corner(row, work.head);
          if (row < 0) corner.row = -kWarpgroupRows;  // before a packed tensor lies no memory
          Queries{shared.q[half].address()}.template load<kClusterSize>(params.q, corner,
                                                                        queries[half].full(), part);
        }
        queries[half].advance();
      };
      const int kv_head = work.head / params.heads_per_kv_head;
#pragma unroll 1
      for (int step = 0; step < work.steps; ++step) {
        const int key = work.top_column - step * kBlockColumns;
        ring.template load<KeySlice, kKeySlices>(
            params.k, work.column_corner(key + rank * KeySlice::extent, kv_head));
        if (step == 0) load_queries(0), load_queries(1);
        ptx::BoxCorner corner = work.column_corner(key, kv_head);
        corner.column = rank * ValueSlice::extent;
        ring.template load<ValueSlice, kValueSlices>(params.v, corner);
      }
    });
  }

  // The MMA warp's view of one half. Both halves walk the whole ring, and the second releases it.
  template <int kHalf>
  class Multiplier {
   public:
    explicit TT_DEVICE Multiplier(Shared& shared)
        : own_(shared.halves[kHalf]),
          queries_{shared.q[kHalf].address()},
          ring_(shared.slots, shared.ring) {}

    TT_DEVICE void start(const WorkTile& work) { seen_ = steps_of(work, kHalf); }

    // P V for the block before `step`, and Q K^T for that one.
    TT_DEVICE void take_turn(int step, int steps) {
      if (step > 0) add_values(step - 1);
      if (step < steps) return score(step);
      await(own_.o.empty[0], tiles_++ - 1);
      ptx::commit<kClusterSize>(own_.o.full[0]);
    }

   private:
    TT_DEVICE bool sees(int step) const { return step >= seen_.begin && step < seen_.end; }

    TT_DEVICE void score(int step) {
      if (sees(step) && step == seen_.begin) await(own_.q.full[0], loaded_tiles_++);
      ring_.template use<KeySlice, kKeySlices>(
          [&](KeySlice keys, int column) {
            if (sees(step))
              start_mma<kClusterSize, kLanes>(scores_column(kHalf), queries_, column, keys, false);
          },
          kHalf == 1);
      if (!sees(step)) return;
      ptx::commit<kClusterSize>(own_.s_full);
      if (step == seen_.end - 1) ptx::commit<kClusterSize>(own_.q.empty[0]);
    }

    TT_DEVICE void add_values(int step) {
      if (step == seen_.begin) await(own_.o.empty[0], tiles_ - 1);
      const auto probs = [](int key) -> u32 { return scores_column(kHalf) + key / 2; };
      ring_.template use<ValueSlice, kValueSlices>(
          [&](ValueSlice values, int key) {
            if (!sees(step)) return;
            await(own_.p_full[key / kSliceDepth], blocks_);
            start_mma<kClusterSize, kLanes>(output_column(kHalf), probs, key, values,
                                            step > seen_.begin);
          },
          kHalf == 1);
      blocks_ += sees(step);
    }

    Half& own_;
    Queries queries_;
    Ring ring_;
    Range seen_;
    u32 tiles_ = 0;
    u32 loaded_tiles_ = 0;
    u32 blocks_ = 0;
  };

  static TT_DEVICE void multiply(Shared& shared) {
    Multiplier<0> first(shared);
    Multiplier<1> second(shared);
    WorkTileReader(shared.scheduler).for_each([&](const WorkTile& work) {
      if (rank_in<kClusterSize>() != 0) return;
      first.start(work);
      second.start(work);
#pragma unroll 1
      for (int step = 0, steps = ptx::uniform(work.steps); step <= steps; ++step) {
        first.take_turn(step, steps);
        second.take_turn(step, steps);
      }
    });
  }

  static TT_DEVICE void take_softmax(const ForwardParams& params, Shared& shared, int half) {
    using Softmax = RowSoftmax<kElement, kValueDim>;
    constexpr int kSpans = kBlockColumns / Span::kColumns;
    constexpr int kSliceSpans = kSpans / kValueSlices;
    Half& own = shared.halves[half];
    const u32 tmem = own_lanes(scores_column(half));
    const int lane = threadIdx.x % kLanes;
    u32 tiles = 0;
    u32 blocks = 0;
    WorkTileReader(shared.scheduler).for_each([&](const WorkTile& work) {
      const Band& band = work.sequence.band;
      const int warp_row = ptx::uniform(first_row(work, half) + lane);
      const Range plain = band.keys_seen_by_all({warp_row, warp_row + kWarpThreads});
      const Range steps = steps_of(work, half);
      Softmax softmax(params.scores.to_log2, {own_lanes(output_column(half))});
      typename Softmax::Carried carry;
      Parts<kBlockColumns / kMmaDepth> parts;
#pragma unroll 1
      for (int step = steps.begin; step < steps.end; ++step) {
        const int key = work.top_column - step * kBlockColumns;
        const bool at_edge = ptx::any_lane(key < plain.begin || key + kBlockColumns > plain.end);
        await(own.s_full, blocks++);
        if (parts.next(params.schedule.part_steps)) [[unlikely]]
          softmax.end_part(carry, parts.first(params.schedule.part_steps), false);
        Span scores[kSpans];
        read_tmem(scores, tmem);
        if (at_edge) mask(scores, key, band.keys_of(warp_row + ptx::lane()));
        softmax.follow(scores, max_of(scores), [&] { return step > steps.begin; });
        Span::Packed probs[kSpans];
#pragma unroll
        for (int i = 0; i < kSpans; ++i) {
          probs[i] = softmax.template exponentiate<kSharesExponentials>(scores[i]);
          ptx::store_tmem(tmem + i * Span::kColumns / 2, probs[i].pairs);
          if (i % kSliceSpans < kSliceSpans - 1) continue;
          ptx::wait_for_tmem_stores();
          tell_leader<kClusterSize>(own.p_full[i / kSliceSpans]);
        }
        softmax.count_rounded(probs);
      }
      if (parts.many(params.schedule.part_steps)) [[unlikely]] {
        await(own.o.full[0], tiles);
        softmax.end_part(carry, false, true);
      }

      Totals<1> totals = softmax.finish([](float sum) { return sum; });
      settle(totals, work.sequence, work.head, params.sinks);
      const int row = warp_row + ptx::lane();
      if (params.lse.data != nullptr && row >= 0 && row < band.queries)
        params.lse.of(work.sequence.rows, work.head)[row] = totals.lse[0];
      await(own.factors.empty[0], tiles++ - 1);
      own.normalizers[lane] = totals.normalizer[0];
      tell_leader<1>(own.factors.full[0]);
    });
  }

  static TT_DEVICE void write_residuals(const Span& span, u8* destination, int columns) {
#pragma unroll
    for (int first = 0; first < Span::kColumns; first += 8) {
      u32 words[2] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i)
        words[i / 4] |= u32{residual_of(span.values[first + i], kElement)} << i % 4 * 8;
      if (first < columns) *reinterpret_cast<uint2*>(destination + first) = {words[0], words[1]};
    }
  }

  static TT_DEVICE void write_outputs(const ForwardParams& params, Shared& shared) {
    const int lane = threadIdx.x % kLanes;
    const UnroundedRows& unrounded = params.unrounded;
    u32 tiles = 0;
    WorkTileReader(shared.scheduler).for_each([&](const WorkTile& work) {
#pragma unroll 1
      for (int half = 0; half < kHalves; ++half) {
        Half& own = shared.halves[half];
        const int row = first_row(work, half) + lane;
        const auto row_in = [&](const auto& tensor) {
          return tensor.of(work.sequence.rows, row, work.head);
        };
        await(own.factors.full[0], tiles);
        const float normalizer = own.normalizers[lane];
        await(own.o.full[0], tiles);
        const RowSums<kValueDim> output = {own_lanes(output_column(half))};
        output.for_each(!steps_of(work, half).empty(), [&](Span& span, int column) {
          if (row < 0 || row >= work.sequence.band.queries) return;
          const int columns = params.out.columns - column;
          span.scale(normalizer);
          if (unrounded.residual.data != nullptr)
            write_residuals(span, row_in(unrounded.residual) + column, columns);
          if (unrounded.out.data != nullptr) {
            span.write<Element::float32>(row_in(unrounded.out) + column, columns);
          } else {
            span.write<kElement>(row_in(params.out) + column, columns);
          }
        });
        tell_leader<kClusterSize>(own.o.empty[0]);
        tell_leader<1>(own.factors.empty[0]);
      }
      ++tiles;
    });
  }
};

}  // namespace truetile::kernels::sm100
