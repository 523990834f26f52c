// Attention backward for Blackwell: all three gradients in one persistent kernel, on pairs of CTAs.
//
// Each CTA keeps 128 keys, and blocks of 128 queries stream past. A block takes five GEMMs:
//   S^T = K Q^T    dP^T = V dO^T    dV += P^T dO    dK += dS^T Q    dQ = dS K
// The first four have a lane for each key, so P and dS stay in tensor memory. dQ sums over the keys
// of both CTAs, each of which takes 64 of the queries. That halves the additions to the float32
// sums in global memory, and half of dS crosses to the other CTA for it.
//
// The tensor cores run one block's S, then dK and dQ of the block before, under which P is made,
// and then dP and dV. dS is made under those and the next S.
//
// Roles
// - Warps 0 to 7 make P and dS, and write dK and dV. Two threads share a key. Each takes 32 queries
//   of either half of a block, and overwrites only columns that it has read itself.
// - Warps 8 to 11 add dQ to its sums by TMA.
// - Warp 12 issues the MMAs. One thread of warp 13 fetches work tiles and loads by TMA.
// - Warp 14 copies the statistics, and warp 15 tells the leader when the CTA's dS has landed.
//
// Barriers
// - residents carries K and V, ring the slices of Q and dO, and statistics those of a block.
// - s_full, dp_full, dq_full and gradients_full follow the MMAs.
// - s_read, dp_read and dq_read free columns, and p_full and ds_full announce operands.
// - ds_landed counts the CTA's half of dS, from both CTAs. ds_shared passes that on to the leader.
//
// Budgets
// - Tensor memory: dV and dK take 256 or 320 columns, and the other 256 or 192 are shared.
//
//     column    0       64      128     192     256
//     dim 128   |P  S   |  dQ   |   dP  | dS    |      S and dP take 128 each
//     dim 192   |P  S   |dP  dQ | dS    |              dP starts in the middle of S, and dQ takes
//     96
//
//   So at dim 192 dP comes last, when dQ has been read, and the next S waits until half of it is.
// - Shared memory holds K twice, V, dS, the ring and dQ on its way out.
// - A thread that makes P and dS has 160 registers, of which P takes 64.
#pragma once

#include "attention/scores.cuh"
#include "attention/sm100_params.hpp"
#include "attention/sm100_softmax.cuh"
#include "attention/sm100_tile_scheduler.cuh"

namespace truetile::kernels::sm100 {

template <BackwardConfig kConfig>
class AttentionBackward {
 public:
  static TT_DEVICE void run(const BackwardParams& params) {
    Shared& shared = shared_memory<Shared>();
    const auto set_up = [&] {
      ptx::prefetch_map(params.k);
      ptx::prefetch_map(params.q);
      shared.init();
    };
    run_roles<kPair>(shared.tmem, set_up, [&](int warp) {
      if (warp < 8) {
        ptx::grow_registers<160>();
        Differentiator(params, shared, warp / 4).run();
      } else if (warp < 12) {
        add_query_gradients(params, shared, warp % 4);
      } else {
        ptx::shrink_registers<64>();
        if (warp == 12) multiply(params, shared);
        if (warp == 13) load(params, shared);
        if (warp == 14) copy_statistics(params, shared);
        if (warp == 15) relay(params, shared);
      }
    });
  }

 private:
  static constexpr Element kElement = kConfig.element;
  static constexpr int kPair = kConfig.cluster_size;
  static constexpr int kHeadDim = kConfig.head_dim;
  static constexpr int kValueDim = kConfig.value_dim;
  static constexpr int kHalfBlock = kBlockColumns / kPair;
  static constexpr int kPairKeys = kPair * kLanes;

  static constexpr bool kCramped = kHeadDim > 128;
  static constexpr u32 kScores = 0;
  static constexpr u32 kDq = kHalfBlock;
  static constexpr u32 kDp = kCramped ? kHalfBlock : kBlockColumns;
  static constexpr u32 kDs = kDp + kHalfBlock;
  static constexpr u32 kDv = kDp + kBlockColumns;
  static constexpr u32 kDk = kDv + kValueDim;
  static_assert(kDk + kHeadDim == ptx::kTmemColumns);

