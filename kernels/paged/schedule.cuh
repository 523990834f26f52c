// Fills the dynamic scheduler's list for a call on a paged cache, from the real lengths, in one
// CTA.
//
// Split-KV is chosen so that no work tile is much more than a worker's part of the whole. A
// request's splits are its part of the workers, rounded down, so its work tiles stay within whole
// waves and scratch is bounded by the number of SMs. Further waves stop at 16 splits a request,
// which the merge reads in one round trip: on an H100, 49 splits cost 7 us more than they saved.
//
// Requests are sorted so that the longest work tiles start first, since a long one that started
// late would finish alone. If all are short, decodes are instead dealt evenly among prefills.
// Memory bounds the first and arithmetic the second, so both stay busy, and a mixed batch takes 18%
// less time.
#pragma once

#include "core/offsets.cuh"
#include "paged/tile_scheduler.cuh"
#include "ptx/grid.cuh"
#include "ptx/math.cuh"

namespace truetile::kernels {

class SchedulePaged {
 public:
  static TT_DEVICE void run(const SchedulePagedParams& params) {
    __shared__ Shared shared;
    if (threadIdx.x < 2 * kClasses) shared.classes[threadIdx.x] = 0;
    if (threadIdx.x == 0) shared.blocks = shared.partial_rows = shared.merged_rows = 0;
    __syncthreads();
    ptx::let_next_grid_launch();
    ptx::wait_for_previous_grid();

    // A thread keeps its first request, so that a batch of ordinary size never leaves registers.
    const bool ragged = params.ragged();
    const int count = params.requests + (ragged ? kGapSequences : 0);
    Offsets<> queries = {params.query_offsets, params.requests, params.queries};
    Offsets<> keys = {params.key_offsets, params.requests, params.most_keys};
    PagedRequest kept = {};
    for (int first = 0; first < count; first += kScheduleThreads) {
      const int place = first + threadIdx.x;
      const PagedRequest request = read_request(params, queries, keys, place - ragged);
      if (first == 0) kept = request;
      if (first > 0 && place < count) params.unsorted[place] = request;
      claim(shared.blocks,
            place < count ? u64{units_of(params, request)} * blocks_of(params, request) : 0);
    }
    __syncthreads();

    // Whole warps visit, but only for places that one of their lanes has.
    const auto for_each_request = [&](auto visit) {
      for (int first = 0; first + threadIdx.x / kWarpThreads * kWarpThreads < count;
           first += kScheduleThreads) {
        const int place = first + threadIdx.x;
        const bool stored = first > 0 && place < count;
        PagedRequest request = stored ? params.unsorted[place] : kept;
        visit(request, place < count && request.band.queries > 0);
        if (first == 0) kept = request;
        if (stored) params.unsorted[place] = request;
      }
    };
    for_each_request(
        [&](PagedRequest& request, bool exists) { classify(params, shared, request, exists); });
    __syncthreads();
    if (threadIdx.x < kWarpThreads) start_classes(params, shared);
    __syncthreads();
    for_each_request([&](PagedRequest& request, bool exists) {
      if (!exists) return;
      const u64 start = shared.classes[request.size_class];
      request.first_work_tile += start >> 32;
      params.sorted[static_cast<u32>(start) + request.rank_in_class] = request;
    });
  }

 private:
  static constexpr int kClasses = kWarpThreads;
  static constexpr int kAmpleSplits =
      8;  // of the shortest make a work tile's fixed costs negligible

  static constexpr int kTilesToMix = 3;  // of the longest, in a worker's part

  struct Shared {
    // work tiles << 32 | requests: a class's size, and then its start. Those of decodes come
    // second.
    u64 classes[2 * kClasses];
    u64 blocks;
    u32 partial_rows;
    u32 merged_rows;
  };

  static TT_DEVICE PagedRequest read_request(const SchedulePagedParams& params, Offsets<>& queries,
                                             Offsets<>& keys, int index) {
    int length = length_of(params, index);
    const Extent rows =
        params.ragged() ? queries.extent_of(index) : Extent{{0, params.queries}, true};
    Extent slots = {};
    if (params.key_offsets.data != nullptr) {
      slots = keys.extent_of(index);
      length = params.is_gap(index) ? 0 : slots.intact ? slots.rows.size() : -1;
    }
    PagedRequest request = request_of(params, index, rows, length);
    request.first_slot = slots.rows.begin;
    return request;
  }

  // An atomic addition for each lane, made once for the warp: 64-bit ones are loops.
  static TT_DEVICE u64 claim(u64& next, u64 size) {
    const u64 end = ptx::sum_so_far(size);
    const u64 start = ptx::lane() == kWarpThreads - 1 && end != 0 ? atomicAdd(&next, end) : 0;
    return ptx::from_lane(start, kWarpThreads - 1) + end - size;
  }

