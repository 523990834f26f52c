// One warp's loads of the key blocks, or the value blocks, of a paged cache. Pages that hold none
// of an item's keys are neither looked up nor loaded, and their rows of the stage may hold
// anything.
#pragma once

#include "sm90/paged/items.cuh"
#include "sm90/tile.cuh"

namespace truetile::kernels::sm90 {

// Where the rows of a block lie in the cache.
template <int kKeys>
struct alignas(16) RowAddresses {
  const u8* of[kKeys];
};

// With `kByRows` a lane finds every 32nd row of a block, and else one piece, which TMA loads.
// Tiles count bytes in pairs, whatever the size of the cache's elements.
template <PagedTile kTile, int kCacheElementBytes, bool kByRows>
class PageLoader {
 public:
  TT_DEVICE PageLoader(const PagedWork& work, const CacheSide& side, Item& item,
                       RowAddresses<kTile.block_keys>& addresses)
      : work_(work),
        side_(side),
        item_(item),
        addresses_(addresses),
        entries_(work.entries + item.request.index * work.entry_strides[0]),
        kv_head_(ptx::uniform(item.kv_head)),
        // What only one tile reads should not push the tables and partial results out of the cache.
        policy_(ptx::any_lane(item.request.band.queries * work.schedule.heads.group.value <=
                              kTile.rows)),
        row_(ptx::fresh_lane() * rows()),
        first_needed_(item.keys.begin & -rows()),
        last_needed_(item.keys.end - 1 & -rows()) {
    ptx::pin(entries_);
    ptx::pin(row_);
  }

  // Starts to read the table, which takes as long as a block may. Nothing here waits for it. The
  // nearest piece that is needed stands in for one that is not, which spares branches.
  TT_DEVICE void look_up(int first_key) {
#pragma unroll
    for (int i = 0; i < kPlaces; ++i) {
      const int key = first_key + row_ + i * kWarpThreads;
      const u32 nearest = clamped(key, first_needed_, last_needed_);
      const u32 page = work_.page_size.divide(nearest);
      const auto* const entry =
          reinterpret_cast<const u32*>(entries_ + page * work_.entry_strides[1]);
      places_[i] = {.id = entry[0],
                    .id_high = work_.wide_entries ? entry[1] : 0,
                    .slot = nearest - page * work_.page_size.value};
      needed_ = nearest == key && row_ < kKeys;
    }
  }

  // Loads the block that was last looked up, into a free stage.
  template <class Tile>
  TT_DEVICE void load(Tile& tile, ptx::Mbarrier& landed, auto look_ahead) {
    bool in_pool = true;
#pragma unroll
    for (int i = 0; i < kPlaces; ++i) {
      const auto [id, id_high, slot] = places_[i];
      in_pool &= id < work_.pages && id_high == 0;
      if constexpr (kByRows) {
        addresses_.of[row_ + i * kWarpThreads] = side_.data + kv_head_ * side_.head_bytes +
                                                 (in_pool ? id : 0) * side_.page_bytes +
                                                 slot * side_.slot_bytes;
      }
    }
    if (!in_pool) item_.request.kind = Sequence::Kind::broken;  // read after the block has landed
    const Place place = places_[0];
    const bool copies = needed_ && in_pool;
    look_ahead();
    __syncwarp();
    if constexpr (kByRows) {
      copy_rows(tile, landed);
    } else {
      copy_pieces(place, copies, tile, landed);
    }
    __syncwarp();
  }

 private:
  static constexpr int kKeys = kTile.block_keys;
  static constexpr int kBlocks = kTile.cluster_blocks;
  static constexpr int kPlaces = kByRows ? ceil_div(kKeys, kWarpThreads) : 1;

  struct Place {
    u32 id;
    u32 id_high;
    u32 slot;
  };

  TT_DEVICE int rows() const { return kByRows ? 1 : work_.piece_rows; }

  template <class Tile>
  TT_DEVICE void copy_pieces(Place place, bool copies, Tile& tile, ptx::Mbarrier& landed) const {
    const int pieces = __popc(ptx::lanes_where(copies));
    if (row_ == 0) landed.arrive_expecting(pieces * rows() * (Tile::kBytes / kKeys));
    if (!copies) return;
    // The blocks of a cluster fetch alternate pieces for each other.
    if (kBlocks > 1 && ptx::lane() % kBlocks != ptx::cluster_rank()) return;
#pragma unroll
    for (int panel = 0; panel < (Tile::kInBands ? 1 : Tile::kPanels); ++panel) {
      const u32 destination = tile.address() + panel * Tile::kPanelBytes + Tile::row_offset(row_);
      const ptx::BoxCorner corner = {static_cast<int>(panel * Tile::kRowBytes / kCacheElementBytes),
                                     static_cast<int>(place.slot), kv_head_,
                                     static_cast<int>(place.id)};
      if constexpr (kBlocks > 1) {
        ptx::tma_multicast<kBlocks>(destination, side_.map, corner, landed, policy_);
      } else {
        ptx::tma_load(destination, side_.map, corner, landed, policy_);
      }
    }
  }

  // Neighbouring lanes copy a row together, and each such team two rows in every round, whose
  // swizzle is the same in all rounds. Addresses are read in batches, since reads of shared memory
  // queue behind those of the tensor cores.
  template <class Tile>
  TT_DEVICE void copy_rows(Tile& tile, ptx::Mbarrier& landed) const {
    constexpr int kRowLanes = Tile::kRowBytes / 16;
    constexpr int kRoundRows = 2 * kWarpThreads / kRowLanes;
    constexpr int kRounds = kKeys / kRoundRows;
    constexpr int kBatch = kRounds % 4 == 0 && !Tile::kInBands ? 4 : 2;
    const u32 lane = ptx::fresh_lane();
    const u32 byte = lane % kRowLanes * 16;
    const u32 row = lane / kRowLanes * 2;
    const u32 starts[] = {tile.place(row, byte / 2).address, tile.place(row + 1, byte / 2).address};
#pragma unroll
    for (int first = 0; first < kRounds; first += kBatch) {
      ulonglong2 pairs[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        pairs[i] = *reinterpret_cast<ulonglong2*>(addresses_.of + row + (first + i) * kRoundRows);
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        const auto* const source =
            reinterpret_cast<const u8*>(i % 2 == 0 ? pairs[i / 2].x : pairs[i / 2].y) + byte;
#pragma unroll
        for (int panel = 0; panel < Tile::kPanels; ++panel) {
          const int skipped = panel * Tile::kRowBytes;
          ptx::copy_chunk(
              starts[i % 2] + tile.offset((first + i / 2) * kRoundRows, skipped / kElementBytes),
              source + skipped, Tile::kInBands || byte + skipped < side_.row_bytes);
        }
      }
    }
    landed.expect_copies();
    __syncwarp();
    landed.arrive(lane == 0);
  }

  const PagedWork& work_;
  const CacheSide& side_;
  Item& item_;
  RowAddresses<kKeys>& addresses_;
  const u8* entries_;  // of the request
  int kv_head_;
  ptx::EvictionPolicy policy_;
  int row_;           // the first of the lane's piece
  int first_needed_;  // where the pieces start that hold the item's first and last key
  int last_needed_;
  bool needed_;
  Place places_[kPlaces];
};

}  // namespace truetile::kernels::sm90
