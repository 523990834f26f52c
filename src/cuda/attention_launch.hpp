// What the launchers of forward and backward share: how kernels see tensors, and find their tiles.
#pragma once

#include <cstdint>

#include "core/params.hpp"
#include "core/schedule.hpp"
#include "plan/attention_tiling.hpp"
#include "runtime/stream.hpp"

namespace truetile::cuda {

plan::Resources resources_of(const runtime::Gpu& gpu);

// So few multiprocessors that in a self-check each block works through several tiles.
inline constexpr plan::Resources kTrialResources = {.multiprocessors = 4, .l2_bytes = 1 << 20};

// Results are never copied, so their layout must be one that the kernels can write.
void require_writable(const char* name, const TensorView& result);

void require_aligned(const char* name, const std::optional<TensorView>& contiguous);

// Where the sliding view of a packed tensor starts. That lies outside every allocation, so it is no
// pointer's arithmetic.
template <class T>
T* slid_back(const void* data, std::int64_t row_stride) {
  const std::uintptr_t bytes = sizeof(T) * kernels::kSlidingRows * row_stride;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<T*>(reinterpret_cast<std::uintptr_t>(data) - bytes);
}

// These four address a packed tensor through a sliding view: see kernels::Placement.
kernels::TensorMap map_of(const AttentionProblem& problem, const TensorView& tensor, int box_rows,
                          int box_columns);
kernels::sm90::Output output_of(const AttentionProblem& problem, const TensorView& tensor,
                                int box_columns);

template <class T = kernels::u16>
kernels::Strided<T> rows_of(const AttentionProblem& problem, const TensorView& tensor) {
  const std::int64_t row_stride = tensor.shape[1] > 1 ? tensor.strides[1] : 0;
  return {.data = slid_back<T>(tensor.data, problem.packed ? row_stride : 0),
          .batch_stride = problem.packed ? row_stride : tensor.strides[0],
          .row_stride = row_stride,
          .head_stride = tensor.strides[2],
          .columns = static_cast<int>(tensor.shape[3])};
}

template <class T>
kernels::RowTable<T> row_table(const AttentionProblem& problem, T* contiguous) {
  const std::int64_t rows = problem.shape.queries;
  if (problem.packed) return {slid_back<T>(contiguous, 1), 1, rows};
  return {contiguous, problem.shape.heads * rows, rows};
}

struct Grid {
  kernels::Schedule schedule;
  unsigned blocks = 0;
};

// For a packed batch this launches the kernel that writes the schedule. Tiles are drawn from the
// stream's counter, unless there is another.
Grid schedule(const AttentionProblem& problem, plan::TileShape tile, std::int64_t heads,
              plan::Resources resources, runtime::Stream& stream, kernels::u32* counter = nullptr);

}  // namespace truetile::cuda
