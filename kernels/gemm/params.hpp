// What the host and the kernels of the block-scaled GEMM agree on. "Features" are the rows of the
// weights, and "tokens" those of the activations.
#pragma once

#include "core/format.hpp"
#include "core/params.hpp"
#include "core/types.hpp"
#include "gemm/groups.hpp"

namespace truetile::kernels {

// The (tokens, features) result of a GEMM: sum * alpha * factors + bias.
struct GemmResult {
  void* data;
  i64 row_stride;
  Element element;
  int tokens;
  int features;
  float alpha;
  const float* factors[3];  // each 1 if null; the last is the weights'
  HeadTable bias;           // with a "head" for each feature, and a "batch" for each expert
};

inline constexpr int kFoldThreads = 1024;
inline constexpr int kFoldPanelRows = 256;  // the GEMM waits for this many at a time

// The state of the rows that are folded under the GEMM.
struct LateRows {
  u32 next_place;
  u32 rows_left;  // and judges
  u32 refused;    // nonzero if one of them folds badly
};

// Absent where nothing was folded.
struct FoldReports {
  u32* data = nullptr;
  int count = 0;
  LateRows* late = nullptr;
};

struct FoldedOperand {
  BlockMatrix source;
  u8* codes;       // e4m3, contiguous
  float* factors;  // one for each row
  u32* rows_left;  // to fold, in each panel
  int rows;
  bool as_repacked = false;  // each 32 columns are in the order of the codes of repacked FP4
};

struct OperandRow {
  int side;
  u32 index;
};

// Rows have places in the order in which the GEMM needs them: the tokens of its first group of
// tiles, every feature, and the other tokens.
struct FoldParams {
  FoldedOperand operands[2];  // tokens and features
  u32* reports;               // from each CTA of the first pass: nonzero if a row folds badly
  LateRows* late;
  int columns;
  u32 leading_tokens;
  u32 early_rows;  // which the first pass folds
  u32 judges;      // warps of a GEMM that folds its weights as it goes

  constexpr u32 features() const { return operands[1].rows; }
  constexpr u32 rows() const { return operands[0].rows + features(); }

  constexpr OperandRow row_at(u32 place) const {
    if (place < leading_tokens) return {0, place};
    if (place < leading_tokens + features()) return {1, place - leading_tokens};
    return {0, place - features()};
  }

  constexpr u32 early_rows_of(int side) const {
    const u32 early_features = min(early_rows - min(early_rows, leading_tokens), features());
    return side == 1 ? early_features : early_rows - early_features;
  }
};

inline constexpr int kWidenThreads = 256;
inline constexpr int kWidenSpan = 1024;  // the columns that a warp takes at a time
inline constexpr int kStepDepth = 128;   // the K of one step of a GEMM

// Of one row in one step.
constexpr int step_bytes(Format format) { return kStepDepth / elements_per_byte(format); }
inline constexpr int kWidenedStepBytes = bytes_of(Element::bfloat16, kStepDepth);

// The order of K in widened activations. The portable kernel takes it by runs (widen.cuh).
enum class Order : int { natural, by_runs, by_interleaved_runs };

struct WidenParams {
  BlockMatrix source;  // without scales, its data is 16-bit
  Element element;     // of 16-bit data
  u16* widened;        // (terms, rows, columns rounded up to kStepDepth)
  int rows;
  int columns;
  Order order;
  FoldReports folding;
  const int* sources = nullptr;  // of each row, if they are gathered
};

// In a GEMM of two 16-bit operands, those whose rows run along K are transposed.
enum class Transposed : int { neither, weights, both };
inline constexpr int kPlainDepth = 64;  // of a step

inline constexpr int kPrepareCublasLtThreads = 256;
inline constexpr int kSwizzleTileBytes = kSwizzleRows * kSwizzleBlocks;

// cuBLASLt reads each from an address of its own, which is aligned to 16 bytes.
struct CublasLtScalars {
  alignas(16) float alpha;
  alignas(16) float zero;
  alignas(16) float one;
};

struct PrepareCublasLtParams {
  struct Operand {
    BlockMatrix source;
    int rows;
    i64 tiles;  // of the swizzled layout
    u8* scales;
  };