  using Keys = SharedOperand<kElement, Major::k, kLanes, kHeadDim>;
  using Values = SharedOperand<kElement, Major::k, kLanes, kValueDim>;
  using KeyColumns = SharedOperand<kElement, Major::mn, kHeadDim / kPair, kPairKeys>;
  using RowSlice = SharedOperand<kElement, Major::k, kHalfBlock, kSliceDepth>;  // of Q or dO
  using QueryColumns =
      SharedOperand<kElement, Major::mn, kHeadDim / kPair, kConfig.column_slice_depth()>;
  using DoutColumns = SharedOperand<kElement, Major::mn, kValueDim / kPair, kSliceDepth>;
  using Ring = RingState<kPair, kConfig.slots(), kConfig.slot_bytes>;
  using SumsPanel = SmemTile<Element::float32, kWarpThreads, kSumPanelColumns>;

  // Without a swizzle, so that a warp's keys make one store of 512 adjacent bytes.
  struct alignas(1024) SharedDs {
    uint4 chunks[kHalfBlock / kChunkColumns][kPairKeys];
  };

  struct Statistics {
    ColumnValues<kBlockColumns> log_sums;
    ColumnValues<kBlockColumns> shifts;
  };

  struct Shared {
    typename Keys::Tile k;
    typename KeyColumns::Tile k_columns;
    typename Values::Tile v;
    SharedDs ds;
    Slots<kConfig.slots(), kConfig.slot_bytes> slots;
    SumsPanel sums[4][kConfig.staged_panels()];
    Statistics blocks[2];
    Pipeline<1> residents;
    Pipeline<kConfig.slots()> ring;
    Pipeline<2> statistics;
    ptx::Mbarrier s_full, dp_full, dq_full, gradients_full;
    ptx::Mbarrier s_read, dp_read, dq_read, p_full, ds_full, ds_landed, ds_shared;
    TileScheduler<kPair, kLanes, kBlockColumns, Anchor::first_row> scheduler;
    u32 tmem;

    TT_DEVICE void init() {
      residents.init(1);
      ring.init(1);
      statistics.init(8, kWarpThreads);
      const auto init_all = [](int arrivals, auto&... barriers) { (barriers.init(arrivals), ...); };
      init_all(1, s_full, dp_full, dq_full, gradients_full);
      init_all(8 * kPair, s_read, dp_read, p_full, ds_full);
      dq_read.init(4 * kPair);
      ds_landed.init(8 + 1);
      ds_shared.init(kPair);
      scheduler.init_for(15);
    }
  };
  static_assert(sizeof(Shared) == kConfig.shared_bytes());

  // A work tile's blocks: for each of its query heads, the visible queries from the last down.
  struct Walk {
    struct Block {
      int head;
      int query;
    };

    const WorkTile& work;
    Range heads;

    TT_DEVICE Walk(const BackwardParams& params, const WorkTile& work)
        : work(work), heads(params.heads.query_heads(work.head)) {}

    TT_DEVICE int blocks() const { return heads.size() * work.steps; }

    TT_DEVICE Block operator[](u32 index) const {
      const int head = index / work.steps;
      return {heads.begin + head,
              work.top_column - static_cast<int>(index - head * work.steps) * kBlockColumns};
    }
  };

  // Calls `visit(walk, index)` for every block of every work tile, in a whole warp.
  static TT_DEVICE void for_each_block(const BackwardParams& params, Shared& shared, auto visit) {
    WorkTileReader(shared.scheduler).for_each([&](const WorkTile& work) {
      const Walk walk(params, work);
#pragma unroll 1
      for (int index = 0, blocks = ptx::uniform(walk.blocks()); index < blocks; ++index)
        visit(walk, index);
    });
  }

  // The order of the GEMMs, which is also that of their operands in the ring. Each gets its block.
  static TT_DEVICE void in_order(int blocks, auto s, auto dp, auto dv, auto dk, auto dq) {
#pragma unroll 1
    for (int next = 0; next <= blocks; ++next) {
      if (next < blocks) s(next);
      if (next > 0) dk(next - 1), dq(next - 1);
      if (next == blocks) break;
      if (!kCramped) dp(next);
      dv(next);
      if (kCramped) dp(next);
    }
  }

