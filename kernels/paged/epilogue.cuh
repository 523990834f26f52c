// How a work tile's rows leave: as results, or as partial results for merge_splits.cuh. Their
// statistics and addresses are settled first, while the last MMA is still running.
#pragma once

#include "attention/softmax.cuh"
#include "core/element.cuh"
#include "core/fragment.cuh"
#include "paged/tile_scheduler.cuh"

namespace truetile::kernels {

// The further factor of a work tile's scores. Only the queries of an e4m3 cache have a scale.
template <bool kFp8>
TT_DEVICE float score_scale(const PagedParams& params, const PagedWorkTile& work) {
  const auto of = [&](const HeadScale& scale) {
    return value_of(scale, work.request.index, work.kv_head);
  };
  return kFp8 ? of(params.k.scale) * of(params.q_scale) : of(params.k.scale);
}

// What is left to do with an accumulated row.
struct alignas(16) RowEnd {
  void* destination;
  float factor;
  u16 exists;
  u16 partial;  // float32 if so
};

// Writes the LSEs of the thread's rows, or their denominators and what the merge has to know. A
// thread has a row of its own, or shares the two of a fragment.
template <int kRows>
TT_DEVICE void write_statistics(const PagedBaseParams& params, const PagedWorkTile& work,
                                const PackedRows& rows, Totals<kRows> totals,
                                const HeadScale& value_scale, RowEnd (&ends)[kRows]) {
  const PagedRequest request = work.request;
  const PagedResults& results = params.results;
  const int split = work.split;
  const int lane = ptx::fresh_lane();
  const bool whole = ptx::uniform(request.splits) == 1 && !params.schedule.merges_all;
  const bool real = request.kind == Sequence::Kind::real;
  const float scale = real ? value_of(value_scale, request.index, work.kv_head) : 1;
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const auto [token, head, exists] = rows[kRows == 1 ? lane : fragment_row(i, lane)];
    const bool writes = exists && (kRows == 1 || lane % 4 == 0);
    if (request.kind == Sequence::Kind::broken)
      totals.normalizer[i] = totals.lse[i] = totals.denominator[i].sum = ptx::nan();
    const i64 out_offset = params.out_strides.of(request, token, head);
    void* destination = results.out + out_offset;
    if (whole) {
      if (exists && real && results.sinks.data != nullptr)
        totals.add_sink(i, lookup(results.sinks, 0, head));
      if (results.lse != nullptr && writes)
        results.lse[params.lse_strides.of(request, token, head)] = totals.lse[i];
    } else {
      const u32 stride = request.band.queries * params.schedule.heads.all();
      const u32 index = token * params.schedule.heads.all() + head;
      const u32 partial = request.first_partial + split * stride + index;
      destination = results.partial_out + partial_offset(partial, results.value_dim);
      if (writes) results.partial_denominators[partial] = totals.denominator[i];
      if (writes && split == 0) {
        results.merged[request.first_merged + index] = {
            out_offset,     params.lse_strides.of(request, token, head), partial, stride,
            request.splits, real ? static_cast<int>(head) : -1};
      }
    }
    ends[i] = {destination, totals.normalizer[i] * scale, exists, !whole};
  }
  __syncwarp();
}

// `output` holds the columns from `first_column` on, of which `columns` exist.
// `store(rounded)` writes them if they are results.
template <Element kElement, int kColumns>
TT_DEVICE void write_rows(const RowEnd (&ends)[kThreadRows], Accumulator<kColumns>& output,
                          int first_column, int columns, auto store) {
  if (!ptx::any_lane(ends[0].exists || ends[1].exists)) return;
  if (ptx::any_lane(ends[0].partial)) {
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      float* const row =
          static_cast<float*>(ends[i].destination) + 2 * first_column + ptx::fresh_lane() % 4 * 4;
      __builtin_assume(__isGlobal(row));
#pragma unroll
      for (int column = 0; column < kColumns; column += kPartialChunk) {
        const auto at = [&](int index) {
          return output.at(i, column / 4 + index) * ends[i].factor;
        };
        if (column >= columns) break;
        if (ends[i].exists)
          *reinterpret_cast<float4*>(row + 2 * column) = {at(0), at(1), at(2), at(3)};
      }
    }
  } else {
    output.scale_rows({ends[0].factor, ends[1].factor});
    Operand<kColumns> rounded;
    output.template round_into<kElement>(rounded);
    store(rounded);
  }
  __syncwarp();
}

// The same, straight from registers.
template <Element kElement, int kColumns>
TT_DEVICE void write_rows(const RowEnd (&ends)[kThreadRows], Accumulator<kColumns>& output,
                          int first_column, int columns) {
  write_rows<kElement>(ends, output, first_column, columns, [&](const Operand<kColumns>& rounded) {
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      u16* const row = static_cast<u16*>(ends[i].destination) + first_column;
      __builtin_assume(__isGlobal(row));
      store_row(rounded, i, row, ends[i].exists ? columns : 0);
    }
  });
}

}  // namespace truetile::kernels
