// What the host shares with several operations' kernels: chunks, the gather kernel, and the budgets
// of the warp-specialised kernels.
#pragma once

#include "core/schedule.hpp"
#include "core/types.hpp"

namespace truetile::kernels {

inline constexpr int kChunkColumns = 8;  // that a thread handles at once

struct ChunkFormat {
  Element element;
  bool aligned;  // every chunk is whole, contiguous and on a 16-byte boundary
};

inline constexpr int kGatherThreads = 256;
inline constexpr int kGatherRank = 8;

// Axes are listed from the innermost outwards.
struct GatherParams {
  const void* source;
  void* destination;  // contiguous
  i64 shape[kGatherRank];
  i64 strides[kGatherRank];
  i64 count;
  int rank;
  int element_bytes;  // 1, 2 or 4
};

}  // namespace truetile::kernels

namespace truetile::kernels::sm90 {

// What the warp-specialised kernels and their launchers all agree on.

inline constexpr int kMaxSharedBytes = 227 * 1024;
inline constexpr int kControlBytes = 1024;  // barriers and work descriptions

// What each consumer thread can have of the register file, beside producer warpgroups that have
// `producer_registers` a thread.
constexpr int consumer_registers(int consumers, int producer_registers, int producers = 1,
                                 int ctas_per_sm = 1) {
  const int at_launch = 512 / ctas_per_sm / (producers + consumers) / 8 * 8;
  return (at_launch * (producers + consumers) - producers * producer_registers) / consumers / 8 * 8;
}

// The CTAs of a cluster share either their loads, or their rows: see attention/sm90_dim_parts.cuh.
template <class Config>
constexpr int cluster_ctas(const Config& config) {
  if constexpr (requires { config.forward; }) {
    return cluster_ctas(config.forward);
  } else if constexpr (requires { config.dim_parts; }) {
    return config.cluster_size * config.dim_parts;
  } else {
    return config.cluster_size;
  }
}

// The width of a TMA store, for rows that pass through `staging_columns` of shared memory.
constexpr int store_columns(int columns, int staging_columns) {
  return min(panel_columns(columns), panel_columns(staging_columns));
}

struct Output {
  TensorMap map;     // where the kernel stages it
  StridedRows rows;  // where it does not
};

}  // namespace truetile::kernels::sm90

namespace truetile::kernels::sm100 {

inline constexpr int kLanes = 128;      // of tensor memory
inline constexpr int kSliceDepth = 64;  // the K of 128 bytes of 16-bit elements

}  // namespace truetile::kernels::sm100
