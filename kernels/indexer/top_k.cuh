// The exact top k of each query's scores, by radix select. A CTA takes a query, and has an SM to
// itself, so that a row of up to 200 KiB is read from L1 after the first pass.
//
// Up to three passes count the scores by 11 more of their bits, which finds the lowest one to keep.
// A warp has one stretch of the row, and two more passes count and write the keys that it keeps. So
// they come out in their own order, and of equal scores the first keys stay.
#pragma once

#include "indexer/params.hpp"
#include "ptx/grid.cuh"

namespace truetile::kernels {

class TopK {
 public:
  static TT_DEVICE void run(const TopKParams& params) {
    __shared__ Shared shared;
    const int query = params.round.begin + blockIdx.x;
    int* const out = params.out + query * params.out_stride;
    for (auto& counts : shared.counts) counts[threadIdx.x] = {};
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    const SeenKeys seen = params.seen.of(query);
    const bool broken = __syncthreads_or(!seen.intact || has_bad_offset(params));
    const int kept = broken ? params.top_k : min(seen.keys.size(), params.top_k);
    const bool selects = !broken && seen.keys.size() > params.top_k;
    if (selects) {
      const Row row(params.scores.data + blockIdx.x * params.scores.stride, seen.keys);
      write_keys(row, find_cut(row, params.top_k, shared), shared, out);
      __syncthreads();
    }
    for (int i = threadIdx.x; i < params.top_k; i += kTopKThreads) {
      out[i] = broken     ? kBadSlot
               : i < kept ? slot_of(params, seen.request, selects ? out[i] : seen.keys.begin + i)
                          : -1;
    }
    if (threadIdx.x == 0 && params.counts != nullptr) params.counts[query] = kept;
  }

 private:
  static constexpr int kWarps = kTopKThreads / kWarpThreads;
  static constexpr int kPasses = 3;
  static constexpr int kDigitBits = 11;
  static_assert(2 * kTopKThreads == 1 << kDigitBits && kWarps == kWarpThreads);

  // Ranks above `highest` stay, and the first `ties` of those from `lowest` to there.
  struct Cut {
    u32 lowest;
    u32 highest;
    u32 ties;
    bool keeps_all_ties;
  };

  struct Shared {
    uint2 counts[kPasses][kTopKThreads];  // from the highest digit down
    u32 of_warps[2][kWarps];
    Cut cut;
  };

  class Row {
   public:
    TT_DEVICE Row(const float* scores, Range keys) : scores_(scores), keys_(keys) {
      const int first = keys.begin & -kIndexerKeys;
      const int stretch = round_up(ceil_div(keys.end - first, kWarps), kIndexerKeys);
      first_ = first + threadIdx.x / kWarpThreads * stretch;
      end_ = min(first_ + stretch, keys.end);
    }

    // Calls `visit(key, ranks)` for the lane's four of each block. Unseen keys have rank 0.
    TT_DEVICE void for_each(auto visit) const {
#pragma unroll 1
      for (int first = first_; first < end_; first += kAtOnce * kIndexerKeys) {
        float4 read[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          if (const int block = first + i * kIndexerKeys; block < end_)
            read[i] = reinterpret_cast<const float4*>(scores_ + block)[ptx::lane()];
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int block = first + i * kIndexerKeys;
          if (block >= end_) break;
          const int key = block + 4 * ptx::lane();
          u32 ranks[] = {rank_of(read[i].x), rank_of(read[i].y), rank_of(read[i].z),
                         rank_of(read[i].w)};
          if (block < keys_.begin || block + kIndexerKeys > keys_.end) [[unlikely]] {
            for (int j = 0; j < 4; ++j)
              ranks[j] = key + j >= keys_.begin && key + j < keys_.end ? ranks[j] : 0;
          }
          visit(key, ranks);
        }
      }
    }

   private:
    static constexpr int kAtOnce = 4;

    // Adding 0 makes the two zeros equal, and every NaN the highest.
    static TT_DEVICE u32 rank_of(float score) {
      const int bits = __float_as_int(__fadd_rn(score, 0));
      return bits ^ (bits >> 31 | 0x80000000);
    }

    const float* scores_;
    Range keys_;
    int first_;
    int end_;
  };

