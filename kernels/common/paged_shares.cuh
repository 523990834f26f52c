// The shares of a call whose requests all have the same number of queries. A warp of every worker
// cuts them anew, which is quicker than waiting for a kernel that does it once.
#pragma once

#include "common/paged_requests.cuh"
#include "ptx/math.cuh"

namespace truetile::kernels {

// Lane l deals with requests l, l + 32 and so on. It starts as zeros.
class PagedShares {
 public:
  TT_DEVICE void cut(const SchedulePagedParams& params) {
    u32 cost = 0;
    u32 longest = 0;
#pragma unroll 4
    for (int first = 0; first < params.requests; first += kWarpThreads) {
      const u32 blocks = blocks_of(params, read_request(params, first));
      cost += blocks;
      longest = max(longest, blocks);
    }
    cost = ptx::warp_sum(cost) + params.requests * params.overhead;
    const auto share_of = [&](u32 blocks, const Divisor& teams) {
      return max(teams.divide(blocks + teams.value - 1), params.shortest_split.value);
    };
    // Where requests are alike, each gets the same number of whole teams, or each team of whole
    // requests. A few teams then idle, but fewer results come in parts.
    const u32 even = share_of(cost, params.teams);
    const u32 whole = share_of(ptx::warp_max(longest), params.teams_per_request);
    alike_ = params.requests_per_team.value * (whole + params.overhead) <=
             even + even / kTolerance + 2 * params.overhead;
    share_ = alike_ ? whole : even;
  }

  // The next 32 requests, from `first` on. Those past the last start in no team.
  TT_DEVICE PagedRequest next(const SchedulePagedParams& params, int first) {
    PagedRequest request = read_request(params, first);
    const u32 blocks = blocks_of(params, request);
    request.first_item =
        params.requests_per_team.divide(request.index * params.teams_per_request.value);
    request.first_share = request.share = share_;
    if (!alike_) {
      const u32 end = cost_before_ + ptx::sum_so_far(blocks + params.overhead);
      const u32 start = end - blocks - params.overhead;
      cost_before_ = ptx::from_lane(end, kWarpThreads - 1);
      request.first_item = start / share_;
      request.first_share = share_ - start % share_;
    }
    if (request.index >= params.requests) request.first_item = params.teams.value;
    request.splits = 1 + ceil_div<u32>(larger(blocks - request.first_share, 0), share_);

    // Neighbours have at most one team in common, so these places are their own.
    const u32 split = ptx::lanes_where(request.splits > 1);
    const u32 split_before = split_requests_ + __popc(split & ptx::low_bits(ptx::lane()));
    split_requests_ += __popc(split);
    request.first_partial = (request.first_item + split_before) * rows(params);
    request.first_merged = split_before * rows(params);
    return request;
  }

  // Of the requests so far.
  TT_DEVICE u32 merged_rows(const SchedulePagedParams& params) const {
    return split_requests_ * rows(params);
  }

 private:
  static constexpr u32 kTolerance = 16;  // one part in so many

  static TT_DEVICE u32 rows(const SchedulePagedParams& params) {
    return params.queries * params.heads.all();
  }

  static TT_DEVICE PagedRequest read_request(const SchedulePagedParams& params, int first) {
    const int index = first + ptx::lane();
    const i64 length = params.lengths[smaller(index, params.requests - 1)];
    return request_of(params, index, {0, params.queries}, index < params.requests ? length : 0,
                      Sequence::Kind::real);
  }

  bool alike_;
  u32 share_;
  u32 cost_before_;
  u32 split_requests_;
};

}  // namespace truetile::kernels
