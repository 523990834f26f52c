// Copies a bias into a layout that TMA can read. One thread writes each chunk.
#pragma once

#include "attention/bias.hpp"
#include "core/element.cuh"

namespace truetile::kernels {

struct StageBias {
  // Heads follow each other, since they are adjacent in the table that an embedding gives.
  static TT_DEVICE void run(const StageBiasParams& params) {
    const i64 index = i64{blockIdx.x} * kStageBiasThreads + threadIdx.x;
    if (index >= params.chunks) return;
    const i64 row = index / params.row_chunks;
    const int first = params.first_key + index % params.row_chunks * kChunkColumns;
    const int head = row % params.heads;
    const int query = row / params.heads % params.queries;
    const int batch = row / params.heads / params.queries;
    const BiasTable& source = params.source;
    Chunk chunk = {};
    with_element(source.element, [&]<Element kElement>() {
      const auto* const values = static_cast<const Stored<kElement>*>(source.data);
#pragma unroll
      for (int i = 0; i < kChunkColumns; ++i) {
        if (const int key = first + i; key >= params.keys.begin && key < params.keys.end)
          chunk.values[i] = widened<kElement>(values[source.index(batch, head, query, key)]);
      }
    });
    const BiasTable& result = params.result;
    with_element(result.element, [&]<Element kElement>() {
      char* const data = static_cast<char*>(const_cast<void*>(result.data));
      Access<kElement, true>::store(
          data + bytes_of(kElement, result.index(batch, head, query, first)), 0, 0, chunk);
    });
  }
};

}  // namespace truetile::kernels