  // By all threads. Of the counts of the warps before the caller's.
  static TT_DEVICE u32 sum_before(const u32 (&of_warps)[kWarps]) {
    return ptx::warp_sum(ptx::lane() < threadIdx.x / kWarpThreads ? of_warps[ptx::lane()] : 0);
  }

  static TT_DEVICE Cut find_cut(const Row& row, u32 top_k, Shared& shared) {
    Cut cut = {0, ~0U, top_k, false};
#pragma unroll 1
    for (int pass = 0; pass < kPasses && !cut.keeps_all_ties; ++pass) {
      const int shift = max(32 - (pass + 1) * kDigitBits, 0);
      u32* const counts = &shared.counts[pass][0].x;
      row.for_each([&](int, const u32(&ranks)[4]) {
        for (const u32 rank : ranks) {
          if (cut.highest - rank <= cut.highest - cut.lowest)
            atomicAdd(counts + ((cut.highest - rank) >> shift), 1);
        }
      });
      __syncthreads();
      const auto [upper, lower] = shared.counts[pass][threadIdx.x];
      const u32 in_warp = ptx::sum_so_far(upper + lower);
      if (ptx::lane() == kWarpThreads - 1) shared.of_warps[0][threadIdx.x / kWarpThreads] = in_warp;
      __syncthreads();
      const u32 above = sum_before(shared.of_warps[0]) + in_warp - upper - lower;
      if (above < cut.ties && cut.ties <= above + upper + lower) {
        const bool is_lower = cut.ties > above + upper;
        const u32 highest = cut.highest - ((2 * threadIdx.x + is_lower) << shift);
        const u32 ties = cut.ties - above - (is_lower ? upper : 0);
        shared.cut = {highest >> shift << shift, highest, ties, ties == (is_lower ? lower : upper)};
      }
      __syncthreads();
      cut = shared.cut;
    }
    return cut;
  }

  static TT_DEVICE void write_keys(const Row& row, const Cut& cut, Shared& shared, int* out) {
    u32 above = 0;
    u32 reached = 0;  // those above, and the ties
    row.for_each([&](int, const u32(&ranks)[4]) {
      for (const u32 rank : ranks) {
        above += rank > cut.highest;
        reached += rank >= cut.lowest;
      }
    });
    shared.of_warps[0][threadIdx.x / kWarpThreads] = ptx::warp_sum(above);
    shared.of_warps[1][threadIdx.x / kWarpThreads] = ptx::warp_sum(reached - above);
    __syncthreads();
    above = sum_before(shared.of_warps[0]);
    u32 ties = sum_before(shared.of_warps[1]);
    row.for_each([&](int key, const u32(&ranks)[4]) {
      const auto count_of = [&](u32 rank) {
        return rank > cut.highest ? 1 : rank >= cut.lowest ? 1 << 16 : 0;
      };
      const u32 own =
          count_of(ranks[0]) + count_of(ranks[1]) + count_of(ranks[2]) + count_of(ranks[3]);
      const u32 so_far = ptx::sum_so_far(own);
      u32 tie = ties + ((so_far - own) >> 16);
      u32 place = above + (so_far - own & 0xffff) + ::min(tie, cut.ties);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool tied = ranks[i] >= cut.lowest && ranks[i] <= cut.highest;
        if (ranks[i] > cut.highest || (tied && tie < cut.ties)) out[place++] = key + i;
        tie += tied;
      }
      const u32 all = ptx::from_lane(so_far, kWarpThreads - 1);
      above += all & 0xffff;
      ties += all >> 16;
    });
  }

  static TT_DEVICE bool has_bad_offset(const TopKParams& params) {
    const IndexTable& offsets = params.seen.offsets;
    bool bad = false;
    for (int i = threadIdx.x; offsets.data != nullptr && i < params.seen.requests;
         i += kTopKThreads)
      bad |= offsets[i] < 0 || offsets[i] > offsets[i + 1] || offsets[i + 1] > params.all_queries;
    return bad;
  }

  static TT_DEVICE int slot_of(const TopKParams& params, int request, u32 key) {
    const u32 index = params.page_size.divide(key);
    const int page = params.seen.page(request, index);
    if (page < 0) return kBadSlot;
    return params.positions ? key : key + (page - index) * params.page_size.value;
  }
};

}  // namespace truetile::kernels
