// What the host and the backward kernels agree on.
#pragma once

#include "attention/statistics.hpp"
#include "core/params.hpp"
#include "core/schedule.hpp"

namespace truetile::kernels::sm90 {

// Every pass keeps rows of two tensors resident and streams the other two past them. In each pair
// one is head_dim wide (Q or K) and the other value_dim wide (dO or V).
enum class Pass : int {
  queries,       // keeps Q and dO; gives dQ
  keys,          // keeps K and V; gives dK and dV
  keys_by_role,  // the same for dims at which dK and dV do not fit one warpgroup's registers
  fused,         // keys, and adds dQ to a float32 tensor as well
};

struct BackwardConfig {
  Element element = Element::bfloat16;
  Pass pass = Pass::queries;
  int head_dim = 0;
  int value_dim = 0;
  int warpgroups = 2;  // consumers
  int block_columns = 0;
  int head_stages = 2;
  int value_stages = 2;
  int cluster_blocks = 1;
  int held_head_dim = 0;  // how much of the resident rows is kept in registers
  int held_value_dim = 0;
  int staging_columns = 0;       // of a result in shared memory at once; 0 stores from registers
  bool modifies_scores = false;  // by softcap or ALiBi
  bool dropout = false;

  constexpr bool operator==(const BackwardConfig&) const = default;

  constexpr int threads() const { return (1 + warpgroups) * kWarpgroupThreads; }
  constexpr int row_groups() const { return pass == Pass::keys_by_role ? 1 : warpgroups; }
  constexpr int block_rows() const { return row_groups() * kWarpgroupRows; }
  constexpr int cluster_rows() const { return cluster_blocks * block_rows(); }
  constexpr int producer_registers() const { return warpgroups == 2 ? 24 : 32; }

  // Resident rows that go wholly to registers, and are shaped like a streamed block, arrive as one.
  // That leaves their room to more stages.
  constexpr bool streams_residents() const {
    return block_rows() == block_columns && held_head_dim == head_dim &&
           held_value_dim == value_dim;
  }

  // What the warpgroups pass on: float32 weights, or two buffers of 16-bit dS and a float32 dQ.
  constexpr int exchange_bytes() const {
    if (pass == Pass::fused) return 4 * block_columns * (block_rows() + head_dim);
    return pass == Pass::keys_by_role ? 4 * block_columns * block_rows() : 0;
  }

  constexpr int shared_bytes() const {
    const int elements = (streams_residents() ? 0 : block_rows()) * (head_dim + value_dim) +
                         block_columns * (head_stages * head_dim + value_stages * value_dim) +
                         warpgroups * kWarpgroupRows * staging_columns;
    const int statistics = 4 * block_columns * (head_stages + value_stages);
    return elements * kElementBytes + exchange_bytes() + round_up(statistics, 1024) + kControlBytes;
  }
};

struct BackwardParams {
  TensorMap resident_head;
  TensorMap resident_value;
  TensorMap streamed_head;
  TensorMap streamed_value;
  TensorMap query_sums;  // of the fused pass
  Output head_gradient;  // dQ or dK
  Output value_gradient;

  RowTable<const Statistic> statistics;
  ScoreParams scores;
  float scale;
  Schedule schedule;
  HeadSplit heads;
  DropoutParams dropout;
};

}  // namespace truetile::kernels::sm90
