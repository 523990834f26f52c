// How the FP8 keys of a list reach the stages of Hopper's MLA kernel. Each of the four gathering
// warps has its own ring of buffers, in which bulk copies land its keys whole. cp.async cannot keep
// enough bytes in flight for such rows.
#pragma once

#include "mla/gather.cuh"

namespace truetile::kernels::sm90 {

inline constexpr int kLandingBuffers = 2;

// One warp's place in its ring.
struct LandingState {
  int warp;
  u32 started = 0;
  u32 widened = 0;
  u32 listed = 0;  // the thread's key, with a bit for each buffer
};

// Lives in shared memory.
template <class Tile>
class KeyLanding {
 public:
  TT_DEVICE void init() {
    for (auto& of_buffer : landed_) {
      for (ptx::Mbarrier& barrier : of_buffer) barrier.init(1);
    }
  }

  TT_DEVICE void start(LandingState& state, const LatentCache& cache, const GatheredKey& key) {
    const u32 buffer = state.started++ % kLandingBuffers;
    const u32 lane = ptx::fresh_lane();
    ptx::Mbarrier& landed = landed_[buffer][state.warp];
    auto& rows = rows_[buffer][state.warp];
    const u32 lanes = ptx::lanes_where(key.listed);
    const u32 bytes = row_bytes(cache);
    state.listed = (state.listed & ~(1 << buffer)) | key.listed << buffer;
    if (scales_at(cache) == bytes) {
      const u32 byte = lane % 4 * sizeof(u32);
      if (key.listed && byte < cache.scale_bytes)
        ptx::copy_word(rows[lane / 4] + bytes + byte, key.scales + byte, sizeof(u32));
      landed.expect_copies();
      __syncwarp();
    }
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

  // Of the oldest block. Returns the lanes whose key is listed.
  TT_DEVICE u32 widen(LandingState& state, const LatentCache& cache, Tile& tile) {
    const u32 buffer = state.widened % kLandingBuffers;
    const u32 lane = ptx::fresh_lane();
    const u32 column = lane % 4 * kChunkCodes;
    const u8* const row = rows_[buffer][state.warp][lane / 4];
    const u32 source = ptx::shared_address(row) + column;
    const auto destination = tile.place(state.warp * kWarpKeys + lane / 4, column);
    landed_[buffer][state.warp].wait(state.widened++ / kLandingBuffers % 2);
    widen_key<Tile>(
        destination, cache, row + scales_at(cache),
        [&](int panel) { return source + panel * Tile::kPanelColumns; },
        [&](u32(&words)[4], int half) {
          ptx::load_four_words(words, source + column + cache.wide_offset + 16 * half);
        });
    const bool listed = state.listed >> buffer & 1;
    const u32 lanes = ptx::lanes_where(listed);
    if (lanes != ptx::kAllLanes) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < 2 * Tile::kPanels; ++i) {
        if (!listed)
          ptx::store_four_words(destination.further(i / 2 * Tile::kPanelColumns + i % 2 * 8),
                                {0, 0, 0, 0});
      }
    }
    __syncwarp();
    return lanes;
  }

 private:
  static constexpr int kPitch = 704;  // which puts two neighbouring rows in different banks

  static TT_DEVICE u32 row_bytes(const LatentCache& cache) {
    return cache.wide_offset + cache.wide_columns * sizeof(u16);
  }

  // Scales that lie apart from their row land behind it.
  static TT_DEVICE u32 scales_at(const LatentCache& cache) {
    return cache.first_scales < row_bytes(cache) ? cache.first_scales : row_bytes(cache);
  }

  alignas(128) u8 rows_[kLandingBuffers][kGatherWarps][kWarpKeys][kPitch];
  ptx::Mbarrier landed_[kLandingBuffers][kGatherWarps];
};

struct NoLanding {
  TT_DEVICE void init() {}
};

}  // namespace truetile::kernels::sm90
