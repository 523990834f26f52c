// What the host and attention_forward.cuh agree on.
#pragma once

#include "common/band.hpp"
#include "common/score_params.hpp"
#include "common/tile_order.hpp"

namespace truetile::kernels::sm90 {

inline constexpr int kMaxSharedBytes = 227 * 1024;
inline constexpr int kControlBytes = 1024;  // barriers and work descriptions

struct ForwardConfig {
  Element element = Element::bfloat16;
  int head_dim = 0;
  int value_dim = 0;
  int warpgroups = 2;  // consumers, with 64 queries each
  int block_keys = 0;
  int stages = 2;
  int cluster_blocks = 1;
  bool q_in_registers = false;
  bool lazy_rescale = false;
  int staging_columns = 0;  // of O in shared memory at once; 0 stores it straight from registers
  bool softcap = false;
  bool alibi = false;

  constexpr bool operator==(const ForwardConfig&) const = default;

  constexpr int threads() const { return (1 + warpgroups) * kWarpgroupThreads; }
  constexpr int block_queries() const { return warpgroups * kWarpgroupRows; }
  constexpr int cluster_queries() const { return cluster_blocks * block_queries(); }
  constexpr int producer_registers() const { return warpgroups == 2 ? 40 : 32; }
  constexpr int consumer_registers() const { return warpgroups == 2 ? 232 : 160; }
  constexpr int staging_panel_columns() const {
    return smaller(panel_columns(value_dim), panel_columns(staging_columns));
  }

  constexpr int shared_bytes() const {
    const int elements = block_queries() * (head_dim + staging_columns) +
                         stages * block_keys * (head_dim + value_dim);
    return elements * kElementBytes + kControlBytes;
  }
};

struct ForwardParams {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  TensorMap out;  // where the configuration stages its output

  u16* out_data;  // where it does not
  i64 out_batch_stride;
  i64 out_row_stride;
  i64 out_head_stride;
  int out_columns;

  float* lse;  // (batch, heads, queries), contiguous; null if not wanted
  HeadTable sinks;
  ScoreParams scores;
  Band band;
  TileOrder order;
  u32 heads_per_kv_head;
  u32* tile_counter;  // zero before and after the launch
};

}  // namespace truetile::kernels::sm90
