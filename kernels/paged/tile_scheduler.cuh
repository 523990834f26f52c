// The work tiles of a call on a paged cache. They are made on the device from the real lengths, and
// reach the workers in one of three ways.
//
// - The dynamic scheduler serves any batch. A launch of one CTA sorts the requests (schedule.cuh),
//   and whichever worker is free takes the longest work tile that is left.
// - Stream-K serves small or short batches whose requests all have the same tiles, or most likely
//   one each. A team has one worker for each tile and KV head. The keys of all requests are laid
//   end to end, and cut into one even share for each team, which leaves at most two partial results
//   a worker.
// - The static schedule serves decodes whose lengths cannot differ much. Each worker has one split
//   of one request, and reads only what describes that. Only sm80_decode.cuh has it.
//
// Otherwise stream-K is used wherever it applies. It saves a launch, and the workers' loads differ
// by about one block of keys. On an H100, MLA with 128 heads and random lengths takes 23% less time
// with it.
#pragma once

#include "attention/mask.cuh"
#include "attention/scores.cuh"
#include "core/element.cuh"
#include "core/offsets.cuh"
#include "core/schedule.hpp"
#include "paged/params.hpp"
#include "ptx/copy.cuh"
#include "ptx/grid.cuh"
#include "ptx/math.cuh"
#include "ptx/warp.cuh"

namespace truetile::kernels {

// Its key blocks are walked from `top_key` down.
struct PagedWorkTile {
  PagedRequest request;
  Range keys;  // that the tile sees, in any split. The cache may hold anything outside them
  int kv_head;
  int row;  // the first packed one, negative in a partial tile
  int split;
  int top_key;
  int steps;  // negative when no work tile is left

  // Where a CTA has 128 rows. It is worked out here, where it holds up no MMA.
  struct OfWarpgroup {
    Range tokens;
    Range steps;
  } of_warpgroup[2];

  TT_DEVICE bool exists() const { return ptx::uniform(steps) >= 0; }
};

struct PackedRow {
  u32 token;
  u32 head;
  bool exists;
};

// A work tile's rows from `first` on. It is a copy, since reads of shared memory queue behind the
// MMAs.
class PackedRows {
 public:
  TT_DEVICE PackedRows(const PagedWorkTile& work, int first, const FastDivmod& group)
      : first_(first),
        first_head_(work.kv_head * group.value),
        queries_(work.request.band.queries),
        group_(group) {}

  TT_DEVICE PackedRow operator[](int index) const {
    const u32 token = group_.divide(first_ + index);
    return {token, first_head_ + first_ + index - token * group_.value,
            first_ >= 0 && token < queries_};
  }

