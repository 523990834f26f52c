// The producer side of Hopper's paged and MLA kernels: the way of work tiles, and of their key and
// value blocks, into the consumers' stages.
//
// One warp finds work tiles. A loader warp looks up pages and loads whole pieces of them, so it has
// no edge cases. Blocks that need more pass through the convert warps, which zero the values that
// no query sees and widen an e4m3 cache. Keys that only one tile reads are marked to leave L2
// first, so that the tables and partial results stay there. Where rows are made of aligned 256-byte
// pieces, the tensor map has a miss in L2 fetch a whole piece, which gains 2% in a decode on an
// H100.
#pragma once

#include "attention/sm90_dim_parts.cuh"
#include "core/decode.cuh"
#include "core/schedule.hpp"
#include "core/sm90_pipeline.cuh"
#include "core/sm90_tile.cuh"
#include "paged/sm90_tile_scheduler.cuh"
#include "ptx/copy.cuh"

namespace truetile::kernels::sm90 {

// Fetches the first keys of a work tile into L2, by a whole warp.
template <PagedTile kTile, int kKeys>
TT_DEVICE void prefetch_first_keys(const PagedBaseParams& params, const PagedWorkTile& guess,
                                   const auto&... sides) {
  const int end = guess.top_key + kTile.block_keys;
  const Range keys = {max(guess.keys.begin, end - min(kKeys, guess.steps * kTile.block_keys)),
                      min(guess.keys.end, end)};
  const u8* const entries = params.entries + guess.request.index * params.entry_strides[0];
  const int first = kTile.ctas() > 1 ? ptx::cluster_rank() * kWarpThreads : 0;
  constexpr int kStride = kTile.ctas() * kWarpThreads;
  u32 ids[kKeys / kStride];
#pragma unroll
  for (int i = 0; i < kKeys / kStride; ++i) {
    const int key = keys.end - 1 - first - i * kStride - ptx::lane();
    const auto* const entry =
        entries + params.page_size.divide(max(key, 0)) * params.entry_strides[1];
    ids[i] =
        key >= keys.begin ? page_id(params, reinterpret_cast<const u32*>(entry)) : params.pages;
  }
#pragma unroll
  for (int i = 0; i < kKeys / kStride; ++i) {
    const int key = keys.end - 1 - first - i * kStride - ptx::lane();
    if (ids[i] >= params.pages) continue;
    const u32 slot = key - params.page_size.divide(key) * params.page_size.value;
    (ptx::prefetch_to_l2(sides.data + ids[i] * sides.page_bytes + slot * sides.slot_bytes +
                             guess.kv_head * sides.head_bytes,
                         sides.row_bytes),
     ...);
  }
  __syncwarp();
}

// A short call spends a quarter of its time getting started, and memory idles as the kernel before
// it winds down. So while that may still be running, a warp guesses the CTA's first work tile from
// the lengths as they are, and has its first keys fetched into L2. A wrong guess costs only time.
template <PagedTile kTile, int kKeys>
TT_DEVICE void guess_first_work_tile(const PagedBaseParams& params, PagedTileScheduler& scheduler,
                                     const auto&... sides) {
  PagedRequest own;
  if (!params.schedule.stream_k ||
      !WorkTileFinder<kTile>::guess_first(params, scheduler.guess, own))
    return;
  __syncwarp();
  if (ptx::uniform(scheduler.guess.steps) > 0)
    prefetch_first_keys<kTile, kKeys>(params, scheduler.guess, sides...);
  ptx::wait_for_previous_grid();
  if (StreamK::confirms(params.schedule, own)) scheduler.offer_first(scheduler.guess);
}

// Where the rows of a block lie in the cache.
template <int kKeys>
struct alignas(16) RowAddresses {
  const u8* of[kKeys];
};

// One warp's loads of the key blocks, or the value blocks, of a paged cache. Pages that hold none
// of a work tile's keys are neither looked up nor loaded, and their rows of the stage may hold
// anything.
//
// With `kByRows` a lane finds every 32nd row of a block, and else one piece, which TMA loads.
template <PagedTile kTile, bool kByRows>
class PageLoader {
 public:
  TT_DEVICE PageLoader(const PagedBaseParams& params, const CacheSide& side, PagedWorkTile& work,
                       RowAddresses<kTile.block_keys>& addresses)
      : params_(params),
        side_(side),
        work_(work),
        addresses_(addresses),
        entries_(params.entries + work.request.index * params.entry_strides[0]),
        kv_head_(ptx::uniform(work.kv_head)),
        first_slot_(kByRows ? 0 : ptx::uniform(work.request.first_slot)),
        // What only one tile reads should not push the tables and partial results out of the cache.
        policy_(ptx::any_lane(work.request.band.queries * params.schedule.heads.group.value <=
                              kTile.rows)),
        row_(ptx::fresh_lane() * rows()),
        first_needed_(work.keys.begin & -rows()),
        last_needed_(work.keys.end - 1 & -rows()) {
    ptx::pin(entries_);
    ptx::pin(row_);
  }

