// Attention over a paged cache, for prefill and decode alike: see common/paged_schedule.hpp.
//
// Roles
//   Warp 0       draws items and posts them on the board.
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
// Budgets are the forward kernel's, with more stages in place of its staging for O. The loaders and
// the finisher share their schedulers with softmax, so each of their instructions counts.
#pragma once

#include "sm90/block.cuh"
#include "sm90/paged/consumer.cuh"
#include "sm90/paged/finish_block.cuh"
#include "sm90/paged/page_loader.cuh"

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
      if (warp == 0) post_items<kKeys>(params, shared.board);
      if (warp == 1) load<true>(params, shared);
      if (warp == 2) load<false>(params, shared);
      if (warp >= (kFp8 ? 4 : 3)) finish(shared, params.piece_rows < kFewestTmaRows);
    };
    run_roles<kConfig>(set_up, produce, [&](int warp) {
      PagedConsumer<kConfig, Shared>(params, shared, warp).run();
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
    RowAddresses row_addresses[2];
    ItemBoard board;
    RingBarriers<kLandingStages> k_landed;
    RingBarriers<kLandingStages> v_landed;
    RingBarriers<kStages> k_ring;
    RingBarriers<kStages> v_ring;
  };
  static_assert(sizeof(Shared) == kConfig.shared_bytes() && sizeof(Shared) <= kMaxSharedBytes);

  // The stages and barriers of the keys or of the values.
  template <bool kOfKeys>
  struct Side {
    Shared& shared;
    RingCursor<kLandingStages> landed{kOfKeys ? shared.k_landed : shared.v_landed};
    RingCursor<kStages> ring{kOfKeys ? shared.k_ring : shared.v_ring};

    TT_DEVICE auto& tile() const {
      if constexpr (kOfKeys)
        return shared.k[ring.stage()];
      else
        return shared.v[ring.stage()];
    }

    TT_DEVICE auto& landing_tile() const {
      if constexpr (!kFp8)
        return tile();
      else if constexpr (kOfKeys)
        return shared.k_codes[landed.stage()];
      else
        return shared.v_codes[landed.stage()];
    }

    // `seen` are the rows of the block that hold keys of the item.
    static TT_DEVICE bool needs_zeros(Range seen) {
      return !kFp8 && !kOfKeys && (seen.begin > 0 || seen.end < kKeys);
    }

    // Other blocks go straight from the loader to the consumers.
    static TT_DEVICE bool needs_finishing(Range seen, bool by_rows) {
      return kFp8 || by_rows || needs_zeros(seen);
    }

    TT_DEVICE void advance(bool finished) {
      if (finished) landed.advance();
      ring.advance();
    }
  };

  template <bool kOfKeys>
  static TT_DEVICE void load(const PagedParams& params, Shared& shared) {
    if (params.piece_rows >= kFewestTmaRows) {
      load_items<kOfKeys, false>(params, shared);
    } else {
      load_items<kOfKeys, true>(params, shared);
    }
  }

  template <bool kOfKeys, bool kByRows>
  static TT_DEVICE void load_items(const PagedParams& params, Shared& shared) {
    constexpr int kStepsToDraw = 3;  // before an item's end: enough to hide the round trips
    Side<kOfKeys> side = {shared};
    ItemCursor(shared.board).for_each([&](Item& item) {
      PageLoader<kKeys, kConfig.cache_element_bytes(), kByRows> loader(
          params, kOfKeys ? params.k : params.v, item, shared.row_addresses[kOfKeys]);
      int left = ptx::uniform(item.steps);
      int key = ptx::uniform(item.top_key);
      const Range keys = {ptx::uniform(item.keys.begin), ptx::uniform(item.keys.end)};
      const int draw_at = smaller(left, kStepsToDraw);
      if (left > 0) loader.look_up(key);
#pragma unroll 1
      for (;; key -= kKeys, --left) {
        if (kOfKeys && left == draw_at) shared.board.wanted.arrive(ptx::lane() == 0);
        if (left == 0) break;
        kFp8 ? side.landed.wait_until_empty() : side.ring.wait_until_empty();
        const bool finished = side.needs_finishing({keys.begin - key, keys.end - key}, kByRows);
        loader.load(side.landing_tile(), finished ? side.landed.full() : side.ring.full(), [&] {
          if (left > 1) loader.look_up(key - kKeys);
        });
        side.advance(finished);
      }
    });
  }

  template <bool kOfKeys>
  static TT_DEVICE void finish_block(Side<kOfKeys>& side, Range seen, bool by_rows) {
    const bool finishes = side.needs_finishing(seen, by_rows);
    if (finishes) {
      side.landed.wait_until_full();
      if constexpr (kFp8) {
        side.ring.wait_until_empty();
        widen_rows(side.landing_tile(), side.tile(), seen);
      }
      if (side.needs_zeros(seen)) zero_rows_outside(side.tile(), seen);
      ptx::fence_async_proxy();
      __syncwarp();
      side.ring.full().arrive(ptx::lane() == 0);
      if constexpr (kFp8) side.landed.empty().arrive(ptx::lane() == 0);
    }
    side.advance(finishes);
  }

  // In the order in which the consumers need the blocks: V runs one behind K.
  static TT_DEVICE void finish(Shared& shared, bool by_rows) {
    Side<true> keys = {shared};
    Side<false> values = {shared};
    ItemCursor(shared.board).for_each([&](const Item& item) {
      const int steps = ptx::uniform(item.steps);
      Range seen = {ptx::uniform(item.keys.begin - item.top_key),
                    ptx::uniform(item.keys.end - item.top_key)};
#pragma unroll 1
      for (int step = 0; step <= steps; ++step, seen = {seen.begin + kKeys, seen.end + kKeys}) {
        if (step < steps) finish_block(keys, seen, by_rows);
        if (step > 0) finish_block(values, {seen.begin - kKeys, seen.end - kKeys}, by_rows);
      }
    });
  }
};

}  // namespace truetile::kernels::sm90
