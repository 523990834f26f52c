// The exact top k of each query's scores, by radix select. A CTA takes a query, and its registers
// hold a stretch of 32,768 scores. Longer rows are read again in each pass. Memory bounds it, so a
// CTA also fetches the row of the next wave into L2.
//
// Up to three passes count the scores by 11 more of their bits, which finds the lowest one to keep.
// The last pass writes the keys in their own order, so of equal scores the first keys stay.
#pragma once

#include "indexer/params.hpp"
#include "ptx/copy.cuh"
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
      Row row(params.scores.data + blockIdx.x * params.scores.stride, seen.keys);
      if (blockIdx.x + params.wave < gridDim.x) row.prefetch(params.wave * params.scores.stride);
      write_keys(row, find_cut(row, params.top_k, shared), shared, out);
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
  static constexpr u32 kDigits = 1 << kDigitBits;
  static_assert(2 * kTopKThreads == kDigits && kWarps == kWarpThreads);

  // Ranks above `highest` stay, and the first `ties` of those from `lowest` to there.
  struct Cut {
    u32 lowest;
    u32 highest;
    u32 ties;
    bool keeps_all_ties;
  };

  struct Shared {
    uint2 counts[kPasses][kTopKThreads + 1];  // from the highest digit down, and then all others
    u32 of_warps[2][kWarps];
    Cut cut;
  };

  // A warp has 1024 adjacent keys of each stretch, and a lane every 32nd of those.
  class Row {
   public:
    using Ranks = u32[kWarpThreads];

    TT_DEVICE Row(const float* scores, Range keys) : scores_(scores), keys_(keys) {
      read(warp_key(first()));
    }

    TT_DEVICE void prefetch(i64 further) const {
      if (const int key = first() + threadIdx.x * kWarpThreads; key < keys_.end)
        ptx::prefetch_to_l2(scores_ + further + key, 1);
    }

    // Calls `visit(key, ranks)` with the warp's first key of each stretch. Unseen keys have rank 0.
    TT_DEVICE void for_each(auto visit) {
#pragma unroll 1
      for (int stretch = first(); stretch < keys_.end; stretch += kStretch) {
        if (stretch != held_) read(warp_key(held_ = stretch));
        visit(warp_key(stretch), ranks_);
      }
    }

    TT_DEVICE bool has(int key) const { return key < keys_.end; }

   private:
    static constexpr int kWarpKeys = kWarpThreads * kWarpThreads;
    static constexpr int kStretch = kWarps * kWarpKeys;

    TT_DEVICE int first() const { return keys_.begin & -kWarpThreads; }
    static TT_DEVICE int warp_key(int stretch) {
      return stretch + ptx::uniform(threadIdx.x / kWarpThreads) * kWarpKeys;
    }

    // Adding 0 makes the two zeros equal, and every NaN the highest.
    static TT_DEVICE u32 rank_of(float score) {
      const int bits = __float_as_int(__fadd_rn(score, 0));
      return bits ^ (bits >> 31 | 0x80000000);
    }

    TT_DEVICE void read(int key) {
      const float* const own = scores_ + key + ptx::lane();
      const int left = keys_.end - key - ptx::lane();
      float scores[kWarpThreads];
#pragma unroll
      for (int i = 0; i < kWarpThreads; ++i)
        scores[i] = i * kWarpThreads < left ? own[i * kWarpThreads] : 0;
#pragma unroll
      for (int i = 0; i < kWarpThreads; ++i)
        ranks_[i] = i * kWarpThreads < left ? rank_of(scores[i]) : 0;
      if (key + ptx::lane() < keys_.begin) ranks_[0] = 0;
    }

    const float* scores_;
    Range keys_;
    int held_ = first();
    Ranks ranks_;
  };

  // By all threads. Of the counts of the warps before the caller's.
  static TT_DEVICE u32 sum_before(const u32 (&of_warps)[kWarps]) {
    return ptx::warp_sum(ptx::lane() < threadIdx.x / kWarpThreads ? of_warps[ptx::lane()] : 0);
  }

  static TT_DEVICE Cut find_cut(Row& row, u32 top_k, Shared& shared) {
    Cut cut = {0, ~0U, top_k, false};
#pragma unroll 1
    for (int pass = 0; pass < kPasses && !cut.keeps_all_ties; ++pass) {
      const int shift = max(32 - (pass + 1) * kDigitBits, 0);
      u32* const counts = &shared.counts[pass][0].x;
      row.for_each([&](int key, const Row::Ranks& ranks) {
        if (!row.has(key)) return;
#pragma unroll
        for (const u32 rank : ranks)
          atomicAdd(counts + ::min((cut.highest - rank) >> shift, kDigits), 1);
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

  // Votes give each lane a bit for each of 32 adjacent keys.
  static TT_DEVICE void write_keys(Row& row, const Cut& cut, Shared& shared, int* out) {
    u32 kept_before = 0;  // these two are of the earlier stretches
    u32 ties_before = 0;
    row.for_each([&](int key, const Row::Ranks& ranks) {
      const auto keys_from = [&](u32 lowest) {
        u32 own = 0;
#pragma unroll
        for (int i = 0; i < kWarpThreads; ++i) {
          const u32 votes = ptx::lanes_where(ranks[i] >= lowest);
          if (ptx::lane() == i) own = votes;
        }
        return own;
      };
      // By all threads. Of the keys before the lane's, which moves `before` past the stretch.
      const auto count_before = [&](u32 bits, u32(&of_warps)[kWarps], u32& before) {
        const u32 so_far = ptx::sum_so_far(__popc(bits));
        if (ptx::lane() == kWarpThreads - 1) of_warps[threadIdx.x / kWarpThreads] = so_far;
        __syncthreads();
        const u32 count = before + sum_before(of_warps) + so_far - __popc(bits);
        before += ptx::warp_sum(of_warps[ptx::lane()]);
        return count;
      };
      u32 kept = row.has(key) ? keys_from(cut.lowest) : 0;
      if (!cut.keeps_all_ties) {
        u32 ties = kept & ~(cut.highest == ~0U ? 0 : keys_from(cut.highest + 1));
        for (u32 tie = count_before(ties, shared.of_warps[0], ties_before);
             ties != 0 && tie < cut.ties; ++tie)
          ties &= ties - 1;
        kept &= ~ties;
      }
      for (u32 place = count_before(kept, shared.of_warps[1], kept_before); kept != 0;
           kept &= kept - 1)
        out[place++] = key + ptx::lane() * kWarpThreads + __ffs(kept) - 1;
      __syncthreads();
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