  // Starts to read the table a block ahead, since that can take as long as a block does. Nothing
  // here waits for it. The nearest piece that is needed stands in for one that is not, which spares
  // branches.
  TT_DEVICE void look_up(int first_key) {
#pragma unroll
    for (int i = 0; i < kPlaces; ++i) {
      const int key = first_key + row_ + i * kWarpThreads;
      const u32 nearest = clamp(key, first_needed_, last_needed_);
      const u32 page = params_.page_size.divide(nearest);
      const auto* const entry =
          reinterpret_cast<const u32*>(entries_ + page * params_.entry_strides[1]);
      places_[i] = {.id = page_id(params_, entry),
                    .id_high = params_.wide_entries ? entry[1] : 0,
                    .slot = first_slot_ + nearest - page * params_.page_size.value};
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
      in_pool &= id < params_.pages && id_high == 0;
      if constexpr (kByRows) {
        addresses_.of[row_ + i * kWarpThreads] = side_.data + kv_head_ * side_.head_bytes +
                                                 (in_pool ? id : 0) * side_.page_bytes +
                                                 slot * side_.slot_bytes;
      }
    }
    if (!in_pool) work_.request.kind = Sequence::Kind::broken;  // read after the block has landed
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
  static constexpr int kClusterSize = kTile.cluster_size;
  static constexpr int kPlaces = kByRows ? ceil_div(kKeys, kWarpThreads) : 1;

  struct Place {
    u32 id;
    u32 id_high;
    u32 slot;
  };

  TT_DEVICE int rows() const { return kByRows ? 1 : params_.piece_rows; }

  template <class Tile>
  TT_DEVICE void copy_pieces(Place place, bool copies, Tile& tile, ptx::Mbarrier& landed) const {
    const int pieces = __popc(ptx::lanes_where(copies));
    if (row_ == 0) landed.arrive_expecting(pieces * rows() * (Tile::kBytes / kKeys));
    if (!copies) return;
    // The CTAs of a cluster fetch alternate pieces for each other.
    if (kClusterSize > 1 && ptx::lane() % kClusterSize != ptx::cluster_rank()) return;
#pragma unroll
    for (int panel = 0; panel < (Tile::kByAtoms ? 1 : Tile::kPanels); ++panel) {
      const u32 destination = tile.address() + panel * Tile::kPanelBytes + Tile::row_offset(row_);
      const ptx::BoxCorner corner = {
          first_own_column<kTile.dim_parts>() + panel * Tile::kPanelColumns,
          static_cast<int>(place.slot), kv_head_, static_cast<int>(place.id)};
      if constexpr (kClusterSize > 1) {
        ptx::tma_multicast<kClusterSize>(destination, side_.map, corner, landed, policy_);
      } else {
        ptx::tma_load(destination, side_.map, corner, landed, policy_);
      }
    }
  }

  // Neighbouring lanes copy a row together, and each such group two rows in every round, whose
  // swizzle is the same in all rounds. Addresses are read in batches, since reads of shared memory
  // queue behind those of the tensor cores.
  template <class Tile>
  TT_DEVICE void copy_rows(Tile& tile, ptx::Mbarrier& landed) const {
    constexpr int kRowLanes = Tile::kRowBytes / 16;
    constexpr int kRoundRows = 2 * kWarpThreads / kRowLanes;
    constexpr int kRounds = kKeys / kRoundRows;
    constexpr int kBatch = kRounds % 4 == 0 && !Tile::kByAtoms ? 4 : 2;
    const u32 lane = ptx::fresh_lane();
    const u32 row = lane / kRowLanes * 2;
    const u32 column = lane % kRowLanes * 16 / bytes_of(Tile::kElement);
    const u32 byte =
        lane % kRowLanes * 16 + bytes_of(Tile::kElement, first_own_column<kTile.dim_parts>());
    const u32 starts[] = {tile.place(row, column).address, tile.place(row + 1, column).address};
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
          ptx::copy_chunk(starts[i % 2] + tile.offset((first + i / 2) * kRoundRows,
                                                      panel * Tile::kPanelColumns),
                          source + skipped, Tile::kByAtoms || byte + skipped < side_.row_bytes);
        }
      }
    }
    landed.expect_copies();
    __syncwarp();
    landed.arrive(lane == 0);
  }

  const PagedBaseParams& params_;
  const CacheSide& side_;
  PagedWorkTile& work_;
  RowAddresses<kKeys>& addresses_;
  const u8* entries_;  // of the request
  int kv_head_;
  int first_slot_;  // packed keys always come by TMA
  ptx::EvictionPolicy policy_;
  int row_;           // the first of the lane's piece
  int first_needed_;  // where the pieces start that hold the work tile's first and last key
  int last_needed_;
  bool needed_;
  Place places_[kPlaces];
};

