// The config and params of each of Hopper's attention kernels.
#pragma once

#include "attention/backward_params.hpp"
#include "attention/int8_params.hpp"
#include "attention/widen_params.hpp"

namespace truetile::kernels::sm90 {

// Of a head, in each of the `dim_parts` CTAs of a cluster: see sm90_dim_parts.cuh.
inline constexpr int kPartColumns = 256;

constexpr int partial_score_bytes(int dim_parts, int columns) {
  return (dim_parts - 1) * 2 * kWarpgroupRows * columns * static_cast<int>(sizeof(float));
}

// The bias from which a kernel's scores start.
struct BiasSource {
  TensorMap map;   // of a dense one
  float to_score;  // the inverse of the scale
  u32 sharers;     // the batch, if all of it has the same dense bias
};

struct ForwardConfig {
  Element element = Element::bfloat16;
  int head_dim = 0;
  int value_dim = 0;
  int warpgroups = 2;  // consumers, with 64 queries each
  int block_keys = 0;
  int stages = 2;
  int cluster_size = 1;
  bool q_in_registers = false;
  int staging_columns = 0;  // of O in shared memory at once; 0 stores it straight from registers
  bool softcap = false;
  bool alibi = false;
  bool dropout = false;
  bool masked = false;  // `alibi` then stands for softcap too
  BiasForm bias = BiasForm::none;
  int dim_parts = 1;  // the dims above are those of one
  KeyForm keys = KeyForm::wide;

  constexpr bool operator==(const ForwardConfig&) const = default;

  // Of Q and K. `element` is that of P, V and O.
  constexpr Element key_element() const {
    return keys == KeyForm::wide   ? element
           : keys == KeyForm::e4m3 ? Element::float8_e4m3
                                   : Element::int8;
  }
  constexpr int threads() const { return (1 + warpgroups) * kWarpgroupThreads; }
  constexpr int cta_queries() const { return warpgroups * kWarpgroupRows; }
  constexpr int cluster_queries() const { return cluster_size * cta_queries(); }
  // Of Q. Beside the output of 256 columns, registers have room for only some.
  constexpr int held_columns() const {
    return !q_in_registers ? 0 : dim_parts == 1 ? head_dim : 80;
  }
  // Of P V. Beside 8-bit keys softmax is the bottleneck, so the tensor cores sum P too, against a
  // column of ones. That leaves P's rounding in the LSE.
  constexpr bool sums_by_mma() const { return keys != KeyForm::wide && value_dim <= 128; }
  // Whether softmax looks for a maximum only once a P has turned out too large. That needs the
  // range of bfloat16, and values that leave most of it free.
  constexpr bool speculates() const {
    return sums_by_mma() && keys == KeyForm::e4m3 && element == Element::bfloat16;
  }
  constexpr int output_columns() const { return value_dim + (sums_by_mma() ? 8 : 0); }
  constexpr int producer_registers() const { return warpgroups == 2 ? 40 : 32; }

  constexpr int shared_bytes() const {
    const int key_bytes =
        bytes_of(key_element(), stored_columns(head_dim)) * (cta_queries() + stages * block_keys);
    const int elements =
        cta_queries() * staging_columns + stages * block_keys * stored_columns(output_columns());
    const int biases = stages * bias_bytes(bias, cta_queries(), block_keys);
    return key_bytes + bytes_of(element, elements) + round_up(biases, 1024) +
           partial_score_bytes(dim_parts, block_keys) + kControlBytes;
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
  Masking masking;
  BiasSource bias;
  InputScales scales;  // these two are for e4m3 inputs
  WidenRowsParams widening;
  Int8Scales int8;
};

// Every backward kernel keeps rows of two tensors resident and streams the other two past them. In
// each pair one is head_dim wide (Q or K) and the other value_dim wide (dO or V).
enum class Pass : int {
  dq,            // keeps Q and dO; gives dQ
  dkdv,          // keeps K and V; gives dK and dV
  dkdv_by_role,  // the same for dims at which dK and dV do not fit one warpgroup's registers
  fused,         // the same as dkdv, and adds dQ to a float32 tensor as well
  dq_from_ds,    // keeps nothing; streams K and the dS that a dKdV kernel stored, and gives dQ
};

struct BackwardConfig {
  Element element = Element::bfloat16;
  Pass pass = Pass::dq;
  int head_dim = 0;
  int value_dim = 0;
  int warpgroups = 2;  // consumers
  int block_columns = 0;
  int head_stages = 2;
  int value_stages = 2;
  int cluster_size = 1;
  int held_head_dim = 0;  // how much of the resident rows is kept in registers
  int held_value_dim = 0;
  int staging_columns = 0;       // of a result in shared memory at once; 0 stores from registers
  bool modifies_scores = false;  // by softcap or ALiBi
  bool dropout = false;
  bool masked = false;
  BiasForm bias = BiasForm::none;
  int dim_parts = 1;  // the dims above are those of one

  constexpr bool operator==(const BackwardConfig&) const = default;

