// The auxiliary kernels before and after attention backward. Memory bounds them all.
#pragma once

#include "attention/backward_params.hpp"
#include "attention/scores.cuh"
#include "attention/statistics.cuh"
#include "core/element.cuh"
#include "core/long_sum.cuh"
#include "ptx/grid.cuh"

namespace truetile::kernels {

// One thread's place in a RowGrid.
struct RowThread {
  static constexpr int kStep = kRowLanes * kVectorElements;

  int batch;
  int row;
  int head;
  int column;
  bool inside;

  explicit TT_DEVICE RowThread(const RowGrid& grid)
      : batch(blockIdx.x / grid.heads / grid.ctas_per_head()),
        row(blockIdx.x / grid.heads % grid.ctas_per_head() * kRowsPerCta + threadIdx.x / kRowLanes),
        head(blockIdx.x % grid.heads),
        column(threadIdx.x % kRowLanes * kVectorElements),
        inside(row < grid.rows) {}

  template <class T>
  TT_DEVICE T* row_in(const Rows<T>& tensor, int head) const {
    return tensor.data + batch * tensor.batch_stride + row * tensor.row_stride +
           head * tensor.head_stride;
  }

  template <class T>
  TT_DEVICE T* row_in(const Rows<T>& tensor) const {
    return row_in(tensor, head);
  }
};

// Computes each query's statistics, and clears its sums of dQ and two counters.
struct BackwardPrepare {
  // The thread's share of dO . O. Few registers, and so many CTAs at once, hide the loads.
  template <Element kElement>
  static TT_DEVICE float dot_of_row(const PrepareParams& params, const RowThread& at) {
    const auto dot_with = [&](auto read_out) {
      float dot = 0;
#pragma unroll 1
      for (int column = at.column; column < params.grid.columns; column += RowThread::kStep) {
        const Vector dout = Vector::at(at.row_in(params.dout) + column);
        const auto out = read_out(column);
#pragma unroll
        for (int i = 0; i < kVectorElements; ++i) dot += out(i) * dout.widened(i, kElement);
      }
      return dot;
    };
    const auto rounded = [&](int column) {
      return [out = Vector::at(at.row_in(params.out) + column)](int i) {
        return out.widened(i, kElement);
      };
    };
    if (params.residual.data != nullptr) {
      return dot_with([&](int column) {
        const auto bytes = *reinterpret_cast<const uint2*>(at.row_in(params.residual) + column);
        return [bytes, out = Vector::at(at.row_in(params.out) + column)](int i) {
          return out.unrounded(i, bytes, kElement);
        };
      });
    }
    if (params.out.data != nullptr) return dot_with(rounded);
    return dot_with([&](int column) {
      return [out = *reinterpret_cast<const Chunk*>(at.row_in(params.float_out) + column)](int i) {
        return out.values[i];
      };
    });
  }

  static TT_DEVICE void run(const PrepareParams& params) {
    const RowThread at(params.grid);
    const i64 index =
        (static_cast<i64>(at.batch) * params.grid.heads + at.head) * params.grid.rows + at.row;
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    const float lse = at.inside ? params.lse[index] : 0;
    const int sum_columns = params.gate.closed() ? 0 : params.sum_columns;
    if (blockIdx.x == 0 && threadIdx.x < 2) params.counters[threadIdx.x] = 0;
    const float dot = ptx::sum_lanes<kRowLanes>(!at.inside ? 0
                                                : params.grid.element == Element::bfloat16
                                                    ? dot_of_row<Element::bfloat16>(params, at)
                                                    : dot_of_row<Element::float16>(params, at));
    if (!at.inside) return;

    if (at.column == 0) {
      const float dlse = params.dlse.data != nullptr ? *at.row_in(params.dlse) : 0;
      params.statistics[index] = statistic_of(lse, dlse, dot);
    }
    // The fused kernel never visits the rows of a broken sequence.
    const float start = lse != lse ? lse : 0;
    for (int column = at.column / 2; column < sum_columns; column += RowThread::kStep / 2) {
      *reinterpret_cast<float4*>(at.row_in(params.query_sums) + column) = {start, start, start,
                                                                           start};
    }
  }
};

// Scales and rounds the sums of dQ.
struct RoundSums {
  static TT_DEVICE void run(const RoundSumsParams& params) {
    const RowThread at(params.grid);
    // The mask is older than the kernel before. One CTA waits, so that the grids end in order.
    const bool idle = params.gate.closed();
    if (idle && blockIdx.x > 0) return;
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    if (!at.inside || idle) return;
    for (int column = at.column; column < params.grid.columns; column += RowThread::kStep) {
      const float* const sums = at.row_in(params.sums);
      const auto four_from = [&](int first) {
        if (!params.in_quads) return *reinterpret_cast<const float4*>(sums + place_in_sums(first));
        const auto* const pairs = reinterpret_cast<const float2*>(sums + place_in_quads(first));
        return float4{pairs[0].x, pairs[0].y, pairs[2].x, pairs[2].y};
      };
      const float4 low = four_from(column);
      const float4 high = four_from(column + 4);
      float values[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      for (float& value : values) value *= params.scale;
      Vector::write(at.row_in(params.result) + column, values, params.grid.element);
    }
  }
};

// Adds up the parts of dK or dV that different CTAs computed for one KV head.
struct AddParts {
  static TT_DEVICE void run(const AddPartsParams& params) {
    const RowThread at(params.grid);
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    if (!at.inside) return;
    for (int column = at.column; column < params.grid.columns; column += RowThread::kStep) {
      float sums[kVectorElements] = {};
#pragma unroll 4
      for (int part = 0; part < params.count; ++part) {
        const Vector values =
            Vector::at(at.row_in(params.parts, at.head * params.count + part) + column);
#pragma unroll
        for (int i = 0; i < kVectorElements; ++i) sums[i] += values.widened(i, params.grid.element);
      }
      Vector::write(at.row_in(params.result) + column, sums, params.grid.element);
    }
  }
};

// One CTA for each head, which sums in a fixed order.
struct SinkGradient {
  static TT_DEVICE void run(const SinkGradientParams& params) {
    ptx::wait_for_previous_grid();
    ptx::let_next_grid_launch();
    const float sink = lookup(params.sinks, 0, blockIdx.x);
    float sum = 0;
    float rounded_off = 0;
#pragma unroll 4
    for (i64 row = threadIdx.x; row < params.batch * params.rows; row += kSinkThreads) {
      const i64 index =
          (row / params.rows * gridDim.x + blockIdx.x) * params.rows + row % params.rows;
      rounded_off +=
          ptx::exp2(fminf(sink - params.lse[index], 0) * kLog2E) * params.statistics[index].shift;
      carry_over(sum, rounded_off);
    }
    __shared__ float warp_sums[kSinkThreads / kWarpThreads];
    sum = ptx::sum_lanes<kWarpThreads>(sum);
    if (ptx::lane() == 0) warp_sums[threadIdx.x / kWarpThreads] = sum;
    __syncthreads();
    sum = ptx::sum_lanes<kWarpThreads>(warp_sums[ptx::lane()]);
    if (threadIdx.x == 0) params.result[blockIdx.x] = sum;
  }
};

}  // namespace truetile::kernels