// What a block needs between landing and the tensor cores. A slot that no query sees may hold NaN.
// The mask takes care of its key, but its value must be zero, since 0 * NaN is NaN.

// Among the last `kWarps` warps of a warpgroup. It is read anew, like ptx::fresh_lane().
template <int kWarps>
TT_DEVICE u32 thread_among() {
  return ptx::fresh_thread() % (kWarps * kWarpThreads);
}

// Each thread of `kWarps` warps takes the elements that it has in widen_rows().
template <int kWarps, Element kElement, int kRows, int kColumns, bool kByAtoms>
TT_DEVICE void zero_rows_outside(SmemTile<kElement, kRows, kColumns, kByAtoms>& tile, Range kept) {
  constexpr int kThreads = kWarps * kWarpThreads;
  constexpr int kRowThreads = max(kThreads / kRows, 1);
#pragma unroll 1
  for (u32 thread = thread_among<kWarps>(); thread < kRows * kRowThreads; thread += kThreads) {
    const int row = thread % kRows;
    if (row >= kept.begin && row < kept.end) continue;
    const auto start = tile.place(row, thread / kRows * 16);
#pragma unroll
    for (int i = 0; i < kColumns / 8 / kRowThreads; ++i)
      ptx::store_four_words(start.further(i / 2 * kRowThreads * 16 + i % 2 * 8), {0, 0, 0, 0});
  }
}

// From e4m3 to float16, by `kWarps` warps. Neighbouring threads take
// neighbouring rows, which the swizzle puts in different banks.
template <int kWarps, int kRows, int kColumns, bool kByAtoms>
TT_DEVICE void widen_rows(const SmemTile<Element::float8_e4m3, kRows, kColumns, kByAtoms>& codes,
                          SmemTile<Element::float16, kRows, kColumns, kByAtoms>& tile) {
  constexpr int kRowThreads = kWarps * kWarpThreads / kRows;
  constexpr int kRoundColumns = kByAtoms          ? kColumns / 3
                                : kColumns == 256 ? 128
                                                  : kColumns;  // longer rounds spill
  constexpr int kChunks = kRoundColumns / 16 / kRowThreads;
  constexpr int kAhead = min(kChunks, 4);  // reads queue behind those of the tensor cores
  const u32 thread = thread_among<kWarps>();
  const int row = thread % kRows;
  const int first_column = kRowThreads == 1 ? 0 : thread / kRows * 16;
  auto source = codes.place(row, first_column);
  auto destination = tile.place(row, first_column);
  const auto column_of = [&](int chunk) { return chunk * kRowThreads * 16; };
#pragma unroll 1
  for (int round = 0; round < kColumns / kRoundColumns; ++round) {
    u32 words[kChunks][4];
#pragma unroll
    for (int chunk = -kAhead; chunk < kChunks; ++chunk) {
#pragma unroll
      for (int half = 0; half < (chunk < 0 ? 0 : 2); ++half) {
        u32 pairs[4];
#pragma unroll
        for (int pair = 0; pair < 4; ++pair)
          pairs[pair] =
              ptx::e4m3x2_to_f16x2(ptx::half_of(words[chunk][half * 2 + pair / 2], pair % 2));
        ptx::store_four_words(destination.further(column_of(chunk) + half * 8), pairs);
      }
      if (chunk + kAhead < kChunks)
        ptx::load_four_words(words[chunk + kAhead], source.further(column_of(chunk + kAhead)));
    }
    source.address += codes.offset(0, kRoundColumns);
    destination.address += tile.offset(0, kRoundColumns);
  }
}