 private:
  int first_;
  u32 first_head_;
  u32 queries_;
  const FastDivmod& group_;
};

// Applies the mask to a warp's rows from `row` on. A request with more tokens than the mask has
// columns gets NaN.
template <int kKeys>
TT_DEVICE void mask_new_tokens(Accumulator<kKeys>& scores, const PagedParams& params,
                               const PagedWorkTile& work, int row, int first_key) {
  const NewTokenMask& mask = params.mask;
  if (mask.data == nullptr) return;
  const int tokens = work.request.band.queries;
  const int first = first_key - work.request.band.position(0);
  if (first + kKeys <= 0) return;
  const bool fits = tokens <= mask.columns;
  Visible<kKeys> visible;
#pragma unroll
  for (int i = 0; i < kThreadRows * visible.kWords; ++i) {
    const u32 lane = ptx::fresh_lane();
    const PackedRow own =
        PackedRows(work, row, params.schedule.heads.group)[fragment_row(i % kThreadRows, lane)];
    const u8* const flags = mask.data + mask.strides.of(work.request, own.token, 0);
    u32 bits = 0;
#pragma unroll 1
    for (int bit = 0; fits && bit < min(scores.kPerRow, 32); ++bit) {
      const u32 token =
          first + fragment_column(lane) + scores.column_offset(i / kThreadRows * 32 + bit);
      const bool is_new = token < (own.exists ? tokens : 0);
      bits |= u32{!is_new || flags[token * mask.column_stride] != 0} << bit;
    }
    visible.bits[i % kThreadRows][i / kThreadRows] = bits;
  }
  __syncwarp();
  visible.keep(scores, fits ? -ptx::infinity() : ptx::nan());
}

// For a warp's rows of a work tile.
TT_DEVICE PackedScoreModifier score_modifier_of(const ScoreParams& params, float key_scale,
                                                const PagedWorkTile& work, const PackedRows& rows) {
  PackedScoreModifier modifier(params, key_scale);
#pragma unroll
  for (int i = 0; i < kThreadRows; ++i) {
    const PackedRow row = rows[fragment_row(i, ptx::fresh_lane())];
    modifier.place_row(i, work.request.band.position(row.token), work.request.index, row.head);
  }
  return modifier;
}

// As stated, and 0 for a gap.
TT_DEVICE int length_of(const SchedulePagedParams& params, int index) {
  if (params.is_gap(index)) return 0;
  return params.lengths.data != nullptr ? entry_of(params.lengths, index) : params.most_keys;
}

// A request, as both schedulers start from it. It has no keys unless it is real.
TT_DEVICE PagedRequest request_of(const SchedulePagedParams& params, int index, Extent queries,
                                  int length) {
  using Kind = Sequence::Kind;
  const bool intact = queries.intact && length >= 0 && length <= params.most_keys;
  const Kind kind = !intact ? Kind::broken : params.is_gap(index) ? Kind::gap : Kind::real;
  return {.band = Band::of(queries.rows.size(), kind == Kind::real ? length : 0, params.reach),
          .kind = kind,
          .index = index,
          .first_token = queries.rows.begin};
}

// The low word of the id that an entry of the page table holds.
template <bool kReadOnly = false>
TT_DEVICE u32 page_id(const PagedBaseParams& params, const u32* entry) {
  if (params.entries == nullptr) return reinterpret_cast<u64>(entry);
  return kReadOnly ? __ldg(entry) : *entry;
}

// Where a key lies in the cache.
struct PageSlot {
  u32 id;
  u32 slot;
  bool in_pool;
};

// `entries` are those of the key's request.
TT_DEVICE PageSlot look_up(const PagedBaseParams& params, const u8* entries, u32 key) {
  const u32 page = params.page_size.divide(key);
  const auto* const entry = reinterpret_cast<const u32*>(entries + page * params.entry_strides[1]);
  const u32 id = page_id<true>(params, entry);
  return {id, key - page * params.page_size.value,
          id < params.pages && !(params.wide_entries && __ldg(entry + 1) != 0)};
}

// Of the last tile, which is about the longest.
TT_DEVICE u32 blocks_of(const SchedulePagedParams& params, const PagedRequest& request) {
  const Band& band = request.band;
  const int tokens = params.heads.group.divide(params.tile_rows.value - 1) + 1;
  const int keys = band.keys_seen_by_any({band.queries - tokens, band.queries}).size();
  return params.block_keys.divide(keys + params.block_keys.value - 1);
}

// Stream-K. A warp of every worker cuts the shares anew, which is quicker than waiting for a kernel
// that does it once. Lane l deals with places l, l + 32 and so on, in the list of the requests and
// of the gaps around ragged ones. It starts as zeros.
//
// A short call waits for every instruction here, most of which miss the cache. So there are few,
// and no loop is unrolled.
class StreamK {
 public:
  static TT_DEVICE u32 places(const SchedulePagedParams& params) {
    return params.requests + (params.ragged() ? kGapSequences : 0);
  }

  // The 32 requests from place `first` on, which must not fall between calls, with their splits.
  // Those without queries have none. A guess does not repair bad offsets.
  template <bool kGuess>
  TT_DEVICE PagedRequest next(const SchedulePagedParams& params, int first) {
    // The first call reads all requests to cut the shares, and ends on those that it needs.
    const bool reads_all = share_ == 0 && !params.never_splits;
    if (share_ == 0) {
      prefetch(params);
      disorderly_ = !kGuess && params.ragged() && !offsets_of(params).all_rise();
    }
    u32 cost = 0;
    u32 longest = 0;
    u32 blocks;
    PagedRequest request;
#pragma unroll 1
    for (int place = reads_all ? (places(params) - 1) / kWarpThreads * kWarpThreads : first;
         place >= first; place -= kWarpThreads) {
      request = read_request<kGuess>(params, place);
      blocks = blocks_of(params, request);
      cost += cost_of(params, request, blocks);
      longest = ::max(longest, blocks);
    }
    if (reads_all) cut(params, ptx::warp_sum(cost), ptx::warp_max(longest));
    if (params.never_splits) share_ = kNoSplit;
    share_out(params, request, blocks);
    return request;
  }

