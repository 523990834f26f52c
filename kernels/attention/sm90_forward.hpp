// What the host and attention_forward.cuh agree on.
#pragma once

#include "core/params.hpp"
#include "core/schedule.hpp"

namespace truetile::kernels::sm90 {

struct ForwardConfig {
  Element element = Element::bfloat16;
  int head_dim = 0;
  int value_dim = 0;
  int warpgroups = 2;  // consumers, with 64 queries each
  int block_keys = 0;
  int stages = 2;
  int cluster_blocks = 1;
  bool q_in_registers = false;
  int staging_columns = 0;  // of O in shared memory at once; 0 stores it straight from registers
  bool softcap = false;
  bool alibi = false;
  bool dropout = false;

  constexpr bool operator==(const ForwardConfig&) const = default;

  constexpr int threads() const { return (1 + warpgroups) * kWarpgroupThreads; }
  constexpr int block_queries() const { return warpgroups * kWarpgroupRows; }
  constexpr int cluster_queries() const { return cluster_blocks * block_queries(); }
  constexpr int producer_registers() const { return warpgroups == 2 ? 40 : 32; }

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
  Output out;
  UnroundedRows unrounded;
  RowTable<float> lse;  // null if not wanted
  HeadTable sinks;
  ScoreParams scores;
  Schedule schedule;
  u32 heads_per_kv_head;
  DropoutParams dropout;
};

}  // namespace truetile::kernels::sm90
