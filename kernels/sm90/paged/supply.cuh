// The way of key or value blocks from a paged cache into the consumers' stages. A loader warp
// fetches them, and those that need it pass through the finishers (finish_block.cuh).
#pragma once

#include "sm90/paged/finish_block.cuh"
#include "sm90/paged/page_loader.cuh"

namespace truetile::kernels::sm90 {

// One warp's view of it. The blocks of a 16-bit cache land in the stages themselves, and those of
// an e4m3 cache in tiles of their own, which `landed` hands back once they are widened.
template <PagedTile kTile, class Tile, int kStages, class LandingTile, int kLandingStages>
class Supply {
 public:
  static constexpr bool kFp8 = sizeof(LandingTile) < sizeof(Tile);

  TT_DEVICE Supply(Tile (&stages)[kStages], RingBarriers<kStages, kTile.cluster_blocks>& ring,
                   LandingTile (&landing)[kLandingStages], RingBarriers<kLandingStages>& landed,
                   bool holds_values)
      : stages_(stages),
        landing_(landing),
        ring_(ring),
        landed_(landed),
        holds_values_(holds_values) {}

  // The next item is asked for on `wanted`, if that is given.
  template <bool kByRows>
  TT_DEVICE void load(const PagedWork& work, const CacheSide& side, Item& item,
                      RowAddresses<kTile.block_keys>& addresses, ptx::Mbarrier* wanted) {
    constexpr int kStepsToDraw = 3;  // before an item's end: enough to hide the round trips
    PageLoader<kTile, kFp8 ? 1 : kElementBytes, kByRows> loader(work, side, item, addresses);
    int left = ptx::uniform(item.steps);
    int key = ptx::uniform(item.top_key);
    const int draw_at = smaller(left, kStepsToDraw);
    if (left > 0) loader.look_up(key);
#pragma unroll 1
    for (Range seen = first_seen(item);; key -= kKeys, --left, seen = next_seen(seen)) {
      if (wanted != nullptr && left == draw_at) wanted->arrive(ptx::lane() == 0);
      if (left == 0) break;
      kFp8 ? landed_.wait_until_empty() : ring_.wait_until_empty();
      const bool finished = needs_finishing(seen, kByRows);
      loader.load(landing_tile(), finished ? landed_.full() : ring_.full(), [&] {
        if (left > 1) loader.look_up(key - kKeys);
      });
      advance(finished);
    }
  }

  // The rows of an item's first block that hold its keys, and of the block after another.
  static TT_DEVICE Range first_seen(const Item& item) {
    return {ptx::uniform(item.keys.begin - item.top_key),
            ptx::uniform(item.keys.end - item.top_key)};
  }
  static TT_DEVICE Range next_seen(Range seen) { return {seen.begin + kKeys, seen.end + kKeys}; }

  // By `kWarps` warps, which call it for every block.
  template <int kWarps>
  TT_DEVICE void finish_block(Range seen, bool by_rows) {
    const bool finishes = needs_finishing(seen, by_rows);
    if (finishes) {
      landed_.wait_until_full();
      if constexpr (kFp8) {
        ring_.wait_until_empty();
        widen_rows<kWarps>(landing_tile(), stages_[ring_.stage()]);
      }
      if (needs_zeros(seen)) zero_rows_outside<kWarps>(stages_[ring_.stage()], seen);
      ptx::fence_async_proxy();
      __syncwarp();
      ring_.full().arrive(ptx::lane() == 0);
      if constexpr (kFp8) landed_.empty().arrive(ptx::lane() == 0);
    }
    advance(finishes);
  }

  // In place of load() and finish_block(), for a stage that the finishers fill with something else.
  // They run ahead of a 16-bit cache's stages, so the loader tells them when it is free.
  TT_DEVICE void leave_stage() {
    if constexpr (kFp8) return;
    ring_.wait_until_empty();
    landed_.full().arrive(ptx::lane() == 0);
    advance(true);
  }

  TT_DEVICE void fill_stage(auto start_copies) {
    kFp8 ? ring_.wait_until_empty() : landed_.wait_until_full();
    start_copies(stages_[ring_.stage()]);
    ring_.full().expect_copies();
    __syncwarp();
    ring_.full().arrive(ptx::lane() == 0);
    advance(!kFp8);
  }

 private:
  static constexpr int kKeys = kTile.block_keys;

  TT_DEVICE LandingTile& landing_tile() const {
    return landing_[kFp8 ? landed_.stage() : ring_.stage()];
  }

  TT_DEVICE bool needs_zeros(Range seen) const {
    return holds_values_ && (seen.begin > 0 || seen.end < kKeys);
  }

  // Other blocks go straight from the loader to the consumers.
  TT_DEVICE bool needs_finishing(Range seen, bool by_rows) const {
    return kFp8 || by_rows || needs_zeros(seen);
  }

  TT_DEVICE void advance(bool finished) {
    if (finished) landed_.advance();
    ring_.advance();
  }

  Tile (&stages_)[kStages];
  LandingTile (&landing_)[kLandingStages];
  RingCursor<kStages, kTile.cluster_blocks> ring_;
  RingCursor<kLandingStages> landed_;
  bool holds_values_;
};

template <PagedTile kTile, class Tile, int kStages, class LandingTile, int kLandingStages>
TT_DEVICE auto supply_of(Tile (&stages)[kStages], auto& ring,
                         LandingTile (&landing)[kLandingStages], auto& landed, bool holds_values) {
  return Supply<kTile, Tile, kStages, LandingTile, kLandingStages>(stages, ring, landing, landed,
                                                                   holds_values);
}

// Calls body<by rows>().
TT_DEVICE void with_way_of_loading(const PagedWork& work, auto body) {
  if (work.piece_rows >= kFewestTmaRows) return body.template operator()<false>();
  body.template operator()<true>();
}

}  // namespace truetile::kernels::sm90