// e4m3 becomes float16 in one instruction a pair and bfloat16 in four, so the MMAs with an e4m3
// cache are always in float16, and bfloat16 queries are brought into its range. Rewrites the warp's
// 16 rows, and returns the power of two by which this thread's two became too small. It is exact
// for every value above 2^-31 of the largest in those two rows. `bound(largest)` may raise that.
template <int kRows, int kColumns, bool kByAtoms>
TT_DEVICE float bfloat16_to_float16(SmemTile<Element::float16, kRows, kColumns, kByAtoms>& q,
                                    int warp_row, auto bound) {
  constexpr int kPanelSlices = panel_columns(kColumns) / kMmaDepth;
  const u32 lane = ptx::fresh_lane();
  const auto for_each_slice = [&](auto visit) {
    auto start = q.place(warp_row + lane % 16, lane / 16 * 8);
#pragma unroll 1
    for (int panel = 0; panel < q.kPanels; ++panel, start.address += q.kPanelBytes) {
      u32 slices[kPanelSlices][4];
#pragma unroll
      for (int i = 0; i < kPanelSlices; ++i)
        ptx::load_matrices(slices[i], start.further(i * kMmaDepth));
#pragma unroll
      for (int i = 0; i < kPanelSlices; ++i) visit(slices[i], start.further(i * kMmaDepth));
    }
  };

  float largest = 0;  // of the finite values
  for_each_slice([&](const u32(&pairs)[4], u32) {
#pragma unroll
    for (const u32 pair : pairs) {
      const float2 values = pair_to_floats(ptx::fma_bf16x2(pair, 0, pair));  // Inf * 0 is NaN
      largest = fmaxf(largest, fmaxf(fabsf(values.x), fabsf(values.y)));
    }
  });
  constexpr int kTopPower = 14;
  const int exponent = __float_as_int(bound(ptx::max_lanes<4>(largest))) >> 23;
  const int shortfall = max(exponent - 127 - kTopPower, -64);

  const float factor = ptx::power_of_two(-shortfall);
  for_each_slice([&](u32(&pairs)[4], u32 address) {
#pragma unroll
    for (u32& pair : pairs) {
      const float2 values = pair_to_floats(pair);
      pair = ptx::pack<Element::float16>(values.x * factor, values.y * factor);
    }
    ptx::store_matrices(address, pairs);
  });
  __syncwarp();
  return ptx::power_of_two(shortfall);
}

// One warp's view of the KV loader. Blocks land in the stages themselves, or if they are to be
// widened in tiles of their own, which `landed` hands back once they are widened.
template <PagedTile kTile, class Tile, int kStages, class LandingTile, int kLandingStages>
class KvLoader {
 public:
  static constexpr bool kWidens = LandingTile::kElement != Tile::kElement;

  TT_DEVICE KvLoader(Tile (&stages)[kStages], Pipeline<kStages, kTile.cluster_size>& pipeline,
                     LandingTile (&landing)[kLandingStages], Pipeline<kLandingStages>& landed,
                     bool holds_values)
      : stages_(stages),
        landing_(landing),
        ready_(pipeline),
        landed_(landed),
        holds_values_(holds_values) {}