  Operand operands[2];
  int blocks;  // in a row
  GemmResult result;
  u16* bias;  // if the result has one, which is then 16-bit
  CublasLtScalars* scalars;
};

}  // namespace truetile::kernels

namespace truetile::kernels::sm80 {

inline constexpr int kGemmWarps = 8;
inline constexpr int kWarpFeatures = 32;
inline constexpr int kActivationStages = 2;

// Every warp takes all of the tile's tokens. The fewer those are, the more of the warps go along K,
// which keeps the tiles many and a round's activations the same size.
struct GemmConfig {
  Format format = Format::mxfp8;  // of the weights
  int tokens = 0;                 // 16, 32, 64 or 128
  int late_slice = 0;  // of a round's eight, before which half the warps start their copies
  bool grouped = false;

  constexpr bool operator==(const GemmConfig&) const = default;

  constexpr int threads() const { return kGemmWarps * kWarpThreads; }
  constexpr int feature_warps() const { return tokens / kWarpRows; }
  constexpr int depth_warps() const { return kGemmWarps / feature_warps(); }
  constexpr int features() const { return feature_warps() * kWarpFeatures; }

  constexpr int shared_bytes() const {
    return kActivationStages * depth_warps() * tokens * kWidenedStepBytes +
           kGemmWarps * kWarpFeatures * step_bytes(format);
  }
};

struct GemmParams {
  BlockMatrix weights;
  BlockMatrix source;     // of the activations, for float32 scales
  const u8* activations;  // as widen.cuh leaves them
  bool two_terms;         // a tile then has half as many tokens
  int columns;
  int scale_blocks;
  int steps;
  int part_steps;  // that the tensor cores sum by themselves
  int token_tiles;
  int feature_tiles;
  GemmResult result;
  Groups groups = {};
};

inline constexpr int kPlainSide = 128;  // of a tile
inline constexpr int kPlainStages = 3;
inline constexpr int kPlainSharedBytes = kPlainStages * 2 * kPlainSide * kPlainDepth * 2;

struct PlainParams {
  Strided<const u16> tokens;
  Strided<const u16> weights;  // with a "batch" for each expert
  int depth;
  int part_steps;
  GemmResult result;
  Groups groups;
};

}  // namespace truetile::kernels::sm80

namespace truetile::kernels::sm90 {

inline constexpr int kPanelDepth = 64;   // the K of 128 bytes of widened activations
inline constexpr int kMostSplits = 8;    // the largest portable cluster
inline constexpr int kFoldingWarps = 3;  // in a CTA of the FP8 kernel
inline constexpr int kScaleThreads = 2 * kWarpThreads;
inline constexpr int kMostScaleSteps = 4;

inline constexpr int kSkinnyTokens = 16;
inline constexpr int kSkinnyFeatures = 64;  // the most in one pass
inline constexpr int kSkinnyWarps = 16;
inline constexpr int kSkinnyStages = 2;

// Of one row in one step: a float, or its bytes and one more word in case they start inside one.
constexpr int scale_words(Format format) { return kStepDepth / block_size(format) / 4 + 1; }

// As many as fill 4 KiB.
constexpr int skinny_part_features(Format format) { return 4096 / step_bytes(format); }

// The last four are on FP8 tensor cores, and the last three are one kernel's ways of scaling.
enum class Gemm : int { skinny, wide, plain, folding, folded, by_block, by_column };

// A tile's rows are features and its columns tokens, but the other way round by_block.
struct GemmConfig {
  Gemm kernel = Gemm::wide;
  Format format = Format::mxfp8;  // of the weights
  bool repacked = false;
  int columns = 0;
  int cluster_size = 1;  // that share the columns
  int warpgroups = 2;
  int row_stages = 0;
  int column_stages = 0;  // of 128 bytes a column; 0 if they are part of the rows' stages
  bool by_runs = false;   // the MMAs start while a step is still being widened
  bool grouped = false;
  Element element = Element::bfloat16;  // this and the next are the plain kernel's
  Transposed transposed = Transposed::neither;

