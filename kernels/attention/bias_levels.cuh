// The two kernels for bias_levels.hpp. In most calls no row has a level, and a few loads show that.
#pragma once

#include "attention/bias_levels.hpp"
#include "attention/sm80_square.cuh"
#include "attention/softmax.cuh"
#include "ptx/grid.cuh"

namespace truetile::kernels {

struct BiasLevels {
  static TT_DEVICE void run(const BiasLevelsParams& params) {
    const u32 matrix = blockIdx.x / params.ctas_per_head;
    const int batch = matrix / params.heads;
    const int head = matrix % params.heads;
    const int query = blockIdx.x % params.ctas_per_head * (kLevelThreads / kLevelLanes) +
                      threadIdx.x / kLevelLanes;
    const int lane = threadIdx.x % kLevelLanes;
    const bool first = params.search == LevelSearch::before_forward;
    const bool again = params.search == LevelSearch::after_forward;
    const auto read = [](const BiasTable& table, i64 index) {
      return float_at(table.data, index, table.element);
    };
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    const BiasRow row = {params.masking, params.band, batch, head, query};
    if (first && blockIdx.x == 0 && threadIdx.x == 0) *params.missed = 0;
    const float known = again ? row.level() : 0;
    bool searches = query < params.band.queries;
    if (searches && !first) {
      const float lse = params.lse.of({batch}, head)[query];
      searches = again ? lse != row.kHidden && !is_plain(lse - known) : row.may_have_level(lse);
    }
    const BiasRow::Top own =
        searches ? row.largest<kLevelLanes>(lane, first, read) : BiasRow::Top{};
    const float largest = ptx::max_lanes<kLevelLanes>(own.bias);
    const float top_lane = ptx::max_lanes<kLevelLanes>(own.bias == largest ? lane : 0);
    if (lane != top_lane || (again && !searches)) return;
    row.set_level(own, read);
    if (again && row.level() != known) *params.missed = 1;
  }
};

}  // namespace truetile::kernels

namespace truetile::kernels::sm80 {

// A CTA takes the queries of one square.
template <Element kElement>
struct LeveledLse {
  using Square = ScoreSquare<kElement>;

  static TT_DEVICE RowTotals own_totals(const LeveledLseParams& params, Square square) {
    const Range seen = params.band.keys_seen_by_any({square.query, square.query + kBiasSide});
    const Runs runs = params.masking.key_blocks.runs_of(square.batch, square.head, square.query);
    OnlineSoftmax<Element::bfloat16> softmax(params.scores.to_log2);
    for (int key = runs.next_visited(seen.begin) & -kBiasSide; key < seen.end;
         key = runs.next_visited(key + kBiasSide)) {
      if (!square.find(params, key)) continue;
      Accumulator<kBiasSide> logits = square.product(params, params.q, params.k);
      square.to_logits(params, logits).keep(logits, -ptx::infinity());
      softmax.absorb(logits, {});
    }
    return softmax.finish();
  }

  static TT_DEVICE void run(const LeveledLseParams& params) {
    const int queries = params.band.queries;
    const u32 squares = ceil_div(queries, kBiasSide);
    const int batch = blockIdx.x / squares / params.heads;
    const int head = blockIdx.x / squares % params.heads;
    const Square square = {batch, head, static_cast<int>(blockIdx.x % squares) * kBiasSide};
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    float levels[kThreadRows];
    float lse[kThreadRows];
    const auto query_of = [&](int own) {
      return min(square.warp_row() + fragment_row(own), queries - 1);
    };
    for (int own = 0; own < kThreadRows; ++own) {
      levels[own] = params.masking.levels.of({batch}, head)[query_of(own)];
      lse[own] = params.lse.of({batch}, head)[query_of(own)];
    }
    if (__syncthreads_or(levels[0] != 0 || levels[1] != 0)) {
      RowTotals totals = own_totals(params, square);
      for (int own = 0; own < kThreadRows; ++own) {
        if (params.sinks.data != nullptr)
          totals.add_sink(own, lookup(params.sinks, 0, head) - levels[own]);
        lse[own] = lse_without_level(lse[own], levels[own], totals.lse[own]);
      }
    }
    for (int own = 0; own < kThreadRows; ++own) {
      if (fragment_column() == 0 && square.warp_row() + fragment_row(own) < queries)
        params.result.of({batch}, head)[query_of(own)] = lse[own];
    }
  }
};

}  // namespace truetile::kernels::sm80