  // Whether a guess, which gave these requests, would be the same now and is right.
  static TT_DEVICE bool confirms(const SchedulePagedParams& params, const PagedRequest& guessed) {
    if (places(params) > kWarpThreads) return params.lengths.data == nullptr && !params.ragged();
    const PagedRequest now = StreamK{}.read_request<true>(params, 0);
    return !ptx::any_lane(now.kind == Sequence::Kind::broken || now.kind != guessed.kind ||
                          now.first_token != guessed.first_token ||
                          now.band.queries != guessed.band.queries ||
                          now.band.keys != guessed.band.keys);
  }

  // For the static schedule: the 32 requests that include the one at `place`, without splits.
  static TT_DEVICE PagedRequest request_at(const SchedulePagedParams& params, u32 place) {
    StreamK reader = {};
    prefetch(params);
    reader.disorderly_ = params.ragged() && !offsets_of(params).all_rise();
    return reader.read_request<false>(params, place - place % kWarpThreads);
  }

  // For a copy that is to give the same requests again.
  TT_DEVICE void keep_shares_of(const StreamK& later) {
    end_to_end_ = later.end_to_end_;
    disorderly_ = later.disorderly_;
    share_ = later.share_;
  }

  // Of the requests so far.
  TT_DEVICE u32 merged_rows() const { return merged_rows_; }

 private:
  static constexpr u32 kTolerance = 16;  // one part in so many
  static constexpr u32 kNoSplit = 1 << 30;

  // Where requests are alike, each gets the same number of whole teams, or each team of whole
  // requests. A few teams then idle, but fewer results come in parts.
  TT_DEVICE void cut(const SchedulePagedParams& params, u32 cost, u32 longest) {
    const auto share_of = [&](u32 blocks, const FastDivmod& teams) {
      return ::max(teams.divide(blocks + teams.value - 1), params.shortest_split.value);
    };
    const u32 even = share_of(cost, params.teams);
    const u32 whole = share_of(longest, params.teams_per_request);
    end_to_end_ = params.requests_per_team.value * (whole + params.overhead) >
                  even + even / kTolerance + 2 * params.overhead;
    share_ = end_to_end_ ? even : whole;
  }

  TT_DEVICE void share_out(const SchedulePagedParams& params, PagedRequest& request, u32 blocks) {
    request.first_work_tile = params.requests_per_team.divide(
        clamp(request.index, 0, params.requests - 1) * params.teams_per_request.value);
    request.first_split_blocks = request.split_blocks = share_;
    request.splits = request.band.queries > 0;
    if (params.never_splits) return;
    if (end_to_end_) {
      const u32 end = cost_before_ + ptx::sum_so_far(cost_of(params, request, blocks));
      const u32 start = end - cost_of(params, request, blocks);
      cost_before_ = ptx::from_lane(end, kWarpThreads - 1);
      request.first_work_tile = start / share_;
      request.first_split_blocks = share_ - start % share_;
    }
    request.splits += ceil_div<u32>(max(blocks - request.first_split_blocks, 0), share_);

    const u32 rows = params.merges(request) ? request.band.queries * params.heads.all() : 0;
    const u32 end = merged_rows_ + ptx::sum_so_far(rows);
    merged_rows_ = ptx::from_lane(end, kWarpThreads - 1);
    request.first_merged = end - rows;
    // Neighbours have at most one team in common, so these places are their own. A ragged request's
    // rows have room for all teams.
    request.first_partial = params.ragged() ? request.first_merged * params.teams.value
                                            : request.first_merged + request.first_work_tile * rows;
  }

  static TT_DEVICE Offsets<kWarpThreads> offsets_of(const SchedulePagedParams& params) {
    return {params.query_offsets, params.requests, params.queries};
  }

