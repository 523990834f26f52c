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
      : params_(params), side_(side), item_(item), offsets_(offsets), keys_(item.keys) {}

  // Starts to read the table, which takes as long as a block may. Nothing here waits for it.
  TT_DEVICE void look_up(int first_key) {
    const PageTable& table = params_.table;
    const i64 first_entry = item_.request.index * table.request_stride;
    const auto read = [&]<class Id>(const Id* ids) {
#pragma unroll
      for (int i = 0; i < kPlaces; ++i) {
        const int key = key_of(first_key, i);
        if (is_needed(key, i))
          ids_[i] = ids[first_entry + params_.page_size.divide(key) * table.ids.stride];
      }
    };
    // Unsigned, since extending a sign would wait for the load.
    table.ids.wide ? read(static_cast<const u64*>(table.ids.data))
                   : read(static_cast<const u32*>(table.ids.data));
  }

  // Loads the block that was last looked up, into a free stage.
  template <class Tile>
  TT_DEVICE void load(int first_key, Tile& tile, ptx::Mbarrier& landed, auto look_ahead) {
    int page = -1;  // stays so if there is nothing to load
#pragma unroll
    for (int i = 0; i < kPlaces; ++i) {
      const int key = key_of(first_key, i);
      const bool needed = is_needed(key, i);
      const bool in_pool = ids_[i] < params_.table.pages;
      // Consumers read the mark after the block has landed.
      if (needed && !in_pool) item_.request.kind = Sequence::Kind::broken;
      page = needed && in_pool ? static_cast<int>(ids_[i]) : -1;
      if constexpr (kByRows) {
        offsets_.bytes[row_of(i)] = page < 0
                                        ? RowOffsets::kNoRow
                                        : page * side_.page_bytes + slot_of(key) * side_.slot_bytes;
      }
    }
    look_ahead();
    __syncwarp();
    if constexpr (kByRows) {
      copy_rows(tile, landed);
    } else {
      copy_pieces(first_key, page, tile, landed);
    }
    __syncwarp();
  }

 private:
  static constexpr int kPlaces = kByRows ? kKeys / kWarpThreads : 1;

  TT_DEVICE int rows() const { return kByRows ? 1 : params_.piece_rows; }
  TT_DEVICE int row_of(int place) const {
    return (place * kWarpThreads + ptx::fresh_lane()) * rows();
  }
  TT_DEVICE int key_of(int first_key, int place) const { return first_key + row_of(place); }
  TT_DEVICE int slot_of(int key) const {
    return key - params_.page_size.divide(key) * params_.table.page_size;
  }

  TT_DEVICE bool is_needed(int key, int place) const {
    return row_of(place) < kKeys && key < keys_.end && key + rows() > keys_.begin;
  }

  template <class Tile>
  TT_DEVICE void copy_pieces(int first_key, int page, Tile& tile, ptx::Mbarrier& landed) const {
    const int pieces = __popc(ptx::lanes_where(page >= 0));
    if (ptx::lane() == 0) landed.arrive_expecting(pieces * rows() * (Tile::kBytes / kKeys));
    // What only one tile reads should not push the tables and partial results out of the cache.
    const bool one_tile = item_.request.band.queries * params_.heads.group.value <= kPagedTileRows;
    const ptx::EvictionPolicy policy(ptx::any_lane(one_tile));
    if (page < 0) return;
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int column = panel * Tile::kRowBytes / kCacheElementBytes;
      ptx::tma_load(tile.address() + panel * Tile::kPanelBytes + row_of(0) * Tile::kRowBytes,
                    side_.map, {column, slot_of(key_of(first_key, 0)), item_.kv_head, page},
                    landed);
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
    const u8* const head = side_.data + item_.kv_head * side_.head_bytes + byte;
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
  Range keys_;
  u64 ids_[kPlaces] = {};
};

}  // namespace truetile::kernels::sm90
