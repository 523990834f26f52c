// What the launchers of forward and backward share: how kernels see tensors, and find their tiles.
#pragma once

#include <cstdint>

#include "common/schedule.hpp"
#include "plan/attention_tiling.hpp"
#include "runtime/stream.hpp"
#include "sm90/block.hpp"

namespace truetile::cuda {

plan::Resources resources_of(const runtime::Gpu& gpu);

// So few multiprocessors that in a self-check each block works through several tiles.
inline constexpr plan::Resources kTrialResources = {.multiprocessors = 4, .l2_bytes = 1 << 20};

// Results are never copied, so their layout must be one that the kernels can write.
void require_writable(const char* name, const TensorView& result);

// These three address a packed tensor through a sliding view: see kernels::Placement.
kernels::TensorMap map_of(const AttentionProblem& problem, const TensorView& tensor, int box_rows,
                          int box_columns);
kernels::sm90::Output output_of(const AttentionProblem& problem, const TensorView& tensor,
                                int box_columns);
kernels::RowTable row_table(const AttentionProblem& problem, float* contiguous);

struct Grid {
  kernels::Schedule schedule;
  unsigned blocks = 0;
};

// For a packed batch this launches the kernel that writes the schedule. Kernels that may run at
// the same time need different `counter`s.
Grid schedule(const AttentionProblem& problem, plan::TileShape tile, std::int64_t heads,
              plan::Resources resources, runtime::Stream& stream, int counter = 0);

}  // namespace truetile::cuda
