// The MLA kernels' loader for keys that TMA cannot bring: those of a list of slots, and those that
// must be widened. Four warps copy eight keys of a block each, by cp.async. A thread's codes land
// in the first half of the place of their values, so widening needs no more memory and no barrier.
// Keys that are not listed become zeros.
#pragma once

#include "core/decode.cuh"
#include "core/smem_tile.cuh"
#include "mla/params.hpp"
#include "paged/tile_scheduler.cuh"

namespace truetile::kernels {

inline constexpr int kGatherWarps = 4;

// What comes with a block of listed keys.
struct GatherNotes {
  alignas(16) u8 scales[kMlaKeys][kMostScaleBytes];
  u32 listed;  // a bit for each key
};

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

// One thread's part in a work tile. Four neighbours have the same key of each block. The table is
// read a block ahead of its use, and `kAhead` more blocks are fetched into L2.
template <class Tile, bool kSparse, bool kFp8, int kAhead>
class KeyGather {
 public:
  TT_DEVICE KeyGather(const MlaParams& params, PagedWorkTile& work)
      : params_(params),
        work_(work),
        entries_(params.entries + ptx::uniform(work.request.index) * params.entry_strides[0]),
        keys_{ptx::uniform(work.top_key - (work.steps - 1) * kMlaKeys),
              ptx::uniform(work.keys.end)},
        key_(work.top_key + ptx::fresh_thread() % (kGatherWarps * kWarpThreads) / 4) {}

  // Of a work tile that has keys.
  TT_DEVICE void look_up_first() {
    Entry first[kAhead + 1];
#pragma unroll
    for (int i = 0; i <= kAhead; ++i) first[i] = look_up(i);
    pending_ = look_up(kAhead + 1);
#pragma unroll
    for (int i = 0; i <= kAhead; ++i) ids_[i] = checked(first[i], i);
  }

  // Starts to copy the next block.
  TT_DEVICE void start(Tile& tile, GatherNotes& notes) {
    const bool listed = ids_[0] != kNone;
    const u32 own = ptx::fresh_thread() % (kGatherWarps * kWarpThreads);
    const auto [page, slot] = place_of(0);
    if constexpr (kFp8) {
      copy_codes(tile, own, cache().row(page, slot), listed);
    } else {
      copy_wide(tile, own, cache().row(page, slot), listed);
    }
    if constexpr (kSparse && kFp8) {
      const int byte = own % 4 * 4;
      const bool present = listed && byte < cache().scale_bytes;
      ptx::copy_word(notes.scales[own / 4] + byte, cache().scales(page, slot) + byte,
                     present ? 4 : 0);
    }
    if constexpr (kSparse) {
      const u32 bits = ptx::warp_or(u32{listed} << own / 4 % 8);
      if (own % kWarpThreads == 0) reinterpret_cast<u8*>(&notes.listed)[own / kWarpThreads] = bits;
    }
    advance(own);
  }

