// What the host and the attention kernels agree on: each kernel's config and params.
#pragma once

#include "attention/bias.hpp"
#include "core/params.hpp"
#include "core/schedule.hpp"
#include "core/types.hpp"
#include "mask/params.hpp"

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

inline constexpr int kDenseBias = 0;
inline constexpr int kRelativeBias = 1;

// All that a call has beside its band.
struct Masking {
  MaskElements elements;
  MaskIndex key_blocks;    // for each tile of queries
  MaskIndex query_blocks;  // for each tile of keys
  BiasTable biases[2];
  RowTable<float> levels;  // with a bias, for whole tiles of queries: see bias_levels.hpp
  const u32* missed_levels = nullptr;  // of a second forward, which does nothing if this is 0

  constexpr bool is_needless() const { return missed_levels != nullptr && *missed_levels == 0; }
  constexpr const MaskIndex& index(bool rows_are_keys) const {
    return rows_are_keys ? query_blocks : key_blocks;
  }
  constexpr bool has_mask() const { return key_blocks.data != nullptr; }
  constexpr bool has_bias(int which) const { return biases[which].data != nullptr; }
  constexpr bool has_bias() const { return has_bias(kDenseBias) || has_bias(kRelativeBias); }
};

// Which elements of P dropout keeps, for host and device. That depends on the seed, the sequence,
// the head and the two positions, and not on a kernel's tiles.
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

// An element is kept if its 16 random bits are not below a threshold. 32 elements are compared at
// once, a bit at a time, which costs one instruction for each random word.
struct DropoutParams {
  static constexpr int kBits = 16;
  static constexpr int kSpan = 16;  // the keys of a word

  const u64* seed = nullptr;
  float gain = 1;                      // of the elements that are kept
  u32 zeros_of_threshold[kBits] = {};  // each bit, from the lowest, inverted and spread over a word