  static TT_DEVICE void load(const BackwardParams& params, Shared& shared) {
    ptx::keep_one_lane();
    Ring ring(shared.slots, shared.ring);
    PipelineState<1> residents(shared.residents);
    const int rank = ptx::cluster_rank();
    shared.scheduler.lead(params.schedule, [&](const WorkTile& work) {
      const auto load_residents = [&] {
        start_loading<kPair>(residents,
                             sizeof(shared.k) + sizeof(shared.k_columns) + sizeof(shared.v));
        ptx::BoxCorner corner = work.row_corner(work.row, params.heads.kv_head(work.head));
        Keys{shared.k.address()}.template load<kPair>(params.k, corner, residents.full());
        Values{shared.v.address()}.template load<kPair>(params.v, corner, residents.full());
        corner.row -= rank * kLanes;
        corner.column = rank * KeyColumns::extent;
        KeyColumns{shared.k_columns.address()}.template load<kPair>(params.k_by_columns, corner,
                                                                    residents.full());
        residents.advance();
      };
      const Walk walk(params, work);
      const auto stream = [&]<class Slice, int kDepth>(const TensorMap& map, int index) {
        ptx::BoxCorner corner = work.column_corner(walk[index].query, walk[index].head);
        (Slice::kFormat.major == Major::k ? corner.row : corner.column) += rank * Slice::extent;
        ring.template load<Slice, kDepth / Slice::depth>(map, corner);
      };
      in_order(
          walk.blocks(),
          [&](int block) {
            stream.template operator()<RowSlice, kHeadDim>(params.q, block);
            if (block == 0) load_residents();
          },
          [&](int block) { stream.template operator()<RowSlice, kValueDim>(params.dout, block); },
          [&](int block) {
            stream.template operator()<DoutColumns, kBlockColumns>(params.dout, block);
          },
          [&](int block) {
            stream.template operator()<QueryColumns, kBlockColumns>(params.q_by_columns, block);
          },
          [](int) {});
    });
  }

  static TT_DEVICE void copy_statistics(const BackwardParams& params, Shared& shared) {
    PipelineState<2> state(shared.statistics);
    for_each_block(params, shared, [&](const Walk& walk, int index) {
      const auto [head, query] = walk[index];
      const Statistic* const source =
          params.statistics.of(walk.work.sequence.columns, head) + query;
      const int present = walk.work.sequence.band.keys - query;
      state.wait_until_empty();
      shared.blocks[state.stage()].log_sums.start_copy(source, &Statistic::log_sum, present);
      shared.blocks[state.stage()].shifts.start_copy(source, &Statistic::shift, present);
      state.full().arrive_after_copies();
      state.advance();
    });
  }

  static TT_DEVICE void relay(const BackwardParams& params, Shared& shared) {
    u32 count = 0;
    for_each_block(params, shared, [&](const Walk&, int) {
      if (ptx::elect_one()) shared.ds_landed.arrive_expecting(sizeof(SharedDs) / kPair);
      __syncwarp();
      shared.ds_landed.wait(count++ % 2);
      ptx::fence_async_proxy();
      tell_leader<kPair>(shared.ds_shared);
    });
  }

  // Where P or dS has a query, past the first of its columns: see Differentiator.
  static constexpr u32 packed_column(int query) {
    return (query & Span::kColumns) +
           (query / kHalfBlock * Span::kColumns + query % Span::kColumns) / 2;
  }

