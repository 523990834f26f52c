#pragma once

#include "attention/backward_auxiliary.hpp"
#include "attention/residual.hpp"
#include "attention/statistics.hpp"
#include "core/params.hpp"
#include "core/schedule.hpp"
#include "core/types.hpp"

namespace truetile::kernels {

// The factors that take q.k to a base-2 logit, for the steps that a kernel takes:
//   softcap: s = tanh(s * before_tanh)
//   ALiBi:   s = s * before_bias - slope * |position - key|
//   always:  logit = s * to_log2
struct ScoreParams {
  HeadTable slopes;
  bool softcap = false;
  bool biased = false;  // whether the ALiBi step is taken
  float before_tanh = 0;
  float before_bias = 0;
  float to_log2 = 0;  // positive in forward, so that it commutes with taking the maximum
};

// Which weights dropout keeps, for host and device. That depends on the seed, the sequence, the
// head and the two positions, and not on a kernel's tiles.
struct PhiloxBlock {
  u32 words[4];
};

// Philox 4x32 with 7 rounds, the fewest that pass BigCrush (Salmon et al., 2011).
constexpr PhiloxBlock philox(PhiloxBlock counter, u64 key) {
  constexpr u32 kRounds = 7;
  for (u32 round = 0; round < kRounds; ++round) {
    const auto [a, b, c, d] = counter.words;
    const u64 left = u64{a} * 0xD2511F53U;
    const u64 right = u64{c} * 0xCD9E8D57U;
    const u32 low_key = static_cast<u32>(key) + round * 0x9E3779B9U;
    const u32 high_key = static_cast<u32>(key >> 32) + round * 0xBB67AE85U;
    counter = {{static_cast<u32>(right >> 32) ^ b ^ low_key, static_cast<u32>(right),
                static_cast<u32>(left >> 32) ^ d ^ high_key, static_cast<u32>(left)}};
  }
  return counter;
}

// A weight is kept if its 16 random bits are not below a threshold. 32 weights are compared at
// once, a bit at a time, which costs one instruction for each random word.
struct DropoutParams {
  static constexpr int kBits = 16;
  static constexpr int kSpan = 16;  // the keys of a word

  const u64* seed = nullptr;
  float gain = 1;                      // of the weights that are kept
  u32 zeros_of_threshold[kBits] = {};  // each bit, from the lowest, inverted and spread over a word

  static constexpr DropoutParams of(double probability) {
    DropoutParams params = {.gain = static_cast<float>(1 / (1 - probability))};
    const int doubled = static_cast<int>(probability * (2 << kBits));
    const int threshold = smaller((doubled + 1) / 2, (1 << kBits) - 1);
    for (int bit = 0; bit < kBits; ++bit)
      params.zeros_of_threshold[bit] = (threshold >> bit & 1) - 1;
    return params;
  }

  // Bit j stands for key 16 * span + j. The low half is for `query`, whose bit 3 is clear, and the
  // high half for query + 8, as in the fragments of the tensor cores.
  constexpr u32 kept(u64 key, u32 sequence, u32 head, u32 query, u32 span) const {
    u32 not_below = ~0U;
    for (u32 block = 0; block < kBits / 4; ++block) {
      const PhiloxBlock random = philox({{query, sequence, 4 * span + block, head}}, key);
      for (int i = 0; i < 4; ++i) {
        const u32 zero = zeros_of_threshold[4 * block + i];
        not_below = (not_below & random.words[i]) | (zero & (not_below | random.words[i]));
      }
    }
    return not_below;
  }
};

inline constexpr int kMergeThreads = 256;
inline constexpr int kMergeParts = 16;  // in one launch, whose parameters must fit 4 KiB

// Where the rows of an output begin, or where the values of an LSE lie. Strides count bytes.
struct MergeRows {
  char* data;
  i64 batch_stride;
  i64 query_stride;
  i64 head_stride;
};

struct MergePart {
  MergeRows out;
  i64 column_stride;
  MergeRows lse;
};

struct MergeParams {
  i64 rows;  // batch * queries * heads
  i64 queries;
  i64 heads;
  int columns;
  int row_lanes_log2;  // a row is shared by this many lanes of one warp
  int count;
  ChunkFormat part_format;
  ChunkFormat merged_format;
  MergePart merged;
  MergePart parts[kMergeParts];
};

// `merged` holds the gradients that arrive, and its lse.data is null if only that of out does.
// `part_format` covers `gradients` too.
struct MergeBackwardParams : MergeParams {
  MergePart gradients[kMergeParts];
};

static_assert(sizeof(MergeBackwardParams) <= 4096);

}  // namespace truetile::kernels

namespace truetile::kernels::sm80 {

// A warp keeps `strips` times 16 rows, and blocks of columns go past them. With two strips, each
// fragment that it reads from shared memory serves twice as many products.
struct Shape {
  int head_dim = 0;
  int value_dim = 0;
  int warps = 4;
  int strips = 1;
  int block_columns = 0;
  int stages = 1;

  constexpr bool operator==(const Shape&) const = default;

  constexpr int threads() const { return warps * kWarpThreads; }
  constexpr int warp_rows() const { return strips * kWarpRows; }
  constexpr int rows() const { return warps * warp_rows(); }

  // With `resident_columns` for each row, and a KiB for the rest.
  constexpr int shared_bytes(int resident_columns) const {
    const int streamed = stages * block_columns * (head_dim + value_dim);
    return (rows() * resident_columns + streamed) * kElementBytes + 1024;
  }
};

struct ForwardConfig {
  Element element = Element::bfloat16;
  Shape shape;
  bool dropout = false;

  constexpr bool operator==(const ForwardConfig&) const = default;
  constexpr int shared_bytes() const { return shape.shared_bytes(shape.head_dim); }
};

struct BackwardConfig {
  Element element = Element::bfloat16;
  Shape shape;
  bool rows_are_keys = false;
  bool in_two_walks = false;  // one for dV and one for dK, where the two do not fit the registers
  bool fused = false;         // a key pass that gives dQ too
  bool dropout = false;

  constexpr bool operator==(const BackwardConfig&) const = default;
  constexpr int shared_bytes() const {
    constexpr int kStatisticsBytes = 2048;
    const int ds_bytes = fused ? shape.rows() * shape.block_columns * kElementBytes : 0;
    return shape.shared_bytes(shape.head_dim + shape.value_dim) + ds_bytes + kStatisticsBytes;
  }
};

struct ForwardParams {
  StridedRows q;
  StridedRows k;
  StridedRows v;
  StridedRows out;
  UnroundedRows unrounded;
  RowTable<float> lse;  // null if not wanted
  HeadTable sinks;
  ScoreParams scores;
  Schedule schedule;
  u32 heads_per_kv_head;
  DropoutParams dropout;
};

// In each pair, one tensor is head_dim wide (Q or K) and the other value_dim wide (dO or V).
struct RowPair {
  StridedRows head;
  StridedRows value;
};

struct BackwardParams {
  RowPair resident;
  RowPair streamed;
  RowPair gradients;          // of the resident rows, of which dO has none
  Strided<float> query_sums;  // of a fused pass, with adjacent rows
  RowTable<const Statistic> statistics;
  ScoreParams scores;
  float scale;
  Schedule schedule;
  HeadSplit heads;
  DropoutParams dropout;
};

}  // namespace truetile::kernels::sm80

#include "attention/sm90_backward.hpp"
#include "attention/sm90_forward.hpp"