  static constexpr DropoutParams of(double probability) {
    DropoutParams params = {.gain = static_cast<float>(1 / (1 - probability))};
    const int doubled = static_cast<int>(probability * (2 << kBits));
    const int threshold = min((doubled + 1) / 2, (1 << kBits) - 1);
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

// Backward needs dO . O more exactly than a 16-bit O gives it: where a few keys share a row, dS is
// a small difference from it. So forward keeps one more byte of each element, its residual.
//
// That byte is the eight bits of the float32 from the 16-bit type's last one down, rounded to the
// nearest. The bit that the two have in common tells which way the element was rounded.

// The place in a float32 of the residual's last bit.
constexpr int residual_shift(Element element) { return element == Element::bfloat16 ? 9 : 6; }

constexpr u8 residual_of(float value, Element element) {
  const u32 halves = __builtin_bit_cast(u32, value) >> (residual_shift(element) - 1);
  return static_cast<u8>((halves + 1) / 2);
}

// The residual is the top byte of `word`, whose other bytes are 0.
constexpr float with_residual(float rounded, u32 word, Element element) {
  const int gap = 24 - residual_shift(element);
  const auto bits = __builtin_bit_cast(u32, rounded);
  const auto whole =
      __builtin_bit_cast(float, bits + (static_cast<int>(word - (bits << gap)) >> gap));
  return whole == whole ? whole : rounded;  // past 0 and infinity lie the bits of NaN
}

// What backward keeps for each query.
struct alignas(8) Statistic {
  float log_sum;  // the LSE in base 2, so that P = exp2(logit - log_sum)
  float shift;    // dLSE - dO . O, so that dS = P * (dP + shift)
};

// Past this size the rounding of logit - log sum starts to show, and P is cut off at 1.
inline constexpr float kHugeLogSum = 0x1p20F;

// Past this size nothing is left of that difference. The log sum is then lowered by more than its
// error, which keeps P exact where one key dominates.
inline constexpr float kUnresolvedLogSum = 0x1p23F;
inline constexpr float kLogSumMargin = 0x1p-21F;

// The float32 sums of dQ keep each 32 columns in the order in which threads hold them, which is
// free of bank conflicts: 8 adjacent columns are two groups of 4 that lie 16 apart.
inline constexpr int kSumPanelColumns = 32;

constexpr int place_in_sums(int column) {
  return column / 32 * 32 + column % 8 / 4 * 16 + column % 32 / 8 * 4 + column % 4;
}

// The portable fused kernel keeps each 16 columns as four lanes hold them, so that a lane adds 16
// bytes.
constexpr int place_in_quads(int column) {
  return column / 16 * 16 + column % 8 / 2 * 4 + column % 16 / 8 * 2 + column % 2;
}

// The dS of some heads, between the dKdV kernel and a dQ kernel that reads it. It is cut into
// squares of 64 keys by 64 queries, of which only the visible ones are kept. Those of the same keys
// make a strip. Within it, each 8 queries are eight core matrices of [key][query], as wgmma reads
// them.
struct StoredDs {
  static constexpr int kSide = 64;
  static constexpr int kCoreSide = 8;
  static constexpr int kCoreBytes = 2 * kCoreSide * kCoreSide;
  static constexpr int kQueryBytes = 2 * kSide;
  static constexpr int kSquareBytes = kSide * kQueryBytes;

  u8* data = nullptr;  // null if dS is not stored
  int heads = 0;       // of a sequence
  int first_head = 0;  // counted through the batch
  int head_squares = 0;
  int pitch = 0;        // in squares, from a strip's query 0 to that of the next
  bool tapers = false;  // each strip is one square shorter than the one before

  // The square at which a strip would have query 0.
  constexpr int strip(int batch, int head, u32 first_key) const {
    const int index = static_cast<int>(first_key / kSide);
    return (batch * heads + head - first_head) * head_squares + index * pitch -
           (tapers ? index * (index + 1) / 2 : 0);
  }
};

inline constexpr int kRowLanes = 8;  // threads that share a row, 16 bytes each at a time
inline constexpr int kRowsPerCta = 32;
inline constexpr int kRowCtaThreads = kRowLanes * kRowsPerCta;
inline constexpr int kSinkThreads = 1024;

// A CTA takes adjacent rows of one head, and adjacent CTAs take adjacent heads.
struct RowGrid {
  int rows;
  u32 heads;
  int columns;
  Element element;

  constexpr u32 ctas_per_head() const { return ceil_div(rows, kRowsPerCta); }
};

// A tensor whose rows start on 16-byte boundaries.
template <class T>
struct Rows {
  T* data;
  i64 batch_stride;
  i64 row_stride;
  i64 head_stride;
};

struct PrepareParams {
  RowGrid grid;
  Rows<const u16> out;      // null if it is float32
  Rows<const u8> residual;  // null if there is none
  Rows<const float> float_out;
  Rows<const u16> dout;
  Rows<const float> dlse;  // null if none arrives
  const float* lse;        // these two are (batch, heads, rows), contiguous
  Statistic* statistics;
  Rows<float> query_sums;  // null unless the fused kernel follows
  int sum_columns;
  u32* counters;  // two, of the kernels that do not wait for the dKdV kernel
  MaskGate gate;  // of the sums
};

struct RoundSumsParams {
  RowGrid grid;
  Rows<const float> sums;
  Rows<u16> result;
  float scale;
  bool in_quads;  // the order of the sums: see place_in_quads()
  MaskGate gate;
};

struct AddPartsParams {
  RowGrid grid;
  Rows<const u16> parts;  // `count` adjacent heads for each of the result's
  Rows<u16> result;
  int count;
};

struct SinkGradientParams {
  HeadTable sinks;
  const float* lse;  // the statistics' own lack the levels of a bias
  const Statistic* statistics;
  float* result;
  i64 batch;
  int rows;
};

}  // namespace truetile::kernels

namespace truetile::kernels::sm80 {

// A warp keeps `strips` times 16 rows, and blocks of columns go past them. With two strips, each
// fragment that it reads from shared memory serves twice as many MMAs. Where a result is too wide
// for its registers, `parts` warps have the same rows and scores, and some of its columns each.
struct Shape {
  int head_dim = 0;
  int value_dim = 0;
  int warps = 4;
  int strips = 1;
  int block_columns = 0;
  int stages = 1;
  int parts = 1;

