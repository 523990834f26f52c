// The shared memory of the MLA kernel.
#pragma once

#include "common/paged_results.cuh"
#include "sm90/mla/config.hpp"
#include "sm90/paged/supply.cuh"

namespace truetile::kernels::sm90 {

// A block of keys, whose first 512 columns are its values. Once it is scored, each key's weights
// for the 64 rows take the place of its other 64 columns. Before an item's blocks, two stages hold
// its queries.
using MlaStage = SharedTile<kMlaKeys, kMlaKeyColumns, true>;

inline constexpr int kQueryStages = kWarpgroupRows / kMlaKeys;
inline constexpr int kOutputWarpgroups = 2;

template <MlaConfig kConfig>
struct MlaShared {
  static constexpr int kStages = kConfig.stages;
  static constexpr int kFinishers = kConfig.fp8 ? 2 : 1;  // warps
  using Codes = SharedTile<kMlaKeys, kMlaKeyColumns / 2, true>;
  using Cursor = RingCursor<kStages, kConfig.cluster_blocks>;

  MlaStage stages[kStages];
  SharedTile<kWarpgroupRows, kMlaKeyColumns - kHeldQueryColumns> rest_of_q;
  Either<kConfig.fp8, Codes[kConfig.landing_stages()], u8> codes;
  float2 corrections[kStages][kWarpgroupRows / kThreadRows];
  RowEnd ends[kWarpgroupRows];
  RowAddresses<kMlaKeys> row_addresses;
  ItemBoard board;
  RingBarriers<kConfig.landing_stages()> landed;
  RingBarriers<kStages, kConfig.cluster_blocks> ring;
  ptx::Mbarrier weighed[kStages];
  ptx::Mbarrier turns[kStages];
  RingBarriers<1> ends_ring;

  TT_DEVICE void init() {
    board.init(1 + kFinishers + 4 * kConfig.warpgroups);
    landed.init(kFinishers);
    ring.init(kOutputWarpgroups, kFinishers);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      weighed[stage].init(4);
      turns[stage].init(1);
    }
    ends_ring.init(4 * kOutputWarpgroups, 4);
  }

  TT_DEVICE auto supply() {
    if constexpr (kConfig.fp8)
      return supply_of<kConfig.tile()>(stages, ring, codes, landed, true);
    else
      return supply_of<kConfig.tile()>(stages, ring, stages, landed, true);
  }

  // The block's first row of an item.
  static TT_DEVICE int first_row(const Item& item) {
    return item.row + (kConfig.cluster_blocks > 1 ? ptx::cluster_rank() * kWarpgroupRows : 0);
  }
};

}  // namespace truetile::kernels::sm90