  // Brings the tables to L1 in one round trip, where the loops would take one for each turn.
  static TT_DEVICE void prefetch(const SchedulePagedParams& params) {
    const int index = min(ptx::lane() * 16, params.requests - 1);
    if (params.lengths.data != nullptr) ptx::prefetch_line(address_of(params.lengths, index));
    if (params.ragged()) ptx::prefetch_line(address_of(params.query_offsets, index));
  }

  template <bool kGuess>
  TT_DEVICE PagedRequest read_request(const SchedulePagedParams& params, int first) const {
    const int index = first + ptx::lane() - params.ragged();
    const int length = length_of(params, index);
    Extent queries = {{0, index < params.requests ? params.queries : 0}, true};
    if (params.ragged()) queries.rows = offsets_of(params).stated(index);
    const auto [begin, end] = queries.rows;
    if (kGuess && (begin < 0 || end < begin || end > params.queries)) queries = {};
    if (!kGuess && disorderly_) [[unlikely]] {
      Offsets<kWarpThreads> offsets = offsets_of(params);
#pragma unroll 1
      for (int earlier = 0; earlier <= first; earlier += kWarpThreads)
        queries = offsets.extent_of(index - first + earlier);
    }
    return request_of(params, index, queries, length);
  }

  static TT_DEVICE u32 cost_of(const SchedulePagedParams& params, const PagedRequest& request,
                               u32 blocks) {
    return request.band.queries > 0 ? blocks + params.overhead : 0;
  }

  bool end_to_end_;
  bool disorderly_;  // some offset is bad
  u32 share_;
  u32 cost_before_;
  u32 merged_rows_;
};

// Finds a worker's work tiles, by stream-K or from the dynamic scheduler. Used by a whole warp. It
// starts as zeros, and may be kept in shared memory between work tiles.
template <PagedTile kTile>
class WorkTileFinder {
 public:
  // Describes the next work tile in shared memory, or says there and here that none is left.
  // `before_fetch()` may hold back a fetch from the dynamic scheduler.
  TT_DEVICE bool next(const PagedBaseParams& params, PagedWorkTile& work, auto before_fetch) {
    if (kTile.may_be_static && params.schedule.is_static) return next_static(params, work);
    PagedRequest own;
    const bool found = params.schedule.stream_k ? next_stream_k(params, work, own)
                                                : next_dynamic(params, work, before_fetch);
    if (!found) work.steps = -1;
    if (!found && params.schedule.stream_k && !params.schedule.never_splits && blockIdx.x == 0)
      params.schedule.totals->merged_rows = stream_k_.merged_rows();
    started_ = true;
    __syncwarp();
    return found;
  }

  // A guess at the first work tile of a stream-K call. It writes nothing but `work`, and the lane's
  // `own` request.
  static TT_DEVICE bool guess_first(const PagedBaseParams& params, PagedWorkTile& work,
                                    PagedRequest& own) {
    return WorkTileFinder{}.template next_stream_k<true>(params, work, own);
  }

 private:
  static constexpr int kKeys = kTile.block_keys;

  static TT_DEVICE u32 worker() { return blockIdx.x / kTile.ctas(); }
  static TT_DEVICE u32 workers() { return gridDim.x / kTile.ctas(); }

  // A request that has more than one tile after all keeps its workers for all of them. It is read
  // anew for each, since a bad page id marks it as broken.
  TT_DEVICE bool next_static(const PagedBaseParams& params, PagedWorkTile& work) {
    const SchedulePagedParams& schedule = params.schedule;
    const u32 share = schedule.heads.kv_heads.divide(worker());
    const u32 turn = schedule.static_splits.divide(share);
    // Both gaps come last, so that the requests' workers spread evenly over the SMs.
    const u32 place = turn > schedule.requests ? 0 : turn + schedule.ragged();
    const u32 splits = schedule.static_splits.value;
    if (round_ == 0 || round_ * kTile.rows < rows_of(params, work.request)) {
      PagedRequest request = StreamK::request_at(schedule, place);
      const u32 first_token = schedule.ragged() ? request.first_token : place * schedule.queries;
      request.splits = splits;
      request.first_merged = first_token * schedule.heads.all();
      request.first_partial = request.first_merged * splits;
      if (ptx::lane() == place % kWarpThreads) work.request = request;
      __syncwarp();
    }
    if (blockIdx.x == 0 && !schedule.never_splits) {
      schedule.totals->merged_rows =
          (schedule.ragged() ? 1 : schedule.requests) * schedule.queries * schedule.heads.all();
    }
    const bool found = round_ * kTile.rows < rows_of(params, work.request);
    if (found) {
      describe(params, work, worker() - share * schedule.heads.kv_heads.value, round_++,
               share - turn * splits, [&](u32 split, u32 blocks) {
                 const u32 each = schedule.static_splits.divide(blocks);
                 return split * each + ::min(split, blocks - each * splits);
               });
    } else {
      work.steps = -1;
    }
    __syncwarp();
    return found;
  }

