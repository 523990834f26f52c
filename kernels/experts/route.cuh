// The kernels that tell a grouped GEMM which rows each expert has. Nothing that they read is
// trusted: every block lies inside the tensor, and no two overlap.
#pragma once

#include "core/offsets.cuh"
#include "experts/params.hpp"
#include "ptx/grid.cuh"

namespace truetile::kernels {

TT_DEVICE Prefix sum_of(int value) {
  return scan(value, [](int a, int b) { return a + b; });
}

// By a whole CTA, in which each thread brings one expert's rows at a time.
class BlockTableWriter {
 public:
  explicit TT_DEVICE BlockTableWriter(const TableToWrite& wanted) : wanted_(wanted) {}

  TT_DEVICE void add(int expert, Range rows) {
    if (wanted_.table == nullptr) return;
    const int count = ceil_div(rows.size(), wanted_.shape.height);
    const Prefix prefix = sum_of(count);
    RowBlock* next = wanted_.table->blocks() + written_ + prefix.before;
    written_ += prefix.total;
#pragma unroll 1
    for (int first = 0, size = 0; first < count; first += size) {
      const int runs = ceil_div(count - first, ceil_div(kRowsInRun, wanted_.shape.height));
      size = ceil_div(count - first, runs);
      Range run = rows;
      if (size < count) {
        run = {even_part(rows, wanted_.shape.granule, first, count).begin,
               even_part(rows, wanted_.shape.granule, first + size - 1, count).end};
      }
#pragma unroll 1
      for (int place = 0; place < size; ++place)
        *next++ = {expert, run, static_cast<u16>(size), static_cast<u16>(place)};
    }
    if (threadIdx.x == 0) *wanted_.table = {written_};
  }

 private:
  const TableToWrite& wanted_;
  u32 written_ = 0;
};

// One CTA.
class ScheduleGroups {
 public:
  static TT_DEVICE void run(const ScheduleGroupsParams& params) {
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    const RowGroups& groups = params.groups;
    if (groups.layout == RowLayout::offsets) return from_offsets(params);
    BlockTableWriter writer(params.table);
    if (groups.layout == RowLayout::ends && !ends_rise(groups))
      return writer.add(kBadExpert, {0, threadIdx.x == 0 ? groups.rows : 0});
    int first = 0;
#pragma unroll 1
    do {
      const int index = first + threadIdx.x;
      const Segment segment = groups.layout == RowLayout::ids ? from_ids(groups, index)
                              : index >= groups.experts       ? Segment{}
                              : groups.layout == RowLayout::counts
                                  ? from_count(groups, index)
                                  : Segment{index, from_end(groups, index)};
      writer.add(segment.expert, segment.rows);
    } while ((first += kScheduleThreads) < groups.segments());
  }

 private:
  struct Segment {
    int expert;
    Range rows;
  };

  static TT_DEVICE void from_offsets(const ScheduleGroupsParams& params) {
    const RowGroups& groups = params.groups;
    BlockTable& table = *params.table.table;
    Offsets offsets(groups.table, groups.experts, groups.rows);
    BlockTableWriter writer(params.table);
#pragma unroll 1
    for (int first = -1; first <= groups.experts; first += kScheduleThreads) {
      const int index = first + threadIdx.x;
      const auto [rows, intact] = offsets.extent_of(index);
      const bool is_expert = index >= 0 && index < groups.experts;
      const int expert = !intact ? kBadExpert : is_expert ? index : kNoExpert;
      if (params.table.shape.height > 0) {
        writer.add(expert, rows);
      } else {
        if (is_expert) table.blocks()[index] = {expert, rows, 1, 0};
        if (index < 0) table = {static_cast<u32>(groups.experts)};
      }
    }
  }

  static TT_DEVICE Segment from_count(const RowGroups& groups, int expert) {
    const int count = entry_of(groups.table, expert);
    const int begin = expert * groups.pitch;
    if (count < 0 || count > groups.pitch) return {kBadExpert, {begin, begin + groups.pitch}};
    return {expert, {begin, begin + count}};
  }

  // An expert without rows may end before it starts, where the one before it does.
  static TT_DEVICE Range from_end(const RowGroups& groups, int expert) {
    const int before = expert == 0 ? 0 : entry_of(groups.table, expert - 1);
    return {round_up(before, groups.pitch), entry_of(groups.table, expert)};
  }