  static TT_DEVICE void multiply(const BackwardParams& params, Shared& shared) {
    Ring ring(shared.slots, shared.ring);
    u32 tiles = 0;
    u32 first = 0;  // the number of the tile's first block
    u32 dqs = 0;
    const auto gemm = [&]<class Slice, int kDepth>(u32 d, auto a, bool adds) {
      ring.template use<Slice, kDepth / Slice::depth>(
          [&](Slice b, int depth) { start_mma<kPair, kLanes>(d, a, depth, b, adds); });
    };
    const auto s = [&](int block) {
      await(shared.dq_read, dqs - 1);
      if (kCramped) await(shared.dp_read, first + block - 1);
      gemm.template operator()<RowSlice, kHeadDim>(kScores, Keys{shared.k.address()}, false);
      ptx::commit<kPair>(shared.s_full);
    };
    const auto dp = [&](int) {
      if (kCramped) await(shared.dq_read, dqs - 1);
      gemm.template operator()<RowSlice, kValueDim>(kDp, Values{shared.v.address()}, false);
      ptx::commit<kPair>(shared.dp_full);
    };
    const auto dv = [&](int block) {
      await(shared.p_full, first + block);
      gemm.template operator()<DoutColumns, kBlockColumns>(
          kDv, [](int query) { return kScores + packed_column(query); }, block > 0);
    };
    const auto dk = [&](int block) {
      await(shared.ds_full, first + block);
      gemm.template operator()<QueryColumns, kBlockColumns>(
          kDk, [](int query) { return kDs + packed_column(query); }, block > 0);
    };
    const auto ds = [&](int key) {
      constexpr SharedTile kLayout = {Major::mn, sizeof(uint4), 8 * sizeof(uint4),
                                      sizeof(shared.ds.chunks[0])};
      return kLayout.descriptor(ptx::shared_address(&shared.ds), key * sizeof(uint4));
    };
    WorkTileReader(shared.scheduler).for_each([&](const WorkTile& work) {
      const int blocks = ptx::uniform(Walk(params, work).blocks());
      if (blocks == 0 || ptx::cluster_rank() != 0) return;
      await(shared.residents.full[0], tiles++);
      in_order(blocks, s, dp, dv, dk, [&](int block) {
        if (block + 1 < blocks) await(shared.s_read, dqs + 1);
        await(shared.dq_read, dqs - 1);
        await(shared.ds_shared, dqs++);
        start_mma<kPair, kHalfBlock, Major::mn>(kDq, ds, 0, KeyColumns{shared.k_columns.address()},
                                                false);
        ptx::commit<kPair>(shared.dq_full);
      });
      first += blocks;
      ptx::commit<kPair>(shared.residents.empty[0]);
      ptx::commit<kPair>(shared.gradients_full);
    });
  }

  // A warpgroup that makes P and dS. `side` is which 32 of every 64 queries it takes. Each goes, as
  // 16-bit pairs, into the columns of the thread's first span of S, or its second of dP.
  class Differentiator {
   public:
    TT_DEVICE Differentiator(const BackwardParams& params, Shared& shared, int side)
        : params_(params),
          shared_(shared),
          side_(side),
          tmem_(own_lanes(side * Span::kColumns)),
          statistics_(shared.statistics) {}

    TT_DEVICE void run() {
      WorkTileReader(shared_.scheduler).for_each([&](const WorkTile& work) {
        const u32 part_steps = params_.schedule.part_steps;
        const Walk walk(params_, work);
        const int blocks = ptx::uniform(walk.blocks());
        const int boost = ptx::uniform(boost_of<kElement>(work.sequence.band, true, part_steps));
        const RowSums<kValueDim / 2> dv = {own_lanes(kDv + side_ * kValueDim / 2)};
        const RowSums<kHeadDim / 2> dk = {own_lanes(kDk + side_ * kHeadDim / 2)};
        RowCarry<kValueDim / 2> dv_carry;
        RowCarry<kHeadDim / 2> dk_carry;
        Parts<kBlockColumns / kMmaDepth> parts;
#pragma unroll 1
        for (int index = 0; index < blocks; ++index, ++count_) {
          const bool ends_part = parts.next(part_steps);
          const Range seen = queries_seen(work, walk[index].query);
          Span probs[kPair];
          await(shared_.s_full, count_);
          if (ends_part) [[unlikely]]
            dv.end_part(dv_carry, parts.first(part_steps));
          make_probs(probs, seen, boost);
          await(shared_.dp_full, count_);
          if (ends_part) [[unlikely]]
            dk.end_part(dk_carry, parts.first(part_steps));
          make_ds(probs);
        }
        if (blocks > 0) await(shared_.gradients_full, tiles_++);
        const float factor =
            work.sequence.kind == Sequence::Kind::broken ? ptx::nan() : ptx::power_of_two(-boost);
        write(work, dv, parts.many(part_steps) ? &dv_carry : nullptr, factor, params_.dv);
        write(work, dk, parts.many(part_steps) ? &dk_carry : nullptr, factor * params_.scale,
              params_.dk);
      });
    }