  template <bool kGuess = false>
  TT_DEVICE bool next_stream_k(const PagedBaseParams& params, PagedWorkTile& work,
                               PagedRequest& own) {
    const SchedulePagedParams& schedule = params.schedule;
    const u32 team = schedule.team_size.divide(worker());
    const u32 member = worker() - team * schedule.team_size.value;
    const u32 tile = schedule.heads.kv_heads.divide(member);
    if (!started_ && schedule.never_splits && schedule.teams_per_request.value == 1)
      place_ = team * schedule.requests_per_team.value / kWarpThreads * kWarpThreads;
#pragma unroll 1
    for (; place_ < StreamK::places(schedule); place_ += kWarpThreads, taken_ = 0) {
      StreamK after = stream_k_;
      own = after.template next<kGuess>(schedule, place_);
      const u32 lanes = ptx::lanes_where(team - own.first_work_tile < own.splits) & ~taken_;
      if (lanes == 0) {
        stream_k_ = after;
        continue;
      }
      stream_k_.keep_shares_of(after);
      if (ptx::lane() == __ffs(lanes) - 1) work.request = own;
      __syncwarp();
      const PagedRequest& request = work.request;
      describe(params, work, member - tile * schedule.heads.kv_heads.value, tile + round_,
               team - request.first_work_tile, [&](u32 split, u32 blocks) {
                 const u32 start = request.first_split_blocks + (split - 1) * request.split_blocks;
                 return split == 0 ? 0 : split == request.splits ? blocks : ::min(start, blocks);
               });
      // A team of a ragged call has workers for one tile, which take any further ones in turn.
      const bool done =
          !schedule.ragged() || (round_ + 1) * kTile.rows >= ptx::uniform(rows_of(params, request));
      round_ = done ? 0 : round_ + 1;
      if (done) taken_ |= lanes & -lanes;
      return true;
    }
    return false;
  }

  // A worker starts on the work tile with its own number. Single CTAs fetch the others first come,
  // first served, and clusters, whose CTAs must agree, take them in turn.
  TT_DEVICE bool next_dynamic(const PagedBaseParams& params, PagedWorkTile& work,
                              auto before_fetch) {
    PagedTotals* const totals = params.schedule.totals;
    const u32 requests = totals->requests;
    const u32 work_tiles = totals->work_tiles;
    if (!started_) {
      taken_ = worker();
    } else if (kTile.ctas() > 1 || workers() >= work_tiles) {
      taken_ += workers();
    } else {
      before_fetch();
      taken_ = workers() + ptx::uniform(ptx::lane() == 0 ? atomicAdd(&totals->fetched, 1) : 0);
    }
    if (taken_ >= work_tiles) return false;
    const u32 decodes = totals->decodes_among(taken_);
    const bool is_decode = totals->decodes_among(taken_ + 1) > decodes;
    const u32 index = is_decode ? totals->first_decode + decodes : taken_ - decodes;
    // The indices of a kind only rise, so the search goes on from its last work tile's request.
    u32 place = is_decode ? decode_place_ : place_;
    for (int started = kWarpThreads; started == kWarpThreads; place += max(started - 1, 0)) {
      const PagedRequest& request = params.schedule.sorted[place + ptx::lane()];
      const u32 first_work_tile = request.first_work_tile;
      ptx::prefetch_line(&request);
      started =
          __popc(ptx::lanes_where(place + ptx::lane() < requests && first_work_tile <= index));
    }
    decode_place_ = is_decode ? place : decode_place_;
    place_ = is_decode ? place_ : place;

    work.request = params.schedule.sorted[place];
    __syncwarp();
    const u32 splits = work.request.splits;
    const auto [_, kv_head, rank] = place_in_request(params, work.request, index, work_tiles);
    describe(params, work, kv_head, rank / splits, rank % splits, [&](u32 split, u32 blocks) {
      return split * (blocks / splits) + ::min(split, blocks % splits);
    });
    return true;
  }

