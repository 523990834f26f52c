// One warp's loads of the key blocks, or the value blocks, of a paged cache. Pages that hold none
// of an item's keys are neither looked up nor loaded, and their rows of the stage may hold
// anything.
#pragma once

#include "sm90/paged/items.cuh"
#include "sm90/tile.cuh"

namespace truetile::kernels::sm90 {

// Tiles count bytes in pairs, whatever the size of the cache's elements.
template <int kKeys, int kCacheElementBytes>
class PageLoader {
 public:
  TT_DEVICE PageLoader(const PagedParams& params, const CacheSide& side)
      : params_(params), side_(side) {}

  // Looks the pages up, calls `wait_until_free()`, and starts the copies.
  template <class Tile>
  TT_DEVICE void load(Item& item, int first_key, Tile& tile, ptx::Mbarrier& landed,
                      auto wait_until_free) const {
    if (params_.piece_rows >= kFewestTmaRows) {
      load_pieces(item, first_key, tile, landed, wait_until_free);
    } else {
      load_rows(item, first_key, tile, landed, wait_until_free);
    }
    __syncwarp();
  }

 private:
  struct Place {
    int page;  // negative if there is nothing to load
    int slot;
  };

  TT_DEVICE Place find(Item& item, int key, int rows) const {
    const PageTable& table = params_.table;
    if (rows == 0 || key >= item.keys.end || key + rows <= item.keys.begin) return {-1, 0};
    const u32 page = static_cast<u32>(key) / table.page_size;
    const i64 id = table.id(item.request.index, page);
    return {id >= 0 && id < table.pages ? static_cast<int>(id) : kBadPage,
            static_cast<int>(key - page * table.page_size)};
  }

  static constexpr int kBadPage = -2;

  // Consumers read the mark after the block has landed.
  static TT_DEVICE void mark_if_bad(Item& item, Place place) {
    if (place.page == kBadPage) item.request.kind = Sequence::Kind::broken;
  }

  // By TMA, a piece to a lane.
  template <class Tile>
  TT_DEVICE void load_pieces(Item& item, int first_key, Tile& tile, ptx::Mbarrier& landed,
                             auto wait_until_free) const {
    const int row = ptx::lane() * params_.piece_rows;
    const Place place = find(item, first_key + row, row < kKeys ? params_.piece_rows : 0);
    mark_if_bad(item, place);
    const int pieces = __popc(ptx::lanes_where(place.page >= 0));
    const int head = item.kv_head;
    wait_until_free();
    __syncwarp();
    if (ptx::lane() == 0)
      landed.arrive_expecting(pieces * params_.piece_rows * (Tile::kBytes / kKeys));
    if (place.page < 0) return;
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      const int column = panel * Tile::kRowBytes / kCacheElementBytes;
      ptx::tma_load(tile.address() + panel * Tile::kPanelBytes + row * Tile::kRowBytes, side_.map,
                    {column, place.slot, head, place.page}, landed);
    }
  }

  // A lane finds every 32nd row, and then neighbouring lanes copy a row together.
  template <class Tile>
  TT_DEVICE void load_rows(Item& item, int first_key, Tile& tile, ptx::Mbarrier& landed,
                           auto wait_until_free) const {
    constexpr int kLaneRows = kKeys / kWarpThreads;
    constexpr int kRowLanes = Tile::kRowBytes / 16;
    const int lane = ptx::fresh_lane();
    Place places[kLaneRows];
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i)
      places[i] = find(item, first_key + i * kWarpThreads + lane, 1);
    const u8* const head = side_.data + item.kv_head * side_.head_bytes;
    const int byte = lane % kRowLanes * 16;
    wait_until_free();
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      mark_if_bad(item, places[i]);
      const u8* const own = places[i].page < 0 ? nullptr
                                               : head + places[i].page * side_.page_bytes +
                                                     places[i].slot * side_.slot_bytes;
#pragma unroll 4
      for (int first = 0; first < kWarpThreads; first += kWarpThreads / kRowLanes) {
        const int row = first + lane / kRowLanes;
        const auto* const source =
            reinterpret_cast<const u8*>(ptx::from_lane(reinterpret_cast<u64>(own), row));
        const u32 destination = tile.address() + Tile::swizzled(row * Tile::kRowBytes + byte) +
                                i * kWarpThreads * Tile::kRowBytes;
#pragma unroll
        for (int panel = 0; panel < Tile::kPanels; ++panel) {
          const int offset = panel * Tile::kRowBytes + byte;
          ptx::copy_chunk(destination + panel * Tile::kPanelBytes, source + offset,
                          source != nullptr && offset < side_.row_bytes);
        }
      }
    }
    landed.expect_copies();
    __syncwarp();
    landed.arrive(lane == 0);
  }

  const PagedParams& params_;
  const CacheSide& side_;
};

}  // namespace truetile::kernels::sm90
