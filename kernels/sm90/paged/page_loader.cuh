// One warp's loads of the key blocks, or the value blocks, of a paged cache. Pages that hold none
// of an item's keys are neither looked up nor loaded, and their rows of the stage may hold
// anything.
#pragma once

#include "sm90/paged/items.cuh"
#include "sm90/tile.cuh"

namespace truetile::kernels::sm90 {

// Where the rows of a block lie in the cache.
struct alignas(16) RowOffsets {
  static constexpr int kNoRow = 1;  // no row starts at an odd offset

  i64 bytes[kMostPagedKeys];
};

// With `kByRows` a lane finds every 32nd row of a block, and else one piece, which TMA loads.
// Tiles count bytes in pairs, whatever the size of the cache's elements.
template <int kKeys, int kCacheElementBytes, bool kByRows>
class PageLoader {
 public:
  TT_DEVICE PageLoader(const PagedParams& params, const CacheSide& side, Item& item,
                       RowOffsets& offsets)
      : params_(params),
        side_(side),
        item_(item),
        offsets_(offsets),
        entries_(params.entries + item.request.index * params.entry_strides[0]),
        kv_head_(ptx::uniform(item.kv_head)),
        // What only one tile reads should not push the tables and partial results out of the cache.
        policy_(
            ptx::any_lane(item.request.band.queries * params.heads.group.value <= kPagedTileRows)),
        row_(ptx::fresh_lane() * rows()),
        first_needed_(item.keys.begin - rows() + 1),
        needed_(row_ < kKeys ? item.keys.end - first_needed_ : 0) {
    ptx::pin(entries_);
    ptx::pin(row_);
  }

  // Starts to read the table, which takes as long as a block may. Nothing here waits for it.
  TT_DEVICE void look_up(int first_key) {
#pragma unroll
    for (int i = 0; i < kPlaces; ++i) {
      const int key = first_key + row_ + i * kWarpThreads;
      const u32 page = params_.page_size.divide(key);
      const bool needed = static_cast<u32>(key - first_needed_) < needed_;
      const auto* const entry =
          reinterpret_cast<const u32*>(entries_ + page * params_.entry_strides[1]);
      places_[i] = {.id = needed ? entry[0] : 0,
                    .id_high = needed && params_.wide_entries ? entry[1] : 0,
                    .slot = needed ? static_cast<int>(key - page * params_.page_size.value) : -1};
    }
  }

  // Loads the block that was last looked up, into a free stage.
  template <class Tile>
  TT_DEVICE void load(Tile& tile, ptx::Mbarrier& landed, auto look_ahead) {
    Place place;
#pragma unroll
    for (int i = 0; i < kPlaces; ++i) {
      place = places_[i];
      if (place.slot >= 0 && (place.id >= params_.pages || place.id_high != 0)) {
        item_.request.kind = Sequence::Kind::broken;  // read after the block has landed
        place.slot = -1;
      }
      if constexpr (kByRows) {
        offsets_.bytes[row_ + i * kWarpThreads] =
            place.slot < 0
                ? RowOffsets::kNoRow
                : place.id * side_.page_bytes + static_cast<u32>(place.slot) * side_.slot_bytes;
      }
    }
    look_ahead();
    __syncwarp();
    if constexpr (kByRows) {
      copy_rows(tile, landed);
    } else {
      copy_pieces(place, tile, landed);
    }
    __syncwarp();
  }

 private:
  static constexpr int kPlaces = kByRows ? kKeys / kWarpThreads : 1;

  struct Place {
    u32 id;
    u32 id_high;
    int slot;  // negative if there is nothing to load
  };

  TT_DEVICE int rows() const { return kByRows ? 1 : params_.piece_rows; }

  template <class Tile>
  TT_DEVICE void copy_pieces(Place place, Tile& tile, ptx::Mbarrier& landed) const {
    const int pieces = __popc(ptx::lanes_where(place.slot >= 0));
    if (row_ == 0) landed.arrive_expecting(pieces * rows() * (Tile::kBytes / kKeys));
    if (place.slot < 0) return;
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int column = panel * Tile::kRowBytes / kCacheElementBytes;
      ptx::tma_load(tile.address() + panel * Tile::kPanelBytes + row_ * Tile::kRowBytes, side_.map,
                    {column, place.slot, kv_head_, static_cast<int>(place.id)}, landed, policy_);
    }
  }

  // Neighbouring lanes copy a row together, and each such team a run of rows. Offsets are read in
  // batches, since reads of shared memory queue behind those of the tensor cores.
  template <class Tile>
  TT_DEVICE void copy_rows(Tile& tile, ptx::Mbarrier& landed) const {
    constexpr int kRowLanes = Tile::kRowBytes / 16;
    constexpr int kTeamRows = kKeys / (kWarpThreads / kRowLanes);
    constexpr int kBatch = 8;
    const int lane = ptx::fresh_lane();
    const int byte = lane % kRowLanes * 16;
    const u8* const head = side_.data + kv_head_ * side_.head_bytes + byte;
#pragma unroll 1
    for (int done = 0; done < kTeamRows; done += kBatch) {
      const int first = lane / kRowLanes * kTeamRows + done;
      u32 start = tile.address() + first * Tile::kRowBytes + byte;
      ptx::pin(start);
      longlong2 pairs[kBatch / 2];
#pragma unroll
      for (int i = 0; i < kBatch / 2; ++i)
        pairs[i] = reinterpret_cast<const longlong2*>(offsets_.bytes + first)[i];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const i64 offset = i % 2 == 0 ? pairs[i / 2].x : pairs[i / 2].y;
#pragma unroll
        for (int panel = 0; panel < Tile::kPanels; ++panel) {
          const int skipped = panel * Tile::kRowBytes;
          ptx::copy_chunk(
              (start ^ Tile::swizzled(i * Tile::kRowBytes)) + panel * Tile::kPanelBytes,
              head + offset + skipped,
              static_cast<int>(offset) != RowOffsets::kNoRow && byte + skipped < side_.row_bytes);
        }
      }
    }
    landed.expect_copies();
    __syncwarp();
    landed.arrive(lane == 0);
  }

  const PagedParams& params_;
  const CacheSide& side_;
  Item& item_;
  RowOffsets& offsets_;
  const u8* entries_;  // of the request
  int kv_head_;
  ptx::EvictionPolicy policy_;
  int row_;           // the first of the lane's piece
  int first_needed_;  // pieces that start at these keys hold some of the item's
  u32 needed_;
  Place places_[kPlaces];
};

}  // namespace truetile::kernels::sm90
