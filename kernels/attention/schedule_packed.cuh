// Turns the offsets of a packed batch into a schedule, by a counting sort in one CTA. Sequences are
// sorted by their number of tiles, longest first, and each run of equal counts is then a dense
// batch. The schedule takes 48 bytes a sequence. Grids depend on shapes alone, so a CUDA graph can
// replay with other offsets.
#pragma once

#include "core/offsets.cuh"
#include "ptx/grid.cuh"

namespace truetile::kernels {

class SchedulePacked {
 public:
  static TT_DEVICE void run(const SchedulePackedParams& params) {
    __shared__ u32 slots[kScheduleThreads];  // each class's size, and then its next free place
    const int own_class = kScheduleThreads - 1 - threadIdx.x;
    slots[own_class] = 0;
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();

    for_each_sequence(params,
                      [&](const Sequence&, int size_class) { atomicAdd(&slots[size_class], 1); });

    const int members = slots[own_class];
    const int tiles = members > 0 ? tiles_in_class(own_class) : 0;
    const auto add = [](int a, int b) { return a + b; };
    const Prefix place = scan(members, add);
    const Prefix run = scan(members > 0, add);
    const Prefix all_tiles = scan(members * tiles * params.tiling.heads, add);
    slots[own_class] = place.before;
    if (members > 0) {
      params.schedule->runs[run.before] = {
          params.tiling.order(members, tiles, tiles * params.tiling.tile_rows),
          static_cast<u32>(place.before)};
    }
    if (threadIdx.x == 0) params.schedule->tiles = all_tiles.total;

    for_each_sequence(params, [&](const Sequence& sequence, int size_class) {
      params.sequences[atomicAdd(&slots[size_class], 1)] = sequence;
    });
  }

 private:
  static constexpr int kClassesPerOctave = 1 << (kTileCountBits - 1);

  // A class is a small floating-point number, rounded up.
  static TT_DEVICE int class_of(int tiles) {
    const int exponent = max(32 - __clz(tiles) - kTileCountBits, 0);
    return exponent * kClassesPerOctave + ((tiles - 1) >> exponent) + 1;
  }

  static TT_DEVICE int tiles_in_class(int size_class) {
    const int exponent = max(size_class / kClassesPerOctave - 1, 0);
    return (size_class - exponent * kClassesPerOctave) << exponent;
  }

  // Visits those that have rows, between two barriers.
  template <class Visitor>
  static TT_DEVICE void for_each_sequence(const SchedulePackedParams& params, Visitor visit) {
    Offsets<> row_side = {params.row_offsets, params.count, params.total_rows};
    Offsets<> column_side = {params.column_offsets, params.count, params.total_columns};
    for (int first = -1; first <= params.count; first += kScheduleThreads) {
      const int index = first + static_cast<int>(threadIdx.x);
      const auto [rows, rows_intact] = row_side.extent_of(index);
      const auto [columns, columns_intact] = column_side.extent_of(index);
      if (rows.empty()) continue;

      using Kind = Sequence::Kind;
      const bool gap = index < 0 || index == params.count;
      const bool intact = rows_intact && (gap || columns_intact);
      const Kind kind = !intact ? Kind::broken : gap ? Kind::gap : Kind::real;
      const int width = kind == Kind::real ? columns.size() : 0;
      visit({.band = params.transposed ? Band::of(width, rows.size(), params.reach).transposed()
                                       : Band::of(rows.size(), width, params.reach),
             .rows = Placement::packed(rows),
             .columns = Placement::packed(columns),
             .index = index,
             .kind = kind},
            class_of(ceil_div(rows.size(), params.tiling.tile_rows)));
    }
    __syncthreads();
  }
};

}  // namespace truetile::kernels
