// The MLA kernels' loader for lists of slots. Four warps take eight keys of a block each, and four
// lanes a key. Keys that are not listed become zeros.
#pragma once

#include "core/decode.cuh"
#include "core/smem_tile.cuh"
#include "mla/params.hpp"
#include "paged/tile_scheduler.cuh"

namespace truetile::kernels {

inline constexpr int kGatherWarps = 4;

inline constexpr int kWarpKeys = kMlaKeys / kGatherWarps;
inline constexpr int kChunkCodes = 16;

// `listed` has a bit for each key.
TT_DEVICE void mask_unlisted(Accumulator<kMlaKeys>& scores, u32 listed) {
  if (listed == ~0U) [[likely]]
    return;
  listed >>= fragment_column(ptx::fresh_lane());
  scores.for_each([&](float& score, int, int index) {
    if ((listed >> scores.column_offset(index) & 1) == 0) score = -ptx::infinity();
  });
}

// The largest scores of a thread's two rows, for a call that wants them.
struct RowMaxima {
  float2 largest;

  TT_DEVICE void clear() { largest = {-ptx::infinity(), -ptx::infinity()}; }

  TT_DEVICE void add(Accumulator<kMlaKeys>& scores) {
    float2 own = largest;
    scores.for_each([&](float score, int row, int) {
      float& of_row = row == 0 ? own.x : own.y;
      of_row = fmaxf(of_row, score);
    });
    largest = own;
  }

  // Atomically, since a query's keys may be split.
  TT_DEVICE void raise(const MlaParams& params, const PagedWorkTile& work,
                       const PackedRows& rows) const {
    for (int i = 0; i < kThreadRows; ++i) {
      const float logit = ptx::max_lanes<4>(i == 0 ? largest.x : largest.y) *
                          (params.scales_first ? 1 : params.scale);
      const auto [token, head, exists] = rows[fragment_row(i)];
      if (!exists || fragment_column() != 0) continue;
      float* const maximum = params.maxima + params.lse_strides.of(work.request, token, head);
      if (__float_as_int(logit) >= 0) {
        atomicMax(reinterpret_cast<int*>(maximum), __float_as_int(logit));
      } else {
        atomicMin(reinterpret_cast<u32*>(maximum), __float_as_uint(logit));
      }
    }
    __syncwarp();
  }
};

TT_DEVICE u32 gathering_thread() { return ptx::fresh_thread() % (kGatherWarps * kWarpThreads); }

// Where a key lies.
struct GatheredKey {
  const u8* row;
  const u8* scales;
  bool listed;
};

// One thread's key of each block of a work tile. The table is read a block ahead of its use.
class KeyWalk {
 public:
  TT_DEVICE KeyWalk(const MlaParams& params, PagedWorkTile& work, u32 own = gathering_thread())
      : params_(params),
        work_(work),
        entries_(params.entries + ptx::uniform(work.request.index) * params.entry_strides[0]),
        end_(ptx::uniform(work.keys.end)),
        key_(work.top_key + own / 4) {}

  // Of a work tile that has keys.
  TT_DEVICE void start() {
    look_up();
    ptx::prefetch_line(entry_of(key_ - (1 + gathering_thread() % 4) * kMlaKeys));
  }

  // A slot outside the pool marks the work tile as broken.
  TT_DEVICE GatheredKey next() {
    const LatentCache& cache = params_.latent;
    const auto [low, high] = pending_;  // one word twice, unless the entries are wide
    const bool in_pool = high == (params_.wide_entries ? 0 : low) && low < cache.pool_slots;
    const bool listed = key_ < end_ && in_pool;
    if (key_ < end_ && !in_pool && (low & high) != ~0U && !params_.skips_outside)
      work_.request.kind = Sequence::Kind::broken;
    const u32 index = listed ? low : 0;
    const u32 page = cache.page_size.divide(index);
    const u32 slot = index - page * cache.page_size.value;
    key_ -= kMlaKeys;
    look_up();
    return {cache.row(page, slot), cache.scales(page, slot), listed};
  }

 private:
  TT_DEVICE const u32* entry_of(int key) const {
    return reinterpret_cast<const u32*>(entries_ +
                                        clamp(key, 0, end_ - 1) * params_.entry_strides[1]);
  }

  TT_DEVICE void look_up() {
    const u32* const entry = entry_of(key_);
    pending_ = {__ldg(entry), __ldg(entry + params_.wide_entries)};
  }

  const MlaParams& params_;
  PagedWorkTile& work_;
  const u8* entries_;
  int end_;
  int key_;
  uint2 pending_;
};

// Sets a warp's bits of a block's `listed`, from a bit for each of its `lanes`.
TT_DEVICE void note_listed(u32& listed, int warp, u32 lanes) {
  u32 bits = (lanes & 0x01010101) | (lanes >> 3 & 0x02020202);
  bits = bits * 0x01041040 >> 24;
  if (ptx::fresh_lane() == 0) reinterpret_cast<u8*>(&listed)[warp] = bits;
}

// Starts to copy 16-bit keys, and returns the lanes whose key is listed. Eight lanes copy a line at
// a time.
template <class Tile>
TT_DEVICE u32 copy_wide_keys(Tile& tile, const LatentCache& cache, const GatheredKey& key,
                             u32 own = gathering_thread()) {
  const u32 lanes = ptx::lanes_where(key.listed);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u32 in_warp = half * 4 + own / 8 % 4;
    const u8* const source =
        reinterpret_cast<const u8*>(ptx::from_lane(reinterpret_cast<u64>(key.row), 4 * in_warp)) +
        own % 8 * 16;
    const auto start = tile.place(own / kWarpThreads * kWarpKeys + in_warp, own % 8 * 8);
    const bool present = lanes >> 4 * in_warp & 1;
#pragma unroll
    for (int column = 0; column < kMlaKeyColumns; column += Tile::kPanelColumns) {
      if (column < kLatentColumns || column < cache.wide_columns)
        ptx::copy_chunk(start.further(column), source + column * sizeof(u16), present);
    }
  }
  return lanes;
}

// Scales 16 codes, rounds them once, and stores them from `column` on.
template <class Tile>
TT_DEVICE void widen_codes(typename Tile::Place destination, int column, const u32 (&codes)[4],
                           float factor) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto [low, high] =
          halves_to_floats(ptx::e4m3x2_to_f16x2(ptx::half_of(codes[2 * half + i / 2], i % 2)));
      pairs[i] = ptx::pack<Tile::kElement>(low * factor, high * factor);
    }
    ptx::store_four_words(destination.further(column + 8 * half), pairs);
  }
}

TT_DEVICE float panel_scale(u32 word, u32 rotation, const PanelScales& table) {
  return __uint_as_float(__funnelshift_l(word, word, rotation) & table.mask);
}

}  // namespace truetile::kernels