  // The next work tile is asked for on `wanted`, if that is given.
  template <bool kByRows>
  TT_DEVICE void load(const PagedBaseParams& params, const CacheSide& side, PagedWorkTile& work,
                      RowAddresses<kTile.block_keys>& addresses, ptx::Mbarrier* wanted) {
    constexpr int kStepsToFetch = 3;  // before the end: enough to hide the round trips
    PageLoader<kTile, kByRows> loader(params, side, work, addresses);
    int left = ptx::uniform(work.steps);
    int key = ptx::uniform(work.top_key);
    const int fetch_at = min(left, kStepsToFetch);
    if (left > 0) loader.look_up(key);
#pragma unroll 1
    for (Range seen = first_seen(work);; key -= kKeys, --left, seen = next_seen(seen)) {
      if (wanted != nullptr && left == fetch_at) wanted->arrive(ptx::lane() == 0);
      if (left == 0) break;
      kWidens ? landed_.wait_until_empty() : ready_.wait_until_empty();
      const bool converted = needs_converting(seen, kByRows);
      loader.load(landing_tile(), converted ? landed_.full() : ready_.full(), [&] {
        if (left > 1) loader.look_up(key - kKeys);
      });
      advance(converted);
    }
  }

  // The rows of a work tile's first block that hold its keys, and of the block after another.
  static TT_DEVICE Range first_seen(const PagedWorkTile& work) {
    return {ptx::uniform(work.keys.begin - work.top_key),
            ptx::uniform(work.keys.end - work.top_key)};
  }
  static TT_DEVICE Range next_seen(Range seen) { return {seen.begin + kKeys, seen.end + kKeys}; }

  // By `kWarps` warps, which call it for every block.
  template <int kWarps>
  TT_DEVICE void convert_block(Range seen, bool by_rows) {
    const bool converts = needs_converting(seen, by_rows);
    if (converts) {
      landed_.wait_until_full();
      if constexpr (kWidens) {
        ready_.wait_until_empty();
        widen_rows<kWarps>(landing_tile(), stages_[ready_.stage()]);
      }
      if (needs_zeros(seen)) zero_rows_outside<kWarps>(stages_[ready_.stage()], seen);
      ptx::fence_async_proxy();
      __syncwarp();
      ready_.full().arrive(ptx::lane() == 0);
      if constexpr (kWidens) landed_.empty().arrive(ptx::lane() == 0);
    }
    advance(converts);
  }

  // In place of load() and convert_block(), for a stage that the convert warps fill with something
  // else. They run ahead of a 16-bit cache's stages, so the loader tells them when it is free.
  TT_DEVICE void leave_stage() {
    if constexpr (kWidens) return;
    ready_.wait_until_empty();
    landed_.full().arrive(ptx::lane() == 0);
    advance(true);
  }

  TT_DEVICE void fill_stage(auto start_copies) {
    kWidens ? ready_.wait_until_empty() : landed_.wait_until_full();
    start_copies(stages_[ready_.stage()]);
    ready_.full().expect_copies();
    __syncwarp();
    ready_.full().arrive(ptx::lane() == 0);
    advance(!kWidens);
  }

 private:
  static constexpr int kKeys = kTile.block_keys;

  TT_DEVICE LandingTile& landing_tile() const {
    return landing_[kWidens ? landed_.stage() : ready_.stage()];
  }

  TT_DEVICE bool needs_zeros(Range seen) const {
    return holds_values_ && (seen.begin > 0 || seen.end < kKeys);
  }

  // Other blocks go straight from the loader to the consumers.
  TT_DEVICE bool needs_converting(Range seen, bool by_rows) const {
    return kWidens || by_rows || needs_zeros(seen);
  }

  TT_DEVICE void advance(bool converted) {
    if (converted) landed_.advance();
    ready_.advance();
  }

  Tile (&stages_)[kStages];
  LandingTile (&landing_)[kLandingStages];
  PipelineState<kStages, kTile.cluster_size> ready_;
  PipelineState<kLandingStages> landed_;
  bool holds_values_;
};

template <PagedTile kTile, class Tile, int kStages, class LandingTile, int kLandingStages>
TT_DEVICE auto kv_loader_of(Tile (&stages)[kStages], auto& pipeline,
                            LandingTile (&landing)[kLandingStages], auto& landed,
                            bool holds_values) {
  return KvLoader<kTile, Tile, kStages, LandingTile, kLandingStages>(stages, pipeline, landing,
                                                                     landed, holds_values);
}

// Calls body<by rows>().
TT_DEVICE void with_way_of_loading(const PagedBaseParams& params, auto body) {
  if (params.piece_rows >= kFewestTmaRows) return body.template operator()<false>();
  body.template operator()<true>();
}

}  // namespace truetile::kernels::sm90
