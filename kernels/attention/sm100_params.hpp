// What the host and Blackwell's attention kernels agree on.
#pragma once

#include "attention/backward_params.hpp"

namespace truetile::kernels::sm100 {

inline constexpr int kBlockColumns = 128;  // of the scores
inline constexpr int kAttentionThreads = 512;

struct ForwardConfig {
  Element element = Element::bfloat16;
  int head_dim = 0;
  int value_dim = 0;
  int cluster_size = 1;

  constexpr bool operator==(const ForwardConfig&) const = default;

  constexpr int cluster_queries() const { return cluster_size * 2 * kLanes; }
  constexpr int slot_bytes() const {
    return bytes_of(element, kBlockColumns / cluster_size * kSliceDepth);
  }
  constexpr int fixed_bytes() const {
    return bytes_of(element, 2 * kLanes * head_dim) + 2 * sm90::kControlBytes;
  }
  constexpr int slots() const {
    return min((sm90::kMaxSharedBytes - fixed_bytes()) / slot_bytes(), 16);
  }
  constexpr int shared_bytes() const { return fixed_bytes() + slots() * slot_bytes(); }
};

struct ForwardParams {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  StridedRows out;
  UnroundedRows unrounded;
  RowTable<float> lse;  // null if not wanted
  HeadTable sinks;
  ScoreParams scores;
  Schedule schedule;
  u32 heads_per_kv_head;
};

struct BackwardConfig {
  static constexpr int value_dim = 128;
  static constexpr int cluster_size = 2;
  static constexpr int slot_bytes = 8192;

  Element element = Element::bfloat16;
  int head_dim = 0;

  constexpr bool operator==(const BackwardConfig&) const = default;

  constexpr int slots() const { return head_dim > 128 ? 6 : 8; }
  constexpr int staged_panels() const { return head_dim > 128 ? 1 : 2; }  // of dQ, for each warp

  // The queries of a slot that holds half of their columns.
  constexpr int column_slice_depth() const { return head_dim > 128 ? 32 : 64; }

  static constexpr int shared_bytes() { return sm90::kMaxSharedBytes; }
};

// A pair's CTAs divide an operand by its rows where an MMA sums over its columns, and else by its
// columns. The two halves of dO have the same boxes.
struct BackwardParams {
  TensorMap k;
  TensorMap k_by_columns;
  TensorMap v;
  TensorMap q;
  TensorMap q_by_columns;
  TensorMap dout;
  TensorMap query_sums;
  StridedRows dk;
  StridedRows dv;
  RowTable<Statistic> statistics;
  ScoreParams scores;
  float scale;
  Schedule schedule;
  HeadSplit heads;
};

}  // namespace truetile::kernels::sm100
