// Multi-head latent attention over a paged cache for Blackwell. A pair of CTAs takes 128 rows of
// (query, head), 64 each, on the work tiles, partial results and merge of paged attention.
//
// With 64 rows a CTA, an accumulator has the first half of its columns in lanes 0 to 63 and the
// second in the others. So O fits beside two blocks of scores, and two threads share each row. The
// tensor cores run S = Q K^T for one block of 128 keys, and then O += P V for the block before,
// under which its softmax runs.
//
// For S a CTA loads half of a block's keys, and for P V half of the columns of all, which are in L2
// by then. The tensor map is a sliding view of each page that ends with the request's keys, so TMA
// writes zeros in place of whatever the cache holds past them.
//
// Roles
// - Warps 0 to 3 take the softmax, and write O.
// - Warp 4 issues the MMAs.
// - Warp 5 is the KV loader, with a lane for each piece of a page. Warp 6 loads Q.
// - Warp 7 finds work tiles.
//
// Barriers
// - queries carries Q, and ring the slices of keys and values.
// - s_full[n % 2] tells the softmax that block n is scored.
// - probs carries P. A stage is empty once its P V is complete, which also lets O be read.
//
// Budgets
// - Tensor memory holds two blocks of S (64 columns each) and O (256).
// - Shared memory holds Q (72 KiB), two blocks of P (16 each) and seven slots of the ring (16
// each).
#pragma once

#include "attention/sm100_softmax.cuh"
#include "core/sm100_pipeline.cuh"
#include "mla/params.hpp"
#include "paged/epilogue.cuh"
#include "paged/sm90_tile_scheduler.cuh"