  constexpr int threads() const { return (1 + warpgroups) * kWarpgroupThreads; }
  constexpr int row_groups() const { return pass == Pass::dkdv_by_role ? 1 : warpgroups; }
  constexpr int cta_rows() const { return row_groups() * kWarpgroupRows; }
  constexpr int cluster_rows() const { return cluster_size * cta_rows(); }
  constexpr bool rows_are_keys() const { return pass != Pass::dq && pass != Pass::dq_from_ds; }
  constexpr int producer_registers() const {
    return warpgroups == 2 && pass != Pass::dq_from_ds ? 24 : 32;
  }

  // Up to dim 128, an H100 recomputes dS as fast as it reads it. Dropout leaves no registers.
  constexpr bool can_store_ds() const { return pass == Pass::dkdv_by_role && !dropout; }

  constexpr int score_parts() const { return pass == Pass::dq_from_ds ? 1 : dim_parts; }

  constexpr int resident_rows() const {
    return streams_residents() || pass == Pass::dq_from_ds ? 0 : cta_rows();
  }

  // Resident rows that go wholly to registers, and are shaped like a streamed block, arrive as one.
  // That leaves their room to more stages.
  constexpr bool streams_residents() const {
    return cta_rows() == block_columns && held_head_dim == head_dim && held_value_dim == value_dim;
  }

  // Softcap, ALiBi and dropout leave no registers for it.
  constexpr bool can_make_statistics() const {
    return pass == Pass::dq && !modifies_scores && !dropout && dim_parts == 1;
  }

  // Whether the tensor cores add the streamed statistics: see sm90_column_terms.cuh.
  constexpr bool adds_statistics() const {
    return (pass == Pass::fused || pass == Pass::dkdv) && !modifies_scores && !dropout;
  }

  // What the warpgroups pass on: P in float32, or two buffers of 16-bit dS and a float32 dQ.
  constexpr int exchange_bytes() const {
    if (pass == Pass::fused) return 4 * block_columns * (cta_rows() + head_dim);
    return pass == Pass::dkdv_by_role ? 4 * block_columns * cta_rows() : 0;
  }

  constexpr int shared_bytes() const {
    const int elements = resident_rows() * (head_dim + value_dim) +
                         block_columns * (head_stages * head_dim + value_stages * value_dim) +
                         warpgroups * kWarpgroupRows * staging_columns;
    const int statistics =
        (adds_statistics() ? 16 : 4) * block_columns * (head_stages + value_stages);
    const int biases = head_stages * bias_bytes(bias, cta_rows(), block_columns);
    return bytes_of(element, elements) + exchange_bytes() + round_up(statistics, 1024) +
           round_up(biases, 1024) + partial_score_bytes(score_parts(), block_columns) +
           (masked ? 2 : 1) * kControlBytes;
  }
};

// For a dQ kernel that makes the statistics itself.
struct StatisticSources {
  StridedRows out;  // null if they have been made
  Strided<u8> residual;
  StridedRows dout;
  Strided<float> dlse;  // null if none arrives
  RowTable<const float> lse;
};

struct BackwardParams {
  TensorMap resident_head;
  TensorMap resident_value;
  TensorMap streamed_head;
  TensorMap streamed_value;
  TensorMap query_sums;  // of the fused kernel
  Output head_gradient;  // dQ or dK
  Output value_gradient;

  StatisticSources sources;
  StoredDs stored_ds;
  RowTable<Statistic> statistics;
  ScoreParams scores;
  float scale;
  Schedule schedule;
  HeadSplit heads;
  DropoutParams dropout;
  Masking masking;
  BiasSource bias;
  MaskGate gate;
};

struct BiasGradientConfig {
  static constexpr int kChunk = 64;  // of a head's columns, in a stage
  static constexpr int warpgroups = 2;
  static constexpr int cluster_size = 1;

  Element element = Element::bfloat16;
  int dim = 0;
  BiasForm bias = BiasForm::dense;
  bool dropout = false;

  constexpr bool operator==(const BiasGradientConfig&) const = default;

  static constexpr int threads() { return (1 + warpgroups) * kWarpgroupThreads; }
  static constexpr int producer_registers() { return 40; }
  constexpr int stages() const { return bias == BiasForm::dense ? 5 : 7; }
  constexpr int shared_bytes() const {
    return bytes_of(element, stages() * 2 * kMaskSide * kChunk) +
           round_up(bias_bytes(bias, kMaskSide, kMaskSide), 1024) + kControlBytes;
  }
};

struct BiasGradientParams {
  TensorMap queries[2];  // Q and dO
  TensorMap keys[2];     // K and V
  BiasSource bias;
  RowTable<Statistic> statistics;
  ScoreParams scores;
  Band band;
  u32 heads_per_kv_head;
  DropoutParams dropout;
  Masking masking;
  BiasGradientOutput output;
  TileOrder order;  // whose heads are the matrices
  u32* counter;     // null if every piece has a CTA
};

}  // namespace truetile::kernels::sm90