  constexpr bool operator==(const Shape&) const = default;

  constexpr int threads() const { return warps * kWarpThreads; }
  constexpr int warp_rows() const { return strips * kWarpRows; }
  constexpr int rows() const { return warps / parts * warp_rows(); }
  constexpr int first_row(int warp) const { return warp / parts * warp_rows(); }
  constexpr int first_column(int warp, int dim) const { return warp % parts * (dim / parts); }

  // With `resident_columns` for each row, and a KiB for the rest.
  constexpr int shared_bytes(Element element, int resident_columns) const {
    const int streamed = stages * block_columns * (head_dim + value_dim);
    return bytes_of(element, rows() * resident_columns + streamed) + 1024;
  }
};

struct ForwardConfig {
  Element element = Element::bfloat16;
  Shape shape;
  bool dropout = false;
  bool masked = false;  // it takes a mask and biases

  constexpr bool operator==(const ForwardConfig&) const = default;
  constexpr int shared_bytes() const { return shape.shared_bytes(element, shape.head_dim); }
};

struct BackwardConfig {
  Element element = Element::bfloat16;
  Shape shape;
  bool rows_are_keys = false;
  bool in_two_walks = false;  // one for dV and one for dK, where the two do not fit the registers
  bool fused = false;         // a dKdV kernel that gives dQ too
  bool dropout = false;
  bool masked = false;

  constexpr bool operator==(const BackwardConfig&) const = default;
  constexpr int shared_bytes() const {
    constexpr int kStatisticsBytes = 2048;
    const int ds_bytes = fused ? bytes_of(element, shape.rows() * shape.block_columns) : 0;
    return shape.shared_bytes(element, shape.head_dim + shape.value_dim) + ds_bytes +
           kStatisticsBytes;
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
  Masking masking;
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
  Strided<float> query_sums;  // of a fused kernel, with adjacent rows
  RowTable<Statistic> statistics;
  ScoreParams scores;
  float scale;
  Schedule schedule;
  HeadSplit heads;
  DropoutParams dropout;
  Masking masking;
};

inline constexpr int kBiasSide = 64;
inline constexpr int kBiasThreads = kBiasSide / kWarpRows * kWarpThreads;
inline constexpr int kBiasSharedBytes = 2 * bytes_of(Element::bfloat16, kBiasSide* kBiasSide);

struct BiasGradientConfig {
  Element element = Element::bfloat16;
  bool dropout = false;

  constexpr bool operator==(const BiasGradientConfig&) const = default;
};

struct BiasGradientParams {
  RowPair queries;
  RowPair keys;
  RowTable<Statistic> statistics;
  ScoreParams scores;
  Band band;
  u32 heads_per_kv_head;
  DropoutParams dropout;
  Masking masking;
  BiasGradientOutput output;
};

}  // namespace truetile::kernels::sm80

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

  constexpr bool operator==(const ForwardConfig&) const = default;

  constexpr int threads() const { return (1 + warpgroups) * kWarpgroupThreads; }
  constexpr int cta_queries() const { return warpgroups * kWarpgroupRows; }
  constexpr int cluster_queries() const { return cluster_size * cta_queries(); }
  // Of Q. Beside the output of 256 columns, registers have room for only some.
  constexpr int held_columns() const {
    return !q_in_registers ? 0 : dim_parts == 1 ? head_dim : 80;
  }
  constexpr int producer_registers() const { return warpgroups == 2 ? 40 : 32; }

  constexpr int shared_bytes() const {
    const int elements =
        cta_queries() * (stored_columns(head_dim) + staging_columns) +
        stages * block_keys * (stored_columns(head_dim) + stored_columns(value_dim));
    const int biases = stages * bias_bytes(bias, cta_queries(), block_keys);
    return bytes_of(element, elements) + round_up(biases, 1024) +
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
