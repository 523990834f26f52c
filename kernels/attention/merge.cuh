// Combines attention over separate sets of keys: out = sum of softmax(lses)[part] * outs[part].
#pragma once

#include "attention/merge_params.hpp"
#include "core/element.cuh"
#include "ptx/math.cuh"

namespace truetile::kernels {

namespace merge {

// A thread's row, and its share of the columns.
class Row {
 public:
  TT_DEVICE explicit Row(const MergeParams& params) : lanes_(1 << params.row_lanes_log2) {
    const u64 thread = static_cast<u64>(blockIdx.x) * kMergeThreads + threadIdx.x;
    const u64 row = thread >> params.row_lanes_log2;
    const u64 token = row / params.heads;
    exists_ = row < static_cast<u64>(params.rows);
    head_ = row - token * params.heads;
    batch_ = token / params.queries;
    query_ = token - batch_ * params.queries;
  }

  TT_DEVICE bool exists() const { return exists_; }
  TT_DEVICE int first_column() const { return (threadIdx.x & (lanes_ - 1)) * kChunkColumns; }
  TT_DEVICE int column_step() const { return lanes_ * kChunkColumns; }

  TT_DEVICE char* out(const MergePart& part, int column) const {
    return start(part.out) + column * part.column_stride;
  }

  TT_DEVICE float& lse(const MergePart& part) const {
    return *reinterpret_cast<float*>(start(part.lse));
  }

  // Over the lanes of this row. Those of other rows must call it too, or have exited.
  TT_DEVICE float sum(float value) const {
    for (int distance = lanes_ / 2; distance > 0; distance /= 2) {
      value += ptx::exchange(value, distance);
    }
    return value;
  }

 private:
  TT_DEVICE char* start(const MergeRows& rows) const {
    return rows.data + batch_ * rows.batch_stride + query_ * rows.query_stride +
           head_ * rows.head_stride;
  }

  int lanes_;
  bool exists_;
  i64 batch_;
  i64 query_;
  i64 head_;
};

TT_DEVICE bool is_absent(float lse) { return lse == -ptx::infinity(); }

// The softmax of a row's LSEs, taken one part at a time.
struct Softmax {
  float max = -0x1.fffffep127F;  // finite, so that -inf - max is no NaN
  float sum = 0;

  TT_DEVICE float weight(float lse) const { return ptx::exp2((lse - max) * kLog2E); }
  TT_DEVICE float normalizer() const { return sum == 0 ? 0 : ptx::reciprocal(sum); }
  TT_DEVICE float merged_lse() const { return max + logf(sum); }

  // Returns the factor by which the earlier weights shrink.
  TT_DEVICE float add(float lse) {
    const float previous = max;
    max = fmaxf(max, lse);
    const float correction = weight(previous);
    sum = sum * correction + weight(lse);
    return correction;
  }
};

// Gives 0 for an absent part, even from NaN.
TT_DEVICE Chunk weighted(Chunk chunk, float weight, float lse) {
#pragma unroll
  for (float& value : chunk.values) value = is_absent(lse) ? 0 : value * weight;
  return chunk;
}

TT_DEVICE float dot(const Chunk& a, const Chunk& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kChunkColumns; ++i) sum += a.values[i] * b.values[i];
  return sum;
}

}  // namespace merge

struct Merge {
  static TT_DEVICE void run(const MergeParams& params) {
    using namespace merge;
    const Row row(params);
    if (!row.exists()) return;
    for (int column = row.first_column(); column < params.columns; column += row.column_step()) {
      const int left = params.columns - column;
      Softmax softmax;
      Chunk total = {};
      with_access(params.part_format, [&](auto access) {
#pragma unroll 2
        for (int index = 0; index < params.count; ++index) {
          const MergePart& part = params.parts[index];
          const float lse = row.lse(part);
          const Chunk values = access.load(row.out(part, column), part.column_stride, left);
          const float correction = softmax.add(lse);
          const Chunk share = weighted(values, softmax.weight(lse), lse);
#pragma unroll
          for (int i = 0; i < kChunkColumns; ++i) {
            total.values[i] = total.values[i] * correction + share.values[i];
          }
        }
      });
#pragma unroll
      for (float& value : total.values) value *= softmax.normalizer();
      with_access(params.merged_format, [&](auto access) {
        access.store(row.out(params.merged, column), params.merged.column_stride, left, total);
      });
      if (column == 0) row.lse(params.merged) = softmax.merged_lse();
    }
  }
};

// douts[part] = weight * dout, and dlses[part] = weight * (dweight - delta), where dweight is
// dout . outs[part] and delta is the weighted mean of the dweights, less dlse.
struct MergeBackward {
  static TT_DEVICE void run(const MergeBackwardParams& params) {
    using namespace merge;
    // Each thread has a column to itself: registers cannot be indexed by part.
    __shared__ float lses[kMergeParts][kMergeThreads];
    __shared__ float dweights[kMergeParts][kMergeThreads];
    const int self = threadIdx.x;
    const Row row(params);
    if (!row.exists()) return;

    Softmax softmax;
#pragma unroll 2
    for (int index = 0; index < params.count; ++index) {
      softmax.add(lses[index][self] = row.lse(params.parts[index]));
      dweights[index][self] = 0;
    }
    const auto weight = [&](int index) {
      return softmax.weight(lses[index][self]) * softmax.normalizer();
    };

    for (int column = row.first_column(); column < params.columns; column += row.column_step()) {
      const int left = params.columns - column;
      Chunk dout;
      with_access(params.merged_format, [&](auto access) {
        dout = access.load(row.out(params.merged, column), params.merged.column_stride, left);
      });
      with_access(params.part_format, [&](auto access) {
#pragma unroll 2
        for (int index = 0; index < params.count; ++index) {
          const MergePart& part = params.parts[index];
          dweights[index][self] +=
              dot(dout, access.load(row.out(part, column), part.column_stride, left));
        }
#pragma unroll 1
        for (int index = 0; index < params.count; ++index) {
          const MergePart& gradient = params.gradients[index];
          access.store(row.out(gradient, column), gradient.column_stride, left,
                       weighted(dout, weight(index), lses[index][self]));
        }
      });
    }

    float mean = 0;
#pragma unroll 1
    for (int index = 0; index < params.count; ++index) {
      dweights[index][self] = row.sum(dweights[index][self]);
      if (!is_absent(lses[index][self])) mean += weight(index) * dweights[index][self];
    }
    if (row.first_column() != 0) return;
    const float dlse = params.merged.lse.data != nullptr ? row.lse(params.merged) : 0;
#pragma unroll 1
    for (int index = 0; index < params.count; ++index) {
      const float gradient = weight(index) * (dweights[index][self] - mean + dlse);
      row.lse(params.gradients[index]) = is_absent(lses[index][self]) ? 0 : gradient;
    }
  }
};

}  // namespace truetile::kernels