   private:
    static TT_DEVICE int key_of(const WorkTile& work) { return work.row + threadIdx.x % kLanes; }

    // Counted from the thread's first in the block. A missing key sees none, since its dS reaches
    // dQ.
    TT_DEVICE Range queries_seen(const WorkTile& work, int first_query) const {
      const Band& band = work.sequence.band;
      const Range seen = key_of(work) < band.queries ? band.keys_of(key_of(work)) : Range{};
      first_query += side_ * Span::kColumns;
      return {seen.begin - first_query, seen.end - first_query};
    }

    TT_DEVICE ptx::Pair statistic(const ColumnValues<kBlockColumns>& values, int half,
                                  int pair) const {
      const float2* const own = values.pairs + (half * kHalfBlock + side_ * Span::kColumns) / 2;
      const float4 two = reinterpret_cast<const float4*>(own)[pair / 2];
      return pair % 2 == 0 ? ptx::Pair(two.x, two.y) : ptx::Pair(two.z, two.w);
    }

    // P is cut off at 1: see kHugeLogSum.
    TT_DEVICE void make_probs(Span (&probs)[kPair], Range seen, int boost) {
      read_tmem(probs, tmem_ + kScores, kHalfBlock);
      tell_leader<kPair>(shared_.s_read);
      statistics_.wait_until_full();
      const bool at_edge = ptx::any_lane(seen.begin > 0 || seen.end < kHalfBlock + Span::kColumns);
#pragma unroll
      for (int half = 0; half < kPair; ++half) {
#pragma unroll
        for (int i = 0; i < Span::kColumns / 2; ++i) {
          const ptx::Pair log_sum =
              statistic(shared_.blocks[statistics_.stage()].log_sums, half, i);
          const float2 deficit =
              ptx::fma(probs[half].pair(i), -params_.scores.to_log2, log_sum).halves();
          probs[half].set(i,
                          exp2({ptx::min_or_nan(-deficit.x, 0), ptx::min_or_nan(-deficit.y, 0)}));
        }
        if (kElement == Element::float16) probs[half].scale(ptx::power_of_two(boost));
        if (at_edge)
          probs[half].keep({seen.begin - half * kHalfBlock, seen.end - half * kHalfBlock}, 0);
        ptx::store_tmem(tmem_ + kScores + packed_column(half * kHalfBlock),
                        probs[half].template rounded<kElement>().pairs);
      }
      ptx::wait_for_tmem_stores();
      tell_leader<kPair>(shared_.p_full);
    }

    TT_DEVICE void make_ds(const Span (&probs)[kPair]) {
      Span::Packed ds[kPair];
#pragma unroll
      for (int half = 0; half < kPair; ++half) {
        const Span dp = read_tmem(tmem_ + kDp + half * kHalfBlock);
        if (kCramped && half == 0) tell_leader<kPair>(shared_.dp_read);
#pragma unroll
        for (int i = 0; i < Span::kColumns / 2; ++i) {
          const ptx::Pair shift = statistic(shared_.blocks[statistics_.stage()].shifts, half, i);
          ds[half].pairs[i] = ptx::pack<kElement>(probs[half].pair(i) * (dp.pair(i) + shift));
        }
      }
#pragma unroll
      for (int half = 0; half < kPair; ++half)
        ptx::store_tmem(tmem_ + kDs + packed_column(half * kHalfBlock), ds[half].pairs);
      ptx::wait_for_tmem_stores();
      tell_leader<kPair>(shared_.ds_full);
      statistics_.empty().arrive(ptx::elect_one());
      statistics_.advance();
      share(ds);
    }