  constexpr bool operator==(const GemmConfig&) const = default;

  constexpr bool is_fp8() const { return kernel >= Gemm::folding; }
  constexpr int rows() const { return warpgroups * kWarpgroupRows; }

  // A grouped tile for so few tokens that memory is the limit.
  constexpr bool is_narrow() const { return grouped && columns <= 64; }

  // For experts in FP4 with few tokens each. To keep up with memory, widening needs twice the
  // warps, and the L2 cache needs boxes of 128 bytes a row.
  constexpr bool by_warps() const { return grouped && columns == 32; }
  constexpr int ctas_per_sm() const { return by_warps() ? 2 : 1; }
  constexpr int stage_steps() const { return by_warps() ? 2 : 1; }

  constexpr int threads() const {
    return kernel == Gemm::skinny ? kSkinnyWarps * kWarpThreads
                                  : (1 + warpgroups) * kWarpgroupThreads;
  }
  constexpr int producer_registers() const {
    return kernel == Gemm::folded ? 72 : warpgroups == 2 ? 40 : 32;
  }

  // Of a grouped kernel. Tokens are loaded a granule at a time, and MMAs span whole granules. Each
  // width is a mainloop of its own, so only the kernels that matter most have eight.
  constexpr int tokens() const { return kernel == Gemm::by_block ? rows() : columns; }
  constexpr int granule() const {
    if (kernel == Gemm::folding) return 32;
    if (by_warps()) return 16;
    return tokens() / (columns == 256 && (repacked || kernel == Gemm::plain) ? 8 : 4);
  }
  constexpr bool can_gather() const { return is_narrow() || (grouped && kernel == Gemm::wide); }
  constexpr int gate_run() const { return kernel == Gemm::by_block ? columns / 2 : 8; }

  // The widest tile's stages have no room for the other splits' sums.
  constexpr bool splits_k() const {
    return (kernel == Gemm::wide || kernel == Gemm::by_column) && cluster_size == 1 && !grouped &&
           rows() * columns <= 128 * 256;
  }

  // Of the result in shared memory at once, and of a transposed result in one TMA store.
  constexpr int staged_columns() const {
    if (kernel == Gemm::folding) return 160;
    return columns > 192 && kernel != Gemm::by_block ? 128 : min(columns, 64);
  }
  constexpr int stored_tokens() const {
    return columns % 64 == 0 ? 64 : columns % 32 == 0 ? 32 : 16;
  }

  // Tiles of 192 features lie across two tiles of swizzled scales, and so may gates and their ups.
  constexpr int scale_tiles() const { return grouped ? 2 : ceil_div(rows(), kSwizzleRows); }
  constexpr int stage_scale_bytes() const {
    if (repacked) return scale_tiles() * kSwizzleRows * kStepDepth / block_size(format);
    if (kernel == Gemm::by_block) return rows() * 4 * kMostScaleSteps;
    return kernel == Gemm::folded || kernel == Gemm::plain ? 0 : rows() * 4 * scale_words(format);
  }

  // In a stage of the FP8 kernel.
  constexpr int column_scales() const {
    return kernel == Gemm::by_column ? columns : ceil_div(columns, 128);
  }

