// The shares of a paged call whose requests all have the same number of queries.
#pragma once

#include "common/paged_requests.cuh"

namespace truetile::kernels {

class PagedShares {
 public:
  static constexpr int kWarps = kScheduleThreads / kWarpThreads;

  struct Shared {
    u64 costs_of_warps[kWarps];
    u64 cost;
    u32 longest;
    SplitScratch scratch;

    TT_DEVICE void clear() {
      if (threadIdx.x == 0) *this = {};
    }
  };

  static TT_DEVICE void cut(const SchedulePagedParams& params, Shared& shared) {
    const PagedRequest kept = read_request(params, threadIdx.x);
    const auto for_each_request = [&](auto visit) {
      for (int first = 0; first < params.requests; first += kScheduleThreads) {
        PagedRequest request = first == 0 ? kept : read_request(params, first + threadIdx.x);
        const u32 blocks = blocks_of(params, request);
        visit(request, blocks, request.index < params.requests ? blocks + params.overhead : 0);
      }
    };
    for_each_request([&](const PagedRequest&, u32 blocks, u32 cost) {
      if (!ptx::any_lane(cost > 0)) return;
      claim(shared.cost, cost);
      const u32 longest = ptx::warp_max(blocks);
      if (ptx::lane() == 0) atomicMax(&shared.longest, longest);
    });
    __syncthreads();

    // Where requests are alike, each gets the same number of whole teams, or each team of whole
    // requests. A few teams then idle, but fewer results come in parts.
    const u32 teams = params.teams;
    const u32 teams_each = larger(teams / params.requests, 1);
    const u32 requests_each = ceil_div<u32>(params.requests, teams);
    const u32 alike_share = larger(ceil_div(shared.longest, teams_each), params.shortest_split);
    const u64 even_share = max(ceil_div<u64>(shared.cost, teams), u64{1} * params.shortest_split);
    const bool alike = u64{requests_each} * (alike_share + params.overhead) <=
                       even_share + even_share / kTolerance + 2 * params.overhead;

    u64 cost_before = 0;
    for_each_request([&](PagedRequest& request, u32 blocks, u32 cost) {
      const u64 start = alike ? 0 : start_of(shared, cost, cost_before);
      if (cost == 0) return;
      if (alike) {
        request.first_item = request.index * teams_each / requests_each;
        request.first_share = request.share = alike_share;
      } else {
        request.first_item = start / even_share;
        request.first_share = min((request.first_item + 1) * even_share - start, kEndless);
        request.share = min(even_share, kEndless);
      }
      const u32 left = larger(blocks - request.first_share, 0);
      request.splits = 1 + ceil_div(left, request.share);
      shared.scratch.take(params.heads, request);
      params.sorted[request.index] = request;
    });
    __syncthreads();
    if (threadIdx.x == 0) params.totals->merged_rows = shared.scratch.merged_rows;
  }

 private:
  static constexpr u32 kTolerance = 16;               // one part in so many
  static constexpr u64 kEndless = Reach::kUnbounded;  // more blocks than a request has

  static TT_DEVICE PagedRequest read_request(const SchedulePagedParams& params, int index) {
    const i64 length = index < params.requests ? params.lengths[index] : 0;
    return request_of(params, index, {0, params.queries}, length, Sequence::Kind::real);
  }

  // The cost of all requests before the thread's. Every thread calls it, once a round.
  static TT_DEVICE u64 start_of(Shared& shared, u32 cost, u64& before_round) {
    const int warp = threadIdx.x / kWarpThreads;
    const u64 end = sum_so_far(cost);
    __syncthreads();
    if (ptx::lane() == kWarpThreads - 1) shared.costs_of_warps[warp] = end;
    __syncthreads();
    const u64 of_warp = ptx::lane() < kWarps ? shared.costs_of_warps[ptx::lane()] : 0;
    const u64 warps_end = sum_so_far(of_warp);
    const u64 start = before_round + ptx::from_lane(warps_end - of_warp, warp) + end - cost;
    before_round += ptx::from_lane(warps_end, kWarpThreads - 1);
    return start;
  }
};

}  // namespace truetile::kernels
