// Attention over a paged cache, for prefill and decode alike: see common/paged_schedule.hpp.
//
// Roles
//   Warp 0       finds items and posts them on the board.
//   Warps 1, 2   look up pages, and load the blocks of K and of V.
//   Finisher     makes the blocks that need it fit for the tensor cores (finish_block.cuh). It is
//                warp 3, or for an e4m3 cache a whole further warpgroup.
//   Consumers    two warpgroups with 64 packed rows each, which load their own Q. In a decode only
//                the second has rows.
//
// Barriers
//   board               the items, and the K loader's wish for the next
//   k_landed, v_landed  from the loaders to the finisher, and for an e4m3 cache back again
//   k_ring, v_ring      from a loader or the finisher to the consumers, and back
//
// Budgets are the forward kernel's, with staging for O where there is room. The loaders and
// the finisher share their schedulers with softmax, so each of their instructions counts.
#pragma once

#include "sm90/block.cuh"
#include "sm90/paged/consumer.cuh"
#include "sm90/paged/head_start.cuh"
#include "sm90/paged/supply.cuh"

namespace truetile::kernels::sm90 {

template <PagedConfig kConfig>
class PagedAttention {
 public:
  static TT_DEVICE void run(const PagedParams& params) {
    Shared& shared = shared_memory<Shared>();
    const auto set_up = [&] {
      if (params.piece_rows >= kFewestTmaRows) {
        ptx::prefetch_map(params.k.map);
        ptx::prefetch_map(params.v.map);
      }
      shared.board.init(2 + kFinishers + 4 * kConfig.warpgroups);
      shared.k_landed.init(kFinishers);
      shared.v_landed.init(kFinishers);
      shared.k_ring.init(kConfig.warpgroups, kFinishers);
      shared.v_ring.init(kConfig.warpgroups, kFinishers);
    };
    const auto produce = [&](int warp) {
      if (warp == 0) post_items<kConfig.tile()>(params, shared.board);
      if (warp == 1) load<true>(params, shared);
      if (warp == 2) load<false>(params, shared);
      if (warp >= (kFp8 ? 4 : 3)) finish(shared, params.piece_rows < kFewestTmaRows);
    };
    run_roles<kConfig>(
        set_up, produce,
        [&](int warp) { PagedConsumer<kConfig, Shared>(params, shared, warp).run(); },
        [&] {
          prefetch_first_keys<kConfig.tile(), kKeys>(params, shared.board.guess, params.k,
                                                     params.v);
        });
  }

 private:
  static constexpr ForwardConfig kForward = kConfig.forward;
  static constexpr bool kFp8 = kConfig.fp8();
  static constexpr int kKeys = kForward.block_keys;
  static constexpr int kStages = kForward.stages;
  static constexpr int kLandingStages = kFp8 ? kConfig.fp8_stages : kStages;
  static constexpr int kFinishers = kFp8 ? 4 : 1;  // warps

  struct NoCodes {};
  struct Codes {
    SharedTile<kKeys, kForward.head_dim / 2> k_codes[kLandingStages];
    SharedTile<kKeys, kForward.value_dim / 2> v_codes[kLandingStages];
  };

  struct Shared : Either<kFp8, Codes, NoCodes> {
    SharedTile<kWarpgroupRows, kForward.head_dim> q[kConfig.warpgroups];
    SharedTile<kKeys, kForward.head_dim> k[kStages];
    SharedTile<kKeys, kForward.value_dim> v[kStages];
    RowAddresses<kKeys> row_addresses[2];
    ItemBoard board;
    RingBarriers<kLandingStages> k_landed;
    RingBarriers<kLandingStages> v_landed;
    RingBarriers<kStages> k_ring;
    RingBarriers<kStages> v_ring;
  };
  static_assert(sizeof(Shared) +
                        kForward.block_queries() * kForward.staging_columns * kElementBytes <=
                    kConfig.shared_bytes() &&
                kConfig.shared_bytes() <= kMaxSharedBytes);

  template <bool kOfKeys>
  static TT_DEVICE auto supply(Shared& shared) {
    const auto of = [](auto&... parts) { return supply_of<kConfig.tile()>(parts..., !kOfKeys); };
    if constexpr (kFp8 && kOfKeys)
      return of(shared.k, shared.k_ring, shared.k_codes, shared.k_landed);
    else if constexpr (kFp8)
      return of(shared.v, shared.v_ring, shared.v_codes, shared.v_landed);
    else if constexpr (kOfKeys)
      return of(shared.k, shared.k_ring, shared.k, shared.k_landed);
    else
      return of(shared.v, shared.v_ring, shared.v, shared.v_landed);
  }

  template <bool kOfKeys>
  static TT_DEVICE void load(const PagedParams& params, Shared& shared) {
    with_way_of_loading(params, [&]<bool kByRows> {
      auto blocks = supply<kOfKeys>(shared);
      ItemCursor(shared.board).for_each([&](Item& item) {
        blocks.template load<kByRows>(params, kOfKeys ? params.k : params.v, item,
                                      shared.row_addresses[kOfKeys],
                                      kOfKeys ? &shared.board.wanted : nullptr);
      });
    });
  }

  // In the order in which the consumers need the blocks: V runs one behind K.
  static TT_DEVICE void finish(Shared& shared, bool by_rows) {
    auto keys = supply<true>(shared);
    auto values = supply<false>(shared);
    ItemCursor(shared.board).for_each([&](const Item& item) {
      const int steps = ptx::uniform(item.steps);
      Range before;
      Range seen = keys.first_seen(item);
#pragma unroll 1
      for (int step = 0; step <= steps; ++step, before = seen, seen = keys.next_seen(seen)) {
        if (step < steps) keys.template finish_block<kFinishers>(seen, by_rows);
        if (step > 0) values.template finish_block<kFinishers>(before, by_rows);
      }
    });
  }
};

}  // namespace truetile::kernels::sm90