  static TT_DEVICE bool ends_rise(const RowGroups& groups) {
    bool bad = false;
#pragma unroll 1
    for (int expert = threadIdx.x; expert < groups.experts; expert += kScheduleThreads) {
      const int end = entry_of(groups.table, expert);
      bad |= end > groups.rows || end < (expert == 0 ? 0 : entry_of(groups.table, expert - 1));
    }
    return !__syncthreads_or(bad);
  }

  // The first of equal neighbours takes the rows of all.
  static TT_DEVICE Segment from_ids(const RowGroups& groups, int index) {
    const int count = groups.segments();
    const auto id_of = [&](int each) { return groups.table[i64{each} * groups.pitch]; };
    if (index >= count) return {};
    const i64 id = id_of(index);
    if (id == kNoExpert || (index > 0 && id_of(index - 1) == id)) return {};
    int end = index + 1;
    while (end < count && id_of(end) == id) ++end;
    return {id >= 0 && id < groups.experts ? static_cast<int>(id) : kBadExpert,
            {index * groups.pitch, min(end * groups.pitch, groups.rows)}};
  }
};

// A counting sort of the pairs. Several CTAs need a first pass, in which each counts its own.
//
// Atomics decide the order of an expert's rows. No result depends on it, since a GEMM sums each
// row by itself.
template <bool kOnlyCounts>
class Route {
 public:
  static TT_DEVICE void run(const RouteParams& params) {
    __shared__ int next_rows[kMostRoutedExperts];
    for_each_expert(params, [&](int expert) { next_rows[expert] = 0; });
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    if (kOnlyCounts || gridDim.x == 1) {
      for_each_pair(params, [&](int, int, int expert) {
        if (expert >= 0) atomicAdd(next_rows + expert, 1);
      });
    }
    if constexpr (kOnlyCounts) {
      int* const counts = params.counts + blockIdx.x * params.experts;
      for_each_expert(params, [&](int expert) { counts[expert] = next_rows[expert]; });
    } else {
      const int routed = find_rows(params, next_rows);
      for_each_pair(params, [&](int pair, int token, int expert) {
        const int row = expert >= 0 ? atomicAdd(next_rows + expert, 1) : expert;
        params.rows[pair] = row;
        if (row >= 0) params.sources[row] = token;
        if (pair >= routed) params.sources[pair] = 0;
      });
    }
  }

 private:
  static TT_DEVICE void for_each_expert(const RouteParams& params, auto visit) {
    __syncthreads();
#pragma unroll 1
    for (int expert = threadIdx.x; expert < params.experts; expert += kScheduleThreads)
      visit(expert);
  }

  static TT_DEVICE void for_each_pair(const RouteParams& params, auto visit) {
    const int first = blockIdx.x * params.cta_pairs;
    const int end = min(first + params.cta_pairs, params.pairs);
    __syncthreads();
#pragma unroll 4
    for (int pair = first + threadIdx.x; pair < end; pair += kScheduleThreads) {
      const int token = pair / params.choices;
      const i64 id =
          params.ids[token * params.token_stride + pair % params.choices * params.choice_stride];
      visit(pair, token,
            id >= kNoExpert && id < params.experts ? static_cast<int>(id) : kBadExpert);
    }
  }

  // Turns the counts into the CTA's first row of each expert. Returns the count of all rows.
  static TT_DEVICE int find_rows(const RouteParams& params, int* next_rows) {
    BlockTableWriter writers[] = {BlockTableWriter(params.tables[0]),
                                  BlockTableWriter(params.tables[1])};
    int routed = 0;
    __syncthreads();
#pragma unroll 1
    for (int first = 0; first <= params.experts; first += kScheduleThreads) {
      const int expert = first + threadIdx.x;
      const bool exists = expert < params.experts;
      int count = exists ? next_rows[expert] : 0;
      int earlier = 0;
#pragma unroll 8
      for (int cta = 0; cta < (exists && gridDim.x > 1 ? gridDim.x : 0); ++cta) {
        if (cta == blockIdx.x) earlier = count;
        count += params.counts[cta * params.experts + expert];
      }
      const Prefix prefix = sum_of(count);
      const int begin = routed + prefix.before;
      routed += prefix.total;
      if (exists) next_rows[expert] = begin + earlier;
      if (blockIdx.x > 0) continue;
      const bool fills = params.fills_rest && expert == params.experts;
#pragma unroll
      for (BlockTableWriter& writer : writers)
        writer.add(exists ? expert : kNoExpert, {begin, fills ? params.pairs : begin + count});
    }
    return routed;
  }
};

}  // namespace truetile::kernels