namespace truetile::kernels::sm100 {

template <MlaConfig kConfig>
class MlaDecode {
 public:
  static TT_DEVICE void run(const MlaParams& params) {
    Shared& shared = shared_memory<Shared>();
    const auto set_up = [&] {
      ptx::prefetch_map(params.cache.map);
      shared.init();
    };
    run_roles<kPair>(shared.tmem, set_up, [&](int warp) {
      if (warp < 4) Softmax(params, shared, warp).run();
      if (warp == 4) multiply(shared);
      if (warp == 5) load_cache(params, shared);
      if (warp == 6) load_queries(params, shared);
      if (warp == 7) sm90::schedule_work_tiles<kConfig.tile()>(params, shared.scheduler);
    });
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kPair = kConfig.tile().cluster_size;
  static constexpr int kRows = kConfig.tile().rows / kPair;
  static constexpr int kKeys = kConfig.tile().block_keys;
  static constexpr int kHalfKeys = kKeys / 2;
  static constexpr int kSliceColumns = 128;
  static constexpr int kMmaColumns = kPair * kSliceColumns;  // of O
  static constexpr int kSlots = 7;

  static constexpr u32 scores_column(u32 block) { return block % 2 * kHalfKeys; }
  static constexpr u32 kOutput = kKeys;

  using Queries = SharedOperand<kElement, Major::k, kRows, kMlaKeyColumns>;
  using Probs = SharedOperand<kElement, Major::k, kRows, kKeys>;
  using LatentSlice = SharedOperand<kElement, Major::k, kHalfKeys, kSliceColumns>;
  using RotarySlice = SharedOperand<kElement, Major::k, kHalfKeys, kMlaKeyColumns - kLatentColumns>;
  using ValueSlice = SharedOperand<kElement, Major::mn, kSliceColumns, kHalfKeys>;
  using Ring = RingState<kPair, kSlots, ValueSlice::Tile::kBytes>;

  struct Shared {
    typename Queries::Tile q;
    typename Probs::Tile p[2];
    Slots<kSlots, ValueSlice::Tile::kBytes> slots;
    float exchanged[2][kLanes];
    Pipeline<1> queries;
    Pipeline<kSlots> ring;
    Pipeline<2> probs;
    ptx::Mbarrier s_full[2];
    sm90::PagedTileScheduler scheduler;
    u32 tmem;

    TT_DEVICE void init() {
      queries.init(1, kPair);
      ring.init(1);
      probs.init(1, 4 * kPair);
      for (ptx::Mbarrier& barrier : s_full) barrier.init(1);
      scheduler.init(7);
    }
  };
  static_assert(sizeof(Shared) == kConfig.shared_bytes());

  static TT_DEVICE int first_row(const PagedWorkTile& work) {
    return work.row + ptx::cluster_rank() * kRows;
  }

  // Eight lanes copy a row together. Rows that do not exist are zero.
  static TT_DEVICE void load_queries(const MlaParams& params, Shared& shared) {
    PipelineState<1> state(shared.queries);
    WorkTileReader(shared.scheduler).for_each([&](const PagedWorkTile& work) {
      if (ptx::uniform(work.steps) == 0) return;
      state.wait_until_empty();
      const PackedRows rows(work, first_row(work), params.schedule.heads.group);
      const u32 column = ptx::lane() % 8 * kChunkColumns;
#pragma unroll 1
      for (int row = ptx::lane() / 8; row < kRows; row += kWarpThreads / 8) {
        const auto [token, head, exists] = rows[row];
        const auto source = [&](const QueryRows& part) {
          return part.data + part.strides.of(work.request, token, head) + column;
        };
        const auto start = shared.q.place(row, column);
#pragma unroll
        for (int skipped = 0; skipped < kLatentColumns; skipped += shared.q.kPanelColumns)
          ptx::copy_chunk(start.further(skipped), source(params.q_nope) + skipped, exists);
        ptx::copy_chunk(start.further(kLatentColumns), source(params.q_pe), exists);
      }
      ptx::wait_for_copies();
      ptx::fence_async_proxy();
      tell_leader<kPair>(state.full());
      state.advance();
    });
  }

  // Where the lane's piece of a block lies in the sliding view. A page id outside the pool marks
  // the work tile as broken.
  static TT_DEVICE ptx::BoxCorner find_piece(const MlaParams& params, PagedWorkTile& work,
                                             int step) {
    const int offset = ptx::lane() * params.piece_rows;
    const int key = work.top_key - step * kKeys + offset;
    if (offset >= kKeys || key >= work.keys.end) return {.row = kSlidingRows};
    const PageSlot at =
        look_up(params, params.entries + work.request.index * params.entry_strides[0], key);
    if (!at.in_pool) {
      work.request.kind = Sequence::Kind::broken;
      return {.row = kSlidingRows};
    }
    const int rows = min(params.page_size.value, at.slot + work.keys.end - key);
    const Placement page = Placement::packed({0, rows});
    return {0, page.origin + static_cast<int>(at.slot), static_cast<int>(at.id), page.batch};
  }

  static TT_DEVICE void load_cache(const MlaParams& params, Shared& shared) {
    Ring ring(shared.slots, shared.ring);
    const int rank = ptx::cluster_rank();
    const auto load = [&]<class Slice>(ptx::BoxCorner piece, int half, int column) {
      const u32 row = ptx::lane() * params.piece_rows - half * kHalfKeys;
      piece.column = column;
      ring.template fill<Slice>(
          [&](Slice slice, ptx::Mbarrier& loaded) {
            if (row < kHalfKeys) slice.template load<kPair>(params.cache.map, piece, loaded, row);
            __syncwarp();
          },
          ptx::lane() == 0);
    };
    WorkTileReader(shared.scheduler).for_each([&](PagedWorkTile& work) {
      ptx::BoxCorner piece = {};
#pragma unroll 1
      for (int step = 0, steps = ptx::uniform(work.steps); step <= steps; ++step) {
        const ptx::BoxCorner previous = piece;
        if (step < steps) {
          piece = find_piece(params, work, step);
          __syncwarp();
#pragma unroll 1
          for (int column = 0; column < kLatentColumns; column += kSliceColumns)
            load.template operator()<LatentSlice>(piece, rank, column);
          load.template operator()<RotarySlice>(piece, rank, kLatentColumns);
        }
#pragma unroll 1
        for (int i = 0; i < (step > 0 ? 4 : 0); ++i)
          load.template operator()<ValueSlice>(previous, i % 2,
                                               i / 2 * kMmaColumns + rank * kSliceColumns);
      }
    });
  }

  static TT_DEVICE void multiply(Shared& shared) {
    Ring ring(shared.slots, shared.ring);
    PipelineState<2> probs(shared.probs);
    u32 tiles = 0;
    u32 scored = 0;
    const auto score = [&] {
      const auto add = [&](auto keys, int column) {
        start_mma<kPair, kRows>(scores_column(scored), Queries{shared.q.address()}, column, keys,
                                false);
      };
      ring.template use<LatentSlice, kLatentColumns / kSliceColumns>(add);
      ring.template use<RotarySlice, 1>([&](RotarySlice keys, int) { add(keys, kLatentColumns); });
      ptx::commit<kPair>(shared.s_full[scored++ % 2]);
    };
    const auto add_values = [&](bool adds) {
      await(probs.full(), probs.parity());
#pragma unroll
      for (int column = 0; column < kLatentColumns; column += kMmaColumns) {
        ring.template use<ValueSlice, 2>([&](ValueSlice values, int key) {
          start_mma<kPair, kRows>(kOutput + column / 2, Probs{shared.p[probs.stage()].address()},
                                  key, values, adds);
        });
      }
      ptx::commit<kPair>(probs.empty());
      probs.advance();
    };
    WorkTileReader(shared.scheduler).for_each([&](const PagedWorkTile& work) {
      const int steps = ptx::uniform(work.steps);
      if (steps == 0 || ptx::cluster_rank() != 0) return;
      await(shared.queries.full[0], tiles++);
#pragma unroll 1
      for (int step = 0; step <= steps; ++step) {
        if (step < steps) score();
        if (step == steps - 1) ptx::commit<kPair>(shared.queries.empty[0]);
        if (step > 0) add_values(step > 1);
      }
    });
  }

  class Softmax {
   public:
    TT_DEVICE Softmax(const MlaParams& params, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp), probs_(shared.probs) {}

    TT_DEVICE void run() {
      WorkTileReader(shared_.scheduler).for_each([&](const PagedWorkTile& work) {
        const PackedRows rows(work, first_row(work) + warp_ % 2 * kWarpThreads,
                              params_.schedule.heads.group);
        const RowSums<kOwnColumns> output = {own_lanes(kOutput)};
        const Totals<1> totals =
            attend(work, work.request.band.keys_of(rows[ptx::lane()].token), output);
        RowEnd end[1];
        write_statistics(params_, work, rows, totals, params_.cache.scale, end);
        output.for_each(ptx::uniform(work.steps) > 0, [&](Span& span, int own) {
          span.scale(end->factor);
          if (end->exists)
            write(span, *end,
                  own / kSliceColumns * kMmaColumns + half() * kSliceColumns + own % kSliceColumns);
        });
      });
    }

   private:
    static constexpr int kOwnColumns = kLatentColumns / 2;
    static constexpr int kSpans = kHalfKeys / Span::kColumns;

    TT_DEVICE int half() const { return warp_ / 2; }

    // What the other thread of the row passes.
    TT_DEVICE float exchange(float value) {
      float* const values = shared_.exchanged[exchanges_++ % 2];
      values[threadIdx.x] = value;
      ptx::named_barrier_sync(1 + warp_ % 2, 2 * kWarpThreads);
      return values[threadIdx.x ^ kRows];
    }

    // Until the P V of the last block that was handed over is complete.
    TT_DEVICE void wait_for_output() const {
      const u32 last = probs_.count() - 1;
      await(shared_.probs.empty[last % 2], last / 2);
    }

    TT_DEVICE Totals<1> attend(const PagedWorkTile& work, Range seen, RowSums<kOwnColumns> output) {
      const u32 part_steps = params_.part_steps;
      const int steps = ptx::uniform(work.steps);
      const float scale = params_.scale * value_of(params_.cache.scale, 0, 0);
      RowSoftmax<kElement, kOwnColumns> softmax(params_.scales_first ? kLog2E : scale * kLog2E,
                                                output);
      typename RowSoftmax<kElement, kOwnColumns>::Carried carry;
      Parts<kKeys / kMmaDepth> parts;
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        if (parts.next(part_steps)) [[unlikely]] {
          wait_for_output();
          softmax.end_part(carry, parts.first(part_steps), false);
        }
        Span scores[kSpans];
        await(shared_.s_full[probs_.stage()], probs_.parity());
        read_tmem(scores, own_lanes(scores_column(probs_.count())));
        if (params_.scales_first) {
          for (Span& span : scores) span.scale(scale);
        }
        const int key = work.top_key - step * kKeys + half() * kHalfKeys;
        if (ptx::any_lane(key + kHalfKeys > seen.end)) mask(scores, key, seen);
        const float top = max_of(scores);
        softmax.follow(scores, ptx::max_or_nan(top, top, exchange(top)), [&] {
          if (step > 0) wait_for_output();
          return step > 0;
        });
        Span::Packed probs[kSpans];
#pragma unroll
        for (int i = 0; i < kSpans; ++i) probs[i] = softmax.exponentiate(scores[i]);
        hand_over(probs);
        softmax.count_rounded(probs);
      }
      if (steps > 0) wait_for_output();
      if (parts.many(part_steps)) [[unlikely]]
        softmax.end_part(carry, false, true);
      return softmax.finish([&](float sum) { return sum + exchange(sum); });
    }

    TT_DEVICE void hand_over(const Span::Packed (&probs)[kSpans]) {
      probs_.wait_until_empty();
      const auto row = shared_.p[probs_.stage()].place(threadIdx.x % kRows, 0);
#pragma unroll
      for (int key = 0; key < kHalfKeys; key += kChunkColumns) {
        const u32* const words = probs[key / Span::kColumns].pairs + key % Span::kColumns / 2;
        ptx::store_four_words(row.further(key) + half() * Probs::Tile::kPanelBytes,
                              {words[0], words[1], words[2], words[3]});
      }
      ptx::fence_async_proxy();
      tell_leader<kPair>(probs_.full());
      probs_.advance();
    }

    static TT_DEVICE void write(const Span& span, const RowEnd& end, int column) {
      if (!end.partial)
        return span.write<kElement>(static_cast<u16*>(end.destination) + column, Span::kColumns);
      Span ordered;
#pragma unroll
      for (int i = 0; i < Span::kColumns; ++i) ordered.values[place_in_quads(i)] = span.values[i];
      float* const row = static_cast<float*>(end.destination) + 2 * column;
#pragma unroll
      for (int i = 0; i < Span::kColumns; i += 4) {
        const float* const four = ordered.values + i;
        *reinterpret_cast<float4*>(row + i + i / kPartialChunk * kPartialChunk) = {
            four[0], four[1], four[2], four[3]};
      }
    }

    const MlaParams& params_;
    Shared& shared_;
    int warp_;
    PipelineState<2> probs_;
    u32 exchanges_ = 0;
  };
};

}  // namespace truetile::kernels::sm100
