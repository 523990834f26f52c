// Multi-head latent attention over a paged cache, for 64 rows of (query, head) a block. Its items,
// loads and results are those of paged attention: see common/paged_schedule.hpp.
//
// Roles
//   Warp 0       finds items and posts them on the board.
//   Warp 1       looks up pages and loads blocks of 32 keys. In a cluster it loads half of each
//                block for both.
//   Finishers    load Q, and zero the keys past a request's end or widen an e4m3 cache. They are
//                warp 2, and for e4m3 warp 3 as well.
//   Scorer       one warpgroup: Q K^T from registers, and softmax.
//   Outputs      two warpgroups: P V, for 256 columns each.
//
// Barriers of a stage, in order
//   landed       from the loader to the finishers, for the blocks that need them
//   ring.full    to the scorer
//   weighed      to the outputs, which can now rescale
//   turns        to the outputs again, once the next Q K^T is issued, so that P V fills the tensor
//                cores during the next softmax
//   ring.empty   back to whoever writes the stages, in both blocks of a cluster
//
// Budgets
//   Registers    Two thirds of Q take 96 of the scorer's 144, and O 128 of an output thread's 160.
//                No operand of a wgmma can lie in the first 24, so neither has more to give.
//   Shared       24 KiB for the rest of Q, and 144 to 198 for stages. P has no place of its own.
#pragma once

#include "sm90/block.cuh"
#include "sm90/mla/output.cuh"
#include "sm90/mla/scorer.cuh"
#include "sm90/paged/head_start.cuh"

namespace truetile::kernels::sm90 {

template <MlaConfig kConfig>
class MlaDecode {
 public:
  static TT_DEVICE void run(const MlaParams& params) {
    Shared& shared = shared_memory<Shared>();
    const auto set_up = [&] {
      if (params.piece_rows >= kFewestTmaRows) ptx::prefetch_map(params.cache.map);
      shared.init();
    };
    const auto produce = [&](int warp) {
      if (warp == 0) post_items<kConfig.tile()>(params, shared.board);
      if (warp == 1) load(params, shared);
      if (warp >= 2 && warp < 2 + kFinishers) finish(params, shared);
    };
    run_roles<kConfig>(
        set_up, produce,
        [&](int warp) {
          if (warp < 4) {
            ptx::grow_registers<kConfig.scorer_registers>();
            MlaScorer<kConfig>(params, shared, warp).run();
          } else {
            ptx::grow_registers<kConfig.output_registers>();
            MlaOutput<kConfig>(params, shared, warp - 4).run();
          }
        },
        [&] {
          prefetch_first_keys<kConfig.tile(), 2 * kMlaKeys>(params, shared.board.guess,
                                                            params.cache);
        });
  }

 private:
  using Shared = MlaShared<kConfig>;
  static constexpr int kFinishers = Shared::kFinishers;
  static_assert(sizeof(Shared) <= kConfig.shared_bytes());

  static TT_DEVICE void load(const MlaParams& params, Shared& shared) {
    with_way_of_loading(params, [&]<bool kByRows> {
      auto blocks = shared.supply();
      ItemCursor(shared.board).for_each([&](Item& item) {
#pragma unroll 1
        for (int i = ptx::uniform(item.steps) > 0 ? kQueryStages : 0; i > 0; --i)
          blocks.leave_stage();
        blocks.template load<kByRows>(params, params.cache, item, shared.row_addresses,
                                      &shared.board.wanted);
      });
    });
  }

  static TT_DEVICE void finish(const MlaParams& params, Shared& shared) {
    auto blocks = shared.supply();
    ItemCursor(shared.board).for_each([&](const Item& item) {
      if (ptx::uniform(item.steps) == 0) return;
#pragma unroll 1
      for (int first = 0; first < kWarpgroupRows; first += kMlaKeys)
        blocks.fill_stage([&](MlaStage& stage) { copy_queries(params, item, first, stage); });
      int seen = blocks.first_seen(item).end;
#pragma unroll 1
      for (int left = ptx::uniform(item.steps); left > 0; --left, seen += kMlaKeys)
        blocks.template finish_block<kFinishers>({0, seen}, params.piece_rows < kFewestTmaRows);
    });
  }

  // A lane finds a row, and eight copy it together. Rows that do not exist are zero.
  static TT_DEVICE void copy_queries(const MlaParams& params, const Item& item, int first_row,
                                     MlaStage& stage) {
    const u32 lane = ptx::fresh_lane();
    const auto [token, head, exists] =
        PackedRows(item, Shared::first_row(item), params.schedule.heads.group)[first_row + lane];
    const u32 existing = ptx::lanes_where(exists);
    const i64 nope = params.q_nope.strides.of(item.request, token, head);
    const i64 pe = params.q_pe.strides.of(item.request, token, head);
    const u32 column = lane % 8 * 8;
#pragma unroll 1
    for (int first = 0; first < kMlaKeys; first += 4 * kFinishers) {
      const u32 row = first + thread_among<kFinishers>() / 8;
      const bool present = existing >> row & 1;
      const auto start = stage.place(row, column);
      const u16* const latent = params.q_nope.data + ptx::from_lane(nope, row) + column;
      const u16* const rotary = params.q_pe.data + ptx::from_lane(pe, row) + column;
#pragma unroll
      for (int skipped = 0; skipped < kLatentColumns; skipped += stage.kPanelColumns)
        ptx::copy_chunk(start.further(skipped), latent + skipped, present);
      ptx::copy_chunk(start.further(kLatentColumns), rotary, present);
    }
  }
};

}  // namespace truetile::kernels::sm90
