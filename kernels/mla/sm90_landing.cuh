// How the FP8 keys of a list reach the stages of Hopper's MLA kernel. Each of the four gathering
// warps has its own ring of buffers, in which bulk copies land its keys whole. cp.async cannot keep
// enough bytes in flight for such rows.
//
// Two output warps widen the keys of each, since they idle for half of the time. A warp issues only
// one instruction in three cycles beside the tensor cores, so the gathering ones alone are too few.
#pragma once

#include "core/sm90_pipeline.cuh"
#include "mla/gather.cuh"

namespace truetile::kernels::sm90 {

// Lives in shared memory. Its users count the blocks that they have passed.
template <class Tile>
class KeyLanding {
 public:
  static constexpr int kBuffers = 2;
  static constexpr int kWideningWarps = 2 * kGatherWarps;

  TT_DEVICE void init(const LatentCache& cache) {
    const PanelScales& table = cache.panel_scales;
#pragma unroll
    for (int panel = 0; panel < PanelScales::kPanels; ++panel)
      scale_places_[panel] = {scales_at(cache) + table.offsets[panel], table.rotations[panel]};
    for (auto& pipeline : pipelines_) pipeline.init(kWideningWarps / kGatherWarps);
  }

  // By a gathering warp.
  TT_DEVICE void start(u32 block, int warp, const LatentCache& cache, const GatheredKey& key) {
    const u32 buffer = block % kBuffers;
    const u32 lane = ptx::fresh_lane();
    ptx::Mbarrier& landed = pipelines_[warp].full[buffer];
    auto& rows = rows_[buffer][warp];
    const u32 lanes = ptx::lanes_where(key.listed);
    const u32 bytes = row_bytes(cache);
    pipelines_[warp].empty[buffer].wait(~(block / kBuffers) & 1);
    note_listed(listed_[buffer], warp, lanes);
    if (scales_at(cache) == bytes) {
      const u32 byte = lane % 4 * sizeof(u32);
      if (key.listed && byte < cache.scale_bytes)
        ptx::copy_word(rows[lane / 4] + bytes + byte, key.scales + byte, sizeof(u32));
      landed.expect_copies();
    }
    __syncwarp();
    landed.arrive_expecting(__popc(lanes) / 4 * bytes, lane == 0);
    const auto copy = [&](u32 row, const u8* source) {
      ptx::bulk_load(ptx::shared_address(rows[row]), source, bytes, landed,
                     ptx::EvictionPolicy(false));
    };
    // One lane issues a run of copies sooner than eight lanes issue one each.
    if (lanes == ptx::kAllLanes) [[likely]] {
      u64 sources[kWarpKeys];
#pragma unroll
      for (int row = 0; row < kWarpKeys; ++row)
        sources[row] = ptx::from_lane(reinterpret_cast<u64>(key.row), 4 * row);
      if (ptx::elect_one()) {
#pragma unroll
        for (int row = 0; row < kWarpKeys; ++row)
          copy(row, reinterpret_cast<const u8*>(sources[row]));
      }
    } else if (key.listed && lane % 4 == 0) {
      copy(lane / 4, key.row);
    }
    __syncwarp();
  }

  // By the `widener`th of those warps. A lane takes one panel of a key, and an eighth of its wide
  // columns. It also sets the keys' bits in `listed`.
  TT_DEVICE void widen(u32 block, int widener, const LatentCache& cache, Tile& tile, u32& listed) {
    constexpr int kChunks = Tile::kPanelColumns / kChunkCodes;
    const int warp = widener % kGatherWarps;
    const u32 buffer = block % kBuffers;
    const u32 lane = ptx::fresh_lane();
    const u32 panel = widener / kGatherWarps * 4 + lane / kWarpKeys;
    const u8* const row = rows_[buffer][warp][lane % kWarpKeys];
    const u32 start = tile.place(warp * kWarpKeys + lane % kWarpKeys, 0).address;
    const uint2 scale_place = scale_places_[panel];
    pipelines_[warp].full[buffer].wait(block / kBuffers % 2);

    const u8 keys = reinterpret_cast<const u8*>(&listed_[buffer])[warp];
    reinterpret_cast<u8*>(&listed)[warp] = keys;
    const bool present = keys >> lane % kWarpKeys & 1;
    const auto read = [&](u32(&words)[4], u32 offset) {
      ptx::load_four_words(words, ptx::shared_address(row) + offset);
    };
    const u32 code_panels = cache.code_columns / u32{Tile::kPanelColumns};
    const typename Tile::Place own = {start + panel * Tile::kPanelBytes};
    const u32 wide = (start ^ panel * u32{sizeof(uint4)}) + code_panels * Tile::kPanelBytes;
    const float factor = panel_scale(*reinterpret_cast<const u32*>(row + scale_place.x),
                                     scale_place.y, cache.panel_scales);
    u32 words[kChunks + 1][4];
    if (panel < code_panels) {
      read(words[0], panel * Tile::kPanelColumns);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        if (chunk + 1 < kChunks)
          read(words[chunk + 1], panel * Tile::kPanelColumns + (chunk + 1) * kChunkCodes);
        widen_codes<Tile>(own, chunk * kChunkCodes, words[chunk], factor);
      }
    }
    read(words[kChunks], cache.wide_offset + panel * sizeof(uint4));
    ptx::store_four_words(wide, words[kChunks]);
    if (!present) [[unlikely]] {
      ptx::store_four_words(wide, {0, 0, 0, 0});
      for (int column = 0; column < Tile::kPanelColumns; column += 8)
        ptx::store_four_words(own.further(column), {0, 0, 0, 0});
    }
    __syncwarp();
    pipelines_[warp].empty[buffer].arrive(lane == 0);
  }

 private:
  static constexpr int kPitch = 688;  // which puts eight neighbouring rows in different banks

  static TT_DEVICE u32 row_bytes(const LatentCache& cache) {
    return cache.wide_offset + cache.wide_columns * sizeof(u16);
  }

  // Scales that lie apart from their row land behind it.
  static TT_DEVICE u32 scales_at(const LatentCache& cache) {
    return cache.first_scales < row_bytes(cache) ? cache.first_scales : row_bytes(cache);
  }

  alignas(128) u8 rows_[kBuffers][kGatherWarps][kWarpKeys][kPitch];
  uint2 scale_places_[PanelScales::kPanels];  // the offset and the rotation of each one's scale
  u32 listed_[kBuffers];
  Pipeline<kBuffers> pipelines_[kGatherWarps];
};

struct NoLanding {
  TT_DEVICE void init(const LatentCache& /*cache*/) {}
};

}  // namespace truetile::kernels::sm90