    // Each half goes to the CTA that has its queries in dQ.
    TT_DEVICE void share(const Span::Packed (&ds)[kPair]) {
      constexpr int kChunks = Span::kColumns / kChunkColumns;
      const int rank = ptx::cluster_rank();
      const u32 first = ptx::shared_address(
          &shared_.ds.chunks[side_ * kChunks][rank * kLanes + threadIdx.x % kLanes]);
      shared_.dq_full.wait((count_ - 1) % 2);
#pragma unroll
      for (int i = 0; i < kPair * kChunks; ++i) {
        const int half = i / kChunks;
        const u32 address = first + i % kChunks * sizeof(shared_.ds.chunks[0]);
        const u32* const words = ds[half].pairs + i % kChunks * 4;
        if (half == rank) {
          ptx::store_four_words(address, {words[0], words[1], words[2], words[3]});
        } else {
          ptx::send_four_words(ptx::address_in_cta(address, half), words,
                               ptx::address_in_cta(shared_.ds_landed.address(), half));
        }
      }
      tell_leader<1>(shared_.ds_landed);
    }

    template <int kColumns>
    TT_DEVICE void write(const WorkTile& work, RowSums<kColumns> sums,
                         const RowCarry<kColumns>* carry, float factor,
                         const StridedRows& result) const {
      const Band& band = work.sequence.band;
      const int key = key_of(work);
      const int terms = params_.heads.terms();
      sums.for_each(ptx::uniform(work.steps) > 0, [&](Span& span, int column) {
        if (key >= band.queries) return;
        if (carry != nullptr) (*carry)[column / Span::kColumns].give_back(span.values);
        if (band.keys_of(key).empty()) span = {};  // its P is 0, but 0 * NaN is not
        span.scale(factor);
        column += side_ * kColumns;
#pragma unroll 1
        for (int term = 0; term < terms; ++term) {
          span.write<kElement>(
              result.of(work.sequence.rows, key, work.head * terms + term) + column,
              result.columns - column);
          if (term + 1 == terms) break;
#pragma unroll
          for (float& value : span.values) value -= ptx::widen(narrowed<kElement>(value), kElement);
        }
      });
    }

    const BackwardParams& params_;
    Shared& shared_;
    int side_;
    u32 tmem_;
    PipelineState<2> statistics_;
    u32 count_ = 0;  // of blocks
    u32 tiles_ = 0;
  };

  // The first 64 lanes have the first half of the columns of the CTA's queries, and the others the
  // rest.
  static TT_DEVICE void add_query_gradients(const BackwardParams& params, Shared& shared,
                                            int warp) {
    constexpr int kSpans = kHeadDim / 2 / Span::kColumns;
    constexpr int kPanels = kConfig.staged_panels();
    u32 count = 0;
    for_each_block(params, shared, [&](const Walk& walk, int index) {
      Span dq[kSpans];
      await(shared.dq_full, count++);
      read_tmem(dq, own_lanes(kDq));
      tell_leader<kPair>(shared.dq_read);
      const int boost =
          boost_of<kElement>(walk.work.sequence.band, true, params.schedule.part_steps);
#pragma unroll
      for (int i = 0; i < kSpans; ++i) {
        if (kElement == Element::float16) dq[i].scale(ptx::power_of_two(-boost));
        const SumsPanel& panel = shared.sums[warp][i % kPanels];
        ptx::wait_for_store_reads<kPanels - 1>();
        __syncwarp();
        const auto row = panel.place(ptx::fresh_lane(), 0);
#pragma unroll
        for (int column = 0; column < Span::kColumns; column += 4) {
          const auto word = [&](int offset) {
            return __float_as_uint(dq[i].values[column + offset]);
          };
          ptx::store_four_words(row.further(place_in_sums(column)),
                                {word(0), word(1), word(2), word(3)});
        }
        ptx::fence_async_proxy();
        __syncwarp();
        const auto [head, query] = walk[index];
        ptx::BoxCorner corner = walk.work.column_corner(
            query + ptx::cluster_rank() * kHalfBlock + warp % 2 * kWarpThreads, head);
        corner.column = warp / 2 * kHeadDim / 2 + i * Span::kColumns;
        if (ptx::elect_one()) {
          ptx::tma_add(params.query_sums, corner, panel.address());
          ptx::commit_stores();
        }
      }
      __syncwarp();
    });
    ptx::wait_for_store_reads<0>();
  }
};

}  // namespace truetile::kernels::sm100