  constexpr int shared_bytes() const {
    if (kernel == Gemm::skinny) {
      const int weights =
          skinny_part_features(format) * (step_bytes(format) + 4 * scale_words(format));
      const int activations = columns * (kWidenedStepBytes + 4 * scale_words(format));
      return kSkinnyWarps * (kSkinnyStages * weights + activations) + kControlBytes;
    }
    const int steps = row_stages * stage_steps();
    const int panels = column_stages > 0 ? column_stages : steps * (kernel == Gemm::wide ? 2 : 1);
    int bytes = steps * (rows() * step_bytes(format) + stage_scale_bytes()) +
                panels * columns * 128 + bytes_of(Element::bfloat16, staged_columns() * rows());
    if (is_fp8()) {
      bytes += 4 * (row_stages * (column_scales() + 4) +
                    warpgroups * columns * (kernel == Gemm::by_block ? 2 : 1));
    }
    if (grouped) bytes += 4 * tokens();
    return round_up(bytes + kControlBytes / 2, 1024);
  }
};

struct GemmTiling {
  int row_tiles;  // of a whole pair of CTAs, where there are pairs
  int column_tiles;
  int tile_columns;  // half the kernel's, if activations come as two terms
  int group;         // the column tiles that are walked together, to share the L2 cache
  int steps;         // along K
  int splits;        // of K over a cluster, which then has only one tile
  int split_steps;
  u32* counter = nullptr;  // from which tiles are drawn, if they are
};

// An operand, in boxes of a tile's rows or columns. TMA takes longer to fill in zeros than to
// fetch, so a last tile that is partial has a box of its own. The rest of its stage keeps what it
// held, which reaches only sums that are not written.
struct OperandMaps {
  TensorMap whole;
  TensorMap last;
  int last_start;
  int last_size;  // 0 if there is no such map
};

// Activations that are copied row by row, and not by TMA. Of two terms, eight tokens' first are
// followed by their second.
struct GatheredTokens {
  const u8* data = nullptr;
  i64 row_bytes = 0;
  int bytes = 0;      // of a row that exist
  int term_rows = 0;  // from a token's first term to its second, if it has one
};

// What needs each 128 bytes of a narrow tile's weights, which tells the L2 cache how long to keep
// them.
enum class Lines : int { read_once, shared_by_steps, shared_by_rows };

struct GemmParams {
  OperandMaps rows;
  OperandMaps columns;
  TensorMap result_map;
  bool result_is_mapped;
  GemmResult result;
  GemmTiling tiling;
  FoldReports folding;
  BlockMatrix weights;

  // The wide kernel's.
  int scale_blocks;
  int part_steps;  // that the tensor cores sum by themselves

  // The FP8 kernel's.
  BlockMatrix activations;
  int scale_steps;  // whose scales a token brings at once, by_block: 1 or kMostScaleSteps
  FoldParams fold;

  // A grouped kernel's. Its result is mapped through a sliding view.
  Groups groups;
  int expert_batches;  // in the map of the weights
  GatheredTokens gathered;
  bool from_both_ends;  // of the table of blocks: see GroupTileScheduler
  Lines weight_lines;
};

struct SkinnyParams {
  TensorMap weight_maps[2];  // for each part of a pass
  TensorMap activation_map;
  BlockMatrix weights;
  BlockMatrix activations;  // without scales, its data is 16-bit
  Element element;          // of 16-bit data
  int steps;
  int part_steps;  // that the tensor cores sum by themselves
  int scale_blocks;
  int pass_features;  // a multiple of eight
  GemmResult result;
};

}  // namespace truetile::kernels::sm90

namespace truetile::kernels::sm100 {

inline constexpr int kStepBytes = 128;  // of each row

struct GemmConfig {
  Format format = Format::mxfp8;  // which stands for mxfp8_e5m2 too
  int cluster_size = 1;

  constexpr bool operator==(const GemmConfig&) const = default;

  static constexpr int threads() { return 4 * kWarpgroupThreads; }
  constexpr int side() const { return cluster_size * kLanes; }  // of a cluster's square tile
  constexpr int step_depth() const { return kStepBytes * elements_per_byte(format); }
  constexpr int step_blocks() const { return step_depth() / block_size(format); }
  constexpr int stage_bytes() const {
    return 2 * kLanes * kStepBytes + (kLanes + side()) * step_blocks();
  }
  constexpr int stages() const {
    return (sm90::kMaxSharedBytes - sm90::kControlBytes) / stage_bytes();
  }
  constexpr int shared_bytes() const { return round_up(stages() * stage_bytes() + 1, 1024); }
};

struct GemmOperand {
  TensorMap codes;
  BlockMatrix source;
  Element element;
  bool has_aligned_tiles;  // of swizzled scales, on 16-byte boundaries
};

struct GemmParams {
  GemmOperand tokens;
  GemmOperand features;
  int blocks;  // in a row
  int steps;
  int part_steps;  // that the tensor cores sum by themselves
  GemmResult result;
};

}  // namespace truetile::kernels::sm100