  // Tiles are laid out from the end of these rows, so that only the first can be partial.
  static TT_DEVICE u32 rows_of(const PagedBaseParams& params, const PagedRequest& request) {
    return round_up<u32>(request.band.queries * params.schedule.heads.group.value,
                         min(kTile.rows, kWarpgroupRows));
  }

  // A work tile's KV head, and its rank among that head's splits and tiles. Tiles share a head's
  // keys, so they go head by head, in TileOrder, and those keys stay in L2. A decode's heads share
  // pages, and change fastest.
  static TT_DEVICE TileIndex place_in_request(const PagedBaseParams& params,
                                              const PagedRequest& request, u32 index,
                                              u32 all_work_tiles) {
    constexpr int kLevellingWaves = 3;
    const FastDivmod& kv_heads = params.schedule.heads.kv_heads;
    const u32 tiles = ceil_div<u32>(rows_of(params, request), kTile.rows);
    index -= request.first_work_tile;
    if (tiles == 1 || kv_heads.value == 1) {
      const int rank = kv_heads.divide(index);
      return {.head = static_cast<int>(index - rank * kv_heads.value), .rank = rank};
    }
    const int per_head = tiles * request.splits;
    const u32 work_tiles = per_head * kv_heads.value;
    const int grouped =
        kLevellingWaves * workers() - (all_work_tiles - request.first_work_tile - work_tiles);
    const u32 group_heads = clamp(grouped / per_head, 1, kv_heads.value);
    return TileOrder{kv_heads.value, static_cast<u32>(per_head), group_heads, work_tiles}.at(index);
  }

  // Tiles are counted from the last. Key blocks start on a piece of a page, and a split starts at
  // `first_block(split, blocks)` of them.
  static TT_DEVICE void describe(const PagedBaseParams& params, PagedWorkTile& work, int kv_head,
                                 u32 tile, int split, auto first_block) {
    const FastDivmod& group = params.schedule.heads.group;
    const Band band = work.request.band;
    const int row = rows_of(params, work.request) - (tile + 1) * kTile.rows;
    const Range keys = band.keys_seen_by_any(tokens_of(group, row, kTile.rows));
    const int start = keys.begin & -params.piece_rows;
    const u32 blocks = keys.empty() ? 0 : ceil_div<u32>(keys.end - start, kKeys);
    const int top = start + first_block(split + 1, blocks) * kKeys;
    const int steps = first_block(split + 1, blocks) - first_block(split, blocks);
    work.keys = keys;
    work.kv_head = kv_head;
    work.row = row;
    work.split = split;
    work.top_key = top - kKeys;
    work.steps = steps;
    if constexpr (kTile.rows / kTile.cluster_size > kWarpgroupRows) {
      const int warpgroup = ptx::lane() % 2;
      const Range tokens = tokens_of(group, row + warpgroup * kWarpgroupRows, kWarpgroupRows);
      const Range seen = band.keys_seen_by_any(tokens);
      const Range own = {max(top - seen.end, 0) / kKeys,
                         min(ceil_div(max(top - seen.begin, 0), kKeys), steps)};
      work.of_warpgroup[warpgroup] = {tokens, seen.empty() || own.empty() ? Range{} : own};
    }
  }

  bool started_;
  u32 place_;  // of the last work tile's request, or with stream-K of the 32 requests that it is
               // among
  u32 decode_place_;
  u32 round_;
  u32 taken_;  // the last work tile's index, or with stream-K a bit for each of those that is done
  StreamK stream_k_;
};

}  // namespace truetile::kernels