  // Once the warp's own copies have landed. Scaled values are rounded once.
  static TT_DEVICE void widen(const MlaParams& params, Tile& tile, const GatherNotes& notes) {
    const u32 own = ptx::fresh_thread() % (kGatherWarps * kWarpThreads);
    const int column = own % 4 * kChunkCodes;
    const auto start = tile.place(own / 4, column);
    const int panels = kSparse ? params.latent.code_columns / Tile::kPanelColumns : Tile::kPanels;
    struct Read {
      u32 codes[4];
      float scale;
    };
    Read reads[Tile::kPanels];
#pragma unroll
    for (int panel = -kReadsAhead; panel < (kSparse ? kMostCodePanels : Tile::kPanels); ++panel) {
      if (const int next = panel + kReadsAhead; next < (kSparse ? kMostCodePanels : panels)) {
        ptx::load_four_words(reads[next].codes, start.further(next * Tile::kPanelColumns));
        if constexpr (kSparse) {
          reads[next].scale =
              params.latent.read_scale(notes.scales[own / 4], next * Tile::kPanelColumns + column);
        }
      }
      if (panel < 0) continue;
      if (panel >= kFewestCodePanels && panel >= panels) break;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          pairs[i] =
              ptx::e4m3x2_to_f16x2(ptx::half_of(reads[panel].codes[2 * half + i / 2], i % 2));
          if constexpr (kSparse) {
            const auto [low, high] = halves_to_floats(pairs[i]);
            pairs[i] =
                ptx::pack<Tile::kElement>(low * reads[panel].scale, high * reads[panel].scale);
          }
        }
        ptx::store_four_words(start.further(panel * Tile::kPanelColumns + 8 * half), pairs);
      }
    }
  }

 private:
  static constexpr u32 kNone = ~0U;
  static constexpr u32 kMostRowLines = 7;
  static constexpr int kChunkCodes = 16;
  static constexpr int kReadsAhead =
      kSparse ? 3 : 4;  // they queue behind those of the tensor cores
  static constexpr int kMostCodePanels = kLatentColumns / Tile::kPanelColumns;
  static constexpr int kFewestCodePanels = kMostCodePanels - 1;

  struct Entry {
    u32 low;
    u32 high;
  };

  TT_DEVICE const LatentCache& cache() const { return params_.latent; }
  TT_DEVICE int key(int ahead) const { return key_ - ahead * kMlaKeys; }

  TT_DEVICE Entry look_up(int ahead) const {
    const u32 nearest = clamp(key(ahead), 0, keys_.end - 1);
    const auto* const entry = reinterpret_cast<const u32*>(
        entries_ +
        (kSparse ? nearest : cache().page_size.divide(nearest)) * params_.entry_strides[1]);
    return {__ldg(entry), params_.wide_entries ? __ldg(entry + 1) : 0};
  }

  // A slot, or the id of a page. One outside the pool marks the work tile as broken.
  TT_DEVICE u32 checked(Entry entry, int ahead) const {
    const bool exists = key(ahead) >= keys_.begin && key(ahead) < keys_.end;
    const bool in_pool =
        entry.high == 0 && entry.low < (kSparse ? cache().pool_slots : params_.pages);
    const bool skipped =
        kSparse && (params_.skips_outside ||
                    (entry.low == kNone && entry.high == (params_.wide_entries ? kNone : 0)));
    if (exists && !in_pool && !skipped) work_.request.kind = Sequence::Kind::broken;
    return exists && in_pool ? entry.low : kNone;
  }

  TT_DEVICE uint2 place_of(int ahead) const {
    const u32 id = ids_[ahead] == kNone ? 0 : ids_[ahead];
    const u32 place = kSparse ? id : max(key(ahead), 0);
    const u32 page = cache().page_size.divide(place);
    return {kSparse ? page : id, place - page * cache().page_size.value};
  }

  TT_DEVICE void advance(u32 own) {
    key_ -= kMlaKeys;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) ids_[i] = ids_[i + 1];
    ids_[kAhead] = checked(pending_, kAhead);
    pending_ = look_up(kAhead + 1);
    if constexpr (kAhead > 0) {
      const auto [page, slot] = place_of(kAhead);
      const u32 last = cache().wide_offset + cache().wide_columns * sizeof(u16) - 1;
      for (u32 line = own % 4; line < kMostRowLines && ids_[kAhead] != kNone; line += 4)
        ptx::prefetch_to_l2(cache().row(page, slot) + ::min(128 * line, last), 1);
    }
    __syncwarp();
  }

  // Eight lanes copy a whole line at a time.
  TT_DEVICE void copy_wide(Tile& tile, u32 own, const u8* row, bool listed) const {
    const u32 lanes = ptx::lanes_where(listed);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 in_warp = half * 4 + own / 8 % 4;
      const u8* const source =
          reinterpret_cast<const u8*>(ptx::from_lane(reinterpret_cast<u64>(row), 4 * in_warp)) +
          own % 8 * 16;
      const auto start = tile.place(own / kWarpThreads * 8 + in_warp, own % 8 * 8);
      const bool present = lanes >> 4 * in_warp & 1;
#pragma unroll
      for (int column = 0; column < kMlaKeyColumns; column += Tile::kPanelColumns) {
        if (column < kLatentColumns || column < cache().wide_columns)
          ptx::copy_chunk(start.further(column), source + column * sizeof(u16), present);
      }
    }
  }

  // A list's rows lie apart, so no more of their lines is fetched than they need.
  TT_DEVICE void copy_codes(Tile& tile, u32 own, const u8* row, bool listed) const {
    const auto start = tile.place(own / 4, own % 4 * kChunkCodes);
    const u8* const codes = row + own % 4 * kChunkCodes;
#pragma unroll
    for (int panel = 0; panel < (kSparse ? kMostCodePanels : Tile::kPanels); ++panel) {
      const int column = panel * Tile::kPanelColumns;
      if (!kSparse || panel < kFewestCodePanels || column < cache().code_columns)
        ptx::copy_chunk<!kSparse>(start.further(column), codes + column, listed);
    }
    if (!kSparse || cache().wide_columns == 0) return;
    const u8* const wide = row + cache().wide_offset + own % 4 * kChunkCodes * sizeof(u16);
    const u32 panel = cache().code_columns / Tile::kPanelColumns * Tile::kPanelBytes;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      ptx::copy_chunk<false>(start.further(8 * half) + panel, wide + 16 * half, listed);
  }

  const MlaParams& params_;
  PagedWorkTile& work_;
  const u8* entries_;
  Range keys_;  // of the split
  int key_;     // the thread's, in the next block
  u32 ids_[kAhead + 1];
  Entry pending_;
};

}  // namespace truetile::kernels