  static TT_DEVICE u32 units_of(const SchedulePagedParams& params, const PagedRequest& request) {
    const u32 rows = request.band.queries * params.heads.group.value;
    return params.tile_rows.divide(rows + params.tile_rows.value - 1) * params.heads.kv_heads.value;
  }

  // Rounding down keeps the work tiles of split requests within whole waves, which bounds the
  // scratch.
  static TT_DEVICE int splits_of(const SchedulePagedParams& params, const PagedRequest& request,
                                 int blocks, float all_blocks) {
    if (params.fixed_splits > 0) {
      const int rows = request.band.queries * params.heads.group.value;
      if (rows > params.most_split_rows) return 1;
      return clamp(params.shortest_split.divide(blocks), 1, params.fixed_splits);
    }
    // More waves level the CTAs, but only up to the splits that merge in one round trip.
    const int waves = clamp(
        all_blocks * ptx::reciprocal(params.workers * kAmpleSplits * params.shortest_split.value),
        1, kMostWavesOfSplits);
    const float in_one_wave = blocks * ptx::reciprocal(all_blocks + 1e-3F) * params.workers;
    const int splits = max(static_cast<int>(in_one_wave),
                           min(static_cast<int>(in_one_wave * waves), kSplitsMergedAtOnce));
    return clamp(splits, 1, max(params.shortest_split.divide(blocks), 1));
  }

  // Gives the request its splits and their scratch, and its place and first work tile within its
  // class.
  static TT_DEVICE void classify(const SchedulePagedParams& params, Shared& shared,
                                 PagedRequest& request, bool exists) {
    const int blocks = blocks_of(params, request);
    request.splits = splits_of(params, request, blocks, shared.blocks);
    const bool decodes = request.band.queries * params.heads.group.value <= kWarpgroupRows;
    request.size_class = class_of(blocks * ptx::reciprocal(request.splits)) + decodes * kClasses;
    if (exists && params.merges(request)) {
      const u32 rows = request.band.queries * params.heads.all();
      request.first_partial = atomicAdd(&shared.partial_rows, rows * request.splits);
      request.first_merged = atomicAdd(&shared.merged_rows, rows);
    }
    const u64 work_tiles = units_of(params, request) * request.splits;
    for (bool waiting = exists; const u32 lanes = ptx::lanes_where(waiting);) {
      const int served_class = ptx::from_lane(request.size_class, __ffs(lanes) - 1);
      const bool served = waiting && request.size_class == served_class;
      const u64 claimed = claim(shared.classes[served_class], served ? work_tiles << 32 | 1 : 0);
      if (!served) continue;
      request.first_work_tile = claimed >> 32;
      request.rank_in_class = claimed;
      waiting = false;
    }
  }

  // Two to an octave, with the longest first.
  static TT_DEVICE int class_of(float blocks) {
    const int halves_of_octaves = (__float_as_int(blocks + 1.0F) >> 22) - 2 * 127;
    return max(kClasses - 1 - halves_of_octaves, 0);
  }

  static TT_DEVICE void start_classes(const SchedulePagedParams& params, Shared& shared) {
    u64& others = shared.classes[ptx::lane()];
    u64& decodes = shared.classes[kClasses + ptx::lane()];
    const u64 others_end = ptx::sum_so_far(others);
    const u64 decodes_end = ptx::sum_so_far(decodes);
    const u64 all_others = ptx::from_lane(others_end, kClasses - 1);
    const u64 all = all_others + ptx::from_lane(decodes_end, kClasses - 1);
    const u32 work_tiles = all >> 32;
    const u32 first_decode = all_others >> 32;
    // A long work tile that started late would finish alone.
    const int longest_allowed =
        class_of(shared.blocks * ptx::reciprocal(kTilesToMix * params.workers));
    const bool mixes = first_decode > 0 && first_decode < work_tiles &&
                       !ptx::any_lane(others + decodes > 0 && ptx::lane() < longest_allowed);
    others = others_end - others + (mixes ? 0 : decodes_end - decodes);
    decodes = decodes_end - decodes + (mixes ? all_others : others_end);
    if (ptx::lane() > 0) return;
    const u32 fraction =
        mixes ? ceil_div<u64>(u64{work_tiles - first_decode} << 32, work_tiles) : 0;
    *params.totals = {static_cast<u32>(all), work_tiles, shared.merged_rows, first_decode,
                      fraction};
  }
};

}  // namespace truetile::kernels
